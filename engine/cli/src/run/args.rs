//! The command line of `strata run`.

use std::path::PathBuf;
use strata_runtime::{Count, Engine, Options, Sampling, SamplingOptions, Token};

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
    /// The most tokens to generate; by default 128 after token ids, and no limit after text or with -1
    #[arg(short = 'n', long, aliases = ["n-predict", "predict"], value_name = "N")]
    #[arg(allow_negative_numbers = true, value_parser = Count::limit)]
    pub(super) max_tokens: Option<usize>,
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
    sampling: SamplingOptions,
}

impl Args {
    pub(super) fn is_chat(&self) -> bool {
        self.prompt.is_none() && self.file.is_none() && self.tokens.is_none() && self.synthetic.is_none()
    }

    pub(super) fn sampling(&self, engine: &Engine) -> Sampling {
        let greedy = !self.is_chat() && self.sampling == SamplingOptions::default();
        self.sampling.applied_to(if greedy { Sampling::default() } else { engine.default_sampling() })
    }
}
