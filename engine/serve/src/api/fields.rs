//! The request fields that every route takes, by the names of any protocol.

use super::{format, sampling};
use crate::error::Result;
use crate::field::Field;
use crate::job::{Calls, Input, Job, Stops};
use crate::service::Service;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_SAMPLES: usize = 128;
pub const MAX_CHOICES: usize = 4096;
pub const MAX_LOGPROBS: usize = 100;

/// Fields of other servers that would change the reply, unless they are empty or false.
const UNSUPPORTED: [&str; 21] = [
    // OpenAI's and Anthropic's
    "audio",
    "background",
    "compaction",
    "functions",
    "suffix",
    // llama.cpp's
    "grammar_lazy",
    "image_data",
    "lora",
    "post_sampling_probs",
    // vLLM's
    "allowed_token_ids",
    "bad_words",
    "chat_template",
    "logits_processors",
    "logprob_token_ids",
    "prompt_embeds",
    "prompt_logprobs",
    "repetition_detection",
    "return_tokens_as_token_ids",
    "structural_tag",
    "truncate_prompt_tokens",
    "use_beam_search",
];

/// Numbers likewise, with the values at which they do nothing.
const UNSUPPORTED_NUMBERS: [(&str, f32, f32); 13] = [
    ("adaptive_target", f32::MIN, -f32::MIN_POSITIVE),
    ("dry_multiplier", 0.0, 0.0),
    ("dynatemp_range", f32::MIN, 0.0),
    ("min_keep", 0.0, 1.0),
    ("min_tokens", 0.0, 0.0),
    ("mirostat", 0.0, 0.0),
    ("n_indent", 0.0, 0.0),
    ("t_max_predict_ms", f32::MIN, 0.0),
    ("tfs_z", 1.0, 1.0),
    ("top_a", 0.0, 0.0),
    ("top_n_sigma", f32::MIN, 0.0),
    ("typical_p", 1.0, f32::MAX),
    ("xtc_probability", 0.0, 0.0),
];

pub fn job(body: &Field, service: &Service, input: Input) -> Result<Job> {
    let max_tokens = body.any(&["max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens"]);
    // In llama.cpp's protocol, -1 leaves the limit to the server.
    let max_tokens = max_tokens.limit()?.filter(|&count| count < usize::MAX).or(service.args.defaults.max_tokens);
    let job = Job {
        input,
        samples: samples(body)?,
        max_tokens: max_tokens.unwrap_or(usize::MAX),
        sampling: sampling::read(body, service)?,
        stops: stops(body, service)?,
        ignore_eos: body.get("ignore_eos").is_true()?,
        // vLLM's salt asks that no other client can tell what was read.
        cache_prompt: body.get("cache_prompt").flag()?.unwrap_or(true) && body.get("cache_salt").is_absent(),
        logprobs: None,
        prompt_logprobs: None,
        format: format::read(body)?,
        calls: Calls::default(),
        bars_reasoning: false,
        reasoning_budget: None,
        budget_message: String::new(),
        stream: body.get("stream").is_true()?,
    };
    refuse_unsupported(body, &job)?;
    if job.choices() > MAX_CHOICES {
        return Err(body.get("n").error(format!("times the prompts is {}; the limit is {MAX_CHOICES}", job.choices())));
    }
    Ok(job)
}

fn refuse_unsupported(body: &Field, job: &Job) -> Result<()> {
    for key in UNSUPPORTED {
        body.get(key).unsupported(false)?;
    }
    // Benchmarks send `min_tokens` beside `ignore_eos`, which does the same.
    for (key, least, most) in UNSUPPORTED_NUMBERS.into_iter().filter(|it| it.0 != "min_tokens" || !job.ignore_eos) {
        if body.get(key).number()?.is_some_and(|number| !(least..=most).contains(&number)) {
            body.get(key).unsupported(())?;
        }
    }
    body.get("skip_special_tokens").unsupported(true)?;
    body.get("best_of").unsupported(job.samples).or_else(|_| body.get("best_of").unsupported(1))?;
    body.get("modalities").items()?.try_for_each(|modality| modality.unsupported("text"))
}

fn samples(body: &Field) -> Result<usize> {
    let field = body.any(&["n", "n_cmpl"]);
    let count = usize::try_from(field.integer()?.unwrap_or(1)).ok().filter(|count| (1..=MAX_SAMPLES).contains(count));
    count.ok_or_else(|| field.must_be(&format!("from 1 to {MAX_SAMPLES}")))
}

/// Refuses `n` in a protocol whose reply has room for one answer.
pub fn one_choice(body: &Field) -> Result<()> {
    body.any(&["n", "n_cmpl"]).unsupported(1)
}

fn stops(body: &Field, service: &Service) -> Result<Stops> {
    let field = body.any(&["stop", "stop_sequences"]);
    let strings = field.value.as_str().map_or_else(|| field.texts(), |stop| Ok(vec![stop.to_owned()]))?;
    if strings.len() > MAX_STOPS || strings.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(field.must_be(&format!("at most {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes")));
    }
    let mut tokens = body.get("stop_token_ids").tokens(service.engine.vocabulary())?;
    tokens.sort_unstable();
    Ok(Stops { strings, tokens, kept: body.get("include_stop_str_in_output").is_true()? })
}
