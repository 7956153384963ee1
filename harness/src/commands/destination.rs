//! Chooses the folder for a command's results, so that nothing of the user's is replaced unasked.

use crate::error::refuse;
use crate::host::files;
use crate::{journal, report};
use anyhow::Result;
use std::path::{Path, PathBuf};

/// Where a run goes.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Destination {
    /// The folder for the results [default: out/NAME, or the next free out/NAME-2, ...]
    #[arg(short, long, value_name = "DIR", value_parser = files::path_argument())]
    pub out: Option<PathBuf>,
    /// Continue a run that was cut short
    #[arg(long)]
    pub resume: bool,
    /// Replace the run that is in the folder
    #[arg(long, conflicts_with = "resume")]
    pub force: bool,
}

impl Destination {
    /// The folder to use. It holds no run, unless that is to be resumed or replaced.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let numbered = |number: usize| {
            Path::new("out").join(if number > 1 { format!("{name}-{number}") } else { name.to_owned() })
        };
        let taken = (1..).take_while(|&number| numbered(number).exists()).count();
        let folder =
            self.out.clone().unwrap_or_else(|| numbered(if self.resume || self.force { taken } else { taken + 1 }));
        let resumes = |file| self.resume && folder.join(file).exists();
        if self.force || resumes(report::FILE) {
            return Ok(folder);
        }
        if !resumes(journal::FILE) {
            check_no_run(&folder)?;
        } else if let Some(name) = report::NAMES.iter().find(|&&name| name != report::SAMPLES && has(&folder, name)) {
            refuse!("the run in {} would replace the {name} that is there; move that away", folder.display());
        }
        Ok(folder)
    }
}

fn has(folder: &Path, name: &str) -> bool {
    folder.join(name).symlink_metadata().is_ok()
}

/// Refuses a folder that holds a run, or anything by a name that a run writes.
pub fn check_no_run(folder: &Path) -> Result<()> {
    if folder.join(report::FILE).exists() {
        refuse!("{} holds a finished run; choose another --out, or replace it with --force", folder.display());
    }
    if folder.join(journal::FILE).exists() {
        refuse!("{} holds an unfinished run; continue it with --resume, or replace it with --force", folder.display());
    }
    check_free(folder, &[&report::NAMES[..], &journal::NAMES].concat())
}

/// Refuses a folder that has a file or a folder by one of the names that a command writes.
pub fn check_free(folder: &Path, names: &[&str]) -> Result<()> {
    if folder.is_file() {
        refuse!("{} is a file; give --out a folder", folder.display());
    }
    if let Some(name) = names.iter().find(|name| has(folder, name)) {
        refuse!("{} has a {name} already; choose another --out, or replace it with --force", folder.display());
    }
    Ok(())
}
