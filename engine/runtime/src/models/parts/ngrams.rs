//! The hashed n-gram embedding: a large table, of which the last few tokens choose some rows.

use super::MAX_TAPS;
use super::residual::norm_of_each;
use crate::models::block::Block;
use crate::models::builder::Builder;
use crate::models::source::Source;
use crate::{Result, Token};
use strata_gguf::{Metadata, Tensor};
use strata_ops::{Buffer, Convolve, Convolved, Op, Recall, RingSpec, STREAMS};

const TABLE: &str = "per_layer_token_embd.weight";
const MAX_LENGTH: usize = 8;
const MAX_HEADS_FOR_A_LENGTH: usize = 64;

/// The table, and the hash that finds a token's rows in it.
#[derive(Clone, Debug)]
pub(crate) struct Ngrams {
    pub(crate) table: Tensor,
    /// One for each token of the longest n-gram, the latest first.
    multipliers: Vec<u64>,
    /// Each head's first row and its number of rows. Those of the pairs come first, then those of the triples.
    heads: Vec<(u64, u64)>,
    /// Stands in for the tokens before the start, and for those behind itself.
    end: Token,
    /// Stands in for a picture's tokens.
    pub(crate) picture: Token,
}

impl Ngrams {
    fn read(source: &Source, vocabulary: usize) -> Result<Self> {
        let length = source.within("ple.ngram_size", 2..=MAX_LENGTH)?;
        let heads = (length - 1) * source.within("ple.heads_per_ngram", 1..=MAX_HEADS_FOR_A_LENGTH)?;
        let list = |key, count: usize, least: i64| -> Result<Vec<u64>> {
            let list = source.get(key, Metadata::ints)?;
            let sound = list.get(..count).is_some_and(|list| list.iter().all(|&entry| entry >= least));
            let rule = format_args!("a list of {count} numbers from {least} up");
            source.require_stored(key, sound, rule)?;
            Ok(list[..count].iter().map(|&entry| entry as u64).collect())
        };
        let (offsets, sizes) = (list("ple.head_offsets", heads, 0)?, list("ple.head_vocab_sizes", heads, 1)?);
        let heads: Vec<_> = offsets.into_iter().zip(sizes).collect();
        // Converters pad the table beyond the rows that the heads reach.
        let reached = heads.iter().map(|(first, rows)| (first + rows) as usize).max();
        let rows = reached.max(source.peek(TABLE).map(Tensor::rows)).expect("there is a head");
        let token = |key| source.within(key, 0..=vocabulary - 1).map(|token| token as Token);
        let (end, picture) = (token("ple.eos_token_id")?, "ple.image_token_id");
        Ok(Self {
            table: source.tensor(TABLE, &[source.size("embedding_length_per_layer_input")?, rows])?,
            multipliers: list("ple.layer_multipliers", length, 0)?,
            heads,
            end,
            picture: source.optional_size(picture)?.map_or(Ok(end), |_| token(picture))?,
        })
    }

    /// How many rows a token takes.
    pub(crate) fn heads(&self) -> usize {
        self.heads.len()
    }

    /// Appends the rows of each of `tokens`, which follow those `before` in their sequence.
    pub(crate) fn find_rows(&self, before: &[Token], tokens: &[Token], rows: &mut Vec<usize>) {
        let for_a_length = self.heads.len() / (self.multipliers.len() - 1);
        for (place, &token) in tokens.iter().enumerate() {
            let earlier = before.iter().chain(&tokens[..place]).rev().copied();
            let earlier = earlier.take_while(|&token| token != self.end).chain(std::iter::repeat(self.end));
            let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
            for ((token, multiplier), heads) in earlier.zip(&self.multipliers[1..]).zip(self.heads.chunks(for_a_length))
            {
                hash ^= u64::from(token).wrapping_mul(*multiplier);
                rows.extend(heads.iter().map(|(first, count)| (first + hash % count) as usize));
            }
        }
    }
}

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
    let (rows, dilation) = (b.local(ngrams.heads() * ngrams.table.columns()), ngrams.multipliers.len());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_token_hides_what_lies_behind_it_but_not_from_itself() {
        let table = strata_hub::headers("synth:qwen4exp-small").unwrap().tensor(TABLE).unwrap().clone();
        let ngrams = Ngrams {
            table,
            multipliers: vec![1, 16, 256],
            heads: vec![(0, 1 << 12), (1 << 12, 1 << 12)],
            end: 9,
            picture: 9,
        };
        let mut rows = Vec::new();
        ngrams.find_rows(&[], &[1, 2], &mut rows);
        ngrams.find_rows(&[1, 2], &[9, 3, 4, 5], &mut rows);
        // Each hexadecimal digit is a token, the latest last.
        let expected = [[0x91, 0x1991], [0x12, 0x1912], [0x29, 0x1129], [0x93, 0x1993], [0x34, 0x1934], [0x45, 0x1345]];
        assert_eq!(rows, expected.as_flattened());
    }
}
