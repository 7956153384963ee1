//! The command line of `strata run`.

use std::path::PathBuf;
use strata_runtime::{Count, Engine, Options, Sampling, Token};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("input"))]
pub(crate) struct Args {
    /// The prompt; without one, a chat in the terminal
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,
    /// Read the prompt from this file
    #[arg(short, long, group = "input")]
    pub(super) file: Option<PathBuf>,
    /// The prompt as token ids
    #[arg(long, value_name = "ID,ID,...", value_delimiter = ',', group = "input")]
    pub(super) tokens: Option<Vec<Token>>,
    /// A prompt of this many ids, spread over the vocabulary, for timing; it implies --ignore-eos
    #[arg(long, value_name = "N", group = "input")]
    pub(super) synthetic: Option<Count>,
    /// A PNG or JPEG image, which goes before the prompt or the first message; it may be given several times
    #[arg(long, value_name = "FILE", requires = "mmproj")]
    pub(super) image: Vec<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, requires = "input")]
    pub(super) raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "tokens", "synthetic"])]
    pub(super) system: Option<String>,
    /// Switch reasoning off, in a model that has it
    #[arg(long, conflicts_with_all = ["raw", "tokens", "synthetic"])]
    pub(super) no_think: bool,
    /// The most tokens to generate; by default 128 after token ids, and no limit after text
    #[arg(short = 'n', long, value_name = "N")]
    pub(super) max_tokens: Option<Count>,
    /// Go on after an end token
    #[arg(long)]
    pub(super) ignore_eos: bool,
    /// Run this many times, reusing nothing; a synthetic prompt is new each time
    #[arg(long, value_name = "N", default_value_t = 1, requires = "input")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) repeat: u32,
    /// Run once more, and show the time and the bytes of each kind of operation
    #[arg(long, requires = "input")]
    pub(super) profile: bool,
    /// Print a line of JSON for each run, with the text, the tokens and the timings
    #[arg(long, requires = "input")]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) options: Options,
    #[command(
        flatten,
        next_help_heading = "Sampling (as the model recommends; with a prompt and none of these, greedy)"
    )]
    sampling: SamplingArgs,
}

#[derive(clap::Args, Default, PartialEq)]
struct SamplingArgs {
    /// 0 takes the best token
    #[arg(long, alias = "temp", value_name = "T")]
    temperature: Option<f32>,
    /// Keep this many of the best tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens with this share of the best one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of recent tokens by this
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Take this from the logits of recent tokens
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Take this from the logits of recent tokens, for each time that they came
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same answer
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Args {
    pub(super) fn is_chat(&self) -> bool {
        self.prompt.is_none() && self.file.is_none() && self.tokens.is_none() && self.synthetic.is_none()
    }

    pub(super) fn sampling(&self, engine: &Engine) -> Sampling {
        let given = &self.sampling;
        let greedy = !self.is_chat() && *given == SamplingArgs::default();
        let mut sampling = if greedy { Sampling::default() } else { engine.default_sampling() };
        for (value, given) in [
            (&mut sampling.temperature, given.temperature),
            (&mut sampling.top_p, given.top_p),
            (&mut sampling.min_p, given.min_p),
            (&mut sampling.repeat_penalty, given.repeat_penalty),
            (&mut sampling.presence_penalty, given.presence_penalty),
            (&mut sampling.frequency_penalty, given.frequency_penalty),
        ] {
            *value = given.unwrap_or(*value);
        }
        sampling.top_k = given.top_k.or(sampling.top_k).filter(|&k| k > 0);
        sampling.seed = given.seed;
        sampling
    }
}
