//! Head.

use crate::bounds::{INT8, SINGLE, judge};
use crate::model::Model;
use crate::pass::{Pass, row_counts};
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, at, ensure};
use std::ops::Range;
use strata_gguf::WeightType::{self, *};
use strata_gguf::{Rng, quantize, random_blocks};
use strata_ops::sift::{Change, Draw, Sieve, TILE};
use strata_ops::*;
use strata_oracles::{Errors, Interpreter, identical};

const WIDTH: usize = 256;
const VOCABULARY: usize = 1003;

pub fn add(suite: &mut Suite) {
    suite.add("head::real", |target| {
        check(target, &model(Q6_K, 248_320, |_| ()), &[(Pass::decode(&[(0, 0, 3)]), 1..3)])
    });
    for ty in [F32, Q6_K] {
        suite.add(format!("head::{ty}"), move |target| check(target, &model(ty, VOCABULARY, |_| ()), &calls()));
        suite.add(format!("head::no_norm::{ty}"), move |target| variant(target, ty, |head| head.norm = None));
    }
    suite.add("head::capped", |target| variant(target, F32, |head| head.cap = Some(5.0)));
    suite.add("head::requantized", requantized);
    suite.add("head::ties", ties);
    suite.add("head::sift", sift);
    suite.add("head::nan", |target| not_finite(target, f32::NAN));
    suite.add("head::infinity", |target| not_finite(target, f32::INFINITY));
}

/// Batches, and the rows of each that the head takes.
fn calls() -> Vec<(Pass, Range<usize>)> {
    let prompt = Pass::prompt(0, 0, 141);
    let decodes = row_counts(BatchKind::Decode).into_iter().zip([0..1, 1..4, 0..32]);
    decodes.chain([(prompt.clone(), 140..141), (prompt, 70..134)]).collect()
}

fn model(ty: WeightType, vocabulary: usize, edit: impl FnOnce(&mut [u8])) -> Model {
    let mut sketch = Sketch::new();
    let (input, norm) = (sketch.stream(WIDTH, 3.0), Some(sketch.weights.norm(WIDTH)));
    let tensor = sketch.weights.bytes(&[WIDTH, vocabulary], ty, |seed, bytes| {
        random_blocks(ty, seed, 0.25, bytes);
        edit(bytes);
    });
    sketch.finish(&[input], Some(Head { input, norm, matrix: tensor.into(), scale: 0.7, cap: None }))
}

fn variant(target: Target, ty: WeightType, change: impl FnOnce(&mut Head)) -> Outcome {
    let mut model = model(ty, VOCABULARY, |_| ());
    change(model.program.stages[model.stage.index()].head.as_mut().expect("the stage has a head"));
    check(target, &model, &calls())
}

/// Runs a pass, and gives each row's choice and logits.
fn choose(
    model: &Model,
    backend: &mut dyn Backend,
    pass: &Pass,
    rows: Range<usize>,
) -> Outcome<Vec<(Choice, Vec<f32>)>> {
    backend.run(model.stage, &pass.batch())?;
    let choices = backend.head(rows.clone())?;
    ensure(choices.len() == rows.len(), || format!("{} choices for the rows {rows:?}", choices.len()))?;
    choices.into_iter().zip(rows).map(|(choice, row)| Ok((choice, backend.logits(row)?))).collect()
}

/// The logits answer to the interpreter, and the choice to the logits.
fn check(target: Target, model: &Model, calls: &[(Pass, Range<usize>)]) -> Outcome {
    let setup = Setup::default();
    let mut backend = target.open(&model.program, &setup)?;
    let mut interpreter = Interpreter::following(&model.program, setup.limits.kv, &*backend);
    let mut errors = Errors::new(if model.head().matrix.tensor.ty.is_float() { SINGLE } else { INT8 });
    for (pass, rows) in calls {
        let (choices, logits): (Vec<_>, Vec<_>) =
            at(pass, choose(model, &mut *backend, pass, rows.clone()))?.into_iter().unzip();
        interpreter.run(model.stage, &pass.batch());
        at(pass, errors.add(&logits.concat(), &interpreter.logits(model.head(), rows.clone())))?;
        for (row, (choice, logits)) in rows.clone().zip(choices.iter().zip(&logits)) {
            let best = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
            let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - f64::from(logits[best])).exp()).sum();
            let right = choice.token as usize == best && (f64::from(choice.probability) * total - 1.0).abs() < 1e-4;
            ensure(right, || format!("{pass:?}: row {row} gives {choice:?}, its logits {best} at {}", 1.0 / total))?;
        }
    }
    judge(&errors)
}

/// A head that is requantized as it is loaded, in several pieces, has the logits of one that was stored so.
fn requantized(target: Target) -> Outcome {
    const ROWS: usize = 25_003;
    let mut converted = model(Q6_K, ROWS, |_| ());
    let matrix = &mut converted.program.stages[converted.stage.index()].head.as_mut().expect("it has a head").matrix;
    let stored = model(Q4_0, ROWS, |bytes| quantize(Q4_0, &matrix.tensor.to_f32(), bytes));
    *matrix = matrix.requantized(Q4_0);
    let logits = |model: &Model| -> Outcome<Vec<f32>> {
        let mut backend = target.open(&model.program, &Setup::default())?;
        let rows = choose(model, &mut *backend, &Pass::decode(&[(0, 0, 3)]), 0..3)?;
        Ok(rows.into_iter().flat_map(|(_, logits)| logits).collect())
    };
    Ok(identical(&logits(&stored)?, &logits(&converted)?, ROWS)?)
}

/// The matrix repeats itself, so every row's best logit comes many times, at every distance from the edge of a tile.
fn ties(target: Target) -> Outcome {
    const PERIOD: usize = 37;
    let period = F32.row_bytes(WIDTH) * PERIOD;
    let model = model(F32, VOCABULARY, |bytes| (period..bytes.len()).for_each(|at| bytes[at] = bytes[at - period]));
    let mut backend = target.open(&model.program, &Setup::default())?;
    for (choice, logits) in choose(&model, &mut *backend, &Pass::prompt(0, 0, 32), 0..32)? {
        ensure(logits[PERIOD..] == logits[..VOCABULARY - PERIOD], || "equal rows gave unequal logits".into())?;
        ensure((choice.token as usize) < PERIOD, || format!("{choice:?} is not the first of its equals"))?;
    }
    drop(backend);
    check(target, &model, &calls())
}

/// One weight is not finite. Where that makes a logit `−∞`, the row is still sound.
fn not_finite(target: Target, weight: f32) -> Outcome {
    const TOKEN: usize = 700;
    let model = model(F32, VOCABULARY, |bytes| bytes[4 * WIDTH * TOKEN..][..4].copy_from_slice(&weight.to_le_bytes()));
    let mut backend = target.open(&model.program, &Setup::default())?;
    for (choice, logits) in choose(&model, &mut *backend, &Pass::prompt(0, 0, 32), 0..32)? {
        let logit = logits[TOKEN];
        let told = choice.probability.is_finite() == (logit == f32::NEG_INFINITY);
        let right = told && !logit.is_finite() && (choice.token as usize) < VOCABULARY;
        ensure(right, || format!("a weight of {weight} gave the logit {logit} and {choice:?}"))?;
    }
    Ok(())
}

/// A backend's pass over a row gives what the host's does. Only a draw that falls on an edge may differ.
fn sift(target: Target) -> Outcome {
    const TOKENS: u32 = 2 * TILE as u32 + 1003;
    let model = model(Q8_0, TOKENS as usize, |bytes| {
        bytes.copy_within(..100 * Q8_0.row_bytes(WIDTH), 5000 * Q8_0.row_bytes(WIDTH))
    });
    let (mut backend, mut rng) = (target.open(&model.program, &Setup::default())?, Rng::new(1));
    backend.run(model.stage, &Pass::decode(&[(0, 0, 3)]).batch())?;
    backend.head(0..3)?;
    let (logits, mut on_edges) = (backend.logits(2)?, 0);
    for case in 0..60 {
        let change =
            |token| Change { token, bias: [3.0, f32::NEG_INFINITY][token as usize % 2], divisor: 1.5, penalty: 0.25 };
        let changes: Vec<_> = (0..TOKENS).filter(|_| rng.below(90) < case % 3 * 7).map(change).collect();
        let mask: Vec<_> = (0..[0, 1, 200, 400][case % 4]).map(|_| rng.next_u64() as u32).collect();
        let (probe, shares) = (rng.below(TOKENS as usize) as u32, [(); 2].map(|()| rng.below(1000) as f64 / 1000.0));
        let sieve = Sieve {
            changes: &changes,
            mask: (case % 5 < 2).then_some(&mask),
            above: (case % 7 < 2).then(|| (probe % 100, logits[probe as usize % 100])),
            count: [0, 1, 20, 128, 300][rng.below(5)],
            draw: [None, Some(0.7), Some(1e-40), Some(5.0)][rng.below(4)]
                .map(|temperature| Draw { temperature, shares }),
            probe,
        };
        let (found, expected) = (backend.sift(2, &sieve)?, sieve.row(&logits));
        let weighs_alike = found.log_mass == expected.log_mass || (found.log_mass - expected.log_mass).abs() < 2e-6;
        let is_right = found.best == expected.best && found.probed == expected.probed && weighs_alike;
        ensure(is_right && found.drawn.is_some() == expected.drawn.is_some(), || {
            format!("case {case}: {found:?}, not {expected:?}")
        })?;
        on_edges += usize::from(found.drawn != expected.drawn);
    }
    ensure(on_edges < 2, || format!("{on_edges} draws differ"))
}
