//! `gemma4v`: a transformer with Gemma's norms, and a token for the mean of each square of nine patches.
//! `gemma4uv`, of the 12B model, has no transformer, and a patch for each token.

use super::tower::{Attending, PATCHES, POSITIONS, Shape, Tower};
use super::{Step, Style, Vision, colours, patch};
use crate::Result;
use crate::source::Source;
use std::ops::RangeInclusive;
use strata_gguf::Tensor;
use strata_ops::{Buffer, LayerNorm, Op};

/// E2B and E4B read an image as they do text. No key says so, and llama.cpp knows them by their widths too.
const CAUSAL_WIDTHS: [usize; 2] = [1536, 2560];

pub(super) fn build(source: &Source, model_width: usize, most: Option<usize>) -> Result<Vision> {
    let (shape, patch, merge, mut t) = (Shape::read(source)?, patch(source)?, merge(source)?, Tower::new(source)?);
    let (width, table) = (shape.width, table(source, shape.width)?);
    let (tokens, stream) = (tokens(&table, merge, most), t.fed_stream(width, vec![Step::AddByAxis(table)]));
    let how = Attending::plain(shape).turned(100.0, t.fed_stream(2, vec![Step::Place]), [1, 0]);
    let how = Attending { sections: 2, scale: 1.0, ..how };
    t.add_patches(vec![t.kernel(PATCHES, patch, width)?], None, stream);
    (0..shape.blocks).try_for_each(|index| block(&mut t, source, &format!("v.blk.{index}"), stream, shape, &how))?;
    t.end_pass(stream, merge * merge);

    let mut steps = vec![Step::Mean, Step::Scale((width as f32).sqrt())];
    if source.has("v.std_bias") {
        steps
            .push(Step::Standardize([source.tensor("v.std_bias", &[width])?, source.tensor("v.std_scale", &[width])?]));
    }
    embedder(&mut t, source, [width, model_width], steps)?;
    // Its pixels reach from −1 to 1.
    let colours = colours(source)?.map(|(mean, deviation)| (mean + deviation / 2.0, deviation / 2.0));
    let (style, tile_tokens) = (Style::Gemma { is_mutual: !CAUSAL_WIDTHS.contains(&model_width) }, *tokens.end());
    Ok(Vision { passes: t.passes, patch, merges: vec![merge], colours, tokens, tile_tokens, style })
}

pub(super) fn build_unified(source: &Source, model_width: usize, most: Option<usize>) -> Result<Vision> {
    let (patch, mut t) = (patch(source)? * merge(source)?, Tower::new(source)?);
    let (width, pixels) = (source.size("vision.embedding_length")?, 3 * patch * patch);
    source.require("vision.embedding_length", width, width.is_multiple_of(32), "a multiple of 32")?;
    source.require_stored("vision.patch_size", pixels.is_multiple_of(32), "a multiple of 8")?;
    // They have PyTorch's own epsilon.
    let norm = |number, width| -> Result<Step> {
        Ok(Step::Norm(LayerNorm { eps: 1e-5, ..t.layer_norm(&format!("v.patch_norm.{number}"), width)? }))
    };
    let (first, table) = (vec![Step::Pixels, norm(1, pixels)?], table(source, width)?);
    let tokens = tokens(&table, 1, most);
    let second = vec![Step::Joined, norm(2, width)?, Step::AddByAxis(table), norm(3, width)?];
    let input = t.fed_local(pixels, first);
    let out = t.project(t.matrix("v.patch_embd", pixels, width)?, input);
    t.end_pass(out, 1);
    embedder(&mut t, source, [width, model_width], second)?;
    let (style, tile_tokens) = (Style::Gemma { is_mutual: true }, *tokens.end());
    Ok(Vision { passes: t.passes, patch, merges: Vec::new(), colours: colours(source)?, tokens, tile_tokens, style })
}

fn merge(source: &Source) -> Result<usize> {
    let key = "vision.projector.scale_factor";
    source.value(key).map_or(Ok(3), |_| source.within(key, 1..=4))
}

fn table(source: &Source, width: usize) -> Result<Tensor> {
    source.tensor(POSITIONS, &[width, (source.rows(POSITIONS).unwrap_or(0) / 2).max(4), 2])
}

/// llama.cpp's limits. No side of an image may reach beyond the table of positions.
fn tokens(table: &Tensor, merge: usize, given: Option<usize>) -> RangeInclusive<usize> {
    let most = given.unwrap_or(1120).min(table.rows() / 2 / merge);
    most.min(70)..=most
}

fn block(t: &mut Tower, source: &Source, prefix: &str, stream: Buffer, shape: Shape, how: &Attending) -> Result<()> {
    let name = |part: &str| format!("{prefix}.{part}");
    let add = |t: &mut Tower, [matrix, norm]: [&str; 2], input, scale| -> Result<()> {
        let input = t.linear(&name(matrix), input, shape.width, ["result", "limited result"])?;
        t.push(Op::NormAdd { input, norm: t.norm(Some(&name(norm)), shape.width)?, stream, scale });
        t.end_sublayer();
        Ok(())
    };
    let normed = t.rms_normed(Some(&name("ln1")), stream)?;
    let [q, k] = ["attn_q_norm", "attn_k_norm"].map(|part| t.norm(Some(&name(part)), shape.head()));
    t.attend(prefix, normed, how, Some([q?, k?, t.norm(None, shape.head())?]))?;
    add(t, ["attn_out", "attn_post_norm"], normed, 1.0)?;

    let normed = t.rms_normed(Some(&name("ln2")), stream)?;
    let up = t.linear(&name("ffn_up"), normed, shape.inner, ["up", "limited up"])?;
    let hidden = t.gelu(&name("ffn_gate"), normed, shape.inner, Some(up))?;
    let scale = name("out_scale.weight");
    let [scale] = if source.has(&scale) { source.scalars(&scale)? } else { [1.0] };
    add(t, ["ffn_down", "ffn_post_norm"], hidden, scale)
}

/// The last pass, over the rows that the steps give.
fn embedder(t: &mut Tower, source: &Source, [width, model_width]: [usize; 2], steps: Vec<Step>) -> Result<()> {
    // The file may hold the encoder of sound too.
    source.skip_starting(&["a.", "mm.a."]);
    let input = t.fed_stream(width, steps);
    let normed = t.rms_normed(None, input)?;
    let out = t.project(t.matrix("mm.input_projection", width, model_width)?, normed);
    t.end_pass(out, 1);
    Ok(())
}
