//! ReadStreams, WriteStreams and Recall.

use crate::bounds::SINGLE;
use crate::pass::{awkward_counts, row_counts};
use crate::sketch::Sketch;
use crate::target::Target;
use crate::weights::{TOKENS, coarse};
use crate::{Outcome, Suite};
use strata_ops::*;

/// The mixes of a layer with a Sinkhorn matrix: weights to read, weights to write, and the matrix.
pub const MIXES: usize = 2 * STREAMS + STREAMS * STREAMS;

pub const SINKHORN: Sinkhorn = Sinkhorn { scale: 1.3, rounds: 20, eps: 1e-6 };

pub fn add(suite: &mut Suite) {
    of_width(suite, "streams", 96);
    of_width(&mut suite.heavy(), "streams::real::2560", 2560);
    of_width(&mut suite.heavy(), "streams::real::4096", 4096);
    // Far from its limit, the matrix shows the order and the number of the steps, and `eps`.
    let unsettled = Some(Sinkhorn { rounds: 2, eps: 0.02, ..SINKHORN });
    suite.both("streams::write::two_rounds", move |target, kind| write(target, kind, 32, unsettled));
}

fn of_width(suite: &mut Suite, name: &str, width: usize) {
    suite.both(format!("{name}::read"), move |target, kind| read(target, kind, width));
    suite.both(format!("{name}::write::plain"), move |target, kind| write(target, kind, width, None));
    suite.both(format!("{name}::write::sinkhorn"), move |target, kind| write(target, kind, width, Some(SINKHORN)));
    suite.both(format!("{name}::recall"), move |target, kind| recall(target, kind, width));
}

/// A stream of mixes. A few are so far from zero that their exponential overflows.
fn mixes(sketch: &mut Sketch, width: usize) -> Buffer {
    let table =
        sketch.weights.values(&[width, TOKENS], |index, rng| rng.normal() * if index % 61 == 7 { 150.0 } else { 1.0 });
    sketch.embed(table, 1.0, Lifetime::Stream)
}

fn read(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (local, stream) = (sketch.operand(STREAMS * width), sketch.stream(STREAMS * width, 0.7));
    let gated = Blend::Gated { gates: sketch.operand(STREAMS * width) };
    let bias = sketch.weights.normal(&[MIXES], 1.0);
    let weighted = Blend::Weighted { mixes: mixes(&mut sketch, MIXES), scale: 0.6, bias, eps: 0.02 };
    let mut outs = Vec::new();
    for (input, blend) in [(local, gated), (stream, weighted), (stream, Blend::Mean)] {
        for lifetime in [Lifetime::Local, Lifetime::Stream] {
            let out = sketch.buffer(width, lifetime);
            sketch.push(Op::ReadStreams(Box::new(ReadStreams { input, blend: blend.clone(), out })));
            outs.push(out);
        }
    }
    sketch.finish(&outs, None).check(target, &awkward_counts(kind), SINGLE)
}

fn write(target: Target, kind: BatchKind, width: usize, sinkhorn: Option<Sinkhorn>) -> Outcome {
    let mut sketch = Sketch::new();
    let (result, streams) = (sketch.stream(width, 0.9), sketch.stream(STREAMS * width, 1.1));
    let (count, column) = if sinkhorn.is_some() { (MIXES, STREAMS) } else { (STREAMS, 0) };
    let (mixes, bias) = (mixes(&mut sketch, count), sinkhorn.map(|_| sketch.weights.normal(&[count], 1.0)));
    sketch.push(Op::WriteStreams(Box::new(WriteStreams {
        result,
        streams,
        mixes,
        column,
        scale: 0.25,
        bias,
        sinkhorn,
    })));
    sketch.finish(&[streams], None).check(target, &row_counts(kind), SINGLE)
}

/// Some keys are zeros, and some so small that their product is under the floor.
fn recall(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let size = |index: usize, sizes: [f32; 2]| sizes.get(index / width % 7).copied().unwrap_or(1.0);
    let [keys, queries] = [[0.0, 0.5f32.powi(12)], [1.0, 0.5f32.powi(12)]]
        .map(|sizes| sketch.operand_of(STREAMS * width, |index, rng| coarse(rng) * size(index, sizes)));
    let (value, out) = (sketch.operand(width), sketch.program.local(STREAMS * width));
    let streams = sketch.stream(STREAMS * width, 0.3);
    sketch.push(Op::Recall(Recall { keys, queries, value, out, streams }));
    sketch.finish(&[out, streams], None).check(target, &awkward_counts(kind), SINGLE)
}
