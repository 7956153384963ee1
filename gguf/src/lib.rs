//! The GGUF file format: reader, writer, block types and quantizers.
//!
//! [`Gguf::open`] maps a model and checks its header, which it treats as untrusted. [`Writer`] makes one.
//! [`dequantize`], [`quantize`] and [`random_blocks`] convert between numbers and the bytes of a [`WeightType`].

mod blocks;
pub mod codebooks;
mod cursor;
mod error;
mod header;
mod metadata;
mod partial;
mod reader;
mod rng;
mod split;
mod tensor;
mod value;
mod weight_type;
mod writer;

pub use blocks::{dequantize, quantize, random_blocks};
pub use error::{Error, Result};
pub use metadata::Metadata;
pub use reader::Gguf;
pub use rng::Rng;
pub use tensor::{Tensor, TensorInfo};
pub use value::{Array, Strings, Value};
pub use weight_type::{UnknownWeightType, WeightType};
pub use writer::Writer;
