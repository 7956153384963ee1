//! The operations, each with its contract.
//!
//! An operation acts on every row of a batch; a row is one token of one sequence. Below,
//! `rms(x, w) = w ∘ x / sqrt(mean(x²) + eps)`, `σ` is the sigmoid and `silu(x) = x · σ(x)`. Inputs and outputs never
//! alias. Buffers are [local](crate::Lifetime::Local) unless a contract calls them streams.

use crate::{Buffer, Cache, Ring, State};
use std::ops::Range;
use strata_gguf::Tensor;

/// Consecutive rows of a tensor, as a linear map. Its width is a multiple of 32.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The tensor.
    pub tensor: Tensor,
    /// Which of its rows.
    pub rows: Range<usize>,
}

impl From<Tensor> for Matrix {
    fn from(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.rows(), tensor }
    }
}

impl Matrix {
    /// The stored bytes of these rows.
    pub fn data(&self) -> &[u8] {
        let row_bytes = self.tensor.ty.row_bytes(self.tensor.columns());
        &self.tensor.data()[self.rows.start * row_bytes..self.rows.end * row_bytes]
    }

    /// Equal for two matrices that are the same weights, which a backend loads once.
    pub fn key(&self) -> (String, Range<usize>) {
        (self.tensor.name.clone(), self.rows.clone())
    }

    /// Its size when laid out in [tiles](crate::tile).
    pub fn tiled_bytes(&self) -> usize {
        crate::tile::bytes(self.tensor.ty, self.tensor.columns(), self.rows.len())
    }
}

/// One matrix for each expert, cut from a tensor of shape `[columns, rows, experts]`.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The tensor.
    pub tensor: Tensor,
    /// Which rows of each expert: half of them where gate and up share a tensor.
    pub rows: Range<usize>,
}

impl Stack {
    /// The matrix of one expert.
    pub fn matrix(&self, expert: usize) -> Matrix {
        let first = expert * self.tensor.shape[1];
        Matrix { tensor: self.tensor.clone(), rows: first + self.rows.start..first + self.rows.end }
    }
}

/// The weight of an RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One multiplier for each value.
    pub weight: Tensor,
    /// Added to the mean square.
    pub eps: f32,
}

/// One step of a forward pass.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Op {
    /// `out = scale · table[token]`. `out` may be a stream.
    Embed { table: Tensor, scale: f32, out: Buffer },
    /// `out[column..][..width of input] = rms(input, norm)`. `input` is a stream and `out` may be one; `column` is a
    /// multiple of 32.
    Norm { input: Buffer, norm: Norm, out: Buffer, column: usize },
    /// `out = matrix · input` for each part. An `out` may be a stream.
    Project { input: Buffer, parts: Vec<(Matrix, Buffer)> },
    /// `stream += scale · matrix · input`.
    ProjectAdd { input: Buffer, matrix: Matrix, scale: f32, stream: Buffer },
    /// `out = silu(gate) ∘ up`.
    Swiglu { gate: Buffer, up: Buffer, out: Buffer },
    /// Causal attention over a cache.
    Attend(Box<Attend>),
    /// The gated delta rule.
    DeltaRule(Box<DeltaRule>),
    /// Routed experts, and a shared one.
    Experts(Box<Experts>),
    /// Saves rows of the stream `input` in the sequence's ring, by position: each segment's last row, or its last
    /// [`MAX_WINDOW`](crate::MAX_WINDOW) rows.
    Keep { input: Buffer, ring: Ring, last_only: bool },
    /// The stream `out` gets the row of the position before: from the stream `batch` if that is given and the row is in
    /// this batch, else from the ring. Position 0 gets zeros. A `Keep` to the same ring follows in the same layer.
    Previous { ring: Ring, batch: Option<Buffer>, out: Buffer },
}

/// Which two values of a head make a rotary pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Pair `i` is `(2i, 2i + 1)`.
    Adjacent,
    /// Pair `i` is `(i, i + pairs)`.
    Halves,
}

/// Rotary positions: pair `i`, `(a, b)`, becomes `(a cos θ − b sin θ, a sin θ + b cos θ)` with
/// `θ = position · frequencies[i]`. Values beyond the pairs do not turn.
#[derive(Clone, Debug)]
pub struct Rope {
    /// How pairs are formed.
    pub pairing: Pairing,
    /// Radians for each position, one for each pair.
    pub frequencies: Vec<f64>,
}

/// Stores each row's key and value in the cache, then attends over the sequence's cache up to and including the row.
///
/// ```text
/// q = rope(rms(q, q_norm));  k = rope(rms(k, k_norm))       the norms are per head, and optional
/// out_n = softmax(scale · q_n · Kᵀ) · V ∘ σ(gate_n)          KV head = n div (heads / KV heads)
/// ```
///
/// `K` and `V` are what the cache holds, in its [format](crate::kv), the row's own cell included.
/// A backend may round queries to f16, or to Q8_0 where keys are.
#[derive(Clone, Debug)]
pub struct Attend {
    /// Queries, head after head. When `gated`, each head is `[query | gate]`.
    pub q: Buffer,
    /// Keys.
    pub k: Buffer,
    /// Values.
    pub v: Buffer,
    /// The heads' results, side by side. With `None`, the operation only fills the cache, and `q` is not read.
    pub out: Option<Buffer>,
    /// The cache, which also gives the number of KV heads and the width of a head.
    pub cache: Cache,
    /// Query heads.
    pub heads: usize,
    /// Whether `q` holds gates.
    pub gated: bool,
    /// The norm of each query head.
    pub q_norm: Option<Norm>,
    /// The norm of each key head.
    pub k_norm: Option<Norm>,
    /// Rotary positions.
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
}

/// The width of a delta rule's key and value heads.
pub const DELTA_HEAD: usize = 128;

/// The taps of a delta rule's convolution.
pub const DELTA_TAPS: usize = 4;

/// A causal convolution, the gated delta rule and a gated norm.
///
/// ```text
/// c_t[ch] = silu(Σ_j conv[4·ch + j] · qkv_{t−3+j}[ch])       zeros before position 0
/// q | k | v = c_t;  each q and k head is divided by sqrt(Σ squares + eps)
/// for value head n, with key head n mod key_heads, and state S[key][value]:
///     S = exp(a_n · softplus(alpha_n + dt_bias_n)) · S
///     δ = σ(beta_n) · (v − Sᵀk);  S += k δᵀ
///     out_n = rms(Sᵀq / sqrt(128), norm) ∘ silu(z_n)
/// ```
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct DeltaRule {
    pub qkv: Buffer,
    pub z: Buffer,
    pub alpha: Buffer,
    pub beta: Buffer,
    pub out: Buffer,
    /// The recurrent state, which also gives the numbers of heads.
    pub state: State,
    pub conv: Tensor,
    pub a: Tensor,
    pub dt_bias: Tensor,
    pub norm: Norm,
}

/// `FFN(u) = down · (silu(gate · u) ∘ (up · u))`, applied to every row.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct SharedExpert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// One row, whose product with the input weighs the result through a sigmoid. Without it the weight is 1.
    pub weight: Option<Matrix>,
}

/// Routes each row to its experts and adds their results to a stream.
///
/// ```text
/// keep the `used` largest of router · input (the lower index on a tie);  w = softmax of those
/// stream += scale · (Σ w_e · FFN_e(input) + σ(weight · input) · FFN_shared(input))
/// ```
///
/// In a decode batch the result is the same on every backend, [bit for bit](crate::exact).
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Experts {
    pub input: Buffer,
    pub stream: Buffer,
    pub scale: f32,
    pub router: Matrix,
    pub used: usize,
    pub gate: Stack,
    pub up: Stack,
    pub down: Stack,
    pub shared: Option<SharedExpert>,
}

impl Experts {
    /// How many routed experts there are.
    pub fn count(&self) -> usize {
        self.router.rows.len()
    }
}

impl Op {
    /// The matrices that this operation always reads: all but routed experts and embeddings.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Project { parts, .. } => parts.iter().map(|(matrix, _)| matrix).collect(),
            Self::ProjectAdd { matrix, .. } => vec![matrix],
            Self::Experts(op) => {
                let shared = op.shared.iter().flat_map(|s| [&s.gate, &s.up, &s.down].into_iter().chain(&s.weight));
                std::iter::once(&op.router).chain(shared).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The small tensors that this operation reads as f32.
    pub fn vectors(&self) -> Vec<&Tensor> {
        match self {
            Self::Norm { norm, .. } => vec![&norm.weight],
            Self::Attend(op) => op.q_norm.iter().chain(&op.k_norm).map(|norm| &norm.weight).collect(),
            Self::DeltaRule(op) => vec![&op.conv, &op.a, &op.dt_bias, &op.norm.weight],
            _ => Vec::new(),
        }
    }
}
