//! Generated tokens to text, as they arrive.

use std::sync::Arc;

use crate::{Token, Tokenizer};

/// Decodes bytes that arrive in pieces, with the result of [`String::from_utf8_lossy`] on the whole.
#[derive(Debug, Default)]
struct Utf8Decoder {
    pending: Vec<u8>,
}

impl Utf8Decoder {
    /// Returns the characters that `bytes` complete.
    fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// Returns U+FFFD if the bytes ended inside a character.
    fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

/// Cuts text at the first stop string to be completed, and holds back what may be the start of one.
#[derive(Debug, Default)]
pub(crate) struct StopMatcher {
    stops: Vec<String>,
    held: String,
    matched: Option<usize>,
}

impl StopMatcher {
    /// Empty strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        Self {
            stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            held: String::new(),
            matched: None,
        }
    }

    /// Returns the text that is now known to precede any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let found =
            self.stops.iter().enumerate().filter_map(|(index, stop)| {
                self.held.find(stop.as_str()).map(|start| (start + stop.len(), start, index))
            });
        if let Some((_, start, index)) = found.min() {
            self.matched = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let ready = self.stops.iter().map(|stop| before_partial(&self.held, stop)).min().unwrap_or(self.held.len());
        self.held.drain(..ready).collect()
    }

    /// The stop string that ended the text.
    pub fn stopped(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// The length of `text` without its longest ending that `marker` starts with.
pub(crate) fn before_partial(text: &str, marker: &str) -> usize {
    (text.len().saturating_sub(marker.len())..text.len())
        .find(|&start| marker.as_bytes().starts_with(&text.as_bytes()[start..]))
        .unwrap_or(text.len())
}

/// Turns generated tokens into valid UTF-8, without control tokens, up to a stop string.
#[derive(Debug)]
pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    decoder: Utf8Decoder,
    stops: StopMatcher,
    /// The spellings of the control tokens that are not dropped.
    kept: Vec<String>,
}

impl TextStream {
    /// A stream that ends at any of `stops`, which may also spell control tokens.
    pub fn new(tokenizer: &Arc<Tokenizer>, stops: &[String]) -> Self {
        let tokenizer = Arc::clone(tokenizer);
        Self { tokenizer, decoder: Utf8Decoder::default(), stops: StopMatcher::new(stops), kept: stops.to_vec() }
    }

    /// Keeps the control tokens with these spellings: pass [`crate::Syntax::markers`] when the text will be parsed.
    pub fn keeping(self, markers: Vec<&'static str>) -> Self {
        self.spelling(&markers)
    }

    pub(crate) fn spelling(mut self, spellings: &[impl ToString]) -> Self {
        self.kept.extend(spellings.iter().map(ToString::to_string));
        self
    }

    /// Returns the text that `token` makes final, which may be none.
    pub fn push(&mut self, token: Token) -> String {
        let bytes = self.tokenizer.token_bytes(token);
        if self.tokenizer.is_control(token) && !self.kept.iter().any(|spelling| spelling.as_bytes() == bytes) {
            return String::new();
        }
        self.stops.push(&self.decoder.push(bytes))
    }

    /// The stop string that ended the text.
    pub fn stopped(&self) -> Option<&str> {
        self.stops.stopped()
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> String {
        self.stops.push(&self.decoder.finish()) + &self.stops.finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const AWKWARD_BYTES: &[u8] = &[97, 0x80, 0x9f, 0xa9, 0xc3, 0xe2, 0xed, 0xf0, 0xff];

    proptest! {
        #[test]
        fn decoding_in_pieces_is_decoding_the_whole(
            pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(AWKWARD_BYTES), 0..4), 0..12),
        ) {
            let mut decoder = Utf8Decoder::default();
            let text = pieces.iter().map(|piece| decoder.push(piece)).collect::<String>() + &decoder.finish();
            prop_assert_eq!(text, String::from_utf8_lossy(&pieces.concat()).into_owned());
        }

        #[test]
        fn text_ends_at_the_first_stop_to_be_completed(
            pieces in prop::collection::vec("[abé]{0,4}", 0..8),
            stops in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let whole = pieces.concat();
            let cut = |end| stops.iter().filter_map(|stop| whole.get(..end)?.strip_suffix(stop.as_str())).min();
            let expected = (0..=whole.len()).find_map(cut);
            let mut matcher = StopMatcher::new(&stops);
            let text = pieces.iter().map(|piece| matcher.push(piece)).collect::<String>() + &matcher.finish();
            prop_assert_eq!(matcher.stopped().is_some(), expected.is_some());
            prop_assert_eq!(text, expected.unwrap_or(&whole));
        }
    }
}
