//! Shows a run's progress on standard error: a bar on a terminal, and a line a sample elsewhere.

use crate::console::note;
use crate::error::Stop;
use crate::evidence::Sample;
use crate::format::{number, plain};
use crate::metric::Metric;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// Without a terminal, the least time between two lines about one long job.
const PAUSE: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    last_line: Cell<Option<Instant>>,
}

impl Progress {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}").expect("a valid template");
        Self {
            bar: ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear),
            last_line: Cell::new(None),
        }
    }

    /// There are this many more samples or steps to take.
    pub fn expect(&self, samples: usize) {
        self.bar.inc_length(samples as u64);
    }

    pub fn doing(&self, arm: &str, what: &str) {
        self.bar.set_message(plain(&format!("{arm}: {what}")));
    }

    /// A long job has taken some more of its small steps.
    pub fn step(&self, steps: u64, doing: &str) {
        self.bar.inc(steps);
        self.bar.set_message(plain(doing));
        if self.bar.is_hidden() && self.last_line.get().is_none_or(|last| last.elapsed() >= PAUSE) {
            self.last_line.set(Some(Instant::now()));
            self.say(&format!("[{}/{}] {doing}", self.bar.position(), self.bar.length().unwrap_or_default()));
        }
    }

    /// Prints with the bar out of the way.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    pub fn sampled(&self, sample: &Sample) {
        self.bar.inc(1);
        if self.bar.is_hidden() {
            let figure = |metric: Metric| Some(format!("{} {}", number(sample.metrics.get(metric)?), metric.title()));
            let figures: Vec<_> =
                [Metric::Decode, Metric::Prefill, Metric::Ttft].into_iter().filter_map(figure).collect();
            let (done, all) = (self.bar.position(), self.bar.length().unwrap_or_default());
            self.say(&format!("[{done}/{all}] {}: {}", sample.arm, figures.join(", ")));
        }
    }

    pub fn stopped(&self, arm: &str, stop: &Stop, samples_left: usize) {
        self.bar.dec_length(samples_left as u64);
        self.say(&format!("{arm}: {}: {stop}", if let Stop::Refused(_) = stop { "refused" } else { "failed" }));
    }

    /// Passes on the warnings of an engine's plan.
    pub fn warn_of(&self, arm: &str, plan: &serde_json::Value) {
        let warnings = plan["warnings"].as_array().into_iter().flatten().filter_map(serde_json::Value::as_str);
        warnings.for_each(|warning| self.say(&format!("{arm}: warning: {warning}")));
    }

    fn say(&self, line: &str) {
        self.suspend(|| note!("{}", plain(line)));
    }
}
