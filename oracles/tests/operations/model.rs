//! A program under test, and its comparison with the interpreter.

use crate::pass::Pass;
use crate::target::{Setup, Target};
use crate::weights::Weights;
use crate::{Outcome, at, bounds};
use strata_ops::*;
use strata_oracles::{Bound, Errors, Interpreter};

/// A program in the making, whose inputs are rows of tables.
pub struct Sketch {
    pub weights: Weights,
    pub program: Program,
    layers: Vec<Vec<Op>>,
}

impl Sketch {
    pub fn new(weights: Weights) -> Self {
        Self { weights, program: Program::default(), layers: vec![Vec::new()] }
    }

    pub fn push(&mut self, op: Op) {
        self.layers.last_mut().expect("there is always a layer").push(op);
    }

    pub fn next_layer(&mut self) {
        self.layers.push(Vec::new());
    }

    /// A new buffer that holds each token's row of a table.
    pub fn embed(&mut self, table: &str, scale: f32, lifetime: Lifetime) -> Buffer {
        let table = self.weights.tensor(table);
        let out = self.program.add_buffer(BufferSpec { width: table.columns(), lifetime });
        self.push(Op::Embed { table, scale, out });
        out
    }

    pub fn input(&mut self, table: &str) -> Buffer {
        self.embed(table, 1.0, Lifetime::Local)
    }

    /// Ends a stage, and starts the next.
    pub fn stage(&mut self, head: Option<Head>) -> StageId {
        let layers = std::mem::replace(&mut self.layers, vec![Vec::new()]);
        self.program.add_stage(Stage { layers, head, prompts: true })
    }

    /// Ends the stage that a [`Model`] runs, and names the buffers that hold its results.
    pub fn finish(mut self, results: &[Buffer], head: Option<Head>) -> Model {
        let stage = self.stage(head);
        Model { program: self.program, stage, results: results.to_vec(), _weights: self.weights }
    }
}

pub struct Model {
    pub program: Program,
    pub stage: StageId,
    pub results: Vec<Buffer>,
    _weights: Weights,
}

impl Model {
    pub fn head(&self) -> &Head {
        self.program[self.stage].head.as_ref().expect("the stage has a head")
    }

    /// The width of the first result.
    pub fn width(&self) -> usize {
        self.program[self.results[0]].width
    }

    /// Runs passes, and gives the first result's rows from all of them.
    pub fn run(&self, backend: &mut dyn Backend, passes: &[Pass]) -> Outcome<Vec<f32>> {
        let mut rows = Vec::new();
        for pass in passes {
            at(pass, backend.run(self.stage, &pass.batch()))?;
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
        let mut interpreter = target.interpreter(&self.program, setup.limits.kv);
        let (mut errors, mut rows) = (Errors::new(bound), Vec::new());
        for pass in passes {
            rows.extend(self.run(&mut *backend, std::slice::from_ref(pass))?);
            interpreter.run(self.stage, &pass.batch());
            at(pass, self.compare(&mut *backend, &interpreter, &mut errors))?;
        }
        bounds::judge(&errors).map(|()| rows)
    }
}
