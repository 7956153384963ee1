//! The grammar of tool calls, in each form that [`strata_text::ReplyParser`] reads.
//!
//! Where a form cannot express a schema, the call or the value is written as JSON, which the parser also reads.
//! llguidance's lexer never backs up, so where two literals may follow, neither is the other's start unless the next
//! byte tells them apart.

use serde_json::{Map, Value, json};
use strata_text::{Tool, ToolFormat};

use super::lark::{Rules, Strictness, literal};

/// Keywords that say nothing about which values fit.
const ANNOTATIONS: [&str; 6] = ["description", "title", "default", "examples", "$schema", "$comment"];
/// Each property's rule refers to the next, and llguidance follows them by recursion.
const MAX_PROPERTIES: usize = 128;
const MAX_NAME_BYTES: usize = 200;
const GEMMA_QUOTE: &str = "<|\"|>";

/// One call of any of `tools`, or `several`.
pub(super) fn calls(rules: &mut Rules, tools: &[&Tool], format: ToolFormat, several: bool) -> String {
    let (open, between, close) = match format {
        ToolFormat::List(marker) => (&*format!("{marker}["), ", ", "]"),
        ToolFormat::Bare => ("", "", ""),
        ToolFormat::Python => ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ToolFormat::Dsml => ("<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"),
        ToolFormat::Gemma | ToolFormat::Glm => ("", "", ""),
        _ => ("", "\n", ""),
    };
    let mut writer = Writer { rules, format };
    let each: Vec<String> = tools.iter().map(|tool| writer.own(tool).unwrap_or_else(|| writer.json(tool))).collect();
    let call = rules.add("", &each.join(" | "));
    let more =
        if several && format != ToolFormat::Bare { format!("({} {call})*", literal(between)) } else { "".into() };
    let lead = if format == ToolFormat::Dsml { r#""\n\n"?"# } else { "" };
    format!("{lead} {} {call} {more} {}", literal(open), literal(close))
}

struct Writer<'a> {
    rules: &'a mut Rules,
    format: ToolFormat,
}

impl Writer<'_> {
    /// A call as a JSON object.
    fn json(&mut self, tool: &Tool) -> String {
        // Left open, an object takes any further keys, and small models invent them without end.
        let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        let arguments = self.json_value(&Value::Object(schema));
        let object = |key| format!("{{\"name\": {}, \"{key}\": ", json!(tool.name));
        let (head, tail) = match self.format {
            ToolFormat::Bare => (object("parameters"), "}"),
            ToolFormat::List(_) | ToolFormat::Python => (object("arguments"), "}"),
            ToolFormat::Dsml => (object("arguments"), "}\n"),
            ToolFormat::Gemma if is_plain(&tool.name) => (format!("<|tool_call>call:{}", tool.name), "<tool_call|>"),
            ToolFormat::Gemma => (format!("<|tool_call>{}", object("arguments")), "}<tool_call|>"),
            _ => (format!("<tool_call>\n{}", object("arguments")), "}\n</tool_call>"),
        };
        format!("{} {arguments} {}", literal(&head), literal(tail))
    }

    fn json_value(&mut self, schema: &Value) -> String {
        self.rules.json(schema, Strictness::Lenient)
    }

    /// A call in the form's own syntax.
    fn own(&mut self, tool: &Tool) -> Option<String> {
        let (name, schema) = (&tool.name, &tool.parameters);
        // A reference would lose its target in the schema of one value.
        if !is_plain(name) || schema.to_string().contains("\"$ref\"") {
            return None;
        }
        let (head, arguments, tail) = match self.format {
            ToolFormat::Xml => (
                format!("<tool_call>\n<function={name}>\n"),
                self.members(schema, "", Self::xml)?,
                "</function>\n</tool_call>",
            ),
            ToolFormat::Glm => (format!("<tool_call>{name}"), self.members(schema, "", Self::glm)?, "</tool_call>"),
            ToolFormat::Dsml => (
                format!("<｜DSML｜invoke name=\"{name}\">\n"),
                self.members(schema, "", Self::dsml)?,
                "</｜DSML｜invoke>\n",
            ),
            ToolFormat::Python => (format!("{name}("), self.members(schema, ", ", Self::python)?, ")"),
            ToolFormat::Gemma => {
                (format!("<|tool_call>call:{name}{{"), self.members(schema, ",", Self::gemma)?, "}<tool_call|>")
            }
            _ => return None,
        };
        Some(format!("{} {arguments} {}", literal(&head), literal(tail)))
    }

    /// The properties of an object, each written by `member` from its key and its schema.
    fn members(
        &mut self,
        schema: &Value,
        separator: &str,
        member: fn(&mut Self, &str, &Value) -> Option<String>,
    ) -> Option<String> {
        let keywords = ["type", "properties", "required", "additionalProperties"];
        let mut properties = Vec::from_iter(only(schema, &keywords)?.get("properties")?.as_object()?);
        if properties.len() > MAX_PROPERTIES || !properties.iter().all(|(key, it)| is_plain(key) && it.is_object()) {
            return None;
        }
        if properties.is_empty() && schema.get("additionalProperties").is_some_and(|further| *further != false) {
            return None;
        }
        if self.format == ToolFormat::Gemma {
            // Its template sorts them.
            properties.sort_by_key(|(key, _)| key.to_lowercase());
        }
        // From the last to the first: what may start the list, and what may follow an earlier property.
        let (mut starts, mut rest, mut may_be_empty) = (Vec::new(), String::new(), true);
        for (key, property) in properties.into_iter().rev() {
            let required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
            let body = member(self, key, property)?;
            let one = self.rules.add("", &body);
            if required {
                (starts, may_be_empty) = (Vec::new(), false);
            }
            starts.push(format!("{one} {rest}"));
            rest = self
                .rules
                .add("", &format!("({} {one}){} {rest}", literal(separator), if required { "" } else { "?" }));
        }
        Some(match starts.join(" | ") {
            none if none.is_empty() => none,
            starts => format!("({starts}){}", if may_be_empty { "?" } else { "" }),
        })
    }

    fn xml(&mut self, key: &str, schema: &Value) -> Option<String> {
        self.bare(&format!("<parameter={key}>\n"), schema, "\n</parameter>\n")
    }

    fn glm(&mut self, key: &str, schema: &Value) -> Option<String> {
        self.bare(&format!("<arg_key>{key}</arg_key><arg_value>"), schema, "</arg_value>")
    }

    /// A value between tags. Nothing says whether it is a string, so its schema must.
    fn bare(&mut self, open: &str, schema: &Value, close: &str) -> Option<String> {
        let mut kinds = alternatives(schema);
        let count = kinds.len();
        kinds.retain(|kind| kind["type"] != "null");
        let value = match &kinds[..] {
            [text] if text["type"] == "string" => {
                let null = if count > 1 { format!("| {}", literal(&format!("null{close}"))) } else { String::new() };
                format!("({} {null})", self.raw_string("", text, close)?)
            }
            _ if kinds.iter().all(|kind| kind["type"].as_str().is_some_and(|name| name != "string")) => {
                format!("{} {}", self.json_value(schema), literal(close))
            }
            _ => return None,
        };
        Some(format!("{} {value}", literal(open)))
    }

    fn dsml(&mut self, key: &str, schema: &Value) -> Option<String> {
        const CLOSE: &str = "</｜DSML｜parameter>\n";
        let values = alternatives(schema).into_iter().map(|kind| match self.raw_string("", &kind, CLOSE) {
            Some(text) => format!("{} {text}", literal("true\">")),
            None => format!("{} {} {}", literal("false\">"), self.json_value(&kind), literal(CLOSE)),
        });
        Some(format!("{} {}", literal(&format!("<｜DSML｜parameter name=\"{key}\" string=\"")), any(values)))
    }

    fn python(&mut self, key: &str, schema: &Value) -> Option<String> {
        let mut values = vec![self.json_value(schema)];
        for kind in alternatives(schema) {
            let simple = |choice: &&str| !choice.contains(['\'', '\\']);
            match (only(&kind, &["type"]).and_then(|_| kind["type"].as_str()), choices(&kind)) {
                (Some("string"), _) => values.push(r"/'([^'\\]|\\['\\nrt])*'/".into()),
                (Some("boolean"), _) => values.extend(["True", "False"].map(literal)),
                (Some("null"), _) => values.push(literal("None")),
                (_, choices) => {
                    values.extend(choices.into_iter().flatten().filter(simple).map(|it| literal(&format!("'{it}'"))))
                }
            }
        }
        Some(format!("{} {}", literal(&format!("{key}=")), any(values)))
    }

    fn gemma(&mut self, key: &str, schema: &Value) -> Option<String> {
        Some(format!("{} {}", literal(&format!("{key}:")), self.gemma_value(schema)))
    }

    fn gemma_value(&mut self, schema: &Value) -> String {
        any(alternatives(schema).iter().map(|kind| {
            let own = match kind["type"].as_str() {
                Some("object") => self.members(kind, ",", Self::gemma).map(|members| format!(r#""{{" {members} "}}""#)),
                Some("array") if only(kind, &["type", "items"]).is_some() && kind["items"].is_object() => {
                    let item = self.gemma_value(&kind["items"]);
                    let item = self.rules.add("", &item);
                    Some(format!(r#""[" ({item} ("," {item})*)? "]""#))
                }
                _ => self.raw_string(GEMMA_QUOTE, kind, GEMMA_QUOTE),
            };
            own.unwrap_or_else(|| self.json_value(kind))
        }))
    }

    /// A string with nothing escaped, if the schema allows any string or lists some.
    fn raw_string(&mut self, open: &str, schema: &Value, close: &str) -> Option<String> {
        if only(schema, &["type"]).is_some() && schema["type"] == "string" {
            let escaped = |text: &str| text.replace('|', r"\|").replace('/', r"\/").replace('\n', r"\n");
            return Some(self.rules.add("[lazy]", &format!("/{}(?s:.*){}/", escaped(open), escaped(close))));
        }
        let choices = choices(schema).filter(|choices| !choices.iter().any(|choice| choice.contains(close.trim())))?;
        Some(any(choices.iter().map(|choice| literal(&format!("{open}{choice}{close}")))))
    }
}

fn any(bodies: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(bodies).join(" | "))
}

/// Whether every form can write this name or key as it is.
fn is_plain(name: &str) -> bool {
    let special = |c: char| c.is_whitespace() || "\"'()<>[]{},:;=".contains(c);
    (1..MAX_NAME_BYTES).contains(&name.len()) && !name.contains(special)
}

/// The schemas that a value must fit one of.
fn alternatives(schema: &Value) -> Vec<Value> {
    let list = |key| only(schema, &[key])?.get(key)?.as_array().filter(|list| !list.is_empty());
    match (list("anyOf"), list("type")) {
        (Some(parts), _) if parts.iter().all(Value::is_object) => parts.clone(),
        (_, Some(names)) => names.iter().map(|name| json!({ "type": name })).collect(),
        _ => vec![schema.clone()],
    }
}

/// The strings that a schema lists, if it says no more.
fn choices(schema: &Value) -> Option<Vec<&str>> {
    let listed = only(schema, &["type", "enum"])?.get("enum")?.as_array()?;
    (schema["type"] == "string" && !listed.is_empty()).then(|| listed.iter().map(Value::as_str).collect())?
}

/// The schema, if it has no other keywords than these and annotations.
fn only<'a>(schema: &'a Value, keywords: &[&str]) -> Option<&'a Map<String, Value>> {
    let known = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().filter(|schema| schema.keys().all(known))
}
