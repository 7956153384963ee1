//! Rewrites a conversation into one that a template can express, so that nothing in it is dropped.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::abilities::Abilities;
use super::renderer::Quote;
use super::turns::{Systems, answered, answered_places, arguments, declaration, with_systems};
use super::{Chat, Message, Role};
use crate::Tool;
use crate::tokenizer::PICTURE;
use crate::{ReasoningFormat, Syntax, TextError, ToolFormat};

/// What the user says in a chat that has lost its question, for a template that needs one.
const CONTINUE: &str = "Continue.";

/// `messages` of `chat` as the template can show them, with their content quoted.
pub(super) fn adapted(
    messages: &[Message],
    chat: &Chat,
    can: &Abilities,
    syntax: Syntax,
    quote: Quote,
) -> Result<Vec<Message>, TextError> {
    let mut messages = messages.to_vec();
    let mut loader = Loader::new(&chat.tools);
    for message in &mut messages {
        message.content = quoted_content(message, quote)?;
        message.content += &quote(&loader.describe(message));
        if let Some(name) = message.name.as_ref().filter(|_| message.role == Role::User && !can.names) {
            message.content = format!("{}: {}", quote(name), message.content);
        }
        // Mistral's templates have no field for it.
        if let Some(reasoning) = message.reasoning.take_if(|_| syntax.thoughts == ReasoningFormat::Brackets) {
            let [open, close] = syntax.thoughts.tags();
            message.content = [open, &quote(&reasoning), close, &message.content].concat();
        }
        // Harmony's has one place for both, before a call.
        let both = syntax.tools == ToolFormat::Harmony && !message.tool_calls.is_empty() && !message.content.is_empty();
        if let Some(reasoning) = message.reasoning.take_if(|_| both) {
            message.content = [&quote(&reasoning), "\n\n", &message.content].concat();
        }
    }
    let first = messages.iter().position(|message| message.role != Role::System).unwrap_or(messages.len());
    let asked = messages.iter().position(|message| message.role == Role::User);
    if !chat.messages.is_empty() && asked.map_or(!can.no_user, |at| at > first && !can.assistant_first) {
        messages.insert(first, Message::user(CONTINUE));
    }
    if syntax.tools == ToolFormat::Kimi {
        number_ids(&mut messages);
    } else if !can.any_id {
        shorten_ids(&mut messages);
    }
    if can.calls && !can.several_calls {
        messages = one_call_at_a_time(&messages, can.text_beside_calls);
    }
    for message in &mut messages {
        if !can.calls || !(can.text_beside_calls || message.content.is_empty()) {
            inline_calls(message, syntax.tools, !can.any_id || syntax.tools == ToolFormat::Kimi, quote);
        }
    }
    let strays: Vec<bool> = answered(&messages).iter().map(Option::is_none).collect();
    for (message, stray) in messages.iter_mut().zip(strays) {
        if message.role == Role::Tool && (!can.results || (stray && !can.strays)) {
            *message = Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
    }
    if !can.tools && !chat.tools.is_empty() {
        let tools = declared(&chat.tools, can).map(|tool| quote(&tool["function"].to_string()));
        describe_tools(&mut messages, tools, syntax.tools);
    }
    let in_tool_use = !chat.tools.is_empty() || messages.last().is_some_and(|last| last.role != Role::User);
    Ok(with_systems(messages, if in_tool_use && !can.system_in_tool_use { Systems::None } else { can.systems }))
}

/// A message's text, with a mark for each image.
fn quoted_content(message: &Message, quote: Quote) -> Result<String, TextError> {
    let (text, places) = (&message.content, message.pictures.iter().map(|picture| picture.at));
    let ranges = [0].into_iter().chain(places.clone()).zip(places.chain([text.len()]));
    let pieces: Option<Vec<_>> = ranges.map(|(start, end)| text.get(start..end).map(quote)).collect();
    let misplaced = || TextError::Chat("a message's images must lie between its characters, in order".into());
    Ok(pieces.ok_or_else(misplaced)?.join(PICTURE))
}

/// The tools for the head of the prompt. If all are deferred they stand there too, as the model would else not be told
/// how to call any.
pub(super) fn declared(tools: &[Tool], can: &Abilities) -> impl Iterator<Item = Value> {
    let all = tools.iter().all(|tool| tool.deferred);
    tools.iter().filter(move |tool| all || !tool.deferred).map(declaration).map(|mut tool| {
        if !can.null_types {
            drop_null_types(&mut tool);
        }
        tool
    })
}

fn drop_null_types(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|key, value| key != "type" || value != "null");
    if let Some(Value::Array(types)) = keywords.get_mut("type") {
        types.retain(|name| name != "null");
    }
    keywords.values_mut().for_each(drop_null_types);
}

/// Describes each deferred tool at the first message that loads it.
struct Loader<'a> {
    tools: HashMap<&'a str, &'a Tool>,
    described: HashSet<&'a str>,
}

impl<'a> Loader<'a> {
    fn new(tools: &'a [Tool]) -> Self {
        Self { tools: tools.iter().map(|tool| (tool.name.as_str(), tool)).collect(), described: HashSet::new() }
    }

    fn describe(&mut self, message: &Message) -> String {
        let lines = message.loaded_tools.iter().map(|name| match self.tools.get(name.as_str()) {
            Some(tool) if tool.deferred && self.described.insert(&tool.name) => {
                format!("You can now call this function: {}", declaration(tool)["function"])
            }
            Some(_) => format!("You can call the function {name}, which is described above."),
            None => format!("The function {name} is no longer available."),
        });
        let text = Vec::from_iter(lines).join("\n");
        if text.is_empty() || message.content.is_empty() { text } else { format!("\n\n{text}") }
    }
}

/// Gives every call and result an id of nine letters and digits, which is the same in every later turn.
fn shorten_ids(messages: &mut [Message]) {
    let shortened = |id: Option<&str>, place: (usize, usize)| match id {
        Some(id) if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => id.to_owned(),
        _ => {
            let text = id.map_or_else(|| format!("{place:?}"), str::to_owned);
            format!("{:09x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()) >> 28)
        }
    };
    for (at, message) in messages.iter_mut().enumerate() {
        for (number, call) in message.tool_calls.iter_mut().enumerate() {
            call.id = Some(shortened(call.id.as_deref(), (at, number)));
        }
        message.tool_call_id = message.tool_call_id.as_deref().map(|id| shortened(Some(id), (at, 0)));
    }
    let ids: Vec<_> = answered(messages).iter().map(|call| call.and_then(|call| call.id.clone())).collect();
    for (at, (message, id)) in messages.iter_mut().zip(ids).enumerate().filter(|(_, (it, _))| it.role == Role::Tool) {
        message.tool_call_id.get_or_insert_with(|| id.unwrap_or_else(|| shortened(None, (at, 0))));
    }
}

/// Kimi reads a call's name from its id, which is `functions.NAME:N` for the conversation's Nth call.
fn number_ids(messages: &mut [Message]) {
    let mut count = 0;
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let places = answered_places(turn);
        let [first, results @ ..] = turn else { continue };
        for call in &mut first.tool_calls {
            call.id = Some(format!("functions.{}:{count}", call.name));
            count += 1;
        }
        for (result, place) in results.iter_mut().zip(places).filter_map(|(result, place)| Some((result, place?))) {
            result.tool_call_id.clone_from(&first.tool_calls[place].id);
        }
    }
}

/// Gives each call a message of its own, with its result after it. Llama 3 writes no text beside a call either.
fn one_call_at_a_time(messages: &[Message], text_beside_calls: bool) -> Vec<Message> {
    let mut parted = Vec::new();
    for turn in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let mut results = Vec::from_iter(answered_places(turn).into_iter().zip(&turn[1..]));
        results.sort_by_key(|&(place, _)| place);
        let (mut first, mut results) = (turn[0].clone(), results.into_iter().peekable());
        let calls = std::mem::take(&mut first.tool_calls);
        let mut first = Some(first);
        parted.extend(first.take_if(|first| calls.is_empty() || !(text_beside_calls || first.content.is_empty())));
        for (place, call) in calls.into_iter().enumerate() {
            parted.push(Message { tool_calls: vec![call], ..first.take().unwrap_or_else(|| Message::assistant("")) });
            parted.extend(std::iter::from_fn(|| results.next_if(|it| it.0 == Some(place))).map(|it| it.1.clone()));
        }
        parted.extend(results.map(|(_, result)| result.clone()));
    }
    parted
}

/// Describes the tools in the system message, and asks for calls in `format`.
fn describe_tools(messages: &mut Vec<Message>, tools: impl Iterator<Item = String>, format: ToolFormat) {
    let call = format.write(&[("the function's name", None, json!({}))], &|text| text.replace("{}", "{...}"));
    let text =
        format!("You can call these functions:\n{}\n\nTo call one, write:\n{call}", Vec::from_iter(tools).join("\n"));
    match messages.first_mut() {
        Some(first) if first.role == Role::System => first.content.extend(["\n\n", &text]),
        _ => messages.insert(0, Message::system(text)),
    }
}

/// Moves a message's calls into its text, as the model would have written them.
fn inline_calls(message: &mut Message, format: ToolFormat, with_ids: bool, quote: Quote) {
    let calls = std::mem::take(&mut message.tool_calls);
    if calls.is_empty() {
        return;
    }
    let calls: Vec<_> = calls
        .iter()
        .map(|call| (call.name.as_str(), call.id.as_deref().filter(|_| with_ids), arguments(call)))
        .collect();
    let gap = if message.content.is_empty() { "" } else { "\n" };
    message.content.extend([gap, &format.write(&calls, quote)]);
}

/// Gemma 4's template goes on in the turn that made the calls, though it has closed that turn if there was text in it.
pub(super) fn reopen_turn(prompt: &mut String, format: ToolFormat, last: Option<&Message>) {
    if format == ToolFormat::Gemma && last.is_some_and(|last| last.role == Role::Tool) && prompt.ends_with("<turn|>\n")
    {
        prompt.push_str("<|turn>model\n");
    }
}
