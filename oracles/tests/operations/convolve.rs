//! Convolve.

use crate::bounds::SINGLE;
use crate::pass::{long_wanderings, wanderings};
use crate::sketch::Sketch;
use crate::target::Target;
use crate::{Outcome, Suite};
use strata_ops::*;

#[derive(Clone, Copy)]
pub struct Shape {
    taps: usize,
    dilation: usize,
    times: bool,
}

pub const DILATED: Shape = Shape { taps: 4, dilation: 3, times: false };

pub const SHORT: Shape = Shape { taps: 3, dilation: 1, times: true };

pub fn add(suite: &mut Suite) {
    suite.both("convolve::added", |target, kind| added(target, kind, DILATED, 96));
    suite.both("convolve::gated", |target, kind| gated(target, kind, 288));
    let far = Shape { taps: 8, dilation: 20, times: true };
    suite.both("convolve::beyond_a_chunk", move |target, kind| added(target, kind, far, 32));
    suite.heavy().both("convolve::real::qwen4exp", |target, kind| added(target, kind, DILATED, 10240));
    suite.heavy().both("convolve::real::lfm2moe", |target, kind| gated(target, kind, 2048));
}

impl Shape {
    pub fn push(self, sketch: &mut Sketch, input: Buffer, result: Convolved) {
        let (width, dilation) = (sketch.program[input].width, self.dilation);
        let (times, taps) =
            (self.times.then(|| sketch.operand(width)), sketch.weights.normal(&[self.taps, width], 0.5));
        let ring = sketch.program.add_ring(RingSpec { width, reach: (self.taps - 1) * dilation });
        sketch.push(Op::Convolve(Box::new(Convolve { input, times, taps, dilation, ring, result })));
    }

    /// Adds the operation with a gate, and gives its result.
    pub fn push_gated(self, sketch: &mut Sketch, width: usize) -> Buffer {
        let (input, gate, out) = (sketch.operand(width), sketch.operand(width), sketch.program.local(width));
        self.push(sketch, input, Convolved::Gated { gate, out });
        out
    }
}

fn added(target: Target, kind: BatchKind, shape: Shape, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let (input, stream) = (sketch.operand(width), sketch.stream(width, 0.3));
    shape.push(&mut sketch, input, Convolved::Added { stream });
    sketch.finish(&[stream], None).check(target, &long_wanderings(kind), SINGLE)
}

fn gated(target: Target, kind: BatchKind, width: usize) -> Outcome {
    let mut sketch = Sketch::new();
    let out = SHORT.push_gated(&mut sketch, width);
    sketch.finish(&[out], None).check(target, &wanderings(kind), SINGLE)
}
