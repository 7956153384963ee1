//! llama.cpp's own routes: `/completion`, `/tokenize`, `/detokenize`, `/apply-template` and `/props`.

use serde_json::{Value, json};
use strata_runtime::{Generated, Sampling};
use strata_text::{Encode, Token};

use super::fields::{self, MAX_LOGPROBS};
use super::shapes::{Logprobs, added, merged, timings};
use crate::answer::{Answer, Ending, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::http::{Events, Writer};
use crate::job::{Input, Job};
use crate::service::Service;

/// Bounds the reply of `/detokenize`, which can be a hundred times its request.
const MAX_TEXT_BYTES: usize = 64 << 20;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    body.get("post_sampling_probs").unsupported(false)?;
    let tokens = fields::prompt(&body.get("prompt"), service)?;
    // A prompt that does not fit is refused later, and is not worth spelling out.
    let prompt = service.tokenizer().decode(&tokens[..tokens.len().min(service.engine.plan().max_context)]);
    let mut job = fields::job(body, service, Input::Tokens(tokens))?;
    job.logprobs = body.get("n_probs").count(MAX_LOGPROBS)?.filter(|&count| count > 0);
    let asked = json!({
        "n_predict": i32::try_from(job.max_tokens).unwrap_or(-1), "n_probs": job.logprobs.unwrap_or(0),
        "stop": job.stops, "ignore_eos": job.ignore_eos, "stream": job.stream,
    });
    let settings = merged(settings(&job.sampling), asked);
    let writer = LlamaWriter {
        echo: json!({ "model": service.name, "prompt": prompt, "generation_settings": settings }),
        return_tokens: body.get("return_tokens").is_true()?,
        logprobs: Logprobs::new(service, job.logprobs),
    };
    Ok((job, Box::new(writer)))
}

pub fn tokenize(body: &Field, service: &Service) -> Result<String> {
    let how = Encode::TEXT
        .add_bos(body.get("add_special").is_true()?)
        .parse_control(body.get("parse_special").flag()?.unwrap_or(true));
    let (tokenizer, with_pieces) = (service.tokenizer(), body.get("with_pieces").is_true()?);
    // Written an item at a time: millions of tokens would take gigabytes as a tree of values.
    let mut list = String::new();
    for id in tokenizer.encode_with(body.get("content").text()?.unwrap_or_default(), how) {
        let bytes = tokenizer.token_bytes(id);
        let piece = || std::str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        let item = if with_pieces { json!({ "id": id, "piece": piece() }) } else { id.into() };
        list.extend([if list.is_empty() { "" } else { "," }, &item.to_string()]);
    }
    Ok(format!("{{\"tokens\":[{list}]}}"))
}

pub fn detokenize(body: &Field, service: &Service) -> Result<String> {
    let (field, tokenizer) = (body.get("tokens"), service.tokenizer());
    let tokens: Vec<Token> = field.items()?.map(|it| it.token(service.engine.vocabulary())).collect::<Result<_>>()?;
    if tokens.iter().map(|&token| tokenizer.token_bytes(token).len()).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(field.error(format!("spell more than {MAX_TEXT_BYTES} bytes")));
    }
    Ok(json!({ "content": tokenizer.decode(&tokens) }).to_string())
}

pub fn apply_template(body: &Field, service: &Service) -> Result<String> {
    let (mut job, _) = super::chat::read(body, service)?;
    let prompt = job.prompt(service)?;
    if !prompt.pictures.is_empty() {
        return Err(body.get("messages").error("hold a picture, which a prompt's text cannot; use a chat route"));
    }
    Ok(json!({ "prompt": service.tokenizer().decode(&prompt.tokens) }).to_string())
}

pub fn props(service: &Service) -> Value {
    let (engine, tokenizer) = (&service.engine, service.tokenizer());
    let params = settings(&engine.default_sampling());
    json!({
        "default_generation_settings": { "n_ctx": engine.plan().max_context, "params": params },
        "total_slots": engine.plan().parallel,
        "model_alias": service.name,
        "model_path": engine.path().to_string_lossy(),
        "modalities": { "vision": service.engine.plan().image_max_tokens.is_some(), "video": false, "audio": false },
        "endpoint_metrics": true,
        "chat_template": service.template.source(),
        "bos_token": tokenizer.decode(tokenizer.bos().as_slice()),
        "eos_token": tokenizer.decode(tokenizer.eos().as_slice()),
        "build_info": concat!("strata ", env!("CARGO_PKG_VERSION")),
        "is_sleeping": false,
    })
}

fn settings(sampling: &Sampling) -> Value {
    json!({
        "temperature": sampling.temperature, "top_k": sampling.top_k.unwrap_or(0), "top_p": sampling.top_p,
        "min_p": sampling.min_p, "repeat_penalty": sampling.repeat_penalty, "repeat_last_n": sampling.penalty_window,
        "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
        "seed": sampling.seed.unwrap_or(u32::MAX.into()),
    })
}

struct LlamaWriter {
    /// What the last message repeats of the request.
    echo: Value,
    return_tokens: bool,
    logprobs: Option<Logprobs>,
}

impl LlamaWriter {
    fn message(&self, answer: &Answer, text: &str, tokens: &[Generated]) -> Value {
        let mut message = json!({
            "index": 0, "content": text, "tokens": tokens.iter().map(|token| token.id).collect::<Value>(),
            "stop": false, "id_slot": -1,
            "tokens_predicted": answer.tokens.len(), "tokens_evaluated": answer.prompt_tokens,
        });
        if let Some(logprobs) = self.logprobs.as_ref().filter(|_| !tokens.is_empty()) {
            message["completion_probabilities"] = tokens.iter().map(|token| logprobs.entry(token)).collect();
        }
        message
    }

    fn last(&mut self, message: Value, answer: &Answer, outcome: &Outcome) -> Value {
        let (stop_type, word) = match &outcome.ending {
            Ending::Turn | Ending::Calls => ("eos", ""),
            Ending::Stop(word) => ("word", word.as_str()),
            Ending::Length | Ending::Context => ("limit", ""),
        };
        let fields = json!({
            "stop": true, "stop_type": stop_type, "stopping_word": word,
            "truncated": outcome.ending == Ending::Context,
            "has_new_line": answer.blocks.iter().any(|block| block.text.contains('\n')),
            "tokens_cached": answer.prompt_tokens + answer.tokens.len().saturating_sub(1),
            "timings": timings(&outcome.summary),
        });
        merged(merged(message, fields), self.echo.take())
    }
}

impl Writer for LlamaWriter {
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let mut message = self.message(answer, &answer.joined(&Kind::Text), &answer.tokens);
        if !self.return_tokens {
            message["tokens"] = json!([]);
        }
        self.last(message, answer, outcome)
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        let text = step.text();
        if step.token || !text.is_empty() {
            events.data(self.message(answer, &text, added(answer, step)));
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        events.data(self.last(self.message(answer, "", &[]), answer, outcome));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Dialect::Llama));
    }
}
