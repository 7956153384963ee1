//! Messages, tools and calls in the shapes that templates take.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Message, Role};
use crate::{Tool, ToolCall};

/// How many of the system messages keep their role. The rest are spoken by the user, where they stand: moving them
/// to the front would change the start of the prompt, and all of it would have to be read again.
#[derive(Clone, Copy, Debug)]
pub(super) enum Systems {
    All,
    First,
    None,
}

pub(super) fn with_systems(messages: Vec<Message>, systems: Systems) -> Vec<Message> {
    let mut adapted: Vec<Message> = Vec::new();
    for message in messages {
        let leading = adapted.iter().all(|earlier| earlier.role == Role::System);
        let role = match (message.role, systems) {
            (Role::System, Systems::First) if !leading => Role::User,
            (Role::System, Systems::None) => Role::User,
            (role, _) => role,
        };
        let joins = role == Role::System || (role == Role::User && !matches!(systems, Systems::All));
        match adapted.last_mut() {
            Some(last) if joins && last.role == role => last.content.extend(["\n\n", &message.content]),
            _ => adapted.push(Message { role, ..message }),
        }
    }
    adapted
}

/// For each message, the call that it is the result of: the one with its id, or else the one in its place.
pub(super) fn answered(messages: &[Message]) -> Vec<Option<&ToolCall>> {
    let mut answered = Vec::new();
    for turn in messages.chunk_by(|_, next| next.role == Role::Tool) {
        answered.push(None);
        answered.extend(answered_places(turn).into_iter().map(|place| Some(&turn[0].tool_calls[place?])));
    }
    answered
}

/// The same for a message and the results after it, as places among its calls.
pub(super) fn answered_places(turn: &[Message]) -> Vec<Option<usize>> {
    let calls = turn[0].tool_calls.iter().enumerate();
    let last = calls.len().checked_sub(1);
    let by_id: HashMap<_, _> = calls.rev().filter_map(|(place, call)| Some((call.id.as_ref()?, place))).collect();
    let named = turn[1..].iter().map(|result| by_id.get(result.tool_call_id.as_ref()?).copied());
    named.enumerate().map(|(place, named)| named.or(last.map(|last| last.min(place)))).collect()
}

/// Templates iterate over the arguments, so those of a call that was cut short are wrapped in an object.
pub(super) fn arguments(call: &ToolCall) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(object @ Value::Object(_)) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({ "arguments": call.arguments }),
    }
}

pub(super) fn declaration(tool: &Tool) -> Value {
    let function = json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters });
    json!({ "type": "function", "function": function })
}
