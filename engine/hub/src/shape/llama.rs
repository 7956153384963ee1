//! Llama and Mixtral, and Granite, which is Mixtral with four multipliers.

use super::layers::{attention, feed_forward, norm};
use super::{Experts, Family, Keys, Layout, Part, Shape};

pub(super) struct Llama;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub(crate) embedding: f32,
    pub(crate) attention: f32,
    pub(crate) residual: f32,
    pub(crate) logit: f32,
}

impl Layout for Llama {
    fn architecture(&self, _: &Shape) -> &'static str {
        "llama"
    }

    fn keys(&self, _: &Shape) -> Keys {
        Keys::new()
    }

    fn block(&self, shape: &Shape, _: usize) -> Vec<Part> {
        let norm = |name| vec![norm(name, shape.width)];
        [norm("attn_norm"), attention(shape, false), norm("ffn_norm"), feed_forward(shape)].concat()
    }
}

impl Layout for Scales {
    fn architecture(&self, _: &Shape) -> &'static str {
        "granitemoe"
    }

    fn keys(&self, _: &Shape) -> Keys {
        vec![
            ("embedding_scale", self.embedding.into()),
            ("attention.scale", self.attention.into()),
            ("residual_scale", self.residual.into()),
            ("logit_scale", self.logit.into()),
        ]
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        Llama.block(shape, block)
    }
}

pub(crate) const SMALL: Shape = Shape {
    family: Family::Llama,
    blocks: 2,
    draft_block: false,
    width: 256,
    heads: 6,
    kv_heads: 2,
    head_width: 128,
    rope_base: 1e5,
    epsilon: 1e-5,
    ffn_width: 512,
    experts: None,
    vocabulary: 1024,
    context: 65_536,
    tied: false,
};

pub(crate) const SMALL_GRANITE: Shape = Shape {
    family: Family::Granite(Scales { embedding: 12.0, attention: 1.0 / 64.0, residual: 0.22, logit: 6.0 }),
    width: 512,
    heads: 8,
    kv_heads: 4,
    head_width: 64,
    rope_base: 1.5e6,
    epsilon: 1e-6,
    ffn_width: 256,
    experts: Some(Experts { count: 8, used: 4, shared_width: None }),
    vocabulary: 1027,
    context: 131_072,
    tied: true,
    ..SMALL
};
