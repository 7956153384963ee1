//! Why a request is not answered, in each protocol's shape.

use axum::http::StatusCode;
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub cause: Cause,
}

#[derive(Clone, Debug)]
pub enum Cause {
    /// The path of a field in the body.
    Field(String),
    Context {
        prompt: usize,
        context: usize,
    },
    Other,
}

/// A family of routes that share an error shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Llama,
}

impl Dialect {
    pub fn of_path(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/v1/") || ["/chat/completions", "/responses", "/models"].contains(&path) {
            Self::OpenAi
        } else {
            Self::Llama
        }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), cause: Cause::Other }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        let kind = match (self.status.as_u16(), dialect) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, _) => "not_found_error",
            (413, Dialect::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (500.., Dialect::Anthropic) => "api_error",
            (503, Dialect::Llama) => "unavailable_error",
            (500.., _) => "server_error",
            _ => "invalid_request_error",
        };
        let (message, status) = (&self.message, self.status.as_u16());
        // Agents compact their history when they recognise an overflow, each by its own vendor's code or wording.
        match (dialect, &self.cause) {
            (Dialect::Anthropic, Cause::Context { prompt, context }) => {
                let message = format!("prompt is too long: {prompt} tokens > {context} maximum");
                json!({ "type": "error", "error": { "type": kind, "message": message } })
            }
            (Dialect::Anthropic, _) => json!({ "type": "error", "error": { "type": kind, "message": message } }),
            (Dialect::Llama, Cause::Context { prompt, context }) => json!({ "error": {
                "code": status, "message": message, "type": "exceed_context_size_error",
                "n_prompt_tokens": prompt, "n_ctx": context,
            } }),
            (Dialect::Llama, _) => json!({ "error": { "code": status, "message": message, "type": kind } }),
            (Dialect::OpenAi, cause) => {
                let (param, code) = match cause {
                    Cause::Field(path) => (Some(path), None),
                    Cause::Context { .. } => (None, Some("context_length_exceeded")),
                    Cause::Other => (None, (status == 401).then_some("invalid_api_key")),
                };
                json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
            }
        }
    }
}

impl From<strata_runtime::Error> for ApiError {
    fn from(error: strata_runtime::Error) -> Self {
        match error {
            strata_runtime::Error::ContextOverflow { prompt, context } => {
                // Clients know an overflow by its words: llama.cpp's, or in the LiteLLM that Aider pins, OpenAI's.
                let message = format!(
                    "the request ({prompt} tokens) exceeds the available context size. This model's maximum context \
                     length is {context} tokens; shorten the request, or raise --max-context"
                );
                Self { cause: Cause::Context { prompt, context }, ..Self::invalid(message) }
            }
            strata_runtime::Error::Stopped(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
            _ if error.is_bad_input() => Self::invalid(error.to_string()),
            _ => Self::internal(error.to_string()),
        }
    }
}

impl From<strata_text::TextError> for ApiError {
    fn from(error: strata_text::TextError) -> Self {
        Self::invalid(error.to_string())
    }
}
