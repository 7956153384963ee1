//! A program under construction, and the small steps that every sublayer is made of.

use crate::Result;
use crate::block::Block;
use crate::ngrams::Ngrams;
use crate::passes::Passes;
use crate::source::{EPSILONS, Source};
use std::collections::HashMap;
use std::ops::Range;
use strata_gguf::Tensor;
use strata_ops::{
    Buffer, Cache, CacheSpec, Columns, Head, Matrix, Norm, Normalize, Op, Program, Ring, RingSpec, Stage, StageId,
};

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// What a sublayer reads, and where its result goes.
#[derive(Clone, Copy)]
pub(crate) struct Io {
    pub(crate) input: Buffer,
    pub(crate) sink: Sink,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sink {
    /// The stream gains the result, times a factor.
    Add(Buffer, f32),
    /// The stream becomes the result.
    Set(Buffer),
    /// No result is wanted, so the sublayer need only fill its caches.
    Nowhere,
}

pub(crate) struct Builder {
    pub(crate) program: Program,
    pub(crate) width: usize,
    pub(crate) embedding: Tensor,
    pub(crate) eps: f32,
    pub(crate) ngrams: Option<Ngrams>,
    /// How many routed experts a layer has, once one is known.
    pub(crate) experts: Option<usize>,
    /// Every local buffer, and whether the sublayer under construction has taken it.
    locals: Vec<(Buffer, bool)>,
    streams: HashMap<(&'static str, usize), Buffer>,
    caches: HashMap<(usize, &'static str), Cache>,
    rings: HashMap<(usize, &'static str), Ring>,
    layers: Vec<Vec<Op>>,
    ops: Vec<Op>,
}

impl Builder {
    pub(crate) fn new(source: &Source) -> Result<Self> {
        let width = source.size("embedding_length")?;
        let vocabulary = source.rows(EMBEDDING).unwrap_or(1);
        Ok(Self {
            program: Program::default(),
            width,
            embedding: source.weights(EMBEDDING, &[width, vocabulary])?,
            eps: source.number(
                source.either_key("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
                EPSILONS,
            )?,
            ngrams: None,
            experts: None,
            locals: Vec::new(),
            streams: HashMap::new(),
            caches: HashMap::new(),
            rings: HashMap::new(),
            layers: Vec::new(),
            ops: Vec::new(),
        })
    }

    pub(crate) fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Frees every local buffer for what follows.
    pub(crate) fn end_sublayer(&mut self) {
        self.locals.iter_mut().for_each(|(_, taken)| *taken = false);
    }

    /// Makes a layer of the operations pushed since the last one, if there are any.
    pub(crate) fn end_layer(&mut self) {
        self.end_sublayer();
        if !self.ops.is_empty() {
            self.layers.push(std::mem::take(&mut self.ops));
        }
    }

    /// How many layers of the stage under construction are complete.
    pub(crate) fn ended_layers(&self) -> usize {
        self.layers.len()
    }

    /// Makes a stage of the layers since the last one.
    pub(crate) fn end_stage(&mut self, head: Head, prompts: bool) -> StageId {
        self.end_layer();
        self.program.add_stage(Stage { layers: std::mem::take(&mut self.layers), head: Some(head), prompts })
    }

    /// Ends a model that has no MTP block.
    pub(crate) fn finish(&mut self, head: Head) -> Passes {
        Passes { blocks: self.ended_layers(), main: self.end_stage(head, true), draft: None }
    }

    /// A local buffer that nothing else uses until the sublayer ends.
    pub(crate) fn local(&mut self, width: usize) -> Buffer {
        let free = self.locals.iter().position(|&(buffer, taken)| !taken && self.program[buffer].width == width);
        let index = free.unwrap_or_else(|| {
            self.locals.push((self.program.local(width), false));
            self.locals.len() - 1
        });
        self.locals[index].1 = true;
        self.locals[index].0
    }

    /// The stream that all layers use for `role`.
    pub(crate) fn stream(&mut self, role: &'static str, width: usize) -> Buffer {
        *self.streams.entry((role, width)).or_insert_with(|| self.program.stream(width))
    }

    /// The stream for a sublayer's result, where that is not simply added.
    pub(crate) fn result(&mut self) -> Buffer {
        self.stream("result", self.width)
    }

    /// A block's cache for `role`, which is the same in every stage.
    pub(crate) fn cache(&mut self, block: Block, role: &'static str, spec: CacheSpec) -> Cache {
        *self.caches.entry((block.index, role)).or_insert_with(|| self.program.add_cache(spec))
    }

    /// A block's ring for `role`, which is the same in every stage.
    pub(crate) fn ring(&mut self, block: Block, role: &'static str, spec: RingSpec) -> Ring {
        *self.rings.entry((block.index, role)).or_insert_with(|| self.program.add_ring(spec))
    }

    /// A norm with the model's epsilon.
    pub(crate) fn norm_with(&self, weight: Option<Tensor>) -> Norm {
        Norm { weight, eps: self.eps }
    }

    pub(crate) fn norm(&self, block: Block, name: &str, width: usize) -> Result<Norm> {
        Ok(self.norm_with(Some(block.tensor(name, &[width])?)))
    }

    /// Norms each of the equal `parts` of `input`.
    pub(crate) fn normalize(&mut self, input: Buffer, norm: Norm, parts: usize, out: Buffer) -> Buffer {
        let width = self.program[input].width / parts;
        self.push(Op::Norm(Normalize { input, norm, out, parts, column: 0, width }));
        out
    }

    /// As [`normalize`](Self::normalize), into a local buffer.
    pub(crate) fn normalized(&mut self, input: Buffer, norm: Norm, parts: usize) -> Buffer {
        let out = self.local(self.program[input].width);
        self.normalize(input, norm, parts, out)
    }

    /// `input` after the block's norm of this name.
    pub(crate) fn normed(&mut self, block: Block, name: &str, input: Buffer) -> Result<Buffer> {
        Ok(self.normalized(input, self.norm(block, name, self.program[input].width)?, 1))
    }

    /// Multiplies `input` by each matrix, into local buffers.
    pub(crate) fn project<const N: usize>(&mut self, input: Buffer, matrices: [Matrix; N]) -> [Buffer; N] {
        let outs = matrices.each_ref().map(|matrix| self.local(matrix.rows.len()));
        self.push(Op::Project { input, parts: matrices.into_iter().zip(outs).collect() });
        outs
    }

    /// Some columns of each of the `parts` of `input`, in a local buffer.
    pub(crate) fn columns(&mut self, input: Buffer, parts: usize, columns: Range<usize>) -> Buffer {
        let out = self.local(parts * columns.len());
        self.push(Op::Columns(Columns { input, out, parts, column: columns.start }));
        out
    }

    /// As [`project`](Self::project), with the block's matrices of these names and rows.
    pub(crate) fn linear<const N: usize>(
        &mut self,
        block: Block,
        input: Buffer,
        parts: [(&str, usize); N],
    ) -> Result<[Buffer; N]> {
        let matrices = parts.into_iter().map(|(name, rows)| block.matrix(name, self.program[input].width, rows));
        let matrices = matrices.collect::<Result<Vec<_>>>()?.try_into().expect("one matrix for each part");
        Ok(self.project(input, matrices))
    }

    /// Takes each of the `groups` of `input` to `rows` values, with its own part of the named matrix.
    pub(crate) fn grouped(
        &mut self,
        block: Block,
        name: &str,
        input: Buffer,
        groups: usize,
        rows: usize,
    ) -> Result<Buffer> {
        let problem = format_args!("`{}` has groups of {rows} rows; only multiples of 32 run", block.weight(name));
        block.source.check(rows.is_multiple_of(32), || block.source.error(problem))?;
        let matrix = block.grouped(name, [self.program[input].width / groups, rows, groups])?;
        let out = self.local(groups * rows);
        self.push(Op::ProjectGroups { input, matrix, groups, out });
        Ok(out)
    }

    /// Ends a sublayer with the product of the named matrix and `input`.
    pub(crate) fn output(&mut self, block: Block, name: &str, input: Buffer, sink: Sink) -> Result<()> {
        let matrix = block.matrix(name, self.program[input].width, self.width)?;
        match sink {
            Sink::Add(stream, scale) => self.push(Op::ProjectAdd { input, matrix, scale, stream }),
            Sink::Set(stream) => self.push(Op::Project { input, parts: vec![(matrix, stream)] }),
            Sink::Nowhere => {}
        }
        Ok(())
    }

    /// The model's head, after the named norm if it has one. Without a matrix of its own it uses the embedding.
    pub(crate) fn head(&self, source: &Source, norm: Option<&str>, input: Buffer) -> Result<Head> {
        let weight = norm.map(|norm| source.tensor(&format!("{norm}.weight"), &[self.width])).transpose()?;
        let norm = weight.map(|weight| self.norm_with(Some(weight)));
        let own = source.has(HEAD).then(|| source.matrix(HEAD, self.width, self.embedding.rows())).transpose()?;
        let matrix = own.unwrap_or_else(|| self.embedding.clone().into());
        Ok(Head { input, norm, matrix, scale: 1.0, cap: None })
    }
}
