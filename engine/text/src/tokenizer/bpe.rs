//! Byte-level BPE, which GGUF calls `gpt2`.

use std::collections::HashMap;

use foldhash::fast::RandomState;

use super::merge::Merger;
use super::split::{self, Pre};
use super::strings::Spellings;
use crate::Token;

/// The character that spells each byte: printable Latin-1 stands for itself, and the rest count up from U+0100.
const CHARS: [char; 256] = {
    let (mut chars, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        if matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) {
            chars[byte] = byte as u8 as char;
        } else {
            chars[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    chars
};

const BYTES: [Option<u8>; 0x144] = {
    let (mut bytes, mut byte) = ([None; 0x144], 0);
    while byte < 256 {
        bytes[CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) struct Bpe {
    pre: Pre,
    ranks: HashMap<(Token, Token), u32, RandomState>,
}

impl Bpe {
    pub fn new(pre: Pre, merges: &[&str], spellings: &Spellings) -> Self {
        let pair = |merge: &str| {
            let merge = merge.as_bytes();
            let space = 1 + merge.iter().skip(1).position(|&byte| byte == b' ')?;
            Some((spellings.find(&merge[..space])?, spellings.find(&merge[space + 1..])?))
        };
        let mut ranks = HashMap::with_capacity_and_hasher(merges.len(), RandomState::default());
        for (rank, merge) in (0..).zip(merges) {
            if let Some(pair) = pair(merge) {
                ranks.entry(pair).or_insert(rank);
            }
        }
        Self { pre, ranks }
    }

    pub fn encode(&self, text: &str, spellings: &Spellings, tokens: &mut Vec<Token>) {
        let (mut merger, mut spelled) = (Merger::default(), String::new());
        let pair = |left: Option<Token>, right: Option<Token>, joint: &[u8]| {
            Some((*self.ranks.get(&(left?, right?))?, spellings.find(joint)?))
        };
        split::words(self.pre.rules, text, &mut |word| {
            spelled.clear();
            spelled.extend(word.bytes().map(|byte| CHARS[usize::from(byte)]));
            if self.pre.whole_words
                && let Some(token) = spellings.find(spelled.as_bytes())
            {
                tokens.push(token);
            } else {
                // Some vocabularies lack a few control bytes. Their models were trained with those left out.
                tokens.extend(merger.merge(&spelled, spellings, pair).filter_map(|(_, token)| token));
            }
        });
    }
}

/// Appends the bytes that an ordinary token's spelling stands for.
pub(super) fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    for c in spelling.chars() {
        match BYTES.get(c as usize) {
            Some(&Some(byte)) => bytes.push(byte),
            _ => bytes.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}
