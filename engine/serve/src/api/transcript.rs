//! The conversation of a request, as any chat protocol reads it.
//!
//! An agent sends its whole history each turn, so one part that is refused would end its work for good. What the model
//! cannot be given becomes a note to it. Only a person who has just sent such a part is told instead.

use std::collections::HashMap;

use serde_json::Value;
use strata_text::{Chat, Message, Role};

use super::content::{self, Part};
use super::tools::{ToolNames, Toolbox};
use super::{fields, reasoning};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::service::Service;

pub struct Transcript<'s> {
    pub messages: Vec<Message>,
    pub tools: Toolbox,
    pub reasoning: reasoning::Stated,
    /// The client has a way to load deferred tools.
    pub searches: bool,
    /// The latest part that became a note: the index of its message, and the refusal.
    unread: Option<(usize, ApiError)>,
    service: &'s Service,
}

/// A message whose parts are being read.
struct Draft {
    message: Message,
    after_text: bool,
}

impl Draft {
    /// Texts that follow each other are lines. Nothing is put between a text and an image.
    fn say(&mut self, text: &str) {
        let shown = if self.message.role == Role::System { &content::unbilled(text) } else { text };
        if !shown.is_empty() || self.message.role != Role::System {
            self.message.content.extend([if self.after_text { "\n" } else { "" }, shown]);
            self.after_text = true;
        }
    }
}

impl<'s> Transcript<'s> {
    pub fn new(body: &Field, service: &'s Service) -> Result<Self> {
        let mut tools = Toolbox::default();
        tools.add(&body.get("tools"), false)?;
        let reasoning = reasoning::Stated::default();
        Ok(Self { messages: Vec::new(), searches: tools.has_search(), tools, reasoning, unread: None, service })
    }

    /// Starts with the instructions that a protocol keeps apart from its messages.
    pub fn instruct(&mut self, instructions: &Field) -> Result<()> {
        let message = self.message(Role::System, instructions)?;
        self.messages.extend((!message.content.is_empty()).then_some(message));
        Ok(())
    }

    /// Reads the next message from a text or a list of parts.
    pub fn message(&mut self, role: Role, content: &Field) -> Result<Message> {
        let mut draft = Draft { message: Message::new(role, ""), after_text: false };
        self.read_content(&mut draft, content)?;
        Ok(draft.message)
    }

    pub fn message_of_parts(&mut self, role: Role, parts: &[Field]) -> Result<Message> {
        let mut draft = Draft { message: Message::new(role, ""), after_text: false };
        parts.iter().try_for_each(|part| self.read_part(&mut draft, part))?;
        Ok(draft.message)
    }

    fn read_content(&mut self, draft: &mut Draft, content: &Field) -> Result<()> {
        match content.value {
            Value::String(text) => draft.say(text),
            Value::Null | Value::Array(_) => content.items()?.try_for_each(|part| self.read_part(draft, &part))?,
            // A tool may return any JSON.
            other if draft.message.role == Role::Tool => draft.say(&content::record(other)),
            _ => return Err(content.must_be("a string or a list of parts")),
        }
        Ok(())
    }

    fn read_part(&mut self, draft: &mut Draft, part: &Field) -> Result<()> {
        let tool = part.get("tool");
        if draft.message.role == Role::Tool && !part.get("type").value.is_string() {
            draft.say(&part.value.as_str().map_or_else(|| content::record(part.value), str::to_owned));
            return Ok(());
        }
        match part.get("type").required_text()? {
            "thinking" if draft.message.role == Role::Assistant => {
                let thought = self.message(Role::Assistant, &part.get("thinking"))?.content;
                *draft.message.reasoning.get_or_insert_default() += &thought;
            }
            "redacted_thinking" => {}
            "tool_reference" => self.load(&mut draft.message, part.get("tool_name").required_text()?),
            "tool_addition" if tool.get("type").value == "tool_definition" => {
                let added = self.tools.add_one(&tool.get("definition"), None, "", true)?;
                added.iter().for_each(|name| self.load(&mut draft.message, name));
            }
            "tool_addition" if tool.get("type").value == "tool_reference" => {
                self.load(&mut draft.message, tool.get("name").required_text()?);
            }
            "tool_removal" if tool.get("type").value == "tool_reference" => {
                draft.say(&format!("The tool {} is no longer available.", tool.get("name").required_text()?));
            }
            _ => match content::part(part, self.service)? {
                Part::Text(text) => draft.say(&text),
                Part::Picture(mut picture) if matches!(draft.message.role, Role::User | Role::Tool) => {
                    (picture.at, draft.after_text) = (draft.message.content.len(), false);
                    draft.message.pictures.push(picture);
                }
                Part::Picture(_) => {
                    let reason = "an image, which only a user's message or a tool's result may have";
                    draft.say(&self.note(&part.get("type"), reason));
                }
                Part::Nested(heading, content) => {
                    heading.lines().for_each(|line| draft.say(line));
                    self.read_content(draft, &content)?;
                }
                Part::Unreadable(field, reason) => draft.say(&self.note(&field, &reason)),
            },
        }
        Ok(())
    }

    /// Has a message describe a deferred tool, so that the prompt before it stays as it was.
    pub fn load(&mut self, message: &mut Message, name: &str) {
        self.tools.load(name);
        message.loaded_tools.push(name.to_owned());
    }

    /// What stands in the next message for something that the model cannot be given.
    pub fn note(&mut self, field: &Field, reason: &str) -> String {
        self.unread = Some((self.messages.len(), field.error(format!("is refused: {reason}"))));
        format!("[Not shown: {reason}]")
    }

    /// The job, and what the names in its calls stand for. `list` is the field of the messages.
    pub fn job(mut self, body: &Field, list: &Field) -> Result<(Job, ToolNames)> {
        if list.is_absent() || list.value.as_array().is_some_and(Vec::is_empty) {
            return Err(list.must_be("a list of at least one message"));
        }
        if let Some((index, refusal)) = self.unread.take() {
            // An agent keeps a message that was refused, and some join the next to it.
            let is_result = |index: usize| self.messages.get(index).is_some_and(|message| message.role == Role::Tool);
            let is_last = self.messages.iter().skip(index + 1).all(|message| message.role == Role::System);
            if is_last && self.tools.is_empty() && !is_result(index) && !is_result(index.wrapping_sub(1)) {
                return Err(refusal);
            }
            tracing::info!("the model gets a note in place of a part: {:?}", refusal.message);
        }
        for key in ["echo", "add_special_tokens"] {
            body.get(key).unsupported(false)?;
        }
        if !body.get("reasoning_format").text()?.is_none_or(|format| ["auto", "deepseek"].contains(&format)) {
            return Err(body.get("reasoning_format").must_be("auto or deepseek: reasoning always comes apart"));
        }
        order_results(&mut self.messages);
        ask_for_verbosity(&body.get("verbosity").or(body.get("text").get("verbosity")), &mut self.messages)?;
        let (tools, calls, names) = self.tools.finish(body, self.searches)?;
        let mut chat = Chat::from(self.messages);
        chat.tools = tools;
        chat.add_generation_prompt = body.get("add_generation_prompt").flag()?;
        let continued = body.get("continue_final_message");
        chat.continue_final_message = if continued.value == "content" { Some(true) } else { continued.flag()? };
        reasoning::configure(&mut chat, body, self.reasoning, self.service)?;
        let documents = body.get("documents");
        if documents.items()?.next().is_some() {
            if !self.service.template.source().contains("documents") {
                return Err(documents.error("has no place in the model's chat template; put their text in a message"));
            }
            chat.arguments.insert("documents".into(), documents.value.clone());
        }
        let mut job = fields::job(body, self.service, Input::Chat(chat))?;
        job.calls = calls;
        reasoning::budget(&mut job, body, self.service)?;
        Ok((job, names))
    }
}

pub fn role(field: &Field) -> Result<Role> {
    let role = field.value.as_str().and_then(Role::named);
    role.ok_or_else(|| field.must_be("system, developer, user, assistant or tool"))
}

/// Puts each run of tool results in the order of the calls, since templates pair the two by position.
fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let (first, results) = turn.split_at_mut(1);
        let places: HashMap<_, _> = first[0].tool_calls.iter().map(|call| &call.id).zip(0..).collect();
        results.sort_by_key(|result| places.get(&result.tool_call_id).copied().unwrap_or(places.len()));
    }
}

/// OpenAI's `verbosity` is in no template, so it becomes an instruction.
fn ask_for_verbosity(field: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let instruction = match field.text()? {
        None | Some("medium") => return Ok(()),
        Some("low") => "Keep your answers brief.",
        Some("high") => "Give detailed answers.",
        Some(_) => return Err(field.must_be("low, medium or high")),
    };
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => system.content.extend(["\n\n", instruction]),
        None => messages.insert(0, Message::system(instruction)),
    }
    Ok(())
}
