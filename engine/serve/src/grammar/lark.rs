//! Writes what a request demands of the reply as a grammar, in llguidance's dialect of Lark.

use serde_json::{Value, json};
use strata_text::{Reasoning, Syntax, Tool};

use super::calls::calls;
use crate::error::{ApiError, Result};
use crate::job::ToolChoice;

/// The reply is calls of these tools, or JSON that fits the schema.
pub struct Demand<'a> {
    schema: Option<&'a Value>,
    tools: Vec<&'a Tool>,
    several_calls: bool,
}

impl<'a> Demand<'a> {
    /// `None` if the reply is free.
    pub fn new(
        schema: Option<&'a Value>,
        tools: &'a [Tool],
        choice: &ToolChoice,
        parallel: bool,
    ) -> Result<Option<Self>> {
        let all = || tools.iter().collect();
        Ok(match choice {
            ToolChoice::Auto | ToolChoice::None => {
                schema.map(|_| Self { schema, tools: all(), several_calls: parallel })
            }
            ToolChoice::Required if tools.is_empty() => {
                return Err(ApiError::invalid("`tool_choice` demands a call, but `tools` has no function"));
            }
            ToolChoice::Required => Some(Self { schema: None, tools: all(), several_calls: parallel }),
            ToolChoice::Named(name) => {
                let unknown = || ApiError::invalid(format!("`tool_choice` names {name:?}, which is not in `tools`"));
                let tool = tools.iter().find(|tool| tool.name == *name).ok_or_else(unknown)?;
                Some(Self { schema: None, tools: vec![tool], several_calls: false })
            }
        })
    }

    pub(super) fn lark(&self, syntax: Syntax) -> String {
        let mut rules = Rules::default();
        let mut replies = Vec::from_iter(self.schema.map(|schema| rules.json(schema, Strictness::Exact)));
        if !self.tools.is_empty() {
            replies.push(calls(&mut rules, &self.tools, syntax.tools, self.several_calls));
        }
        let gap = if syntax.reasoning == Reasoning::Off { "" } else { r"/\n{1,2}/?" };
        format!("start: {gap} ({})\n{}", replies.join(" | "), rules.lines.join("\n"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strictness {
    /// A keyword that cannot be enforced is refused.
    Exact,
    /// It is passed over: tools come from many authors, and a call is better than none.
    Lenient,
}

#[derive(Default)]
pub(super) struct Rules {
    lines: Vec<String>,
}

impl Rules {
    /// Adds a rule and returns its name.
    pub fn add(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule{}", self.lines.len());
        self.lines.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// White space is fixed, because a model that may write any amount sometimes never stops.
    pub fn json(&mut self, schema: &Value, strictness: Strictness) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "coerce_one_of": true, "lenient": strictness == Strictness::Lenient,
        });
        schema.insert("x-guidance".into(), options);
        self.add("", &format!("%json {}", Value::Object(schema)))
    }
}

/// Lark's strings are JSON's.
pub(super) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
