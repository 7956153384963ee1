//! The shapes of attention that the tests use.

use crate::model::Model;
use crate::pool;
use crate::sketch::Sketch;
use crate::weights::WEIGHTLESS;
use strata_gguf::Rng;
use strata_ops::*;

/// The shape of a [`Rope`].
#[derive(Clone, Copy)]
pub struct Turn {
    pairing: Pairing,
    offset: usize,
    pairs: usize,
}

impl Turn {
    pub const NONE: Self = Self::adjacent(0);

    pub const fn halves(pairs: usize) -> Self {
        Self { pairing: Pairing::Halves, offset: 0, pairs }
    }

    pub const fn adjacent(pairs: usize) -> Self {
        Self { pairing: Pairing::Adjacent, offset: 0, pairs }
    }

    pub const fn last_64(width: usize) -> Self {
        Self { offset: width - 64, ..Self::adjacent(32) }
    }

    pub fn rope(self) -> Rope {
        let Self { pairing, offset, pairs } = self;
        let frequencies = (0..pairs).map(|i| 1e7f64.powf(-(i as f64) / pairs as f64)).collect();
        Rope { pairing, offset, frequencies, positions: None }
    }
}

/// The shape of a [`AttentionMask`]. `kept` is the width of its selection.
#[derive(Clone, Copy)]
pub enum Sees {
    All,
    Blocks { size: usize, kept: usize },
    Pooled { pool: pool::Shape, kept: Option<usize> },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    Plain,
    Normed,
    /// The buffer of the keys, under a norm with no weight.
    NormedKeys,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    pub cache: CacheSpec,
    pub gated: bool,
    pub normed: bool,
    pub values: Values,
    pub turn: Turn,
    pub sinks: bool,
    pub sees: Sees,
}

pub const PLAIN: Shape = Shape {
    heads: 9,
    cache: CacheSpec::full(3, 64),
    gated: false,
    normed: false,
    values: Values::Plain,
    turn: Turn::adjacent(32),
    sinks: false,
    sees: Sees::All,
};

pub const REAL: Shape =
    Shape { heads: 16, cache: CacheSpec::full(2, 256), gated: true, normed: true, turn: Turn::halves(32), ..PLAIN };

pub const SMALL: Shape = Shape { heads: 4, cache: CacheSpec::full(2, 128), turn: Turn::halves(64), ..REAL };

pub const BLOCKS: Shape = Shape { heads: 6, sees: Sees::Blocks { size: 4, kept: 5 }, ..SMALL };

pub const WINDOW: Shape = Shape {
    heads: 4,
    cache: CacheSpec { cells: Cells::Window(27), ..CacheSpec::full(2, 64) },
    gated: false,
    values: Values::Normed,
    ..REAL
};

pub const WIDE: Shape =
    Shape { heads: 2, cache: CacheSpec::full(1, 512), values: Values::NormedKeys, turn: Turn::halves(256), ..WINDOW };

pub const LATENT: Shape =
    Shape { heads: 3, cache: keys(1, 512, Cells::Every), turn: Turn::NONE, sees: BLOCKS.sees, ..PLAIN };

pub const DECOUPLED: Shape =
    Shape { heads: 5, cache: CacheSpec { holds: Holds::Latent, ..keys(1, 128, Cells::Every) }, normed: true, ..PLAIN };

pub const POOLED: Shape = Shape {
    heads: 5,
    cache: keys(1, 128, Cells::Window(27)),
    normed: true,
    turn: Turn::last_64(128),
    sinks: true,
    sees: Sees::Pooled { pool: pool::Shape { holds: Holds::Keys, ..pool::OVERLAPPING }, kept: Some(5) },
    ..PLAIN
};

pub const fn keys(heads: usize, width: usize, cells: Cells) -> CacheSpec {
    CacheSpec { heads, width, holds: Holds::Keys, cells }
}

impl Shape {
    /// The operation, after any that pools for it. Its scores have a deviation of about 2, so that a few keys stand out.
    pub fn op(&self, sketch: &mut Sketch, selection: Option<Buffer>) -> Attend {
        let (Self { heads, gated, values, .. }, CacheSpec { width, holds, .. }) = (*self, self.cache);
        let mask = match self.sees {
            Sees::All => AttentionMask::All,
            Sees::Blocks { size, .. } => {
                AttentionMask::Blocks { selection: selection.expect("blocks are selected"), size }
            }
            Sees::Pooled { pool, .. } => AttentionMask::WithPooled { cache: pool.push(sketch), selection },
        };
        let [mut q_norm, k_norm] = [(); 2].map(|()| self.normed.then(|| sketch.weights.norm(width)));
        if holds == Holds::Keys {
            q_norm = q_norm.and(Some(WEIGHTLESS));
        }
        let (q, k) =
            (sketch.operand(heads * width * (1 + usize::from(gated))), sketch.operand(self.cache.heads * width));
        let decoupled = (holds == Holds::Latent)
            .then(|| Decoupled { q: sketch.operand(heads * 96), k: sketch.operand(ROTARY_KEY) });
        let v = if holds != Holds::KeysAndValues || values == Values::NormedKeys {
            k
        } else {
            sketch.operand(self.cache.heads * width)
        };
        let v_norm = match values {
            Values::Plain => None,
            Values::Normed => Some(sketch.weights.norm(width)),
            Values::NormedKeys => Some(WEIGHTLESS),
        };
        // The first is so large that a naive softmax overflows, and the others rival the best keys.
        let sink = |head: usize, rng: &mut Rng| if head == 0 { 100.0 } else { 3.0 + 2.0 * rng.normal() };
        let sinks = self.sinks.then(|| sketch.weights.values(&[heads], sink));
        let (out, cache) = (Some(sketch.program.local(heads * width)), sketch.program.add_cache(self.cache));
        let (rope, scale) = (self.turn.rope(), 2.0 / (width as f32).sqrt());
        Attend { q, k, v, out, cache, mask, heads, gated, q_norm, k_norm, v_norm, rope, decoupled, scale, sinks }
    }

    /// Adds the operation, and gives its result.
    pub fn push(&self, sketch: &mut Sketch, selection: Option<Buffer>) -> Buffer {
        let op = self.op(sketch, selection);
        let out = op.out.expect("the operation has a result");
        sketch.push(Op::Attend(Box::new(op)));
        out
    }

    /// The operation alone, with a selection of the test's own making.
    pub fn model(&self) -> Model {
        let mut sketch = Sketch::new();
        let selection = match self.sees {
            Sees::Blocks { size, kept } | Sees::Pooled { pool: pool::Shape { group: size, .. }, kept: Some(kept) } => {
                Some(
                    sketch
                        .feed(kept, Lifetime::Stream, move |rng, position| selection(rng, (position + 1) / size, kept)),
                )
            }
            _ => None,
        };
        let out = self.push(&mut sketch, selection);
        sketch.finish(&[out], None)
    }
}

/// The first groups, the last, or some from all over. Where there are too few, the rest of the row is rubbish.
fn selection(rng: &mut Rng, groups: usize, kept: usize) -> Vec<f32> {
    let manner = rng.below(6);
    let number = |place: usize| match manner {
        _ if place >= groups => [f32::NAN, -7.0, 4e9, 0.0][place % 4],
        _ if groups <= kept => place as f32,
        0 => place as f32,
        1 => (groups - kept + place) as f32,
        _ => {
            let (first, end) = (place * groups / kept, (place + 1) * groups / kept);
            (first + rng.below(end - first)) as f32
        }
    };
    (0..kept).map(number).collect()
}
