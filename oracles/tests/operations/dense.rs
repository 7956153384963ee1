//! Embed, Feed, the norms, the projections and Activate.

use crate::bounds::{EXACT, INT8, SINGLE};
use crate::pass::{Pass, awkward_counts, row_counts};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::weights::{TOKENS, WEIGHTLESS, coarse};
use crate::{Outcome, Suite};
use strata_gguf::WeightType::{self, *};
use strata_ops::Lifetime::{Local, Stream};
use strata_ops::*;
use strata_oracles::identical;

/// Nine spans, so that the first lane of a product takes two.
const WIDE: usize = 2304;

/// Two spans and a quarter.
const AWKWARD: usize = 576;

pub fn add(suite: &mut Suite) {
    for &ty in WeightType::ALL {
        suite.add(format!("embed::{ty}"), move |target| embed(target, ty, 512, 1));
        suite.both(format!("project::{ty}"), move |target, kind| project(target, kind, WIDE, &[(ty, 40)]));
    }
    for ty in [F32, F16, Q8_0, Q5_1] {
        suite.both(format!("project::576::{ty}"), move |target, kind| project(target, kind, AWKWARD, &[(ty, 200)]));
    }
    suite.both("project::32", |target, kind| project(target, kind, 32, &[(Q8_0, 40), (F32, 40)]));
    suite.both("project::real", |target, kind| project(target, kind, 2048, &[(Q5_K, 8192), (Q4_K, 512), (F32, 32)]));
    suite.both("project::parts", parts);
    suite.both("project::affine", affine);
    for (name, ty) in [("q8_0", Q8_0), ("f16", F16)] {
        suite.both(format!("project_groups::narrowed::{name}"), move |target, kind| narrowed(target, kind, ty));
    }
    suite.both("columns", columns);
    suite.both("norm_add::parts", norm_add_parts);
    suite.both("project::beyond_f16", beyond_f16);
    suite.heavy().add("project::many_rows", |target| many_rows(target, WIDE, &[Q4_K, Q6_K, Q8_0, BF16], 272));
    // So few columns and so many outputs have a GPU's blocks go on to further tiles.
    for (ty, width) in [(Q8_0, 96), (Q5_K, 512), (Q5_1, 704)] {
        suite
            .heavy()
            .add(format!("project::many_rows::{width}"), move |target| many_rows(target, width, &[ty], 29_008));
    }
    suite.both("project::ties", ties);
    suite.both("project::few_and_wide", few_and_wide);
    suite.both("project::rounded_inputs", rounded_inputs);
    suite.both("project_add::576", |target, kind| project_add(target, kind, Q8_0, [1536, AWKWARD]));
    suite.both("project_add::f16", |target, kind| project_add(target, kind, F16, [AWKWARD, 96]));
    suite.both("project_add::real", |target, kind| project_add(target, kind, Q6_K, [4096, 2048]));
    suite.both("norm::576", |target, kind| norm(target, kind, AWKWARD));
    suite.both("norm::real", |target, kind| norm(target, kind, 5120));
    suite.both("norm::parts", |target, kind| norm_parts(target, kind, 96));
    suite.heavy().both("norm::parts::real", |target, kind| norm_parts(target, kind, 4096));
    suite.both("norm_add::576", |target, kind| norm_add(target, kind, AWKWARD));
    suite.heavy().both("norm_add::real", |target, kind| norm_add(target, kind, 2816));
    suite.add("embed::repeated", |target| embed(target, Q8_0, 96, STREAMS));
    suite.add("embed::ids", |target| embed(target, I32, 6, 1));
    for lifetime in [Local, Stream] {
        suite.both(format!("feed::{lifetime:?}"), move |target, kind| feed(target, kind, lifetime));
    }
    let activations =
        [("silu", Activation::Silu), ("clamped", Activation::ClampedSilu { limit: 1.5 }), ("gelu", Activation::Gelu)];
    for (name, activation) in activations {
        suite.both(format!("activate::{name}"), move |target, kind| activate(target, kind, activation, 1.0, true));
    }
    suite.both("activate::no_up", |target, kind| activate(target, kind, Activation::Silu, 0.25, false));

    let own = Groups { ty: Q8_0, shape: [96, 32], count: 5, shared: false, lifetime: Local };
    let shared = Groups { ty: Q4_K, shape: [512, 96], count: STREAMS, shared: true, lifetime: Stream };
    for (name, groups) in
        [("q8_0", own), ("f16", Groups { ty: F16, shape: [288, 160], count: 3, ..own }), ("shared", shared)]
    {
        suite.both(format!("project_groups::{name}"), move |target, kind| groups.check(target, kind));
    }
    let real = [
        ("deepseek4", Groups { ty: Q4_K, shape: [4096, 1024], count: 8, ..own }),
        ("glm5_queries", Groups { shape: [256, 512], count: 64, ..own }),
        ("glm5_values", Groups { shape: [512, 256], count: 64, ..own }),
        ("qwen4exp", Groups { shape: [5120, 2560], ..shared }),
    ];
    for (name, groups) in real {
        suite.heavy().both(format!("project_groups::real::{name}"), move |target, kind| groups.check(target, kind));
    }
    let real = [(10240, (Q8_0, 320)), (320, (Q8_0, 10240)), (16384, (F32, 24)), (2112, (Q5_0, 2816))];
    for (width, part) in real {
        suite
            .heavy()
            .both(format!("project::real::{width}"), move |target, kind| project(target, kind, width, &[part]));
    }
}

fn embed(target: Target, ty: WeightType, width: usize, copies: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let table = match ty {
        I32 => sketch.weights.typed(&[width, TOKENS], ty, &mut |_, rng| rng.below(100_000) as f32),
        _ => sketch.weights.random(&[width, TOKENS], ty),
    };
    let out = sketch.program.stream(copies * width);
    sketch.push(Op::Embed { table, scale: 12.3, replaceable: false, out });
    sketch.finish(&[out], None).check(target, &[BatchKind::Decode, BatchKind::Prompt].map(row_counts).concat(), SINGLE)
}

/// The feed is not in the first layer, which a backend may run over a whole prompt before it asks for a row.
fn feed(target: Target, kind: BatchKind, lifetime: Lifetime) -> Outcome {
    let mut sketch = Sketch::new();
    let before = sketch.stream(32, 1.0);
    sketch.next_layer();
    let out = sketch.feed(160, lifetime, |rng, _| (0..160).map(|_| coarse(rng)).collect());
    let passes = if lifetime == Local { awkward_counts(kind) } else { row_counts(kind) };
    sketch.finish(&[out, before], None).check(target, &passes, EXACT)
}

/// Projects onto matrices given as `(type, rows)`.
fn project(target: Target, kind: BatchKind, width: usize, matrices: &[(WeightType, usize)]) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.lattice(width));
    let outs: Vec<Buffer> = matrices.iter().map(|&(ty, rows)| sketch.project(input, ty, rows, Stream)).collect();
    sketch.finish(&outs, None).check(target, &row_counts(kind), SINGLE)
}

/// Neither an input nor a result saturates.
fn beyond_f16(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.embed(sketch.weights.lattice(AWKWARD), 2f32.powi(24), Local);
    let outs = [Q8_0, F16].map(|ty| sketch.project(input, ty, 40, Local));
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), SINGLE)
}

/// Inputs that lie halfway between two int8 codes take the even one.
fn ties(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let halves =
        sketch.weights.values(&[64, TOKENS], |at, rng| if at % 32 == 0 { 127.0 } else { rng.below(200) as f32 - 99.5 });
    let input = sketch.input(halves);
    let out = sketch.project(input, Q8_0, 16, Stream);
    let (model, passes) = (sketch.finish(&[out], None), row_counts(kind));
    model.like_the_cpu(target, &passes, &model.checked_run(target, &passes, INT8)?)
}

/// A prompt that takes a GPU's largest blocks has the bits of short ones.
fn many_rows(target: Target, width: usize, types: &[WeightType], outputs: usize) -> Outcome {
    const ROWS: usize = 1190;
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.inputs(width));
    let outs: Vec<_> = types.iter().map(|&ty| sketch.project(input, ty, outputs, Stream)).collect();
    let mut model = sketch.finish(&outs, None);
    let mut setup = Setup::with_context(kv::KvFormat::F16, ROWS);
    (setup.limits.chunk, setup.limits.span) = (1280, 1280);
    let mut backend = target.open(&model.program, &setup)?;
    let short: Vec<_> = (0..ROWS).step_by(17).map(|start| Pass::prompt(0, start, 17)).collect();
    for out in outs {
        model.results = vec![out];
        let whole = model.run(&mut *backend, &[Pass::prompt(0, 0, ROWS)])?;
        identical(&whole, &model.run(&mut *backend, &short)?, model.width())?;
    }
    Ok(())
}

/// Parts of unlike types and heights, cut from their tensors off the edges of tiles.
fn parts(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.lattice(AWKWARD));
    let (blocks, floats) = (sketch.weights.random(&[AWKWARD, 200], Q8_0), sketch.weights.random(&[AWKWARD, 40], F32));
    let cuts = [(&blocks, 5..101, Local), (&floats, 3..9, Local), (&blocks, 101..138, Stream), (&floats, 0..40, Local)];
    let parts = cuts.map(|(tensor, rows, lifetime)| {
        let out = sketch.buffer(rows.len(), lifetime);
        (Matrix { rows, ..tensor.clone().into() }, out)
    });
    let outs = parts.each_ref().map(|(_, out)| *out);
    sketch.push(Op::Project { input, parts: parts.into() });
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), SINGLE)
}

/// A scale and a bias, each alone and both, beside a matrix with neither, and then into a stream.
fn affine(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, stream) = (sketch.input(sketch.weights.lattice(AWKWARD)), sketch.stream(200, 0.1));
    let matrix = |ty, scaled: bool, biased: bool| {
        let matrix = sketch.weights.matrix([AWKWARD, 200], ty);
        let Affine { scale, bias } = sketch.weights.affine(&matrix.tensor);
        Matrix { affine: Affine { scale: scale.filter(|_| scaled), bias: bias.filter(|_| biased) }, ..matrix }
    };
    let (both, added) = (matrix(Q8_0, true, true), matrix(Q5_1, true, true));
    let matrices =
        [both.with_rows(5..101), matrix(Q8_0, false, false), matrix(NVFP4, true, false), matrix(F32, false, true)];
    let parts =
        matrices.map(|matrix| (sketch.program.local(matrix.rows.len()), matrix)).map(|(out, matrix)| (matrix, out));
    let outs: Vec<_> = parts.iter().map(|(_, out)| *out).chain([stream]).collect();
    sketch.push(Op::Project { input, parts: parts.into() });
    sketch.push(Op::ProjectAdd { input, matrix: added, scale: 0.22, stream });
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), SINGLE)
}

/// Groups that read only some columns of each part of their input.
fn narrowed(target: Target, kind: BatchKind, ty: WeightType) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.lattice(3 * 160));
    let [narrow, out] = [3 * 96, 3 * 64].map(|width| sketch.program.local(width));
    sketch.push(Op::Columns(Columns { input, out: narrow, parts: 3, column: 32 }));
    sketch.push(Op::ProjectGroups { input: narrow, matrix: sketch.weights.matrix([96, 3 * 64], ty), groups: 3, out });
    sketch.finish(&[narrow, out], None).check(target, &awkward_counts(kind), SINGLE)
}

/// Columns of a stream, whole and in parts, each as the input of a product.
fn columns(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.embed(sketch.weights.lattice(AWKWARD), 1.0, Stream);
    let outs = [(1, 288, 64), (3, 32, 128)].map(|(parts, column, width)| {
        let out = sketch.program.local(parts * width);
        sketch.push(Op::Columns(Columns { input, out, parts, column }));
        [out, sketch.project(out, Q8_0, 40, Local)]
    });
    sketch.finish(outs.as_flattened(), None).check(target, &awkward_counts(kind), SINGLE)
}

/// Few outputs of a wide input, as before a low-rank gate. One part is activated and projected again.
fn few_and_wide(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.input(sketch.weights.lattice(8192));
    let (mixes, gate) = (sketch.project(input, F32, STREAMS, Stream), sketch.project(input, Q8_0, 32, Local));
    let low = sketch.program.local(32);
    sketch.push(Op::Activate { activation: Activation::Silu, scale: 0.25, gate, up: None, out: low });
    let out = sketch.project(low, Q8_0, 40, Stream);
    sketch.finish(&[mixes, gate, low, out], None).check(target, &awkward_counts(kind), INT8)
}

/// Inputs that int8 does not hold, straight from a norm.
fn rounded_inputs(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let input = sketch.stream(WIDE, 1.0);
    let normed = sketch.normed(input, 1);
    let out = sketch.project(normed, Q4_K, 40, Stream);
    sketch.finish(&[out], None).check(target, &row_counts(kind), INT8)
}

fn project_add(target: Target, kind: BatchKind, ty: WeightType, shape: [usize; 2]) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, stream) = (sketch.input(sketch.weights.lattice(shape[0])), sketch.stream(shape[1], 0.1));
    sketch.push(Op::ProjectAdd { input, matrix: sketch.weights.matrix(shape, ty), scale: 0.22, stream });
    sketch.finish(&[stream], None).check(target, &row_counts(kind), SINGLE)
}

#[derive(Clone, Copy)]
struct Groups {
    ty: WeightType,
    /// Of one group's matrix.
    shape: [usize; 2],
    count: usize,
    /// Whether one matrix serves all.
    shared: bool,
    lifetime: Lifetime,
}

impl Groups {
    fn check(self, target: Target, kind: BatchKind) -> Outcome {
        let Self { ty, shape: [width, height], count: groups, shared, lifetime } = self;
        let mut sketch = Sketch::new();
        let (input, out) =
            (sketch.input(sketch.weights.lattice(groups * width)), sketch.buffer(groups * height, lifetime));
        let rows = 3..3 + height * if shared { 1 } else { groups };
        let matrix = sketch.weights.matrix([width, rows.end], ty).with_rows(rows);
        sketch.push(Op::ProjectGroups { input, matrix, groups, out });
        let passes = if lifetime == Local { awkward_counts(kind) } else { row_counts(kind) };
        sketch.finish(&[out], None).check(target, &passes, SINGLE)
    }
}

/// A stream whose runs of `width` values range from zeros to beyond f16.
fn ranging(sketch: &mut Sketch, width: usize, runs: usize) -> Buffer {
    let size = |run: usize| [1.0, 0.0, 0.05, 1e5][(run / runs + run % runs) % 4];
    sketch.embed(
        sketch.weights.values(&[runs * width, TOKENS], |index, rng| rng.normal() * size(index / width)),
        1.0,
        Stream,
    )
}

/// Two norms side by side in a local buffer, and one into a stream.
fn norm(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (x, y) = (ranging(&mut sketch, width, 1), sketch.stream(96, 1.0));
    let (joined, alone) = (sketch.program.local(96 + width), sketch.program.stream(width));
    for (input, out, column) in [(x, joined, 96), (y, joined, 0), (x, alone, 0)] {
        let width = sketch.program[input].width;
        sketch.push(Op::Norm(Normalize { input, norm: sketch.weights.norm(width), out, parts: 1, column, width }));
    }
    sketch.finish(&[joined, alone], None).check(target, &awkward_counts(kind), SINGLE)
}

/// Each part has an input of its own and then a shared one, and so for weights. Two more norms have no weight.
fn norm_parts(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (all, parts) = (STREAMS * width, STREAMS);
    let (each, one) = (ranging(&mut sketch, width, parts), sketch.operand(width));
    let (local, joined) = (sketch.operand(all), sketch.program.local(2 * all));
    let outs = [joined, sketch.program.local(all), sketch.program.stream(all), sketch.program.local(all)];
    let norms = [
        (each, sketch.weights.norm(width), joined, parts, width, width),
        (one, sketch.weights.norm(all), joined, parts, 0, width),
        (local, sketch.weights.norm(all), outs[1], parts, 0, width),
        (each, WEIGHTLESS, outs[2], parts, 0, width),
        (each, WEIGHTLESS, outs[3], 1, 0, all),
    ];
    for (input, norm, out, parts, column, width) in norms {
        sketch.push(Op::Norm(Normalize { input, norm, out, parts, column, width }));
    }
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), SINGLE)
}

fn norm_add(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, stream) = (ranging(&mut sketch, width, 1), sketch.stream(width, 0.7));
    sketch.push(Op::NormAdd { input, norm: sketch.weights.norm(width), stream, scale: 0.3 });
    sketch.finish(&[stream], None).check(target, &row_counts(kind), SINGLE)
}

/// The norm that follows it reads the whole row.
fn norm_add_parts(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, stream) = (sketch.operand(5 * 96), sketch.stream(5 * 96, 0.7));
    sketch.push(Op::NormAdd { input, norm: sketch.weights.norm(96), stream, scale: 0.3 });
    let normed = sketch.normed(stream, 1);
    sketch.finish(&[stream, normed], None).check(target, &awkward_counts(kind), SINGLE)
}

/// Some gates are so far from zero that their exponential overflows.
fn activate(target: Target, kind: BatchKind, activation: Activation, scale: f32, has_up: bool) -> Outcome {
    let mut sketch = Sketch::new();
    let extreme = |index: usize| index % 97 == 5;
    let gate = sketch.operand_of(AWKWARD, |index, rng| coarse(rng) * if extreme(index) { 64.0 } else { 2.0 });
    let up =
        has_up.then(|| sketch.operand_of(AWKWARD, |index, rng| coarse(rng) / if extreme(index) { 32.0 } else { 1.0 }));
    let out = sketch.program.local(AWKWARD);
    sketch.push(Op::Activate { activation, scale, gate, up, out });
    sketch.finish(&[out], None).check(target, &awkward_counts(kind), SINGLE)
}
