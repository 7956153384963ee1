//! The command line.

use crate::commands::{bisect, calibrate, compare, gate, history, locate, merge, run, tune, verify};
use crate::console::note;
use crate::error::BadInput;
use crate::evidence::Build;
use crate::host::files::path_argument;
use crate::manifest::{self, Builds};
use crate::report::Report;
use anyhow::Result;
use clap::{Parser, Subcommand};
use std::path::PathBuf;
use std::process::ExitCode;

/// Measures Strata, checks its answers, and judges changes to it.
#[derive(Parser)]
#[command(name = "strata-bench", version)]
#[command(after_help = "Exit codes: 0 done; 1 an oracle, a gate or a run failed; 2 bad input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a manifest's arms, and write a report
    Run(run::Args),
    /// Find the fastest settings for this machine and a model
    Tune(Box<tune::Args>),
    /// Judge this build against another, in interleaved rounds
    Gate(gate::Args),
    /// Judge one finished run against another
    Compare(compare::Args),
    /// Find the commit that slowed a manifest, or broke one of its oracles
    Bisect(bisect::Args),
    /// Plot many runs over their commits, and mark the change points
    History(history::Args),
    /// Measure a gate's false alarms and misses on the machine that recorded some rounds
    Calibrate(calibrate::Args),
    /// Name the first operation that leaves the truth, or that differs between two settings
    Locate(Box<locate::Args>),
    /// Join the shards of a run
    Merge(merge::Args),
    /// Recompute every figure and verdict of the reports under some folders
    Verify {
        #[arg(required = true, value_name = "DIR", value_parser = path_argument())]
        folders: Vec<PathBuf>,
    },
    /// Write a finished run's tables and plots again from its samples
    Render {
        #[arg(value_name = "DIR", value_parser = path_argument())]
        folder: PathBuf,
    },
    /// Record the references that a manifest's oracles need, from llama.cpp
    Record {
        #[command(flatten)]
        request: manifest::Request,
        /// The llama-server program
        #[arg(long, env = "LLAMA_SERVER", value_name = "PATH", value_parser = path_argument())]
        llama_server: PathBuf,
        /// Record again what is there already
        #[arg(long)]
        force: bool,
    },
    /// Write the stock manifests and their references to a folder
    Init {
        #[arg(default_value = ".", value_name = "DIR", value_parser = path_argument())]
        folder: PathBuf,
    },
    #[command(hide = true)]
    Worker,
}

/// Runs `strata-bench`. `commit` is the one that it was built from, with `-dirty` after it if there were changes.
pub fn main(commit: Option<&str>) -> ExitCode {
    let command = Cli::parse().command;
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match dispatch(command, commit) {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            note!("error: {error:#}");
            ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
        }
    }
}

/// Returns whether everything that was judged passed.
fn dispatch(command: Command, commit: Option<&str>) -> Result<bool> {
    match command {
        Command::Run(args) => return run::run(&args),
        Command::Tune(args) => return tune::tune(&args),
        Command::Bisect(args) => return bisect::bisect(&args),
        Command::History(args) => return history::history(&args),
        Command::Calibrate(args) => return calibrate::calibrate(&args),
        Command::Gate(args) => return gate::gate(&args),
        Command::Compare(args) => return compare::compare(&args),
        Command::Locate(args) => return locate::locate(&args),
        Command::Merge(args) => return merge::merge(&args),
        Command::Verify { folders } => return verify::verify(&folders),
        Command::Render { folder } => Report::read(&folder)?.recomputed().write(&folder)?,
        Command::Record { request, llama_server, force } => {
            crate::oracle::record::record(&manifest::load(&request, Builds::Head)?, &llama_server, force)?;
        }
        Command::Init { folder } => crate::stock::init(&folder)?,
        Command::Worker => crate::executor::worker::serve(Build {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            commit: commit.map(|commit| commit.trim_end_matches("-dirty").to_owned()),
            dirty: commit.map(|commit| commit.ends_with("-dirty")),
            sha256: None,
        }),
    }
    Ok(true)
}
