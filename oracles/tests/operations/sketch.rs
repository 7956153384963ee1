//! A program in the making.

use crate::model::{Feeder, Model};
use crate::weights::{TOKENS, Weights, coarse};
use strata_gguf::{Rng, Tensor, WeightType};
use strata_ops::*;

pub struct Sketch {
    pub weights: Weights,
    pub program: Program,
    /// The buffer from which [operands](Self::operand) are projected, and the type of their matrices.
    pub source: Option<(Buffer, WeightType)>,
    layers: Vec<Vec<Op>>,
    feeder: Option<Feeder>,
}

impl Sketch {
    pub fn new() -> Self {
        let (program, layers) = (Program::default(), vec![Vec::new()]);
        Self { weights: Weights::new(), program, source: None, layers, feeder: None }
    }

    fn layer(&mut self) -> &mut Vec<Op> {
        self.layers.last_mut().expect("there is always a layer")
    }

    pub fn push(&mut self, op: Op) {
        self.layer().push(op);
    }

    pub fn next_layer(&mut self) {
        self.layers.push(Vec::new());
    }

    pub fn buffer(&mut self, width: usize, lifetime: Lifetime) -> Buffer {
        self.program.add_buffer(BufferSpec { width, lifetime })
    }

    /// A new buffer that holds each token's row of a table.
    pub fn embed(&mut self, table: Tensor, scale: f32, lifetime: Lifetime) -> Buffer {
        let out = self.buffer(table.columns(), lifetime);
        self.push(Op::Embed { table, scale, replaceable: false, out });
        out
    }

    pub fn input(&mut self, table: Tensor) -> Buffer {
        self.embed(table, 1.0, Lifetime::Local)
    }

    /// A new stream, with values of this deviation.
    pub fn stream(&mut self, width: usize, deviation: f32) -> Buffer {
        self.embed(self.weights.inputs(width), deviation, Lifetime::Stream)
    }

    /// A new local buffer for an operation to read. Without a source, f16 holds its values exactly.
    pub fn operand(&mut self, width: usize) -> Buffer {
        self.operand_of(width, |_, rng| coarse(rng))
    }

    /// As [`operand`](Self::operand). Without a source, `value` makes the table of inputs.
    pub fn operand_of(&mut self, width: usize, value: impl FnMut(usize, &mut Rng) -> f32) -> Buffer {
        match self.source {
            Some((input, ty)) => self.project(input, ty, width, Lifetime::Local),
            None => self.input(self.weights.values(&[width, TOKENS], value)),
        }
    }

    /// A new buffer that the batch's feed fills. `row` is given a position, and a generator seeded by it and the token.
    pub fn feed(
        &mut self,
        width: usize,
        lifetime: Lifetime,
        row: impl Fn(&mut Rng, usize) -> Vec<f32> + 'static,
    ) -> Buffer {
        let out = self.buffer(width, lifetime);
        self.push(Op::Feed { out });
        self.feeder = Some(Box::new(move |token, at| row(&mut Rng::new(token.into()).fork(at as u64), at)));
        out
    }

    /// A new buffer with the product of a new matrix. Projections of one input in a row are parts of one operation.
    pub fn project(&mut self, input: Buffer, ty: WeightType, rows: usize, lifetime: Lifetime) -> Buffer {
        let (matrix, out) = (self.weights.matrix([self.program[input].width, rows], ty), self.buffer(rows, lifetime));
        match self.layer().last_mut() {
            Some(Op::Project { input: same, parts }) if *same == input => parts.push((matrix, out)),
            _ => self.push(Op::Project { input, parts: vec![(matrix, out)] }),
        }
        out
    }

    /// A new local buffer with the norms of the input's parts.
    pub fn normed(&mut self, input: Buffer, parts: usize) -> Buffer {
        let all = self.program[input].width;
        let (norm, out) = (self.weights.norm(all), self.program.local(all));
        self.push(Op::Norm(Normalize { input, norm, out, parts, column: 0, width: all / parts }));
        out
    }

    /// Ends a stage, and starts the next.
    pub fn stage(&mut self, head: Option<Head>) -> StageId {
        let layers = std::mem::replace(&mut self.layers, vec![Vec::new()]);
        self.program.add_stage(Stage { layers, head, prompts: true })
    }

    /// Ends the stage that a [`Model`] runs, and names the buffers that hold its results.
    pub fn finish(mut self, results: &[Buffer], head: Option<Head>) -> Model {
        let stage = self.stage(head);
        Model { program: self.program, stage, results: results.to_vec(), feeder: self.feeder, _weights: self.weights }
    }
}
