//! Pool.

use crate::attend::Turn;
use crate::pair::Pair;
use crate::pass::long_wanderings;
use crate::sketch::Sketch;
use crate::target::Target;
use crate::weights::coarse;
use crate::{Outcome, Suite};
use strata_ops::kv::KvFormat;
use strata_ops::*;

#[derive(Clone, Copy)]
pub struct Shape {
    pub holds: Holds,
    pub width: usize,
    pub group: usize,
    pub overlap: bool,
    pub scored: bool,
    pub layer_norm: bool,
    pub normed: bool,
    pub turn: Turn,
}

pub const MEAN: Shape = Shape {
    holds: Holds::Index,
    width: 128,
    group: 4,
    overlap: false,
    scored: false,
    layer_norm: false,
    normed: true,
    turn: Turn::halves(32),
};

pub const LAYER_NORMED: Shape = Shape { scored: true, layer_norm: true, normed: false, turn: Turn::NONE, ..MEAN };

pub const OVERLAPPING: Shape = Shape { overlap: true, scored: true, turn: Turn::last_64(128), ..MEAN };

/// Groups that span two pages.
pub const LARGEST: Shape = Shape { holds: Holds::Keys, group: 128, overlap: false, ..OVERLAPPING };

/// The tests of attention take pooled keys through every format.
pub fn add(suite: &mut Suite) {
    let shapes = [
        ("mean", MEAN, KvFormat::F32),
        ("mean", MEAN, KvFormat::Q4_0),
        ("layer_norm", LAYER_NORMED, KvFormat::F32),
        ("overlap", OVERLAPPING, KvFormat::F32),
        ("of_128", LARGEST, KvFormat::F32),
        ("of_64", Shape { holds: Holds::Keys, width: 64, group: 64, ..MEAN }, KvFormat::Int8),
        ("of_2", Shape { width: 64, group: 2, turn: Turn::NONE, ..OVERLAPPING }, KvFormat::F16),
    ];
    for (name, shape, kv) in shapes {
        suite.both(format!("pool::{name}::{kv}"), move |target, kind| check(target, kind, shape, kv));
    }
    for (name, shape) in [("overlap", OVERLAPPING), ("of_128", LARGEST)] {
        let shape = Shape { holds: Holds::Keys, width: 512, turn: Turn::last_64(512), ..shape };
        suite
            .heavy()
            .both(format!("pool::real::{name}"), move |target, kind| check(target, kind, shape, KvFormat::F16));
    }
}

impl Shape {
    /// The width of the values.
    fn wide(&self) -> usize {
        self.width * (1 + usize::from(self.overlap))
    }

    /// Adds the operation, and gives its cache.
    pub fn push(&self, sketch: &mut Sketch) -> Cache {
        // A layer norm must take this mean off.
        let mean = if self.layer_norm { 0.25 } else { 0.0 };
        let values = sketch.operand_of(self.wide(), |_, rng| (coarse(rng) + mean).clamp(-4.0, 4.0));
        self.push_over(sketch, values)
    }

    pub fn push_over(&self, sketch: &mut Sketch, values: Buffer) -> Cache {
        let (Self { holds, width, group, .. }, wide) = (*self, self.wide());
        let scores = self.scored.then(|| PoolScores {
            // A few are so large that a naive softmax overflows.
            scores: sketch.operand_of(wide, |index, rng| if index % 611 == 7 { 100.0 } else { coarse(rng) }),
            bias: sketch.weights.normal(&[wide, group], 1.0),
        });
        let weights = &sketch.weights;
        let value_norm = self.layer_norm.then(|| LayerNorm {
            weight: weights.gains(wide),
            bias: weights.normal(&[wide], 0.3),
            eps: 0.02,
        });
        let (norm, rope) = (self.normed.then(|| weights.norm(width)), self.turn.rope());
        let cache = sketch.program.add_cache(CacheSpec { heads: 1, width, holds, cells: Cells::Pooled(group) });
        let ring = RingSpec { width: wide * (1 + usize::from(self.scored)), reach: group * wide / width - 1 };
        let ring = sketch.program.add_ring(ring);
        sketch.push(Op::Pool(Box::new(Pool { values, value_norm, scores, norm, rope, cache, ring })));
        cache
    }
}

fn check(target: Target, kind: BatchKind, shape: Shape, kv: KvFormat) -> Outcome {
    let mut sketch = Sketch::new();
    shape.push(&mut sketch);
    let model = sketch.finish(&[], None);
    let mut pair = Pair::poisoned(target, &model, kv)?;
    long_wanderings(kind).iter().try_for_each(|pass| pair.run(model.stage, pass))?;
    pair.finish()
}
