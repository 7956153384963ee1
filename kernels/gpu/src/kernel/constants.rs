//! What a kernel is specialised by. The head of each source lists its constants.

use strata_gguf::WeightType;
use strata_ops::kv::Encoding;
use strata_ops::{Activation, Matrix};

/// What a product is specialised by of its matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixType {
    /// That of its tiles.
    pub ty: WeightType,
    /// Whether an affine map follows them.
    pub affine: bool,
}

impl From<&Matrix> for MatrixType {
    fn from(matrix: &Matrix) -> Self {
        Self { ty: matrix.tensor.ty, affine: matrix.affine.is_some() }
    }
}

/// One value that is known when a kernel is built.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Constant {
    Int(usize),
    Flag(bool),
    /// The bits of a number that all layers share. One that varies is an argument, or each layer would be built apart.
    Float(u32),
    Weights(MatrixType),
    Encoding(Encoding),
    /// One of the choices that the source names.
    Name(&'static str),
    /// The constants of each product of a launch.
    Parts(Vec<Vec<Constant>>),
}

macro_rules! conversions {
    ($($ty:ty => $convert:expr),*) => {$(
        impl From<$ty> for Constant {
            fn from(value: $ty) -> Self {
                $convert(value)
            }
        }
    )*};
}

conversions! {
    usize => Self::Int,
    bool => Self::Flag,
    f32 => |value: f32| Self::Float(value.to_bits()),
    &Matrix => |matrix: &Matrix| Self::Weights(matrix.into()),
    Encoding => Self::Encoding,
    &'static str => Self::Name,
    Vec<Vec<Constant>> => Self::Parts
}

/// Constants by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constants(Vec<(&'static str, Constant)>);

impl Constants {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.0.push((name, value.into()));
        self
    }

    pub(crate) fn with_some(self, name: &'static str, value: Option<impl Into<Constant>>) -> Self {
        value.into_iter().fold(self, |constants, value| constants.with(name, value))
    }

    pub(crate) fn with_activation(self, activation: Activation) -> Self {
        let (name, limit) = match activation {
            Activation::Silu => ("SILU", None),
            Activation::ClampedSilu { limit } => ("SILU", Some(limit)),
            Activation::ClampedQuickGelu { limit } => ("QUICK_GELU", Some(limit)),
            Activation::Gelu => ("GELU", None),
            Activation::SquaredRelu => ("SQUARED_RELU", None),
        };
        self.with("ACTIVATION", name).with_some("LIMIT", limit)
    }

    /// That of a name.
    pub fn get(&self, name: &str) -> Option<&Constant> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// Each with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Constant)> {
        self.0.iter().map(|(name, value)| (*name, value))
    }
}
