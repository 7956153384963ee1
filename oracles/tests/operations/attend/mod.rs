//! Attend.

mod pages;
mod shape;

pub use shape::*;

use crate::bounds::{HALF, SAME_INT8, SINGLE, judge, times};
use crate::model::Model;
use crate::pair::{Pair, one_step};
use crate::pass::{Pass, conversations, wanderings};
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, at, pool};
use strata_gguf::Rng;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;
use strata_oracles::pages::{Page, Side};
use strata_oracles::{Bound, Errors, identical};

pub fn add(suite: &mut Suite) {
    families(&mut suite.heavy());
    for kv in KvFormat::ALL {
        // The slower instruction sets differ from the fastest in nothing that grows with the length.
        if suite.target.is_foremost() {
            suite.add(format!("attend::real::262144_keys::{kv}"), move |target| longest(target, kv));
        }
        if suite.target != Target::PORTABLE {
            suite.add(format!("attend::8192_keys::{kv}"), move |target| far(target, REAL, kv, 8192 - 2, 4));
        }
        for (name, shape) in [("real", REAL), ("9_3_64", PLAIN), ("4_2_128", SMALL)] {
            suite.both(format!("attend::{name}::{kv}"), move |target, kind| {
                short(target, &conversations(kind), shape, kv)
            });
        }
        suite.both(format!("attend::pages::{kv}"), move |target, kind| pages::check(target, kind, kv));
    }
    let others = [
        ("real::24_4_256", Shape { heads: 24, cache: CacheSpec::full(4, 256), ..REAL }),
        ("2_2_64", Shape { heads: 2, cache: CacheSpec::full(2, 64), turn: Turn::adjacent(8), normed: true, ..PLAIN }),
    ];
    for (name, shape) in others {
        suite.both(format!("attend::{name}::f16"), move |target, kind| {
            short(target, &conversations(kind), shape, KvFormat::F16)
        });
    }
    variants(suite);
}

fn variants(suite: &mut Suite) {
    // All instruction sets share the bookkeeping, so the slower ones take only a format that has two encodings.
    let one = &[KvFormat::K8V4];
    let (formats, f16): (&[_], &[_]) = match suite.target {
        target if target.is_foremost() => (&KvFormat::ALL, &[KvFormat::F16]),
        Target::PORTABLE => (&[], &[]),
        _ => (one, &[]),
    };
    let of_128 = Shape { sees: Sees::Pooled { pool: pool::LARGEST, kept: None }, ..POOLED };
    let window = |size| Shape { cache: CacheSpec { cells: Cells::Window(size), ..WINDOW.cache }, ..WINDOW };
    let variants = [
        ("blocks", BLOCKS, formats),
        ("window", WINDOW, formats),
        ("wide", WIDE, formats),
        ("latent", LATENT, formats),
        ("decoupled", DECOUPLED, formats),
        ("sinks", Shape { sinks: true, ..PLAIN }, f16),
        ("pooled", POOLED, formats),
        ("pooled_by_128", of_128, formats),
        ("window_of_keys", Shape { sees: Sees::All, ..POOLED }, one),
        ("keys", Shape { heads: 6, cache: keys(2, 128, Cells::Every), sees: Sees::All, gated: true, ..POOLED }, f16),
        ("window_beyond_a_chunk", Shape { sinks: true, ..window(133) }, f16),
        ("window_that_fills_a_page", window(PAGE_CELLS - RingSpec::SPARE), f16),
        ("window_just_over_a_page", window(PAGE_CELLS - RingSpec::SPARE + 1), f16),
        ("blocks_of_2", Shape { sees: Sees::Blocks { size: 2, kept: 45 }, ..PLAIN }, f16),
        ("blocks_of_64", Shape { sees: Sees::Blocks { size: 64, kept: 1 }, ..PLAIN }, f16),
    ];
    for (name, shape, formats) in variants {
        for &kv in formats {
            suite
                .both(format!("attend::{name}::{kv}"), move |target, kind| short(target, &wanderings(kind), shape, kv));
        }
    }
    // An overlap would reach back into the pages that the test makes.
    let pool = pool::Shape { group: 4, ..pool::LARGEST };
    let long = [
        ("blocks", Shape { sees: Sees::Blocks { size: 4, kept: 150 }, ..BLOCKS }),
        ("pooled", Shape { sees: Sees::Pooled { pool, kept: None }, ..POOLED }),
    ];
    // The GPU's pieces have several steps from 4,096 cells on, and in the dense kernels from 16,384.
    let pooled = Shape { sees: Sees::Pooled { pool: pool::Shape { group: 2, ..pool }, kept: None }, ..POOLED };
    for (name, shape, start) in
        [("wide", WIDE, 4349), ("decoupled", DECOUPLED, 4349), ("pooled", pooled, 8701), ("9_3_64", PLAIN, 17_405)]
    {
        for &kv in f16 {
            suite.add(format!("attend::{name}::at_{start}"), move |target| far(target, shape, kv, start, 9));
        }
    }
    for (name, shape) in long {
        for &kv in f16 {
            suite.add(format!("attend::{name}::at_4093"), move |target| far(target, shape, kv, 4093, 9));
        }
    }
}

/// Each model's shape, where its window or its selection becomes full, and far into its context.
fn families(suite: &mut Suite) {
    let blocks = Sees::Blocks { size: 4, kept: 512 };
    let window = CacheSpec { cells: Cells::Window(1024), ..CacheSpec::full(8, 256) };
    let deepseek4 = |group, kept| {
        let pool = pool::Shape { width: 512, group, turn: Turn::last_64(512), ..pool::LARGEST };
        Shape {
            heads: 64,
            cache: keys(1, 512, Cells::Window(128)),
            turn: pool.turn,
            sees: Sees::Pooled { pool, kept },
            ..POOLED
        }
    };
    let lfm2moe = Shape { heads: 32, cache: CacheSpec::full(8, 64), gated: false, ..REAL };
    let families = [
        ("qwen4exp", Shape { heads: 24, sees: blocks, ..REAL }, [2046, 262_144 - 19]),
        ("lfm2moe", lfm2moe, [60, 32_760]),
        ("gemma4_window", Shape { heads: 16, cache: window, turn: Turn::halves(128), ..WINDOW }, [1020, 5000]),
        ("gemma4_global", Shape { heads: 16, cache: CacheSpec::full(2, 512), ..WIDE }, [60, 32_760]),
        ("deepseek4_window", Shape { sees: Sees::All, ..deepseek4(4, None) }, [123, 5000]),
        ("deepseek4_by_4", deepseek4(4, Some(512)), [2046, (1 << 20) - 19]),
        ("deepseek4_by_128", deepseek4(128, None), [123, (1 << 20) - 19]),
        ("glm5", Shape { heads: 64, sees: blocks, ..LATENT }, [2046, 131_070]),
        (
            "deepseek2",
            Shape { heads: 20, cache: CacheSpec { width: 512, ..DECOUPLED.cache }, ..DECOUPLED },
            [60, 32_760],
        ),
    ];
    for (name, shape, [near, distant]) in families {
        for (kv, start) in
            [(KvFormat::F16, near), (KvFormat::F16, distant), (KvFormat::Q8_0, near), (KvFormat::Q4_0, distant)]
        {
            suite.add(format!("attend::real::{name}::at_{start}::{kv}"), move |target| {
                far(target, shape, kv, start, 19)
            });
        }
    }
}

/// A pair, and the errors of its results.
struct Trial<'a> {
    pair: Pair<'a>,
    errors: Errors,
}

impl<'a> Trial<'a> {
    fn new(target: Target, pair: Pair<'a>, kv: KvFormat, context: usize) -> Self {
        // The error of a sum grows with the root of its length.
        let sums = times(3.0 * (context as f64 / 4096.0).sqrt().max(1.0), SINGLE);
        let mut bound = match target {
            Target::Cuda | Target::Vulkan(_) | Target::TestDevice => times(2.0, HALF),
            Target::Cpu(_) if kv == KvFormat::Q8_0 => Bound { worst: SAME_INT8.worst, ..sums },
            Target::Cpu(_) => sums,
        };
        // A window is in no page, so the interpreter attends over cells of its own, of which a few may be a step away.
        let window = pair.model.program.caches.iter().find(|cache| matches!(cache.cells, Cells::Window(_)));
        if let Some((keys, values)) = window.map(|cache| cache.encodings(kv)) {
            bound.worst = bound.worst.max(one_step(values.unwrap_or(keys)).worst);
        }
        Self { pair, errors: Errors::new(bound) }
    }

    /// Runs and compares a pass, and gives the backend's result.
    fn run(&mut self, pass: &Pass) -> Outcome<Vec<f32>> {
        let (stage, out) = (self.pair.model.stage, self.pair.model.results[0]);
        self.pair.run(stage, pass)?;
        let rows = self.pair.backend.read(out)?;
        at(pass, self.errors.add(&rows, self.pair.interpreter.read(out)))?;
        Ok(rows)
    }

    fn finish(self) -> Outcome {
        self.pair.finish()?;
        judge(&self.errors)
    }
}

fn short(target: Target, passes: &[Pass], shape: Shape, kv: KvFormat) -> Outcome {
    let model = shape.model();
    let mut trial = Trial::new(target, Pair::poisoned(target, &model, kv)?, kv, 0);
    passes.iter().try_for_each(|pass| trial.run(pass).map(drop))?;
    trial.finish()
}

/// Starts a trial whose slot 0 has `count` positions of the test's own making, and room for `context`.
///
/// Most are in quiet pages, each repeated over one sixteenth of the length and each with a mean value of its own, so
/// that a lost stretch moves every result. The rest are loud: in each head, a few of their keys weigh as much as all
/// quiet ones together.
fn filled(target: Target, model: &Model, kv: KvFormat, count: usize, context: usize) -> Outcome<Trial<'_>> {
    let mut pair = Pair::open(target, model, &Setup::with_context(kv, context))?;
    let mut rng = Rng::new(count as u64);
    let mut page = |loudness: f32, positions: usize| {
        let mean = Rng::new(rng.next_u64());
        pair.page(positions, &mut |side, place| match side {
            Side::Key | Side::Rotary => loudness * rng.normal(),
            Side::Value => mean.fork(place as u64).normal() + rng.normal(),
        })
    };
    let (whole, loud) = (count / PAGE_CELLS, (count as f32).ln() / 7.0);
    let mut pages: Vec<Page> = Vec::new();
    if whole > 1 {
        let quiet: Vec<Page> = (0..16).map(|_| page(0.4, PAGE_CELLS)).collect();
        pages.extend((0..whole).map(|index| quiet[index * 16 / whole].clone()));
        let edges = [0, 1, whole / 4, whole / 2, whole / 2 + 1, whole - 1];
        for index in edges.into_iter().chain((1..11).map(|i| i * whole / 11)) {
            pages[index] = page(loud, PAGE_CELLS);
        }
    }
    pages.push(page(loud, count % PAGE_CELLS));
    pair.load(0, pages, context)?;
    Ok(Trial::new(target, pair, kv, context))
}

/// A window and a prompt from `start`, which lies just before a place where a backend may split its work differently.
fn far(target: Target, shape: Shape, kv: KvFormat, start: usize, rows: usize) -> Outcome {
    // Windows and rings cannot be loaded, so a stage that only stores cells takes the last positions before the start.
    let (mut model, mut stored) = (shape.model(), None);
    if let Cells::Window(size) = shape.cache.cells {
        let mut stage = model.program[model.stage].clone();
        for op in stage.layers.iter_mut().flatten() {
            if let Op::Attend(op) = op {
                op.out = None;
            }
        }
        stored = Some((model.program.add_stage(stage), start.saturating_sub(size + 128) / 128 * 128));
    }
    let mut trial = filled(target, &model, kv, stored.map_or(start, |(_, first)| first), start + rows)?;
    if let Some((stage, first)) = stored {
        (first..start)
            .step_by(384)
            .try_for_each(|at| trial.pair.run(stage, &Pass::prompt(0, at, 384.min(start - at))))?;
    }

    let window = trial.run(&Pass::decode(&[(0, start, rows.min(MAX_WINDOW))]))?;
    let mut singly = Vec::new();
    for row in 0..rows.min(MAX_WINDOW) {
        let with_a_mate = [(0, start + row, 1), (1, 0, 3)];
        let rows = model.run(&mut *trial.pair.backend, &[Pass::decode(&with_a_mate[..1 + row % 2])])?;
        singly.extend(&rows[..model.width()]);
    }
    at("row by row, against one window", identical(&singly, &window, model.width()))?;
    let read = model.run(&mut *trial.pair.backend, &[Pass::prompt(0, start, rows.min(MAX_WINDOW))])?;
    at("read, against decoded", identical(&read, &window, model.width()))?;
    trial.run(&Pass::prompt(0, start, rows).wrong_from(0))?;
    trial.finish()
}

fn longest(target: Target, kv: KvFormat) -> Outcome {
    const KEYS: usize = 262_144;
    let model = REAL.model();
    let mut trial = filled(target, &model, kv, KEYS - 3, KEYS)?;
    let read = trial.run(&Pass::prompt(0, KEYS - 3, 3))?;
    let decoded = trial.run(&Pass::decode(&[(0, KEYS - 1, 1)]))?;
    at("read, against decoded", identical(&read[2 * model.width()..], &decoded, model.width()))?;
    trial.finish()
}
