//! One part of a message's content, in the shape of any protocol.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde_json::Value;
use strata_text::Picture;

use crate::error::Result;
use crate::field::Field;
use crate::service::Service;

/// A line that Claude Code puts first for accounting. It differs in each request, so no prefix would be reused.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// A longer string without white space is encoded or encrypted, and would only fill the context.
const MAX_WORD_BYTES: usize = 256;
const MAX_TYPE_CHARS: usize = 60;

pub enum Part<'a> {
    Text(String),
    Picture(Picture),
    /// A heading, and the list of parts under it.
    Nested(String, Field<'a>),
    /// The model cannot be given it. The text says what it is, and why not.
    Unreadable(Field<'a>, String),
}

pub fn part<'a>(part: &Field<'a>, service: &Service) -> Result<Part<'a>> {
    let text = |key| Ok(Part::Text(part.get(key).required_text()?.to_owned()));
    match part.get("type").required_text()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => text("text"),
        "refusal" => text("refusal"),
        "image" => Ok(picture(part, bytes(&part.get("source")), service)),
        "image_url" | "input_image" => {
            Ok(picture(part, bytes(&part.get("image_url").get("url").or(part.get("image_url"))), service))
        }
        "document" => {
            let (source, heading) = (part.get("source"), heading(part, &["title", "context"])?);
            match source.get("type").required_text()? {
                "text" => Ok(Part::Nested(heading, source.get("data"))),
                "content" => Ok(Part::Nested(heading, source.get("content"))),
                _ => Ok(file(part, heading, bytes(&source), service)),
            }
        }
        "file" | "input_file" => {
            let spec = part.get("file").or(part.clone());
            Ok(file(part, heading(&spec, &["filename"])?, bytes(&spec.get("file_data")), service))
        }
        "search_result" => Ok(Part::Nested(heading(part, &["title", "source"])?, part.get("content"))),
        "resource" | "resource_link" | "json" => Ok(Part::Text(record(part.value))),
        "compaction" => Ok(Part::Nested(String::new(), part.get("content"))),
        kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => Ok(Part::Text(record(part.value))),
        kind => {
            let kind: String = kind.chars().take(MAX_TYPE_CHARS).collect();
            Ok(Part::Unreadable(part.get("type"), format!("a part of type {kind:?}, which the model cannot read")))
        }
    }
}

/// The lines of those of the `keys` that are given.
fn heading(part: &Field, keys: &[&str]) -> Result<String> {
    let lines = keys.iter().map(|key| part.get(key).text()).collect::<Result<Vec<_>>>()?;
    Ok(lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))
}

/// The bytes in Anthropic's `source`, a data URL or bare base64, or what is wrong with it. A file that is only named
/// is not read, so that no client can make the server fetch anything.
fn bytes(field: &Field) -> std::result::Result<Vec<u8>, String> {
    let inline = field.value.as_str().or(field.value["data"].as_str()).map(|text| {
        let encoded = text.strip_prefix("data:").and_then(|url| url.split_once(";base64,"));
        encoded.map_or(text, |(_, encoded)| encoded)
    });
    let named = "is only named; the server fetches no URL and keeps no files, so it must be sent as base64";
    let encoded = inline.filter(|text| !text.contains(':')).ok_or(named)?;
    // Many encoders break their lines.
    let encoded: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    STANDARD_PAD_INDIFFERENT.decode(encoded).map_err(|cause| format!("is not base64: {cause}"))
}

fn picture<'a>(part: &Field<'a>, bytes: std::result::Result<Vec<u8>, String>, service: &Service) -> Part<'a> {
    let reason = match bytes.map(|bytes| Picture::new(0, bytes)) {
        _ if service.engine.plan().image_max_tokens.is_none() => {
            "an image, which the model cannot see, as it was loaded without --mmproj".into()
        }
        Err(problem) => format!("an image that {problem}"),
        Ok(picture) => match service.engine.count_tokens(&[], std::slice::from_ref(&picture)) {
            Ok(_) => return Part::Picture(picture),
            Err(error) => error.to_string(),
        },
    };
    Part::Unreadable(part.clone(), reason)
}

/// Clients name a file's media type loosely, so its bytes decide.
fn file<'a>(
    part: &Field<'a>,
    heading: String,
    bytes: std::result::Result<Vec<u8>, String>,
    service: &Service,
) -> Part<'a> {
    let what = if heading.is_empty() { "a file".into() } else { format!("the file {heading:?}") };
    let problem = match bytes {
        Err(problem) => problem,
        Ok(bytes) if bytes.starts_with(b"%PDF") => "is a PDF; the model can read only its text, once extracted".into(),
        Ok(bytes) if bytes.starts_with(b"\x89PNG") || bytes.starts_with(b"\xff\xd8\xff") => {
            return picture(part, Ok(bytes), service);
        }
        Ok(bytes) => match strata_system::decode_text(&bytes) {
            Ok(text) => return Part::Text(if heading.is_empty() { text } else { format!("{heading}\n{text}") }),
            Err(_) => "is not text in UTF-8 or UTF-16".into(),
        },
    };
    Part::Unreadable(part.clone(), format!("{what} that {problem}"))
}

/// What another vendor's tool has left in a conversation, as JSON.
pub fn record(value: &Value) -> String {
    fn legible(value: &Value) -> Value {
        match value {
            Value::String(text) if text.len() > MAX_WORD_BYTES && text.bytes().all(|it| it.is_ascii_graphic()) => {
                "(encoded data)".into()
            }
            Value::Array(items) => items.iter().map(legible).collect(),
            Value::Object(fields) => {
                let said = fields.iter().filter(|(key, _)| *key != "cache_control");
                said.map(|(key, value)| (key.clone(), legible(value))).collect()
            }
            other => other.clone(),
        }
    }
    legible(value).to_string()
}

/// A system text without its billing line. Some routers join the next block to that line's last `key=value;`.
pub fn unbilled(text: &str) -> String {
    let is_setting = |word: &str| word.contains('=') && !word.trim().contains(' ');
    let lines = text.split_inclusive('\n').map(|line| match line.strip_prefix(BILLING_LINE) {
        None => line,
        Some(rest) if !rest.contains(';') => "",
        Some(rest) => {
            let settings = rest.split_inclusive(';').take_while(|word| is_setting(word));
            rest[settings.map(str::len).sum()..].trim_start()
        }
    });
    let kept: String = lines.collect();
    if text.starts_with(BILLING_LINE) { kept.trim_start_matches(['\r', '\n']).to_owned() } else { kept }
}
