//! The request fields that several protocols share. Sampling has the same names on every route.

use std::collections::HashMap;

use serde_json::{Value, json};
use strata_runtime::Sampling;
use strata_text::{Chat, Encode, Message, Role, Token, Tool};

use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job, ToolChoice};
use crate::service::Service;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_TOOL_NAME_BYTES: usize = 128;
pub const MAX_LOGPROBS: usize = 100;

/// Options of other servers that would change the reply, with the value at which they do not.
const UNSUPPORTED: [(&str, i32); 12] = [
    ("n", 1),
    ("n_cmpl", 1),
    ("best_of", 1),
    ("grammar", 0),
    ("lora", 0),
    ("image_data", 0),
    ("mirostat", 0),
    ("typical_p", 1),
    ("dynatemp_range", 0),
    ("dry_multiplier", 0),
    ("xtc_probability", 0),
    ("top_n_sigma", -1),
];

pub fn job(body: &Field, service: &Service, input: Input) -> Result<Job> {
    for (key, neutral) in UNSUPPORTED {
        body.get(key).unsupported(neutral)?;
    }
    let synonyms = ["max_output_tokens", "n_predict", "max_tokens"].map(|key| body.get(key));
    let max_tokens = synonyms.into_iter().fold(body.get("max_completion_tokens"), Field::or);
    Ok(Job {
        input,
        max_tokens: max_tokens.limit()?.unwrap_or(usize::MAX),
        sampling: sampling(body, service)?,
        stops: stops(&body.get("stop").or(body.get("stop_sequences")))?,
        ignore_eos: body.get("ignore_eos").is_true()?,
        cache_prompt: body.get("cache_prompt").flag()?.unwrap_or(true),
        logprobs: None,
        schema: schema(&body.get("json_schema"))?,
        tool_choice: ToolChoice::Auto,
        parallel_calls: body.get("parallel_tool_calls").flag()?.unwrap_or(true),
        stream: body.get("stream").is_true()?,
    })
}

/// The model's own defaults, with what the request sets. The engine checks the ranges.
fn sampling(body: &Field, service: &Service) -> Result<Sampling> {
    let mut sampling = service.engine.default_sampling();
    for (field, value) in [
        (body.get("temperature"), &mut sampling.temperature),
        (body.get("top_p"), &mut sampling.top_p),
        (body.get("min_p"), &mut sampling.min_p),
        (body.get("repeat_penalty").or(body.get("repetition_penalty")), &mut sampling.repeat_penalty),
        (body.get("presence_penalty"), &mut sampling.presence_penalty),
        (body.get("frequency_penalty"), &mut sampling.frequency_penalty),
    ] {
        *value = field.number()?.unwrap_or(*value);
    }
    if let Some(count) = body.get("top_k").limit()? {
        sampling.top_k = (1..service.engine.vocabulary()).contains(&count).then_some(count);
    }
    if let Some(window) = body.get("repeat_last_n").limit()? {
        sampling.penalty_window = window.min(service.engine.plan().max_context);
    }
    sampling.seed = body.get("seed").integer()?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    sampling.logit_bias = logit_bias(&body.get("logit_bias"), service.engine.vocabulary())?;
    Ok(sampling)
}

/// OpenAI's `{"id": bias}`, or llama.cpp's `[[id, bias]]`. `false` bans a token.
fn logit_bias(field: &Field, vocabulary: usize) -> Result<Vec<(Token, f32)>> {
    let entry = |field: &Field, token: Option<u64>, bias: &Value| {
        let bias = if *bias == false { Some(f64::NEG_INFINITY) } else { bias.as_f64() };
        match token.filter(|&token| token < vocabulary as u64).zip(bias) {
            Some((token, bias)) => Ok((token as Token, bias as f32)),
            None => Err(field.error(format!("must pair a token id below {vocabulary} with a number or false"))),
        }
    };
    match field.value {
        Value::Object(map) => map.iter().map(|(key, bias)| entry(&field.get(key), key.parse().ok(), bias)).collect(),
        _ => field.items()?.map(|pair| entry(&pair, pair.value[0].as_u64(), &pair.value[1])).collect(),
    }
}

fn stops(field: &Field) -> Result<Vec<String>> {
    let stops: Vec<String> = match field.value.as_str() {
        Some(stop) => vec![stop.to_owned()],
        None => field.items()?.map(|stop| stop.required_text().map(str::to_owned)).collect::<Result<_>>()?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(field.must_be(&format!("at most {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes")));
    }
    Ok(stops)
}

fn schema(field: &Field) -> Result<Option<Value>> {
    Ok(field.object()?.map(|_| field.value.clone()))
}

/// Reads `response_format` and its namesakes, which hold the schema at different depths.
pub fn format(job: &mut Job, format: &Field) -> Result<()> {
    format.object()?;
    let given = format.get("schema").or(format.get("json_schema").get("schema"));
    match format.get("type").text()? {
        None if format.is_absent() => {}
        Some("text") => {}
        Some("json_object") => job.schema = schema(&given)?.or(Some(json!({ "type": "object" }))),
        Some("json_schema") => job.schema = Some(schema(&given)?.ok_or_else(|| given.must_be("a JSON schema"))?),
        _ => return Err(format.get("type").must_be("text, json_object or json_schema")),
    }
    Ok(())
}

/// A raw prompt: text, token ids, or a list that mixes them. Its text may spell control tokens.
pub fn prompt(field: &Field, service: &Service) -> Result<Vec<Token>> {
    let tokenizer = service.tokenizer();
    match field.value {
        Value::String(text) => Ok(tokenizer.encode(text)),
        Value::Array(items) if items.len() > 1 && !items.iter().any(Value::is_number) => {
            Err(field.error("holds several prompts; send each in a request of its own"))
        }
        Value::Array(items) => {
            let mut tokens = Vec::new();
            for item in field.items()? {
                match item.value {
                    Value::Array(_) if items.len() == 1 => return prompt(&item, service),
                    Value::String(text) => {
                        tokens.extend(tokenizer.encode_with(text, Encode::PROMPT.add_bos(tokens.is_empty())));
                    }
                    _ => tokens.push(item.token(service.engine.vocabulary())?),
                }
            }
            Ok(tokens)
        }
        _ => Err(field.must_be("a string or a list of token ids")),
    }
}

/// A chat with the tools and the template arguments of `body`. `thinking` is what the protocol's own switch says.
pub fn chat(body: &Field, list: &str, mut messages: Vec<Message>, thinking: Option<bool>) -> Result<Chat> {
    if messages.is_empty() {
        return Err(body.get(list).must_be("a list of at least one message"));
    }
    order_results(&mut messages);
    let arguments = body.get("chat_template_kwargs");
    let mut chat = Chat::from(messages);
    chat.tools = tools(&body.get("tools"))?;
    chat.enable_thinking = arguments.get("enable_thinking").or(body.get("enable_thinking")).flag()?.or(thinking);
    chat.arguments = arguments.object()?.cloned().unwrap_or_default();
    Ok(chat)
}

/// OpenAI's effort, as a switch.
pub fn effort(field: &Field) -> Result<Option<bool>> {
    Ok(field.text()?.map(|effort| !["none", "minimal"].contains(&effort)))
}

pub fn role(field: &Field) -> Result<Role> {
    field
        .value
        .as_str()
        .and_then(Role::named)
        .ok_or_else(|| field.must_be("system, developer, user, assistant or tool"))
}

/// The functions on offer. A vendor's hosted tools, which agents list unasked, have nothing here to run them.
fn tools(field: &Field) -> Result<Vec<Tool>> {
    let mut tools = Vec::new();
    for tool in field.items()? {
        let function = tool.get("function").or(tool.clone());
        let parameters = function.get("parameters").or(function.get("input_schema"));
        if let Some(kind) = tool.get("type").text()?.filter(|&kind| kind != "function" && parameters.is_absent()) {
            tracing::info!("a tool of type {kind:?} is not offered to the model: only functions are");
            continue;
        }
        let name = function.get("name").required_text()?;
        let plain = |c: char| !c.is_whitespace() && !c.is_control() && !"<>\"".contains(c);
        if !(1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) || !name.chars().all(plain) {
            return Err(function.get("name").must_be("a name of 1 to 128 bytes without spaces, quotes or brackets"));
        }
        let description = function.get("description").text()?.unwrap_or_default();
        let parameters = schema(&parameters)?.unwrap_or_else(|| json!({ "type": "object", "properties": {} }));
        tools.push(Tool::new(name, description, parameters));
    }
    Ok(tools)
}

pub fn tool_choice(field: &Field) -> Result<ToolChoice> {
    if field.is_absent() {
        return Ok(ToolChoice::Auto);
    }
    match field.value.as_str().or(field.value["type"].as_str()) {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required" | "any") => Ok(ToolChoice::Required),
        Some("function" | "tool") => {
            Ok(ToolChoice::Named(field.get("name").or(field.get("function").get("name")).required_text()?.to_owned()))
        }
        _ => Err(field.must_be("auto, none, required, or a function by name")),
    }
}

/// Puts each run of tool results in the order of the calls, since templates pair the two by position.
fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let (first, results) = turn.split_at_mut(1);
        let places: HashMap<_, _> = first[0].tool_calls.iter().map(|call| &call.id).zip(0..).collect();
        results.sort_by_key(|result| places.get(&result.tool_call_id).copied().unwrap_or(places.len()));
    }
}
