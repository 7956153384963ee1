//! Ties baselines, `[[oracle]]` and `[[gate]]` tables to the arms that they compare.

use super::arms::Grid;
use super::counterparts::Counterparts;
use super::selector::Selector;
use super::source::{Source, join};
use super::{Builds, Manifest, selector};
use crate::error::BadInput;
use crate::experiment::{Against, Bound, Check, Experiment, Kind, Limits, Oracle, Program};
use crate::metric::Metric;
use crate::table::Table;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

/// The change that `gate` and `compare` take for none, unless a `[[gate]]` says otherwise.
pub const TOLERANCE: f64 = 0.05;

/// The arms that a rule covers, and whom they answer to.
#[derive(Default)]
struct Scope {
    arms: Selector,
    against: Option<Selector>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Gate {
    metric: Option<Metric>,
    min: Option<f64>,
    max: Option<f64>,
    min_ratio: Option<f64>,
    max_ratio: Option<f64>,
    tolerance: Option<f64>,
}

pub struct Rules {
    baseline: Selector,
    /// Each oracle, its scope, and the arms for which it is required.
    oracles: Vec<(Oracle, Scope, Option<Selector>)>,
    gates: Vec<(Metric, Limits, Scope)>,
    tolerances: BTreeMap<Metric, f64>,
}

struct Reader<'a> {
    source: &'a Source,
    grid: &'a Grid,
    /// A selector that picks nothing is a mistake, unless the command line has changed the arms.
    must_match: bool,
}

impl Reader<'_> {
    fn selector(&self, path: &str, value: Option<Value>) -> Result<Option<Selector>, BadInput> {
        let Some(mut selector) = selector(self.source, path, value.as_ref())? else { return Ok(None) };
        let known = &self.grid.views[0];
        if let Some(key) = selector.0.keys().find(|key| !known.contains_key(*key)) {
            return Err(self.source.unknown_key(path, key, known.keys().map(String::as_str)));
        }
        let is_word = selector.is_word("base") || selector.is_word("reference");
        let is_loose = path.ends_with("required") || selector.0.contains_key("peer") || selector.largest().is_some();
        if self.must_match && !is_word && !is_loose && !self.grid.views.iter().any(|view| selector.matches(view)) {
            let names: Vec<_> = self.grid.arms.iter().map(|arm| arm.name.as_str()).collect();
            let problem = format!("{} matches no arm; the arms are: {}", Value::from(selector.0), names.join("; "));
            return Err(self.source.error(path, problem));
        }
        Ok(Some(selector))
    }

    fn scope(&self, path: &str, table: &mut Table) -> Result<Scope, BadInput> {
        let arms = self.selector(&join(path, "arms"), table.remove("arms"))?.unwrap_or_default();
        Ok(Scope { arms, against: self.selector(&join(path, "against"), table.remove("against"))? })
    }

    /// Names an unknown key among all that the table may have, which are more than the fields of its type.
    fn check_keys(&self, path: &str, table: &Table, known: &[&str]) -> Result<(), BadInput> {
        let known = || known.iter().copied().chain(["arms", "against"]);
        match table.keys().find(|key| known().all(|known| known != *key)) {
            Some(key) => Err(self.source.unknown_key(&join(path, key), key, known())),
            None => Ok(()),
        }
    }

    fn oracle(&self, path: &str, mut table: Table) -> Result<(Oracle, Scope, Option<Selector>), BadInput> {
        let Some(kind) = table.get("kind") else {
            return Err(self
                .source
                .error(path, "an oracle needs a `kind`: truth, reference, exact, invariance, quality or task"));
        };
        let kind = self.source.typed::<Oracle>(path, &Table::from_iter([("kind".to_owned(), kind.clone())]))?.kind;
        self.check_keys(path, &table, &[vec!["kind", "required"], kind.keys()].concat())?;
        let scope = self.scope(path, &mut table)?;
        let required = match table.remove("required") {
            Some(Value::Bool(required)) => required.then(Selector::default),
            arms => self.selector(&join(path, "required"), arms)?,
        };
        if kind == Kind::Reference {
            table.entry("new_tokens").or_insert(crate::oracle::record::NEW_TOKENS.into());
        }
        let oracle: Oracle = self.source.typed(path, &table)?;
        oracle.check().map_err(|problem| self.source.error(path, problem))?;
        let recorded = scope.against.as_ref().map(|against| against.is_word("reference"));
        if matches!(
            (kind, recorded),
            (Kind::Truth, Some(_))
                | (Kind::Reference, Some(false))
                | (Kind::Invariance | Kind::Quality | Kind::Task, Some(true))
        ) {
            return Err(self.source.error(&join(path, "against"), format!("the {kind} oracle cannot answer to this")));
        }
        Ok((oracle, scope, required))
    }

    /// A gate's metric, limits, tolerance and scope.
    fn gate(&self, path: &str, mut table: Table) -> Result<(Metric, Limits, Option<f64>, Scope), BadInput> {
        self.check_keys(path, &table, &["metric", "min", "max", "min_ratio", "max_ratio", "tolerance"])?;
        let scope = self.scope(path, &mut table)?;
        let Gate { metric, min, max, min_ratio, max_ratio, tolerance } = self.source.typed(path, &table)?;
        let limits = Limits { min, max, min_ratio, max_ratio };
        let Some(metric) = metric.filter(|_| limits != Limits::default() || tolerance.is_some()) else {
            let problem = "a gate needs a `metric`, and `min`, `max`, `min_ratio`, `max_ratio` or `tolerance`";
            return Err(self.source.error(path, problem));
        };
        let (key, problem) = if tolerance.is_some_and(|tolerance| !(0.0..1.0).contains(&tolerance)) {
            ("tolerance", "a tolerance is a share, such as 0.05 or \"5%\"")
        } else if tolerance.is_some() && scope.arms != Selector::default() {
            ("arms", "a `tolerance` holds for every arm, so give it a [[gate]] without `arms`")
        } else if scope.against.is_some() && !limits.is_relative() {
            ("against", "`against` needs `min_ratio` or `max_ratio`")
        } else {
            return Ok((metric, limits, tolerance, scope));
        };
        Err(self.source.error(&join(path, key), problem))
    }
}

/// An oracle with a list of files is an oracle for each.
fn for_each_file(table: &Table) -> Vec<Table> {
    let with = |file: &Value| table.clone().into_iter().chain([("file".to_owned(), file.clone())]).collect();
    match table.get("file") {
        Some(Value::Array(files)) if !files.is_empty() => files.iter().map(with).collect(),
        _ => vec![table.clone()],
    }
}

impl Rules {
    pub fn read(
        manifest: &Manifest,
        source: &Source,
        grid: &Grid,
        must_match: bool,
        builds: Builds,
    ) -> Result<Self, BadInput> {
        let reader = Reader { source, grid, must_match };
        let baseline = reader.selector("baseline", manifest.baseline.clone())?.unwrap_or(grid.baseline.clone());
        let mut rules = Self { baseline, oracles: Vec::new(), gates: Vec::new(), tolerances: BTreeMap::new() };
        for (index, table) in manifest.oracle.iter().enumerate() {
            for table in for_each_file(table) {
                rules.oracles.push(reader.oracle(&join("oracle", index), table)?);
            }
        }
        let on_base = |scope: &Scope| scope.against.as_ref().is_some_and(|against| against.is_word("base"));
        let holds_tokens = |(oracle, scope, _): &(Oracle, Scope, _)| oracle.kind != Kind::Task && on_base(scope);
        match builds {
            Builds::BaseWithSameTokens if !rules.oracles.iter().any(holds_tokens) => {
                let scope = Scope { against: Selector::try_from(Value::from("base")).ok(), ..Scope::default() };
                rules.oracles.push((Oracle { kind: Kind::Exact, ..Oracle::default() }, scope, None));
            }
            Builds::BaseWithSameTokens => {}
            Builds::BaseWithAnyTokens => rules.oracles.retain(|rule| !holds_tokens(rule)),
            Builds::Head => rules.oracles.retain(|(_, scope, _)| !on_base(scope)),
        }
        for (index, table) in manifest.gate.iter().enumerate() {
            let (metric, limits, tolerance, scope) = reader.gate(&join("gate", index), table.clone())?;
            rules.tolerances.extend(tolerance.map(|tolerance| (metric, tolerance)));
            if limits != Limits::default() && (builds != Builds::Head || !on_base(&scope)) {
                rules.gates.push((metric, limits, scope));
            }
        }
        if rules.tolerances.is_empty() {
            rules.tolerances.extend([(Metric::Decode, TOLERANCE), (Metric::Prefill, TOLERANCE)]);
        }
        Ok(rules)
    }

    /// Puts this model into the selectors that ask for the largest, and returns whether there are any.
    pub fn name_the_largest(&mut self, model: &str) -> bool {
        let (scopes, required): (Vec<_>, Vec<_>) =
            self.oracles.iter_mut().map(|(_, scope, required)| (scope, required)).unzip();
        let scopes = scopes.into_iter().chain(self.gates.iter_mut().map(|(.., scope)| scope));
        let selectors = scopes.flat_map(|scope| scope.against.iter_mut().chain([&mut scope.arms]));
        let selectors = selectors.chain(required.into_iter().flatten()).chain([&mut self.baseline]);
        let asking: Vec<_> = selectors.filter_map(Selector::largest).collect();
        let asks = !asking.is_empty();
        asking.into_iter().for_each(|value| *value = model.into());
        asks
    }

    /// Fills in the experiment's arms, checks and bounds.
    pub fn bind(self, grid: Grid, experiment: &mut Experiment) {
        let mut counterparts = Counterparts::new(&grid);
        let name = |index: Option<usize>| index.map(|index| grid.arms[index].name.clone());
        let ours = |scope: &Scope| {
            let picked = (0..grid.arms.len()).filter(|&index| scope.arms.matches(&grid.views[index]));
            picked.filter(|&index| grid.arms[index].program == Program::Head).collect::<Vec<_>>()
        };
        for (number, (oracle, scope, required)) in self.oracles.iter().enumerate() {
            let arms = ours(scope);
            let equals = counterparts.equal_by_contract(if oracle.kind == Kind::Invariance { &arms } else { &[] });
            for index in arms {
                let other = |other| name(other).map_or(Against::Absent, Against::Arm);
                let against = match (&scope.against, oracle.kind) {
                    (Some(against), _) if against.is_word("reference") => Against::Recording,
                    (Some(against), _) => other(counterparts.of(index, against)),
                    (None, Kind::Reference | Kind::Exact) => Against::Recording,
                    (None, Kind::Truth) => Against::Truth,
                    (None, Kind::Invariance) => other(equals.get(&index).copied()),
                    (None, Kind::Quality) => other(counterparts.with_f16(index)),
                    (None, Kind::Task) => other(counterparts.base(index).or(counterparts.of(index, &self.baseline))),
                };
                let arm = grid.arms[index].name.clone();
                let required = required.as_ref().is_some_and(|required| required.matches(&grid.views[index]));
                if against != Against::Arm(arm.clone()) {
                    experiment.checks.push(Check { oracle: number, arm, against, required });
                } else if oracle.only_measures() || oracle.kind == Kind::Task {
                    // Its perplexity or accuracy is worth having, even if no arm answers to it.
                    experiment.checks.push(Check { oracle: number, arm, against: Against::Absent, required: false });
                }
            }
        }
        for (metric, limits, scope) in &self.gates {
            for index in ours(scope) {
                let other = counterparts.of(index, scope.against.as_ref().unwrap_or(&self.baseline));
                let against = name(other.filter(|_| limits.is_relative()));
                // An arm is not held to a ratio with itself.
                let limits =
                    if other == Some(index) { Limits { min_ratio: None, max_ratio: None, ..*limits } } else { *limits };
                if limits != Limits::default() {
                    experiment.bounds.push(Bound {
                        metric: *metric,
                        arm: grid.arms[index].name.clone(),
                        against,
                        limits,
                    });
                }
            }
        }
        for (index, arm) in grid.arms.iter().enumerate() {
            let mut arm = arm.clone();
            arm.baseline = name(counterparts.of(index, &self.baseline).filter(|&other| other != index));
            arm.base = name(counterparts.base(index));
            experiment.arms.push(arm);
        }
        experiment.oracles = self.oracles.into_iter().map(|(oracle, ..)| oracle).collect();
        experiment.tolerances = self.tolerances;
    }
}
