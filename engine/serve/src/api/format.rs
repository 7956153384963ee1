//! The form that a request demands of the answer, by the names of any protocol.

use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;
use crate::grammar::Format;

type Reader = fn(&Field) -> Result<Format>;

pub fn read(body: &Field) -> Result<Option<Format>> {
    let (vllm, typed) = (body.get("structured_outputs"), typed_field(body));
    vllm.object()?;
    vllm.get("structural_tag").unsupported(())?;
    let (typed_schema, any_object) = typed_schema(&typed)?;
    let formats: [(Field, Reader); 5] = [
        (typed_schema, schema),
        (body.any(&["json_schema", "guided_json"]).or(vllm.get("json")), schema),
        (body.get("guided_choice").or(vllm.get("choice")), |field| match field.texts()? {
            none if none.is_empty() => Err(field.must_be("a list of at least one string")),
            choices => Ok(Format::Choice(choices)),
        }),
        (body.get("guided_regex").or(vllm.get("regex")), |field| Ok(Format::Regex(field.required_text()?.into()))),
        (body.any(&["grammar", "guided_grammar"]).or(vllm.get("grammar")), |field| {
            Ok(Format::Grammar(field.required_text()?.into()))
        }),
    ];
    let mut given = formats.iter().filter(|(field, _)| !field.is_absent() && field.value != "");
    match (given.next(), given.next()) {
        (Some((first, _)), Some((second, _))) if first.value != second.value => {
            Err(second.error(format!("cannot go with `{}`; give one of them", first.path())))
        }
        (Some((field, read)), _) => read(field).map(Some),
        (None, _) => {
            let any_object = any_object || vllm.get("json_object").is_true()?;
            Ok(any_object.then(|| Format::Schema(json!({ "type": "object" }))))
        }
    }
}

/// `response_format` or one of its namesakes.
fn typed_field<'a>(body: &Field<'a>) -> Field<'a> {
    let nested = body.get("text").get("format").or(body.get("output_config").get("format"));
    body.any(&["response_format", "output_format"]).or(nested)
}

/// The schema, which the protocols hold at different depths, and whether any object will do without one.
fn typed_schema<'a>(format: &Field<'a>) -> Result<(Field<'a>, bool)> {
    format.object()?;
    let given = format.get("schema").or(format.get("json_schema").get("schema"));
    match format.get("type").text()? {
        None if format.is_absent() => Ok((given, false)),
        Some("text") => Ok((Field::root(&Value::Null), false)),
        Some("json_object") => Ok((given, true)),
        Some("json_schema") if given.is_absent() => Err(given.must_be("a JSON schema")),
        Some("json_schema") => Ok((given, false)),
        _ => Err(format.get("type").must_be("text, json_object or json_schema")),
    }
}

/// vLLM also takes a schema as text.
fn schema(field: &Field) -> Result<Format> {
    let schema = field.value.as_str().map_or(Some(field.value.clone()), |text| serde_json::from_str(text).ok());
    schema.filter(Value::is_object).map(Format::Schema).ok_or_else(|| field.must_be("a JSON schema"))
}
