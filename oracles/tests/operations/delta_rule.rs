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

pub fn add(suite: &mut Suite) {
    let shapes = [
        ("real", Shape::new(16, 32)),
        ("2_6", SMALL),
        ("1_1", Shape::new(1, 1)),
        ("grouped", Shape { order: HeadOrder::Grouped, ..SMALL }),
        ("joined", Shape { order: HeadOrder::Joined, ..SMALL }),
        ("sigmoid", SIGMOID),
        ("by_key", BY_KEY),
        ("by_key_softplus", Shape { decay: Decay::Softplus, ..Shape::by_key(1) }),
    ];
    for (name, shape) in shapes {
        suite.both(format!("delta_rule::{name}"), move |target, kind| check(target, kind, shape));
    }
    for (name, shape) in
        [("qwen4exp", Shape { gate: Gate::Sigmoid, ..Shape::new(16, 48) }), ("glm5", Shape::by_key(64))]
    {
        suite.heavy().both(format!("delta_rule::real::{name}"), move |target, kind| check(target, kind, shape));
    }
}

impl Shape {
    const fn new(key_heads: usize, value_heads: usize) -> Self {
        Self {
            state: StateSpec { key_heads, value_heads, decays_by_key: false },
            decay: Decay::Softplus,
            gate: Gate::Silu,
            order: HeadOrder::Tiled,
        }
    }

    /// Queries, keys and values come in three buffers.
    const fn by_key(heads: usize) -> Self {
        let state = StateSpec { key_heads: heads, value_heads: heads, decays_by_key: true };
        Self { state, decay: Decay::Bounded { floor: -5.0 }, gate: Gate::Sigmoid, order: HeadOrder::Tiled }
    }

    /// Adds the operation, and gives its result. Some heads or keys forget almost nothing, and others all in a row or two.
    pub fn push(self, sketch: &mut Sketch) -> Buffer {
        let Self { state: spec, decay, gate, order } = self;
        let heads = spec.value_heads;
        let (buffers, decays, spread) = if spec.decays_by_key { (3, heads * DELTA_HEAD, 4.0) } else { (1, heads, 1.0) };
        let channels = spec.channels() / buffers;
        let conv = (0..buffers).map(|_| sketch.weights.normal(&[DELTA_TAPS, channels], 0.5)).collect();
        let logarithm = |share: f32| if spec.decays_by_key { 2.0 * share - 0.5 } else { 9.0 * share - 6.0 };
        let a = sketch.weights.values(&[heads], |head, _| -logarithm(head as f32 / heads as f32).exp());
        let dt_bias = sketch.weights.normal(&[decays], spread);
        // What the norm reads is small, so this `eps` is as hard to miss as a larger one elsewhere.
        let norm = Norm { eps: 1e-4, ..sketch.weights.norm(DELTA_HEAD) };
        let (qkv, z) = if order == HeadOrder::Joined {
            let all = sketch.operand(channels + heads * DELTA_HEAD);
            (vec![all], all)
        } else {
            ((0..buffers).map(|_| sketch.operand(channels)).collect(), sketch.operand(heads * DELTA_HEAD))
        };
        // A few are so large that a naive softplus overflows.
        let rates = if order == HeadOrder::Tiled { decays } else { 2 * heads };
        let alpha = sketch.operand_of(rates, |index, rng| if index % 61 == 7 { 100.0 } else { coarse(rng) });
        let beta = if order == HeadOrder::Tiled { sketch.operand(heads) } else { alpha };
        let out = sketch.program.local(heads * DELTA_HEAD);
        let state = sketch.program.add_state(spec);
        let op = DeltaRule { qkv, z, alpha, beta, out, state, conv, a, dt_bias, decay, eps: 0.5, norm, gate, order };
        sketch.push(Op::DeltaRule(Box::new(op)));
        out
    }
}

fn check(target: Target, kind: BatchKind, shape: Shape) -> Outcome {
    let mut sketch = Sketch::new();
    let out = shape.push(&mut sketch);
    sketch.finish(&[out], None).check(target, &conversations(kind), times(3.0, SINGLE))
}
