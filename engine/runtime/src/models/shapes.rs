//! The sizes of the sublayers that architectures share, read from a file's keys.

use super::source::Source;
use crate::Result;
use strata_gguf::Metadata;
use strata_ops::{CacheSpec, HEAD_WIDTHS, Pairing, Rope};

const MAX_EXPERTS: usize = 1024;
const MAX_USED: usize = 16;

/// Grouped-query attention.
pub(super) struct Attention {
    pub(super) heads: usize,
    pub(super) cache: CacheSpec,
    pub(super) rope: Rope,
    pub(super) scale: f32,
    /// Whether each head has an output gate, and its queries and keys a norm.
    pub(super) gated: bool,
}

impl Attention {
    pub(super) fn read(source: &Source, width: usize, pairing: Pairing) -> Result<Self> {
        let heads = source.size("attention.head_count")?;
        let kv_heads = source.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        let divides = heads.is_multiple_of(kv_heads);
        source.require("attention.head_count_kv", kv_heads, divides, format_args!("a divisor of the {heads} heads"))?;
        let head = source.optional_size("attention.key_length")?.unwrap_or(width / heads);
        if !HEAD_WIDTHS.contains(&head) {
            return Err(source.error(format_args!("attention heads are {head} wide; only {HEAD_WIDTHS:?} run")));
        }
        let values = source.optional_size("attention.value_length")?.unwrap_or(head);
        source.require("attention.value_length", values, values == head, format_args!("{head}, as the keys are"))?;
        let causal = source.get("attention.causal", Metadata::optional_bool)?.unwrap_or(true);
        source.require("attention.causal", causal, causal, "true in a model that generates text")?;
        Ok(Self {
            heads,
            cache: CacheSpec::full(kv_heads, head),
            rope: Rope { pairing, offset: 0, frequencies: frequencies(source, head)? },
            scale: (head as f32).sqrt().recip(),
            gated: false,
        })
    }
}

fn frequencies(source: &Source, head: usize) -> Result<Vec<f64>> {
    let turned = source.optional_size("rope.dimension_count")?.unwrap_or(head);
    let sound = turned <= head && turned.is_multiple_of(2);
    source.require("rope.dimension_count", turned, sound, format_args!("even, and at most {head}"))?;
    let scaling = source.get("rope.scaling.type", Metadata::optional_string)?.unwrap_or("linear");
    let known = matches!(scaling, "none" | "linear");
    source.require("rope.scaling.type", scaling, known, "none or linear: no other scaling is implemented")?;
    let gain = source.optional_positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    source.require("rope.scaling.attn_factor", gain, gain == 1.0, "1: no other factor is implemented")?;
    let stretch = source.optional_positive("rope.scaling.factor")?.or(source.optional_positive("rope.scale_linear")?);
    let stretch = f64::from(stretch.filter(|_| scaling == "linear").unwrap_or(1.0));
    let base = f64::from(source.optional_positive("rope.freq_base")?.unwrap_or(1e4));

    let pairs = turned / 2;
    let name = "rope_freqs.weight";
    let divisors = if source.has(name) { source.tensor(name, &[pairs])?.to_f32() } else { vec![1.0; pairs] };
    let frequency = |pair: usize| base.powf(-(pair as f64) / pairs as f64) / stretch / f64::from(divisors[pair]);
    Ok((0..pairs).map(frequency).collect())
}

/// The feed-forward sublayer.
pub(super) enum FeedForward {
    Dense { hidden: usize },
    Routed(Routed),
}

/// Routed experts, and perhaps a shared one.
pub(super) struct Routed {
    pub(super) experts: usize,
    pub(super) used: usize,
    pub(super) hidden: usize,
    pub(super) shared_hidden: Option<usize>,
    /// Whether a sigmoid weighs the shared expert.
    pub(super) shared_gate: bool,
}

impl FeedForward {
    pub(super) fn read(source: &Source, shared_gate: bool) -> Result<Self> {
        let dense = || source.size("feed_forward_length");
        let Some(experts) = source.optional_size("expert_count")? else { return Ok(Self::Dense { hidden: dense()? }) };
        source.require("expert_count", experts, experts <= MAX_EXPERTS, format_args!("at most {MAX_EXPERTS}"))?;
        let (used, most) = (source.size("expert_used_count")?, experts.min(MAX_USED));
        source.require("expert_used_count", used, used <= most, format_args!("at most {most}"))?;
        let gating = source.optional_size("expert_gating_func")?.unwrap_or(1);
        source.require("expert_gating_func", gating, gating == 1, "1: only softmax routing is implemented")?;
        let scale = source.optional_positive("expert_weights_scale")?.unwrap_or(1.0);
        source.require("expert_weights_scale", scale, scale == 1.0, "1: no other scale is implemented")?;
        let hidden = source.optional_size("expert_feed_forward_length")?.map_or_else(dense, Ok)?;
        let shared_hidden = match source.optional_size("expert_shared_feed_forward_length")? {
            None if shared_gate => Some(dense()?),
            hidden => hidden,
        };
        Ok(Self::Routed(Routed { experts, used, hidden, shared_hidden, shared_gate }))
    }
}
