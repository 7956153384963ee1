//! The server's own options.

use std::path::PathBuf;

use crate::Defaults;

const HOST: &str = "127.0.0.1";
const PORT: u16 = 8080;
const MAX_QUEUE: u16 = 64;
const MAX_BODY_MIB: u16 = 8;
const DRAIN_SECONDS: u32 = 60;

/// Where to listen, whom to answer, and how much to take on.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Server")]
#[group(id = "server")]
#[non_exhaustive]
pub struct Args {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = HOST)]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = PORT)]
    pub port: u16,
    /// Answer only requests that carry this key
    #[arg(long, value_name = "KEY", env = "STRATA_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Answer web pages from this origin, such as `http://localhost:3000`, or from any with `*`; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    pub cors_origin: Vec<String>,
    /// Without a key, also answer to this public name, as a proxy passes it on, or to any with `*`; may be repeated
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// The model's name in replies; by default the name in its file
    #[arg(short, long, value_name = "NAME")]
    pub alias: Option<String>,
    /// Whether the model reasons when a request does not say; auto is on, but off in Anthropic's protocol
    #[arg(long, value_name = "auto|on|off", value_enum, default_value_t, hide_possible_values = true)]
    pub reasoning: ReasoningDefault,
    /// A chat template in place of the model's: Jinja, tokenizer_config.json or chat_template.json
    #[arg(long, value_name = "FILE")]
    pub chat_template_file: Option<PathBuf>,
    /// Requests that may wait for their turn; one more gets 429
    #[arg(long, value_name = "N", default_value_t = MAX_QUEUE)]
    pub max_queue: u16,
    /// The largest request body; a chat's inline files may make it 8 times as large
    #[arg(long, value_name = "N", default_value_t = MAX_BODY_MIB)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub max_body_mib: u16,
    /// How long the requests under way may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "N", default_value_t = DRAIN_SECONDS)]
    pub drain_seconds: u32,
    /// What a request gets where it does not say.
    #[command(flatten)]
    pub defaults: Defaults,
}

/// Whether the model reasons when a request does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ReasoningDefault {
    /// It does if it can, but not in Anthropic's protocol
    #[default]
    Auto,
    /// It does
    On,
    /// It does not
    Off,
}

impl Default for Args {
    fn default() -> Self {
        Self {
            host: HOST.into(),
            port: PORT,
            api_key: None,
            cors_origin: Vec::new(),
            allow_host: Vec::new(),
            alias: None,
            reasoning: ReasoningDefault::Auto,
            chat_template_file: None,
            max_queue: MAX_QUEUE,
            max_body_mib: MAX_BODY_MIB,
            drain_seconds: DRAIN_SECONDS,
            defaults: Defaults::default(),
        }
    }
}
