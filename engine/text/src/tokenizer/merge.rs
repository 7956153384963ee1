//! Pair merging, shared by byte-level BPE and SentencePiece, in O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::strings::Spellings;
use crate::Token;

/// A stretch of the text. A symbol that was merged into its left neighbour is empty.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    token: Option<Token>,
    previous: Option<usize>,
    next: usize,
}

/// The lowest rank merges first, and the leftmost among equals.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: usize,
    end: usize,
    token: Token,
}

/// Scratch space, kept from word to word.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<Candidate>>,
}

impl Merger {
    /// Merges the characters of `text` and yields what remains, each with its token if it is one.
    ///
    /// `rank` says when two neighbours merge, from the token that they spell and the length of the left one.
    pub fn merge<'a>(
        &'a mut self,
        text: &'a str,
        spellings: &Spellings,
        rank: impl Fn(Token, usize) -> Option<u32>,
    ) -> impl Iterator<Item = (&'a [u8], Option<Token>)> {
        let Self { symbols, queue } = self;
        let bytes = text.as_bytes();
        symbols.clear();
        symbols.extend(text.char_indices().enumerate().map(|(index, (start, c))| {
            let end = start + c.len_utf8();
            Symbol {
                start,
                end,
                token: spellings.find(&bytes[start..end]),
                previous: index.checked_sub(1),
                next: index + 1,
            }
        }));
        let candidate = |symbols: &[Symbol], left: usize| {
            let (first, second) = (symbols[left], symbols.get(symbols[left].next)?);
            let token = spellings.find(&bytes[first.start..second.end])?;
            let rank = rank(token, first.end - first.start)?;
            Some(Reverse(Candidate { rank, left, end: second.end, token }))
        };
        queue.extend((0..symbols.len()).filter_map(|left| candidate(symbols, left)));
        while let Some(Reverse(Candidate { left, end, token, .. })) = queue.pop() {
            let first = symbols[left];
            let Some(&second) = symbols.get(first.next).filter(|next| next.end == end && first.start < first.end)
            else {
                continue;
            };
            symbols[first.next].end = second.start;
            symbols[left] = Symbol { end, token: Some(token), next: second.next, ..first };
            if let Some(after) = symbols.get_mut(second.next) {
                after.previous = Some(left);
            }
            queue.extend(first.previous.into_iter().chain([left]).filter_map(|left| candidate(symbols, left)));
        }
        symbols.iter().filter(|it| it.start < it.end).map(move |it| (&bytes[it.start..it.end], it.token))
    }
}
