//! `minicpmv4_6` and `minicpmv4_7`: SigLIP, which joins squares of four rows in its middle, and a merger that does so
//! again. A file in the "4x" mode has only the second.

use super::tower::{Attending, PATCHES, Shape, Tower};
use super::{Step, Style, Vision, colours, patch};
use crate::Result;
use crate::source::Source;
use strata_gguf::Metadata;
use strata_ops::Buffer;

const RUN: usize = 4;

pub(super) fn build(source: &Source, model_width: usize, most: Option<usize>) -> Result<Vision> {
    build_either(source, model_width, most, false)
}

pub(super) fn build_on_canvas(source: &Source, model_width: usize, most: Option<usize>) -> Result<Vision> {
    // It repeats some rows of the model's embedding.
    source.tensor("v.tok_embd_sep", &[model_width, 4])?;
    build_either(source, model_width, most, true)
}

fn build_either(source: &Source, model_width: usize, given: Option<usize>, on_canvas: bool) -> Result<Vision> {
    let (shape, patch, mut t) = (Shape::read(source)?, patch(source)?, Tower::new(source)?);
    let key = "vision.projector.scale_factor";
    let (width, merge) = (shape.width, source.optional_size(key)?.unwrap_or(4));
    source.require(key, merge, [2, 4].contains(&merge), "2 or 4")?;

    let (kernel, bias) = (t.kernel(PATCHES, patch, width)?, source.beside(PATCHES, "bias", &[width])?);
    let mut stream = t.fed_stream(width, vec![Step::AddNearest(t.square_table(width)?)]);
    t.add_patches(vec![kernel], bias, stream);
    let (how, middle) = (Attending::plain(shape), (merge == 4).then(|| middle(source, shape)).transpose()?);
    for block in 0..shape.blocks {
        t.block(block, stream, shape.inner, &how)?;
        if middle == Some(block) {
            stream = join(&mut t, stream, shape, &how)?;
        }
    }
    t.end_normed(stream, RUN)?;
    let steps = vec![Step::Joined, Step::Norm(t.layer_norm("mm.input_norm", RUN * width)?)];
    t.merger(["mm.up", "mm.down"], [RUN * width, model_width], steps)?;

    let side = source.within("vision.image_size", 4 * patch..=128 * patch)?;
    let (along, key) = (side.div_ceil(merge * patch), "vision.max_slice_nums");
    let own = source.optional_size(key)?.map_or(Ok(9), |_| source.within(key, 1..=64))?;
    let most = given.map_or(own, |tokens| own.min((tokens / (along * along)).saturating_sub(1)));
    let most = if most < 2 { 0 } else { most };
    let (tokens, tile_tokens) = (1..=(most + 1) * along * along, most_in_a_tile(along));
    let (merges, style) = (vec![2; merge / 2], Style::Sliced { side, most, on_canvas });
    Ok(Vision { passes: t.passes, patch, merges, colours: colours(source)?, tokens, tile_tokens, style })
}

/// The most tokens of a tile that would have this many along each side if it were square. Rounding adds the most to one
/// that is very narrow.
pub fn most_in_a_tile(along: usize) -> usize {
    2 * along * along + 32 * along
}

/// The block after which rows are joined.
fn middle(source: &Source, shape: Shape) -> Result<usize> {
    let key = "vision.wa_layer_indexes";
    let block = source.get(key, Metadata::optional_ints)?.and_then(|blocks| blocks.first().copied()).unwrap_or(0);
    source.require_stored(key, (0..shape.blocks as i64).contains(&block), "a block of the encoder")?;
    Ok(block as usize)
}

/// The rows of each square attend among themselves. The next pass starts from their mean, and a network over all four.
fn join(t: &mut Tower, stream: Buffer, shape: Shape, how: &Attending) -> Result<Buffer> {
    t.attention("v.vit_merger", stream, &Attending { run: Some(RUN), ..how.clone() })?;
    t.end_pass(stream, RUN * RUN);
    let (stream, norm) =
        (t.fed_stream(shape.width, vec![Step::Mean]), t.layer_norm("v.vit_merger.ds_ln", RUN * shape.width)?);
    let joined = t.fed_local(RUN * shape.width, vec![Step::Joined, Step::Norm(norm)]);
    let hidden = t.gelu("v.vit_merger.ds_ffn_up", joined, RUN * shape.inner, None)?;
    t.add("v.vit_merger.ds_ffn_down", hidden, stream)?;
    Ok(stream)
}
