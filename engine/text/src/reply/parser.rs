//! The state machine that follows a reply.

use std::sync::Arc;

use super::call::Ending;
use super::draft::{Draft, Reading};
use super::form::{CALL, Form};
use super::forms::harmony::{self, Header};
use super::forms::json;
use super::output::Output;
use super::quoting::{Place, Quoting, goes_on};
use super::scan::{Found, Miss, Scan};
use super::{Delta, Reasoning, ReasoningFormat, Syntax, ToolFormat};
use crate::stream::{StopMatcher, before_partial};
use crate::{Tool, ToolCall};

/// A long text is read in pieces of about this size, as each step looks at all that is unread.
const PIECE_BYTES: usize = 1024;
const CREDIT_FOR_A_BYTE: usize = 16;

/// Parses a reply while it is generated.
///
/// A call is given out once it is whole, with arguments that parse. One that is quoted, names no tool or is damaged
/// beyond repair stays text, and one in reasoning counts only if the reply ends there. White space around reasoning and
/// calls is dropped.
#[derive(Debug)]
pub struct ReplyParser {
    syntax: Syntax,
    form: Form,
    tools: Arc<[Tool]>,
    /// A grammar holds the answer to calls.
    forced: bool,
    state: State,
    unread: String,
    /// An unfinished call is read again once it is this long, which keeps the work linear.
    retry_at: usize,
    /// How many bytes may be read again before that, because a marker has come that may end the call.
    credit: usize,
    /// How much of the unread text lies from the next end of reasoning on, once it has been looked for.
    after_thought: Option<usize>,
    quoting: Quoting,
    /// A call has failed halfway, and one that follows may be an example in its arguments.
    wary: bool,
    /// How often the text has started like a call.
    candidates: usize,
    held: Option<Held>,
    output: Output,
}

#[derive(Debug)]
enum State {
    /// Reasoning may yet be opened.
    Start,
    /// It has just been opened.
    Label,
    /// The answer may yet be a JSON call with no marker.
    Answer,
    Prose,
    /// The unread text may start with the header of one of Harmony's messages.
    Header,
    /// The unread text starts like a call.
    Call(Candidate),
}

#[derive(Debug)]
struct Candidate {
    place: Place,
    /// It is the start of the answer, and no marker.
    bare: bool,
    /// It is known to call the tool with this name, whose arguments start at this offset, perhaps in a JSON call.
    opened: Option<(String, usize, bool)>,
    /// How many bytes of its arguments have been given out.
    streamed: usize,
}

/// Whole calls in a row, until what follows shows whether they were meant.
#[derive(Debug)]
struct Held {
    calls: Vec<ToolCall>,
    text: String,
    place: Place,
    in_reasoning: bool,
}

/// A call that the model is writing in its answer, which a grammar may take over.
#[doc(hidden)]
#[derive(Debug)]
pub struct OpenCall<'a> {
    /// Tells it from the other calls of the reply.
    pub number: usize,
    /// All of it so far.
    pub text: &'a str,
    /// The tool, once it is named.
    pub name: Option<&'a str>,
    /// The part of `text` that is its arguments.
    pub arguments: &'a str,
    /// It is a JSON object, not the form's own syntax.
    pub is_json: bool,
    /// It ends with the form's closing marker, so the model may think it whole.
    pub looks_closed: bool,
}

impl ReplyParser {
    /// A parser for the reply to a prompt. With no `tools`, nothing is read as a call.
    pub fn new(syntax: Syntax, tools: &[Tool]) -> Self {
        let mut output = Output::default();
        if syntax.reasoning == Reasoning::Open {
            output.marker(true);
        }
        Self {
            syntax,
            form: syntax.tools.form(),
            tools: tools.into(),
            forced: false,
            state: match syntax.reasoning {
                _ if syntax.thoughts == ReasoningFormat::Harmony => State::Header,
                Reasoning::Off => State::Answer,
                _ => State::Start,
            },
            unread: String::new(),
            retry_at: 0,
            credit: 0,
            after_thought: None,
            quoting: Quoting::default(),
            wary: false,
            candidates: 0,
            held: None,
            output,
        }
    }

    /// For an answer that a grammar holds to calls. They cannot fail, so their arguments stream.
    #[doc(hidden)]
    pub fn forced(self) -> Self {
        Self { forced: true, ..self }
    }

    /// Returns what `text` makes certain.
    pub fn push(&mut self, mut text: &str) -> Vec<Delta> {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            self.unread.push_str(piece);
            text = rest;
            self.credit += CREDIT_FOR_A_BYTE * piece.len();
            if self.unread.len() >= self.retry_at {
                self.run(false);
            } else if self.credit >= self.unread.len() && self.ends_near_marker(piece.len()) {
                self.credit -= self.unread.len();
                self.run(false);
            }
        }
        std::mem::take(&mut self.output.deltas)
    }

    /// Returns what was held back, when the model has ended its turn.
    pub fn finish(&mut self) -> Vec<Delta> {
        self.run(true);
        self.settle(|place| place != Place::Quoted);
        self.output.finish();
        std::mem::take(&mut self.output.deltas)
    }

    /// Returns what was held back, when a limit has ended the reply. The arguments of a call that it cuts are left
    /// open, so that nobody runs half a call.
    pub fn cut_short(&mut self) -> Vec<Delta> {
        self.run(false);
        let (unread, tools, form) =
            (std::mem::take(&mut self.unread), Arc::clone(&self.tools), self.syntax.tools.form());
        let mut draft = Draft::new(&form, &tools, self.reading());
        let state = std::mem::replace(&mut self.state, State::Prose);
        let in_header = matches!(state, State::Header);
        let open = match state {
            State::Call(call)
                if is_meant(call.place) && draft.read(&mut Scan { rest: &unread, ended: false }) != Err(Miss::No) =>
            {
                draft.tool.map(|tool| (tool, call))
            }
            _ => None,
        };
        match open {
            Some((tool, mut call)) => {
                self.settle(is_meant);
                self.stream(&tool.name, &draft, &mut call.streamed);
            }
            None if in_header => {}
            None => self.say(&unread),
        }
        self.settle(is_meant);
        self.finish()
    }

    /// Whether the reply so far ends inside reasoning.
    #[doc(hidden)]
    pub fn is_reasoning(&self) -> bool {
        self.output.thinking
    }

    /// The call that the reply so far ends in, unless it is quoted or doubtful.
    #[doc(hidden)]
    pub fn open_call(&self) -> Option<OpenCall<'_>> {
        let State::Call(call) = &self.state else { return None };
        let (text, opened) = (self.unread.as_str(), call.opened.as_ref());
        let mention = call.place == Place::Sentence && self.form.unmarked.is_some_and(|start| text.starts_with(start));
        ((is_meant(call.place) && !mention) || (call.bare && opened.is_some())).then(|| OpenCall {
            number: self.candidates,
            text,
            name: opened.map(|(name, ..)| name.as_str()),
            arguments: opened.map_or("", |&(_, at, _)| &text[at..]),
            is_json: opened.is_some_and(|&(.., is_json)| is_json),
            looks_closed: self.form.close.is_some_and(|close| text.ends_with(close)),
        })
    }

    pub(super) fn stops(&mut self) -> &mut StopMatcher {
        &mut self.output.stops
    }

    pub(super) fn stopped(&self) -> Option<&str> {
        self.output.stops.stopped()
    }

    pub(super) fn syntax(&self) -> Syntax {
        self.syntax
    }

    /// Whether the last `new` bytes complete a marker that starts or ends a call or the reasoning.
    fn ends_near_marker(&self, new: usize) -> bool {
        let markers = [self.form.open, self.syntax.thoughts.tags()[1]].into_iter();
        markers.chain(self.form.close).chain(self.form.unmarked).any(|marker| {
            let start = (self.unread.len() - new).saturating_sub(marker.len() - 1);
            self.unread[self.unread.ceil_char_boundary(start)..].contains(marker)
        })
    }

    fn run(&mut self, ended: bool) {
        self.after_thought = None;
        let mut unread = std::mem::take(&mut self.unread);
        let mut scan = Scan { rest: &unread, ended };
        while self.stopped().is_none() && self.step(&mut scan) {}
        let left = if self.stopped().is_some() { 0 } else { scan.rest.len() };
        unread.drain(..unread.len() - left);
        self.retry_at = left + left.saturating_sub(PIECE_BYTES) / 64;
        self.unread = unread;
    }

    /// Moves to the next state, or returns false if that takes more text.
    fn step(&mut self, scan: &mut Scan) -> bool {
        let mut state = std::mem::replace(&mut self.state, State::Prose);
        let next = match &mut state {
            State::Start => self.start(scan),
            State::Label => scan.optional(&[self.syntax.thoughts.label()]).map(|_| State::Prose),
            State::Answer => self.answer(scan),
            State::Prose => self.prose(scan),
            State::Header => self.header(scan),
            State::Call(call) => self.call(call, scan),
        };
        let moved = next.is_ok();
        self.state = next.unwrap_or(state);
        moved
    }

    fn start(&mut self, scan: &mut Scan) -> Found<State> {
        let ([open, _], mut ahead) = (self.syntax.thoughts.tags(), *scan);
        if ahead.spaces().optional(&[open])?.is_some() {
            *scan = ahead;
            return Ok(self.turn(true));
        }
        Ok(if self.output.thinking { State::Prose } else { State::Answer })
    }

    fn answer(&mut self, scan: &mut Scan) -> Found<State> {
        let may_be_bare = matches!(self.syntax.tools, ToolFormat::Bare | ToolFormat::Tagged) && !self.tools.is_empty();
        let (space, rest) = scan.rest.split_at(scan.rest.len() - scan.rest.trim_start().len());
        self.say(space);
        scan.rest = rest;
        Ok(if may_be_bare && json::starts(*scan)? { self.candidate(true) } else { State::Prose })
    }

    fn prose(&mut self, scan: &mut Scan) -> Found<State> {
        let [think, think_end] = self.syntax.thoughts.tags();
        let has_headers = self.syntax.thoughts == ReasoningFormat::Harmony;
        let mut markers = match self.syntax.thoughts {
            ReasoningFormat::Harmony => [&[think_end][..], &harmony::STARTS].concat(),
            ReasoningFormat::Channel => vec![think, think_end],
            _ => Vec::from_iter(self.output.thinking.then_some(think_end)),
        };
        if !self.tools.is_empty() {
            markers.extend([CALL, self.form.open].into_iter().chain(self.form.unmarked));
        }
        let mut starts = scan.rest.match_indices(['<', '[']).map(|(at, _)| at);
        let found =
            starts.find_map(|at| Some((at, *markers.iter().find(|&marker| scan.rest[at..].starts_with(marker))?)));
        let sure = markers.iter().filter(|_| !scan.ended).map(|marker| before_partial(scan.rest, marker)).min();
        let (text, rest) = scan.rest.split_at(found.map(|(at, _)| at).or(sure).unwrap_or(scan.rest.len()));
        self.say(text);
        scan.rest = rest;
        let (_, marker) = found.ok_or(Miss::Unsure)?;
        if has_headers && harmony::STARTS.contains(&marker) {
            return Ok(State::Header);
        }
        if ![think, think_end].contains(&marker) {
            return Ok(self.candidate(false));
        }
        scan.expect(marker)?;
        if has_headers && !self.output.thinking && !is_meant(self.quoting.place()) {
            self.say(marker);
            return Ok(State::Prose);
        }
        Ok(self.turn(marker == think))
    }

    fn header(&mut self, scan: &mut Scan) -> Found<State> {
        let mut ahead = *scan;
        match harmony::header(&mut ahead) {
            Err(Miss::Unsure) => Err(Miss::Unsure),
            Ok(Header::Call) => Ok(self.candidate(false)),
            Ok(header) if is_meant(self.quoting.place()) => {
                *scan = ahead;
                Ok(self.turn(header == Header::Reasoning))
            }
            _ => {
                self.say(scan.optional(&harmony::STARTS)?.unwrap_or_default());
                Ok(State::Prose)
            }
        }
    }

    /// Opens or closes reasoning.
    fn turn(&mut self, thinking: bool) -> State {
        if thinking || self.held.as_ref().is_some_and(|held| !held.in_reasoning) {
            self.settle(is_meant);
        }
        self.output.marker(thinking);
        (self.quoting, self.wary) = (Quoting::default(), false);
        if thinking { State::Label } else { State::Answer }
    }

    fn candidate(&mut self, bare: bool) -> State {
        let thinking = self.output.thinking;
        self.candidates += 1;
        if self.held.as_ref().is_some_and(|held| held.place == Place::Line || held.in_reasoning != thinking) {
            self.settle(is_meant);
        }
        let place = match self.held.as_ref().map_or_else(|| self.quoting.place(), |held| held.place) {
            _ if self.forced && !thinking => Place::Line,
            Place::Quoted => Place::Quoted,
            _ if thinking || self.wary || bare => Place::Doubtful,
            place => place,
        };
        State::Call(Candidate { place, bare, opened: None, streamed: 0 })
    }

    fn reading(&self) -> Reading {
        if self.forced && !self.output.thinking { Reading::Exact } else { Reading::Lenient }
    }

    fn call(&mut self, call: &mut Candidate, scan: &mut Scan) -> Found<State> {
        let (tools, form, text) = (Arc::clone(&self.tools), self.syntax.tools.form(), scan.rest);
        let reading = if call.place == Place::Line { self.reading() } else { Reading::Wary };
        let mut draft = Draft::new(&form, &tools, reading);
        // A call that the model only begins while it reasons must not take the answer with it.
        let limit = self.output.thinking.then(|| self.thought_end(text)).flatten();
        let may_end = self.output.thinking && !scan.ended;
        let sure = if may_end { before_partial(text, self.syntax.thoughts.tags()[1]) } else { text.len() };
        let end = limit.unwrap_or(sure);
        let mut ahead = Scan { rest: &text[..end], ended: scan.ended || limit.is_some() };
        let read = draft.read(&mut ahead);
        let length = end - ahead.rest.len();
        if let Some(tool) = draft.tool.filter(|_| reading == Reading::Exact) {
            self.stream(&tool.name, &draft, &mut call.streamed);
        }
        // Only Llama's calls have no marker at all.
        let unmarked = |ending| call.bare && ending != Ending::Marker && self.syntax.tools != ToolFormat::Bare;
        let (ending, tool) = match (read, draft.tool) {
            (Err(Miss::Unsure), tool) => {
                let opened = tool.zip(draft.arguments_at);
                call.opened = opened.map(|(tool, (left, is_json))| (tool.name.clone(), end - left, is_json));
                return Err(Miss::Unsure);
            }
            (Ok(ending), Some(tool)) if !unmarked(ending) && (!call.bare || draft.arguments_at.is_some()) => {
                (ending, tool)
            }
            _ => {
                // At least a character is passed, or the marker would be found again.
                let (failed, rest) = text.split_at(text.ceil_char_boundary(length.max(1)));
                if call.streamed == 0 {
                    self.say(failed);
                }
                self.wary |= is_meant(call.place) && draft.had_begun();
                scan.rest = rest;
                return Ok(State::Prose);
            }
        };
        scan.rest = &text[length..];
        if reading != Reading::Exact {
            self.hold(ToolCall::new(None, &tool.name, draft.json + "}"), &text[..length], call.place);
        }
        Ok(if ending == Ending::Listed { self.candidate(call.bare) } else { State::Prose })
    }

    /// Where the reasoning ends in `text`, which is the rest of what is unread.
    fn thought_end(&mut self, text: &str) -> Option<usize> {
        let find = || text.find(self.syntax.thoughts.tags()[1]).map_or(0, |at| text.len() - at);
        let after = self.after_thought.filter(|&after| after <= text.len()).unwrap_or_else(find);
        self.after_thought = Some(after);
        (after > 0).then(|| text.len() - after)
    }

    /// Gives out what is new of a call.
    fn stream(&mut self, name: &str, draft: &Draft, streamed: &mut usize) {
        let json = [draft.json.as_str(), if draft.whole { "}" } else { "" }].concat();
        match json.get(*streamed..).unwrap_or_default() {
            "" => return,
            all if *streamed == 0 => self.output.call(ToolCall::new(None, name, all)),
            new => self.output.deltas.push(Delta::Arguments(new.to_owned())),
        }
        *streamed = json.len();
    }

    fn hold(&mut self, call: ToolCall, text: &str, place: Place) {
        let (space, in_reasoning) = (self.output.take_space(), self.output.thinking);
        let held = self.held.get_or_insert(Held { calls: Vec::new(), text: space, place, in_reasoning });
        held.calls.push(call);
        held.text.push_str(text);
        self.quoting.pass_call();
    }

    /// Gives out what is held: as calls if they count in their place, and else as text.
    fn settle(&mut self, counts: impl FnOnce(Place) -> bool) {
        let Some(held) = self.held.take().filter(|_| self.stopped().is_none()) else { return };
        if counts(held.place) {
            held.calls.into_iter().for_each(|call| self.output.call(call));
            self.quoting = Quoting::default();
        } else if held.in_reasoning && !self.output.thinking {
            self.output.deltas.push(Delta::Reasoning(held.text.trim_end().to_owned()));
        } else {
            self.output.say(&held.text);
        }
    }

    fn say(&mut self, mut text: &str) {
        if let Some(held) = &mut self.held {
            let (gap, words) = text.split_at(text.len() - text.trim_start().len());
            held.text.push_str(gap);
            self.quoting.push(gap);
            let is_paragraph = held.text[held.text.trim_end().len()..].matches('\n').nth(1).is_some();
            match words.chars().next() {
                _ if is_paragraph && held.place == Place::Quoted => self.settle(is_meant),
                _ if gap.contains('\n') && is_meant(held.place) => self.settle(is_meant),
                Some(c) => self.settle(|place| is_meant(place) && !goes_on(c)),
                None => {}
            }
            text = words;
        }
        self.quoting.push(text);
        self.output.say(text);
    }
}

fn is_meant(place: Place) -> bool {
    matches!(place, Place::Line | Place::Sentence)
}
