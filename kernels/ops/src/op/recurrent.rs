//! The operations that carry a fixed amount from one position to the next.

use crate::{Buffer, Norm, Ring, State};
use strata_gguf::Tensor;

/// The taps of a delta rule's convolution.
pub const DELTA_TAPS: usize = 4;

/// A causal convolution, the gated delta rule and a gated norm.
///
/// ```text
/// c_t[ch] = silu(Σ_j conv[4·ch + j] · qkv_{t−3+j}[ch])       zeros before position 0
/// q | k | v = c_t;  each q and k head is divided by sqrt(Σ squares + eps)
/// for value head n, with the key head that `order` gives it, and state S[key][value]:
///     S = exp(decay(a_n, alpha_n + dt_bias_n)) ∘ S
///     δ = σ(beta_n) · (v − Sᵀk);  S += k δᵀ
///     out_n = rms(Sᵀq / sqrt(128), norm) ∘ gate(z_n)
/// ```
///
/// `alpha` and `dt_bias` have one value for each value head or, if the [state](crate::StateSpec) decays by key, 128.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct DeltaRule {
    /// One buffer, or one each for queries, keys and values.
    pub qkv: Vec<Buffer>,
    pub z: Buffer,
    pub alpha: Buffer,
    pub beta: Buffer,
    pub out: Buffer,
    /// The recurrent state, which also gives the numbers of heads.
    pub state: State,
    /// One tensor for each buffer of `qkv`.
    pub conv: Vec<Tensor>,
    pub a: Tensor,
    pub dt_bias: Tensor,
    pub decay: Decay,
    pub eps: f32,
    /// It has a weight.
    pub norm: Norm,
    pub gate: Gate,
    pub order: HeadOrder,
}

/// How a delta rule's value heads belong to its key heads, of which each has `r`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Value head `n` has key head `n mod key_heads`.
    Tiled,
    /// It has key head `n div r`. `alpha` and `beta` are one buffer, with `r` betas and then `r` alphas for each key head.
    /// The state does not decay by key.
    Grouped,
    /// As `Grouped`, and `z` and `qkv` are one buffer too. For each key head it has the query, the key, `r` values and
    /// then `r` of `z`. The convolution's channels keep their order.
    Joined,
}

/// The logarithm of a delta rule's decay, from the negative `a` and the input `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// `a · softplus(x)`.
    Softplus,
    /// `floor · σ(−a · x)`.
    Bounded {
        /// The lowest that it can be.
        floor: f32,
    },
}

/// The function that gates a delta rule's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Gate {
    Silu,
    Sigmoid,
}

/// `c_t[ch] = Σ_j taps[K·ch + j] · x_{t − (K−1−j)·dilation}[ch]`, with `x = input ∘ times` and zeros before position 0.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Convolve {
    pub input: Buffer,
    /// Without it, `x` is the input.
    pub times: Option<Buffer>,
    /// `[K, channels]`, with `K` at most 8. The channels are a multiple of 32.
    pub taps: Tensor,
    pub dilation: usize,
    /// Remembers `x`. It reaches `(K − 1) · dilation` rows back.
    pub ring: Ring,
    pub result: Convolved,
}

/// What becomes of a convolution's result `c`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Convolved {
    /// `out = gate ∘ c`.
    Gated { gate: Buffer, out: Buffer },
    /// `stream += silu(c)`.
    Added { stream: Buffer },
}
