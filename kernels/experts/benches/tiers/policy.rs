//! Hit rates of the VRAM tier beside those of a cache that evicts the least recently used, and the time of a decision.

use crate::{Result, write_model};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use strata_experts::{Split, Store, StoreOptions};
use strata_gguf::Rng;
use strata_ops::experts::ExpertTable;

/// Steps that run before hits are counted.
const WARM_UP: usize = 128;

/// The most promotions between two steps, for each layer.
const PROMOTIONS: usize = 1;

/// The experts of each layer of each step.
type Trace = Vec<Vec<Vec<usize>>>;

/// Routing as in the full-size seeded models: a score is a constant, a topic that drifts, and noise.
fn simulate() -> Trace {
    const DRIFT: f32 = 0.97;
    let mut rng = Rng::new(1);
    let mut layers: Vec<Vec<_>> = (0..40).map(|_| (0..256).map(|_| (rng.normal(), rng.normal())).collect()).collect();
    let mut route = |layer: &mut Vec<(f32, f32)>| {
        let mut scores = Vec::new();
        for (index, (fixed, topic)) in layer.iter_mut().enumerate() {
            *topic = DRIFT * *topic + (1.0 - DRIFT * DRIFT).sqrt() * rng.normal();
            scores.push((0.5 * *fixed + 1.1 * *topic + rng.normal(), index));
        }
        scores.select_nth_unstable_by(8, |a, b| b.0.total_cmp(&a.0));
        scores[..8].iter().map(|&(_, index)| index).collect()
    };
    (0..2048).map(|_| layers.iter_mut().map(&mut route).collect()).collect()
}

/// A line for each step, with commas between layers and spaces between experts.
fn parse(text: &str) -> Result<Trace> {
    let layer = |layer: &str| layer.split_whitespace().map(|index| Ok(index.parse()?)).collect();
    text.lines().map(|line| line.split(',').map(layer).collect()).collect()
}

fn lru_rate(trace: &Trace, table: &ExpertTable, slots: usize) -> f64 {
    let (mut last_use, mut by_age) = (vec![None; table.total()], BTreeMap::new());
    let (mut now, mut hits, mut lookups) = (0, 0, 0);
    for (step, layers) in trace.iter().enumerate() {
        for (layer, used) in layers.iter().enumerate() {
            for key in used.iter().map(|index| layer * table.per_layer + index) {
                now += 1;
                let hit = last_use[key].replace(now).is_some_and(|then| by_age.remove(&then).is_some());
                by_age.insert(now, key);
                hits += u32::from(hit && step >= WARM_UP);
                lookups += u32::from(step >= WARM_UP);
            }
            while by_age.len() > slots {
                by_age.pop_first();
            }
        }
    }
    f64::from(hits) / f64::from(lookups)
}

/// Prints the hit rate, and the time of a layer's decision or, if the CPU takes all, of a step's promotions.
fn print_rate(trace: &Trace, table: &ExpertTable, vram_slots: usize, cpu_takes_all: bool) -> Result {
    let options = StoreOptions { vram_slots, ram_slots: table.total(), ..Default::default() };
    let (mut store, mut split) = (Store::open(table, &options)?, Split::fixed(cpu_takes_all.into()));
    let (mut warm, mut times) = (store.counters(), Vec::<Duration>::new());
    for (step, layers) in trace.iter().enumerate() {
        if step == WARM_UP {
            warm = store.counters();
        }
        let mut start = Instant::now();
        for (layer, used) in layers.iter().enumerate() {
            store.resolve_misses(layer, used, &mut split)?;
        }
        if cpu_takes_all {
            start = Instant::now();
            store.promoted();
            store.promotions(PROMOTIONS * layers.len());
        }
        times.push(start.elapsed() / if cpu_takes_all { 1 } else { layers.len() as u32 });
    }
    times.sort_unstable();
    let end = store.counters();
    let rate = 100.0 * (end.hits - warm.hits) as f64 / (end.lookups - warm.lookups) as f64;
    let copies = (end.replacements - warm.replacements) as f64 / (trace.len() - WARM_UP) as f64;
    print!(" | {rate:.1}%, {copies:.0} copies a step, {:.1?}", times[times.len() / 2]);
    Ok(())
}

pub fn report(path: Option<&Path>) -> Result {
    let trace = path.map_or_else(|| Ok(simulate()), |path| parse(&std::fs::read_to_string(path)?))?;
    let last = trace.iter().flatten().flatten().max().filter(|_| trace.len() > WARM_UP);
    let per_layer = last.ok_or_else(|| format!("a trace needs more than {WARM_UP} steps"))? + 1;
    let folder = tempfile::tempdir()?;
    let layers = trace.iter().map(Vec::len).max().unwrap_or(0);
    let table = write_model(&folder.path().join("experts.gguf"), layers, [256, 1, per_layer])?;
    println!("resident | LRU | misses admitted, time a layer | misses on the CPU, time of a step's promotions");
    for percent in [17, 36, 56] {
        let slots = table.total() * percent / 100;
        print!("{percent}% | {:.1}%", 100.0 * lru_rate(&trace, &table, slots));
        print_rate(&trace, &table, slots, false)?;
        print_rate(&trace, &table, slots, true)?;
        println!();
    }
    Ok(())
}
