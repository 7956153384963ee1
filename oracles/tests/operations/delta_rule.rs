//! DeltaRule.

use crate::bounds::{rounding, times};
use crate::model::Sketch;
use crate::pass::conversations;
use crate::target::Target;
use crate::weights::{Draft, TOKENS, coarse};
use crate::{Outcome, Suite};
use strata_ops::*;

pub const SMALL: StateSpec = StateSpec { key_heads: 2, value_heads: 6 };

pub fn add(suite: &mut Suite) {
    let real = StateSpec { key_heads: 16, value_heads: 32 };
    for (name, spec) in [("real", real), ("2_6", SMALL), ("1_1", StateSpec { key_heads: 1, value_heads: 1 })] {
        suite.both(format!("delta_rule::{name}"), move |target, kind| check(target, kind, spec));
    }
}

/// Adds the weights of the operation. The first head forgets almost nothing, and the last all in a row or two.
pub fn draft(draft: &mut Draft, spec: StateSpec) {
    let heads = spec.value_heads;
    draft.values("conv", &[DELTA_TAPS, spec.channels()], |_, rng| 0.5 * rng.normal());
    draft.values("a", &[heads], |head, _| -(9.0 * head as f32 / heads as f32 - 6.0).exp());
    draft.values("dt_bias", &[heads], |_, rng| rng.normal());
    draft.norm("delta_norm", DELTA_HEAD);
}

/// Adds the operation, and gives its result.
pub fn push(sketch: &mut Sketch, spec: StateSpec, [qkv, z, alpha, beta]: [Buffer; 4]) -> Buffer {
    let (out, state) = (sketch.program.local(spec.value_heads * DELTA_HEAD), sketch.program.add_state(spec));
    let [conv, a, dt_bias] = ["conv", "a", "dt_bias"].map(|name| sketch.weights.tensor(name));
    // What the norm reads is small, so this `eps` is as hard to miss as a larger one elsewhere.
    let norm = Norm { eps: 1e-4, ..sketch.weights.norm("delta_norm") };
    sketch.push(Op::DeltaRule(Box::new(DeltaRule { qkv, z, alpha, beta, out, state, conv, a, dt_bias, norm })));
    out
}

fn check(target: Target, kind: BatchKind, spec: StateSpec) -> Outcome {
    let mut weights = Draft::default();
    draft(&mut weights, spec);
    weights.inputs("qkv", spec.channels());
    weights.inputs("z", spec.value_heads * DELTA_HEAD);
    // A few are so large that a naive softplus overflows.
    let alpha = |index, rng: &mut _| if index % 61 == 7 { 100.0 } else { coarse(rng) };
    weights.values("alpha", &[spec.value_heads, TOKENS], alpha);
    weights.inputs("beta", spec.value_heads);
    let mut sketch = Sketch::new(weights.write()?);
    let inputs = ["qkv", "z", "alpha", "beta"].map(|name| sketch.input(name));
    let out = push(&mut sketch, spec, inputs);
    sketch.finish(&[out], None).check(target, &conversations(kind), times(3.0, rounding(target, kind)))
}
