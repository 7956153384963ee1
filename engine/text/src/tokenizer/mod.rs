//! Text to tokens and back, with the ids that llama.cpp gives for the same file.

mod bpe;
mod class;
mod load;
mod merge;
mod split;
mod spm;
mod strings;

use std::borrow::Cow;

use self::strings::{Spellings, Strings};
use crate::Token;

/// In quoted text, says that no special token starts at the next character. It is a Unicode noncharacter, which
/// passes unchanged through whatever a template does to a string.
const QUOTE: char = '\u{fdd0}';

/// In quoted text, stands for an image. No text is quoted to this.
pub(crate) const PICTURE: &str = "\u{fdd0}\u{fffc}";

/// A model's tokenizer: BPE or SentencePiece.
pub struct Tokenizer {
    algorithm: Algorithm,
    spellings: Spellings,
    pieces: Strings,
    kinds: Vec<Kind>,
    /// By first byte, the lengths of the control and user-defined tokens, longest first.
    special_lengths: Vec<Vec<usize>>,
    bos: Option<Token>,
    eos: Option<Token>,
    ends: Vec<Token>,
    suppressed: Vec<Token>,
    add_bos: bool,
}

enum Algorithm {
    Bpe(bpe::Bpe),
    Spm(spm::Spm),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Normal,
    Control,
    /// Matched whole in any text, like Qwen's `<think>`.
    UserDefined,
    Unused,
    Byte,
}

/// How [`Tokenizer::encode_with`] reads its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encode {
    add_bos: bool,
    parse_control: bool,
}

impl Encode {
    /// A raw prompt, with the BOS token and with control tokens.
    pub const PROMPT: Self = Self { add_bos: true, parse_control: true };
    /// Text and nothing else.
    pub const TEXT: Self = Self { add_bos: false, parse_control: false };

    /// Whether to start with the BOS token, if the model expects one and the text does not begin with it.
    pub const fn add_bos(self, add_bos: bool) -> Self {
        Self { add_bos, ..self }
    }

    /// Whether to read the spelling of a control token as that token.
    pub const fn parse_control(self, parse_control: bool) -> Self {
        Self { parse_control, ..self }
    }
}

impl Tokenizer {
    /// Tokenizes a raw prompt: see [`Encode::PROMPT`].
    pub fn encode(&self, text: &str) -> Vec<Token> {
        self.encode_with(text, Encode::PROMPT)
    }

    /// Tokenizes `text`.
    pub fn encode_with(&self, text: &str, how: Encode) -> Vec<Token> {
        self.tokenize(text, how, false).0
    }

    /// The text of `tokens`, control tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes of a token, which may be part of a character. Padding and ids beyond the vocabulary have none.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        self.pieces.get(token)
    }

    /// The number of tokens in the vocabulary.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary does not load")]
    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    /// The token that marks the start of a text, whether or not the model expects it.
    pub fn bos(&self) -> Option<Token> {
        self.bos
    }

    /// The end token that the file names.
    pub fn eos(&self) -> Option<Token> {
        self.eos
    }

    /// Every token that ends a generation, in ascending order.
    pub fn end_tokens(&self) -> &[Token] {
        &self.ends
    }

    /// The tokens that the model must never write, in ascending order.
    pub fn suppressed_tokens(&self) -> &[Token] {
        &self.suppressed
    }

    /// Whether `token` ends a generation.
    pub fn is_end(&self, token: Token) -> bool {
        self.ends.contains(&token)
    }

    /// Whether `token` gives structure, like `<|im_start|>`, and is not text.
    pub fn is_control(&self, token: Token) -> bool {
        self.kinds.get(token as usize) == Some(&Kind::Control)
    }

    /// Marks `text` so that [`Self::encode_quoted`] reads no control token in it, whatever it is embedded in.
    pub(crate) fn quote(&self, text: &str) -> String {
        let mut quoted = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            if c == QUOTE || self.special_at(&text[at..], true).is_some_and(|(token, _)| self.is_control(token)) {
                quoted.push(QUOTE);
            }
            quoted.push(c);
        }
        quoted
    }

    /// Tokenizes a prompt, parts of which went through [`Self::quote`]. Also gives the offset of each [`PICTURE`].
    pub(crate) fn encode_quoted(&self, text: &str) -> (Vec<Token>, Vec<usize>) {
        self.tokenize(text, Encode::PROMPT, true)
    }

    fn tokenize(&self, text: &str, how: Encode, quoted: bool) -> (Vec<Token>, Vec<usize>) {
        let (mut tokens, mut pictures) = (Vec::new(), Vec::new());
        let ordinary = |text: &str, tokens: &mut Vec<Token>| {
            let text = if quoted { unquote(text) } else { text.into() };
            match &self.algorithm {
                _ if text.is_empty() => {}
                Algorithm::Bpe(bpe) => bpe.encode(&text, &self.spellings, tokens),
                Algorithm::Spm(spm) => spm.encode(&text, &self.spellings, tokens),
            }
        };
        let mut done = 0;
        let mut chars = text.char_indices();
        while let Some((at, c)) = chars.next() {
            if quoted && c == QUOTE {
                chars.next();
                if at >= done && text[at..].starts_with(PICTURE) {
                    ordinary(&text[done..at], &mut tokens);
                    pictures.push(tokens.len());
                    done = at + PICTURE.len();
                }
            } else if at >= done
                && let Some((token, length)) = self.special_at(&text[at..], how.parse_control)
            {
                ordinary(&text[done..at], &mut tokens);
                tokens.push(token);
                done = at + length;
            }
        }
        ordinary(&text[done..], &mut tokens);
        if let Some(bos) = self.bos.filter(|bos| how.add_bos && self.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
            pictures.iter_mut().for_each(|at| *at += 1);
        }
        (tokens, pictures)
    }

    /// The longest special token that `text` starts with, and its length.
    fn special_at(&self, text: &str, control: bool) -> Option<(Token, usize)> {
        self.special_lengths[usize::from(text.bytes().next()?)].iter().find_map(|&length| {
            let token = self.spellings.find(text.as_bytes().get(..length)?)?;
            let kind = self.kinds[token as usize];
            (kind == Kind::UserDefined || (control && kind == Kind::Control)).then_some((token, length))
        })
    }
}

/// Undoes [`Tokenizer::quote`].
fn unquote(text: &str) -> Cow<'_, str> {
    if !text.contains(QUOTE) {
        return text.into();
    }
    let mut chars = text.chars();
    std::iter::from_fn(|| chars.next().and_then(|c| if c == QUOTE { chars.next() } else { Some(c) })).collect()
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("len", &self.len()).field("ends", &self.ends).finish_non_exhaustive()
    }
}
