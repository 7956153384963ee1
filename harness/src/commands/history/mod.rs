//! `strata-bench history`: how each metric has moved over commits.

mod chart;
mod page;
mod series;

use super::bisect::named;
use crate::console::note;
use crate::error::refuse;
use crate::format::{change, count, number};
use crate::host::files;
use crate::metric::Metric;
use crate::progress::Progress;
use crate::report::document::{self, Block};
use crate::report::{self, Report};
use anyhow::Result;
use series::History;
use std::collections::BTreeSet;
use std::path::PathBuf;

const PAGE: &str = "index.html";

#[derive(clap::Args)]
pub struct Args {
    /// Folders with reports anywhere under them
    #[arg(required = true, value_name = "DIR", value_parser = files::path_argument())]
    folders: Vec<PathBuf>,
    /// The folder for index.html
    #[arg(short, long, value_name = "DIR", default_value = "out/history", value_parser = files::path_argument())]
    out: PathBuf,
    /// Show only this metric; it may be given several times
    #[arg(long, value_name = "NAME", value_parser = named::<Metric>)]
    metric: Vec<Metric>,
    /// Replace an index.html that is not a history
    #[arg(long)]
    force: bool,
}

pub fn history(args: &Args) -> Result<bool> {
    let path = args.out.join(PAGE);
    let is_ours = std::fs::read(&path).is_ok_and(|old| old.starts_with(page::START.as_bytes()));
    if !args.force && !is_ours {
        super::destination::check_free(&args.out, &[PAGE])?;
    }
    let folders = args.folders.iter().map(|root| report::all_under(root)).collect::<Result<Vec<_>>>()?.concat();
    let (mut history, progress) = (History::default(), Progress::new());
    progress.expect(folders.len());
    for folder in &folders {
        progress.step(1, &folder.display().to_string());
        history.add(&Report::read(folder)?.recomputed());
    }
    drop(progress);
    let (groups, order) = history.into_groups(&BTreeSet::from_iter(args.metric.iter().copied()));
    if groups.is_empty() {
        refuse!("no arm in these reports has a figure{}", if args.metric.is_empty() { "" } else { " of that metric" });
    }
    files::write(&path, page::html(&groups, order)?)?;

    let mut rows =
        vec![["machine", "arm", "metric", "from commit", "before", "after", "change"].map(str::to_owned).to_vec()];
    for group in &groups {
        for (series, step) in group.series.iter().flat_map(|series| series.steps.iter().map(move |step| (series, step)))
        {
            let names = [&group.machine, &group.name, series.metric.name(), &series.points[step.at].label];
            let figures = [number(step.before), number(step.after), step.ratio().map(change).unwrap_or_default()];
            rows.push(names.map(|name| format!("{name:.48}")).into_iter().chain(figures).collect());
        }
    }
    let sizes = [count(folders.len(), "report"), count(groups.len(), "arm"), count(rows.len() - 1, "change point")];
    document::print(&[Block::Table(rows), Block::Text(sizes.join(", ") + ".")]);
    note!("The page is {}", path.display());
    Ok(true)
}
