//! What a request gets where it does not say.

use serde_json::{Map, Value};
use strata_runtime::Sampling;
use strata_text::Effort;

/// What a request gets where it does not say. Sampling that is not set here is as the model's file recommends.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Defaults for requests")]
#[non_exhaustive]
pub struct Defaults {
    /// 0 takes the best token; this and the rest of sampling are by default as the model recommends
    #[arg(long, alias = "temp", value_name = "T", value_parser = sampled(|it| &mut it.temperature))]
    pub temperature: Option<f32>,
    /// Keep this many of the best tokens; 0 keeps all
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = limit)]
    pub top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P", value_parser = sampled(|it| &mut it.top_p))]
    pub top_p: Option<f32>,
    /// Keep the tokens with this share of the best one's probability
    #[arg(long, value_name = "P", value_parser = sampled(|it| &mut it.min_p))]
    pub min_p: Option<f32>,
    /// Take this from the logit of each token that the reply has
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = sampled(|it| &mut it.presence_penalty))]
    pub presence_penalty: Option<f32>,
    /// Take this from the logit of a token for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = sampled(|it| &mut it.frequency_penalty))]
    pub frequency_penalty: Option<f32>,
    /// Divide the logits of recent tokens by this
    #[arg(long, value_name = "X", value_parser = sampled(|it| &mut it.repeat_penalty))]
    pub repeat_penalty: Option<f32>,
    /// How many tokens are recent: 64 by default, and all with -1
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = limit)]
    pub repeat_last_n: Option<usize>,
    /// The same seed and request give the same answer; -1 takes a new one each time
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub seed: Option<i64>,
    /// The most tokens in a reply; by default, or with -1, until the context is full
    #[arg(short = 'n', long, aliases = ["n-predict", "predict"], value_name = "N")]
    #[arg(allow_negative_numbers = true, value_parser = limit)]
    pub max_tokens: Option<usize>,
    /// How hard the model reasons: none, minimal, low, medium, high, xhigh or max, or the nearest that it knows
    #[arg(long, value_name = "LEVEL")]
    pub reasoning_effort: Option<Effort>,
    /// Close the reasoning after this many tokens; -1 is no limit
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = limit)]
    pub reasoning_budget: Option<usize>,
    /// The last words of reasoning that the budget closes
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reasoning_budget_message: Option<String>,
    /// Variables for the chat template, such as '{"preserve_thinking": true}'
    #[arg(long, value_name = "JSON", value_parser = variables)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

impl Defaults {
    /// The model's own sampling, with what is set here.
    pub(crate) fn sampling(&self, mut sampling: Sampling) -> Sampling {
        for (value, given) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repeat_penalty, self.repeat_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
        ] {
            *value = given.unwrap_or(*value);
        }
        sampling.top_k = self.top_k.map_or(sampling.top_k, |count| (1..usize::MAX).contains(&count).then_some(count));
        sampling.penalty_window = self.repeat_last_n.unwrap_or(sampling.penalty_window);
        sampling.seed = self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64);
        sampling
    }
}

/// Reads a field of [`Sampling`], so that a value out of range stops the server's start, and not each request.
fn sampled(field: fn(&mut Sampling) -> &mut f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let (value, mut sampling) = (text.parse().map_err(|_| "it must be a number like 0.7")?, Sampling::default());
        *field(&mut sampling) = value;
        sampling.check(0).map(|()| value).map_err(|error| error.to_string())
    }
}

fn limit(text: &str) -> Result<usize, &'static str> {
    if text == "-1" { Ok(usize::MAX) } else { text.parse().map_err(|_| "it must be from 0 up, or -1 for no limit") }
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
