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
    let object =
        |call: &ToolCall| quote(&format!("{{\"name\": {}, \"arguments\": {}}}", json!(call.name), arguments(call)));
    let calls: Vec<String> = std::mem::take(&mut message.tool_calls).iter().map(object).collect();
    let text = match format {
        _ if calls.is_empty() => return,
        ToolFormat::List(marker) => format!("{marker}[{}]", calls.join(", ")),
        ToolFormat::Bare => calls.join("\n"),
        ToolFormat::Xml | ToolFormat::Tagged => {
            format!("<tool_call>\n{}\n</tool_call>", calls.join("\n</tool_call>\n<tool_call>\n"))
        }
    };
    let gap = if message.content.is_empty() { "" } else { "\n" };
    message.content.extend([gap, &text]);
}

/// Has the user report a tool's result.
pub(super) fn inline_result(message: &mut Message) {
    if message.role == Role::Tool {
        *message = Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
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
