//! Small changes to a model's file.

use crate::Outcome;
use std::ops::Range;
use std::path::Path;
use strata_gguf::{Gguf, Tensor, WeightType, Writer};

/// The values that share a scale.
const SUB_BLOCK: usize = 32;

pub enum Edit {
    /// A key of the architecture gets another count.
    Count(&'static str, u32),
    /// A key of the architecture gets another number.
    Number(&'static str, f32),
    /// The bytes of a tensor are changed.
    Tensor(&'static str, fn(&Tensor, &mut [u8])),
}

impl Edit {
    /// Writes a changed copy of a file.
    pub fn apply(&self, from: &Path, to: &Path) -> Outcome {
        let file = Gguf::open(from)?;
        let mut metadata = file.metadata().clone();
        let architecture = file.metadata().get("general.architecture").and_then(|name| name.as_str());
        let key = |key: &str| {
            let key = format!("{}.{key}", architecture.unwrap_or_default());
            file.metadata().get(&key).map(|_| key.clone()).ok_or(format!("there is no key {key}"))
        };
        match *self {
            Self::Count(name, count) => drop(metadata.set(key(name)?, count)),
            Self::Number(name, number) => drop(metadata.set(key(name)?, number)),
            Self::Tensor(name, _) if file.tensors().iter().any(|tensor| tensor.name == name) => {}
            Self::Tensor(name, _) => return Err(format!("there is no tensor {name}").into()),
        }
        let infos: Vec<_> = file.tensors().iter().map(Tensor::info).collect();
        let mut writer = Writer::create(to, &metadata, &infos)?;
        for tensor in file.tensors() {
            let mut bytes = tensor.data().to_vec();
            if let Self::Tensor(name, change) = *self
                && tensor.name == name
            {
                change(tensor, &mut bytes);
            }
            writer.write(&bytes)?;
        }
        Ok(writer.finish().map(drop)?)
    }
}

/// The bytes of some rows.
pub fn rows(tensor: &Tensor, rows: Range<usize>) -> Range<usize> {
    let bytes = tensor.ty.row_bytes(tensor.columns());
    rows.start * bytes..rows.end * bytes
}

pub fn change_floats(bytes: &mut [u8], change: impl Fn(f32) -> f32) {
    bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = change(f32::from_le_bytes(*word)).to_le_bytes());
}

/// In one row, the first sub-block's scale is a quarter off: in Q4_K, by one bit.
pub fn one_scale(tensor: &Tensor, bytes: &mut [u8], row: usize) {
    let row = &mut bytes[rows(tensor, row..row + 1)];
    match tensor.ty {
        WeightType::Q4_K => row[4] ^= 0x10,
        WeightType::F32 => change_floats(&mut row[..4 * SUB_BLOCK], |weight| 1.25 * weight),
        ty => panic!("{} is {ty}", tensor.name),
    }
}

/// Every weight is larger by a share.
pub fn scale_all(tensor: &Tensor, bytes: &mut [u8], share: f32) {
    match tensor.ty {
        WeightType::F32 => change_floats(bytes, |weight| (1.0 + share) * weight),
        WeightType::Q4_K => {
            let scales = bytes.chunks_mut(tensor.ty.row_bytes(256)).flat_map(|block| block[..4].as_chunks_mut().0);
            for scale in scales {
                *scale = half::f16::from_f32((1.0 + share) * half::f16::from_le_bytes(*scale).to_f32()).to_le_bytes();
            }
        }
        ty => panic!("{} is {ty}", tensor.name),
    }
}
