//! Request bodies, within limits of size, time and shape.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::{ApiError, Result};

const MAX_DEPTH: usize = 64;
/// A parsed value takes tens of times the two bytes that it can be written in.
const MAX_VALUES: usize = 1 << 20;
const READ_TIME: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(2);

fn too_large(limit: usize) -> ApiError {
    let message = format!("the body is larger than {limit} bytes; send less, or raise --max-body-mib");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// The bytes of the strings that hold an image or a file, in any protocol.
fn file_bytes(value: &Value) -> usize {
    let of_field = |(key, value): (&String, &Value)| match (key.as_str(), value) {
        ("data" | "url" | "image_url" | "file_data", Value::String(text)) => text.len(),
        _ => file_bytes(value),
    };
    match value {
        Value::Array(items) => items.iter().map(file_bytes).sum(),
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        _ => 0,
    }
}

/// Each byte is charged to `intake` until the body is whole.
pub async fn read(body: Body, limit: usize, intake: &Semaphore) -> Result<Vec<u8>> {
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took more than {READ_TIME:?} to come"));
    let mut refusal = (body.size_hint().lower() > limit as u64).then(|| too_large(limit));
    let (mut chunks, mut bytes, deadline) = (body.into_data_stream(), Vec::new(), Instant::now() + READ_TIME);
    let mut charged = intake.try_acquire_many(0).expect("the intake is never closed");
    loop {
        if let Some(refusal) = refusal {
            discard_rest(chunks);
            return Err(refusal);
        }
        let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(late)? else { return Ok(bytes) };
        let chunk = chunk.map_err(|error| ApiError::invalid(format!("cannot read the body: {error}")))?;
        bytes.extend_from_slice(&chunk);
        match intake.try_acquire_many(chunk.len() as u32) {
            _ if bytes.len() > limit => refusal = Some(too_large(limit)),
            Ok(more) => charged.merge(more),
            Err(_) => refusal = Some(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many bodies are coming; retry")),
        }
    }
}

/// Reads on for a moment after a refusal. Closing with unread bytes resets the connection, and a client that is
/// still sending would see that in place of the reason.
pub fn discard(body: Body) {
    discard_rest(body.into_data_stream());
}

fn discard_rest(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

/// Parses a JSON object, which may have `limit` bytes beside its inline files.
pub fn parse(bytes: &[u8], limit: usize) -> Result<Value> {
    let body = object(bytes);
    let files = body.as_ref().map_or(0, |body| if bytes.len() > limit { file_bytes(body) } else { 0 });
    if bytes.len() > limit + files { Err(too_large(limit)) } else { body }
}

fn object(bytes: &[u8]) -> Result<Value> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    check_shape(bytes)?;
    match serde_json::from_slice(bytes).or_else(|_| serde_json::from_slice(&without_lone_surrogates(bytes))) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
    }
}

fn check_shape(bytes: &[u8]) -> Result<()> {
    let (mut depth, mut values, mut in_string) = (0usize, 0, false);
    let mut bytes = bytes.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'{' | b'[' => (depth, values) = (depth + 1, values + 1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid(format!("the body nests more than {MAX_DEPTH} levels deep")));
        }
        if values > MAX_VALUES {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has over {MAX_VALUES} values")));
        }
    }
    Ok(())
}

/// Replaces each half of a surrogate pair with U+FFFD. JavaScript agents make these when they cut a tool's output
/// inside an emoji, and would be refused for the rest of the conversation.
fn without_lone_surrogates(bytes: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (bytes.to_vec(), 0);
    while at < bytes.len() {
        at += match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + 6), Some(0xdc00..=0xdfff)) => 12,
            Some(0xd800..=0xdfff) => {
                mended[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if bytes[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

#[test]
fn half_an_emoji_is_replaced_and_a_whole_one_kept() {
    let parsed = object(br#"{"a": "\ud83d \ud83d\ude00 \\ud83d \ude00"}"#).unwrap();
    assert_eq!(parsed["a"], "\u{fffd} \u{1f600} \\ud83d \u{fffd}");
}
