//! A report's charts. They are SVG, whose text the viewer draws, so no font is needed here.

mod bars;
pub mod canvas;
mod load;
mod tradeoff;

use super::Report;
use crate::metric::Metric;
use anyhow::Result;

pub const FOLDER: &str = "plots";

#[derive(Clone, Copy)]
pub enum Plot {
    /// A bar for each arm.
    Bars(Metric),
    /// What each arm loses in quality, against what it takes.
    Tradeoff(tradeoff::Cost),
    /// A latency against the throughput, as the rate of requests rises.
    Load(load::Latency),
}

impl Plot {
    /// Those that the report has the figures for.
    pub fn all(report: &Report) -> impl Iterator<Item = Self> {
        let curves = tradeoff::drawn(report).map(Self::Tradeoff).chain(load::drawn(report).map(Self::Load));
        curves.chain(bars::drawn(report).map(Self::Bars))
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Bars(metric) => metric.title(),
            Self::Tradeoff(cost) => cost.title(),
            Self::Load(latency) => latency.title,
        }
    }

    pub fn file(self) -> String {
        let name = match self {
            Self::Bars(metric) => metric.name(),
            Self::Tradeoff(cost) => cost.name(),
            Self::Load(latency) => latency.name,
        };
        format!("{FOLDER}/{name}.svg")
    }

    pub fn draw(self, report: &Report) -> Result<String> {
        let titles = [format!("{}: {}", report.experiment.name, self.title()), subtitle(report)];
        match self {
            Self::Bars(metric) => bars::draw(report, metric, titles),
            Self::Tradeoff(cost) => tradeoff::draw(report, cost, titles),
            Self::Load(latency) => load::draw(report, latency, titles),
        }
    }
}

fn subtitle(report: &Report) -> String {
    let arms = &report.experiment.arms;
    let model = arms.first().map(|arm| &arm.model).filter(|model| arms.iter().all(|arm| arm.model == **model));
    let mut setups = report.runs.iter().flat_map(|run| &run.setups);
    let device = setups.find_map(|setup| setup.resolved["device_name"].as_str());
    [model.map(String::as_str), report.stand_in_note(), device].into_iter().flatten().collect::<Vec<_>>().join("  |  ")
}
