//! Tokenizers, chat templates and parsers of model output.
