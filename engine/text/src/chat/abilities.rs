//! What a template can express, found by rendering small chats and seeing which of their parts come out.

use std::sync::{Arc, Mutex, PoisonError};

use minijinja::Value;
use serde_json::json;

use super::renderer::Renderer;
use super::turns::{self, Systems};
use super::{Effort, Message, Role, jinja};
use crate::{Tool, ToolCall, ToolFormat};

const SHORT_ID: &str = "probe1234";

#[derive(Debug)]
pub(super) struct Abilities {
    pub tools: bool,
    /// The type `null` in a tool's schema, on which Hermes's templates recurse without end.
    pub null_types: bool,
    pub calls: bool,
    /// More than one call in a message.
    pub several_calls: bool,
    pub text_beside_calls: bool,
    pub results: bool,
    /// Results that follow no call.
    pub strays: bool,
    /// Mistral's templates take only ids of nine characters.
    pub any_id: bool,
    /// The name of a user.
    pub names: bool,
    pub no_user: bool,
    pub assistant_first: bool,
    /// Some templates raise on a system message that is not the first, and some move it or leave it out.
    pub systems: Systems,
    /// Mistral Nemo's shows the system message only while the user speaks last.
    pub system_in_tool_use: bool,
    pub efforts: Vec<Effort>,
    /// Its complaints about orders of turns that agents send, and that it renders well enough.
    waived: Arc<[String]>,
}

impl Abilities {
    /// `form` is the template's form of call, if it is one of ours.
    pub fn probe(renderer: &Renderer, source: &str, form: Option<ToolFormat>) -> Self {
        let [a, b] = ["probe_a", "probe_b"].map(Message::user);
        let [first, late] = ["probe_first", "probe_late"].map(Message::system);
        let (said, result) = (Message::assistant("probe_said"), result(SHORT_ID));
        let call = calling("", SHORT_ID, &["probe_call"]);
        let mut probe = Probe { renderer, variables: Vec::new(), waived: Arc::default() };

        let keeps = |&systems: &Systems| {
            let messages = turns::with_systems([&first, &a, &late, &b].map(Message::clone).into(), systems);
            let in_place =
                |text: String| text.contains("probe_first") && in_order(&text, &["probe_a", "probe_late", "probe_b"]);
            probe.render(&messages).is_some_and(in_place)
        };
        let systems = [Systems::All, Systems::First].into_iter().find(keeps).unwrap_or(Systems::None);
        let names = probe.shows(&[&Message { name: Some("probe_name".into()), ..a.clone() }], &["probe_name"]);
        let efforts = match source.contains("reasoning_effort") || source.contains("reasoning_strength") {
            // Harmony's template prints any level, but the models know three.
            true if form == Some(ToolFormat::Harmony) => vec![Effort::Low, Effort::Medium, Effort::High],
            true => Effort::taken(|level| probe.with_effort(&a, level)),
            false => Vec::new(),
        };

        let mut lists = |types: &[&str]| {
            let properties = json!({ "key": { "type": types } });
            let tool = Tool::new("probe", "probe_tool", json!({ "type": "object", "properties": properties }));
            probe.variables = vec![("tools", jinja::value(&json!([turns::declaration(&tool)]), &str::to_owned))];
            form.is_some() && probe.shows(&[&a], &["probe_tool"])
        };
        let null_types = lists(&["string", "null"]);
        let tools = null_types || lists(&["string"]);
        probe.variables.retain(|_| tools);
        let own_form = tools || form.is_some_and(ToolFormat::is_unlisted);
        let calls = own_form && probe.shows(&[&a, &call, &result], &["probe_call"]);
        let results = own_form && probe.shows(&[&a, &call, &result], &["probe_result"]);
        let (round, parts): (&[_], &[_]) =
            if calls && results { (&[&call, &result], &["probe_call"]) } else { (&[&said], &["probe_said"]) };
        let whole = |messages: &[&[&Message]]| {
            probe.shows(&messages.concat(), parts) && (!tools || probe.shows(&messages.concat(), &["probe_tool"]))
        };
        let (no_user, assistant_first) = (whole(&[round]), whole(&[round, &[&b]]));

        if probe.shows(&[&a], &["probe_a"]) {
            probe.waive(&[&a, &b], &["probe_a", "probe_b"]);
            probe.waive(&[&a, &said, &said, &b], &["probe_said", "probe_said", "probe_b"]);
            probe.waive(&[&a, &Message::assistant(""), &b], &["probe_a", "probe_b"]);
            if calls && results {
                probe.waive(&[&a, &call, &result, &b], &["probe_call", "probe_result", "probe_b"]);
                probe.waive(
                    &[&a, &said, &call, &result, &said],
                    &["probe_said", "probe_call", "probe_result", "probe_said"],
                );
            }
        }
        let long = "call_0123456789abcdef";
        let both = calling("probe_said", SHORT_ID, &["probe_call"]);
        Self {
            tools,
            null_types: null_types || !tools,
            calls,
            several_calls: probe
                .shows(&[&a, &calling("", SHORT_ID, &["probe_1", "probe_2"]), &result], &["probe_1", "probe_2"]),
            text_beside_calls: ["probe_said", "probe_call"]
                .iter()
                .all(|part| probe.shows(&[&a, &both, &result], &[part])),
            results,
            strays: results && probe.shows(&[&a, &result], &["probe_result"]),
            any_id: !results || probe.shows(&[&a, &calling("", long, &["x"]), &self::result(long)], &["probe_result"]),
            names,
            no_user,
            assistant_first,
            systems,
            system_in_tool_use: !results || probe.shows(&[&first, &a, &call, &result], &["probe_first"]),
            efforts,
            waived: probe.waived,
        }
    }

    pub fn waives(&self) -> Arc<jinja::Waives> {
        waives(&self.waived)
    }
}

struct Probe<'a> {
    renderer: &'a Renderer,
    variables: Vec<(&'static str, Value)>,
    waived: Arc<[String]>,
}

impl Probe<'_> {
    fn render(&self, messages: &[Message]) -> Option<String> {
        self.renderer.run(messages, &self.variables, &str::to_owned, waives(&self.waived)).ok()
    }

    fn shows(&self, messages: &[&Message], parts: &[&str]) -> bool {
        self.render(&owned(messages)).is_some_and(|text| in_order(&text, parts))
    }

    fn with_effort(&self, message: &Message, level: &str) -> Option<String> {
        let variables = [
            ("enable_thinking", true.into()),
            ("reasoning_effort", level.into()),
            ("reasoning_strength", level.into()),
        ];
        self.renderer.run(&owned(&[message]), &variables, &str::to_owned, waives(&self.waived)).ok()
    }

    /// Waives what the template says against these messages, if it then shows them.
    fn waive(&mut self, messages: &[&Message], parts: &[&str]) {
        let said = Arc::new(Mutex::new(self.waived.to_vec()));
        let heard = Arc::clone(&said);
        let listens = move |message: &str| {
            let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
            heard.push(gist(message));
            heard.len() < 32
        };
        let text = self.renderer.run(&owned(messages), &self.variables, &str::to_owned, Arc::new(listens));
        if text.is_ok_and(|text| in_order(&text, parts)) {
            self.waived = said.lock().unwrap_or_else(PoisonError::into_inner).as_slice().into();
        }
    }
}

fn waives(waived: &Arc<[String]>) -> Arc<jinja::Waives> {
    let waived = Arc::clone(waived);
    Arc::new(move |message| waived.contains(&gist(message)))
}

/// A complaint may give the number of the message.
fn gist(message: &str) -> String {
    message.replace(|c: char| c.is_ascii_digit(), "")
}

fn owned(messages: &[&Message]) -> Vec<Message> {
    messages.iter().copied().cloned().collect()
}

fn in_order(text: &str, parts: &[&str]) -> bool {
    parts.iter().try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

fn calling(text: &str, id: &str, values: &[&str]) -> Message {
    let call = |value| ToolCall::new(Some(id.into()), "probe", json!({ "key": value }).to_string());
    Message { tool_calls: values.iter().map(call).collect(), ..Message::assistant(text) }
}

fn result(id: &str) -> Message {
    Message { tool_call_id: Some(id.into()), ..Message::new(Role::Tool, "probe_result") }
}
