//! Seeded tensors, in temporary files.

use std::cell::Cell;
use strata_gguf::{Gguf, Metadata, Rng, Tensor, TensorInfo, WeightType, Writer, quantize, random_blocks};
use strata_ops::{Affine, Matrix, Norm, Stack};
use tempfile::TempDir;

/// Rows in a table of inputs.
pub const TOKENS: usize = 128;

/// A number of deviation about 1 that f16 holds exactly, and whose sums over a head f32 holds exactly.
pub fn coarse(rng: &mut Rng) -> f32 {
    (rng.normal() * 512.0).round() / 512.0
}

/// Makes tensors, each in a file that lasts as long as this value.
pub struct Weights {
    folder: TempDir,
    count: Cell<u64>,
}

impl Weights {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().expect("a temporary folder"), count: Cell::new(0) }
    }

    /// A tensor whose bytes `fill` writes, given a seed of its own.
    pub fn bytes(&self, shape: &[usize], ty: WeightType, fill: impl FnOnce(u64, &mut [u8])) -> Tensor {
        let seed = self.count.replace(self.count.get() + 1);
        let info = TensorInfo::new(format!("tensor{seed}"), shape, ty);
        let mut bytes = vec![0; info.bytes()];
        fill(seed, &mut bytes);
        self.write(&info, &bytes).expect("a temporary file")
    }

    fn write(&self, info: &TensorInfo, bytes: &[u8]) -> crate::Outcome<Tensor> {
        let path = self.folder.path().join(format!("{}.gguf", info.name));
        let mut writer = Writer::create(path, &Metadata::new(), std::slice::from_ref(info))?;
        writer.write(bytes)?;
        Ok(Gguf::open(writer.finish()?)?.tensor(&info.name).ok_or("the tensor is missing")?.clone())
    }

    /// A tensor whose products are about as large as its inputs.
    pub fn random(&self, shape: &[usize], ty: WeightType) -> Tensor {
        self.bytes(shape, ty, |seed, bytes| random_blocks(ty, seed, (shape[0] as f32).sqrt().recip(), bytes))
    }

    pub fn matrix(&self, shape: [usize; 2], ty: WeightType) -> Matrix {
        self.random(&shape, ty).into()
    }

    pub fn stack(&self, shape: [usize; 3], ty: WeightType) -> Stack {
        self.random(&shape, ty).into()
    }

    /// A scale for each of a tensor's matrices, and a bias for each row.
    pub fn affine(&self, tensor: &Tensor) -> Affine {
        let (scale, bias) = (self.gains(tensor.shape[2..].iter().product()), self.normal(&tensor.shape[1..], 0.5));
        Affine { scale: Some(scale), bias: Some(bias) }
    }

    /// A tensor of any type, given a function of each value's index.
    pub fn typed(&self, shape: &[usize], ty: WeightType, value: &mut dyn FnMut(usize, &mut Rng) -> f32) -> Tensor {
        self.bytes(shape, ty, |seed, bytes| {
            let mut rng = Rng::new(seed);
            let values: Vec<f32> = (0..shape.iter().product()).map(|index| value(index, &mut rng)).collect();
            quantize(ty, &values, bytes);
        })
    }

    /// An F32 tensor, given a function of each value's index.
    pub fn values(&self, shape: &[usize], mut value: impl FnMut(usize, &mut Rng) -> f32) -> Tensor {
        self.typed(shape, WeightType::F32, &mut value)
    }

    /// Values of this deviation.
    pub fn normal(&self, shape: &[usize], deviation: f32) -> Tensor {
        self.values(shape, |_, rng| deviation * rng.normal())
    }

    /// A table of inputs that f16 holds exactly.
    pub fn inputs(&self, width: usize) -> Tensor {
        self.values(&[width, TOKENS], |_, rng| coarse(rng))
    }

    /// A table of inputs that int8 holds exactly too, so that a product's bound needs no room for their rounding.
    /// Each group has a scale of its own and one code of ±127, and a few groups are all zeros.
    pub fn lattice(&self, width: usize) -> Tensor {
        let (mut step, mut peak) = (0.0, 0);
        self.values(&[width, TOKENS], |index, rng| {
            if index % 32 == 0 {
                let zeros = index % width != 0 && rng.below(24) == 0;
                (step, peak) = (if zeros { 0.0 } else { 0.5f32.powi(4 + rng.below(4) as i32) }, rng.below(32));
            }
            let code = (rng.normal() * 36.0).round();
            step * if index % 32 == peak { 127f32.copysign(code) } else { code }
        })
    }

    /// Multipliers around 1.
    pub fn gains(&self, width: usize) -> Tensor {
        self.values(&[width], |_, rng| 0.5 + rng.uniform())
    }

    pub fn norm(&self, width: usize) -> Norm {
        Norm { weight: Some(self.gains(width)), ..WEIGHTLESS }
    }
}

/// Its `eps` is large enough to be missed.
pub const WEIGHTLESS: Norm = Norm { weight: None, eps: 0.02 };
