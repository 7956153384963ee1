//! The rotary positions with which a model reads an image's rows and columns.

use super::Style;
use crate::Result;
use crate::parts::rope;
use crate::source::Source;
use strata_gguf::Metadata;
use strata_ops::{Buffer, Op, Positions, Program};

/// Time, row and column.
pub const AXES: usize = 3;

/// A model's stream of positions has the axes of the first cell in the row's group of 1, 2, 4 and so on up to 128.
pub const GROUP_SIZES: usize = 8;

/// Makes every rotary pair of a model turn by one axis of the positions that the batch feeds, and gives their stream.
/// It does nothing if images are in line with the text.
pub(crate) fn feed_positions(program: &mut Program, source: &Source, style: Style) -> Result<Option<Buffer>> {
    // The order says where llama.cpp keeps an image's time, which differs with the encoder.
    let wanted = match style {
        Style::Qwen => "tyxz",
        Style::Sliced { on_canvas: true, .. } => "zyxt",
        Style::Sliced { .. } | Style::Gemma { .. } => return Ok(None),
    };
    let sections = rope::sections(source)?.unwrap_or_default();
    source.require_stored(rope::SECTIONS, sections[0] > 0, "three counts of pairs, for a model that takes images")?;
    let key = "rope.section_order";
    let order = source.get(key, Metadata::optional_string)?.unwrap_or("tyxz");
    source.require_stored(key, order == wanted, format_args!("{wanted:?} with this encoder"))?;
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
    Ok(Some(stream))
}
