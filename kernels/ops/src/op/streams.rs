//! Parallel residual streams. They lie side by side in one buffer, [`STREAMS`] of them, each a multiple of 32 wide.

use crate::Buffer;
use strata_gguf::Tensor;

/// How many residual streams a model has, if it has several.
pub const STREAMS: usize = 4;

/// `out = Σ_s weight_s ∘ input_s`. Both are any buffers.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct ReadStreams {
    pub input: Buffer,
    pub blend: Blend,
    pub out: Buffer,
}

/// The weights of a [`ReadStreams`].
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Blend {
    /// `1 / STREAMS`.
    Mean,
    /// `σ(gates_s) / STREAMS`, where `gates` is as wide as the input.
    Gated { gates: Buffer },
    /// `σ(scale · mixes[s] + bias[s]) + eps`. `mixes` is a stream.
    Weighted { mixes: Buffer, scale: f32, bias: Tensor, eps: f32 },
}

/// `streams_d = Σ_s M[s][d] · streams_s + 2σ(scale · mixes[column + d] + bias[column + d]) · result`.
///
/// All three buffers are streams. Without a `sinkhorn`, `M` is the identity.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct WriteStreams {
    pub result: Buffer,
    pub streams: Buffer,
    pub mixes: Buffer,
    pub column: usize,
    pub scale: f32,
    /// As wide as `mixes`. Without it, zeros.
    pub bias: Option<Tensor>,
    pub sinkhorn: Option<Sinkhorn>,
}

/// The matrix `M` of a [`WriteStreams`], from the sixteen mixes and biases that follow its own four.
///
/// ```text
/// M[s][·] = softmax_d(scale · mixes[4s + d] + bias[4s + d]) + eps
/// divide each column by its sum + eps;  then, `rounds − 1` times, each row likewise and each column again
/// ```
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Sinkhorn {
    pub scale: f32,
    pub rounds: usize,
    pub eps: f32,
}

/// With `value` as wide as one stream, and the other buffers as wide as all:
///
/// ```text
/// x = keys_s · queries_s / sqrt(width)
/// out_s = σ(sign(x) · sqrt(max(|x|, 1e-6))) · value;  streams_s += out_s
/// ```
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Recall {
    pub keys: Buffer,
    pub queries: Buffer,
    pub value: Buffer,
    pub out: Buffer,
    /// A stream.
    pub streams: Buffer,
}
