//! The items of a response's `input`.

use strata_text::{Message, Role, ToolCall};

use super::NOT_STORED;
use crate::api::content::record;
use crate::api::reasoning;
use crate::api::tools::{SEARCH, custom_arguments};
use crate::api::transcript::{Transcript, role};
use crate::error::Result;
use crate::field::Field;

pub fn read(input: &Field, transcript: &mut Transcript) -> Result<()> {
    match input.value.as_str() {
        Some(text) => transcript.messages.push(Message::user(text)),
        None => input.items()?.try_for_each(|item| push_item(&item, transcript))?,
    }
    transcript.searches = transcript.tools.has_search();
    Ok(())
}

fn push_item(item: &Field, transcript: &mut Transcript) -> Result<()> {
    let (kind, id) = (item.get("type").text()?.unwrap_or("message"), item.get("call_id").text()?.map(str::to_owned));
    let message = match kind {
        "message" => transcript.message(role(&item.get("role"))?, &item.get("content"))?,
        "agent_message" => {
            let mut message = transcript.message(Role::User, &item.get("content"))?;
            message.name = item.get("author").text()?.map(str::to_owned);
            message
        }
        "reasoning" => {
            let content = item.get("content");
            let said = if content.items()?.next().is_some() { content } else { item.get("summary") };
            let mut message = Message::assistant("");
            message.reasoning = Some(transcript.message(Role::Assistant, &said)?.content);
            message
        }
        "function_call" => calling(id, transcript.tools.shown(item)?, item.get("arguments").json_text()),
        "custom_tool_call" => {
            calling(id, transcript.tools.shown(item)?, custom_arguments(item.get("input").required_text()?))
        }
        "tool_search_call" => calling(id, SEARCH.into(), item.get("arguments").json_text()),
        "function_call_output" | "custom_tool_call_output" => {
            answering(id, transcript.message(Role::Tool, &item.get("output"))?)
        }
        "tool_search_output" => {
            let found = transcript.tools.add(&item.get("tools"), true)?;
            let mut result = Message::new(Role::Tool, if found.is_empty() { "No tool was found." } else { "" });
            found.iter().for_each(|name| transcript.load(&mut result, name));
            answering(id, result)
        }
        "additional_tools" => return push_tools(&item.get("tools"), transcript),
        "configuration_update" => {
            ["text", "tools"].into_iter().try_for_each(|key| item.get(key).unsupported(()))?;
            let effort = reasoning::effort(&item.get("reasoning").get("effort"))?;
            transcript.reasoning.effort = effort.or(transcript.reasoning.effort);
            return Ok(());
        }
        "item_reference" | "compaction_trigger" => return Err(item.error(format!("of type {kind} {NOT_STORED}"))),
        // The calls of built-in tools, from turns that another server has answered.
        _ if kind.ends_with("_call") && id.is_some() => {
            let arguments = record(item.any(&["action", "operation"]).or(item.clone()).value);
            calling(id, kind.trim_end_matches("_call").into(), arguments)
        }
        _ if kind.ends_with("_call") => Message::assistant(record(item.value) + "\n"),
        _ if kind.ends_with("_call_output") => {
            answering(id, Message::new(Role::Tool, record(item.get("output").value)))
        }
        _ => {
            transcript.note(&item.get("type"), &format!("the type {} is not known", record(&kind.into())));
            Message::user(record(item.value))
        }
    };
    push(message, &mut transcript.messages);
    Ok(())
}

fn calling(id: Option<String>, name: String, arguments: String) -> Message {
    let mut message = Message::assistant("");
    message.tool_calls.push(ToolCall::new(id, name, arguments));
    message
}

fn answering(id: Option<String>, mut result: Message) -> Message {
    result.tool_call_id = id;
    result
}

/// Tools that come before the first turn are declared like any others, and later ones are loaded where they come.
fn push_tools(tools: &Field, transcript: &mut Transcript) -> Result<()> {
    let is_late = transcript.messages.iter().rev().any(|message| message.role != Role::System);
    let names = transcript.tools.add(tools, is_late)?;
    if is_late {
        let mut message = Message::system("");
        names.iter().for_each(|name| transcript.load(&mut message, name));
        transcript.messages.push(message);
    }
    Ok(())
}

/// This protocol spreads the assistant's turn over several items.
fn push(message: Message, messages: &mut Vec<Message>) {
    match messages.last_mut().filter(|last| last.role == Role::Assistant && message.role == Role::Assistant) {
        None => messages.push(message),
        Some(turn) => {
            turn.content += &message.content;
            turn.tool_calls.extend(message.tool_calls);
            turn.loaded_tools.extend(message.loaded_tools);
            message.reasoning.iter().for_each(|text| *turn.reasoning.get_or_insert_default() += text);
        }
    }
}
