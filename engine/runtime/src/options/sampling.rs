//! The options of sampling, which `run` and `serve` share.

use super::Count;
use crate::Sampling;

/// `None` is a new one each time.
type Seed = Option<u64>;

/// Changes to a [`Sampling`], as they are typed.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// 0 takes the best token
    #[arg(long, alias = "temp", value_name = "T", value_parser = sampled(|it| &mut it.temperature))]
    pub temperature: Option<f32>,
    /// Keep this many of the best tokens; 0 keeps all
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = Count::limit)]
    pub top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P", value_parser = sampled(|it| &mut it.top_p))]
    pub top_p: Option<f32>,
    /// Keep the tokens with this share of the best one's probability
    #[arg(long, value_name = "P", value_parser = sampled(|it| &mut it.min_p))]
    pub min_p: Option<f32>,
    /// Take this from the logit of each token that has come
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = sampled(|it| &mut it.presence_penalty))]
    pub presence_penalty: Option<f32>,
    /// Take this from the logit of a token for each time that it has come
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = sampled(|it| &mut it.frequency_penalty))]
    pub frequency_penalty: Option<f32>,
    /// Divide the logits of recent tokens by this
    #[arg(long, value_name = "X", value_parser = sampled(|it| &mut it.repeat_penalty))]
    pub repeat_penalty: Option<f32>,
    /// How many tokens are recent: 64 by default, and all with -1
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = Count::limit)]
    pub repeat_last_n: Option<usize>,
    /// The same seed and request give the same answer; -1 takes a new one each time
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = seed)]
    pub seed: Option<Seed>,
}

impl SamplingOptions {
    /// Some sampling, such as the model's own, with what is set here.
    pub fn applied_to(&self, mut sampling: Sampling) -> Sampling {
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
        sampling.seed = self.seed.flatten();
        sampling
    }
}

/// Reads a field of [`Sampling`], so that a value out of range is refused before the model is loaded.
fn sampled(field: fn(&mut Sampling) -> &mut f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let (value, mut sampling) = (text.parse().map_err(|_| "it must be a number like 0.7")?, Sampling::default());
        *field(&mut sampling) = value;
        sampling.check(0).map(|()| value).map_err(|error| error.to_string())
    }
}

/// Another negative one stands for its bits, as in a request.
fn seed(text: &str) -> Result<Seed, &'static str> {
    let seed = text.parse().or(text.parse().map(i64::cast_unsigned)).map_err(|_| "it must be a whole number")?;
    Ok((text != "-1").then_some(seed))
}
