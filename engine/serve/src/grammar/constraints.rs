//! What a request demands of its reply, and the guide that enforces it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use llguidance::Matcher;
use strata_runtime::Constraint;
use strata_text::{Encode, Reasoning, ReasoningFormat, ReplyParser, Syntax, TextStream, Token, Tokenizer, Tool};

use super::calls::{arguments, calls, harmony_answer};
use super::format::Format;
use super::guide::{Answer, Budget, Calls, Guide, Rule};
use super::lark::Rules;
use super::schema::{Hold, prepared};
use super::terminals::literal;
use super::work::Work;
use super::{Grammars, Refusal, unenforceable};
use crate::error::{ApiError, Result};

/// How many tools are tried alone, when together they cannot be enforced.
const MAX_TRIALS: usize = 256;

#[derive(Default)]
pub struct Constraints<'a> {
    /// The answer has this format, unless it is calls.
    pub format: Option<&'a Format>,
    pub tools: &'a [Tool],
    /// The names of the tools that may be called, if not all may.
    pub allowed: Option<&'a [String]>,
    pub must_call: bool,
    pub one_call: bool,
    /// The most tokens of reasoning.
    pub reasoning_budget: Option<usize>,
    /// It ends reasoning that has spent its budget.
    pub budget_message: &'a str,
}

/// The constraint for the engine, if the reply needs one, and the parser for that reply.
pub type Compiled = (Option<Box<dyn Constraint>>, ReplyParser);

impl Constraints<'_> {
    /// Whether the reply must end where its grammar does.
    pub fn ends_reply(&self) -> bool {
        self.format.is_some() || self.must_call
    }

    pub fn compile<'a>(
        &self,
        tokenizer: &Arc<Tokenizer>,
        grammars: impl FnOnce() -> Result<&'a Grammars>,
        syntax: Syntax,
        refusal: &Refusal,
    ) -> Result<Compiled> {
        let tools = self.callable()?;
        let parser = || {
            if self.must_call { ReplyParser::new(syntax, &tools).forced() } else { ReplyParser::new(syntax, &tools) }
        };
        let restricted = !tools.is_empty() && tools.len() < self.tools.len();
        let [open, close] = syntax.thoughts.tags().map(|tag| tokenizer.encode_with(tag, Encode::PROMPT.add_bos(false)));
        let rule = if self.ends_reply() {
            Rule::Answer(self.answer(grammars()?, &tools, syntax, &open, refusal)?.into())
        } else if restricted || tools.iter().any(is_held) {
            Rule::Calls(self.open_calls(grammars()?, &tools, restricted, syntax)?.into())
        } else {
            Rule::Free
        };
        let reopens = syntax.thoughts == ReasoningFormat::Channel;
        let budget = self.reasoning_budget.filter(|_| syntax.reasoning != Reasoning::Off || reopens).map(|limit| {
            Budget::new(limit, [tokenizer.encode_with(self.budget_message, Encode::TEXT), close].concat(), reopens)
        });
        if budget.is_none() && matches!(rule, Rule::Free) {
            return Ok((None, parser()));
        }
        let follows_calls = matches!(rule, Rule::Calls(_)) || tools.iter().any(|tool| tool.grammar.is_some());
        let guide = Guide {
            tokenizer: Arc::clone(tokenizer),
            text: TextStream::new(tokenizer, &[]).keeping(syntax.markers()),
            parser: if follows_calls { parser() } else { ReplyParser::new(syntax, &[]) },
            think: open
                .last()
                .copied()
                .filter(|&token| tokenizer.token_bytes(token) == syntax.thoughts.tags()[0].as_bytes()),
            budget,
            rule,
            mask: Vec::new(),
        };
        Ok((Some(Box::new(guide)), parser()))
    }

    fn callable(&self) -> Result<Vec<Tool>> {
        let known: HashSet<&String> = self.tools.iter().map(|tool| &tool.name).collect();
        if let Some(name) = self.allowed.into_iter().flatten().find(|name| !known.contains(name)) {
            return Err(ApiError::invalid(format!("`tool_choice` names {name:?}, which is not in `tools`")));
        }
        let allowed: Option<HashSet<&String>> = self.allowed.map(HashSet::from_iter);
        let tools = self.tools.iter().filter(|tool| allowed.as_ref().is_none_or(|names| names.contains(&tool.name)));
        let tools: Vec<Tool> = tools.cloned().collect();
        if self.must_call && tools.is_empty() {
            return Err(ApiError::invalid("`tool_choice` demands a call, but `tools` has no function that it allows"));
        }
        let mut work = Work::default();
        for tool in tools.iter().filter(|tool| tool.strict) {
            let admitted = work.admit(&prepared(&tool.parameters, Hold::Exact), true);
            admitted.map_err(|why| unenforceable(&format!("the schema of the strict tool {:?}", tool.name), why))?;
        }
        Ok(tools)
    }

    fn answer(
        &self,
        grammars: &Grammars,
        tools: &[Tool],
        syntax: Syntax,
        open: &[Token],
        refusal: &Refusal,
    ) -> Result<Answer> {
        let format = self.format.filter(|_| !self.must_call);
        let subject = match format {
            None | Some(Format::Schema(_)) => "the schema",
            Some(Format::Choice(_)) => "the choice",
            Some(Format::Regex(_)) => "the regular expression",
            Some(Format::Grammar(_)) => "the grammar",
        };
        let has_headers = syntax.thoughts == ReasoningFormat::Harmony && syntax.reasoning != Reasoning::Off;
        let header = if has_headers { harmony_answer() } else { String::new() };
        let write = |rules: &mut Rules, tools: &[(&Tool, Hold)]| {
            let mut replies = Vec::from_iter(format.map(|format| format!("{header} ({})", rules.format(format))));
            replies.extend((!tools.is_empty()).then(|| calls(rules, tools, syntax.tools, !self.one_call)));
            let gap = if syntax.reasoning == Reasoning::Off || has_headers { "" } else { r"/\n{1,2}/?" };
            format!("{gap} ({})", replies.join(" | "))
        };
        if format.is_some() && !tools.is_empty() {
            grammars.matcher(|rules| write(rules, &[])).map_err(|why| unenforceable(subject, why))?;
        }
        Ok(Answer {
            matcher: as_far_as_possible(grammars, tools.iter(), syntax, write)
                .map_err(|why| unenforceable(subject, why))?,
            may_think: syntax.reasoning == Reasoning::Optional,
            opening: open.iter().copied().filter(|_| has_headers && syntax.reasoning == Reasoning::Optional).collect(),
            begun: false,
            has_called: false,
            while_reasoning: Arc::clone(&grammars.while_reasoning),
            close: syntax.thoughts.tags()[1],
            tail: Vec::new(),
            subject,
            refusal: Arc::clone(refusal),
        })
    }

    fn open_calls(&self, grammars: &Grammars, tools: &[Tool], restricted: bool, syntax: Syntax) -> Result<Calls> {
        const WHOLE: &str = "call:";
        let held = tools.iter().filter(|tool| restricted || is_held(tool));
        let selectors = |number: usize| ["own", "json"].map(|kind| format!("{kind}{number}:"));
        let write = |rules: &mut Rules, tools: &[(&Tool, Hold)]| {
            let mut each = Vec::new();
            for (number, &(tool, hold)) in tools.iter().enumerate().filter(|(_, (tool, _))| is_held(tool)) {
                let ways = selectors(number).into_iter().zip(arguments(rules, tool, hold, syntax.tools));
                each.extend(ways.map(|(selector, way)| format!("{} {way}", literal(&selector))));
            }
            each.extend(
                restricted.then(|| format!("{} {}", literal(WHOLE), calls(rules, tools, syntax.tools, !self.one_call))),
            );
            format!("({}) /(?s:.+)/?", each.join(" | "))
        };
        let strict = held.clone().enumerate().filter(|(_, tool)| is_held(tool));
        Ok(Calls {
            grammar: as_far_as_possible(grammars, held, syntax, write)
                .map_err(|why| unenforceable("the schema", why))?,
            arguments: HashMap::from_iter(strict.map(|(number, tool)| (tool.name.clone(), selectors(number)))),
            whole: restricted.then(|| WHOLE.into()),
            active: None,
            tried: None,
        })
    }
}

/// Whether its calls are held to a grammar even where the model is free to make none.
fn is_held(tool: &Tool) -> bool {
    tool.strict || tool.grammar.is_some()
}

/// The grammar that `write` gives, with each tool held to as much of its schema as can be enforced.
fn as_far_as_possible<'a>(
    grammars: &Grammars,
    tools: impl Iterator<Item = &'a Tool>,
    syntax: Syntax,
    write: impl Fn(&mut Rules, &[(&Tool, Hold)]) -> String,
) -> std::result::Result<Matcher, String> {
    let mut tools: Vec<_> = tools.map(|tool| (tool, Hold::Lenient)).collect();
    let mut result = grammars.matcher(|rules| write(rules, &tools));
    if result.is_err() && tools.len() <= MAX_TRIALS {
        // One budget for all, which the trials draw on.
        let mut work = Work::default();
        for (tool, hold) in &mut tools {
            let works = |&hold: &Hold| {
                work.admit(&prepared(&tool.parameters, hold), false).is_ok()
                    && grammars.matcher(|rules| calls(rules, &[(tool, hold)], syntax.tools, false)).is_ok()
            };
            *hold = [Hold::Lenient, Hold::Shape].into_iter().find(works).unwrap_or(Hold::Nothing);
        }
    }
    for least in [Hold::Lenient, Hold::Shape, Hold::Nothing] {
        if result.is_err() && !tools.is_empty() {
            tools.iter_mut().for_each(|(_, hold)| *hold = least.max(*hold));
            result = grammars.matcher(|rules| write(rules, &tools));
        }
    }
    result
}
