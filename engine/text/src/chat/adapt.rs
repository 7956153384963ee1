//! Rewrites a conversation into one that a template can express, so that nothing in it is dropped.

use serde_json::{Value, json};

use super::{Message, Role, Tool, ToolCall};
use crate::ToolFormat;

/// How many of the system messages keep their role. The rest are spoken by the user, where they stand: moving them
/// to the front would change the start of the prompt, and all of it would have to be read again.
#[derive(Clone, Copy, Debug)]
pub(super) enum Systems {
    All,
    First,
    None,
}

pub(super) fn with_systems(messages: &[Message], systems: Systems) -> Vec<Message> {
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
            _ => adapted.push(Message { role, ..message.clone() }),
        }
    }
    adapted
}

/// Describes the tools in the system message, and asks for calls in [`ToolFormat::Tagged`].
pub(super) fn describe_tools(messages: &mut Vec<Message>, tools: impl Iterator<Item = String>) {
    let text = format!(
        "You can call these functions:\n{}\n\nTo call one, write:\n<tool_call>\n\
         {{\"name\": \"the function's name\", \"arguments\": {{...}}}}\n</tool_call>",
        tools.collect::<Vec<_>>().join("\n")
    );
    match messages.first_mut() {
        Some(first) if first.role == Role::System => first.content.extend(["\n\n", &text]),
        _ => messages.insert(0, Message::system(text)),
    }
}

/// Moves a message's calls into its text, as the model would have written them.
pub(super) fn inline_calls(message: &mut Message, format: ToolFormat, quote: &dyn Fn(&str) -> String) {
    let calls = std::mem::take(&mut message.tool_calls);
    if calls.is_empty() {
        return;
    }
    let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), arguments(call))).collect();
    let text = format.write(&calls, quote);
    let gap = if message.content.is_empty() { "" } else { "\n" };
    message.content.extend([gap, &text]);
}

/// Has the user report a tool's result.
pub(super) fn inline_result(message: &mut Message) {
    if message.role == Role::Tool {
        *message = Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
    }
}

/// For each message, the call that it is the result of: the one with its id, or else the one in its place.
pub(super) fn answered(messages: &[Message]) -> Vec<Option<&ToolCall>> {
    let (mut calls, mut place) = (&[][..], 0);
    let mut answered = Vec::new();
    for message in messages {
        if message.role == Role::Tool {
            let by_id = calls.iter().find(|call: &&ToolCall| call.id.is_some() && call.id == message.tool_call_id);
            answered.push(by_id.or(calls.get(place)).or(calls.last()));
            place += 1;
        } else {
            answered.push(None);
            (calls, place) = (&message.tool_calls, 0);
        }
    }
    answered
}

/// Gemma 4's template goes on in the turn that made the calls, though it has closed that turn if there was text in it.
pub(super) fn reopen_turn(prompt: &mut String, format: ToolFormat, last: Option<&Message>) {
    if format == ToolFormat::Gemma && last.is_some_and(|last| last.role == Role::Tool) && prompt.ends_with("<turn|>\n")
    {
        prompt.push_str("<|turn>model\n");
    }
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
