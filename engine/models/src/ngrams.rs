//! The hashed n-gram embedding: a large table, of which the last few tokens choose some rows.

use crate::Result;
use crate::source::Source;
use strata_gguf::{Metadata, Tensor};

type Token = u32;

pub(crate) const TABLE: &str = "per_layer_token_embd.weight";
const MAX_LENGTH: usize = 8;
const MAX_HEADS_FOR_A_LENGTH: usize = 64;

/// The table, and the hash that finds a token's rows in it.
#[derive(Clone, Debug)]
pub struct Ngrams {
    /// A row for each hash.
    pub table: Tensor,
    /// One for each token of the longest n-gram, the latest first.
    multipliers: Vec<u64>,
    /// Each head's first row and its number of rows. Those of the pairs come first, then those of the triples.
    heads: Vec<(u64, u64)>,
    /// Stands in for the tokens before the start, and for those behind itself.
    end: Token,
    /// Stands in for an image's tokens.
    pub image: Token,
}

impl Ngrams {
    pub(crate) fn read(source: &Source, vocabulary: usize) -> Result<Self> {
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
        let rows = reached.max(source.rows(TABLE)).expect("there is a head");
        let token = |key| source.within(key, 0..=vocabulary - 1).map(|token| token as Token);
        let (end, image) = (token("ple.eos_token_id")?, "ple.image_token_id");
        Ok(Self {
            table: source.tensor(TABLE, &[source.size("embedding_length_per_layer_input")?, rows])?,
            multipliers: list("ple.layer_multipliers", length, 0)?,
            heads,
            end,
            image: source.optional_size(image)?.map_or(Ok(end), |_| token(image))?,
        })
    }

    /// How many rows a token takes.
    pub fn heads(&self) -> usize {
        self.heads.len()
    }

    /// The tokens of the longest n-gram.
    pub(crate) fn longest(&self) -> usize {
        self.multipliers.len()
    }

    /// Appends the rows of each of `tokens`, which follow those `before` in their sequence.
    pub fn find_rows(&self, before: &[Token], tokens: &[Token], rows: &mut Vec<usize>) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::{TensorInfo, WeightType};

    #[test]
    fn the_end_token_hides_what_lies_behind_it_but_not_from_itself() {
        let table = TensorInfo::new(TABLE, [32, 2 << 12], WeightType::F32).into();
        let ngrams = Ngrams {
            table,
            multipliers: vec![1, 16, 256],
            heads: vec![(0, 1 << 12), (1 << 12, 1 << 12)],
            end: 9,
            image: 9,
        };
        let mut rows = Vec::new();
        ngrams.find_rows(&[], &[1, 2], &mut rows);
        ngrams.find_rows(&[1, 2], &[9, 3, 4, 5], &mut rows);
        // Each hexadecimal digit is a token, the latest last.
        let expected = [[0x91, 0x1991], [0x12, 0x1912], [0x29, 0x1129], [0x93, 0x1993], [0x34, 0x1934], [0x45, 0x1345]];
        assert_eq!(rows, expected.as_flattened());
    }
}
