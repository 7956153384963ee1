//! Shows a run's progress on standard error: a bar on a terminal, and a line a sample elsewhere.

use crate::console::note;
use crate::error::Stop;
use crate::evidence::Sample;
use crate::metric::Metric;
use crate::report::format::{number, plain};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}").expect("a valid template");
        Self(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear))
    }

    /// There are this many more samples to take.
    pub fn expect(&self, samples: usize) {
        self.0.inc_length(samples as u64);
    }

    pub fn doing(&self, arm: &str, what: &str) {
        self.0.set_message(plain(&format!("{arm}: {what}")));
    }

    pub fn sampled(&self, sample: &Sample) {
        self.0.inc(1);
        if self.0.is_hidden() {
            let figure = |metric: Metric| Some(format!("{} {}", number(sample.metrics.get(metric)?), metric.title()));
            let figures: Vec<_> =
                [Metric::Decode, Metric::Prefill, Metric::Ttft].into_iter().filter_map(figure).collect();
            let (done, all) = (self.0.position(), self.0.length().unwrap_or_default());
            self.say(&format!("[{done}/{all}] {}: {}", sample.arm, figures.join(", ")));
        }
    }

    pub fn stopped(&self, arm: &str, stop: &Stop, samples_left: usize) {
        self.0.dec_length(samples_left as u64);
        self.say(&format!("{arm}: {}: {stop}", if let Stop::Refused(_) = stop { "refused" } else { "failed" }));
    }

    /// Passes on the warnings of an engine's plan.
    pub fn warn_of(&self, arm: &str, plan: &serde_json::Value) {
        let warnings = plan["warnings"].as_array().into_iter().flatten().filter_map(serde_json::Value::as_str);
        warnings.for_each(|warning| self.say(&format!("{arm}: warning: {warning}")));
    }

    fn say(&self, line: &str) {
        self.0.suspend(|| note!("{}", plain(line)));
    }
}
