//! `qwen3vl_merger`: the vision transformer that turns a picture into rows of embeddings, and the rotary positions with
//! which a model reads those.

use super::parts::rope;
use super::source::{EPSILONS, Source};
use crate::Result;
use std::ops::RangeInclusive;
use strata_gguf::{Gguf, Metadata, Tensor};
use strata_ops::{
    Activation, AttendAll, Buffer, LayerNorm, Op, Pairing, Positions, Program, Rope, Stage, StageId, Standardize,
};

/// The architectures that take pictures.
pub(super) const READERS: [&str; 3] = ["qwen35moe", "qwen35", "qwen4exp"];

/// A token is a square of this many patches a side.
pub(crate) const MERGE: usize = 2;

/// Time, row and column.
pub(crate) const AXES: usize = 3;

/// A model's stream of positions has the axes of the first cell in the row's group of 1, 2, 4 and so on up to 128.
pub(crate) const GROUP_SIZES: usize = 8;

/// The most that `--image-max-tokens` may be.
pub(crate) const MOST_TOKENS: usize = 16384;

/// An encoder whose keys and shapes have been checked. Its rows are patches, a token's four after one another.
pub(crate) struct Vision {
    pub(crate) program: Program,
    pub(crate) stage: StageId,
    /// Fed with each patch's pixels.
    pub(crate) pixels: Buffer,
    /// Fed with each patch's row and column.
    pub(crate) places: Buffer,
    /// Each row is a quarter of its token's embedding.
    pub(crate) out: Buffer,
    /// A square of learned rows. It is stretched over the picture, and feeds the remaining buffer.
    pub(crate) table: Tensor,
    /// Pixels along a patch.
    pub(crate) patch: usize,
    /// The mean and the deviation of each colour.
    pub(crate) colours: [(f32, f32); 3],
    /// A picture is scaled to this many tokens.
    pub(crate) tokens: RangeInclusive<usize>,
}

impl Vision {
    /// Reads the encoder for a model of this width.
    pub(crate) fn build(file: &Gguf, model_width: usize, max_tokens: Option<usize>) -> Result<Self> {
        let source = &Source::new(file)?;
        check_kind(source)?;
        let (width, heads) = (source.size("vision.embedding_length")?, source.size("vision.attention.head_count")?);
        let (head, patch) = (width / heads, source.within("vision.patch_size", 8..=32)?);
        let sound = width.is_multiple_of(32) && width <= Standardize::WIDEST;
        source.require("vision.embedding_length", width, sound, "a multiple of 32, up to 4096")?;
        let sound = width.is_multiple_of(8 * heads) && head <= AttendAll::WIDEST;
        source.require("vision.attention.head_count", heads, sound, "such that a head is a multiple of 8 up to 80")?;
        let inner = source.size("vision.feed_forward_length")?;
        source.require("vision.feed_forward_length", inner, inner.is_multiple_of(16), "a multiple of 16")?;
        let (made, run) = (source.size("vision.projection_dim")?, MERGE * MERGE);
        let rule = format_args!("the model's width of {model_width}; give the mmproj file that came with the model");
        source.require("vision.projection_dim", made, made == model_width, rule)?;
        source.require("vision.projection_dim", made, made.is_multiple_of(16 * run), "a multiple of 64")?;
        let eps = source.number("vision.attention.layer_norm_epsilon", EPSILONS)?;

        let mut program = Program::default();
        let (stream, places, out) = (program.stream(width), program.stream(2), program.stream(made / run));
        let [pixels, normed, qkv, hidden] = [3 * patch * patch, width, 3 * width, inner].map(|n| program.local(n));
        let bias = |name: &str, width| source.tensor(&format!("{name}.bias"), &[width]);
        let matrix = |name: &str, columns, rows| source.tensor(&format!("{name}.weight"), &[columns, rows]);
        let project = |input, name: &str, rows, out| -> Result<Op> {
            Ok(Op::Project { input, parts: vec![(matrix(name, width, rows)?.into(), out)] })
        };
        let add = |input, matrix: Tensor| Op::ProjectAdd { input, matrix: matrix.into(), scale: 1.0, stream };
        // Each norm first adds the bias of the product before it.
        let standardize = |before: &str, name: &str| -> Result<Op> {
            let (weight, shift) = (source.tensor(&format!("{name}.weight"), &[width])?, bias(before, width)?);
            let norm = LayerNorm { weight, bias: bias(name, width)?, eps };
            Ok(Op::Standardize(Box::new(Standardize { stream, shift, norm, out: normed })))
        };
        let gelu = |buffer, bias| Op::AddBias { buffer, bias, activation: Some(Activation::Gelu) };
        // Half of the pairs turn by the patch's row, and half by its column.
        let columns = (0..head / 2).map(|pair| pair / (head / 4)).collect();
        let (frequencies, positions) = (rope::plain(1e4, head / 4).repeat(2), Positions { stream: places, columns });
        let rope = Rope { pairing: Pairing::Halves, offset: 0, frequencies, positions: Some(positions) };

        let mut ops = Vec::from([stream, places, pixels].map(|out| Op::Feed { out }));
        // The kernels of a video's two frames both take a still picture.
        for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
            ops.push(add(pixels, source.weights(name, &[&[3 * patch * patch, width], &[patch, patch, 3, width]])?));
        }
        let mut before = String::from("v.patch_embd");
        for block in 0..source.size("vision.block_count")? {
            let [first, fused, mixed, second, up, down] = ["ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down"]
                .map(|name| format!("v.blk.{block}.{name}"));
            let (rope, scale) = (rope.clone(), (head as f32).sqrt().recip());
            ops.extend([
                standardize(&before, &first)?,
                project(normed, &fused, 3 * width, qkv)?,
                Op::AttendAll(Box::new(AttendAll {
                    qkv,
                    bias: bias(&fused, 3 * width)?,
                    heads,
                    rope,
                    scale,
                    out: normed,
                })),
                add(normed, matrix(&mixed, width, width)?),
                standardize(&mixed, &second)?,
                project(normed, &up, inner, hidden)?,
                gelu(hidden, bias(&up, inner)?),
                add(hidden, matrix(&down, inner, width)?),
            ]);
            before = down;
        }
        let (merged, joined) = (program.local(width), run * width);
        ops.extend([
            standardize(&before, "v.post_ln")?,
            Op::ProjectRuns { input: normed, matrix: matrix("mm.0", joined, joined)?.into(), out: merged },
            gelu(merged, bias("mm.0", joined)?),
            Op::ProjectRuns { input: merged, matrix: matrix("mm.2", joined, made)?.into(), out },
            Op::AddBias { buffer: out, bias: bias("mm.2", made)?, activation: None },
        ]);
        let stage = program.add_stage(Stage { layers: vec![ops], head: None, prompts: true });
        let side = source.peek("v.position_embd.weight").map_or(1, Tensor::rows).isqrt();
        let table = matrix("v.position_embd", width, side * side)?;
        source.finish()?;
        let (colours, tokens) = (colours(source)?, tokens(source, patch, max_tokens)?);
        Ok(Self { program, stage, pixels, places, out, table, patch, colours, tokens })
    }

    /// The width of the model that it serves.
    pub(crate) fn model_width(&self) -> usize {
        MERGE * MERGE * self.program[self.out].width
    }
}

fn check_kind(source: &Source) -> Result<()> {
    if source.architecture != "clip" {
        let kind = source.architecture;
        return Err(source.error(format_args!("this is a {kind} file; --mmproj takes the model's mmproj file")));
    }
    let kind = source.get("projector_type", Metadata::string)?;
    source.require_stored("projector_type", kind == "qwen3vl_merger", "qwen3vl_merger: no other is implemented")?;
    let gelu = source.get("use_gelu", Metadata::optional_bool)? == Some(true);
    source.require("use_gelu", gelu, gelu, "true")?;
    let merge = source.optional_size("vision.spatial_merge_size")?.unwrap_or(MERGE);
    source.require("vision.spatial_merge_size", merge, merge == MERGE, MERGE)
}

fn colours(source: &Source) -> Result<[(f32, f32); 3]> {
    let three = |key, least: f32| -> Result<Vec<f32>> {
        let values = source.get(key, Metadata::optional_f32s)?.unwrap_or_default();
        let sound = values.len() == 3 && values.iter().all(|value| (least..=1.0).contains(value));
        source.require_stored(key, sound, format_args!("three numbers from {least} to 1"))?;
        Ok(values)
    };
    let (means, deviations) = (three("vision.image_mean", 0.0)?, three("vision.image_std", 0.01)?);
    Ok(std::array::from_fn(|colour| (means[colour], deviations[colour])))
}

/// The file's limits, or else llama.cpp's.
fn tokens(source: &Source, patch: usize, given: Option<usize>) -> Result<RangeInclusive<usize>> {
    let of_pixels = |key| -> Result<_> {
        Ok(source.optional_size(key)?.map(|pixels| (pixels / (MERGE * patch).pow(2)).clamp(1, MOST_TOKENS)))
    };
    let most = given.or(of_pixels("vision.image_max_pixels")?).unwrap_or(4096);
    Ok(of_pixels("vision.image_min_pixels")?.unwrap_or(8).min(most)..=most)
}

/// Makes every rotary pair of a model turn by one axis of the positions that the batch feeds, and gives their stream.
pub(super) fn feed_positions(program: &mut Program, source: &Source) -> Result<Buffer> {
    let sections = rope::sections(source)?.unwrap_or_default();
    source.require_stored(rope::SECTIONS, sections[0] > 0, "three counts of pairs, for a model that takes pictures")?;
    // The axes take the pairs in turn. Time takes those of an axis that has had its share.
    let all: usize = sections.iter().sum();
    let axis = |pair: usize| Some(pair % all % AXES).filter(|&axis| pair % all / AXES < sections[axis]);

    let stream = program.stream(AXES * GROUP_SIZES);
    for stage in &mut program.stages {
        stage.layers[0].insert(0, Op::Feed { out: stream });
        for op in stage.layers.iter_mut().flatten() {
            let group = if let Op::Pool(op) = op { program.caches[op.cache.index()].group() } else { 1 };
            let Some(rope) = op.rope_mut() else { continue };
            let column = |pair| AXES * group.ilog2() as usize + axis(pair).unwrap_or(0);
            rope.positions = Some(Positions { stream, columns: (0..rope.frequencies.len()).map(column).collect() });
        }
    }
    Ok(stream)
}
