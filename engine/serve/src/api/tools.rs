//! A request's tools. The model sees each as a function with a name of its own, and a call goes back in the tool's own
//! shape.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};
use strata_text::Tool;

use crate::error::Result;
use crate::field::Field;
use crate::job::Calls;

const MAX_NAME_BYTES: usize = 128;
/// The one argument of a custom tool, which takes free text.
const INPUT: &str = "input";
pub const SEARCH: &str = "tool_search";

/// How the types start of the tools that a vendor runs itself. Agents list them unasked, and nothing here can run them.
const HOSTED: [&str; 10] = [
    "advisor",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    SEARCH,
    "web_fetch",
    "web_search",
];

/// A tool as the client knows it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Custom,
    /// The client's search among its deferred tools.
    Search,
}

/// What each name that the model may call stands for.
#[derive(Default)]
pub struct ToolNames(HashMap<String, (Origin, ToolKind)>);

impl ToolNames {
    /// The namespace, the name and the kind.
    pub fn origin<'a>(&'a self, shown: &'a str) -> (Option<&'a str>, &'a str, ToolKind) {
        let known = self.0.get(shown).map(|(origin, kind)| (origin.namespace.as_deref(), &*origin.name, *kind));
        known.unwrap_or((None, shown, ToolKind::Function))
    }
}

#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    names: ToolNames,
    shown: HashMap<Origin, String>,
    /// The deferred tools that the conversation describes.
    loaded: HashSet<String>,
    /// The request leaves the search for deferred tools to the server, which shows them all instead.
    hosted_search: bool,
}

impl Toolbox {
    /// Adds a list of tools, and returns the names that the model knows them by. Those that a search has `found` are
    /// deferred.
    pub fn add(&mut self, list: &Field, found: bool) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in list.items()? {
            if tool.get("type").value != "namespace" {
                names.extend(self.add_one(&tool, None, "", found)?);
                continue;
            }
            let namespace = name(&tool.get("name"))?;
            let mut about = tool.get("description").text()?.unwrap_or_default();
            for member in tool.get("tools").items()? {
                names.extend(self.add_one(&member, Some(namespace), std::mem::take(&mut about), found)?);
            }
        }
        Ok(names)
    }

    /// `about` describes the namespace, and is said with its first tool.
    pub fn add_one(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        about: &str,
        found: bool,
    ) -> Result<Option<String>> {
        let spec = tool.any(&["function", "custom"]).or(tool.clone());
        let parameters = spec.any(&["parameters", "input_schema"]);
        let kind = match tool.get("type").text()?.unwrap_or("function") {
            "function" => ToolKind::Function,
            "custom" if parameters.is_absent() => ToolKind::Custom,
            SEARCH if tool.get("execution").text()?.map_or(!parameters.is_absent(), |by| by == "client") => {
                ToolKind::Search
            }
            kind if is_hosted(kind) => {
                tracing::info!("a tool of type {kind:?} is not offered to the model: the server cannot run it");
                self.hosted_search |= kind.starts_with(SEARCH);
                return Ok(None);
            }
            _ if !parameters.is_absent() => ToolKind::Function,
            _ => return Err(tool.get("type").must_be("function or custom, as the model knows no built-in tools")),
        };
        let name = if kind == ToolKind::Search { SEARCH } else { name(&spec.get("name"))? };
        let origin = Origin { namespace: namespace.map(str::to_owned), name: name.to_owned() };
        if let Some(known) = self.shown.get(&origin).filter(|_| found) {
            return Ok(Some(known.clone()));
        }
        let shown = self.shown.get(&origin).cloned().unwrap_or_else(|| self.new_name(&origin));
        let parameters = parameters.object()?.map_or(json!({ "type": "object", "properties": {} }), |it| json!(it));
        let mut declared = Tool::new(&shown, spec.get("description").text()?.unwrap_or_default(), parameters);
        declared.strict = spec.get("strict").or(tool.get("strict")).is_true()?;
        declared.deferred = found || spec.get("defer_loading").or(tool.get("defer_loading")).is_true()?;
        if kind == ToolKind::Custom {
            take_free_text(&mut declared, &spec.get("format"))?;
        }
        for example in spec.get("input_examples").items()? {
            declared.description += &format!("\nExample: {}", example.value);
        }
        if let Some(namespace) = namespace.filter(|_| !about.is_empty()) {
            declared.description += &format!("\n\nAbout {namespace}: {about}");
        }
        self.tools.push(declared);
        self.names.0.insert(shown.clone(), (origin.clone(), kind));
        self.shown.insert(origin, shown.clone());
        Ok(Some(shown))
    }

    fn new_name(&self, Origin { namespace, name }: &Origin) -> String {
        let mut shown = match namespace {
            Some(namespace) => format!("{}__{name}", namespace.strip_suffix("__").unwrap_or(namespace)),
            None => name.clone(),
        };
        while self.names.0.contains_key(&shown) {
            shown = format!("{shown}_{}", self.tools.len());
        }
        shown
    }

    /// The name by which the model knows the tool that a call or a choice names, even one that is no longer offered.
    pub fn shown(&self, field: &Field) -> Result<String> {
        let name = if field.get("type").value == SEARCH { SEARCH } else { field.get("name").required_text()? };
        let origin = Origin { namespace: field.get("namespace").text()?.map(str::to_owned), name: name.to_owned() };
        Ok(match self.shown.get(&origin) {
            Some(shown) => shown.clone(),
            None if origin.namespace.is_none() => origin.name,
            None => self.new_name(&origin),
        })
    }

    /// Notes that the conversation describes a deferred tool.
    pub fn load(&mut self, name: &str) {
        self.loaded.insert(name.to_owned());
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty()
    }

    pub fn has_search(&self) -> bool {
        self.names.0.values().any(|(_, kind)| *kind == ToolKind::Search)
    }

    /// The tools for the model, and what `tool_choice` allows it. Unless the client `searches` for deferred tools,
    /// those that it has not loaded are shown, as nothing else would show them.
    pub fn finish(mut self, body: &Field, searches: bool) -> Result<(Vec<Tool>, Calls, ToolNames)> {
        let mut calls = self.calls(&body.get("tool_choice"))?;
        calls.only_one |= body.get("parallel_tool_calls").flag()? == Some(false)
            || body.get("tool_choice").get("disable_parallel_tool_use").is_true()?;
        if !calls.required && calls.allowed.take_if(|allowed| allowed.is_empty()).is_some() {
            self.tools.clear();
        }
        let searches = searches && !self.hosted_search && self.tools.iter().any(|tool| !tool.deferred);
        let chosen: HashSet<_> = calls.allowed.iter().flatten().collect();
        for tool in self.tools.iter_mut().filter(|tool| !self.loaded.contains(&tool.name)) {
            tool.deferred &= searches && !chosen.contains(&tool.name);
        }
        if calls.required {
            let described = self.tools.iter().filter(|tool| !tool.deferred || self.loaded.contains(&tool.name));
            calls.allowed.get_or_insert_with(|| described.map(|tool| tool.name.clone()).collect());
        }
        if calls.allowed.as_ref().is_some_and(Vec::is_empty) {
            return Err(body.get("tool_choice").error("demands a call, but `tools` has no function for it"));
        }
        self.add_short_names();
        Ok((self.tools, calls, self.names))
    }

    fn calls(&self, field: &Field) -> Result<Calls> {
        let (allowed, required, only_one) = match field.value.as_str().or(field.value["type"].as_str()) {
            None if field.is_absent() => (None, false, false),
            Some("auto") => (None, false, false),
            Some("none") => (Some(Vec::new()), false, false),
            Some("required" | "any") => (None, true, false),
            Some("function" | "custom" | "tool") => (Some(self.chosen(field)?), true, true),
            Some("allowed_tools") => {
                let (set, mut allowed) = (field.get("allowed_tools").or(field.clone()), Vec::new());
                let mut seen = HashSet::new();
                for tool in set.get("tools").items()?.filter(|tool| seen.insert(tool.value)) {
                    allowed.extend(self.chosen(&tool)?);
                }
                match set.get("mode").text()? {
                    None | Some("auto") => (Some(allowed), false, false),
                    Some("required") => (Some(allowed), true, false),
                    Some(_) => return Err(set.get("mode").must_be("auto or required")),
                }
            }
            _ => return Err(field.must_be("auto, none, required, allowed_tools, or a tool by name")),
        };
        Ok(Calls { allowed, required, only_one })
    }

    /// The tools that an entry of `tool_choice` stands for.
    fn chosen(&self, entry: &Field) -> Result<Vec<String>> {
        let (kind, spec) = (entry.get("type").text()?, entry.any(&["function", "custom"]).or(entry.clone()));
        if kind.is_some_and(|kind| is_hosted(kind) && !(kind == SEARCH && self.names.0.contains_key(SEARCH))) {
            return Ok(Vec::new());
        }
        let shown = self.shown(&spec)?;
        if kind != Some("namespace") && self.names.0.contains_key(&shown) {
            return Ok(vec![shown]);
        }
        let fits = |tool: &&Tool| match (self.names.origin(&tool.name), kind) {
            ((namespace, ..), Some("namespace")) => namespace == Some(&shown),
            ((_, name, _), _) => name == shown,
        };
        let found: Vec<_> = self.tools.iter().filter(fits).map(|tool| tool.name.clone()).collect();
        if found.is_empty() { Err(entry.error(format!("names {shown:?}, which is not in `tools`"))) } else { Ok(found) }
    }

    /// Models sometimes leave out a namespace. Where only one tool has the name, the call is still that tool's.
    fn add_short_names(&mut self) {
        let mut owners: HashMap<String, usize> = HashMap::new();
        self.shown.keys().for_each(|origin| *owners.entry(origin.name.clone()).or_default() += 1);
        for index in 0..self.tools.len() {
            let (origin, kind) = self.names.0[&self.tools[index].name].clone();
            if owners[&origin.name] == 1 && !self.names.0.contains_key(&origin.name) {
                let mut short = self.tools[index].clone();
                (short.name, short.deferred) = (origin.name.clone(), true);
                self.names.0.insert(short.name.clone(), (origin, kind));
                self.tools.push(short);
            }
        }
    }
}

fn is_hosted(kind: &str) -> bool {
    HOSTED.iter().any(|start| kind.starts_with(start))
}

fn name<'a>(field: &Field<'a>) -> Result<&'a str> {
    let plain = |c: char| !c.is_whitespace() && !c.is_control() && !"<>\"".contains(c);
    let name = field.required_text()?;
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(plain) {
        return Ok(name);
    }
    Err(field.must_be(&format!("a name of 1 to {MAX_NAME_BYTES} bytes without spaces, quotes or brackets")))
}

/// Makes a custom tool a function of one string. The model is shown the string's grammar, and a regex is enforced.
fn take_free_text(tool: &mut Tool, format: &Field) -> Result<()> {
    let grammar = format.get("grammar").or(format.clone());
    let mut input = json!({ "type": "string", "description": "The whole input, as plain text." });
    if let Some(definition) = grammar.get("definition").text()? {
        let syntax = grammar.get("syntax").required_text()?;
        tool.description += &format!("\n\nThe text in `{INPUT}` must follow this {syntax} grammar:\n{definition}");
        if syntax == "regex" {
            (input["pattern"], tool.strict) = (format!("^(?:{definition})$").into(), true);
        }
    }
    tool.parameters = json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT] });
    Ok(())
}

/// The arguments with which the model makes a custom tool's call.
pub fn custom_arguments(input: &str) -> String {
    json!({ INPUT: input }).to_string()
}

/// The input of a custom tool's call. Arguments that hold more than one text are passed on whole, so that none is lost.
pub fn custom_input(arguments: &str) -> String {
    let object: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    object.values().next().filter(|_| object.len() == 1).and_then(Value::as_str).unwrap_or(arguments).to_owned()
}
