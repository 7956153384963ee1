//! The `strata` program.

mod inspect;
mod log;
mod run;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use strata_gguf::WeightType;
use strata_runtime::{Error, Machine, Options, Plan};

/// Runs mixture-of-experts language models on a GPU that is too small for them
#[derive(Parser)]
#[command(name = "strata", version, after_help = "Exit codes: 0 done, 1 a run failed, 2 bad input.")]
enum Command {
    /// Serve a model over the OpenAI, Anthropic and llama.cpp protocols
    #[command(long_flag = "serve")]
    Serve {
        #[command(flatten)]
        options: Box<Options>,
        #[command(flatten)]
        server: strata_serve::Args,
    },
    /// Answer a prompt, or chat in the terminal
    Run(Box<run::Args>),
    /// Show where every MiB would go, from the model's headers alone
    Plan {
        #[command(flatten)]
        options: Box<Options>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a model as one GGUF file, quantized if you wish
    Import {
        /// A safetensors folder, a GGUF file, `hf:owner/repo` or `synth:preset`
        model: String,
        /// The file to write, which must not exist yet
        #[arg(short, long, value_name = "FILE.gguf")]
        output: PathBuf,
        /// The type of the matrices, such as q8_0 or q4_k
        #[arg(long, value_name = "TYPE")]
        quant: Option<WeightType>,
    },
    /// List a model's keys and weight types
    Inspect(inspect::Args),
    /// Describe this machine as the engine sees it, and what keeps it from using a GPU
    Doctor,
    /// Print the script that makes a shell complete strata's commands and options
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let command = Command::parse();
    log::start();
    match execute(command) {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has all that it wanted.
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(if is_bad_input(&error) { 2 } else { 1 })
        }
    }
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Serve { options, server } => strata_serve::run(&options, &server)?,
        Command::Run(args) => run::run(&args)?,
        Command::Plan { options, json } => {
            let plan = Plan::new(&options)?;
            let text = if json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
            plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            writeln!(io::stdout(), "{}", text.trim_end())?;
        }
        Command::Import { model, output, quant } => {
            strata_hub::import(&model, &output, quant)?;
            tracing::info!("wrote {}", output.display());
        }
        Command::Inspect(args) => inspect::inspect(&args)?,
        Command::Completions { shell } => {
            // The generator panics when its writer fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "strata", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::Doctor => {
            let hub = strata_hub::Hub::from_env();
            let mut out = io::stdout();
            write!(out, "strata    {}\n{}", env!("CARGO_PKG_VERSION"), Machine::probe())?;
            writeln!(out, "models    {}\ndownloads {}", hub.cache.display(), hub.hf_cache.display())?;
        }
    }
    Ok(())
}

fn is_bad_input(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Error::is_bad_input)
        || error.downcast_ref().is_some_and(strata_hub::Error::is_bad_input)
        || error.downcast_ref().is_some_and(strata_gguf::Error::is_bad_input)
        || error.is::<strata_runtime::text::TextError>()
}
