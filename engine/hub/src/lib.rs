//! Finds a model: Hugging Face downloads, safetensors imports and seeded models.
