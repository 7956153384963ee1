//! The operations that carry a fixed amount from one position to the next.

use crate::{Buffer, Norm, Ring, State};
use strata_gguf::Tensor;

/// The taps of a delta rule's convolution.
pub const DELTA_TAPS: usize = 4;

/// A causal convolution, a state that decays and learns, and a gate.
///
/// ```text
/// c_t[ch] = silu(Σ_j conv[4·ch + j] · qkv_{t−3+j}[ch])       zeros before position 0
/// q | k | v = c_t
/// for value head n, with the key head that `order` gives it, and state S[key][value]:
///     S = exp(decay(a_n, alpha_n + dt_bias_n)) ∘ S
///     S += k δᵀ;  out_n = y ∘ gate(z_n)                      `update` gives δ and y
/// ```
///
/// `alpha` and `dt_bias` have a value for each of the state's [decays](crate::Decays).
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct DeltaRule {
    /// One buffer, or one each for queries, keys and values.
    pub qkv: Vec<Buffer>,
    pub z: Buffer,
    pub alpha: Buffer,
    pub out: Buffer,
    /// The recurrent state, which also gives the numbers of heads.
    pub state: State,
    /// One tensor for each buffer of `qkv`.
    pub conv: Vec<Tensor>,
    pub a: Tensor,
    pub dt_bias: Tensor,
    pub decay: Decay,
    pub update: Update,
    pub gate: Gate,
    pub order: HeadOrder,
}

/// What a [`DeltaRule`]'s state learns, and what is read from it.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Update {
    /// Each q and k head is first divided by `sqrt(Σ squares + eps)`. The norm has a weight.
    ///
    /// ```text
    /// δ = σ(beta_n) · (v − Sᵀk);  y = rms(Sᵀq / sqrt(128), norm)
    /// ```
    Delta { beta: Buffer, eps: f32, norm: Norm },
    /// Mamba-2, of whose heads two make a value head. The state decays [by half](crate::Decays::ByHalf), and `a` and
    /// `skip` have a value for each half too. Each convolution adds its bias before `silu`.
    ///
    /// ```text
    /// δ = softplus(alpha + dt_bias) · v;  y = Sᵀq + skip · v
    /// ```
    Mamba { conv_bias: Vec<Tensor>, skip: Tensor },
}

impl DeltaRule {
    /// The buffer of an [`Update::Delta`].
    pub fn beta(&self) -> Option<Buffer> {
        if let Update::Delta { beta, .. } = self.update { Some(beta) } else { None }
    }
}

/// How a delta rule's value heads belong to its key heads, of which each has `r`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Value head `n` has key head `n mod key_heads`.
    Tiled,
    /// It has key head `n div r`. Where there is a `beta`, it and `alpha` are one buffer, with `r` betas and then `r` alphas
    /// for each key head. The state does not decay by key.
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
