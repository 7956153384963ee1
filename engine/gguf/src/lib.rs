//! The GGUF file format: reader, writer, block types and quantizers.
