//! A program under test, and its comparison with the interpreter.

use crate::pass::Pass;
use crate::target::{Setup, Target};
use crate::weights::Weights;
use crate::{Outcome, at, bounds};
use std::ops::Range;
use strata_ops::*;
use strata_oracles::{Bound, Errors, Interpreter};

/// Makes a row for a feed, from its token and its position.
pub type Feeder = Box<dyn Fn(u32, usize) -> Vec<f32>>;

struct Fed(Vec<Vec<f32>>);

impl Feed for Fed {
    fn fill(&self, _: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()> {
        self.0[rows].iter().zip(out.chunks_mut(stride)).for_each(|(row, out)| out[..row.len()].copy_from_slice(row));
        Ok(())
    }
}

pub struct Model {
    pub program: Program,
    pub stage: StageId,
    pub results: Vec<Buffer>,
    pub feeder: Option<Feeder>,
    pub _weights: Weights,
}

impl Model {
    pub fn head(&self) -> &Head {
        self.program[self.stage].head.as_ref().expect("the stage has a head")
    }

    /// The width of the first result.
    pub fn width(&self) -> usize {
        self.program[self.results[0]].width
    }

    /// Gives `run` the batch of a pass, with its feed.
    pub fn feeding<T>(&self, pass: &Pass, run: impl FnOnce(&Batch) -> T) -> T {
        let rows =
            |feeder: &Feeder| pass.tokens.iter().zip(pass.rows()).map(|(&token, (_, at))| feeder(token, at)).collect();
        let fed = self.feeder.as_ref().map(rows).map(Fed);
        run(&Batch { feed: fed.as_ref().map(|fed| fed as _), ..pass.batch() })
    }

    /// Runs passes, and gives the first result's rows from all of them.
    pub fn run(&self, backend: &mut dyn Backend, passes: &[Pass]) -> Outcome<Vec<f32>> {
        let mut rows = Vec::new();
        for pass in passes {
            at(pass, self.feeding(pass, |batch| backend.run(self.stage, batch)))?;
            rows.extend(at(pass, backend.read(self.results[0]))?);
        }
        Ok(rows)
    }

    /// Compares the results of the batch that both have just run.
    pub fn compare(&self, backend: &mut dyn Backend, interpreter: &Interpreter, errors: &mut Errors) -> Outcome {
        for &buffer in &self.results {
            at(buffer, errors.add(&backend.read(buffer)?, interpreter.read(buffer)))?;
        }
        Ok(())
    }

    /// Compares the results of every pass with the interpreter's.
    pub fn check(&self, target: Target, passes: &[Pass], bound: Bound) -> Outcome {
        self.checked_run(target, passes, bound).map(drop)
    }

    /// As [`check`](Self::check), and gives what [`run`](Self::run) would.
    pub fn checked_run(&self, target: Target, passes: &[Pass], bound: Bound) -> Outcome<Vec<f32>> {
        let setup = Setup::default();
        let mut backend = target.open(&self.program, &setup)?;
        let mut interpreter = Interpreter::following(&self.program, setup.limits.kv, &*backend);
        let (mut errors, mut rows) = (Errors::new(bound), Vec::new());
        for pass in passes {
            rows.extend(self.run(&mut *backend, std::slice::from_ref(pass))?);
            self.feeding(pass, |batch| interpreter.run(self.stage, batch));
            at(pass, self.compare(&mut *backend, &interpreter, &mut errors))?;
        }
        bounds::judge(&errors).map(|()| rows)
    }

    /// Demands that a target's results have the bits of the fastest CPU kernels, if it claims to.
    pub fn like_the_cpu(&self, target: Target, passes: &[Pass], rows: &[f32]) -> Outcome {
        let standard = Target::fastest_cpu();
        if standard != target && target.has_cpu_bits()? {
            let expected = self.run(&mut *standard.open(&self.program, &Setup::default())?, passes)?;
            at(format!("against {standard}"), strata_oracles::identical(rows, &expected, self.width()))?;
        }
        Ok(())
    }
}
