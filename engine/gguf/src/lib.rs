//! The GGUF file format: reader, writer, block types and quantizers.

mod tensor;
mod weight_type;

pub use tensor::Tensor;
pub use weight_type::WeightType;
