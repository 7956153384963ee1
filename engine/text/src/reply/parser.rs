//! The state machine that follows a reply.

use super::json::JsonCall;
use super::xml::{self, FUNCTION, Name, XmlCall};
use super::{Ahead, CALL, CALL_END, Delta, Progress, Reasoning, Syntax, THINK, THINK_END, ToolFormat, ahead};
use crate::Tool;
use crate::stream::before_partial;

/// Parses a reply while it is generated.
///
/// A call may follow prose, and one inside reasoning ends the reasoning. Text that only starts like a call stays
/// text. White space around reasoning and calls is dropped.
#[derive(Debug)]
pub struct ReplyParser {
    format: ToolFormat,
    tools: Vec<Tool>,
    state: State,
    unread: String,
    /// The start of what may be a call, kept in case it is not.
    opening: String,
    thinking: bool,
    /// Reasoning was opened, and its end marker has not come.
    unclosed: bool,
    /// White space that is dropped if a marker follows it.
    space: String,
    /// Nothing but white space has come since the last marker.
    after_marker: bool,
    deltas: Vec<Delta>,
}

#[derive(Debug)]
enum State {
    /// Reasoning may yet be opened.
    Start,
    /// The answer may yet be a bare call.
    Answer,
    Prose,
    Opening,
    Json(JsonCall),
    Xml(XmlCall),
    AfterCall,
}

impl ReplyParser {
    /// A parser for the reply to a prompt. With no `tools`, nothing is read as a call.
    pub fn new(syntax: Syntax, tools: &[Tool]) -> Self {
        let thinking = syntax.reasoning == Reasoning::Open;
        Self {
            format: syntax.tools,
            tools: tools.to_vec(),
            state: if syntax.reasoning == Reasoning::Off { State::Answer } else { State::Start },
            unread: String::new(),
            opening: String::new(),
            thinking,
            unclosed: thinking,
            space: String::new(),
            after_marker: thinking,
            deltas: Vec::new(),
        }
    }

    /// Returns what `text` makes certain.
    pub fn push(&mut self, text: &str) -> Vec<Delta> {
        self.unread.push_str(text);
        while self.step(false) {}
        std::mem::take(&mut self.deltas)
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> Vec<Delta> {
        while self.step(true) {}
        if !self.thinking && !self.space.is_empty() {
            self.deltas.push(Delta::Text(std::mem::take(&mut self.space)));
        }
        std::mem::take(&mut self.deltas)
    }

    /// Moves to the next state, or returns false if that takes more text.
    fn step(&mut self, ended: bool) -> bool {
        let next = match self.state {
            State::Start => self.start(ended),
            State::Answer => self.answer(ended),
            State::Prose => self.prose(ended),
            State::Opening => self.opening(ended),
            State::Json(_) | State::Xml(_) => self.call(ended),
            State::AfterCall => self.after_call(ended),
        };
        next.map(|state| self.state = state).is_some()
    }

    fn start(&mut self, ended: bool) -> Option<State> {
        match ahead(self.unread.trim_start(), &[THINK], ended) {
            Ahead::Unsure => return None,
            Ahead::Marker(marker) => {
                self.take(self.indent() + marker.len());
                (self.thinking, self.unclosed, self.after_marker) = (true, true, true);
            }
            Ahead::Other => {}
        }
        Some(if self.thinking { State::Prose } else { State::Answer })
    }

    fn answer(&mut self, ended: bool) -> Option<State> {
        if self.format != ToolFormat::Bare || self.tools.is_empty() {
            return Some(State::Prose);
        }
        match ahead(self.unread.trim_start(), &["{"], ended) {
            Ahead::Unsure => None,
            Ahead::Marker(_) => Some(State::Opening),
            Ahead::Other => Some(State::Prose),
        }
    }

    fn prose(&mut self, ended: bool) -> Option<State> {
        let mut markers = match self.format {
            _ if self.tools.is_empty() => vec![],
            // Qwen sometimes leaves out the outer tag.
            ToolFormat::Xml => vec![CALL, FUNCTION],
            ToolFormat::List(marker) => vec![CALL, marker],
            ToolFormat::Tagged | ToolFormat::Bare => vec![CALL],
        };
        markers.extend(self.unclosed.then_some(THINK_END));
        let found = markers.iter().filter_map(|&marker| Some((self.unread.find(marker)?, marker))).min();
        let sure = markers.iter().filter(|_| !ended).map(|marker| before_partial(&self.unread, marker)).min();
        let text = self.take(found.map(|(at, _)| at).or(sure).unwrap_or(self.unread.len()));
        self.say(&text);
        let (_, marker) = found?;
        if marker == THINK_END {
            self.take(marker.len());
            self.unclosed = false;
            self.end_prose();
            return Some(State::Answer);
        }
        if marker != FUNCTION {
            self.opening = self.take(marker.len());
        }
        Some(State::Opening)
    }

    fn opening(&mut self, ended: bool) -> Option<State> {
        let mut length = self.indent();
        match ahead(&self.unread[length..], &["{", "[", FUNCTION], ended) {
            Ahead::Unsure => return None,
            Ahead::Marker(FUNCTION) => {
                length += FUNCTION.len();
                match xml::name(&self.unread[length..], ended) {
                    Name::Unsure => return None,
                    Name::Whole(name, rest) if self.accepts(name) => {
                        let tool = self.tools.iter().find(|tool| tool.name == name);
                        let call = XmlCall::new(tool.map(|tool| tool.parameters.clone()).unwrap_or_default());
                        self.deltas.push(Delta::Call(name.to_owned()));
                        self.take(length + rest);
                        return Some(State::Xml(call));
                    }
                    _ => {}
                }
            }
            Ahead::Marker(bracket) => {
                let list = bracket == "[";
                let text = self.take(length + usize::from(list));
                self.opening += &text;
                return Some(if list { State::Opening } else { State::Json(JsonCall::default()) });
            }
            Ahead::Other => {}
        }
        let text = self.take(length);
        Some(self.not_a_call(&text))
    }

    fn call(&mut self, ended: bool) -> Option<State> {
        let (mut state, mut unread) =
            (std::mem::replace(&mut self.state, State::Prose), std::mem::take(&mut self.unread));
        let mut deltas = Vec::new();
        let progress = match &mut state {
            State::Json(call) => call.read(&mut unread, ended, &|name| self.accepts(name), &mut deltas),
            State::Xml(call) => call.read(&mut unread, ended, &mut deltas),
            _ => Progress::Done,
        };
        (self.state, self.unread) = (state, unread);
        self.deltas.append(&mut deltas);
        match progress {
            Progress::Waiting => None,
            Progress::NotACall(text) => Some(self.not_a_call(&text)),
            Progress::Done => {
                self.opening.clear();
                self.end_prose();
                Some(State::AfterCall)
            }
        }
    }

    fn after_call(&mut self, ended: bool) -> Option<State> {
        self.take(self.indent());
        match ahead(&self.unread, &["{", CALL_END, ",", ";", "]"], ended) {
            Ahead::Unsure => None,
            Ahead::Marker("{") => Some(State::Opening),
            Ahead::Marker(marker) => {
                self.take(marker.len());
                Some(if matches!(marker, CALL_END | "]") { State::Prose } else { State::AfterCall })
            }
            Ahead::Other => Some(State::Prose),
        }
    }

    /// A marked call of an unknown tool is passed on, so that the client can tell the model. Unmarked or inside
    /// reasoning, it is more likely an example.
    fn accepts(&self, name: &str) -> bool {
        let marked = !self.thinking && !self.opening.trim().is_empty() && !name.is_empty();
        marked || self.tools.iter().any(|tool| tool.name == name)
    }

    fn not_a_call(&mut self, text: &str) -> State {
        let text = std::mem::take(&mut self.opening) + text;
        self.say(&text);
        State::Prose
    }

    fn say(&mut self, text: &str) {
        let text = if self.after_marker { text.trim_start() } else { text };
        let words = text.trim_end();
        if !words.is_empty() {
            let said = std::mem::take(&mut self.space) + words;
            self.deltas.push(if self.thinking { Delta::Reasoning(said) } else { Delta::Text(said) });
            self.after_marker = false;
        }
        self.space.push_str(&text[words.len()..]);
    }

    fn end_prose(&mut self) {
        self.space.clear();
        (self.thinking, self.after_marker) = (false, true);
    }

    /// The length of the white space that the unread text starts with.
    fn indent(&self) -> usize {
        self.unread.len() - self.unread.trim_start().len()
    }

    fn take(&mut self, length: usize) -> String {
        self.unread.drain(..length).collect()
    }
}
