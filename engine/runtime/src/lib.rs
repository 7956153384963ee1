//! The Strata engine: models, the memory plan, generation and sampling.
