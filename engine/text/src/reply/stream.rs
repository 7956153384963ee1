//! Generated tokens to the parts of a reply.

use std::sync::Arc;

use super::{Delta, ReplyParser};
use crate::stream::StopMatcher;
use crate::{TextStream, Token, Tokenizer};

/// A [`TextStream`] and a [`ReplyParser`] in one. Its stop strings apply to the answer, not to reasoning or calls.
#[derive(Debug)]
pub struct ReplyStream {
    text: TextStream,
    parser: ReplyParser,
}

impl ReplyStream {
    /// A stream that ends at any of `stops`, which may also spell control tokens.
    pub fn new(tokenizer: &Arc<Tokenizer>, mut parser: ReplyParser, stops: &[String]) -> Self {
        *parser.stops() = StopMatcher::new(stops);
        Self { text: TextStream::new(tokenizer, &[]).keeping(parser.syntax().markers()).spelling(stops), parser }
    }

    /// Returns what `token` makes certain.
    pub fn push(&mut self, token: Token) -> Vec<Delta> {
        self.parser.push(&self.text.push(token))
    }

    /// The stop string that ended the answer.
    pub fn stopped(&self) -> Option<&str> {
        self.parser.stopped()
    }

    /// Returns what was held back. `cut` says that a limit ended the reply, and not the model.
    pub fn finish(&mut self, cut: bool) -> Vec<Delta> {
        let last = self.parser.push(&self.text.finish());
        [last, if cut { self.parser.cut_short() } else { self.parser.finish() }].concat()
    }
}
