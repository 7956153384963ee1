//! Select. A cell on the edge may be kept or not, so a selection answers to the interpreter's scores.

use crate::attend::Turn;
use crate::model::Model;
use crate::pair::Pair;
use crate::pass::{Pass, long_wanderings};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::weights::coarse;
use crate::{Outcome, Suite, at, ensure, pool};
use strata_gguf::Rng;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;

/// How far a dropped cell may outscore a kept one, as a share of the root mean square of a row's scores. Queries in
/// f16 move a score by about 2e-4.
const MARGIN: f64 = 2e-3;

#[derive(Clone, Copy)]
pub struct Shape {
    pub pool: pool::Shape,
    pub heads: usize,
    pub normed: bool,
    pub weighted: bool,
    pub kept: usize,
}

pub const PLAIN: Shape = Shape { pool: pool::MEAN, heads: 4, normed: true, weighted: false, kept: 5 };

pub const WEIGHTED: Shape = Shape { pool: pool::OVERLAPPING, heads: 9, normed: false, weighted: true, kept: 5 };

pub const UNTURNED: Shape = Shape { pool: pool::LAYER_NORMED, ..WEIGHTED };

const PAIRS: Shape = Shape {
    pool: pool::Shape { width: 64, group: 2, normed: false, turn: Turn::NONE, ..pool::MEAN },
    heads: 2,
    kept: 37,
    ..WEIGHTED
};

pub fn add(suite: &mut Suite) {
    for (name, shape, kv) in
        [("plain", PLAIN, KvFormat::F16), ("plain", PLAIN, KvFormat::F32), ("weighted", WEIGHTED, KvFormat::Q8_0)]
    {
        suite.both(format!("select::{name}::{kv}"), move |target, kind| short(target, kind, &shape.model(), kv));
    }
    suite.both("select::ties", |target, kind| short(target, kind, &ties(), KvFormat::F16));
    suite.add("select::5000_cells", |target| far(target, PAIRS, 10_000, 9));
    // An overlap would reach back into the pages that the test makes.
    let deepseek4 = Shape { pool: pool::Shape { overlap: false, ..pool::OVERLAPPING }, heads: 64, ..WEIGHTED };
    for (name, shape) in [("qwen4exp", PLAIN), ("deepseek4", deepseek4), ("glm5", Shape { heads: 32, ..UNTURNED })] {
        let shape = Shape { kept: 512, ..shape };
        for (start, rows) in [(2044, 140), (65_532, 70), ((1 << 20) - 12, 12)] {
            suite
                .heavy()
                .add(format!("select::real::{name}::at_{start}"), move |target| far(target, shape, start, rows));
        }
    }
}

impl Shape {
    /// Adds the operation after the one that fills its index, and gives the selection.
    pub fn push(&self, sketch: &mut Sketch) -> Buffer {
        let cache = self.pool.push(sketch);
        self.push_over(sketch, cache)
    }

    fn push_over(&self, sketch: &mut Sketch, cache: Cache) -> Buffer {
        let (Self { heads, pool, .. }, out) = (*self, sketch.program.stream(self.kept));
        let (q, q_norm) = (sketch.operand(heads * pool.width), self.normed.then(|| sketch.weights.norm(pool.width)));
        // Weights have either sign, and some rows have only zeros.
        let weight = |index: usize, rng: &mut Rng| coarse(rng) * f32::from(index / heads % 11 != 3);
        let weights = self.weighted.then(|| sketch.operand_of(heads, weight));
        sketch.push(Op::Select(Box::new(Select { q, q_norm, rope: pool.turn.rope(), weights, cache, out })));
        out
    }

    fn model(&self) -> Model {
        let mut sketch = Sketch::new();
        let out = self.push(&mut sketch);
        sketch.finish(&[out], None)
    }
}

/// There are only six different keys, and many scores are zero, of either sign.
fn ties() -> Model {
    let (mut sketch, width) = (Sketch::new(), PAIRS.pool.width);
    let values = sketch.operand_of(width, |index, _| coarse(&mut Rng::new((index % (3 * width)) as u64)));
    let cache = PAIRS.pool.push_over(&mut sketch, values);
    let out = PAIRS.push_over(&mut sketch, cache);
    sketch.finish(&[out], None)
}

/// Judges one row. Unless f16 holds its queries, a score of zero may not be one for the backend.
fn judge(selection: &[f32], scores: &[f64], exact_queries: bool) -> Outcome {
    let numbers = &selection[..selection.len().min(scores.len())];
    let is_cell = |&number: &f32| number.fract() == 0.0 && (0.0..scores.len() as f32).contains(&number);
    let sound = numbers.iter().all(is_cell) && numbers.is_sorted_by(|a, b| a < b);
    ensure(sound, || format!("{numbers:?} are not ascending cells among {}", scores.len()))?;

    let kept: Vec<usize> = numbers.iter().map(|&number| number as usize).collect();
    // Of equals, the last that is kept.
    let Some(&least) = kept.iter().rev().reduce(|a, b| if scores[*b] < scores[*a] { b } else { a }) else {
        return Ok(());
    };
    let margin = MARGIN * (scores.iter().map(|score| score * score).sum::<f64>() / scores.len() as f64).sqrt();
    let wins = |cell: usize| {
        let ties = scores[cell] == scores[least] && (exact_queries || scores[cell] != 0.0 || margin == 0.0);
        scores[cell] > scores[least] + margin || (ties && cell < least)
    };
    match (0..scores.len()).find(|&cell| wins(cell) && kept.binary_search(&cell).is_err()) {
        Some(cell) => {
            Err(format!("cell {least} is kept at {}, and not cell {cell} at {}", scores[least], scores[cell]).into())
        }
        None => Ok(()),
    }
}

fn run(pair: &mut Pair, pass: &Pass) -> Outcome {
    let (model, out) = (pair.model, pair.model.results[0]);
    let exact = model
        .program
        .ops()
        .any(|op| matches!(op, Op::Select(op) if op.q_norm.is_none() && op.rope.frequencies.is_empty()));
    pair.run(model.stage, pass)?;
    let (selections, scores) = (pair.backend.read(out)?, pair.interpreter.scores(out));
    ensure(selections.len() == scores.len() * model.width(), || format!("{pass:?} gave {} values", selections.len()))?;
    let mut rows = selections.chunks(model.width()).zip(scores).enumerate();
    rows.try_for_each(|(row, (selection, scores))| {
        at((pass, format_args!("row {row}")), judge(selection, scores, exact))
    })
}

pub fn short(target: Target, kind: BatchKind, model: &Model, kv: KvFormat) -> Outcome {
    let mut pair = Pair::poisoned(target, model, kv)?;
    long_wanderings(kind).iter().try_for_each(|pass| run(&mut pair, pass))?;
    pair.finish()
}

/// Rows from `start`, where a group begins. Before them 64 pages come again and again, so that equal scores lie all
/// over the length, and a few pages have louder keys of their own.
fn far(target: Target, shape: Shape, start: usize, rows: usize) -> Outcome {
    let model = shape.model();
    let mut pair = Pair::open(target, &model, &Setup::with_context(KvFormat::F16, start + rows))?;
    let (whole, mut rng) = (start / PAGE_CELLS, Rng::new(start as u64));
    let mut page = |positions, loudness: f32| pair.page(positions, &mut |_, _| loudness * rng.normal());
    let common: Vec<_> = (0..64).map(|_| page(PAGE_CELLS, 1.0)).collect();
    let mut pages: Vec<_> = (0..whole).map(|index| common[Rng::new(index as u64).below(64)].clone()).collect();
    (0..=10).for_each(|tenth| pages[tenth * (whole - 1) / 10] = page(PAGE_CELLS, 2.5));
    pages.push(page(start % PAGE_CELLS, 2.5));
    pair.load(0, pages, start + rows)?;
    pair.load(1, Vec::new(), PAGE_CELLS)?;
    run(&mut pair, &Pass::decode(&[(0, start, 1)]))?;
    run(&mut pair, &Pass::decode(&[(1, 0, 5), (0, start + 1, 8)]))?;
    run(&mut pair, &Pass::prompt(0, start, rows).wrong_from(0))?;
    pair.finish()
}
