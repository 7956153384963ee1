//! A model that writes what it is told to, or at random, as far as a guide lets it.

mod calls;
mod formats;

use std::sync::Arc;

use serde_json::{Value, json};
use strata_gguf::Metadata;
use strata_runtime::Constraint;
use strata_text::ToolFormat::{DeepSeek, DeepSeekFenced, Gemma, Harmony, Mistral};
use strata_text::{Reasoning, ReasoningFormat, Reply, ReplyStream, Syntax, Token, Tokenizer, Tool, ToolFormat};

use super::{Constraints, Grammars, Refusal};
use crate::error::Result;

struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    indexed: Grammars,
}

/// ASCII, the markers as control tokens, and the endings of strings, which chance alone would not spell.
fn grammars(format: ToolFormat) -> Vocabulary {
    let syntax = syntax(Reasoning::Off, format);
    let mut markers = syntax.markers();
    markers.retain(|marker| !marker.contains("DSML｜tool") && *marker != ReasoningFormat::Harmony.tags()[0]);
    markers.push("<eos>");
    markers.extend(["<|return|>", "<|call|>"].into_iter().filter(|_| format == Harmony));
    let mut tokens = Vec::from_iter(('!'..='~').chain(['▁', '\n']).map(String::from));
    tokens.extend(["\n</parameter>\n", "</｜DSML｜parameter>"].map(String::from));
    // A model that starts to spell one of DeepSeek's markers must be able to end it.
    let bytes = "｜▁".bytes().filter(|_| [DeepSeek, DeepSeekFenced].contains(&format));
    let types = [vec![1; tokens.len()], vec![6; bytes.clone().count()], vec![3; markers.len()]].concat();
    tokens.extend(bytes.map(|byte| format!("<0x{byte:02X}>")));
    tokens.extend(markers.into_iter().map(String::from));
    let mut metadata = Metadata::new();
    metadata
        .set("tokenizer.ggml.model", "gemma4")
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.merges", vec![String::from("a b")]);
    let tokenizer = Arc::new(Tokenizer::from_gguf(&metadata).unwrap());
    Vocabulary { indexed: Grammars::new(&tokenizer, syntax).unwrap(), tokenizer }
}

fn syntax(reasoning: Reasoning, tools: ToolFormat) -> Syntax {
    let thoughts = match tools {
        Gemma => ReasoningFormat::Channel,
        Mistral => ReasoningFormat::Brackets,
        Harmony => ReasoningFormat::Harmony,
        _ => ReasoningFormat::Think,
    };
    Syntax::new(reasoning, thoughts, tools)
}

fn tool(name: &str, properties: Value, required: &[&str]) -> Tool {
    Tool::new(name, "", json!({ "type": "object", "properties": properties, "required": required }))
}

struct Model {
    tokenizer: Arc<Tokenizer>,
    guide: Box<dyn Constraint>,
    stream: ReplyStream,
    reply: Reply,
    text: String,
    /// The bytes of a character that is not yet whole.
    pending: Vec<u8>,
}

impl Model {
    fn new(grammars: &Vocabulary, constraints: &Constraints, syntax: Syntax) -> Result<Self> {
        let tokenizer = Arc::clone(&grammars.tokenizer);
        let (guide, parser) = constraints.compile(&tokenizer, || Ok(&grammars.indexed), syntax, &Refusal::default())?;
        let stream = ReplyStream::new(&tokenizer, parser, &[]);
        Ok(Self {
            tokenizer,
            guide: guide.unwrap(),
            stream,
            reply: Reply::default(),
            text: String::new(),
            pending: Vec::new(),
        })
    }

    fn allowed(&mut self) -> Vec<Token> {
        let mask = self.guide.mask().unwrap();
        let allows = |&token: &Token| mask.is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1);
        (0..self.tokenizer.len() as Token).filter(allows).collect()
    }

    fn take(&mut self, token: Token) {
        self.guide.accept(token).unwrap();
        self.reply.extend(self.stream.push(token));
        self.pending.extend(self.tokenizer.token_bytes(token));
        if let Ok(text) = std::str::from_utf8(&self.pending) {
            self.text += text;
            self.pending.clear();
        }
    }

    /// Writes as much of `text` as is allowed, and returns whether that was all. `§` stands for DeepSeek's token.
    fn writes(&mut self, text: &str) -> bool {
        self.tokenizer.encode(&text.replace('§', "｜DSML｜")).into_iter().all(|token| {
            let allowed = self.allowed().contains(&token);
            if allowed {
                self.take(token);
            }
            allowed
        })
    }

    /// Writes at random, and ends its turn as soon as it may after at least `least` tokens.
    fn rambles(mut self, seed: &mut u64, least: usize) -> (Reply, String) {
        for count in 0.. {
            let allowed = self.allowed();
            let token = draw(&allowed, seed);
            if self.tokenizer.is_end(token) || (count >= least && allowed.iter().any(|&it| self.tokenizer.is_end(it))) {
                break;
            }
            self.take(token);
        }
        self.reply.extend(self.stream.finish(false));
        (self.reply, self.text)
    }

    /// Writes at random, but makes no slip: it closes no call inside a value, and ends its turn only once it is free.
    fn finishes_its_call(mut self, seed: &mut u64) -> (Reply, String) {
        while self.guide.mask().unwrap().is_some() {
            let mut allowed = self.allowed();
            let in_value = allowed.len() > self.tokenizer.len() / 2;
            let closes = |token| self.tokenizer.decode(&[token]) == "</tool_call>";
            allowed.retain(|&token| !(self.tokenizer.is_end(token) || (in_value && closes(token))));
            self.take(draw(&allowed, seed));
        }
        self.rambles(seed, 0)
    }
}

fn draw(tokens: &[Token], seed: &mut u64) -> Token {
    *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    tokens[(*seed >> 33) as usize % tokens.len()]
}
