//! Follows a reply token by token, and says which tokens may come next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use llguidance::Matcher;
use strata_runtime::Constraint;
use strata_text::{Delta, OpenCall, ReplyParser, TextStream, Token, Tokenizer};

use super::{Refusal, unenforceable};

/// A character's bytes may lie in this many tokens.
const CHARACTER_TOKENS: usize = 4;

pub(super) struct Guide {
    pub tokenizer: Arc<Tokenizer>,
    pub text: TextStream,
    /// It tells reasoning and calls from the answer, just as for the client.
    pub parser: ReplyParser,
    /// The token that opens reasoning.
    pub think: Option<Token>,
    pub budget: Option<Budget>,
    pub rule: Rule,
    pub mask: Vec<u32>,
}

/// Closes the reasoning once it has taken its tokens.
pub(super) struct Budget {
    limit: usize,
    spent: usize,
    /// The last token ended inside a character.
    mid_character: bool,
    closing: Vec<Token>,
    /// The model may reason again at any place, as Gemma does.
    reopens: bool,
    /// What is left of `closing` while it is written.
    forced: VecDeque<Token>,
}

pub(super) enum Rule {
    Free,
    Answer(Box<Answer>),
    Calls(Box<Calls>),
}

/// Leaves the reasoning free, and holds all that follows to a grammar.
pub(super) struct Answer {
    pub matcher: Matcher,
    /// The next token may open reasoning.
    pub may_think: bool,
    /// What is left of a header that must open it. Harmony's starts as the answer's does, so no one token tells them apart.
    pub opening: VecDeque<Token>,
    pub begun: bool,
    /// The parser has given out a call. A tool's own grammar may have taken the closing tags for more of its text.
    pub has_called: bool,
    pub while_reasoning: Arc<[u32]>,
    /// The tag that closes reasoning, and the last bytes of the reasoning so far.
    pub close: &'static str,
    pub tail: Vec<u8>,
    pub subject: &'static str,
    pub refusal: Refusal,
}

/// Leaves the answer free, and holds a call to a grammar from where it opens.
pub(super) struct Calls {
    /// Its reply is a selector, then the rest of a call, then anything.
    pub grammar: Matcher,
    /// By tool, the selectors of its arguments in the form's own syntax and in JSON.
    pub arguments: HashMap<String, [String; 2]>,
    /// The selector of a whole call, if only some tools are allowed.
    pub whole: Option<String>,
    pub active: Option<Matcher>,
    /// The number of the last call that a grammar was tried on, and whether it had its name by then.
    pub tried: Option<(usize, bool)>,
}

impl Budget {
    pub fn new(limit: usize, closing: Vec<Token>, reopens: bool) -> Self {
        Self { limit, spent: 0, mid_character: false, closing, reopens, forced: VecDeque::new() }
    }

    fn bars_reasoning(&self) -> bool {
        self.reopens && self.is_spent()
    }

    fn is_spent(&self) -> bool {
        self.spent >= self.limit.saturating_add(if self.mid_character { CHARACTER_TOKENS } else { 0 })
    }
}

impl Calls {
    /// A grammar that has read the call so far. There is none if the model has already left it, within the token that
    /// opened the call; the parser then judges the call.
    fn take_over(&mut self, call: &OpenCall) -> Option<Matcher> {
        let attempt = Some((call.number, call.name.is_some()));
        if std::mem::replace(&mut self.tried, attempt) == attempt {
            return None;
        }
        let text = match call.name {
            Some(name) => [&self.arguments.get(name)?[usize::from(call.is_json)], call.arguments].concat(),
            None => [self.whole.as_ref()?, call.text].concat(),
        };
        let mut matcher = self.grammar.clone();
        let tokens = matcher.tok_env().ok()?.tok_trie().greedy_tokenize(text.as_bytes());
        matcher.consume_tokens(&tokens).ok().map(|()| matcher)
    }

    fn accept(&mut self, token: Token, parser: &ReplyParser) {
        let Some(call) = parser.open_call() else {
            self.active = None;
            return;
        };
        match self.active.as_mut().filter(|_| self.tried.is_some_and(|(number, _)| number == call.number)) {
            Some(matcher) => {
                self.tried = Some((call.number, call.name.is_some()));
                if matcher.consume_token(token).is_err() {
                    self.active = None;
                }
            }
            None => self.active = self.take_over(&call),
        }
        self.active.take_if(|matcher| matcher.is_accepting().unwrap_or(true));
    }
}

impl Answer {
    /// Where the closing tag takes several tokens, the last must not run on into the answer, unseen by the grammar.
    fn reasoning_mask(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let (mut mask, close) = (self.while_reasoning.to_vec(), self.close.as_bytes());
        if let Some(written) = (1..close.len()).rfind(|&length| self.tail.ends_with(&close[..length])) {
            let runs_on = |&token: &Token| {
                tokenizer
                    .token_bytes(token)
                    .strip_prefix(&close[written..])
                    .is_some_and(|rest| !rest.trim_ascii().is_empty())
            };
            (0..tokenizer.len() as Token)
                .filter(runs_on)
                .for_each(|token| mask[token as usize / 32] &= !(1 << (token % 32)));
        }
        mask
    }

    fn refuse(&self, error: impl ToString) -> String {
        self.refusal.get_or_init(|| unenforceable(self.subject, error)).message.clone()
    }
}

impl Constraint for Guide {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        let words = self.tokenizer.len().div_ceil(32);
        let answering = matches!(&self.rule, Rule::Answer(answer) if answer.begun);
        let reasoning = self.parser.is_reasoning() && !answering;
        if let Some(budget) = self.budget.as_mut().filter(|budget| reasoning && budget.is_spent()) {
            if budget.forced.is_empty() {
                budget.forced.extend(&budget.closing);
            }
            self.mask = vec![0; words];
            budget.forced.front().into_iter().for_each(|&token| flip(&mut self.mask, token));
            return Ok(Some(&self.mask));
        }
        let held = match &mut self.rule {
            Rule::Answer(answer) if let Some(&token) = answer.opening.front() => {
                let mut mask = vec![0; words];
                flip(&mut mask, token);
                Some(mask)
            }
            Rule::Answer(answer) if reasoning => Some(answer.reasoning_mask(&self.tokenizer)),
            Rule::Answer(answer) => {
                let mut mask = answer.matcher.compute_mask_or_eos().map_err(|error| answer.refuse(error))?;
                self.think.filter(|_| answer.may_think).into_iter().for_each(|think| mask.allow_token(think));
                let may_end = answer.has_called && self.parser.open_call().is_none();
                self.tokenizer.end_tokens().iter().filter(|_| may_end).for_each(|&end| mask.allow_token(end));
                Some(mask.as_slice().to_vec())
            }
            // A schema that proves too complex is no reason to fail a reply that asked for no call.
            Rule::Calls(calls) if calls.active.is_some() => {
                // After a slip inside a value, the grammar waits for an end of it that the model will never write.
                let may_end = self.parser.open_call().is_some_and(|call| call.looks_closed);
                calls.active.as_mut().and_then(|matcher| matcher.compute_mask().ok()).map(|mut mask| {
                    self.tokenizer.end_tokens().iter().filter(|_| may_end).for_each(|&end| mask.allow_token(end));
                    mask.as_slice().to_vec()
                })
            }
            _ => self.think.filter(|_| self.budget.as_ref().is_some_and(Budget::bars_reasoning)).map(|think| {
                let mut mask = vec![!0; words];
                let beyond = self.tokenizer.len() as Token..words as Token * 32;
                beyond.chain([think]).for_each(|token| flip(&mut mask, token));
                mask
            }),
        };
        let Some(held) = held else { return Ok(None) };
        self.mask = held;
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: Token) -> Result<(), String> {
        let (was_reasoning, text) = (self.parser.is_reasoning(), self.text.push(token));
        let calls = self.parser.push(&text).iter().any(|delta| matches!(delta, Delta::Call(_)));
        if let Some(budget) = self.budget.as_mut().filter(|_| was_reasoning) {
            budget.spent += 1;
            budget.mid_character =
                budget.forced.pop_front().is_none() && text.is_empty() && !self.tokenizer.is_control(token);
        }
        match &mut self.rule {
            _ if self.tokenizer.is_end(token) => {}
            Rule::Free => {}
            Rule::Calls(calls) => calls.accept(token, &self.parser),
            Rule::Answer(answer) => {
                let opens = std::mem::take(&mut answer.may_think) && self.think == Some(token);
                let opens = answer.opening.pop_front().is_some() || opens;
                answer.tail.extend(self.tokenizer.token_bytes(token));
                answer.tail.drain(..answer.tail.len().saturating_sub(answer.close.len()));
                answer.has_called |= calls;
                answer.begun |= !was_reasoning && !opens;
                if answer.begun {
                    answer.matcher.consume_token(token).map_err(|error| answer.refuse(error))?;
                }
            }
        }
        Ok(())
    }
}

fn flip(mask: &mut [u32], token: Token) {
    mask[token as usize / 32] ^= 1 << (token % 32);
}
