//! Attention, and the pooling and selection that make it sparse.

use crate::{Buffer, Cache, LayerNorm, Norm, Ring};
use strata_gguf::Tensor;

/// Which two values of a head make a rotary pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Pair `i` is `(2i, 2i + 1)`.
    Adjacent,
    /// Pair `i` is `(i, i + pairs)`.
    Halves,
}

/// Rotary positions: pair `i`, `(a, b)`, becomes `(a cos θ − b sin θ, a sin θ + b cos θ)` with
/// `θ = position · frequencies[i]`. Values outside the pairs do not turn.
#[derive(Clone, Debug)]
pub struct Rope {
    /// How pairs are formed.
    pub pairing: Pairing,
    /// The place in the head from which pairs are counted: a multiple of 32.
    pub offset: usize,
    /// Radians for each position, one for each pair. There may be none.
    pub frequencies: Vec<f64>,
    /// If given, what each pair turns by in place of its cell's position. Keys that serve as values cannot have them.
    pub positions: Option<Positions>,
}

/// Rotary positions that a stream holds, as whole numbers below 2²⁴. A [`Pool`] reads the row that ends the group.
#[derive(Clone, Debug)]
pub struct Positions {
    /// The stream.
    pub stream: Buffer,
    /// For each pair, the column that has its position.
    pub columns: Vec<usize>,
}

/// Stores each row's key and value in the cache, then attends over the cells that the row sees.
///
/// ```text
/// q = rope(rms(q, q_norm));  k = rope(rms(k, k_norm));  v = rms(v, v_norm)      the norms are per head, and optional
/// out_n = softmax(scale · q_n · Kᵀ) · V ∘ σ(gate_n)                             KV head = n div (heads / KV heads)
/// ```
///
/// `K` and `V` are what the cache holds, in its [format](crate::kv), the row's own cell included.
/// A backend may round queries to f16, or to Q8_0 where keys are.
#[derive(Clone, Debug)]
pub struct Attend {
    /// Queries, head after head. When `gated`, each head is `[query | gate]`.
    pub q: Buffer,
    /// Keys: any buffer, as the values are.
    pub k: Buffer,
    /// Values, which may be the buffer of the keys. A cache that [holds](crate::Holds) no values does not read them.
    pub v: Buffer,
    /// The heads' results, side by side. With `None`, the operation only fills the cache, and `q` is not read.
    pub out: Option<Buffer>,
    /// The cache, which also gives the number of KV heads and the width of a head. It has a cell for each position.
    pub cache: Cache,
    /// Which cells a row sees.
    pub mask: AttentionMask,
    /// Query heads.
    pub heads: usize,
    /// Whether `q` holds gates.
    pub gated: bool,
    /// The norm of each query head.
    pub q_norm: Option<Norm>,
    /// The norm of each key head.
    pub k_norm: Option<Norm>,
    /// The norm of each value head.
    pub v_norm: Option<Norm>,
    /// Rotary positions. Where keys that turn serve as values, each head's result is turned back by the row's position.
    pub rope: Rope,
    /// What turns in their place, if the cache [holds a latent](crate::Holds::Latent).
    pub decoupled: Option<Decoupled>,
    /// Multiplies the scores.
    pub scale: f32,
    /// For each head, one more score in the softmax, which `scale` does not multiply and whose value is zero.
    pub sinks: Option<Tensor>,
}

/// The decoupled rotary parts of latent attention (DeepSeek-AI, 2024), whose product `rope(q_n) · rope(k)` joins each
/// head's `q_n · K`. They are [`ROTARY_KEY`](crate::ROTARY_KEY) wide, and turn whole, in adjacent pairs. A row sees all cells.
#[derive(Clone, Copy, Debug)]
pub struct Decoupled {
    /// A part for each head, a multiple of 32 wide, which ends in its rotary query.
    pub q: Buffer,
    /// The rotary key.
    pub k: Buffer,
}

/// The cells that a row attends to. None lies after the row.
#[derive(Clone, Copy, Debug)]
pub enum AttentionMask {
    /// All that the cache [keeps](crate::Cells).
    All,
    /// The selected blocks of `size` positions, a divisor of 64, and then the positions after the last whole block. The
    /// cache keeps every position.
    Blocks {
        /// The stream that a [`Select`] wrote, over a cache pooled by `size`.
        selection: Buffer,
        /// Positions in a block.
        size: usize,
    },
    /// All that the cache keeps, which is a window, and the whole groups of a pooled cache with the same heads.
    WithPooled {
        /// The pooled cache.
        cache: Cache,
        /// If given, the stream in which a [`Select`] names the only groups that are seen.
        selection: Option<Buffer>,
    },
}

/// Pools the `n` positions of each group into one cell of a [pooled](crate::Cells::Pooled) cache with one head.
///
/// The row that ends a group writes its cell. With `x_j = value_norm(values_j)` for the group's positions `j`:
///
/// ```text
/// pooled[ch] = Σ_j softmax_j(scores_j[ch] + bias[j mod n][ch]) · x_j[ch]        without scores, the mean
/// cell = rope(rms(pooled, norm)), at the group's first position                 the norms are optional
/// ```
///
/// If `values` is twice the head's width, groups overlap: `j` runs over the group before, if there is one, with the
/// first half of its values, scores and bias, and over the group itself with the second half.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Pool {
    pub values: Buffer,
    pub value_norm: Option<LayerNorm>,
    pub scores: Option<PoolScores>,
    pub norm: Option<Norm>,
    pub rope: Rope,
    pub cache: Cache,
    /// Remembers `values` and then `scores` of earlier rows. It reaches over a group, or two that overlap.
    pub ring: Ring,
}

/// How a [`Pool`] weighs the positions of a group.
#[derive(Clone, Debug)]
pub struct PoolScores {
    /// A score for each of the values.
    pub scores: Buffer,
    /// A row as wide as the values, for each place in a group.
    pub bias: Tensor,
}

/// Scores the cells of an [index](crate::Holds::Index) whose groups end at or before the row, and keeps the best.
///
/// ```text
/// q = rope(rms(q, q_norm))                           the norm is per head, and optional
/// score_c = Σ_h weights_h · relu(q_h · key_c)        without weights, they are 1
/// ```
///
/// The stream `out` gets the numbers of as many cells as it is wide, or of all if there are fewer, in ascending order.
/// The earlier cell wins a tie. The rest of the row holds anything. A backend may round queries to f16.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Select {
    /// Queries, head after head: at most 64 heads, as wide as the cache's.
    pub q: Buffer,
    pub q_norm: Option<Norm>,
    pub rope: Rope,
    pub weights: Option<Buffer>,
    pub cache: Cache,
    pub out: Buffer,
}
