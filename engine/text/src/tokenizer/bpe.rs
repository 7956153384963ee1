//! BPE with ranked merges: over bytes, which GGUF calls `gpt2`, or over characters, which it calls `gemma4`.

use std::collections::HashMap;

use foldhash::fast::RandomState;

use super::merge::Merger;
use super::split::{self, Alphabet, Pre};
use super::spm;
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
    /// By the token that a merge makes and the length of its left part.
    ranks: HashMap<(Token, u32), u32, RandomState>,
}

impl Bpe {
    /// Fails with the rank of a merge that is no pair.
    pub fn new(pre: Pre, merges: &[&str], spellings: &Spellings) -> Result<Self, u32> {
        let mut ranks = HashMap::with_capacity_and_hasher(merges.len(), RandomState::default());
        let (mut joint, mut likely) = (Vec::new(), 0);
        for (rank, merge) in (0..).zip(merges.iter().map(|merge| merge.as_bytes())) {
            let space = (1..merge.len()).find(|&at| merge[at] == b' ').ok_or(rank)?;
            joint.clear();
            joint.extend_from_slice(&merge[..space]);
            joint.extend_from_slice(&merge[space + 1..]);
            // Tokens are mostly numbered in the order of their merges, which saves a cache miss for each.
            let token = if spellings.get(likely) == joint { Some(likely) } else { spellings.find(&joint) };
            if let Some(token) = token {
                ranks.entry((token, space as u32)).or_insert(rank);
                likely = token + 1;
            }
        }
        Ok(Self { pre, ranks })
    }

    pub fn encode(&self, text: &str, spellings: &Spellings, tokens: &mut Vec<Token>) {
        let (mut merger, mut spelled) = (Merger::default(), String::new());
        let rank = |token, left: usize| self.ranks.get(&(token, left as u32)).copied();
        split::words(self.pre.rules, text, &mut |word| {
            spelled.clear();
            let characters = self.pre.alphabet == Alphabet::Characters;
            if characters {
                spelled.push_str(&word.replace(' ', spm::SPACE));
            } else {
                spelled.extend(word.bytes().map(|byte| CHARS[usize::from(byte)]));
            }
            if (self.pre.whole_words || (characters && word.starts_with('\n')))
                && let Some(token) = spellings.find(spelled.as_bytes())
            {
                return tokens.push(token);
            }
            for (bytes, token) in merger.merge(&spelled, spellings, rank) {
                match token {
                    Some(token) => tokens.push(token),
                    None if characters => tokens.extend(bytes.iter().filter_map(|&it| spm::byte_token(it, spellings))),
                    // Some vocabularies lack a few control bytes. Their models were trained with those left out.
                    None => {}
                }
            }
        });
    }

    pub fn alphabet(&self) -> Alphabet {
        self.pre.alphabet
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
