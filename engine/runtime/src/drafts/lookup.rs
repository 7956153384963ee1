//! Drafts from the conversation itself: what followed the last tokens when they came before.

use crate::Token;
use std::num::NonZeroU32;

/// The tokens that must match.
const GRAM: usize = 3;
const TABLE_BITS: u32 = 16;

/// An index of a sequence that only grows.
#[derive(Default)]
pub(crate) struct Lookup {
    /// For each hash of a gram, where the latest such gram ends.
    ends: Vec<Option<NonZeroU32>>,
    /// Grams that end before this are in the table.
    indexed: usize,
}

impl Lookup {
    /// `count` tokens that may follow `tokens`, or none.
    pub(crate) fn draft(&mut self, tokens: &[Token], count: usize) -> Vec<Token> {
        if count == 0 || tokens.len() <= GRAM {
            return Vec::new();
        }
        let gram = |end: usize| &tokens[end - GRAM..end];
        let place = |end: usize| {
            let hash = gram(end).iter().fold(0u32, |hash, &token| (hash ^ token).wrapping_mul(0x9e37_79b1));
            (hash >> (u32::BITS - TABLE_BITS)) as usize
        };
        self.ends.resize(1 << TABLE_BITS, None);
        for end in self.indexed.max(GRAM)..tokens.len() {
            self.ends[place(end)] = NonZeroU32::new(end as u32);
        }
        self.indexed = tokens.len();
        let found = self.ends[place(tokens.len())].map(|end| end.get() as usize);
        let found = found.filter(|&end| gram(end) == gram(tokens.len()));
        // A match near the end is a loop, which goes round again.
        found.map_or_else(Vec::new, |end| tokens[end..].iter().copied().cycle().take(count).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_latest_match_is_continued() {
        let tokens = [1, 2, 3, 4, 5, 1, 2, 3, 6, 1, 2, 3];
        let mut lookup = super::Lookup::default();
        assert!(lookup.draft(&tokens[..7], 2).is_empty());
        assert_eq!(lookup.draft(&tokens[..8], 2), [4, 5]);
        assert_eq!(lookup.draft(&tokens, 6), [6, 1, 2, 3, 6, 1]);
    }
}
