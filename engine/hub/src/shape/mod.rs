//! A model's geometry, and the keys and tensors that follow from it. Each family has a file, with its presets' shapes.

pub(crate) mod deepseek4;
pub(crate) mod gemma4;
pub(crate) mod glm5_next;
mod layers;
pub(crate) mod lfm2moe;
pub(crate) mod llama;
mod part;
pub(crate) mod qwen35;
pub(crate) mod qwen4exp;

pub(crate) use llama::Scales;
pub(crate) use part::{Part, Role};
pub(crate) use qwen35::Hybrid;

use part::part;
use strata_gguf::{Metadata, Value};

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) family: Family,
    /// Blocks of the main pass.
    pub(crate) blocks: usize,
    /// Whether one more block makes drafts.
    pub(crate) draft_block: bool,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_width: usize,
    pub(crate) rope_base: f32,
    pub(crate) epsilon: f32,
    /// The inner width of one expert or, without experts, of the feed-forward network.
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
    Qwen4Exp(qwen4exp::Qwen4Exp),
    Lfm2Moe(lfm2moe::Lfm2Moe),
    Gemma4(gemma4::Gemma4),
    DeepSeek4(deepseek4::DeepSeek4),
    Glm5Next(glm5_next::Glm5Next),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    pub(crate) used: usize,
    pub(crate) shared_width: Option<usize>,
}

/// Keys without their architecture's prefix.
type Keys = Vec<(&'static str, Value)>;

/// What one family's files hold.
trait Layout {
    fn architecture(&self, shape: &Shape) -> &'static str;

    /// Its own keys, which may replace those that all families have.
    fn keys(&self, shape: &Shape) -> Keys;

    /// The tensors outside the blocks, but for the embedding and the head.
    fn outer(&self, shape: &Shape) -> Vec<Part> {
        vec![layers::output_norm(shape)]
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part>;
}

fn whole(number: usize) -> Value {
    Value::U32(number as u32)
}

impl Shape {
    fn layout(&self) -> &dyn Layout {
        match &self.family {
            Family::Llama => &llama::Llama,
            Family::Granite(layout) => layout,
            Family::Qwen35(layout) => layout,
            Family::Qwen4Exp(layout) => layout,
            Family::Lfm2Moe(layout) => layout,
            Family::Gemma4(layout) => layout,
            Family::DeepSeek4(layout) => layout,
            Family::Glm5Next(layout) => layout,
        }
    }

    /// The DeltaNet of a Qwen3.5 model.
    pub(crate) fn hybrid(&self) -> Option<Hybrid> {
        if let Family::Qwen35(hybrid) = self.family { Some(hybrid) } else { None }
    }

    fn all_blocks(&self) -> usize {
        self.blocks + usize::from(self.draft_block)
    }

    /// A list with an item for each block.
    fn per_block<T>(&self, item: impl Fn(usize) -> T) -> Value
    where
        Vec<T>: Into<Value>,
    {
        (0..self.all_blocks()).map(item).collect::<Vec<_>>().into()
    }

    /// The keys that describe the architecture.
    pub(crate) fn metadata(&self, name: &str) -> Metadata {
        let has_one_width = self.experts.is_none() || matches!(self.family, Family::Llama | Family::Granite(_));
        let mut keys = vec![
            ("block_count", whole(self.all_blocks())),
            ("context_length", whole(self.context)),
            ("embedding_length", whole(self.width)),
            ("attention.head_count", whole(self.heads)),
            ("attention.head_count_kv", whole(self.kv_heads)),
            ("attention.key_length", whole(self.head_width)),
            ("attention.value_length", whole(self.head_width)),
            ("attention.layer_norm_rms_epsilon", self.epsilon.into()),
            ("rope.dimension_count", whole(self.head_width)),
            ("rope.freq_base", self.rope_base.into()),
            (if has_one_width { "feed_forward_length" } else { "expert_feed_forward_length" }, whole(self.ffn_width)),
        ];
        if let Some(experts) = self.experts {
            keys.extend([("expert_count", whole(experts.count)), ("expert_used_count", whole(experts.used))]);
        }
        keys.extend(self.layout().keys(self));
        keys.extend(self.draft_block.then(|| ("nextn_predict_layers", whole(1))));
        let (mut metadata, architecture) = (Metadata::new(), self.layout().architecture(self));
        metadata.set("general.architecture", architecture).set("general.name", name);
        for (key, value) in keys {
            metadata.set(format!("{architecture}.{key}"), value);
        }
        metadata
    }

    /// Every tensor.
    pub(crate) fn parts(&self) -> Vec<Part> {
        let mut parts = vec![part("token_embd.weight", [self.width, self.vocabulary], Role::Embedding)];
        parts.extend(self.layout().outer(self));
        parts.extend((!self.tied).then(|| part("output.weight", [self.width, self.vocabulary], Role::Head)));
        for block in 0..self.all_blocks() {
            parts.extend(self.layout().block(self, block).into_iter().map(|part| Part { block: Some(block), ..part }));
        }
        parts
    }
}
