//! The faults. None needs a line in the engine: its real kernels are given other weights, sizes or cells.

use crate::edit::Edit::{self, Count, Number, Tensor};
use crate::edit::{change_floats, one_scale, rows, scale_all};
use crate::misread::Misread;
use strata_runtime::KvFormat::{self, F16, Q4_0, Q8_0};

pub enum Planted {
    /// The model is described wrongly, to the backend and to our truth alike. Only a recording can tell.
    Program(Edit),
    /// The backend computes a changed model, and is judged by the right one.
    Kernel(Edit),
    /// The backend has the right model, and misreads something as it runs.
    Backend(Misread),
}

pub struct Fault {
    pub name: &'static str,
    pub family: &'static str,
    pub kv: KvFormat,
    pub planted: Planted,
    /// The block and the operation that the truth oracle must name.
    pub place: Option<(usize, &'static str)>,
}

const fn program(name: &'static str, family: &'static str, edit: Edit) -> Fault {
    Fault { name, family, kv: F16, planted: Planted::Program(edit), place: None }
}

const fn kernel(name: &'static str, family: &'static str, edit: Edit, block: usize, op: &'static str) -> Fault {
    Fault { name, family, kv: F16, planted: Planted::Kernel(edit), place: Some((block, op)) }
}

const fn backend(name: &'static str, kv: KvFormat, misread: Misread, place: Option<(usize, &'static str)>) -> Fault {
    Fault { name, family: "qwen35moe", kv, planted: Planted::Backend(misread), place }
}

const ATTENTION: Option<(usize, &str)> = Some((3, "attention"));

pub static FAULTS: &[Fault] = &[
    program("one more selected block", "qwen4exp", Count("attention.indexer.top_k", 108)),
    program("one more selected group", "deepseek4", Count("attention.indexer.top_k", 23)),
    program("one more selected pool", "glm5-next", Count("attention.indexer.top_k", 120)),
    program("no router bias in one block", "lfm2moe", Tensor("blk.1.exp_probs_b.bias", |_, bytes| bytes.fill(0))),
    program("a window of 73 for 72", "gemma4", Count("attention.sliding_window", 73)),
    program("a cap of 22 for 20", "gemma4", Number("final_logit_softcapping", 22.0)),
    program("twice the YaRN factor", "deepseek4", Number("rope.scaling.factor", 12.0)),
    program("one more round of Sinkhorn", "glm5-next", Count("hyper_connection.sinkhorn_iterations", 3)),
    program("ten times the RoPE base", "qwen35moe", Number("rope.freq_base", 1e7)),
    // The rows are two query heads, two key heads and four value heads.
    program(
        "two value heads exchanged",
        "qwen35moe",
        Tensor("blk.0.attn_qkv.weight", |tensor, bytes| {
            let heads = &mut bytes[rows(tensor, 5 * 128..7 * 128)];
            heads.rotate_left(heads.len() / 2);
        }),
    ),
    kernel(
        "one sub-block scale in a projection",
        "qwen35moe",
        Tensor("blk.1.attn_v.weight", |tensor, bytes| one_scale(tensor, bytes, 77)),
        1,
        "project",
    ),
    kernel(
        "one sub-block scale in an output projection",
        "llama",
        Tensor("blk.1.ffn_down.weight", |tensor, bytes| one_scale(tensor, bytes, 255)),
        1,
        "project and add",
    ),
    kernel(
        "one sub-block scale in one expert",
        "qwen35moe",
        Tensor("blk.2.ffn_down_exps.weight", |tensor, bytes| one_scale(tensor, bytes, 9 * 256 + 31)),
        2,
        "experts",
    ),
    kernel(
        "one sub-block scale in the head",
        "qwen35moe",
        Tensor("output.weight", |tensor, bytes| one_scale(tensor, bytes, 300)),
        5,
        "head",
    ),
    kernel(
        "a product too large by a hundredth",
        "granitemoe",
        Tensor("blk.1.attn_output.weight", |tensor, bytes| scale_all(tensor, bytes, 0.01)),
        1,
        "project and add",
    ),
    kernel(
        "the last row of a tile left out",
        "lfm2moe",
        Tensor("blk.2.shortconv.in_proj.weight", |tensor, bytes| bytes[rows(tensor, 767..768)].fill(0)),
        2,
        "project",
    ),
    kernel(
        "a stale expert slot",
        "qwen35moe",
        Tensor("blk.3.ffn_up_exps.weight", |tensor, bytes| {
            bytes.copy_within(rows(tensor, 0..256), rows(tensor, 13 * 256..14 * 256).start)
        }),
        3,
        "experts",
    ),
    kernel(
        "the end of one expert not yet copied",
        "granitemoe",
        Tensor("blk.0.ffn_gate_exps.weight", |tensor, bytes| bytes[rows(tensor, 5 * 256 - 4..5 * 256)].fill(0)),
        0,
        "experts",
    ),
    kernel(
        "one router bias left out",
        "lfm2moe",
        Tensor("blk.2.exp_probs_b.bias", |_, bytes| bytes[..4].fill(0)),
        2,
        "experts",
    ),
    kernel("expert weights too large by a fiftieth", "glm5-next", Number("expert_weights_scale", 1.785), 1, "experts"),
    kernel("a mask with one cell more", "gemma4", Count("attention.sliding_window", 73), 0, "attention"),
    kernel("a mask with one cell fewer", "deepseek4", Count("attention.sliding_window", 55), 0, "attention"),
    kernel("a RoPE base off by a hundredth", "llama", Number("rope.freq_base", 101_000.0), 0, "attention"),
    kernel("scores too large by a fiftieth", "granitemoe", Number("attention.scale", 1.02 / 64.0), 0, "attention"),
    kernel(
        "one attention sink left out",
        "deepseek4",
        Tensor("blk.2.attn_sinks.weight", |_, bytes| change_floats(&mut bytes[12..], |_| -100.0)),
        2,
        "attention",
    ),
    kernel(
        "one norm weight taken as 1",
        "llama",
        Tensor("blk.1.ffn_norm.weight", |_, bytes| change_floats(&mut bytes[4 * 255..], |_| 1.0)),
        1,
        "norm",
    ),
    kernel(
        "the oldest tap of one channel left out",
        "lfm2moe",
        Tensor("blk.0.shortconv.conv.weight", |tensor, bytes| bytes[rows(tensor, 200..201)][..4].fill(0)),
        0,
        "convolve",
    ),
    kernel(
        "one head decays too fast by a tenth",
        "qwen35moe",
        Tensor("blk.2.ssm_a", |_, bytes| change_floats(&mut bytes[4..8], |rate| 1.1 * rate)),
        2,
        "delta rule",
    ),
    kernel(
        "one round of Sinkhorn fewer",
        "deepseek4",
        Count("hyper_connection.sinkhorn_iterations", 2),
        0,
        "write streams",
    ),
    kernel(
        "one place of an index misweighed",
        "deepseek4",
        Tensor("blk.1.indexer_compressor_ape.weight", |tensor, bytes| bytes[rows(tensor, 3..4)].fill(0)),
        1,
        "select",
    ),
    backend("a cell lost at the end of a page", F16, Misread::LostCell(63), ATTENTION),
    backend("a cell lost at the start of a q8_0 page", Q8_0, Misread::LostCell(128), ATTENTION),
    backend("a q4_0 cell read from the page before", Q4_0, Misread::StaleCell(64), ATTENTION),
    backend("a stale token in one decode step", F16, Misread::StaleToken, Some((0, "embed"))),
    backend("a cell lost only when nobody traces", F16, Misread::Untraced(63), None),
];
