//! Expands `[[arm]]`, `[sweep]`, `[[peer]]` and the builds of a gate into every combination.

use super::selector::{Selector, listed};
use super::source::{Source, join};
use super::{Builds, Manifest, defaults};
use crate::error::{BadInput, refuse};
use crate::experiment::{Arm, Peer, Program, Workload};
use crate::table::{Table, shown};
use anyhow::Result;
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use strata_runtime::Options;

/// The value of the `peer` key in our own arms.
pub const OURS: &str = "strata";

const MOST_ARMS: usize = 4096;

/// The keys of `[engine]` and of `[workload]`, with their defaults.
static ENGINE: LazyLock<Table> = LazyLock::new(defaults::<Options>);
static WORKLOAD: LazyLock<Table> = LazyLock::new(defaults::<Workload>);

/// Where a key that arms may vary belongs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Model,
    Engine,
    Workload,
}

impl Section {
    pub fn of(key: &str) -> Option<Self> {
        match key {
            "model" => Some(Self::Model),
            _ if WORKLOAD.contains_key(key) => Some(Self::Workload),
            _ => ENGINE.contains_key(key).then_some(Self::Engine),
        }
    }

    pub fn keys() -> impl Iterator<Item = String> {
        ENGINE.keys().chain(WORKLOAD.keys()).cloned().chain(["model".to_owned()])
    }
}

/// The arms, before rules tie them to each other.
pub struct Grid {
    pub arms: Vec<Arm>,
    /// For each arm, every setting that a selector can ask about, defaults included.
    pub views: Vec<Table>,
    /// The keys whose values every listed arm is combined with.
    pub swept: Vec<String>,
    /// The baseline that holds when the manifest names none.
    pub baseline: Selector,
}

impl Grid {
    pub fn keep(&mut self, filter: &Selector) -> Result<()> {
        if !self.views.iter().any(|view| filter.matches(view)) {
            let names: Vec<_> = self.arms.iter().map(|arm| arm.name.as_str()).collect();
            refuse!("--only matches no arm. The arms are:\n  {}", names.join("\n  "));
        }
        let pairs = self.arms.drain(..).zip(self.views.drain(..));
        (self.arms, self.views) = pairs.filter(|(_, view)| filter.matches(view)).unzip();
        Ok(())
    }
}

/// A combination on its way to being an arm.
#[derive(Clone, Default)]
struct Draft {
    label: Option<String>,
    words: Vec<String>,
    varied: Table,
    env: Table,
}

impl Draft {
    fn with(&self, key: &str, value: Value) -> Self {
        self.with_shortened(key, value, "")
    }

    /// The name leaves out `start`, which every value of the key has.
    fn with_shortened(&self, key: &str, value: Value, start: &str) -> Self {
        let mut draft = self.clone();
        draft.words.push(format!("{key}={}", shown(&value).replacen(start, "", 1)));
        draft.varied.insert(key.to_owned(), value);
        draft
    }
}

/// Checks one varied setting, and gives it its usual spelling.
pub fn setting(source: &Source, path: &str, key: &str, value: &Value) -> Result<Value, BadInput> {
    match Section::of(key) {
        Some(Section::Model) => source.accepted::<Manifest>(path, key, value),
        Some(Section::Workload) => source.accepted::<Workload>(path, key, value),
        Some(Section::Engine) => {
            let value = source.accepted::<Options>(path, key, value)?;
            let options = serde_json::from_value::<Options>(Value::from_iter([(key, value.clone())]));
            let spelt = options.and_then(serde_json::to_value).ok().and_then(|table| table.get(key).cloned());
            Ok(spelt.filter(|spelt| !spelt.is_null()).unwrap_or(value))
        }
        None => Err(source.unknown_key(path, key, Section::keys().collect::<Vec<_>>().iter().map(String::as_str))),
    }
}

fn listed_arms(manifest: &Manifest, source: &Source, baseline: &mut Table) -> Result<Vec<Draft>, BadInput> {
    let own_setting = |path: &str, key: &str, value: &Value| {
        if manifest.sweep.contains_key(key) {
            return Err(source.error(path, format!("`{key}` is also in [sweep]; keep it in one place")));
        }
        setting(source, path, key, value)
    };
    let (mut drafts, mut has_baseline) = (Vec::new(), false);
    for (index, table) in manifest.arm.iter().enumerate() {
        let (mut draft, mut is_baseline) = (Draft::default(), index == 0);
        for (key, value) in table {
            let path = join(&join("arm", index), key);
            match (key.as_str(), value) {
                ("name", _) => draft.label = Some(shown(value)),
                ("baseline", Value::Bool(false)) => {}
                ("baseline", Value::Bool(true)) if !has_baseline => (is_baseline, has_baseline) = (true, true),
                ("baseline", _) => return Err(source.error(&path, "one arm, and no more, may say `baseline = true`")),
                ("env", Value::Object(env)) => draft.env = env.clone(),
                ("engine" | "workload", Value::Object(inner)) => {
                    for (key, value) in inner {
                        draft = draft.with(key, own_setting(&join(&path, key), key, value)?);
                    }
                }
                _ => draft = draft.with(key, own_setting(&path, key, value)?),
            }
        }
        let words = std::mem::take(&mut draft.words).join(" ");
        let label = draft.label.get_or_insert(if words.is_empty() { "default".to_owned() } else { words });
        if is_baseline {
            baseline.insert("arm".to_owned(), label.as_str().into());
        }
        draft.words.push(label.clone());
        drafts.push(draft);
    }
    Ok(if drafts.is_empty() { vec![Draft::default()] } else { drafts })
}

/// The folder that all of these paths are in, with its separator.
fn common_folder(paths: &[Value]) -> &str {
    let first = paths[0].as_str().filter(|model| super::is_path("model", model)).unwrap_or_default();
    let mut folders = first.rmatch_indices(std::path::is_separator).map(|(at, _)| &first[..=at]);
    folders.find(|folder| paths.iter().all(|path| shown(path).starts_with(folder))).unwrap_or_default()
}

pub fn expand(manifest: &Manifest, source: &Source, peers: &[(Peer, Selector)], builds: Builds) -> Result<Grid> {
    let mut baseline = Table::new();
    let mut drafts = listed_arms(manifest, source, &mut baseline)?;
    let mut first_workload = Table::new();
    for (key, values) in &manifest.sweep {
        let path = join("sweep", key);
        let values = listed(values).iter().enumerate().map(|(at, value)| setting(source, &join(&path, at), key, value));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        if values.is_empty() || drafts.len() * values.len() > MOST_ARMS {
            let problem = format!("`{key}` needs at least one value, and a sweep at most {MOST_ARMS} arms");
            return Err(source.error(&path, problem).into());
        }
        match Section::of(key) {
            Some(Section::Engine) if values.len() > 1 => baseline.insert(key.clone(), values[0].clone()),
            _ => first_workload.insert(key.clone(), values[0].clone()),
        };
        let start = if source.is_from(&path, "--model") { common_folder(&values) } else { "" };
        let with = |draft: &Draft, value: &Value| draft.with_shortened(key, value.clone(), start);
        drafts = drafts.iter().flat_map(|draft| values.iter().map(move |value| with(draft, value))).collect();
    }
    if let (Some((peer, _)), Builds::Head) = (peers.first(), builds) {
        baseline = Table::from_iter([("peer".to_owned(), peer.name.as_str().into())]);
    }

    let mut common = source.checked::<Workload>("workload", &manifest.workload)?;
    for (key, value) in source.checked::<Options>("engine", &manifest.engine)? {
        common.insert(key.clone(), setting(source, &join("engine", &key), &key, &value)?);
    }
    common.extend(manifest.model.iter().map(|model| ("model".to_owned(), model.as_str().into())));

    let baseline = Selector(if baseline.is_empty() { first_workload } else { baseline });
    let swept = manifest.sweep.keys().cloned().chain(["peer", "build"].map(str::to_owned)).collect();
    let mut grid = Grid { arms: Vec::new(), views: Vec::new(), swept, baseline };
    let (mut names, mut setups) = (HashSet::new(), HashMap::new());
    for draft in &drafts {
        let programs = match builds {
            Builds::Head if peers.is_empty() => vec![(draft.clone(), Program::Head)],
            Builds::Head => {
                let (_, view) = arm(manifest, source, &common, draft, Program::Head)?;
                let running = peers.iter().filter(|(_, arms)| arms.matches(&view)).map(|(peer, _)| &peer.name);
                let theirs =
                    running.map(|name| (draft.with("peer", name.as_str().into()), Program::Peer(name.clone())));
                [(draft.with("peer", OURS.into()), Program::Head)].into_iter().chain(theirs).collect()
            }
            _ => [("base", Program::Base), ("head", Program::Head)]
                .map(|(build, program)| (draft.with("build", build.into()), program))
                .into(),
        };
        for (draft, program) in programs {
            let (mut arm, view) = arm(manifest, source, &common, &draft, program)?;
            if !names.insert(arm.name.clone()) {
                let place = if manifest.arm.is_empty() { "sweep" } else { "arm" };
                return Err(source.error(place, format!("two arms are named `{}`", arm.name)).into());
            }
            arm.setup = *setups.entry(arm.load()).or_insert(grid.arms.len());
            grid.arms.push(arm);
            grid.views.push(view);
        }
    }
    Ok(grid)
}

fn arm(manifest: &Manifest, source: &Source, common: &Table, draft: &Draft, program: Program) -> Result<(Arm, Table)> {
    let name = if draft.words.is_empty() { "default".to_owned() } else { draft.words.join(" ") };
    let mut given = common.clone();
    given.extend(draft.varied.clone());
    let part = |known: &Table| Table::from_iter(given.clone().into_iter().filter(|(key, _)| known.contains_key(key)));
    let Some(model) = given.get("model").map(shown) else {
        refuse!("{}", source.error("", "no model: add `model = \"...\"` at the top, or pass --model"));
    };
    let workload: Workload = source.typed("workload", &part(&WORKLOAD))?;
    if let Err((key, problem)) = workload.check() {
        let table = if manifest.sweep.contains_key(key) { "sweep" } else { "workload" };
        refuse!("{}", source.error(&join(table, key), format!("in arm `{name}`: {problem}")));
    }
    let arm = Arm {
        settings: draft.varied.clone(),
        stand_in: manifest.stand_in.unwrap_or(false) || model.starts_with("synth:"),
        engine: part(&ENGINE).into_iter().filter(|(key, _)| key != "model").collect(),
        env: manifest.env.iter().chain(&draft.env).map(|(key, value)| (key.clone(), shown(value))).collect(),
        model,
        workload,
        program,
        name,
        ..Arm::default()
    };
    let mut view = ENGINE.clone();
    view.extend(WORKLOAD.clone());
    view.extend([("peer", OURS), ("build", "head")].map(|(key, value)| (key.to_owned(), value.into())));
    view.extend(given);
    view.insert("arm".to_owned(), draft.label.as_deref().unwrap_or_default().into());
    Ok((arm, view))
}
