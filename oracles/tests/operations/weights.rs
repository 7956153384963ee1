//! Seeded tensors, in a temporary file.

use crate::Outcome;
use strata_gguf::{Gguf, Metadata, Rng, Tensor, TensorInfo, WeightType, Writer, quantize, random_blocks};
use strata_ops::{Matrix, Norm, Stack};
use tempfile::TempDir;

/// Rows in a table of inputs.
pub const TOKENS: usize = 128;

/// A number of deviation about 1 that f16 holds exactly, and whose sums over a head f32 holds exactly.
pub fn coarse(rng: &mut Rng) -> f32 {
    (rng.normal() * 512.0).round() / 512.0
}

/// Tensors on their way to a file.
#[derive(Default)]
pub struct Draft {
    infos: Vec<TensorInfo>,
    data: Vec<Vec<u8>>,
}

impl Draft {
    /// Adds a tensor whose bytes `fill` writes, given a seed of its own.
    pub fn bytes(&mut self, name: &str, shape: &[usize], ty: WeightType, fill: impl FnOnce(u64, &mut [u8])) {
        let info = TensorInfo::new(name, shape, ty);
        let mut bytes = vec![0; info.bytes()];
        fill(self.infos.len() as u64, &mut bytes);
        self.infos.push(info);
        self.data.push(bytes);
    }

    /// Adds a matrix, or a stack of them, whose products are about as large as its inputs.
    pub fn matrix(&mut self, name: &str, shape: &[usize], ty: WeightType) {
        self.bytes(name, shape, ty, |seed, bytes| random_blocks(ty, seed, (shape[0] as f32).sqrt().recip(), bytes));
    }

    /// Adds an F32 tensor, given a function of each value's index.
    pub fn values(&mut self, name: &str, shape: &[usize], mut value: impl FnMut(usize, &mut Rng) -> f32) {
        self.bytes(name, shape, WeightType::F32, |seed, bytes| {
            let mut rng = Rng::new(seed);
            let values: Vec<f32> = (0..shape.iter().product()).map(|index| value(index, &mut rng)).collect();
            quantize(WeightType::F32, &values, bytes);
        });
    }

    /// Adds a table of inputs that f16 holds exactly.
    pub fn inputs(&mut self, name: &str, width: usize) {
        self.values(name, &[width, TOKENS], |_, rng| coarse(rng));
    }

    /// Adds a table of inputs that int8 holds exactly too, so that a product's bound needs no room for their rounding.
    /// Each group has a scale of its own and one code of ±127, and a few groups are all zeros.
    pub fn lattice(&mut self, name: &str, width: usize) {
        let (mut step, mut peak) = (0.0, 0);
        self.values(name, &[width, TOKENS], |index, rng| {
            if index % 32 == 0 {
                let zeros = index % width != 0 && rng.below(24) == 0;
                (step, peak) = (if zeros { 0.0 } else { 0.5f32.powi(4 + rng.below(4) as i32) }, rng.below(32));
            }
            let code = (rng.normal() * 36.0).round();
            step * if index % 32 == peak { 127f32.copysign(code) } else { code }
        });
    }

    /// Adds the weight of a norm.
    pub fn norm(&mut self, name: &str, width: usize) {
        self.values(name, &[width], |_, rng| 0.5 + rng.uniform());
    }

    pub fn write(self) -> Outcome<Weights> {
        let folder = tempfile::tempdir()?;
        let mut writer = Writer::create(folder.path().join("weights.gguf"), &Metadata::new(), &self.infos)?;
        self.data.iter().try_for_each(|bytes| writer.write(bytes))?;
        Ok(Weights { file: Gguf::open(writer.finish()?)?, _folder: folder })
    }
}

/// A file that lasts as long as this value.
pub struct Weights {
    file: Gguf,
    _folder: TempDir,
}

impl Weights {
    pub fn tensor(&self, name: &str) -> Tensor {
        self.file.tensor(name).unwrap_or_else(|| panic!("the test wrote no `{name}`")).clone()
    }

    pub fn matrix(&self, name: &str) -> Matrix {
        self.tensor(name).into()
    }

    pub fn stack(&self, name: &str) -> Stack {
        let tensor = self.tensor(name);
        Stack { rows: 0..tensor.shape[1], tensor }
    }

    /// A norm whose `eps` is large enough to be missed.
    pub fn norm(&self, name: &str) -> Norm {
        Norm { weight: self.tensor(name), eps: 0.02 }
    }
}
