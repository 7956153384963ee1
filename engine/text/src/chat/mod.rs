//! Chat templates: a conversation to the tokens of a prompt.

mod adapt;
mod jinja;
mod message;

use minijinja::{Environment, Value};
use serde_json::json;
use strata_gguf::Metadata;

use self::adapt::Systems;
pub use self::message::{Chat, Message, Picture, Role, Tool, ToolCall};
use crate::tokenizer::PICTURE;
use crate::{Reasoning, ReasoningFormat, Syntax, TextError, Token, Tokenizer, ToolFormat};

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}<|im_start|>assistant\n";

/// DeepSeek has no token to end the system message, but this one follows it.
const DEEPSEEK_USER: &[u8] = "<｜User｜>".as_bytes();

/// A model's chat template, and what it can express.
#[derive(Debug)]
pub struct ChatTemplate {
    source: String,
    /// A template that does not compile fails only when it is used, as raw prompts do not need it.
    environment: Result<Environment<'static>, TextError>,
    bos: String,
    eos: String,
    thoughts: Option<ReasoningFormat>,
    /// The field of a message in which the template looks for its reasoning.
    reasoning_field: &'static str,
    tool_format: ToolFormat,
    shows: Shows,
    /// Some templates raise on a system message that is not the first, and some leave it out without a word.
    systems: Systems,
}

/// The parts of tool use that a template renders by itself.
#[derive(Clone, Copy, Debug)]
struct Shows {
    tools: bool,
    calls: bool,
    results: bool,
    /// Results that follow no call.
    strays: bool,
}

/// A rendered and tokenized chat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// What the model reads.
    pub tokens: Vec<Token>,
    /// The offset after each message's end token, ascending. A later turn is likely to share the tokens up to one.
    pub boundaries: Vec<usize>,
    /// The messages' pictures, each at an offset in the tokens. The engine adds the tokens that they take.
    pub pictures: Vec<Picture>,
    /// How to read the reply.
    pub syntax: Syntax,
}

impl Prompt {
    /// A prompt of tokens alone, whose reply is written in `syntax`.
    pub fn new(tokens: Vec<Token>, syntax: Syntax) -> Self {
        Self { tokens, boundaries: Vec::new(), pictures: Vec::new(), syntax }
    }
}

impl ChatTemplate {
    /// The template of a GGUF file, or ChatML if it has none.
    #[doc(hidden)]
    pub fn from_gguf(metadata: &Metadata, tokenizer: &Tokenizer) -> strata_gguf::Result<Self> {
        Ok(Self::new(metadata.optional_string("tokenizer.chat_template")?.unwrap_or(CHATML), tokenizer))
    }

    /// A template from its Jinja source. A syntax error is reported when a chat is rendered.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Self {
        let native = ToolFormat::of_template(source);
        let mut template = Self {
            source: source.to_owned(),
            environment: jinja::compile(source),
            bos: tokenizer.decode(tokenizer.bos().as_slice()),
            eos: tokenizer.decode(tokenizer.eos().as_slice()),
            thoughts: ReasoningFormat::of_template(source),
            reasoning_field: if source.contains("reasoning_content") { "reasoning_content" } else { "thinking" },
            tool_format: native.unwrap_or(ToolFormat::Tagged),
            shows: Shows { tools: false, calls: false, results: false, strays: false },
            systems: Systems::All,
        };
        template.systems = template.probe_systems();
        if native.is_some() {
            template.shows = template.probe_tools();
        }
        if !template.shows.tools {
            template.tool_format = ToolFormat::Tagged;
        }
        template
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// How the model writes a reply that starts with its answer.
    pub fn syntax(&self) -> Syntax {
        let thoughts = self.thoughts.unwrap_or(ReasoningFormat::Think);
        Syntax { reasoning: Reasoning::Off, thoughts, tools: self.tool_format }
    }

    /// The prompt as text, for people to read. Use [`Self::encode`] for a model.
    pub fn render(&self, chat: &Chat) -> Result<String, TextError> {
        Ok(self.render_quoted(chat, &str::to_owned)?.replace(PICTURE, "[picture]"))
    }

    /// The prompt that asks for the assistant's next message. Only the template can put control tokens in it: where
    /// the chat's own text spells one, that stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt, TextError> {
        let text = self.render_quoted(chat, &|text| tokenizer.quote(text))?;
        let (tokens, places) = tokenizer.encode_quoted(&text);
        let pictures: Vec<_> = chat.messages.iter().flat_map(|message| &message.pictures).collect();
        if pictures.len() != places.len() {
            return Err(TextError::Template(format!("it shows {} of {} pictures", places.len(), pictures.len())));
        }
        let pictures = places.into_iter().zip(pictures).map(|(at, picture)| Picture { at, ..picture.clone() });
        let ends_message = |token| tokenizer.is_end(token) || tokenizer.token_bytes(token) == DEEPSEEK_USER;
        let boundaries = (1..tokens.len()).filter(|&end| ends_message(tokens[end - 1])).collect();
        let thoughts = self.thoughts.filter(|_| unfinished(chat).is_none());
        let reasoning = thoughts.map_or(Reasoning::Off, |thoughts| thoughts.after(&text));
        Ok(Prompt { tokens, boundaries, pictures: pictures.collect(), syntax: Syntax { reasoning, ..self.syntax() } })
    }

    fn render_quoted(&self, chat: &Chat, quote: &dyn Fn(&str) -> String) -> Result<String, TextError> {
        let unfinished = unfinished(chat);
        let mut messages = chat.messages[..chat.messages.len() - usize::from(unfinished.is_some())].to_vec();
        for (message, answered) in messages.iter_mut().zip(adapt::answered(&chat.messages)) {
            message.content = quoted_content(message, quote)?;
            if !self.shows.calls {
                adapt::inline_calls(message, self.tool_format, quote);
            }
            if !self.shows.results || (answered.is_none() && !self.shows.strays) {
                adapt::inline_result(message);
            }
        }
        let mut variables: Vec<(&str, Value)> =
            chat.arguments.iter().map(|(name, value)| (name.as_str(), jinja::value(value, quote))).collect();
        let tools = chat.tools.iter().map(adapt::declaration);
        match (chat.tools.is_empty(), self.shows.tools) {
            (true, _) => {}
            (false, true) => variables.push(("tools", jinja::value(&tools.collect(), quote))),
            (false, false) => {
                adapt::describe_tools(&mut messages, tools.map(|tool| quote(&tool["function"].to_string())))
            }
        }
        // Text that is continued is the answer, so no reasoning may be opened before it.
        if let Some(enable) = unfinished.map(|_| false).or(chat.enable_thinking) {
            variables.push(("enable_thinking", enable.into()));
        }

        let mut text = self.run(&adapt::with_systems(&messages, self.systems), &variables, quote)?;
        adapt::reopen_turn(&mut text, self.tool_format, messages.last());
        Ok(text + &quote(unfinished.unwrap_or_default()))
    }

    /// Renders messages whose content is quoted already.
    fn run(
        &self,
        messages: &[Message],
        variables: &[(&str, Value)],
        quote: &dyn Fn(&str) -> String,
    ) -> Result<String, TextError> {
        let environment = self.environment.as_ref().map_err(TextError::clone)?;
        let answered = messages.iter().zip(adapt::answered(messages));
        let fixed = [
            ("messages", answered.map(|(message, call)| self.message_value(message, call, quote)).collect()),
            ("add_generation_prompt", true.into()),
            ("bos_token", self.bos.as_str().into()),
            ("eos_token", self.eos.as_str().into()),
        ];
        let context = Value::from_pairs(variables.iter().cloned().chain(fixed));
        jinja::render(environment, context)
    }

    fn message_value(&self, message: &Message, answered: Option<&ToolCall>, quote: &dyn Fn(&str) -> String) -> Value {
        let mut fields = vec![("role", Value::from(message.role.name())), ("content", message.content.as_str().into())];
        fields.extend(message.reasoning.as_deref().map(|text| (self.reasoning_field, quote(text).into())));
        fields.extend(message.tool_call_id.as_deref().map(|id| ("tool_call_id", quote(id).into())));
        fields.extend(answered.map(|call| ("name", quote(&call.name).into())));
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| {
                let function = json!({ "name": call.name, "arguments": adapt::arguments(call) });
                json!({ "id": call.id.as_deref().unwrap_or_default(), "type": "function", "function": function })
            });
            fields.push(("tool_calls", jinja::value(&calls.collect(), quote)));
        }
        Value::from_pairs(fields)
    }

    fn probe_systems(&self) -> Systems {
        let messages =
            [Message::system("probe_first"), Message::user("a"), Message::system("probe_late"), Message::user("b")];
        let shown = |&systems: &Systems| {
            let text = self.run(&adapt::with_systems(&messages, systems), &[], &str::to_owned);
            text.is_ok_and(|text| text.contains("probe_first") && text.contains("probe_late"))
        };
        [Systems::All, Systems::First].into_iter().find(shown).unwrap_or(Systems::None)
    }

    /// Renders a round of tool use, to see which parts come out.
    fn probe_tools(&self) -> Shows {
        let parameters = json!({ "type": "object", "properties": {} });
        let tool = Tool { name: "probe".into(), description: "probe_tool".into(), parameters };
        let variables = [("tools", jinja::value(&json!([adapt::declaration(&tool)]), &str::to_owned))];
        let id = Some("probe1234".to_owned());
        let call = ToolCall { id: id.clone(), name: tool.name, arguments: r#"{"key": "probe_call"}"#.into() };
        let messages = [
            Message::user("probe"),
            Message { tool_calls: vec![call], ..Message::assistant("") },
            Message { tool_call_id: id, ..Message::new(Role::Tool, "probe_result") },
        ];
        let shows = |messages: &[Message], part: &str| {
            self.run(messages, &variables, &str::to_owned).is_ok_and(|text| text.contains(part))
        };
        let tools = shows(&messages[..1], "probe_tool");
        Shows {
            tools,
            calls: tools && shows(&messages, "probe_call"),
            results: tools && shows(&messages, "probe_result"),
            strays: shows(&[messages[0].clone(), messages[2].clone()], "probe_result"),
        }
    }
}

/// A message's text, with a mark for each picture.
fn quoted_content(message: &Message, quote: &dyn Fn(&str) -> String) -> Result<String, TextError> {
    let (text, places) = (&message.content, message.pictures.iter().map(|picture| picture.at));
    let ranges = [0].into_iter().chain(places.clone()).zip(places.chain([text.len()]));
    let pieces: Option<Vec<_>> = ranges.map(|(start, end)| text.get(start..end).map(quote)).collect();
    let misplaced = || TextError::Template("a message's pictures must lie between its characters, in order".into());
    Ok(pieces.ok_or_else(misplaced)?.join(PICTURE))
}

/// The text that the model is to continue.
fn unfinished(chat: &Chat) -> Option<&str> {
    let last = chat.messages.last().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty())?;
    Some(&last.content)
}
