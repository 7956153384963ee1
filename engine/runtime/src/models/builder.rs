//! The sublayers that architectures share, as operations.

use super::shapes::{Attention, FeedForward, Routed};
use super::source::{Source, weight};
use crate::Result;
use std::collections::HashMap;
use strata_gguf::Tensor;
use strata_ops::{
    Activation, Attend, Buffer, Cache, Experts, Head, Matrix, Norm, Normalize, Op, Program, Router, Scoring,
    SharedExpert, Sight,
};

const EMBEDDING: &str = "token_embd.weight";

/// A program under construction.
pub(super) struct Builder {
    pub(super) program: Program,
    pub(super) width: usize,
    pub(super) embedding: Tensor,
    /// Multiplies each sublayer's result.
    pub(super) residual_scale: f32,
    eps: f32,
    locals: HashMap<(&'static str, usize), Buffer>,
    ops: Vec<Op>,
}

/// One block of a file, and the stream that its sublayers read and add to.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub(super) source: &'a Source<'a>,
    pub(super) index: usize,
    pub(super) stream: Buffer,
}

impl Block<'_> {
    pub(super) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        self.source.matrix(&weight(self.index, name), columns, rows)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.source.has(&weight(self.index, name))
    }
}

impl Builder {
    pub(super) fn new(source: &Source) -> Result<Self> {
        let width = source.size("embedding_length")?;
        let vocabulary = source.peek(EMBEDDING).map_or(1, Tensor::rows);
        Ok(Self {
            program: Program::default(),
            width,
            embedding: source.matrix(EMBEDDING, width, vocabulary)?.tensor,
            residual_scale: 1.0,
            eps: source.positive("attention.layer_norm_rms_epsilon")?,
            locals: HashMap::new(),
            ops: Vec::new(),
        })
    }

    pub(super) fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Takes the operations pushed since the last call.
    pub(super) fn layer(&mut self) -> Vec<Op> {
        std::mem::take(&mut self.ops)
    }

    /// The local buffer that all layers use for `role`.
    pub(super) fn local(&mut self, role: &'static str, width: usize) -> Buffer {
        *self.locals.entry((role, width)).or_insert_with(|| self.program.local(width))
    }

    pub(super) fn norm(&self, block: Block, name: &str, width: usize) -> Result<Norm> {
        Ok(Norm { weight: Some(block.source.tensor(&weight(block.index, name), &[width])?), eps: self.eps })
    }

    pub(super) fn normalize(&mut self, input: Buffer, norm: Norm, out: Buffer, column: usize) {
        self.push(Op::Norm(Normalize { input, norm, out, parts: 1, column, width: self.width }));
    }

    /// The block's stream after the norm of this name.
    pub(super) fn normed(&mut self, block: Block, name: &str) -> Result<Buffer> {
        let out = self.local("normed", self.width);
        self.normalize(block.stream, self.norm(block, name, self.width)?, out, 0);
        Ok(out)
    }

    /// Multiplies `input` by each matrix, into the local buffer of its role.
    pub(super) fn project<const N: usize>(&mut self, input: Buffer, parts: [(&'static str, Matrix); N]) -> [Buffer; N] {
        let outs = parts.each_ref().map(|(role, matrix)| self.local(role, matrix.rows.len()));
        self.push(Op::Project { input, parts: parts.into_iter().map(|(_, matrix)| matrix).zip(outs).collect() });
        outs
    }

    /// Adds the product of the named matrix and `input` to the block's stream.
    pub(super) fn project_add(&mut self, block: Block, name: &str, input: Buffer) -> Result<()> {
        let matrix = block.matrix(name, self.program[input].width, self.width)?;
        self.push(Op::ProjectAdd { input, matrix, scale: self.residual_scale, stream: block.stream });
        Ok(())
    }

    /// The whole attention sublayer.
    pub(super) fn attention(&mut self, block: Block, shape: &Attention, cache: Cache) -> Result<()> {
        let input = self.normed(block, "attn_norm")?;
        let [q, k, v] = self.attention_matrices(block, shape)?;
        let qkv = self.project(input, [("q", q), ("k", k), ("v", v)]);
        let out = self.local("mixed", shape.heads * shape.cache.width);
        self.attend(block, shape, cache, qkv, Some(out))?;
        self.project_add(block, "attn_output", out)
    }

    /// As much of the attention sublayer as fills its cache.
    pub(super) fn fill_cache(&mut self, block: Block, shape: &Attention, cache: Cache) -> Result<()> {
        let input = self.normed(block, "attn_norm")?;
        let [q, k, v] = self.attention_matrices(block, shape)?;
        let q = self.local("q", q.rows.len());
        let [k, v] = self.project(input, [("k", k), ("v", v)]);
        self.attend(block, shape, cache, [q, k, v], None)
    }

    fn attention_matrices(&self, block: Block, shape: &Attention) -> Result<[Matrix; 3]> {
        let q = shape.heads * shape.cache.width * (1 + usize::from(shape.gated));
        let kv = shape.cache.heads * shape.cache.width;
        block.source.matrices(block.index, "attn_qkv", self.width, [("attn_q", q), ("attn_k", kv), ("attn_v", kv)])
    }

    fn attend(
        &mut self,
        block: Block,
        shape: &Attention,
        cache: Cache,
        [q, k, v]: [Buffer; 3],
        out: Option<Buffer>,
    ) -> Result<()> {
        let &Attention { heads, gated, scale, .. } = shape;
        let norm = |name| gated.then(|| self.norm(block, name, shape.cache.width)).transpose();
        let (q_norm, k_norm, rope) = (norm("attn_q_norm")?, norm("attn_k_norm")?, shape.rope.clone());
        self.push(Op::Attend(Box::new(Attend {
            q,
            k,
            v,
            out,
            cache,
            sight: Sight::All,
            heads,
            gated,
            q_norm,
            k_norm,
            v_norm: None,
            rope,
            scale,
            sinks: None,
        })));
        Ok(())
    }

    /// The whole feed-forward sublayer, after the norm of this name.
    pub(super) fn feed_forward(&mut self, block: Block, norm: &str, shape: &FeedForward) -> Result<()> {
        let input = self.normed(block, norm)?;
        match *shape {
            FeedForward::Routed(ref routed) => self.experts(block, input, routed),
            FeedForward::Dense { hidden } => {
                let matrix = |name| block.matrix(name, self.width, hidden);
                let parts = [("gate", matrix("ffn_gate")?), ("up", matrix("ffn_up")?)];
                let [gate, up] = self.project(input, parts);
                let out = self.local("hidden", hidden);
                self.push(Op::Activate { activation: Activation::Silu, scale: 1.0, gate, up: Some(up), out });
                self.project_add(block, "ffn_down", out)
            }
        }
    }

    fn experts(&mut self, block: Block, input: Buffer, shape: &Routed) -> Result<()> {
        let (&Routed { experts, used, hidden, .. }, width) = (shape, self.width);
        let parts = [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)];
        let [gate, up] = block.source.cut(block.index, "ffn_gate_up_exps", &[width, experts], parts)?;
        let down = block.source.stack(&weight(block.index, "ffn_down_exps"), [hidden, width, experts])?;
        let shared = |hidden| -> Result<_> {
            Ok(SharedExpert {
                gate: block.matrix("ffn_gate_shexp", width, hidden)?,
                up: block.matrix("ffn_up_shexp", width, hidden)?,
                down: block.matrix("ffn_down_shexp", hidden, width)?,
                weight: shape.shared_gate.then(|| block.matrix("ffn_gate_inp_shexp", width, 1)).transpose()?,
            })
        };
        let shared = shape.shared_hidden.map(shared).transpose()?;
        let (matrix, scoring) = (block.matrix("ffn_gate_inp", width, experts)?, Scoring::Softmax { sharpness: 1.0 });
        let router = Router { input, matrix, scoring, used, bias: None, chosen: None, scale: 1.0, gains: None };
        let (stream, scale) = (block.stream, self.residual_scale);
        self.push(Op::Experts(Box::new(Experts {
            input,
            stream,
            overwrite: false,
            scale,
            router,
            activation: Activation::Silu,
            gate,
            up,
            down,
            shared,
        })));
        Ok(())
    }

    /// The model's head. Without a matrix of its own it uses the embedding.
    pub(super) fn head(&self, source: &Source, input: Buffer, scale: f32) -> Result<Head> {
        let name = if source.has("output.weight") { "output.weight" } else { EMBEDDING };
        let norm = Some(Norm { weight: Some(source.tensor("output_norm.weight", &[self.width])?), eps: self.eps });
        Ok(Head { input, norm, matrix: source.matrix(name, self.width, self.embedding.rows())?, scale, cap: None })
    }
}
