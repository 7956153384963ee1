//! `/v1/models`, with the fields that OpenAI's and Anthropic's clients each look for.

use serde_json::{Value, json};

use crate::service::Service;

pub fn list(service: &Service) -> Value {
    let name = &service.name;
    json!({ "object": "list", "data": [one(service)], "has_more": false, "first_id": name, "last_id": name })
}

/// The one model answers to every name.
pub fn one(service: &Service) -> Value {
    let context = service.engine.plan().max_context;
    json!({
        "id": service.name, "object": "model", "created": 0, "owned_by": "strata",
        "type": "model", "display_name": service.name, "created_at": "1970-01-01T00:00:00Z",
        "max_model_len": context, "meta": { "n_ctx": context, "n_vocab": service.engine.vocabulary() },
    })
}
