//! Finds the arm that another is compared with, in a time that does not grow with the number of arms.

use super::arms::Grid;
use super::selector::Selector;
use crate::experiment::{Arm, Program};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};

/// The arms that one selector picks, by their settings.
struct Picked {
    /// The keys that vary and that the selector leaves alone. Then those of them that are swept, and then none.
    keys: [Vec<String>; 3],
    /// For each of these sets of keys, the arms by their values.
    arms: [HashMap<String, Vec<usize>>; 3],
}

pub struct Counterparts<'a> {
    grid: &'a Grid,
    varied: BTreeSet<&'a String>,
    has_base: bool,
    has_listed_arms: bool,
    picked: HashMap<String, Picked>,
}

impl<'a> Counterparts<'a> {
    pub fn new(grid: &'a Grid) -> Self {
        Self {
            grid,
            varied: grid.arms.iter().flat_map(|arm| arm.settings.keys()).collect(),
            has_base: grid.arms.iter().any(|arm| arm.program == Program::Base),
            has_listed_arms: grid.views.iter().any(|view| view["arm"] != grid.views[0]["arm"]),
            picked: HashMap::new(),
        }
    }

    /// The arm that `selector` picks and that is otherwise like arm `index`. A listed arm may differ in anything.
    pub fn of(&mut self, index: usize, selector: &Selector) -> Option<usize> {
        if selector.is_word("base") && self.has_base {
            return self.base(index);
        }
        let (grid, views, varied) = (self.grid, &self.grid.views, &self.varied);
        let Picked { keys, arms } =
            self.picked.entry(Value::from(selector.0.clone()).to_string()).or_insert_with(|| {
                let fixed = || varied.iter().map(|&key| key.clone()).filter(|key| !selector.0.contains_key(key));
                let keys = [fixed().collect(), fixed().filter(|key| grid.swept.contains(key)).collect(), Vec::new()];
                let picked: Vec<_> = (0..views.len()).filter(|&other| selector.matches(&views[other])).collect();
                Picked { arms: keys.each_ref().map(|keys| grouped(&picked, |other| grid.values(other, keys))), keys }
            });
        let tiers = if self.has_listed_arms { keys.len() } else { 1 };
        let near = keys.iter().zip(&*arms).take(tiers).find_map(|(keys, arms)| arms.get(&grid.values(index, keys)))?;
        let view = &views[index];
        let differences = |other: usize| keys[0].iter().filter(|&key| views[other].get(key) != view.get(key)).count();
        let is_another = |other: usize| views[other]["arm"] != view["arm"];
        let nearest = near.iter().copied().min_by_key(|&other| (differences(other), is_another(other)))?;
        (differences(nearest) == 0 || is_another(nearest)).then_some(nearest)
    }

    /// The same arm on the base build, which comes just before it.
    pub fn base(&self, index: usize) -> Option<usize> {
        index.checked_sub(1).filter(|&before| self.grid.arms[before].program == Program::Base)
    }

    pub fn with_f16(&mut self, index: usize) -> Option<usize> {
        let same = ["model", "peer", "build"].map(|key| (key.to_owned(), self.grid.views[index][key].clone()));
        self.of(index, &Selector(same.into_iter().chain([("kv".to_owned(), "f16".into())]).collect()))
    }

    /// For each arm of `among`, one with another setup that must give the same logits, for choice with its workload.
    pub fn equal_by_contract(&self, among: &[usize]) -> HashMap<usize, usize> {
        let (arms, keys) = (&self.grid.arms, ["model", "kv", "rope_scale"].map(str::to_owned));
        let contract = |index: usize| format!("{} {}", self.grid.values(index, &keys), arithmetic(&arms[index]));
        let with_workload = |index: usize| format!("{} {:?}", contract(index), arms[index].workload);
        let groups = grouped(among, contract).into_values().chain(grouped(among, with_workload).into_values());
        let mut equals = HashMap::new();
        for group in groups {
            let (first, setup) = (group[0], arms[group[0]].setup);
            if let Some(&second) = group.iter().find(|&&other| arms[other].setup != setup) {
                equals.extend(group.iter().map(|&arm| (arm, if arms[arm].setup == setup { second } else { first })));
            }
        }
        equals
    }
}

/// The kind of an arm's devices. Among unlike kinds the cuts count too, and any option may move those.
fn arithmetic(arm: &Arm) -> String {
    let device = arm.engine.get("device").and_then(Value::as_str).unwrap_or("auto");
    let kinds: BTreeSet<_> = device.split(',').filter_map(|name| name.split(':').next()).collect();
    if kinds.len() == 1 { kinds.into_iter().collect() } else { format!("setup {}", arm.setup) }
}

fn grouped(arms: &[usize], key: impl Fn(usize) -> String) -> HashMap<String, Vec<usize>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    arms.iter().for_each(|&arm| groups.entry(key(arm)).or_default().push(arm));
    groups
}

impl Grid {
    /// An arm's values of some keys, as one text.
    fn values(&self, index: usize, keys: &[String]) -> String {
        Value::from_iter(keys.iter().map(|key| self.views[index].get(key).cloned())).to_string()
    }
}
