//! A template in a file that the user names.

use serde_json::Value;

use crate::TextError;

/// The file's text, or the template inside Hugging Face's `tokenizer_config.json` or `chat_template.json`.
pub(super) fn source(text: &str) -> Result<String, TextError> {
    let text = text.trim_start_matches('\u{feff}');
    if !text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}'])) {
        return Ok(text.to_owned());
    }
    let refused = |why: String| TextError::NoTemplate(why);
    let json: Value =
        serde_json::from_str(text).map_err(|error| refused(format!("it starts like JSON but is not: {error}")))?;
    let found = match &json["chat_template"] {
        Value::Array(named) => {
            named.iter().find(|it| it["name"] == "default").or(named.first()).map(|it| &it["template"])
        }
        single => Some(single),
    };
    let source = found.and_then(Value::as_str).map(str::to_owned);
    source.ok_or_else(|| refused("its JSON has no `chat_template`; look for chat_template.jinja beside it".into()))
}
