//! The state machine that follows a reply.

use super::forms::{Arguments, CALL, CALL_END, Form, JsonCall};
use super::literal::LiteralReader;
use super::scan::{Found, Miss, Scan};
use super::tags::TagReader;
use super::{Delta, Progress, Reasoning, ReasoningFormat, Syntax, ToolFormat};
use crate::Tool;
use crate::stream::before_partial;

/// Parses a reply while it is generated.
///
/// A call may follow prose, and one inside reasoning ends the reasoning. Text that only starts like a call stays
/// text. White space around reasoning and calls is dropped.
#[derive(Debug)]
pub struct ReplyParser {
    syntax: Syntax,
    form: Form,
    tools: Vec<Tool>,
    state: State,
    unread: String,
    /// The start of what may be a call, kept in case it is not.
    opening: String,
    /// The calls at hand follow the marker that opens calls.
    marked: bool,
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
    /// It has just been opened.
    Label,
    /// The answer may yet be a bare call.
    Answer,
    Prose,
    Opening,
    Call(Call),
    AfterCall,
    /// A list of calls has ended.
    AfterList,
}

#[derive(Debug)]
enum Call {
    Json(JsonCall),
    Tags(TagReader),
    Literals(LiteralReader),
}

impl ReplyParser {
    /// A parser for the reply to a prompt. With no `tools`, nothing is read as a call.
    pub fn new(syntax: Syntax, tools: &[Tool]) -> Self {
        let thinking = syntax.reasoning == Reasoning::Open;
        Self {
            syntax,
            form: syntax.tools.form(),
            tools: tools.to_vec(),
            state: if syntax.reasoning == Reasoning::Off { State::Answer } else { State::Start },
            unread: String::new(),
            opening: String::new(),
            marked: false,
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
        let mut unread = std::mem::take(&mut self.unread);
        let mut state = std::mem::replace(&mut self.state, State::Prose);
        let scan = &mut Scan { rest: &unread, ended };
        let next = match &mut state {
            State::Start => self.start(scan),
            State::Label => scan.optional(&[self.syntax.thoughts.label()]).map(|_| State::Prose),
            State::Answer => self.answer(*scan),
            State::Prose => self.prose(scan),
            State::Opening => self.opening(scan),
            State::Call(call) => self.call(call, scan),
            State::AfterCall => self.after_call(scan),
            State::AfterList => scan.spaces().optional(&[self.form.close, CALL_END]).map(|_| State::Prose),
        };
        let moved = next.is_ok();
        unread.drain(..unread.len() - scan.rest.len());
        (self.state, self.unread) = (next.unwrap_or(state), unread);
        moved
    }

    fn start(&mut self, scan: &mut Scan) -> Found<State> {
        let ([open, _], mut ahead) = (self.syntax.thoughts.tags(), *scan);
        if ahead.spaces().optional(&[open])?.is_some() {
            *scan = ahead;
            return Ok(self.open_reasoning());
        }
        Ok(if self.thinking { State::Prose } else { State::Answer })
    }

    fn answer(&mut self, mut scan: Scan) -> Found<State> {
        let bare = self.syntax.tools == ToolFormat::Bare && !self.tools.is_empty();
        self.marked = false;
        Ok(if bare && scan.spaces().optional(&["{"])?.is_some() { State::Opening } else { State::Prose })
    }

    fn prose(&mut self, scan: &mut Scan) -> Found<State> {
        let [think, think_end] = self.syntax.thoughts.tags();
        let mut markers = match self.syntax.thoughts {
            ReasoningFormat::Think => Vec::from_iter(self.unclosed.then_some(think_end)),
            ReasoningFormat::Channel => vec![think, think_end],
        };
        if !self.tools.is_empty() {
            markers.extend([CALL, self.form.open].into_iter().chain(self.form.unmarked));
        }
        let found = markers.iter().filter_map(|&marker| Some((scan.rest.find(marker)?, marker))).min();
        let sure = markers.iter().filter(|_| !scan.ended).map(|marker| before_partial(scan.rest, marker)).min();
        let (text, rest) = scan.rest.split_at(found.map(|(at, _)| at).or(sure).unwrap_or(scan.rest.len()));
        self.say(text);
        scan.rest = rest;
        let (_, marker) = found.ok_or(Miss::Unsure)?;
        self.marked = Some(marker) != self.form.unmarked;
        if self.marked {
            scan.expect(marker)?;
        }
        if marker == think {
            return Ok(self.open_reasoning());
        }
        if marker == think_end {
            self.unclosed = false;
            self.end_prose();
            return Ok(State::Answer);
        }
        self.opening.extend(self.marked.then_some(marker));
        Ok(State::Opening)
    }

    fn opening(&mut self, scan: &mut Scan) -> Found<State> {
        let before = scan.rest;
        let mut ahead = *scan.spaces();
        self.opening += &before[..before.len() - scan.rest.len()];
        match ahead.optional(&["{", "["])? {
            Some("{") => return Ok(State::Call(Call::Json(JsonCall::default()))),
            Some(bracket) => {
                self.opening += bracket;
                *scan = ahead;
                return Ok(State::Opening);
            }
            None => {}
        }
        match (self.form.name)(&mut ahead) {
            Ok(name) if self.accepts(name) => {
                *scan = ahead;
                self.deltas.push(Delta::Call(name.to_owned()));
                self.write_arguments("{");
                let tool = self.tools.iter().find(|tool| tool.name == name);
                let schema = tool.map(|tool| tool.parameters.clone()).unwrap_or_default();
                Ok(State::Call(match self.form.arguments {
                    Arguments::Tags(tags) => Call::Tags(TagReader::new(tags, schema)),
                    Arguments::Literals(literals) => Call::Literals(LiteralReader::new(literals, schema)),
                }))
            }
            Err(Miss::Unsure) => Err(Miss::Unsure),
            // The start of an unmarked call is passed, or it would be found again.
            _ => Ok(self.not_a_call(scan.optional(self.form.unmarked.as_slice())?.unwrap_or_default())),
        }
    }

    fn call(&mut self, call: &mut Call, scan: &mut Scan) -> Found<State> {
        let (mut deltas, mut json) = (Vec::new(), String::new());
        let progress = match call {
            Call::Json(call) => call.read(scan, &|name| self.accepts(name), &mut deltas),
            Call::Tags(reader) => reader.read(scan, &mut json),
            Call::Literals(reader) => reader.read(scan, &mut json),
        };
        self.deltas.append(&mut deltas);
        self.write_arguments(&json);
        let next = match progress {
            Progress::Waiting => return Err(Miss::Unsure),
            Progress::NotACall(text) => return Ok(self.not_a_call(&text)),
            Progress::Done => State::AfterCall,
            Progress::Broken => State::AfterList,
        };
        self.opening.clear();
        self.end_prose();
        Ok(next)
    }

    fn after_call(&mut self, scan: &mut Scan) -> Found<State> {
        let passed = [&[self.form.close, CALL_END, "]", ",", ";"], self.form.call_end.as_slice()].concat();
        Ok(match scan.spaces().optional(&passed)? {
            Some(marker) if [self.form.close, CALL_END].contains(&marker) => State::Prose,
            Some("]") => State::AfterList,
            Some(_) => State::AfterCall,
            None => State::Opening,
        })
    }

    /// A marked call of an unknown tool is passed on, so that the client can tell the model. Unmarked or inside
    /// reasoning, it is more likely an example.
    fn accepts(&self, name: &str) -> bool {
        (self.marked && !self.thinking && !name.is_empty()) || self.tools.iter().any(|tool| tool.name == name)
    }

    fn write_arguments(&mut self, json: &str) {
        match self.deltas.last_mut() {
            _ if json.is_empty() => {}
            Some(Delta::Arguments(written)) => written.push_str(json),
            _ => self.deltas.push(Delta::Arguments(json.to_owned())),
        }
    }

    fn open_reasoning(&mut self) -> State {
        self.end_prose();
        (self.thinking, self.unclosed) = (true, true);
        State::Label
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
}
