//! A model's geometry, and the keys and tensors that follow from it.

use strata_gguf::{Metadata, Value};

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) family: Family,
    /// Blocks of the main pass.
    pub(crate) blocks: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_width: usize,
    pub(crate) rope_base: f32,
    pub(crate) epsilon: f32,
    /// The inner width of the feed-forward network, or of one expert.
    pub(crate) ffn_width: usize,
    pub(crate) experts: Option<Experts>,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    /// Whether the embedding serves as the head.
    pub(crate) tied: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Family {
    Llama,
    Granite(Scales),
    Qwen35(Hybrid),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    pub(crate) used: usize,
    pub(crate) shared_width: Option<usize>,
}

/// Granite's four multipliers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub(crate) embedding: f32,
    pub(crate) attention: f32,
    pub(crate) residual: f32,
    pub(crate) logit: f32,
}

/// What Qwen3.5 adds: DeltaNet blocks between the attention blocks, partial RoPE, and a block for drafts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hybrid {
    pub(crate) attention_interval: usize,
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) state_width: usize,
    pub(crate) conv_taps: usize,
    pub(crate) rope_width: usize,
    pub(crate) rope_sections: [i32; 4],
    pub(crate) draft_block: bool,
}

/// What a tensor does, which decides its type and, in a seeded model, its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    Head,
    OutputNorm,
    Norm,
    /// The norm of each query or key head.
    ScoreNorm,
    /// The query or key projection.
    Score,
    /// Any other matrix that reads the residual stream for attention or DeltaNet.
    MixerIn,
    MixerOut,
    /// The gate and up matrices of routed experts or of a dense network.
    FfnIn,
    FfnOut,
    SharedIn,
    SharedOut,
    Router,
    SharedGate,
    /// DeltaNet's alpha and beta projections.
    StateGate,
    Conv,
    Decay,
    DecayBias,
    DraftIn,
}

impl Role {
    /// Whether it is large enough, and tolerant enough, to quantize.
    pub(crate) fn is_matrix(self) -> bool {
        use Role::*;
        matches!(self, Embedding | Head | Score | MixerIn | MixerOut | FfnIn | FfnOut | SharedIn | SharedOut | DraftIn)
    }
}

/// One tensor of a model.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) block: Option<usize>,
    /// The name without its block's prefix.
    pub(crate) suffix: &'static str,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
}

impl Part {
    pub(crate) fn name(&self) -> String {
        self.block.map_or(self.suffix.into(), |block| format!("blk.{block}.{}", self.suffix))
    }
}

impl Shape {
    pub(crate) fn architecture(&self) -> &'static str {
        match (&self.family, self.experts) {
            (Family::Llama, _) => "llama",
            (Family::Granite(_), _) => "granitemoe",
            (Family::Qwen35(_), None) => "qwen35",
            (Family::Qwen35(_), Some(_)) => "qwen35moe",
        }
    }

    pub(crate) fn hybrid(&self) -> Option<Hybrid> {
        if let Family::Qwen35(hybrid) = self.family { Some(hybrid) } else { None }
    }

    fn all_blocks(&self) -> usize {
        self.blocks + usize::from(self.hybrid().is_some_and(|hybrid| hybrid.draft_block))
    }

    /// The keys that describe the architecture.
    pub(crate) fn metadata(&self, name: &str) -> Metadata {
        let whole = |number: usize| Value::U32(number as u32);
        let mut keys = vec![
            ("block_count", whole(self.all_blocks())),
            ("context_length", whole(self.context)),
            ("embedding_length", whole(self.width)),
            ("attention.head_count", whole(self.heads)),
            ("attention.head_count_kv", whole(self.kv_heads)),
            ("attention.key_length", whole(self.head_width)),
            ("attention.value_length", whole(self.head_width)),
            ("attention.layer_norm_rms_epsilon", self.epsilon.into()),
            ("rope.dimension_count", whole(self.hybrid().map_or(self.head_width, |hybrid| hybrid.rope_width))),
            ("rope.freq_base", self.rope_base.into()),
        ];
        let width_key =
            if self.architecture() == "qwen35moe" { "expert_feed_forward_length" } else { "feed_forward_length" };
        keys.push((width_key, whole(self.ffn_width)));
        if let Some(experts) = self.experts {
            keys.extend([("expert_count", whole(experts.count)), ("expert_used_count", whole(experts.used))]);
            keys.extend(experts.shared_width.map(|width| ("expert_shared_feed_forward_length", whole(width))));
        }
        match &self.family {
            Family::Llama => {}
            Family::Granite(scales) => keys.extend([
                ("embedding_scale", scales.embedding.into()),
                ("attention.scale", scales.attention.into()),
                ("residual_scale", scales.residual.into()),
                ("logit_scale", scales.logit.into()),
            ]),
            Family::Qwen35(hybrid) => {
                keys.extend([
                    ("rope.dimension_sections", hybrid.rope_sections.to_vec().into()),
                    ("ssm.conv_kernel", whole(hybrid.conv_taps)),
                    ("ssm.state_size", whole(hybrid.state_width)),
                    ("ssm.group_count", whole(hybrid.key_heads)),
                    ("ssm.time_step_rank", whole(hybrid.value_heads)),
                    ("ssm.inner_size", whole(hybrid.value_heads * hybrid.state_width)),
                    ("full_attention_interval", whole(hybrid.attention_interval)),
                ]);
                keys.extend(hybrid.draft_block.then(|| ("nextn_predict_layers", whole(1))));
            }
        }
        let mut metadata = Metadata::new();
        metadata.set("general.architecture", self.architecture()).set("general.name", name);
        for (key, value) in keys {
            metadata.set(format!("{}.{key}", self.architecture()), value);
        }
        metadata
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn parts(&self) -> Vec<Part> {
        let part = |block, (suffix, shape, role)| Part { block, suffix, shape, role };
        let mut global = vec![
            ("token_embd.weight", vec![self.width, self.vocabulary], Role::Embedding),
            ("output_norm.weight", vec![self.width], Role::OutputNorm),
        ];
        global.extend((!self.tied).then(|| ("output.weight", vec![self.width, self.vocabulary], Role::Head)));
        let blocks = (0..self.all_blocks())
            .flat_map(|block| self.block(block).into_iter().map(move |entry| part(Some(block), entry)));
        global.into_iter().map(|entry| part(None, entry)).chain(blocks).collect()
    }

    fn block(&self, block: usize) -> Vec<Entry> {
        let (width, is_draft) = (self.width, block == self.blocks);
        let mut entries = vec![("attn_norm.weight", vec![width], Role::Norm)];
        entries.extend(match self.hybrid() {
            Some(hybrid) if !is_draft && !(block + 1).is_multiple_of(hybrid.attention_interval) => {
                self.delta_net(hybrid)
            }
            _ => self.attention(),
        });
        let second_norm = if self.hybrid().is_some() { "post_attention_norm.weight" } else { "ffn_norm.weight" };
        entries.push((second_norm, vec![width], Role::Norm));
        entries.extend(self.feed_forward());
        if is_draft {
            entries.extend([
                ("nextn.eh_proj.weight", vec![2 * width, width], Role::DraftIn),
                ("nextn.enorm.weight", vec![width], Role::Norm),
                ("nextn.hnorm.weight", vec![width], Role::Norm),
                ("nextn.shared_head_norm.weight", vec![width], Role::OutputNorm),
            ]);
        }
        entries
    }

    fn attention(&self) -> Vec<Entry> {
        let (width, queries, keys) = (self.width, self.heads * self.head_width, self.kv_heads * self.head_width);
        let gated = self.hybrid().is_some();
        let mut entries = vec![
            ("attn_q.weight", vec![width, if gated { 2 * queries } else { queries }], Role::Score),
            ("attn_k.weight", vec![width, keys], Role::Score),
            ("attn_v.weight", vec![width, keys], Role::MixerIn),
            ("attn_output.weight", vec![queries, width], Role::MixerOut),
        ];
        if gated {
            let norms = ["attn_q_norm.weight", "attn_k_norm.weight"];
            entries.extend(norms.map(|name| (name, vec![self.head_width], Role::ScoreNorm)));
        }
        entries
    }

    fn delta_net(&self, hybrid: Hybrid) -> Vec<Entry> {
        let (width, heads, values) = (self.width, hybrid.value_heads, hybrid.value_heads * hybrid.state_width);
        let channels = 2 * hybrid.key_heads * hybrid.state_width + values;
        vec![
            ("attn_qkv.weight", vec![width, channels], Role::MixerIn),
            ("attn_gate.weight", vec![width, values], Role::MixerIn),
            ("ssm_conv1d.weight", vec![hybrid.conv_taps, channels], Role::Conv),
            ("ssm_dt.bias", vec![heads], Role::DecayBias),
            ("ssm_a", vec![heads], Role::Decay),
            ("ssm_alpha.weight", vec![width, heads], Role::StateGate),
            ("ssm_beta.weight", vec![width, heads], Role::StateGate),
            ("ssm_norm.weight", vec![hybrid.state_width], Role::Norm),
            ("ssm_out.weight", vec![values, width], Role::MixerOut),
        ]
    }

    fn feed_forward(&self) -> Vec<Entry> {
        let (width, inner) = (self.width, self.ffn_width);
        let Some(Experts { count, shared_width, .. }) = self.experts else {
            return vec![
                ("ffn_gate.weight", vec![width, inner], Role::FfnIn),
                ("ffn_up.weight", vec![width, inner], Role::FfnIn),
                ("ffn_down.weight", vec![inner, width], Role::FfnOut),
            ];
        };
        let mut entries = vec![
            ("ffn_gate_inp.weight", vec![width, count], Role::Router),
            ("ffn_gate_exps.weight", vec![width, inner, count], Role::FfnIn),
            ("ffn_up_exps.weight", vec![width, inner, count], Role::FfnIn),
            ("ffn_down_exps.weight", vec![inner, width, count], Role::FfnOut),
        ];
        if let Some(shared) = shared_width {
            entries.extend([
                ("ffn_gate_inp_shexp.weight", vec![width], Role::SharedGate),
                ("ffn_gate_shexp.weight", vec![width, shared], Role::SharedIn),
                ("ffn_up_shexp.weight", vec![width, shared], Role::SharedIn),
                ("ffn_down_shexp.weight", vec![shared, width], Role::SharedOut),
            ]);
        }
        entries
    }
}

type Entry = (&'static str, Vec<usize>, Role);
