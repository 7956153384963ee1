//! Runs arms in rounds, one child at a time, so that drift falls on all of them alike.

use crate::assess::{self, Change};
use crate::error::{Stop, refuse};
use crate::evidence::{Entry, Observation, Sample};
use crate::executor::Executor;
use crate::experiment::{Against, Arm, Experiment, Kind, Program};
use crate::footprint::Footprint;
use crate::journal::Journal;
use crate::metric::{Fold, Metric, Metrics};
use crate::model::{Model, Models};
use crate::oracle::Observer;
use crate::oracle::reference::References;
use crate::programs::Programs;
use crate::progress::Progress;
use crate::table::is_on_cpu;
use crate::workload::{self, Library, Script, Sizes};
use anyhow::Result;
use serde::Deserialize;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

/// The further profiles of each side of a slowdown.
const PROFILES: usize = 4;

pub struct Runner<'a, 'j> {
    pub experiment: &'a Experiment,
    pub models: &'a Models,
    pub programs: &'a Programs,
    pub references: &'a References,
    pub library: Library,
    pub journal: &'j mut Journal<'a>,
    pub progress: Progress,
    /// Whether each arm has one more sample, with its kernels timed.
    pub profile: bool,
}

/// A program that is up and warm.
struct Loaded<'a> {
    executor: Box<dyn Executor + 'a>,
    model: &'a Model,
    sizes: Sizes,
    /// The figures of the load itself, which go with each arm's first sample.
    metrics: Metrics,
    footprint: Footprint,
}

/// One thing to do for an arm while it is loaded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Sample(usize),
    /// Before the oracles, which leave the caches of two builds in different states.
    Profile,
    Oracle(usize),
}

/// What the oracles ask of the arms.
#[derive(Default)]
struct Duties<'a> {
    /// The oracles that judge each arm, or compare another with it.
    oracles: HashMap<&'a str, BTreeSet<usize>>,
    /// For a setup that is scored against the distributions of others, the longest chain of those that must come first.
    depths: HashMap<usize, usize>,
}

impl<'a> Duties<'a> {
    fn new(experiment: &'a Experiment) -> Self {
        let (mut duties, mut scored) = (Self::default(), Vec::new());
        let setup = |name: &String| experiment.arm(name).map(|arm| arm.setup);
        for check in &experiment.checks {
            let (oracle, other) = (&experiment.oracles[check.oracle], check.against.arm());
            if check.against != Against::Absent || oracle.only_measures() || oracle.kind == Kind::Task {
                for arm in other.into_iter().chain([&check.arm]) {
                    duties.oracles.entry(arm).or_default().insert(check.oracle);
                }
            }
            scored.extend(setup(&check.arm).zip(other.filter(|_| oracle.kind == Kind::Quality).and_then(setup)));
        }
        // Each oracle adds at most one link to a chain.
        for (own, other) in experiment.oracles.iter().flat_map(|_| &scored) {
            duties.depths.insert(*own, duties.depth(*own).max(duties.depth(*other) + 1));
        }
        duties
    }

    fn depth(&self, setup: usize) -> usize {
        self.depths.get(&setup).copied().unwrap_or(0)
    }
}

impl Loaded<'_> {
    fn measure(&mut self, script: &Script) -> Result<Sample, Stop> {
        workload::measure(&mut *self.executor, script, self.sizes, |tokens| self.model.tokenizer.decode(tokens))
    }
}

impl<'a> Runner<'a, '_> {
    pub fn run(mut self) -> Result<()> {
        let (schedule, duties) = (self.experiment.schedule, Duties::new(self.experiment));
        let arms: Vec<_> = self.experiment.arms.iter().filter(|arm| self.journal.run.covers(&arm.name)).collect();
        self.progress.expect((arms.len() * schedule.repeats).saturating_sub(self.journal.run.samples.len()));
        for (round, first) in (0..schedule.repeats).step_by(schedule.samples_per_load).enumerate() {
            self.round(&duties, round, &arms, first..schedule.repeats.min(first + schedule.samples_per_load))?;
        }
        self.until_sure(&duties, &arms)?;
        self.explain()
    }

    /// Gives more rounds to the arms of a gate's inconclusive comparisons, up to each of its looks in turn.
    fn until_sure(&mut self, duties: &Duties, arms: &[&'a Arm]) -> Result<()> {
        let (looks, per_load) = (self.experiment.schedule.looks(), self.experiment.schedule.samples_per_load);
        for rounds in looks.windows(2).map(|pair| pair[0]..pair[1]) {
            // A run that is resumed does not judge between two looks.
            let begun = self.journal.run.samples.iter().filter(|sample| sample.repeat >= rounds.start * per_load);
            let mut unsure: HashSet<_> = begun.map(|sample| sample.arm.clone()).collect();
            unsure.extend(assess::unsettled(&assess::comparisons(self.experiment, &self.journal.run)).cloned());
            let arms: Vec<_> = arms.iter().copied().filter(|arm| unsure.contains(&arm.name)).collect();
            if arms.is_empty() {
                break;
            }
            self.progress.expect(arms.len() * rounds.len() * per_load);
            for round in rounds {
                self.round(duties, round, &arms, round * per_load..(round + 1) * per_load)?;
            }
        }
        Ok(())
    }

    /// Profiles both sides of each slowdown a few more times, so that the report can name what slowed.
    fn explain(&mut self) -> Result<()> {
        let mut slower = assess::comparisons(self.experiment, &self.journal.run);
        slower.retain(|comparison| comparison.change == Change::Regressed && comparison.metric.fold() == Fold::Timed);
        let names: BTreeSet<_> = slower.iter().flat_map(|slower| [&slower.arm, &slower.against]).collect();
        for name in std::iter::repeat_n(&names, PROFILES).flatten() {
            if let Some(arm) = self.experiment.arm(name).filter(|_| !self.journal.run.stops.contains_key(*name)) {
                self.load(&[(Task::Profile, arm)])?;
            }
        }
        Ok(())
    }

    fn round(&mut self, duties: &Duties, round: usize, arms: &[&'a Arm], repeats: Range<usize>) -> Result<()> {
        let (mut loads, mut places) = (Vec::<Vec<&Arm>>::new(), HashMap::new());
        for &arm in arms {
            match *places.entry((arm.setup, arm.workload.page_cache)).or_insert(loads.len()) {
                at if at < loads.len() && self.experiment.schedule.share_loads => loads[at].push(arm),
                _ => loads.push(vec![arm]),
            }
        }
        if round == 0 {
            loads.sort_by_key(|load| duties.depth(load[0].setup));
        } else if round % 2 == 1 {
            // Going back and forth gives no arm the advantage of always coming first.
            loads.reverse();
        }
        for load in loads {
            // An arm that stops takes the process with it, and the others get a new one.
            while let tasks @ [_, ..] = &self.tasks(duties, &load, repeats.clone())[..] {
                self.load(tasks)?;
            }
        }
        Ok(())
    }

    /// What is left to do for the arms of one load. Samples come first, so that nothing else disturbs them.
    fn tasks(&self, duties: &Duties, load: &[&'a Arm], repeats: Range<usize>) -> Vec<(Task, &'a Arm)> {
        let (run, mut tasks, mut asked) = (&self.journal.run, Vec::new(), HashSet::new());
        for &arm in load.iter().filter(|arm| !run.stops.contains_key(&arm.name)) {
            let missing =
                repeats.clone().filter(|&repeat| run.samples_of(&arm.name).all(|sample| sample.repeat != repeat));
            tasks.extend(missing.map(|repeat| (Task::Sample(repeat), arm)));
            for &oracle in duties.oracles.get(&*arm.name).into_iter().flatten() {
                if run.finding(oracle, arm.setup).is_none() && asked.insert(oracle) {
                    tasks.push((Task::Oracle(oracle), arm));
                }
            }
            let is_peer = matches!(arm.program, Program::Peer(_));
            if self.profile && !is_peer && !run.profiles.contains_key(&arm.name) {
                tasks.push((Task::Profile, arm));
            }
        }
        tasks.sort_by_key(|(task, _)| *task);
        tasks
    }

    /// Does the tasks in one process, up to the first that stops its arm.
    fn load(&mut self, tasks: &[(Task, &'a Arm)]) -> Result<()> {
        let (start, first) = (Instant::now(), tasks[0].1);
        let limit = Duration::from_secs_f64(self.experiment.schedule.time_limit_s);
        self.progress.doing(&first.name, "loading");
        let samples = tasks.iter().filter(|(task, _)| matches!(task, Task::Sample(_))).count();
        let mut loaded = match self.bring_up(first, samples, limit)? {
            Ok(loaded) => loaded,
            Err(stop) => return self.stop(first, stop),
        };
        let (loading, mut spent) = (start.elapsed(), HashMap::new());
        for &(task, arm) in tasks {
            let (start, is_first) = (Instant::now(), !spent.contains_key(&arm.name));
            let spent = spent.entry(&arm.name).or_insert(loading);
            loaded.executor.set_deadline(start + limit.saturating_sub(*spent));
            match self.perform(task, arm, &mut loaded, is_first)? {
                Ok(entry) => self.journal.add(entry)?,
                Err(stop) => return self.stop(arm, stop),
            }
            *spent += start.elapsed();
        }
        if let Some(worker) = loaded.executor.as_worker().filter(|_| first.saves_on_exit()) {
            worker.close();
        }
        Ok(())
    }

    fn stop(&mut self, arm: &Arm, stop: Stop) -> Result<()> {
        let left = self.experiment.schedule.repeats.saturating_sub(self.journal.run.samples_of(&arm.name).count());
        self.journal.add(Entry::Stop(arm.name.clone(), stop.clone()))?;
        self.progress.stopped(&arm.name, &stop, left);
        Ok(())
    }

    /// The outer error ends the whole run, and the inner one the arm.
    fn bring_up(&mut self, arm: &Arm, samples: usize, limit: Duration) -> Result<Result<Loaded<'a>, Stop>> {
        let (schedule, model) = (self.experiment.schedule, &self.models[&arm.model]);
        if !model.is_still(&self.journal.run.provenance.models[&arm.model])? {
            refuse!("{} changed during the run; put it back and use --resume, or start over with --force", arm.model);
        }
        let warm_up = arm.workload.warm_up(schedule.warmup_prompt_tokens, schedule.warmup_new_tokens);
        let warm_up = self.library.script(model, &warm_up, 0)?;
        let attempt = || {
            let mut metrics = Metrics::default();
            metrics.set(Metric::PageCache, model.prepare_cache(arm.workload.page_cache)?);
            let start = Instant::now();
            let (executor, setup) =
                self.programs.start(self.experiment, arm, model, &self.journal.log(), start + limit)?;
            let ready = executor.child().map(|_| start.elapsed().as_secs_f64());
            let sizes = Sizes::deserialize(&setup.resolved).unwrap_or_default();
            let mut loaded = Loaded { executor, model, sizes, metrics, footprint: Footprint::new(samples) };
            let wait = loaded.measure(&warm_up)?.metrics.get(Metric::Ttft);
            loaded.metrics.set(Metric::Load, ready);
            loaded.metrics.set(Metric::FirstToken, ready.zip(wait).map(|(ready, wait)| ready + wait / 1e3));
            Ok((loaded, setup))
        };
        match attempt() {
            Ok((loaded, setup)) if self.journal.run.setup(arm.setup).is_none() => {
                self.progress.warn_of(&arm.name, &setup.resolved);
                self.journal.add(Entry::Setup(setup)).map(|()| Ok(loaded))
            }
            other => Ok(other.map(|(loaded, _)| loaded)),
        }
    }

    fn perform(&mut self, task: Task, arm: &Arm, loaded: &mut Loaded, is_first: bool) -> Result<Result<Entry, Stop>> {
        let not_ours = || Stop::failed("only our own engine can do this");
        Ok(match task {
            Task::Sample(repeat) => {
                self.progress.doing(&arm.name, &format!("repeat {}", repeat + 1));
                let script = self.library.script(loaded.model, &arm.workload, repeat)?;
                loaded.measure(&script).map(|sample| {
                    let mut sample = Sample { arm: arm.name.clone(), repeat, ..sample };
                    let metrics = &mut sample.metrics;
                    metrics.extend(&loaded.executor.child().map(|child| child.monitor.read()).unwrap_or_default());
                    loaded.footprint.complete(metrics);
                    if is_first {
                        metrics.extend(&loaded.metrics);
                    }
                    self.progress.sampled(&sample);
                    Entry::Sample(sample)
                })
            }
            Task::Oracle(oracle) => {
                self.progress.doing(&arm.name, &format!("{} oracle", self.experiment.oracles[oracle].kind));
                let Some(worker) = loaded.executor.as_worker() else { return Ok(Err(not_ours())) };
                let mut observer = Observer {
                    experiment: self.experiment,
                    arm,
                    model: loaded.model,
                    worker,
                    on_cpu: self.journal.run.setup(arm.setup).is_some_and(|setup| is_on_cpu(&setup.device)),
                    references: self.references,
                    library: &mut self.library,
                    progress: &self.progress,
                    scratch: &self.journal.scratch(),
                };
                observer
                    .observe(oracle)
                    .map(|finding| Entry::Observation(Observation { oracle, setup: arm.setup, finding }))
            }
            Task::Profile => {
                self.progress.doing(&arm.name, "profile");
                let script = self.library.script(loaded.model, &arm.workload, self.experiment.schedule.max_repeats)?;
                let switch = |loaded: &mut Loaded, on| loaded.executor.as_worker().ok_or_else(not_ours)?.profile(on);
                let timed =
                    switch(loaded, true).and_then(|_| loaded.measure(&script)).and_then(|_| switch(loaded, false));
                timed.map(|profile| Entry::Profile(arm.name.clone(), profile.with_counts()))
            }
        })
    }
}
