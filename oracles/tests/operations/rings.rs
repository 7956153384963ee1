//! Keep and Previous.

use crate::bounds::{EXACT, judge};
use crate::pass::{Pass, conversations};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::weights::TOKENS;
use crate::{Outcome, Suite, at};
use strata_ops::*;
use strata_oracles::{Errors, Interpreter};

const WIDTH: usize = 576;

pub fn add(suite: &mut Suite) {
    suite.both("ring::within_a_batch", within_a_batch);
    suite.add("ring::between_stages", between_stages);
}

/// A stream that f16 would not hold, and a ring for it.
fn sketch() -> (Sketch, Buffer, Ring) {
    let mut sketch = Sketch::new();
    let x = sketch.embed(sketch.weights.normal(&[WIDTH, TOKENS], 1.0), 1.0, Lifetime::Stream);
    let ring = sketch.program.add_ring(RingSpec { width: WIDTH, reach: 1 });
    (sketch, x, ring)
}

fn within_a_batch(target: Target, kind: BatchKind) -> Outcome {
    let (mut sketch, input, ring) = sketch();
    let out = sketch.program.stream(WIDTH);
    sketch.next_layer();
    sketch.push(Op::Previous { ring, batch: Some(input), out });
    sketch.push(Op::Keep { input, ring, last_only: false });
    let mut passes = conversations(kind);
    if kind == BatchKind::Prompt {
        passes.extend([Pass::prompt(2, 0, 259), Pass::decode(&[(2, 252, 2)])]);
    }
    sketch.finish(&[out], None).check(target, &passes, EXACT)
}

/// One stage keeps its rows, and another reads them and adds rows of its own, as a chain of drafts does.
fn between_stages(target: Target) -> Outcome {
    let (mut sketch, input, ring) = sketch();
    sketch.push(Op::Keep { input, ring, last_only: false });
    let keeper = sketch.stage(None);
    let (input, out) = (sketch.stream(WIDTH, -2.0), sketch.program.stream(WIDTH));
    sketch.push(Op::Previous { ring, batch: None, out });
    sketch.push(Op::Keep { input, ring, last_only: true });
    let model = sketch.finish(&[out], None);
    let reader = model.stage;
    let passes = [
        (keeper, Pass::decode(&[(1, 0, 5)])),
        (keeper, Pass::prompt(0, 0, 133)),
        (reader, Pass::decode(&[(0, 126, 8), (1, 0, 4)])),
        (reader, Pass::decode(&[(1, 2, 4), (0, 134, 1)])),
        (reader, Pass::decode(&[(0, 135, 1)])),
    ];
    let setup = Setup::default();
    let mut backend = target.open(&model.program, &setup)?;
    let (mut interpreter, mut errors) =
        (Interpreter::following(&model.program, setup.limits.kv, &*backend), Errors::new(EXACT));
    for (stage, pass) in &passes {
        at(pass, backend.run(*stage, &pass.batch()))?;
        interpreter.run(*stage, &pass.batch());
        if *stage == reader {
            at(pass, model.compare(&mut *backend, &interpreter, &mut errors))?;
        }
    }
    judge(&errors)
}
