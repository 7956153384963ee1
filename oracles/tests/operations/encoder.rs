//! What images need: the operations of their encoder, rotary positions from a stream, and a batch's own embeddings.

use crate::bounds::{self, EXACT, HALF, SINGLE};
use crate::model::Model;
use crate::pair::Pair;
use crate::pass::{Pass, conversations, row_counts};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, at, attend, select};
use std::ops::Range;
use strata_gguf::WeightType;
use strata_ops::kv::KvFormat;
use strata_ops::*;
use strata_oracles::{Bound, Errors, Interpreter};

pub fn add(suite: &mut Suite) {
    for width in [32, 288] {
        suite.add(format!("encoder::layer_norm::{width}"), move |target| layer_norm(target, width));
    }
    suite.add("encoder::clamp_and_activate", clamp_and_activate);
    suite.both("layer_norm", in_a_decoder);
    for ty in [WeightType::F32, WeightType::F16, WeightType::BF16] {
        suite.add(format!("encoder::half_a_group::{ty}"), move |target| half_a_group(target, ty, &[48, 80, 336], 96));
    }
    for (heads, width) in [(4, 72), (1, 64), (2, 80), (4, 8)] {
        suite.add(format!("encoder::attend_all::{width}"), move |target| {
            attend_all(target, heads, width, Form::Plain, &ROWS)
        });
    }
    for form in [Form::Normed, Form::InRuns] {
        suite.add(format!("encoder::attend_all::{form:?}"), move |target| attend_all(target, 4, 72, form, &ROWS));
    }
    for kv in [KvFormat::F16, KvFormat::Q8_0] {
        suite.add(format!("attend::mutual::{kv}"), move |target| mutual(target, kv));
    }
    suite.both("positions::attend", attend_by_stream);
    suite.both("positions::pool_and_select", select_by_stream);
    suite.both("embed::from_the_feed", own_embeddings);
    suite.heavy().add("encoder::real::layer_norm", |target| layer_norm(target, 1152));
    suite.heavy().add("encoder::real::half_a_group", |target| half_a_group(target, WeightType::F16, &[4304], 1152));
    suite.heavy().add("encoder::real::attend_all", |target| attend_all(target, 16, 72, Form::Normed, &[1100]));
}

/// More than a block of queries, then fewer than a tile of keys, with what the first left behind them.
const ROWS: [usize; 3] = [132, 64, 12];

/// Compares on a backend that takes only prompts, each as one chunk.
fn check(target: Target, model: &Model, rows: &[usize], bound: Bound) -> Outcome {
    let most = rows[0].next_multiple_of(64);
    let mut setup = Setup::with_context(KvFormat::F16, most);
    (setup.limits.chunk, setup.limits.span, setup.limits.decode_rows, setup.threads) = (most, most, 0, 2);
    let mut backend = target.open(&model.program, &setup)?;
    let mut interpreter = Interpreter::following(&model.program, setup.limits.kv, &*backend);
    let mut errors = Errors::new(bound);
    for (slot, &rows) in rows.iter().enumerate() {
        let pass = Pass::prompt(slot, 0, rows).moved_to(0);
        at(&pass, model.feeding(&pass, |batch| backend.run(model.stage, batch)))?;
        model.feeding(&pass, |batch| interpreter.run(model.stage, batch));
        at(&pass, model.compare(&mut *backend, &interpreter, &mut errors))?;
    }
    bounds::judge(&errors)
}

fn layer_norm(target: Target, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (stream, out) = (sketch.stream(width, 0.3), sketch.program.local(width));
    let weights = &sketch.weights;
    let norm = LayerNorm { weight: weights.gains(width), bias: weights.normal(&[width], 0.3), eps: 0.02 };
    // The shift has a mean, which the norm must take off.
    let affine = Affine { scale: None, bias: Some(weights.gains(width)) };
    let matrix = Matrix { affine, ..weights.matrix([32, width], WeightType::F32) };
    let input = sketch.operand(32);
    sketch.push(Op::ProjectAdd { input, matrix, scale: 1.0, stream });
    sketch.push(Op::LayerNorm { input: stream, norm, out });
    check(target, &sketch.finish(&[stream, out], None), &ROWS, SINGLE)
}

/// Between products, which must see what it wrote.
fn in_a_decoder(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let (stream, [normed, clamped]) = (sketch.stream(288, 1.0), [288; 2].map(|width| sketch.program.local(width)));
    let norm = LayerNorm { weight: sketch.weights.gains(288), bias: sketch.weights.normal(&[288], 0.3), eps: 0.02 };
    sketch.push(Op::LayerNorm { input: stream, norm, out: normed });
    sketch.push(Op::Clamp { input: normed, least: -0.5, most: 1.25, out: clamped });
    let results = [normed, clamped].map(|input| sketch.project(input, WeightType::Q8_0, 64, Lifetime::Stream));
    sketch.finish(&results, None).check(target, &row_counts(kind), bounds::INT8)
}

/// In a width that is no multiple of 32.
fn clamp_and_activate(target: Target) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, [clamped, out]) = (sketch.operand(528), [528; 2].map(|width| sketch.program.local(width)));
    sketch.push(Op::Clamp { input, least: -0.3, most: 0.6, out: clamped });
    sketch.push(Op::Activate { activation: Activation::Gelu, scale: 1.0, gate: input, up: Some(clamped), out });
    check(target, &sketch.finish(&[clamped, out], None), &ROWS, SINGLE)
}

/// Products whose width is no multiple of 32.
fn half_a_group(target: Target, ty: WeightType, widths: &[usize], rows: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let stream = sketch.stream(rows, 0.3);
    for &width in widths {
        let (input, deviation) = (sketch.operand(width), (width as f32).sqrt().recip());
        let tensor = sketch.weights.typed(&[width, rows], ty, &mut |_, rng| deviation * rng.normal());
        let matrix = Matrix { affine: Affine { scale: None, bias: Some(sketch.weights.gains(rows)) }, ..tensor.into() };
        sketch.push(Op::ProjectAdd { input, matrix, scale: 1.0, stream });
    }
    check(target, &sketch.finish(&[stream], None), &ROWS, SINGLE)
}

/// A stream of positions that have nothing to do with the cells.
fn positions(sketch: &mut Sketch, pairs: usize) -> Option<Positions> {
    let stream = sketch.feed(19, Lifetime::Stream, |rng, _| (0..19).map(|_| rng.below(1 << 20) as f32).collect());
    Some(Positions { stream, columns: (0..pairs).map(|pair| 7 * pair % 19).collect() })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    /// With norms, and two sections.
    Normed,
    /// In runs of four rows, with no positions.
    InRuns,
}

fn attend_all(target: Target, heads: usize, width: usize, form: Form, rows: &[usize]) -> Outcome {
    let mut sketch = Sketch::new();
    let mut rope = attend::Turn::halves(width / 2).rope();
    match form {
        Form::InRuns => rope.frequencies.fill(0.0),
        _ => rope.positions = positions(&mut sketch, width / 2),
    }
    let (qkv, out) = ([(); 3].map(|()| sketch.operand(heads * width)), sketch.program.local(heads * width));
    let norm = |part| Norm { weight: (part < 2).then(|| sketch.weights.gains(width)), eps: 0.02 };
    let (norms, run) = ((form == Form::Normed).then(|| [0, 1, 2].map(norm)), (form == Form::InRuns).then_some(4));
    let (sections, scale) = (1 + usize::from(form == Form::Normed), 1.5 / (width as f32).sqrt());
    sketch.push(Op::AttendAll(Box::new(AttendAll { qkv, norms, heads, rope, sections, run, scale, out })));
    check(target, &sketch.finish(&[out], None), rows, if target.is_gpu() { HALF } else { SINGLE })
}

/// Says that the rows see each other.
struct Mutual<'a>(Option<&'a dyn Feed>);

impl Feed for Mutual<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()> {
        self.0.expect("the model feeds its operands").fill(buffer, rows, stride, out)
    }

    fn is_mutual(&self) -> bool {
        true
    }
}

/// Text and images take turns. One image is longer than the window and than all that it has to spare.
fn mutual(target: Target, kv: KvFormat) -> Outcome {
    let mut sketch = Sketch::new();
    let mut op = attend::PLAIN.op(&mut sketch, None);
    sketch.program.caches[op.cache.index()].cells = Cells::Window(72);
    (op.q_norm, op.k_norm, op.rope.frequencies) = (None, None, Vec::new());
    let results: Vec<_> = op.out.into_iter().collect();
    sketch.push(Op::Attend(Box::new(op)));
    let (model, mut setup) = (sketch.finish(&results, None), Setup::with_context(kv, 704));
    (setup.limits.chunk, setup.limits.span) = (320, 320);
    let (mut backend, mut errors) = (target.open(&model.program, &setup)?, Errors::new(HALF));
    let (mut interpreter, mut position) = (Interpreter::following(&model.program, kv, &*backend), 0);
    for (turn, rows) in [3, 20, 250, 301, 70, 1, 9].into_iter().enumerate() {
        let pass = Pass::prompt(0, position, rows);
        let ran = model.feeding(&pass, |batch| {
            let feed = Mutual(batch.feed);
            let batch = if turn % 2 == 1 { Batch { feed: Some(&feed), ..*batch } } else { *batch };
            interpreter.run(model.stage, &batch);
            backend.run(model.stage, &batch)
        });
        at(&pass, ran)?;
        at(&pass, model.compare(&mut *backend, &interpreter, &mut errors))?;
        position += rows;
    }
    bounds::judge(&errors)
}

/// Ends a model, and makes its ropes turn by a stream.
fn turned_by_stream(build: impl FnOnce(&mut Sketch) -> Vec<Buffer>, pairs: usize) -> Model {
    let mut sketch = Sketch::new();
    let fed = positions(&mut sketch, pairs);
    let results = build(&mut sketch);
    let mut model = sketch.finish(&results, None);
    model.program.stages[0]
        .layers
        .iter_mut()
        .flatten()
        .filter_map(Op::rope_mut)
        .for_each(|rope| rope.positions = fed.clone());
    model
}

fn attend_by_stream(target: Target, kind: BatchKind) -> Outcome {
    let build = |sketch: &mut Sketch| {
        let op = attend::PLAIN.op(sketch, None);
        let results = op.out.into_iter().collect();
        sketch.push(Op::Attend(Box::new(op)));
        results
    };
    let model = turned_by_stream(build, 32);
    let (mut pair, mut errors) = (Pair::poisoned(target, &model, KvFormat::F32)?, Errors::new(bounds::HALF));
    for pass in conversations(kind) {
        pair.run(model.stage, &pass)?;
        at(&pass, model.compare(&mut *pair.backend, &pair.interpreter, &mut errors))?;
    }
    pair.finish().and(bounds::judge(&errors))
}

fn select_by_stream(target: Target, kind: BatchKind) -> Outcome {
    select::short(target, kind, &turned_by_stream(|sketch| vec![select::PLAIN.push(sketch)], 32), KvFormat::F16)
}

/// Has embeddings for two rows in three.
struct Embeddings(Vec<Vec<f32>>);

impl Feed for Embeddings {
    fn fill(&self, _: Buffer, _: Range<usize>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("nothing else is fed")
    }

    fn embedding(&self, row: usize) -> Option<&[f32]> {
        (row % 3 != 1).then(|| &*self.0[row])
    }
}

fn own_embeddings(target: Target, kind: BatchKind) -> Outcome {
    let mut sketch = Sketch::new();
    let out = sketch.program.stream(2 * 96);
    sketch.push(Op::Embed { table: sketch.weights.inputs(96), scale: 0.5, replaceable: true, out });
    let kept = sketch.embed(sketch.weights.inputs(32), 0.5, Lifetime::Stream);
    let (model, setup) = (sketch.finish(&[out, kept], None), Setup::default());
    let (mut backend, mut errors) = (target.open(&model.program, &setup)?, Errors::new(EXACT));
    let mut interpreter = Interpreter::following(&model.program, setup.limits.kv, &*backend);
    let feed = Embeddings((0..141).map(|row| (0..96).map(|column| (100 * row + column) as f32).collect()).collect());
    for pass in row_counts(kind) {
        let batch = Batch { feed: Some(&feed), ..pass.batch() };
        at(&pass, backend.run(model.stage, &batch))?;
        interpreter.run(model.stage, &batch);
        at(&pass, model.compare(&mut *backend, &interpreter, &mut errors))?;
    }
    bounds::judge(&errors)
}
