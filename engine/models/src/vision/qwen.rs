//! `qwen3vl_merger`: SigLIP with rotary positions, and a token for each square of four patches.

use super::tower::{Attending, PATCHES, Shape, Tower};
use super::{MOST_TOKENS, Step, Style, Vision, colours, patch};
use crate::Result;
use crate::source::Source;

const MERGE: usize = 2;

pub(super) fn build(source: &Source, model_width: usize, most: Option<usize>) -> Result<Vision> {
    let (shape, patch, mut t) = (Shape::read(source)?, patch(source)?, Tower::new(source)?);
    let (width, run) = (shape.width, MERGE * MERGE);
    let merge = source.optional_size("vision.spatial_merge_size")?.unwrap_or(MERGE);
    source.require("vision.spatial_merge_size", merge, merge == MERGE, MERGE)?;

    // The kernels of a video's two frames both take a still image.
    let kernels = vec![t.kernel(PATCHES, patch, width)?, t.kernel(&format!("{PATCHES}.1"), patch, width)?];
    let bias = source.beside(PATCHES, "bias", &[width])?;
    let stream = t.fed_stream(width, vec![Step::AddBlended(t.square_table(width)?)]);
    let how = Attending::plain(shape).turned(1e4, t.fed_stream(2, vec![Step::Place]), [0, 1]);
    t.add_patches(kernels, bias, stream);
    (0..shape.blocks).try_for_each(|block| t.block(block, stream, shape.inner, &how))?;
    t.end_normed(stream, run)?;
    t.merger(["mm.0", "mm.2"], [run * width, model_width], vec![Step::Joined])?;

    // The file's limits, or else llama.cpp's.
    let of_pixels = |key| -> Result<_> {
        Ok(source.optional_size(key)?.map(|pixels| (pixels / (MERGE * patch).pow(2)).clamp(1, MOST_TOKENS)))
    };
    let most = most.or(of_pixels("vision.image_max_pixels")?).unwrap_or(4096);
    let tokens = of_pixels("vision.image_min_pixels")?.unwrap_or(8).min(most)..=most;
    let (merges, colours) = (vec![MERGE], colours(source)?);
    Ok(Vision { passes: t.passes, patch, merges, colours, tokens, tile_tokens: most, style: Style::Qwen })
}
