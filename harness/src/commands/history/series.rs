//! Sorts runs into series: one for each machine, arm and metric, with a point for each commit.

use crate::experiment::Program;
use crate::metric::{Better, Figures, Metric};
use crate::report::Report;
use crate::revisions::git;
use crate::stats::{self, steps};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

/// The least change of a level that is marked, where there is noise and where there is none.
const LEAST_STEP: f64 = 0.02;
const LEAST_EXACT_STEP: f64 = 0.005;

/// They describe a run's surroundings, so a step in them is no commit's doing.
const CONDITIONS: [Metric; 2] = [Metric::PageCache, Metric::OtherLoad];

/// What makes arms of two runs the same: the machine, the name, and the model's hash with all the settings.
type Key = (String, String, String);

struct Visit {
    /// The commit, or else the program's hash or version.
    build: String,
    is_dirty: bool,
    started: String,
    figures: Figures,
}

#[derive(Default)]
pub struct History {
    arms: BTreeMap<Key, (String, Vec<Visit>)>,
    /// A run counts once, although it is also in a merged report, a comparison or a copy.
    seen: HashSet<String>,
}

/// One arm on one machine.
pub struct Group {
    pub machine: String,
    pub name: String,
    pub settings: String,
    pub series: Vec<Series>,
}

pub struct Series {
    pub metric: Metric,
    pub points: Vec<Point>,
    pub steps: Vec<Step>,
}

/// One commit: the median of its runs' figures, and the range of their intervals.
pub struct Point {
    pub label: String,
    pub value: f64,
    pub range: [f64; 2],
}

/// A new level, from the point `at` on.
pub struct Step {
    pub at: usize,
    pub before: f64,
    pub after: f64,
}

impl Step {
    pub fn ratio(&self) -> Option<f64> {
        Some(self.after / self.before).filter(|ratio| ratio.is_finite())
    }

    pub fn is_better(&self, metric: Metric) -> bool {
        (self.after > self.before) == (metric.better() == Better::Higher)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Repository,
    /// By the start of each commit's first run.
    Time,
}

impl History {
    pub fn add(&mut self, report: &Report) {
        for result in report.assessment.results.iter().filter(|result| result.samples > 0) {
            let Some((arm, run)) = report.experiment.arm(&result.arm).zip(report.run_of(&result.arm)) else { continue };
            let (provenance, program) = (&run.provenance, if arm.program == Program::Base { "base" } else { "head" });
            let is_ours = !matches!(arm.program, Program::Peer(_));
            let Some(build) = provenance.programs.get(program).filter(|_| is_ours) else { continue };
            let first = run.samples_of(&arm.name).next();
            if !self.seen.insert(serde_json::json!([provenance.started, first]).to_string()) {
                continue;
            }
            // An arm is the same in a gate, beside a peer and alone.
            let is_own = |word: &&str| !["build=base", "build=head", "peer=strata"].contains(word);
            let name = arm.name.split(' ').filter(is_own).collect::<Vec<_>>().join(" ");
            let name = format!("{}: {}", report.experiment.name, if name.is_empty() { "default" } else { &name });
            let digest = provenance.models.get(&arm.model).map_or("", |model| &model.digest);
            let (engine, device) = (BTreeMap::from_iter(&arm.engine), run.setup(arm.setup).map_or("", |it| &it.device));
            let identity = format!("{digest} {device} {engine:?} {:?} {:?}", arm.env, arm.workload);
            let note = if arm.stand_in { " (stand-in: seeded weights, not a trained model)" } else { "" };
            let options = engine.iter().map(|(key, value)| format!(", {key}={}", crate::table::shown(value)));
            let lengths = format!("{} + {} tokens", arm.workload.prompt_tokens, arm.workload.new_tokens);
            let settings = format!("{}{note} on {device}, {lengths}{}", arm.model, options.collect::<String>());
            let visit = Visit {
                build: build.commit.as_ref().or(build.sha256.as_ref()).unwrap_or(&build.version).clone(),
                is_dirty: build.dirty == Some(true),
                started: provenance.started.clone(),
                figures: result.figures.clone(),
            };
            self.arms
                .entry((provenance.machine.to_string(), name, identity))
                .or_insert((settings, Vec::new()))
                .1
                .push(visit);
        }
    }

    /// With no `wanted` metrics, it has all.
    pub fn into_groups(self, wanted: &BTreeSet<Metric>) -> (Vec<Group>, Order) {
        let log = git(&["rev-list", "--all", "--topo-order", "--reverse"]).unwrap_or_default();
        let places: HashMap<_, _> = log.lines().zip(0usize..).collect();
        let is_placed = |visit: &Visit| places.contains_key(&*visit.build);
        let is_known = self.arms.values().all(|(_, visits)| visits.iter().all(is_placed));
        let mut groups = Vec::new();
        for ((machine, name, _), (settings, mut visits)) in self.arms {
            visits.sort_by(|a, b| a.started.cmp(&b.started));
            if visits.iter().all(is_placed) {
                visits.sort_by_key(|visit| (places[&*visit.build], visit.is_dirty));
            }
            let (mut commits, mut known) = (Vec::<Vec<&Visit>>::new(), HashMap::new());
            for visit in &visits {
                let at = *known.entry((&visit.build, visit.is_dirty)).or_insert(commits.len());
                commits.resize_with(commits.len().max(at + 1), Vec::new);
                commits[at].push(visit);
            }
            let metrics = Metric::ALL.iter().filter(|metric| wanted.is_empty() || wanted.contains(metric));
            let series: Vec<_> = metrics.filter_map(|&metric| Series::new(metric, &commits)).collect();
            groups.extend((!series.is_empty()).then_some(Group { machine, name, settings, series }));
        }
        (groups, if is_known { Order::Repository } else { Order::Time })
    }
}

impl Series {
    fn new(metric: Metric, commits: &[Vec<&Visit>]) -> Option<Self> {
        let point = |visits: &Vec<&Visit>| {
            let figures = || visits.iter().filter_map(|visit| visit.figures.get(&metric));
            let ends =
                || figures().flat_map(|it| it.interval.map_or([it.value; 2], |interval| [interval.low, interval.high]));
            Some(Point {
                label: format!("{:.8}{}", visits[0].build, if visits[0].is_dirty { "+" } else { "" }),
                value: stats::median(figures().map(|figure| figure.value))?,
                range: [ends().reduce(f64::min)?, ends().reduce(f64::max)?],
            })
        };
        let points: Vec<_> = commits.iter().filter_map(point).collect();
        let values: Vec<_> = points.iter().map(|point| point.value).collect();
        let steps = if CONDITIONS.contains(&metric) { Vec::new() } else { find_steps(metric, &values) };
        (!points.is_empty()).then_some(Self { metric, points, steps })
    }
}

fn find_steps(metric: Metric, values: &[f64]) -> Vec<Step> {
    let changes: Vec<_> = (1..values.len()).filter(|&at| values[at] != values[at - 1]).collect();
    // A count that mostly stays the same has no noise, so even its latest change is one.
    let is_exact = !metric.is_noisy() && 2 * changes.len() <= values.len();
    let scale = stats::mean(values.iter().map(|value| value.abs())).unwrap_or(0.0).max(f64::MIN_POSITIVE);
    let starts = if is_exact { changes } else { steps::change_points(values, LEAST_STEP / 8.0 * scale) };
    let ends = [&[0], &starts[..], &[values.len()]].concat();
    let level = |from: usize, to: usize| stats::median(values[from..to].iter().copied()).unwrap_or_default();
    let steps = ends.windows(3).map(|ends| Step {
        at: ends[1],
        before: level(ends[0], ends[1]),
        after: level(ends[1], ends[2]),
    });
    let least = if is_exact { LEAST_EXACT_STEP } else { LEAST_STEP };
    steps.filter(|step| step.ratio().is_none_or(|ratio| (ratio - 1.0).abs() >= least)).collect()
}
