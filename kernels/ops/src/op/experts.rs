//! The mixture of experts.

use crate::{Activation, Buffer, Matrix, Stack};
use strata_gguf::Tensor;

/// Routes each row to its experts and adds their results to a stream.
///
/// ```text
/// FFN(u) = down · activation(gate · u, up · u)
/// stream += scale · (Σ w_e · FFN_e(input) + σ(weight · input) · FFN_shared(input))
/// ```
///
/// In a decode batch the result is the same on every backend, [bit for bit](crate::exact).
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Experts {
    pub input: Buffer,
    pub stream: Buffer,
    /// Whether the stream is taken as zeros, whatever it held.
    pub overwrite: bool,
    pub scale: f32,
    pub router: Router,
    /// That of the routed experts and the shared one alike.
    pub activation: Activation,
    pub gate: Stack,
    pub up: Stack,
    pub down: Stack,
    pub shared: Option<SharedExpert>,
}

impl Experts {
    /// How many routed experts there are.
    pub fn count(&self) -> usize {
        self.router.matrix.rows.len()
    }
}

/// Chooses a row's experts and their weights `w`.
///
/// ```text
/// p = scoring(matrix · input);  keep the `used` largest of p + bias (the lower index on a tie)
/// w_e = p_e / Σ kept p · scale · gains_e
/// ```
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Router {
    /// It may be the experts' own input.
    pub input: Buffer,
    pub matrix: Matrix,
    pub scoring: Scoring,
    pub used: usize,
    /// Never with [`Scoring::Softmax`].
    pub bias: Option<Tensor>,
    /// A stream, `used` wide, that names the experts to keep: all different. Never with [`Scoring::Softmax`].
    pub chosen: Option<Buffer>,
    pub scale: f32,
    pub gains: Option<Tensor>,
}

/// What a router makes of a logit `l`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    /// `exp(sharpness · l)`.
    Softmax {
        /// Positive.
        sharpness: f32,
    },
    /// `σ(l)`.
    Sigmoid,
    /// `sqrt(softplus(l))`.
    RootSoftplus,
}

/// An expert that every row takes.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula of `Experts` names the fields")]
pub struct SharedExpert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// One row, whose product with the input weighs the result through a sigmoid. Without it the weight is 1.
    pub weight: Option<Matrix>,
}
