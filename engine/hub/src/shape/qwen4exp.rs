//! Qwen3.8-Flash-Next: Qwen3.5's sublayers on four residual streams, with sparse attention and an n-gram embedding.

use super::Role::{self, *};
use super::layers::{AFTER_CHOICE, Indexer, STREAMS, norm};
use super::qwen35::{self, REAL_HYBRID, SMALL_HYBRID, gated_feed_forward};
use super::{Experts, Family, Hybrid, Keys, Layout, Part, Shape, part, whole};

/// One for each token of the longest n-gram.
const MULTIPLIERS: [u64; 3] = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];

/// Matrices that newer files store as one: its name, then those of its first and its last rows.
const MERGES: [[&str; 3]; 4] = [
    ["hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"],
    ["hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"],
    ["attn_qkv_gate", "attn_qkv", "attn_gate"],
    ["ssm_beta_alpha", "ssm_beta", "ssm_alpha"],
];

#[derive(Clone, Debug)]
pub(crate) struct Qwen4Exp {
    hybrid: Hybrid,
    /// The inner width of the streams' gates.
    rank: usize,
    indexer: Indexer,
    /// Positions that are selected together.
    pool: usize,
    ngram_block: usize,
    heads_per_ngram: usize,
    /// The rows of the table's first head. Each of the others has two more than the one before.
    ngram_rows: u64,
    ngram_taps: usize,
    /// The first block with merged matrices.
    merged_from: Option<usize>,
}

impl Layout for Qwen4Exp {
    fn architecture(&self, _: &Shape) -> &'static str {
        "qwen4exp"
    }

    fn keys(&self, shape: &Shape) -> Keys {
        let (sizes, ratio) = (self.ngram_sizes(), self.pool as i32);
        let offsets: Vec<u64> = (0..sizes.len()).map(|head| sizes[..head].iter().sum()).collect();
        let own = vec![
            ("hyper_connection.count", whole(STREAMS)),
            ("hyper_connection.low_rank", whole(self.rank)),
            (
                "attention.compress_ratios",
                shape.per_block(|block| ratio * i32::from(self.hybrid.attends(shape, block))),
            ),
            ("embedding_length_per_layer_input", whole(shape.width / sizes.len())),
            ("ple.layers", vec![self.ngram_block as i32].into()),
            ("ple.ngram_size", whole(MULTIPLIERS.len())),
            ("ple.heads_per_ngram", whole(self.heads_per_ngram)),
            ("ple.conv_kernel", whole(self.ngram_taps)),
            ("ple.eos_token_id", whole(shape.vocabulary - 3)),
            ("ple.layer_multipliers", MULTIPLIERS.to_vec().into()),
            ("ple.head_offsets", offsets.into()),
            ("ple.head_vocab_sizes", sizes.into()),
        ];
        [self.hybrid.keys(shape), self.indexer.keys(), own].concat()
    }

    fn outer(&self, shape: &Shape) -> Vec<Part> {
        let sizes = self.ngram_sizes();
        let table = [shape.width / sizes.len(), (sizes.iter().sum::<u64>() as usize).next_multiple_of(128)];
        let mut parts = self.reader(shape, "output_hc", OutputNorm);
        parts.push(part("per_layer_token_embd.weight", table, Ngrams));
        parts
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let (width, wide, index) = (shape.width, STREAMS * shape.width, self.indexer);
        let gain = if self.hybrid.attends(shape, block) { AFTER_CHOICE } else { 1.0 };
        let mixer = self.hybrid.mixer(shape, block).into_iter().map(|part| part.times_if(MixerOut, gain));
        let mut parts: Vec<_> = mixer.chain(gated_feed_forward(shape)).collect();
        for name in ["hc_attn", "hc_ffn"] {
            parts.extend(self.reader(shape, name, Norm));
            parts.push(part(format!("{name}_inject.weight"), [wide, STREAMS], StateGate).times(2.0));
        }
        if self.hybrid.attends(shape, block) {
            parts.extend([
                part("indexer.q_proj.weight", [width, index.heads * index.width], Index),
                part("indexer.k_proj.weight", [width, index.width], Index),
                norm("indexer.q_norm", index.width),
                norm("indexer.k_norm", index.width),
            ]);
        }
        if block == self.ngram_block {
            parts.extend([
                part("ple_key.weight", [width, wide], MixerIn),
                part("ple_value.weight", [width, width], MixerOut),
                norm("ple_norm_key", wide),
                norm("ple_norm_query", wide),
                part("ple_norm_conv.weight", [wide], BranchNorm),
                part("ple_conv1d.weight", [self.ngram_taps, wide], Conv),
            ]);
        }
        if block == shape.blocks {
            parts.push(part("nextn.eh_proj.weight", [2 * width, width], DraftIn));
            parts.extend([norm("nextn.enorm", width), norm("nextn.hnorm", wide)]);
            parts.extend(self.reader(shape, "nextn.hc_head", OutputNorm));
        }
        if self.merged_from.is_some_and(|first| block >= first) {
            MERGES.into_iter().for_each(|names| merge(&mut parts, names));
        }
        parts
    }
}

impl Qwen4Exp {
    fn ngram_sizes(&self) -> Vec<u64> {
        (0..(MULTIPLIERS.len() - 1) * self.heads_per_ngram).map(|head| self.ngram_rows + 2 * head as u64).collect()
    }

    /// What merges the streams. Its gates halve the norm's result, and its first product is divided by four.
    fn reader(&self, shape: &Shape, name: &str, norm: Role) -> Vec<Part> {
        let wide = STREAMS * shape.width;
        let (norm_gain, down_gain) = if norm == OutputNorm { (4.0, 10.0) } else { (2.0, 2.0) };
        vec![
            part(format!("{name}_norm.weight"), [wide], norm).times(norm_gain),
            part(format!("{name}_down.weight"), [wide, self.rank], MixerIn).times(down_gain),
            part(format!("{name}_up.weight"), [self.rank, wide], MixerIn),
        ]
    }
}

fn merge(parts: &mut Vec<Part>, names: [&str; 3]) {
    let [both, first, last] = names.map(|name| format!("{name}.weight"));
    let rows: usize = parts.extract_if(.., |part| part.suffix == last).map(|part| part.shape[1]).sum();
    if let Some(part) = parts.iter_mut().find(|part| part.suffix == first) {
        part.suffix = both;
        part.shape[1] += rows;
    }
}

/// 12 of the 48 blocks, with an eightieth of the n-gram table.
pub(crate) const CUT: Shape = Shape {
    family: Family::Qwen4Exp(Qwen4Exp {
        hybrid: Hybrid { value_heads: 48, ..REAL_HYBRID },
        rank: 320,
        indexer: Indexer { heads: 4, width: 128, top_k: 2048 },
        pool: 4,
        ngram_block: 1,
        heads_per_ngram: 8,
        ngram_rows: 250_007,
        ngram_taps: 4,
        merged_from: None,
    }),
    blocks: 12,
    draft_block: false,
    width: 2560,
    heads: 24,
    ffn_width: 640,
    experts: Some(Experts { count: 512, used: 10, shared_width: Some(640) }),
    ..qwen35::REAL
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::Qwen4Exp(Qwen4Exp {
        hybrid: Hybrid { key_heads: 1, value_heads: 3, ..SMALL_HYBRID },
        rank: 96,
        indexer: Indexer { heads: 10, width: 64, top_k: 104 },
        pool: 4,
        ngram_block: 2,
        heads_per_ngram: 2,
        ngram_rows: 499,
        ngram_taps: 5,
        merged_from: Some(2),
    }),
    heads: 6,
    head_width: 128,
    rope_base: 2e5,
    ffn_width: 64,
    experts: Some(Experts { count: 12, used: 5, shared_width: Some(160) }),
    ..qwen35::SMALL
};
