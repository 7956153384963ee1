//! The `strata-bench` program: experiments, statistics, verdicts and reports.
//!
//! A manifest becomes an experiment, which lists arms. The runner gives each arm to a child process and keeps the
//! evidence. Every statistic and verdict is then computed from that evidence alone, and a report holds all three.
//!
//! The program's interface is its command line and its files, so [`main`] is all that is public.

#![warn(clippy::print_stdout, clippy::print_stderr, reason = "they panic at a closed pipe; use `console`")]

mod assess;
mod cli;
mod commands;
mod console;
mod error;
mod evidence;
mod executor;
mod experiment;
mod footprint;
mod format;
#[cfg(fuzzing)]
pub mod fuzzing;
mod host;
mod indexed;
mod inputs;
mod interrupt;
mod journal;
mod manifest;
mod metric;
mod model;
mod oracle;
mod programs;
mod progress;
mod report;
mod revisions;
mod runner;
mod stats;
mod stock;
mod table;
mod version;
mod workload;

pub use cli::main;
