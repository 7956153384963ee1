//! The content of a message: text and pictures, in the parts of any protocol.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde_json::Value;
use strata_text::{Message, Picture, Role};

use crate::error::Result;
use crate::field::Field;

/// A message of text, or of a list of parts.
pub fn message(role: Role, field: &Field) -> Result<Message> {
    match field.value {
        Value::String(text) => Ok(Message::new(role, text)),
        Value::Null | Value::Array(_) => of_parts(role, field.items()?),
        _ => Err(field.must_be("a string or a list of parts")),
    }
}

/// Texts that follow each other are lines. Nothing is put between a text and a picture.
pub fn of_parts<'a>(role: Role, parts: impl IntoIterator<Item = Field<'a>>) -> Result<Message> {
    let (mut message, mut after_text) = (Message::new(role, ""), false);
    for part in parts {
        let is_picture = ["image_url", "input_image", "image"].contains(&part.get("type").required_text()?);
        if !is_picture {
            message.content.extend([if after_text { "\n" } else { "" }, text(&part)?]);
        } else if matches!(role, Role::User | Role::Tool) {
            message.pictures.push(Picture::new(message.content.len(), picture(&part)?));
        } else {
            return Err(part.get("type").must_be("text: only a user's message or a tool's result may have a picture"));
        }
        after_text = !is_picture;
    }
    Ok(message)
}

pub fn text<'a>(part: &Field<'a>) -> Result<&'a str> {
    match part.get("type").required_text()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.get("text").required_text(),
        "refusal" => part.get("refusal").required_text(),
        _ => Err(part.get("type").must_be("text, or a picture from the user: the model reads no sound or files")),
    }
}

/// The file that a part holds. One that it only names is refused, so that no client can make the server read anything.
fn picture(part: &Field) -> Result<Vec<u8>> {
    const INLINE: &str = "the server fetches no URL and keeps no files, so send the picture itself";
    let (field, encoded) = if part.get("type").value == "image" {
        let (kind, data) = (part.get("source").get("type"), part.get("source").get("data"));
        if kind.value != "base64" {
            return Err(kind.error(format_args!("must be base64: {INLINE}")));
        }
        (data.clone(), data.required_text()?)
    } else {
        let url = part.get("image_url").get("url").or(part.get("image_url"));
        let parts = url.value.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(','));
        let Some((_, encoded)) = parts.filter(|(kind, _)| kind.ends_with(";base64")) else {
            return Err(url.error(format_args!("must start like `data:image/png;base64,`: {INLINE}")));
        };
        (url, encoded)
    };
    // Many encoders break their lines.
    let encoded: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    STANDARD_PAD_INDIFFERENT.decode(encoded).map_err(|cause| field.error(format_args!("is not base64: {cause}")))
}
