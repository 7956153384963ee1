//! Chat templates: a conversation to the tokens of a prompt.

mod abilities;
mod adapt;
mod effort;
mod file;
mod jinja;
mod message;
mod renderer;
mod turns;

use minijinja::Value;
use strata_gguf::Metadata;

use self::abilities::Abilities;
pub use self::effort::Effort;
pub use self::message::{Chat, Message, Picture, Role};
use self::renderer::{Quote, Renderer};
use crate::Tool;
use crate::tokenizer::PICTURE;
use crate::{Reasoning, ReasoningFormat, Syntax, TextError, Token, Tokenizer, ToolFormat};

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Tokens between messages that end no reply. DeepSeek has none to end the system message, but the first follows it.
const BETWEEN_MESSAGES: [&[u8]; 2] = ["<｜User｜>".as_bytes(), b"<|end|>"];

/// A model's chat template, and what it can express.
#[derive(Debug)]
pub struct ChatTemplate {
    source: String,
    renderer: Renderer,
    thoughts: Option<ReasoningFormat>,
    tool_format: ToolFormat,
    abilities: Abilities,
}

/// A rendered and tokenized chat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// What the model reads.
    pub tokens: Vec<Token>,
    /// The offset after each message's end token, ascending. A later turn is likely to share the tokens up to one.
    pub boundaries: Vec<usize>,
    /// The messages' images, each at an offset in the tokens. The engine adds the tokens that they take.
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
        let (renderer, native) = (Renderer::new(source, tokenizer), ToolFormat::of_template(source));
        let abilities = Abilities::probe(&renderer, source, native);
        let tool_format = native.filter(|form| abilities.tools || form.is_unlisted()).unwrap_or(ToolFormat::Tagged);
        // Mistral's reasoning models are also served with templates that never mention it.
        let thoughts = ReasoningFormat::of_template(source)
            .or((native == Some(ToolFormat::Mistral)).then_some(ReasoningFormat::Brackets));
        Self { source: source.to_owned(), renderer, thoughts, tool_format, abilities }
    }

    /// The template in a file's text: Jinja, or Hugging Face's `tokenizer_config.json` or `chat_template.json`. It fails
    /// if the template cannot render a chat, or gives the same prompt for any.
    pub fn from_file(text: &str, tokenizer: &Tokenizer) -> Result<Self, TextError> {
        let template = Self::new(&file::source(text)?, tokenizer);
        let other = Chat {
            tools: vec![Tool::new("look", "Looks.", serde_json::json!({ "type": "object", "properties": {} }))],
            reasoning_effort: Some(Effort::None),
            ..vec![Message::user("Goodbye")].into()
        };
        if Ok(template.render(&vec![Message::user("Hello")].into())?) == template.render(&other) {
            let why = "it gives the same prompt for any chat. It must be Jinja that prints `messages`";
            return Err(TextError::NoTemplate(why.into()));
        }
        Ok(template)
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
        Ok(self.render_quoted(chat, &str::to_owned)?.0.replace(PICTURE, "[picture]"))
    }

    /// The prompt that asks for the assistant's next message. Only the template can put control tokens in it: where
    /// the chat's own text spells one, that stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt, TextError> {
        let (text, reasoning) = self.render_quoted(chat, &|text| tokenizer.quote(text))?;
        let (tokens, places) = tokenizer.encode_quoted(&text);
        let pictures: Vec<_> = chat.messages.iter().flat_map(|message| &message.pictures).collect();
        if pictures.len() != places.len() {
            return Err(TextError::Template(format!("it shows {} of {} images", places.len(), pictures.len())));
        }
        let pictures = places.into_iter().zip(pictures).map(|(at, picture)| Picture { at, ..picture.clone() });
        let ends_message = |token| tokenizer.is_end(token) || BETWEEN_MESSAGES.contains(&tokenizer.token_bytes(token));
        let boundaries = (1..tokens.len()).filter(|&end| ends_message(tokens[end - 1])).collect();
        Ok(Prompt { tokens, boundaries, pictures: pictures.collect(), syntax: Syntax { reasoning, ..self.syntax() } })
    }

    /// The prompt, and how the reply to it starts.
    fn render_quoted(&self, chat: &Chat, quote: Quote) -> Result<(String, Reasoning), TextError> {
        let unfinished = unfinished(chat)?;
        let finished = &chat.messages[..chat.messages.len() - usize::from(unfinished.is_some())];
        let messages = adapt::adapted(finished, chat, &self.abilities, self.syntax(), quote)?;
        let thought = unfinished.and_then(|message| message.reasoning.as_deref()).filter(|text| !text.is_empty());
        let opens_turn = unfinished.is_some() || chat.add_generation_prompt != Some(false);
        let mut variables = self.variables(chat, quote);
        variables.extend((unfinished.is_some() || !opens_turn).then_some(("add_generation_prompt", opens_turn.into())));
        // Text that is continued is the answer, so only its own reasoning may come before it.
        variables.extend(unfinished.map(|_| ("enable_thinking", thought.is_some().into())));

        let mut text = self.renderer.run(&messages, &variables, quote, self.abilities.waives())?;
        if opens_turn {
            adapt::reopen_turn(&mut text, self.tool_format, messages.last());
        }
        let mut reasoning = self.thoughts.map_or(Reasoning::Off, |thoughts| thoughts.after(&text));
        let Some(unfinished) = unfinished else { return Ok((text, reasoning)) };
        if let Some((thoughts, thought)) = self.thoughts.zip(thought) {
            text.extend((reasoning != Reasoning::Open).then(|| thoughts.opening()));
            text += &quote(thought);
            reasoning = Reasoning::Open;
            if unfinished.content.is_empty() {
                return Ok((text, reasoning));
            }
        }
        text.extend(self.thoughts.filter(|_| reasoning == Reasoning::Open).map(|thoughts| thoughts.tags()[1]));
        text.extend(self.thoughts.map(|thoughts| thoughts.before_answer(reasoning == Reasoning::Open)));
        Ok((text + &quote(&unfinished.content), Reasoning::Off))
    }

    /// What llama-server gives a template. The chat's arguments come after the defaults, and so win.
    fn variables<'a>(&self, chat: &'a Chat, quote: Quote) -> Vec<(&'a str, Value)> {
        let by_effort = chat.reasoning_effort.map(|effort| effort > Effort::Minimal);
        let mut variables =
            Vec::from_iter(by_effort.or(self.thoughts.map(|_| true)).map(|on| ("enable_thinking", on.into())));
        let effort = chat.reasoning_effort.filter(|_| chat.enable_thinking != Some(true) || by_effort == Some(true));
        let level = effort.and_then(|effort| effort.nearest(&self.abilities.efforts)).map(|level| level.name().into());
        let level = chat.arguments.get("reasoning_effort").map(|level| jinja::value(level, quote)).or(level);
        variables.extend(
            level.into_iter().flat_map(|level| [("reasoning_effort", level.clone()), ("reasoning_strength", level)]),
        );
        // Earlier reasoning that stays keeps the prompt's start the same from turn to turn.
        let preserve = chat.arguments.get("preserve_reasoning").is_none_or(|value| *value != false);
        variables.extend(["preserve_reasoning", "preserve_thinking"].map(|name| (name, preserve.into())));
        variables.extend(
            ["clear_thinking", "truncate_history_thinking", "drop_thinking"].map(|name| (name, (!preserve).into())),
        );

        variables.extend(chat.arguments.iter().map(|(name, value)| (name.as_str(), jinja::value(value, quote))));
        variables.extend(chat.enable_thinking.map(|on| ("enable_thinking", on.into())));
        if self.abilities.tools && !chat.tools.is_empty() {
            variables.push(("tools", jinja::value(&adapt::declared(&chat.tools, &self.abilities).collect(), quote)));
        }
        variables
    }
}

/// The message that the model is to continue.
fn unfinished(chat: &Chat) -> Result<Option<&Message>, TextError> {
    let last = chat.messages.last().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    match chat.continue_final_message {
        Some(true) if last.is_none() => Err(TextError::Chat(
            "`continue_final_message` needs a last message from the assistant, without calls".into(),
        )),
        continues => Ok(last.filter(|_| continues != Some(false))),
    }
}
