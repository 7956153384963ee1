//! The sublayer in which hashed n-grams join the residual streams.

use super::MAX_TAPS;
use super::residual::norm_of_each;
use crate::Result;
use crate::block::Block;
use crate::builder::Builder;
use crate::ngrams::{Ngrams, TABLE};
use crate::source::Source;
use strata_gguf::Metadata;
use strata_ops::{Buffer, Convolve, Convolved, Op, Recall, RingSpec, STREAMS};

/// The one of the trunk's `blocks` before which the n-grams join the streams, if the model has a table.
pub(crate) fn place(source: &Source, blocks: usize) -> Result<Option<usize>> {
    let listed = source.get("ple.layers", Metadata::optional_ints)?.unwrap_or_default();
    let sound = match listed[..] {
        [] => !source.has(TABLE),
        [block] => (0..blocks as i64).contains(&block),
        _ => false,
    };
    source.require_stored("ple.layers", sound, format_args!("one of the {blocks} blocks"))?;
    Ok(listed.first().map(|&block| block as usize))
}

/// The rows give a value, which each stream gains as far as it agrees with their key, and then its convolution.
pub(crate) fn sublayer(b: &mut Builder, block: Block, streams: Buffer) -> Result<()> {
    let (source, width) = (block.source, STREAMS * b.width);
    let ngrams = Ngrams::read(source, b.embedding.rows())?;
    let (rows, dilation) = (b.local(ngrams.heads() * ngrams.table.columns()), ngrams.longest());
    b.ngrams = Some(ngrams);
    b.push(Op::Feed { out: rows });

    let norm = |b: &Builder, name| norm_of_each(b, source, &block.weight(name));
    let [key, value] = b.linear(block, rows, [("ple_key", width), ("ple_value", b.width)])?;
    let keys = b.normalized(key, norm(b, "ple_norm_key")?, STREAMS);
    let queries = b.normalized(streams, norm(b, "ple_norm_query")?, STREAMS);
    // These buffers are wide, so two of them serve a second time.
    b.push(Op::Recall(Recall { keys, queries, value, out: key, streams }));
    let input = b.normalize(key, norm(b, "ple_norm_conv")?, STREAMS, keys);

    let count = source.within("ple.conv_kernel", 2..=MAX_TAPS)?;
    let taps = block.tensor("ple_conv1d", &[count, width])?;
    let ring = b.ring(block, "n-grams", RingSpec { width, reach: (count - 1) * dilation });
    let result = Convolved::Added { stream: streams };
    b.push(Op::Convolve(Box::new(Convolve { input, times: None, taps, dilation, ring, result })));
    b.end_sublayer();
    Ok(())
}
