//! Runs a template on messages that it can express.

use std::sync::Arc;

use minijinja::{Environment, Value};
use serde_json::json;

use super::{Message, jinja, turns};
use crate::ToolCall;
use crate::{TextError, Tokenizer};

/// Marks the chat's own text, so that no control token is read in it.
pub(super) type Quote<'a> = &'a dyn Fn(&str) -> String;

#[derive(Debug)]
pub(super) struct Renderer {
    /// A template that does not compile fails only when it is used, as raw prompts do not need it.
    environment: Result<Environment<'static>, TextError>,
    bos: String,
    eos: String,
    /// The field of a message in which the template looks for its reasoning.
    reasoning_field: &'static str,
}

impl Renderer {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Self {
        Self {
            environment: jinja::compile(source),
            bos: tokenizer.decode(tokenizer.bos().as_slice()),
            eos: tokenizer.decode(tokenizer.eos().as_slice()),
            reasoning_field: if source.contains("reasoning_content") { "reasoning_content" } else { "thinking" },
        }
    }

    /// The messages' content is quoted already. Of two variables with one name, the later counts. The template goes on
    /// after a `raise_exception` whose message `waives` accepts.
    pub fn run(
        &self,
        messages: &[Message],
        variables: &[(&str, Value)],
        quote: Quote,
        waives: Arc<jinja::Waives>,
    ) -> Result<String, TextError> {
        let environment = self.environment.as_ref().map_err(TextError::clone)?;
        let answered = messages.iter().zip(turns::answered(messages));
        let defaults = [
            ("add_generation_prompt", true.into()),
            ("datetime", jinja::today("%b %d %Y").into()),
            ("date_string", jinja::today("%d %b %Y").into()),
        ];
        let fixed = [
            ("messages", answered.map(|(message, call)| self.message(message, call, quote)).collect()),
            ("bos_token", self.bos.as_str().into()),
            ("eos_token", self.eos.as_str().into()),
        ];
        jinja::render(environment, Value::from_pairs(defaults.iter().chain(variables).cloned().chain(fixed)), waives)
    }

    fn message(&self, message: &Message, answered: Option<&ToolCall>, quote: Quote) -> Value {
        let mut fields = vec![("role", Value::from(message.role.name())), ("content", message.content.as_str().into())];
        fields.extend(message.reasoning.as_deref().map(|text| (self.reasoning_field, quote(text).into())));
        fields.extend(message.tool_call_id.as_deref().map(|id| ("tool_call_id", quote(id).into())));
        fields
            .extend(answered.map(|call| &call.name).or(message.name.as_ref()).map(|name| ("name", quote(name).into())));
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| {
                let function = json!({ "name": call.name, "arguments": turns::arguments(call) });
                json!({ "id": call.id.as_deref().unwrap_or_default(), "type": "function", "function": function })
            });
            fields.push(("tool_calls", jinja::value(&calls.collect(), quote)));
        }
        Value::from_pairs(fields)
    }
}
