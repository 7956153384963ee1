//! What a request gets where it does not say.

use serde_json::{Map, Value};
use strata_runtime::{Count, SamplingOptions};
use strata_text::Effort;

/// What a request gets where it does not say. Sampling that is not set here is as the model's file recommends.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Defaults for requests (sampling is otherwise as the model recommends)")]
#[non_exhaustive]
pub struct Defaults {
    /// Its sampling.
    #[command(flatten)]
    pub sampling: SamplingOptions,
    /// The most tokens in a reply; by default, or with -1, until the context is full
    #[arg(short = 'n', long, aliases = ["n-predict", "predict"], value_name = "N")]
    #[arg(allow_negative_numbers = true, value_parser = Count::limit)]
    pub max_tokens: Option<usize>,
    /// How hard the model reasons: none, minimal, low, medium, high, xhigh or max, or the nearest that it knows
    #[arg(long, value_name = "LEVEL")]
    pub reasoning_effort: Option<Effort>,
    /// Close the reasoning after this many tokens; -1 is no limit
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = Count::limit)]
    pub reasoning_budget: Option<usize>,
    /// The last words of reasoning that the budget closes
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reasoning_budget_message: Option<String>,
    /// Variables for the chat template, such as '{"preserve_thinking": true}'
    #[arg(long, value_name = "JSON", value_parser = variables)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

fn variables(text: &str) -> Result<Map<String, Value>, String> {
    let variables: Map<_, _> = serde_json::from_str(text).map_err(|cause| {
        format!(
            r#"it must be a JSON object, like {{"enable_thinking": false}}, whose quotes the shell leaves: {cause}"#
        )
    })?;
    match variables.get("enable_thinking") {
        None | Some(Value::Bool(_)) => Ok(variables),
        Some(other) => Err(format!("enable_thinking is {other}, but must be true or false")),
    }
}
