//! `qwen3vl_merger`: the vision transformer that turns an image into rows of embeddings, and the rotary positions with
//! which a model reads those.

use crate::Result;
use crate::parts::rope;
use crate::source::{EPSILONS, Source};
use std::ops::RangeInclusive;
use strata_gguf::{Metadata, Tensor};
use strata_ops::{Activation, AttendAll, Buffer, LayerNorm, Op, Pairing, Positions, Program, Rope, Stage, StageId};

/// What an encoder's file names as its architecture.
pub(crate) const ARCHITECTURE: &str = "clip";

/// The architectures that take images.
pub(crate) const READERS: [&str; 3] = ["qwen35moe", "qwen35", "qwen4exp"];

/// A token is a square of this many patches a side.
pub const MERGE: usize = 2;

/// Time, row and column.
pub const AXES: usize = 3;

/// A model's stream of positions has the axes of the first cell in the row's group of 1, 2, 4 and so on up to 128.
pub const GROUP_SIZES: usize = 8;

/// The most that `--image-max-tokens` may be.
pub const MOST_TOKENS: usize = 16384;

/// An encoder whose keys and shapes have been checked. Its rows are patches, a token's four after one another.
pub struct Vision {
    /// Its operations.
    pub program: Program,
    /// The one stage of those.
    pub stage: StageId,
    /// Fed with each patch's pixels.
    pub pixels: Buffer,
    /// Fed with each patch's row and column.
    pub places: Buffer,
    /// Each row is a quarter of its token's embedding.
    pub out: Buffer,
    /// A square of learned rows. It is stretched over the image, and feeds the remaining buffer.
    pub table: Tensor,
    /// Pixels along a patch.
    pub patch: usize,
    /// The mean and the deviation of each colour.
    pub colours: [(f32, f32); 3],
    /// An image is scaled to this many tokens.
    pub tokens: RangeInclusive<usize>,
}

impl Vision {
    /// Reads the encoder for a model of this width.
    pub(crate) fn build(source: &Source, model_width: usize, max_tokens: Option<usize>) -> Result<Self> {
        check_kind(source)?;
        let (width, heads) = (source.size("vision.embedding_length")?, source.size("vision.attention.head_count")?);
        let (head, patch) = (width / heads, source.within("vision.patch_size", 8..=32)?);
        let sound = width.is_multiple_of(32) && width <= LayerNorm::WIDEST;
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
        let add_bias = |buffer, name: &str, width, activation| -> Result<Op> {
            Ok(Op::AddBias { buffer, bias: bias(name, width)?, activation })
        };
        let project = |name: &str, rows, out| -> Result<Op> {
            Ok(Op::Project { input: normed, parts: vec![(matrix(name, width, rows)?.into(), out)] })
        };
        let add = |input, matrix: Tensor| Op::ProjectAdd { input, matrix: matrix.into(), scale: 1.0, stream };
        let layer_norm = |name: &str| -> Result<Op> {
            let weight = source.tensor(&format!("{name}.weight"), &[width])?;
            let norm = LayerNorm { weight, bias: bias(name, width)?, eps };
            Ok(Op::LayerNorm { input: stream, norm, out: normed })
        };
        // Half of the pairs turn by the patch's row, and half by its column.
        let columns = (0..head / 2).map(|pair| pair / (head / 4)).collect();
        let (frequencies, positions) = (rope::plain(1e4, head / 4).repeat(2), Positions { stream: places, columns });
        let rope = Rope { pairing: Pairing::Halves, offset: 0, frequencies, positions: Some(positions) };

        let mut ops = Vec::from([stream, places, pixels].map(|out| Op::Feed { out }));
        // The kernels of a video's two frames both take a still image.
        for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
            let flat = [3 * patch * patch, width];
            ops.push(add(pixels, source.reshaped_weights(name, &[&[patch, patch, 3, width], &flat], &flat)?));
        }
        ops.push(add_bias(stream, "v.patch_embd", width, None)?);
        let side = source.rows("v.position_embd.weight").unwrap_or(1).isqrt();
        let table = matrix("v.position_embd", width, side * side)?;
        // Each sublayer is a layer, so that their local buffers can share memory.
        let mut layers = vec![ops];
        for block in 0..source.size("vision.block_count")? {
            let [first, fused, mixed, second, up, down] = ["ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down"]
                .map(|name| format!("v.blk.{block}.{name}"));
            let (rope, scale) = (rope.clone(), (head as f32).sqrt().recip());
            let attend = |bias| Op::AttendAll(Box::new(AttendAll { qkv, bias, heads, rope, scale, out: normed }));
            layers.push(vec![
                layer_norm(&first)?,
                project(&fused, 3 * width, qkv)?,
                attend(Some(bias(&fused, 3 * width)?)),
                add(normed, matrix(&mixed, width, width)?),
                add_bias(stream, &mixed, width, None)?,
            ]);
            layers.push(vec![
                layer_norm(&second)?,
                project(&up, inner, hidden)?,
                add_bias(hidden, &up, inner, Some(Activation::Gelu))?,
                add(hidden, matrix(&down, inner, width)?),
                add_bias(stream, &down, width, None)?,
            ]);
        }
        let (merged, joined) = (program.local(width), run * width);
        layers.push(vec![
            layer_norm("v.post_ln")?,
            Op::ProjectRuns { input: normed, matrix: matrix("mm.0", joined, joined)?.into(), out: merged },
            add_bias(merged, "mm.0", joined, Some(Activation::Gelu))?,
            Op::ProjectRuns { input: merged, matrix: matrix("mm.2", joined, made)?.into(), out },
            add_bias(out, "mm.2", made, None)?,
        ]);
        let stage = program.add_stage(Stage { layers, head: None, prompts: true });
        source.finish()?;
        let (colours, tokens) = (colours(source)?, tokens(source, patch, max_tokens)?);
        Ok(Self { program, stage, pixels, places, out, table, patch, colours, tokens })
    }

    /// The width of the model that it serves.
    pub fn model_width(&self) -> usize {
        MERGE * MERGE * self.program[self.out].width
    }
}

fn check_kind(source: &Source) -> Result<()> {
    if source.architecture != ARCHITECTURE {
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
pub(crate) fn feed_positions(program: &mut Program, source: &Source) -> Result<Buffer> {
    let sections = rope::sections(source)?.unwrap_or_default();
    source.require_stored(rope::SECTIONS, sections[0] > 0, "three counts of pairs, for a model that takes images")?;
    let key = "rope.section_order";
    let order = source.get(key, Metadata::optional_string)?.unwrap_or("tyxz");
    source.require_stored(key, order == "tyxz", "\"tyxz\": no other order of an image's axes is implemented")?;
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
