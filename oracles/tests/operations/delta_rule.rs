//! DeltaRule.

use crate::bounds::{SINGLE, times};
use crate::pass::conversations;
use crate::sketch::Sketch;
use crate::target::Target;
use crate::weights::coarse;
use crate::{Outcome, Suite};
use strata_ops::*;

#[derive(Clone, Copy)]
pub struct Shape {
    state: StateSpec,
    decay: Decay,
    gate: Gate,
    order: HeadOrder,
}

pub const SMALL: Shape = Shape::new(2, 6);

pub const SIGMOID: Shape = Shape { gate: Gate::Sigmoid, ..Shape::new(1, 2) };

pub const BY_KEY: Shape = Shape::by_key(2);

pub const MAMBA: Shape = Shape::mamba(2, 4);

pub fn add(suite: &mut Suite) {
    let shapes = [
        ("real", Shape::new(16, 32)),
        ("2_6", SMALL),
        ("1_1", Shape::new(1, 1)),
        ("grouped", Shape { order: HeadOrder::Grouped, ..SMALL }),
        ("joined", Shape { order: HeadOrder::Joined, ..SMALL }),
        ("sigmoid", SIGMOID),
        ("by_key", BY_KEY),
        ("mamba", MAMBA),
        ("by_key_softplus", Shape { decay: Decay::Softplus, ..Shape::by_key(1) }),
    ];
    for (name, shape) in shapes {
        suite.both(format!("delta_rule::{name}"), move |target, kind| check(target, kind, shape));
    }
    for (name, shape) in [
        ("qwen4exp", Shape { gate: Gate::Sigmoid, ..Shape::new(16, 48) }),
        ("glm5", Shape::by_key(64)),
        ("nemotron", Shape::mamba(8, 32)),
    ] {
        suite.heavy().both(format!("delta_rule::real::{name}"), move |target, kind| check(target, kind, shape));
    }
}

impl Shape {
    const fn new(key_heads: usize, value_heads: usize) -> Self {
        Self {
            state: StateSpec { key_heads, value_heads, decays: Decays::ByHead },
            decay: Decay::Softplus,
            gate: Gate::Silu,
            order: HeadOrder::Tiled,
        }
    }

    /// Queries, keys and values come in three buffers.
    const fn by_key(heads: usize) -> Self {
        let state = StateSpec { key_heads: heads, value_heads: heads, decays: Decays::ByKey };
        Self { state, decay: Decay::Bounded { floor: -5.0 }, gate: Gate::Sigmoid, order: HeadOrder::Tiled }
    }

    const fn mamba(key_heads: usize, value_heads: usize) -> Self {
        let state = StateSpec { key_heads, value_heads, decays: Decays::ByHalf };
        Self { state, order: HeadOrder::Grouped, ..Self::new(key_heads, value_heads) }
    }

    /// Adds the operation, and gives its result. Some heads or keys forget almost nothing, and others all in a row or two.
    pub fn push(self, sketch: &mut Sketch) -> Buffer {
        let Self { state: spec, decay, gate, order } = self;
        let heads = spec.value_heads;
        let (by_key, is_mamba) = (spec.decays == Decays::ByKey, spec.decays == Decays::ByHalf);
        let (decays, rated) = (heads * spec.decays.count(), if is_mamba { 2 * heads } else { heads });
        let widths = match spec.decays {
            Decays::ByHead => vec![spec.channels()],
            _ => [spec.key_heads, spec.key_heads, heads].map(|heads| heads * DELTA_HEAD).into(),
        };
        let conv = widths.iter().map(|&width| sketch.weights.normal(&[DELTA_TAPS, width], 0.5)).collect();
        let logarithm = |share: f32| if by_key { 2.0 * share - 0.5 } else { 9.0 * share - 6.0 };
        let a = sketch.weights.values(&[rated], |head, _| -logarithm(head as f32 / rated as f32).exp());
        let dt_bias = sketch.weights.normal(&[decays], if by_key { 4.0 } else { 1.0 });
        // What the norm reads is small, so this `eps` is as hard to miss as a larger one elsewhere.
        let norm = Norm { eps: 1e-4, ..sketch.weights.norm(DELTA_HEAD) };
        let (qkv, z) = if order == HeadOrder::Joined {
            let all = sketch.operand(widths[0] + heads * DELTA_HEAD);
            (vec![all], all)
        } else {
            (widths.iter().map(|&width| sketch.operand(width)).collect(), sketch.operand(heads * DELTA_HEAD))
        };
        // A few are so large that a naive softplus overflows. In Mamba-2 such a row would drown the errors of all others.
        let (rates, large) =
            (if order == HeadOrder::Tiled { decays } else { 2 * heads }, if is_mamba { 3.0 } else { 100.0 });
        let alpha = sketch.operand_of(rates, |index, rng| if index % 61 == 7 { large } else { coarse(rng) });
        let update = if is_mamba {
            let conv_bias = widths.iter().map(|&width| sketch.weights.normal(&[width], 0.5)).collect();
            Update::Mamba { conv_bias, skip: sketch.weights.normal(&[rated], 3.0) }
        } else {
            Update::Delta {
                beta: if order == HeadOrder::Tiled { sketch.operand(heads) } else { alpha },
                eps: 0.5,
                norm,
            }
        };
        let out = sketch.program.local(heads * DELTA_HEAD);
        let state = sketch.program.add_state(spec);
        let op = DeltaRule { qkv, z, alpha, out, state, conv, a, dt_bias, decay, update, gate, order };
        sketch.push(Op::DeltaRule(Box::new(op)));
        out
    }
}

fn check(target: Target, kind: BatchKind, shape: Shape) -> Outcome {
    let mut sketch = Sketch::new();
    let out = shape.push(&mut sketch);
    sketch.finish(&[out], None).check(target, &conversations(kind), times(3.0, SINGLE))
}
