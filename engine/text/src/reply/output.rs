//! The reasoning and the answer on their way out: without white space next to a marker, and up to a stop string.

use super::Delta;
use crate::ToolCall;
use crate::stream::StopMatcher;

#[derive(Debug, Default)]
pub(super) struct Output {
    pub deltas: Vec<Delta>,
    pub thinking: bool,
    pub stops: StopMatcher,
    /// White space that is dropped if a marker follows it.
    space: String,
    /// Nothing but white space has come since the last marker.
    after_marker: bool,
}

impl Output {
    pub fn say(&mut self, text: &str) {
        let text = if self.after_marker { text.trim_start() } else { text };
        self.after_marker &= text.is_empty();
        if self.thinking {
            self.write(text);
        } else {
            let text = self.stops.push(text);
            self.write(&text);
        }
    }

    /// Gives out all that was said, but for the white space at its end, which it returns.
    pub fn take_space(&mut self) -> String {
        let held = self.stops.finish();
        self.write(&held);
        std::mem::take(&mut self.space)
    }

    /// Ends a stretch of text. What follows is reasoning, or else the answer.
    pub fn marker(&mut self, thinking: bool) {
        self.take_space();
        (self.thinking, self.after_marker) = (thinking, true);
    }

    pub fn call(&mut self, call: ToolCall) {
        self.marker(false);
        self.deltas.extend([Delta::Call(call.name), Delta::Arguments(call.arguments)]);
    }

    pub fn finish(&mut self) {
        let space = self.take_space();
        self.deltas.extend((!self.thinking && !space.is_empty()).then_some(Delta::Text(space)));
    }

    fn write(&mut self, text: &str) {
        let words = text.trim_end();
        if !words.is_empty() {
            let said = std::mem::take(&mut self.space) + words;
            self.deltas.push(if self.thinking { Delta::Reasoning(said) } else { Delta::Text(said) });
        }
        self.space.push_str(&text[words.len()..]);
    }
}
