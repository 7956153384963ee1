//! `strata cache`.

use crate::output::print;
use anyhow::Result;
use std::time::Duration;
use strata_hub::{Hub, Stored, StoredKind};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Subcommand)]
pub(crate) enum Action {
    /// List what is stored, with its size
    List,
    /// Remove some of it
    #[command(alias = "rm")]
    Remove {
        /// A name from the list, `synth:preset[:quant]`, or `hf:owner/repo` for a download and its imports
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Say what would be removed, and remove nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove damaged models, and unfinished work that was given up a day ago
    Prune {
        /// Also remove all that was not used for this many days, but for downloads and NVRTC
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,
        /// Say what would be removed, and remove nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub(crate) fn run(action: Option<Action>) -> Result<()> {
    let hub = Hub::from_env();
    match action.unwrap_or(Action::List) {
        Action::List => list(&hub),
        Action::Remove { names, dry_run } => {
            let found = names.iter().map(|name| hub.stored_as(name)).collect::<Result<Vec<_>, _>>()?;
            remove(found.concat(), dry_run)
        }
        Action::Prune { older_than, dry_run } => {
            let is_stale = |stored: &Stored| {
                !matches!(stored.kind, StoredKind::Download | StoredKind::Compiler)
                    && older_than.is_some_and(|days| stored.is_older_than(days * DAY))
            };
            remove(hub.leftovers().into_iter().chain(hub.stored().into_iter().filter(is_stale)).collect(), dry_run)
        }
    }
}

fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

fn list(hub: &Hub) -> Result<()> {
    let (downloads, own): (Vec<_>, Vec<_>) = hub.stored().into_iter().partition(|it| it.kind == StoredKind::Download);
    let shared = format!("{}, which other Hugging Face clients use too", hub.hf_cache.display());
    for (place, all) in [(hub.cache.display().to_string(), own), (shared, downloads)] {
        print(format_args!("{} in {place}\n", size(all.iter().map(|stored| stored.bytes).sum())))?;
        for stored in all {
            let used = match stored.used.elapsed().unwrap_or_default().as_secs() / DAY.as_secs() {
                0 => "today".to_owned(),
                1 => "1 day ago".to_owned(),
                days => format!("{days} days ago"),
            };
            print(format_args!("{:>12}  {used:<13} {}\n", size(stored.bytes), stored.name.escape_debug()))?;
        }
    }
    Ok(())
}

fn remove(mut chosen: Vec<Stored>, dry_run: bool) -> Result<()> {
    // A folder comes before what is in it, and stands for that too.
    chosen.sort_by(|a, b| a.path.cmp(&b.path));
    chosen.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
    let [verb, total] = if dry_run { ["would remove", "would free"] } else { ["removed", "freed"] };
    // All is removed before anything is printed, which ends the command if nobody reads it.
    let outcomes: Vec<_> = chosen.iter().map(|stored| if dry_run { Ok(()) } else { stored.remove() }).collect();
    for (stored, _) in chosen.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
        print(format_args!("{verb} {} ({})\n", stored.name.escape_debug(), size(stored.bytes)))?;
    }
    outcomes.into_iter().collect::<Result<(), _>>()?;
    Ok(print(format_args!("{total} {}\n", size(chosen.iter().map(|stored| stored.bytes).sum())))?)
}
