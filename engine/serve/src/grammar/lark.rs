//! Writes what a request demands of the reply as a grammar, in llguidance's dialect of Lark.

use serde_json::{Map, Value, json};
use strata_text::{Reasoning, Syntax, Tool, ToolFormat};

use crate::error::{ApiError, Result};
use crate::job::ToolChoice;

/// Keywords that say nothing about which values fit.
const ANNOTATIONS: [&str; 6] = ["description", "title", "default", "examples", "$schema", "$comment"];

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
            let calls: Vec<String> = self.tools.iter().map(|tool| rules.call(tool, syntax.tools)).collect();
            let call = rules.add("", &calls.join(" | "));
            let more =
                |separator| if self.several_calls { format!("({} {call})*", literal(separator)) } else { "".into() };
            replies.push(match syntax.tools {
                ToolFormat::List(marker) => format!("{} \"[\" {call} {} \"]\"", literal(marker), more(", ")),
                ToolFormat::Bare => call,
                _ => format!("{call} {}", more("\n")),
            });
        }
        let gap = if syntax.reasoning == Reasoning::Open { r"/\n{1,2}/?" } else { "" };
        format!("start: {gap} ({})\n{}", replies.join(" | "), rules.lines.join("\n"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Strictness {
    /// A keyword that cannot be enforced is refused.
    Exact,
    /// It is passed over: tools come from many authors, and a call is better than none.
    Lenient,
}

#[derive(Default)]
struct Rules {
    lines: Vec<String>,
}

impl Rules {
    /// Adds a rule and returns its name.
    fn add(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule{}", self.lines.len());
        self.lines.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// White space is fixed, because a model that may write any amount sometimes never stops.
    fn json(&mut self, schema: &Value, strictness: Strictness) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "coerce_one_of": true, "lenient": strictness == Strictness::Lenient,
        });
        schema.insert("x-guidance".into(), options);
        self.add("", &format!("%json {}", Value::Object(schema)))
    }

    fn call(&mut self, tool: &Tool, format: ToolFormat) -> String {
        if format == ToolFormat::Xml
            && let Some(parameters) = self.xml_parameters(&tool.parameters)
        {
            let open = literal(&format!("<tool_call>\n<function={}>\n", tool.name));
            return format!("{open} {parameters} {}", literal("</function>\n</tool_call>"));
        }
        // Left open, an object takes any further keys, and small models invent them without end.
        let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        let arguments = self.json(&Value::Object(schema), Strictness::Lenient);
        let (open, key, close) = match format {
            ToolFormat::List(_) => ("", "arguments", "}"),
            ToolFormat::Bare => ("", "parameters", "}"),
            _ => ("<tool_call>\n", "arguments", "}\n</tool_call>"),
        };
        let head = format!("{open}{{\"name\": {}, \"{key}\": ", json!(tool.name));
        format!("{} {arguments} {}", literal(&head), literal(close))
    }

    /// `None` if bare values cannot express the schema. The call is then written as JSON, which the parser also reads.
    fn xml_parameters(&mut self, schema: &Value) -> Option<String> {
        let keywords = ["type", "properties", "required", "additionalProperties"];
        let properties = only(schema, &keywords)?.get("properties")?.as_object()?;
        let mut parameters = Vec::new();
        for (key, property) in properties {
            if key.contains(['<', '>', '\n']) || property.to_string().contains("\"$ref\"") {
                return None;
            }
            let required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
            let (open, value) = (literal(&format!("<parameter={key}>\n")), self.xml_value(property)?);
            parameters.push(format!("({open} {value}){}", if required { "" } else { "?" }));
        }
        Some(parameters.join(" "))
    }

    /// A value with its closing tag.
    fn xml_value(&mut self, schema: &Value) -> Option<String> {
        let close = literal("\n</parameter>\n");
        if schema["type"].as_str()? != "string" {
            return Some(format!("{} {close}", self.json(schema, Strictness::Lenient)));
        }
        if only(schema, &["type"]).is_some() {
            return Some(self.add("[lazy]", r"/(?s:.*)\n<\/parameter>\n/"));
        }
        let choices = only(schema, &["type", "enum"])?.get("enum")?.as_array().filter(|choices| !choices.is_empty())?;
        let choices: Option<Vec<String>> =
            choices.iter().map(|choice| Some(literal(&format!("{}\n</parameter>\n", choice.as_str()?)))).collect();
        Some(format!("({})", choices?.join(" | ")))
    }
}

/// The schema, if it has no other keywords than these and annotations.
fn only<'a>(schema: &'a Value, keywords: &[&str]) -> Option<&'a Map<String, Value>> {
    let known = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().filter(|schema| schema.keys().all(known))
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
