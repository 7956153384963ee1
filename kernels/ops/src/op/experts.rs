//! The mixture of experts.

use crate::{Activation, Buffer, Matrix, Stack};
use strata_gguf::Tensor;

/// The most routed experts in a layer.
pub const MAX_EXPERTS: usize = 1024;

/// Routes each row to its experts and adds their results to a stream.
///
/// ```text
/// FFN(u) = down · activation(gate · u, up · u)                 without `up`, that value is 1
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
    pub up: Option<Stack>,
    pub down: Stack,
    pub shared: Option<SharedExpert>,
}

impl Experts {
    /// How many routed experts there are.
    pub fn count(&self) -> usize {
        self.router.matrix.rows.len()
    }

    /// Gate, up if there is one, and down.
    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        [&self.gate].into_iter().chain(&self.up).chain([&self.down])
    }
}

/// Chooses a row's experts and their weights `w`.
///
/// ```text
/// p = scoring(matrix · input);  keep the `used` largest of p + bias (the lower index on a tie)
/// w_e = p_e · scale, and if they are `renormalized`, over Σ kept p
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
    /// Never with [`Scoring::Softmax`].
    pub groups: Option<ExpertGroups>,
    pub renormalized: bool,
    pub scale: f32,
}

/// Cuts the experts into equal runs, of which only the best are chosen from. A run is worth the sum of its two largest
/// `p + bias`, and the lower one wins a tie.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    /// At most [`Self::MOST`], with at least two experts each.
    pub count: usize,
    /// Enough to hold the experts of a row.
    pub used: usize,
}

impl ExpertGroups {
    /// The most groups.
    pub const MOST: usize = 32;
}

/// What a router makes of a logit `l`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    /// `exp(sharpness · l)`, over its sum for all experts.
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
    /// It has one if the routed experts have.
    pub up: Option<Matrix>,
    pub down: Matrix,
    /// One row, whose product with the input weighs the result through a sigmoid. Without it the weight is 1.
    pub weight: Option<Matrix>,
}

impl SharedExpert {
    /// Gate, up if there is one, and down.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [&self.gate].into_iter().chain(&self.up).chain([&self.down])
    }
}
