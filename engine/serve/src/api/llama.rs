//! llama.cpp's own routes: `/completion`, `/tokenize`, `/detokenize`, `/apply-template` and `/props`.

use serde_json::{Value, json};
use strata_runtime::{Generated, Sampling};
use strata_text::Encode;

use super::fields::MAX_LOGPROBS;
use super::shapes::{Logprobs, added, merged, timings};
use super::{prompts, sampling};
use crate::answer::{Answer, Ending, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::job::Job;
use crate::protocol::{Events, Reader, Writer};
use crate::service::Service;

/// Bounds the text of tokens in a reply, which can be a hundred times its request.
const MAX_TEXT_BYTES: usize = 64 << 20;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    body.get("echo").unsupported(false)?;
    let (mut job, tokens) = prompts::job(body, service)?;
    // Here every penalty looks at the last tokens, of the prompt too.
    job.sampling.reply_window = None;
    job.logprobs = body.any(&["n_probs", "logprobs"]).count(MAX_LOGPROBS)?.filter(|&count| count > 0);
    // A prompt that does not fit is refused later, and is not worth spelling out.
    let context = service.engine.plan().max_context;
    let prompts: Vec<_> = tokens.iter().map(|it| service.tokenizer().decode(&it[..it.len().min(context)])).collect();
    if prompts.iter().map(String::len).sum::<usize>() * job.samples > MAX_TEXT_BYTES {
        return Err(body.get("prompt").error(format!("would take more than {MAX_TEXT_BYTES} bytes of the reply")));
    }
    let asked = json!({
        "n_predict": i32::try_from(job.max_tokens).unwrap_or(-1), "n_probs": job.logprobs.unwrap_or(0),
        "stop": job.stops.strings, "ignore_eos": job.ignore_eos, "stream": job.stream,
    });
    let settings = merged(settings(&job.sampling), asked);
    let writer = LlamaWriter {
        echo: json!({ "model": service.name, "generation_settings": settings }),
        prompts,
        samples: job.samples,
        return_tokens: body.get("return_tokens").is_true()?,
        logprobs: Logprobs::new(service, job.logprobs),
    };
    Ok((job, Box::new(writer)))
}

/// This and [`detokenize`] also go by vLLM's names, which lm-eval uses.
pub fn tokenize(body: &Field, service: &Service) -> Result<String> {
    let how = Encode::TEXT
        .add_bos(body.any(&["add_special", "add_special_tokens"]).is_true()?)
        .parse_control(body.get("parse_special").flag()?.unwrap_or(true));
    let (tokenizer, with_pieces) = (service.tokenizer(), body.get("with_pieces").is_true()?);
    body.get("messages").unsupported(())?;
    // Written an item at a time: millions of tokens would take gigabytes as a tree of values.
    let mut list = String::new();
    for id in tokenizer.encode_with(body.any(&["content", "prompt"]).text()?.unwrap_or_default(), how) {
        let bytes = tokenizer.token_bytes(id);
        let piece = || std::str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        let item = if with_pieces { json!({ "id": id, "piece": piece() }) } else { id.into() };
        list.extend([if list.is_empty() { "" } else { "," }, &item.to_string()]);
    }
    Ok(format!("{{\"tokens\":[{list}]}}"))
}

pub fn detokenize(body: &Field, service: &Service) -> Result<String> {
    let (field, tokenizer) = (body.get("tokens"), service.tokenizer());
    let tokens = field.tokens(service.engine.vocabulary())?;
    if tokens.iter().map(|&token| tokenizer.token_bytes(token).len()).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(field.error(format!("spell more than {MAX_TEXT_BYTES} bytes")));
    }
    let text = tokenizer.decode(&tokens);
    Ok(json!({ "content": text, "prompt": text }).to_string())
}

/// vLLM's route, by which lm-eval finds that it needs no tokenizer of its own.
pub fn tokenizer_info(service: &Service) -> Value {
    let tokenizer = service.tokenizer();
    let [bos, eos] = [tokenizer.bos(), tokenizer.eos()].map(|token| token.map(|token| tokenizer.decode(&[token])));
    json!({ "bos_token": bos, "eos_token": eos, "chat_template": service.template.source() })
}

/// The text that the model would read for a request in the protocol of `read`.
pub fn apply_template(read: Reader, body: &Field, service: &Service) -> Result<String> {
    let prompt = read(body, service)?.0.prompts(service)?.remove(0);
    if !prompt.pictures.is_empty() {
        return Err(body.get("messages").error("hold an image, which a prompt's text cannot; use a chat route"));
    }
    Ok(json!({ "prompt": service.tokenizer().decode(&prompt.tokens) }).to_string())
}

pub fn props(service: &Service) -> Value {
    let (engine, tokenizer) = (&service.engine, service.tokenizer());
    let limit = service.args.defaults.max_tokens.and_then(|count| i32::try_from(count).ok()).unwrap_or(-1);
    let params = merged(settings(&sampling::defaults(service)), json!({ "n_predict": limit, "max_tokens": limit }));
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
    prompts: Vec<String>,
    samples: usize,
    return_tokens: bool,
    logprobs: Option<Logprobs>,
}

impl LlamaWriter {
    fn message(&self, answer: &Answer, text: &str, tokens: &[Generated]) -> Value {
        let mut message = json!({
            "index": answer.index, "content": text, "tokens": tokens.iter().map(|token| token.id).collect::<Value>(),
            "stop": false, "id_slot": -1,
            "tokens_predicted": answer.tokens.len(), "tokens_evaluated": answer.prompt_tokens,
        });
        if let Some(logprobs) = self.logprobs.as_ref().filter(|_| !tokens.is_empty()) {
            message["completion_probabilities"] = tokens.iter().map(|token| logprobs.entry(token)).collect();
        }
        message
    }

    fn last(&self, message: Value, answer: &Answer, outcome: &Outcome) -> Value {
        let (stop_type, word) = match &outcome.ending {
            Ending::Turn | Ending::Calls => ("eos", ""),
            Ending::Stop(word) => ("word", word.as_str()),
            Ending::Length | Ending::Context => ("limit", ""),
        };
        let fields = json!({
            "prompt": self.prompts[answer.index / self.samples],
            "stop": true, "stop_type": stop_type, "stopping_word": word,
            "truncated": outcome.ending == Ending::Context,
            "has_new_line": answer.blocks.iter().any(|block| block.text.contains('\n')),
            "tokens_cached": answer.prompt_tokens + answer.tokens.len().saturating_sub(1),
            "timings": timings(&outcome.summary),
        });
        merged(merged(message, fields), self.echo.clone())
    }
}

impl Writer for LlamaWriter {
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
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
