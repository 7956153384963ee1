//! SentencePiece BPE with byte fallback, which GGUF calls `llama`.

use super::merge::Merger;
use super::strings::Spellings;
use crate::Token;

pub(super) const SPACE: &str = "\u{2581}";

pub(super) struct Spm {
    pub scores: Vec<f32>,
    /// Each stretch of text starts with a space that the user did not write.
    pub space_prefix: bool,
    pub unknown: Option<Token>,
}

impl Spm {
    pub fn encode(&self, text: &str, spellings: &Spellings, tokens: &mut Vec<Token>) {
        let spelled = [if self.space_prefix { SPACE } else { "" }, &text.replace(' ', SPACE)].concat();
        let rank = |token: Token, _| Some(rank(self.scores[token as usize]));
        let byte_token = |&byte: &u8| byte_token(byte, spellings).or_else(|| spellings.find(&[byte])).or(self.unknown);
        for (bytes, token) in Merger::default().merge(&spelled, spellings, rank) {
            match token {
                Some(token) => tokens.push(token),
                None => tokens.extend(bytes.iter().filter_map(byte_token)),
            }
        }
    }
}

/// An integer that falls as the score rises. Adding zero makes the two zeros one.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { 0x7fff_ffff - bits }
}

/// Appends the bytes that an ordinary token's spelling stands for.
pub(super) fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    bytes.extend_from_slice(spelling.replace(SPACE, " ").as_bytes());
}

/// The token with a spelling such as `<0x0A>`.
pub(super) fn byte_token(byte: u8, spellings: &Spellings) -> Option<Token> {
    spellings.find(format!("<0x{byte:02X}>").as_bytes())
}

/// The byte that a spelling such as `<0x0A>` stands for.
pub(super) fn byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
