//! Many short strings in one allocation, which is what makes a large vocabulary quick to load.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::Token;

/// One byte string per token.
#[derive(Default)]
pub(super) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Strings {
    /// Adds the string that `write` appends.
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.ends.push(self.bytes.len());
    }

    /// The string of `token`, empty beyond the last.
    pub fn get(&self, token: Token) -> &[u8] {
        let index = token as usize;
        let Some(&end) = self.ends.get(index) else { return &[] };
        &self.bytes[index.checked_sub(1).map_or(0, |previous| self.ends[previous])..end]
    }
}

/// Finds a token by its spelling in the model file.
pub(super) struct Spellings {
    strings: Strings,
    table: HashTable<Token>,
    hasher: RandomState,
}

impl Spellings {
    /// Of tokens that are spelled alike, the last is found.
    pub fn new(spellings: &[&str]) -> Self {
        let hasher = RandomState::default();
        let mut strings = Strings::default();
        let mut table = HashTable::with_capacity(spellings.len());
        for (token, spelling) in (0..).zip(spellings) {
            let spelling = spelling.as_bytes();
            strings.push(|bytes| bytes.extend_from_slice(spelling));
            let same = |&other: &Token| strings.get(other) == spelling;
            table.entry(hasher.hash_one(spelling), same, |&other| hasher.hash_one(strings.get(other))).insert(token);
        }
        Self { strings, table, hasher }
    }

    /// How many different spellings there are.
    pub fn distinct(&self) -> usize {
        self.table.len()
    }

    pub fn get(&self, token: Token) -> &[u8] {
        self.strings.get(token)
    }

    pub fn find(&self, spelling: &[u8]) -> Option<Token> {
        self.table.find(self.hasher.hash_one(spelling), |&token| self.strings.get(token) == spelling).copied()
    }
}
