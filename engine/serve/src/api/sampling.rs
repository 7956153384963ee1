//! A request's sampling, which has the same names on every route.

use serde_json::Value;
use strata_runtime::Sampling;
use strata_text::{Encode, Token};

use crate::error::Result;
use crate::field::Field;
use crate::service::Service;

/// The samplers in the order in which they apply, by llama.cpp's letters and names.
const SAMPLERS: [[&str; 3]; 5] = [
    ["e", "penalties", "penalties"],
    ["k", "top_k", "top-k"],
    ["p", "top_p", "top-p"],
    ["m", "min_p", "min-p"],
    ["t", "temperature", "temp"],
];

pub fn defaults(service: &Service) -> Sampling {
    service.args.defaults.sampling.applied_to(service.engine.default_sampling())
}

/// The server's defaults, with what the request sets. The engine checks the ranges.
pub fn read(body: &Field, service: &Service) -> Result<Sampling> {
    let mut sampling = defaults(service);
    for (field, value) in [
        (body.get("temperature"), &mut sampling.temperature),
        (body.get("top_p"), &mut sampling.top_p),
        (body.get("min_p"), &mut sampling.min_p),
        (body.any(&["repeat_penalty", "repetition_penalty"]), &mut sampling.repeat_penalty),
        (body.get("presence_penalty"), &mut sampling.presence_penalty),
        (body.get("frequency_penalty"), &mut sampling.frequency_penalty),
    ] {
        *value = field.number()?.unwrap_or(*value);
    }
    if let Some(count) = body.get("top_k").limit()? {
        sampling.top_k = (1..service.engine.vocabulary()).contains(&count).then_some(count);
    }
    let window = body.get("repeat_last_n").limit()?;
    sampling.penalty_window = window.unwrap_or(sampling.penalty_window).min(service.engine.plan().max_context);
    sampling.reply_window = Some(window.unwrap_or(usize::MAX));
    if let Some(seed) = body.get("seed").integer()? {
        sampling.seed = (seed != -1).then_some(seed as u64);
    }
    sampling.logit_bias.extend(logit_bias(&body.get("logit_bias"), service)?);
    keep_listed(&body.get("samplers"), &mut sampling)?;
    Ok(sampling)
}

/// OpenAI's `{"id": bias}`, or llama.cpp's `[[id, bias]]`. A text stands for its tokens, and `false` bans them.
fn logit_bias(field: &Field, service: &Service) -> Result<Vec<(Token, f32)>> {
    let (vocabulary, mut biases) = (service.engine.vocabulary(), Vec::new());
    let mut add = |field: &Field, token: &Value, bias: &Value| {
        let bias = if *bias == false { Some(f64::NEG_INFINITY) } else { bias.as_f64() };
        let tokens = match token {
            Value::String(text) => Some(service.tokenizer().encode_with(text, Encode::TEXT)),
            id => Field::root(id).token(vocabulary).ok().map(|id| vec![id]),
        };
        let wrong = || field.error(format!("must pair a text or a token id below {vocabulary} with a number or false"));
        let (tokens, bias) = tokens.zip(bias).ok_or_else(wrong)?;
        biases.extend(tokens.into_iter().map(|token| (token, bias as f32)));
        Ok(())
    };
    match field.value {
        Value::Object(map) => map.iter().try_for_each(|(key, bias)| {
            add(&field.get(key), &key.parse::<i64>().map_or(key.as_str().into(), Value::from), bias)
        }),
        _ => field.items()?.try_for_each(|pair| add(&pair, &pair.value[0], &pair.value[1])),
    }
    .map(|()| biases)
}

/// llama.cpp's `samplers` turns off those that it leaves out. The order of the others cannot be changed.
fn keep_listed(field: &Field, sampling: &mut Sampling) -> Result<()> {
    let names = match field.value {
        Value::Null => return Ok(()),
        Value::String(letters) => letters.chars().map(String::from).collect(),
        _ => field.texts()?,
    };
    let mut places = Vec::new();
    for (index, sampler) in SAMPLERS.iter().enumerate() {
        let mut without = sampling.clone();
        match index {
            0 => (without.repeat_penalty, without.presence_penalty, without.frequency_penalty) = (1.0, 0.0, 0.0),
            1 => without.top_k = None,
            2 => without.top_p = 1.0,
            3 => without.min_p = 0.0,
            _ => without.temperature = 1.0,
        }
        match names.iter().position(|name| sampler.contains(&name.as_str())) {
            None => *sampling = without,
            Some(place) => places.extend((without != *sampling).then_some(place)),
        }
    }
    if places.is_sorted() {
        Ok(())
    } else {
        Err(field.must_be("in the order penalties, top_k, top_p, min_p, temperature"))
    }
}
