//! Times settings on the real engine, each in a process of its own, and keeps to the time limit.

use super::race::Track;
use crate::commands::run;
use crate::console::note;
use crate::error::{BadInput, Stop, refuse};
use crate::executor::Executor;
use crate::executor::worker_client::Worker;
use crate::experiment::Workload;
use crate::format::{count, fraction, number, plain};
use crate::host::files;
use crate::manifest::{self, Builds};
use crate::metric::{Metric, Metrics};
use crate::model::Model;
use crate::programs::Programs;
use crate::report::Report;
use crate::stats::{self, Estimate};
use crate::table::{Table, shown};
use crate::workload::{self, Library, Script, Sizes};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// The shares of the time limit that one sample, and the confirmation, should take at most.
const SAMPLE_SHARE: f64 = 0.01;
const CONFIRMATION_SHARE: f64 = 0.35;

/// The fewest pairs that give an interval at 95%.
const LEAST_PAIRS: usize = 6;

/// A setting is given up once it has taken this many times as long as the defaults, and a second.
const PATIENCE: f64 = 2.5;

/// The lengths of the untimed request after each load.
const WARM_UP: [usize; 2] = [256, 32];

pub struct Trials<'a> {
    pub model: &'a Model,
    pub given: Table,
    pub workload: Workload,
    pub library: Library,
    pub scratch: &'a Path,
    pub reports: &'a Path,
    pub deadline: Instant,
    /// The seconds that there were in all.
    pub limit: f64,
    /// The text on which quality is measured, and the most that may be lost.
    pub bound: (String, f64),
    pub defaults: Defaults,
}

/// What has been seen of the defaults.
#[derive(Default)]
pub struct Defaults {
    plan: Value,
    prompt_rate: f64,
    /// The seconds of a load, of its warm-up and of a sample.
    load: f64,
    warm_up: f64,
    sample: f64,
    /// The samples that a trial takes, once the first has been timed.
    samples: usize,
}

impl Trials<'_> {
    /// The options of a trial. It leaves the user's parked conversations and expert profile alone.
    pub fn options(&self, changes: &Table) -> Table {
        let model = ("model".to_owned(), self.model.paths[0].display().to_string().into());
        let all = self.given.clone().into_iter().chain(changes.clone()).chain([model]);
        all.filter(|(key, _)| !["park_dir", "park_disk_mib", "expert_profile"].contains(&&**key)).collect()
    }

    pub fn device(&self) -> String {
        plain(&shown(&self.defaults.plan["device_name"]))
    }

    pub fn describe(&self) -> String {
        let Workload { prompt_tokens, new_tokens, turns, streams, .. } = self.workload;
        let (streams, turns) = (count(streams, "stream"), count(turns, "turn"));
        format!("{streams} of {turns}, with a first prompt of {prompt_tokens} tokens and replies of {new_tokens}")
    }

    fn seconds_left(&self) -> f64 {
        (self.deadline - Instant::now()).as_secs_f64()
    }

    fn start(&self, changes: &Table) -> Result<(Worker, Value), Stop> {
        let program = Command::new(std::env::current_exe().map_err(Stop::failed)?);
        let mut worker = Worker::start(program, &self.scratch.join("log"), self.deadline)?;
        worker.load(self.options(changes)).map(|plan| (worker, plan))
    }

    fn warm_up_script(&mut self) -> Result<Script> {
        self.library.script(self.model, &self.workload.warm_up(WARM_UP[0], WARM_UP[1]), 0)
    }

    /// Loads the defaults, and returns their plan. With `may_shorten`, it cuts the workload to fit a slow machine.
    pub fn probe(&mut self, may_shorten: bool) -> Result<Value> {
        note!("Loading the defaults");
        self.library.script(self.model, &self.workload, 0)?;
        let script = self.warm_up_script()?;
        let probed = self.start(&Table::new()).and_then(|(mut worker, plan)| {
            measure(&mut worker, &script).and_then(|_| measure(&mut worker, &script)).map(|metrics| (plan, metrics))
        });
        let (plan, metrics) = match probed {
            Ok(probed) => probed,
            Err(_) if self.seconds_left() == 0.0 => {
                refuse!("the time was up while the model loaded; raise --time-limit")
            }
            Err(Stop::Refused(why)) => refuse!("{why}"),
            Err(stop) => return Err(stop.into()),
        };
        let [prompt, decode] = [Metric::Prefill, Metric::Total].map(|rate| metrics.get(rate).unwrap_or(f64::INFINITY));
        let Workload { prompt_tokens, new_tokens, turns, turn_tokens, streams, .. } = &mut self.workload;
        let (read, generated) = (*prompt_tokens + (*turns - 1) * *turn_tokens, *turns * *new_tokens);
        let seconds = *streams as f64 * (read as f64 / prompt + generated as f64 / decode);
        let context = plan["max_context"].as_f64().unwrap_or(f64::INFINITY);
        let scale = ((SAMPLE_SHARE * self.limit).max(1.0) / seconds).min(0.9 * context / (read + generated) as f64);
        if may_shorten && scale < 1.0 {
            for length in [prompt_tokens, new_tokens, turn_tokens] {
                *length = ((*length as f64 * scale) as usize).max(8).min(*length);
            }
        }
        (self.defaults.plan, self.defaults.prompt_rate) = (plan.clone(), prompt);
        Ok(plan)
    }

    /// The rounds of the confirmation, and the samples of each load.
    fn confirmation(&self) -> (usize, usize) {
        let affordable = CONFIRMATION_SHARE * self.limit / (2.0 * self.trial_seconds(self.defaults.samples));
        let rounds = (affordable as usize).clamp(2, 10);
        (rounds, self.defaults.samples.max(LEAST_PAIRS.div_ceil(rounds)))
    }

    fn trial_seconds(&self, samples: usize) -> f64 {
        self.defaults.load + self.defaults.warm_up + samples as f64 * self.defaults.sample
    }

    /// Runs the defaults beside the changed setting as a manifest with these further keys, and keeps its report.
    fn compare(&self, name: &str, changes: &Table, keys: Value) -> Result<Report> {
        let mut engine = self.options(&Table::new());
        engine.remove("model");
        let tuned: Table = [("name".to_owned(), "tuned".into())].into_iter().chain(changes.clone()).collect();
        let mut all = json!({
            "name": name, "model": self.given["model"], "engine": engine, "arm": [{ "name": "defaults" }, tuned],
        });
        for (key, value) in keys.as_object().into_iter().flatten() {
            all[key] = value.clone();
        }
        let (folder, path) = (self.reports.join(name), self.reports.join(format!("{name}.toml")));
        files::write(&path, toml::to_string(&all)?)?;
        let request = manifest::Request { manifest: path, ..Default::default() };
        let (experiment, mut programs) = (manifest::load(&request, Builds::Head)?, Programs::default());
        programs.add_build("head", &std::env::current_exe()?)?;
        let arms = experiment.shard(0, 1);
        run::execute(experiment, arms, &programs, &folder, false, false)
    }

    /// The time of a setting over that of the defaults, on prompts that the search has not seen.
    pub fn confirm(&self, changes: &Table) -> Result<Estimate> {
        note!("Confirming the winner on fresh prompts");
        let (rounds, samples) = self.confirmation();
        let Value::Object(mut workload) = json!(Workload { seed: 1, ..self.workload.clone() }) else {
            unreachable!("a workload is a table")
        };
        workload.retain(|key, value| *value != json!(Workload::default())[key]);
        let is_exact = ["kv", "device"].iter().all(|key| !changes.contains_key(*key));
        let oracle = json!({ "kind": "invariance", "prompts": 1, "prompt_tokens": 16, "new_tokens": 4 });
        let keys = json!({
            "repeats": rounds * samples, "samples_per_load": samples, "workload": workload,
            "warmup_prompt_tokens": WARM_UP[0], "warmup_new_tokens": WARM_UP[1],
            "oracle": Vec::from_iter(is_exact.then_some(oracle)),
        });
        let report = self.compare("confirmation", changes, keys)?;
        anyhow::ensure!(report.assessment.failures.is_empty(), "{}", report.assessment.failures.join("; "));
        let [tuned, defaults] = ["tuned", "defaults"].map(|arm| report.runs[0].values(arm, Metric::Elapsed));
        let pairs: Vec<_> = tuned.into_iter().zip(defaults).collect();
        stats::paired_ratio(&pairs, crate::assess::LEVEL).context("the confirmation was refused")
    }
}

fn measure(worker: &mut Worker, script: &Script) -> Result<Metrics, Stop> {
    workload::measure(worker, script, Sizes::default(), |_| String::new()).map(|sample| sample.metrics)
}

impl Track for Trials<'_> {
    fn time(&mut self, changes: &Table, round: usize) -> Result<Result<f64, String>> {
        let (start, is_default, is_first) = (Instant::now(), changes.is_empty(), self.defaults.sample == 0.0);
        let (warm_up, mut limit) = (self.warm_up_script()?, self.deadline);
        let mut attempt = || -> Result<f64, Stop> {
            let (mut worker, _) = self.start(changes)?;
            let loaded = Instant::now();
            if !is_default {
                let usual = self.trial_seconds(self.defaults.samples) - self.defaults.load;
                limit = limit.min(loaded + Duration::from_secs_f64(1.0 + PATIENCE * usual));
                worker.set_deadline(limit);
            }
            measure(&mut worker, &warm_up)?;
            let (warm, mut times) = (Instant::now(), Vec::new());
            while times.len() < self.defaults.samples.max(1) {
                let script = self.library.script(self.model, &self.workload, round * 8 + times.len());
                times.push(measure(&mut worker, &script.map_err(Stop::failed)?)?.get(Metric::Elapsed).unwrap_or(0.0));
                if is_first && times.len() == 1 {
                    // Where samples are cheap beside a load, a trial takes several.
                    self.defaults.samples =
                        (((loaded - start).as_secs_f64().max(1.0) / times[0] / 2.0) as usize).clamp(1, 4);
                }
            }
            let ended = Instant::now();
            drop(worker);
            if is_default {
                (self.defaults.load, self.defaults.warm_up) =
                    ((loaded - start + ended.elapsed()).as_secs_f64(), (warm - loaded).as_secs_f64());
                self.defaults.sample = (ended - warm).as_secs_f64() / times.len() as f64;
            }
            Ok(stats::mean(times).unwrap_or_default())
        };
        let time = attempt();
        if is_first && (self.seconds_left() == 0.0 || time.is_ok() && self.trials_left() < 1.0) {
            let least = (20.0 * start.elapsed().as_secs_f64()).max(2.0 * self.limit);
            refuse!("the time limit leaves no room for a search on this machine; give --time-limit {least:.0} or more");
        }
        let time = match time {
            Err(Stop::Refused(why)) if is_default => return Err(BadInput(why).into()),
            Err(_) if Instant::now() >= limit => Err("given up as far slower".to_owned()),
            time => time.map_err(|stop| stop.to_string()),
        };
        let name = if is_default { "the defaults".to_owned() } else { super::race::name(changes) };
        let outcome = time.as_ref().map_or_else(|why| plain(why), |seconds| format!("{} s", number(*seconds)));
        note!("[{:.0}/{:.0} s] round {}, {name}: {outcome}", self.limit - self.seconds_left(), self.limit, round + 1);
        Ok(time)
    }

    fn trials_left(&self) -> f64 {
        let (rounds, samples) = self.confirmation();
        (self.seconds_left() - 2.2 * rounds as f64 * self.trial_seconds(samples))
            / self.trial_seconds(self.defaults.samples)
    }

    fn vet(&mut self, changes: &Table) -> Result<Result<Option<String>, String>> {
        let Some(kv) = changes.get("kv").map(shown) else { return Ok(Ok(None)) };
        let (text, most) = &self.bound;
        let length = self.defaults.plan["max_context"].as_u64().unwrap_or(u64::MAX).min(512) as usize;
        // Scoring a position takes longer than reading it.
        let window = length as f64 * (2.0 / self.defaults.prompt_rate + 0.002);
        let prompts = ((0.02 * self.limit / window) as usize).clamp(2, 16);
        if 2.0 * (self.defaults.load + prompts as f64 * window)
            > self.trials_left() * self.trial_seconds(self.defaults.samples)
        {
            return Ok(Err("no time was left to check its quality".to_owned()));
        }
        note!("Measuring what {kv} loses");
        let oracle = json!({ "kind": "quality", "file": text, "prompts": prompts, "prompt_tokens": length });
        let keys = json!({ "repeats": 1, "workload": { "prompt_tokens": 8, "new_tokens": 2 }, "oracle": [oracle] });
        let report = self.compare(&format!("quality-{kv}"), changes, keys)?;
        let kl = report.assessment.results.last().and_then(|result| result.figures.get(&Metric::KlMean)?.interval);
        Ok(match kl.map(|interval| interval.high) {
            Some(kl) if kl <= *most => Ok(Some(format!("its mean KL is at most {}", fraction(kl)))),
            Some(kl) => Err(format!("its mean KL may be {}, above --max-kl {most}", fraction(kl))),
            None => Err("its quality could not be measured".to_owned()),
        })
    }
}
