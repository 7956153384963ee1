//! The grammar of tool calls, in each form that [`strata_text::ReplyParser`] reads.
//!
//! Where a form cannot express a schema, the call or the value is written as JSON, which the parser also reads.
//! llguidance's lexer never backs up, so where two literals may follow, neither is the other's start unless the next
//! byte tells them apart.

use serde_json::{Map, Value, json};
use strata_text::{Tool, ToolFormat};

use super::keywords;
use super::lark::Rules;
use super::schema::{self, ANNOTATIONS, DEFINITIONS, Hold, prepared};
use super::terminals::{literal, regex};

/// Each property's rule refers to the next, and llguidance follows them by recursion.
const MAX_PROPERTIES: usize = 128;
const MAX_NAME_BYTES: usize = 200;
const HARMONY_HEADER_END: &str = r"( json| ?<\|constrain\|>json)?<\|message\|>";
const GEMMA_QUOTE: &str = "<|\"|>";

/// One call of any of `tools`, or `several`.
pub(super) fn calls(rules: &mut Rules, tools: &[(&Tool, Hold)], format: ToolFormat, several: bool) -> String {
    let (open, between, close) = match format {
        ToolFormat::List(marker) => (&*format!("{marker}["), ", ", "]"),
        ToolFormat::Bare => ("", "", ""),
        ToolFormat::Python => ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ToolFormat::Dsml => ("<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"),
        ToolFormat::MiniMax => ("<minimax:tool_call>\n", "", "</minimax:tool_call>"),
        ToolFormat::DeepSeek => ("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
        ToolFormat::DeepSeekFenced => ("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
        ToolFormat::Kimi => ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        ToolFormat::Gemma | ToolFormat::Glm | ToolFormat::Mistral | ToolFormat::Harmony => ("", "", ""),
        _ => ("", "\n", ""),
    };
    let each = tools.iter().map(|&(tool, hold)| {
        let root = &prepared(&tool.parameters, hold);
        let mut writer = Writer { rules, format, root, grammar: grammar(tool, hold), loose: false };
        writer.own(&tool.name).unwrap_or_else(|| writer.json(&tool.name))
    });
    let each: Vec<String> = each.collect();
    let call = rules.add("", &each.join(" | "));
    let several = several && !matches!(format, ToolFormat::Bare | ToolFormat::Harmony);
    let more = if several { format!("({} {call})*", literal(between)) } else { "".into() };
    let lead = match format {
        ToolFormat::Dsml => r#""\n\n"?"#,
        ToolFormat::MiniMax => r#""\n"?"#,
        _ => "",
    };
    format!("{lead} {} {call} {more} {}", literal(open), literal(close))
}

/// What may follow a tool's name in a call that the model has begun: in the form's own syntax, and in a JSON call.
pub(super) fn arguments(rules: &mut Rules, tool: &Tool, hold: Hold, format: ToolFormat) -> [String; 2] {
    // The parser reads Qwen's XML where a form has no syntax of its own.
    let is_json = matches!(format, ToolFormat::Tagged | ToolFormat::List(_) | ToolFormat::Bare);
    let format = if is_json { ToolFormat::Xml } else { format };
    let root = &prepared(&tool.parameters, hold);
    let mut writer = Writer { rules, format, root, grammar: grammar(tool, hold), loose: true };
    let object = writer.object();
    let own = writer.own_arguments().unwrap_or_else(|| match format {
        ToolFormat::Python => format!(r#""(" {object} ")""#),
        _ => object.clone(),
    });
    [own, object].map(|way| format!(r"/[ \n]/? {way}"))
}

/// The header of Harmony's answer, after its reasoning.
pub(super) fn harmony_answer() -> String {
    regex(&format!(r"<\|start\|>assistant<\|channel\|>final{HARMONY_HEADER_END}"))
}

/// The header of a call, with the recipient before or after the channel.
fn harmony_call(name: &str) -> String {
    let (to, channel) = (regex_syntax::escape(&format!(" to=functions.{name}")), r"<\|channel\|>(commentary|analysis)");
    regex(&format!(r"(<\|start\|>assistant)?({to}{channel}|{channel}{to}){HARMONY_HEADER_END}"))
}

fn grammar(tool: &Tool, hold: Hold) -> Option<&str> {
    tool.grammar.as_deref().filter(|_| hold <= Hold::Lenient)
}

struct Writer<'a> {
    rules: &'a mut Rules,
    format: ToolFormat,
    /// The schema of the tool's arguments.
    root: &'a Value,
    /// The Lark grammar of its only argument.
    grammar: Option<&'a str>,
    /// It is too late to write the call as JSON, so a value that the form cannot hold to its schema may be any text.
    loose: bool,
}

impl Writer<'_> {
    /// The arguments as a JSON object.
    fn object(&mut self) -> String {
        // Left open, an object takes any further keys, and small models invent them without end.
        let mut schema = self.root.as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        self.rules.json(&Value::Object(schema), Hold::Lenient)
    }

    /// A call as a JSON object.
    fn json(&mut self, name: &str) -> String {
        let object = |key| format!("{{\"name\": {}, \"{key}\": ", json!(name));
        let (head, tail) = match self.format {
            ToolFormat::Bare => (object("parameters"), "}"),
            ToolFormat::List(_) | ToolFormat::Python => (object("arguments"), "}"),
            ToolFormat::Dsml | ToolFormat::MiniMax => (object("arguments"), "}\n"),
            ToolFormat::Harmony if is_plain(name) => return format!("{} {}", harmony_call(name), self.object()),
            ToolFormat::Kimi if is_plain(name) => {
                let [id, arguments, end] = [
                    &format!("<|tool_call_begin|>functions.{name}:"),
                    "<|tool_call_argument_begin|>",
                    "<|tool_call_end|>",
                ]
                .map(literal);
                return format!("{id} /[0-9]{{1,6}}/ {arguments} {} {end}", self.object());
            }
            ToolFormat::DeepSeek if is_plain(name) => {
                (format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"), "<｜tool▁call▁end｜>")
            }
            ToolFormat::DeepSeekFenced if is_plain(name) => {
                (format!("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n"), "\n```<｜tool▁call▁end｜>")
            }
            ToolFormat::Kimi | ToolFormat::DeepSeek | ToolFormat::DeepSeekFenced => (object("arguments"), "}"),
            ToolFormat::Gemma if is_plain(name) => (format!("<|tool_call>call:{name}"), "<tool_call|>"),
            ToolFormat::Gemma => (format!("<|tool_call>{}", object("arguments")), "}<tool_call|>"),
            ToolFormat::Mistral if is_plain(name) => (format!("[TOOL_CALLS]{name}[ARGS]"), ""),
            ToolFormat::Mistral => (format!("[TOOL_CALLS]{}", object("arguments")), "}"),
            _ => (format!("<tool_call>\n{}", object("arguments")), "}\n</tool_call>"),
        };
        format!("{} {} {}", literal(&head), self.object(), literal(tail))
    }

    /// A part of the schema, with the definitions that it may refer to.
    fn json_value(&mut self, schema: &Value) -> String {
        let mut schema = schema.clone();
        if !self.rules.has_failed() && schema.to_string().contains("\"$ref\"") {
            DEFINITIONS
                .iter()
                .filter_map(|&key| Some((key, self.root.get(key)?)))
                .for_each(|(key, it)| schema[key] = it.clone());
        }
        self.rules.json(&schema, Hold::Lenient)
    }

    /// A call in the form's own syntax.
    fn own(&mut self, name: &str) -> Option<String> {
        let (head, tail) = match self.format {
            _ if !is_plain(name) => return None,
            ToolFormat::Xml => (format!("<tool_call>\n<function={name}>\n"), "\n</tool_call>"),
            ToolFormat::Glm => (format!("<tool_call>{name}"), ""),
            ToolFormat::Dsml => (format!("<｜DSML｜invoke name=\"{name}\">\n"), "\n"),
            ToolFormat::MiniMax => (format!("<invoke name=\"{name}\">\n"), "\n"),
            ToolFormat::Python => (name.to_owned(), ""),
            ToolFormat::Gemma => (format!("<|tool_call>call:{name}"), "<tool_call|>"),
            _ => return None,
        };
        Some(format!("{} {} {}", literal(&head), self.own_arguments()?, literal(tail)))
    }

    /// The arguments in the form's own syntax, and what ends them.
    fn own_arguments(&mut self) -> Option<String> {
        let (root, text) = (self.root, self.root.to_string());
        // Any other reference would lose its target in the schema of one value.
        let defined = |rest: &str| DEFINITIONS.iter().any(|key| rest.starts_with(&format!("\"#/{key}/")));
        if !text.split("\"$ref\":").skip(1).all(defined) {
            return None;
        }
        let (open, members, close) = match self.format {
            ToolFormat::Xml => ("", self.members(root, "", Self::xml)?, "</function>"),
            ToolFormat::Glm => ("", self.members(root, "", Self::glm)?, "</tool_call>"),
            ToolFormat::Dsml => ("", self.members(root, "", Self::dsml)?, "</｜DSML｜invoke>"),
            ToolFormat::MiniMax => ("", self.members(root, "", Self::minimax)?, "</invoke>"),
            ToolFormat::Python => ("(", self.members(root, ", ", Self::python)?, ")"),
            ToolFormat::Gemma => ("{", self.members(root, ",", Self::gemma)?, "}"),
            _ => return None,
        };
        Some(format!("{} {members} {}", literal(open), literal(close)))
    }

    /// The properties of an object, each written by `member` from its key and its schema.
    fn members(
        &mut self,
        schema: &Value,
        separator: &str,
        member: fn(&mut Self, &str, &Value) -> Option<String>,
    ) -> Option<String> {
        let keywords = ["type", "properties", "required", "additionalProperties", DEFINITIONS[0], DEFINITIONS[1]];
        let mut properties = Vec::from_iter(only(schema, &keywords)?.get("properties")?.as_object()?);
        if properties.len() > MAX_PROPERTIES || !properties.iter().all(|(key, it)| is_plain(key) && it.is_object()) {
            return None;
        }
        if properties.is_empty() && schema.get("additionalProperties").is_some_and(|further| *further != false) {
            return None;
        }
        let listed = |key: &Value| key.as_str().is_some_and(|key| schema["properties"].get(key).is_some());
        if !keywords::list(schema, "required").iter().all(listed) {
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

    fn minimax(&mut self, key: &str, schema: &Value) -> Option<String> {
        self.bare(&format!("<parameter name=\"{key}\">"), schema, "</parameter>\n")
    }

    /// A value between tags. Nothing says whether it is a string, so its schema must.
    fn bare(&mut self, open: &str, schema: &Value, close: &str) -> Option<String> {
        let mut kinds = self.alternatives(schema);
        let count = kinds.len();
        kinds.retain(|kind| kind["type"] != "null");
        let value = match &kinds[..] {
            [text] if text["type"] == "string" => {
                let null = if count > 1 { format!("| {}", literal(&format!("null{close}"))) } else { String::new() };
                let any = json!({ "type": "string" });
                let value = self.raw_string("", text, close);
                format!("({} {null})", value.or_else(|| self.loose.then(|| self.raw_string("", &any, close))?)?)
            }
            _ if kinds.iter().all(|kind| kind["type"].as_str().is_some_and(|name| name != "string")) => {
                format!("{} {}", self.json_value(schema), literal(close))
            }
            _ if self.loose => self.raw_string("", &json!({ "type": "string" }), close)?,
            _ => return None,
        };
        Some(format!("{} {value}", literal(open)))
    }

    fn dsml(&mut self, key: &str, schema: &Value) -> Option<String> {
        const CLOSE: &str = "</｜DSML｜parameter>\n";
        let values = self.alternatives(schema).into_iter().map(|kind| match self.raw_string("", &kind, CLOSE) {
            Some(text) => format!("{} {text}", literal("true\">")),
            None => format!("{} {} {}", literal("false\">"), self.json_value(&kind), literal(CLOSE)),
        });
        Some(format!("{} {}", literal(&format!("<｜DSML｜parameter name=\"{key}\" string=\"")), any(values)))
    }

    fn python(&mut self, key: &str, schema: &Value) -> Option<String> {
        let mut values = vec![self.json_value(schema)];
        for kind in self.alternatives(schema) {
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
        // A definition may hold itself, so what refers to one is written as JSON.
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

    /// As [`alternatives`], with a reference replaced by its target.
    fn alternatives(&self, schema: &Value) -> Vec<Value> {
        let resolved =
            |schema: &Value| only(schema, &["$ref"]).and(keywords::target(schema, self.root)).unwrap_or(schema).clone();
        if self.rules.has_failed() {
            vec![Value::Null]
        } else {
            alternatives(&resolved(schema)).iter().map(resolved).collect()
        }
    }

    /// A string with nothing escaped, if its schema has only a pattern and lengths, or lists the choices.
    fn raw_string(&mut self, open: &str, schema: &Value, close: &str) -> Option<String> {
        if let Some(grammar) = self.grammar.filter(|_| schema["type"] == "string") {
            return Some(format!("{} {} {}", literal(open), self.rules.lark(grammar), literal(close)));
        }
        if only(schema, &["type", "pattern", "minLength", "maxLength"]).is_some() && schema["type"] == "string" {
            let count = |key: &str| schema[key].as_u64().map(|count| count.to_string());
            let mut rules = Vec::from_iter(schema["pattern"].as_str().and_then(schema::regex));
            if let (least @ Some(_), most) | (least, most @ Some(_)) = (count("minLength"), count("maxLength")) {
                rules.push(format!("(?s:.{{{},{}}})", least.unwrap_or("0".into()), most.unwrap_or_default()));
            }
            let mut parts = Vec::from_iter(rules.iter().map(|rule| regex(rule)));
            parts.push(match parts.is_empty() {
                true => "/(?s:.*)/".into(),
                false => format!("~{}", regex(&format!("(?s:.*){}(?s:.*)", regex_syntax::escape(close.trim())))),
            });
            let text = self.rules.terminal(&parts.join(" & "));
            return Some(self.rules.add("[lazy]", &format!("{} {text} {}", literal(open), literal(close))));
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
        (Some(parts), _) if parts.len() <= MAX_PROPERTIES && parts.iter().all(Value::is_object) => parts.clone(),
        (_, Some(names)) if names.len() <= MAX_PROPERTIES => names.iter().map(|name| json!({ "type": name })).collect(),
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
