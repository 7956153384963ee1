//! Embed, Norm, Project, ProjectAdd and Swiglu.

use crate::bounds::{INT8, SINGLE, rounding};
use crate::model::Sketch;
use crate::pass::{awkward_counts, row_counts};
use crate::target::Target;
use crate::weights::{Draft, TOKENS, coarse};
use crate::{Outcome, Suite};
use strata_gguf::WeightType::{self, *};
use strata_ops::Lifetime::{Local, Stream};
use strata_ops::*;

/// Nine spans, so that the first lane of a product takes two.
const WIDE: usize = 2304;

/// Two spans and a quarter.
const AWKWARD: usize = 576;

pub fn add(suite: &mut Suite) {
    for &ty in WeightType::ALL {
        suite.add(format!("embed::{ty}"), move |target| embed(target, ty));
        suite.both(format!("project::{ty}"), move |target, kind| project(target, kind, WIDE, &[(ty, 40)]));
    }
    for ty in [F32, F16, Q8_0, Q5_1] {
        suite.both(format!("project::576::{ty}"), move |target, kind| project(target, kind, AWKWARD, &[(ty, 200)]));
    }
    suite.both("project::32", |target, kind| project(target, kind, 32, &[(Q8_0, 40), (F32, 40)]));
    suite.both("project::real", |target, kind| project(target, kind, 2048, &[(Q5_K, 8192), (Q4_K, 512), (F32, 32)]));
    suite.both("project::parts", parts);
    suite.both("project::rounded_inputs", rounded_inputs);
    suite.both("project_add::576", |target, kind| project_add(target, kind, Q8_0, [1536, AWKWARD]));
    suite.both("project_add::f16", |target, kind| project_add(target, kind, F16, [AWKWARD, 96]));
    suite.both("project_add::real", |target, kind| project_add(target, kind, Q6_K, [4096, 2048]));
    suite.both("norm::576", |target, kind| norm(target, kind, AWKWARD));
    suite.both("norm::real", |target, kind| norm(target, kind, 5120));
    suite.both("swiglu", swiglu);
}

fn embed(target: Target, ty: WeightType) -> Outcome {
    let mut draft = Draft::default();
    draft.matrix("table", &[512, TOKENS], ty);
    let mut sketch = Sketch::new(draft.write()?);
    let out = sketch.embed("table", 12.3, Stream);
    sketch.finish(&[out], None).check(target, &[BatchKind::Decode, BatchKind::Prompt].map(row_counts).concat(), SINGLE)
}

/// Projects onto matrices given as `(type, rows)`.
fn project(target: Target, kind: BatchKind, width: usize, matrices: &[(WeightType, usize)]) -> Outcome {
    let mut draft = Draft::default();
    draft.lattice("x", width);
    matrices.iter().for_each(|&(ty, rows)| draft.matrix(ty.name(), &[width, rows], ty));
    let mut sketch = Sketch::new(draft.write()?);
    let input = sketch.input("x");
    let outs: Vec<Buffer> = matrices.iter().map(|&(_, rows)| sketch.program.stream(rows)).collect();
    let parts = matrices.iter().zip(&outs).map(|((ty, _), &out)| (sketch.weights.matrix(ty.name()), out)).collect();
    sketch.push(Op::Project { input, parts });
    sketch.finish(&outs, None).check(target, &row_counts(kind), rounding(target, kind))
}

/// Parts of unlike types and heights, cut from their tensors off the edges of tiles.
fn parts(target: Target, kind: BatchKind) -> Outcome {
    let mut draft = Draft::default();
    draft.lattice("x", AWKWARD);
    draft.matrix("blocks", &[AWKWARD, 200], Q8_0);
    draft.matrix("floats", &[AWKWARD, 40], F32);
    let mut sketch = Sketch::new(draft.write()?);
    let input = sketch.input("x");
    let cuts =
        [("blocks", 5..101, Local), ("floats", 3..9, Local), ("blocks", 101..138, Stream), ("floats", 0..40, Local)];
    let parts = cuts.map(|(name, rows, lifetime)| {
        let out = sketch.program.add_buffer(BufferSpec { width: rows.len(), lifetime });
        (Matrix { tensor: sketch.weights.tensor(name), rows }, out)
    });
    let outs = parts.each_ref().map(|(_, out)| *out);
    sketch.push(Op::Project { input, parts: parts.into() });
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), rounding(target, kind))
}

/// Inputs that int8 does not hold, straight from a norm.
fn rounded_inputs(target: Target, kind: BatchKind) -> Outcome {
    let mut draft = Draft::default();
    draft.inputs("x", WIDE);
    draft.norm("norm", WIDE);
    draft.matrix("matrix", &[WIDE, 40], Q4_K);
    let mut sketch = Sketch::new(draft.write()?);
    let input = sketch.embed("x", 1.0, Stream);
    let (normed, out) = (sketch.program.local(WIDE), sketch.program.stream(40));
    sketch.push(Op::Norm { input, norm: sketch.weights.norm("norm"), out: normed, column: 0 });
    sketch.push(Op::Project { input: normed, parts: vec![(sketch.weights.matrix("matrix"), out)] });
    sketch.finish(&[out], None).check(target, &row_counts(kind), INT8)
}

fn project_add(target: Target, kind: BatchKind, ty: WeightType, shape: [usize; 2]) -> Outcome {
    let mut draft = Draft::default();
    draft.lattice("x", shape[0]);
    draft.inputs("stream", shape[1]);
    draft.matrix("matrix", &shape, ty);
    let mut sketch = Sketch::new(draft.write()?);
    let (input, stream) = (sketch.input("x"), sketch.embed("stream", 0.1, Stream));
    sketch.push(Op::ProjectAdd { input, matrix: sketch.weights.matrix("matrix"), scale: 0.22, stream });
    sketch.finish(&[stream], None).check(target, &row_counts(kind), rounding(target, kind))
}

/// Two norms side by side in a local buffer, and one into a stream. Rows range from zeros to beyond f16.
fn norm(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut draft = Draft::default();
    draft.values("x", &[width, TOKENS], |index, rng| rng.normal() * [1.0, 0.0, 0.05, 1e5][index / width % 4]);
    draft.inputs("y", 96);
    draft.norm("x_norm", width);
    draft.norm("y_norm", 96);
    let mut sketch = Sketch::new(draft.write()?);
    let (x, y) = (sketch.embed("x", 1.0, Stream), sketch.embed("y", 1.0, Stream));
    let (joined, alone) = (sketch.program.local(96 + width), sketch.program.stream(width));
    for (input, name, out, column) in [(x, "x_norm", joined, 96), (y, "y_norm", joined, 0), (x, "x_norm", alone, 0)] {
        sketch.push(Op::Norm { input, norm: sketch.weights.norm(name), out, column });
    }
    sketch.finish(&[joined, alone], None).check(target, &awkward_counts(kind), rounding(target, kind))
}

/// Some gates are so far from zero that their exponential overflows.
fn swiglu(target: Target, kind: BatchKind) -> Outcome {
    let mut draft = Draft::default();
    let extreme = |index: usize| index % 97 == 5;
    draft.values("gate", &[AWKWARD, TOKENS], |index, rng| coarse(rng) * if extreme(index) { 64.0 } else { 2.0 });
    draft.values("up", &[AWKWARD, TOKENS], |index, rng| coarse(rng) / if extreme(index) { 32.0 } else { 1.0 });
    let mut sketch = Sketch::new(draft.write()?);
    let (gate, up, out) = (sketch.input("gate"), sketch.input("up"), sketch.program.local(AWKWARD));
    sketch.push(Op::Swiglu { gate, up, out });
    sketch.finish(&[out], None).check(target, &awkward_counts(kind), rounding(target, kind))
}
