//! The `strata` program.

mod arguments;
mod cache;
mod doctor;
mod inspect;
mod log;
mod output;
mod run;
mod signals;

use crate::output::{Unwritable, print};
use crate::signals::Signal;
use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use std::path::PathBuf;
use std::process::ExitCode;
use strata_gguf::WeightType;
use strata_runtime::{Engine, Error, Options, Plan};
use strata_serve::Server;

const AFTER_HELP: &str = "\
Try:
  strata run -m hf:HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"

Exit codes: 0 done, 1 a run failed, 2 bad input.";

/// Runs mixture-of-experts language models on a GPU that is too small for them
#[derive(Parser)]
#[command(name = "strata", version, after_help = AFTER_HELP)]
enum Command {
    /// Serve a model over the OpenAI, Anthropic and llama.cpp protocols
    #[command(long_flag = "serve", override_usage = "strata serve -m <MODEL> [OPTIONS]")]
    Serve {
        #[command(flatten)]
        options: Box<Options>,
        #[command(flatten)]
        server: Box<strata_serve::Args>,
    },
    /// Answer a prompt, or chat in the terminal
    #[command(override_usage = "strata run -m <MODEL> [-p <TEXT>] [OPTIONS]")]
    Run(Box<run::Args>),
    /// Show where every MiB would go, from the model's headers alone
    #[command(override_usage = "strata plan -m <MODEL> [OPTIONS]")]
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
    /// List or remove the models, downloads and kernels that are stored
    Cache {
        #[command(subcommand)]
        action: Option<cache::Action>,
    },
    /// Describe this machine as the engine sees it, and test its GPU
    Doctor,
    /// Fetch what an NVIDIA GPU lacks: the NVRTC that fits its driver
    Setup,
    /// Print the script that makes a shell complete strata's commands and options
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let command = parse().unwrap_or_else(|error| error.exit());
    log::start();
    let Err(error) = execute(command) else { return ExitCode::SUCCESS };
    if let Some(signal) = error.downcast_ref::<Signal>() {
        return ExitCode::from(signal.exit_code());
    }
    if error.downcast_ref().is_some_and(Unwritable::is_closed) {
        return ExitCode::SUCCESS;
    }
    tracing::error!("{error}");
    ExitCode::from(if is_bad_input(&error) { 2 } else { 1 })
}

/// The commands, with the option that [`arguments`] reads.
fn program() -> clap::Command {
    let config = clap::Arg::new("config").long("config").value_name("FILE").value_parser(clap::value_parser!(PathBuf));
    let config =
        config.help("A TOML file of options, by their long names; the command line wins").help_heading("Model");
    // So that `-n -1` is refused as a value, and not as an unknown option.
    let signed = |arg: clap::Arg| if arg.get_action().takes_values() { arg.allow_negative_numbers(true) } else { arg };
    Command::command().mut_subcommands(|command| {
        let loads = arguments::LOADING.contains(&command.get_name());
        command.args(loads.then(|| config.clone())).mut_args(signed)
    })
}

fn parse() -> Result<Command, clap::Error> {
    let (program, typed) = (program(), std::env::args_os().collect::<Vec<_>>());
    let name = typed.get(1).map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let words = arguments::complete(&program, typed)?;
    Command::from_arg_matches(&program.try_get_matches_from(words).map_err(|error| arguments::with_tip(error, &name))?)
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Serve { options, server } => serve(&options, &server)?,
        Command::Run(args) => run::run(&args)?,
        Command::Plan { options, json } => {
            let plan = Plan::new(&options)?;
            let text = if json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
            plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            print(format_args!("{}\n", text.trim_end()))?;
        }
        Command::Import { model, output, quant } => {
            let output = strata_system::expand_home(output);
            strata_hub::import(&model, &output, quant)?;
            tracing::info!("wrote {}", output.display());
        }
        Command::Inspect(args) => inspect::inspect(&args)?,
        Command::Cache { action } => cache::run(action)?,
        Command::Completions { shell } => {
            // The generator panics when its writer fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program(), "strata", &mut script);
            print(String::from_utf8_lossy(&script))?;
        }
        Command::Doctor => doctor::doctor()?,
        Command::Setup => doctor::setup()?,
    }
    Ok(())
}

/// Loads the model and serves it until SIGTERM or Ctrl-C. A second signal ends the requests under way.
fn serve(options: &Options, args: &strata_serve::Args) -> Result<()> {
    options.check()?;
    let server = Server::bind(args)?;
    let (engine, stopper) = (Engine::open(options)?, server.stopper());
    signals::watch(move |_| stopper.stop())?;
    Ok(server.serve(engine)?)
}

fn is_bad_input(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Error::is_bad_input)
        || error.downcast_ref().is_some_and(strata_hub::Error::is_bad_input)
        || error.downcast_ref().is_some_and(strata_gguf::Error::is_bad_input)
}
