//! Builds an encoder's passes, from the sublayers that vision transformers share.

use super::{Pass, Step};
use crate::Result;
use crate::source::{EPSILONS, Source};
use std::collections::HashMap;
use std::mem::take;
use strata_gguf::{Metadata, Tensor};
use strata_ops::{Activation, AttendAll, Buffer, LayerNorm, Matrix, Norm, Normalize, Op, Pairing, Positions, Program};
use strata_ops::{Rope, Stage, exact};

pub(super) const PATCHES: &str = "v.patch_embd.weight";
pub(super) const POSITIONS: &str = "v.position_embd.weight";

/// The sizes of a transformer.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) width: usize,
    pub(super) heads: usize,
    pub(super) inner: usize,
    pub(super) blocks: usize,
}

impl Shape {
    pub(super) fn read(source: &Source) -> Result<Self> {
        let (width, heads) = (source.size("vision.embedding_length")?, source.size("vision.attention.head_count")?);
        let sound = width.is_multiple_of(32) && width <= LayerNorm::WIDEST;
        source.require("vision.embedding_length", width, sound, "a multiple of 32, up to 4096")?;
        let sound = width.is_multiple_of(8 * heads) && width / heads <= AttendAll::WIDEST;
        source.require("vision.attention.head_count", heads, sound, "such that a head is a multiple of 8 up to 80")?;
        let inner = source.size("vision.feed_forward_length")?;
        source.require("vision.feed_forward_length", inner, inner.is_multiple_of(16), "a multiple of 16")?;
        let gelu = source.get("use_gelu", Metadata::optional_bool)? == Some(true);
        source.require("use_gelu", gelu, gelu, "true")?;
        Ok(Self { width, heads, inner, blocks: source.size("vision.block_count")? })
    }

    pub(super) fn head(self) -> usize {
        self.width / self.heads
    }
}

/// How a transformer attends.
#[derive(Clone)]
pub(super) struct Attending {
    pub(super) heads: usize,
    pub(super) rope: Rope,
    pub(super) sections: usize,
    pub(super) run: Option<usize>,
    pub(super) scale: f32,
}

impl Attending {
    /// With no rotary positions.
    pub(super) fn plain(shape: Shape) -> Self {
        let (heads, head) = (shape.heads, shape.head());
        let rope = Rope { pairing: Pairing::Halves, offset: 0, frequencies: vec![0.0; head / 2], positions: None };
        Self { heads, rope, sections: 1, run: None, scale: (head as f32).sqrt().recip() }
    }

    /// Each half of the pairs turns by one column of a stream that has the patch's row and column.
    pub(super) fn turned(mut self, base: f64, stream: Buffer, columns: [usize; 2]) -> Self {
        let pairs = self.rope.frequencies.len() / 2;
        self.rope.frequencies = crate::parts::rope::plain(base, pairs).repeat(2);
        self.rope.positions = Some(Positions { stream, columns: columns.map(|column| vec![column; pairs]).concat() });
        self
    }
}

pub(super) struct Tower<'a> {
    source: &'a Source<'a>,
    eps: f32,
    pub(super) passes: Vec<Pass>,
    program: Program,
    /// Each sublayer is a layer, so that their local buffers can share memory.
    layers: Vec<Vec<Op>>,
    ops: Vec<Op>,
    fed: Vec<(Buffer, Vec<Step>)>,
    locals: HashMap<(&'static str, usize), Buffer>,
}

impl<'a> Tower<'a> {
    pub(super) fn new(source: &'a Source<'a>) -> Result<Self> {
        let eps = source.number("vision.attention.layer_norm_epsilon", EPSILONS)?;
        let (passes, program, layers, ops, fed, locals) = Default::default();
        Ok(Self { source, eps, passes, program, layers, ops, fed, locals })
    }

    pub(super) fn width(&self, buffer: Buffer) -> usize {
        self.program[buffer].width
    }

    pub(super) fn local(&mut self, role: &'static str, width: usize) -> Buffer {
        *self.locals.entry((role, width)).or_insert_with(|| self.program.local(width))
    }

    pub(super) fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    fn feed(&mut self, out: Buffer, steps: Vec<Step>) -> Buffer {
        self.fed.push((out, steps));
        self.push(Op::Feed { out });
        out
    }

    pub(super) fn fed_stream(&mut self, width: usize, steps: Vec<Step>) -> Buffer {
        let stream = self.program.stream(width);
        self.feed(stream, steps)
    }

    pub(super) fn fed_local(&mut self, width: usize, steps: Vec<Step>) -> Buffer {
        let local = self.local("fed", width);
        self.feed(local, steps)
    }

    pub(super) fn end_sublayer(&mut self) {
        self.layers.push(take(&mut self.ops));
    }

    /// Ends a pass that has this many rows for each token.
    pub(super) fn end_pass(&mut self, out: Buffer, rows: usize) {
        let layers = take(&mut self.layers).into_iter().chain([take(&mut self.ops)]).filter(|ops| !ops.is_empty());
        let stage = self.program.add_stage(Stage { layers: layers.collect(), head: None, prompts: true });
        self.passes.push(Pass { program: take(&mut self.program), stage, fed: take(&mut self.fed), out, rows });
        self.locals.clear();
    }

    /// Floats may be half a group wide.
    pub(super) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let tensor = self.source.tensor(&name, &[columns, rows])?;
        Ok(Matrix { affine: self.source.affine(&name, &[rows])?, ..tensor.into() })
    }

    /// The kernel of a convolution that steps by whole patches. Zeros fill its rows to whole groups.
    pub(super) fn kernel(&self, name: &str, patch: usize, rows: usize) -> Result<Matrix> {
        let (columns, flat) = (3 * patch * patch, [3 * patch * patch, rows]);
        let stored = self.source.reshaped(name, &[&[patch, patch, 3, rows], &flat], &flat)?;
        let filled = columns.next_multiple_of(exact::GROUP);
        if filled == columns {
            return Ok(stored.into());
        }
        let mut values = vec![0.0; filled * rows];
        values
            .chunks_mut(filled)
            .zip(stored.to_f32().chunks(columns))
            .for_each(|(to, row)| to[..columns].copy_from_slice(row));
        let mut tensor = Tensor::vector(name, &values);
        tensor.shape = vec![filled, rows];
        Ok(tensor.into())
    }

    /// Adds the product of some kernels with a patch's pixels, and any bias.
    pub(super) fn add_patches(&mut self, kernels: Vec<Matrix>, bias: Option<Tensor>, stream: Buffer) {
        let (input, mut bias) = (self.fed_local(kernels[0].tensor.columns(), vec![Step::Pixels]), bias);
        for mut matrix in kernels {
            matrix.affine.bias = bias.take();
            self.push(Op::ProjectAdd { input, matrix, scale: 1.0, stream });
        }
        self.end_sublayer();
    }

    /// A square table of learned positions.
    pub(super) fn square_table(&self, width: usize) -> Result<Tensor> {
        let side = self.source.rows(POSITIONS).unwrap_or(1).isqrt();
        self.source.tensor(POSITIONS, &[width, side * side])
    }

    /// Applies the limits that the file has for one side of a matrix, if it has any.
    fn clamped(&mut self, name: &str, side: &'static str, input: Buffer, role: &'static str) -> Result<Buffer> {
        let limit = |end: &str, none: f32| -> Result<f32> {
            let stored = self.source.beside(name, &format!("{side}_{end}"), &[1])?;
            Ok(stored.map_or(none, |limit| limit.to_f32()[0]))
        };
        let (least, most) = (limit("min", f32::NEG_INFINITY)?, limit("max", f32::INFINITY)?);
        let error = || self.source.error(format_args!("the {side} of `{name}` has the limits {least} and {most}"));
        self.source.check(least <= most, error)?;
        if (least, most) == (f32::NEG_INFINITY, f32::INFINITY) {
            return Ok(input);
        }
        let out = self.local(role, self.width(input));
        self.push(Op::Clamp { input, least, most, out });
        Ok(out)
    }

    /// A product into a local buffer. The second role is that of its result if that has limits.
    pub(super) fn linear(
        &mut self,
        name: &str,
        input: Buffer,
        rows: usize,
        roles: [&'static str; 2],
    ) -> Result<Buffer> {
        let (matrix, out) = (self.matrix(name, self.width(input), rows)?, self.local(roles[0], rows));
        let input = self.clamped(name, "input", input, "limited")?;
        self.push(Op::Project { input, parts: vec![(matrix, out)] });
        self.clamped(name, "output", out, roles[1])
    }

    pub(super) fn add(&mut self, name: &str, input: Buffer, stream: Buffer) -> Result<()> {
        let matrix = self.matrix(name, self.width(input), self.width(stream))?;
        self.push(Op::ProjectAdd { input, matrix, scale: 1.0, stream });
        self.end_sublayer();
        Ok(())
    }

    /// A product into a new stream.
    pub(super) fn project(&mut self, matrix: Matrix, input: Buffer) -> Buffer {
        let out = self.program.stream(matrix.rows.len());
        self.push(Op::Project { input, parts: vec![(matrix, out)] });
        out
    }

    pub(super) fn layer_norm(&self, name: &str, width: usize) -> Result<LayerNorm> {
        let vector = |kind| self.source.tensor(&format!("{name}.{kind}"), &[width]);
        Ok(LayerNorm { weight: vector("weight")?, bias: vector("bias")?, eps: self.eps })
    }

    fn layer_normed(&mut self, name: &str, input: Buffer) -> Result<Buffer> {
        let (norm, out) = (self.layer_norm(name, self.width(input))?, self.local("normed", self.width(input)));
        self.push(Op::LayerNorm { input, norm, out });
        Ok(out)
    }

    /// An RMS norm, with the named weight or with none.
    pub(super) fn norm(&self, name: Option<&str>, width: usize) -> Result<Norm> {
        let weight = name.map(|name| self.source.tensor(&format!("{name}.weight"), &[width])).transpose()?;
        Ok(Norm { weight, eps: self.eps })
    }

    pub(super) fn rms_normed(&mut self, name: Option<&str>, input: Buffer) -> Result<Buffer> {
        let width = self.width(input);
        let (norm, out) = (self.norm(name, width)?, self.local("normed", width));
        self.push(Op::Norm(Normalize { input, norm, out, parts: 1, column: 0, width }));
        Ok(out)
    }

    /// The heads' results, which take the place of the input.
    pub(super) fn attend(
        &mut self,
        prefix: &str,
        input: Buffer,
        how: &Attending,
        norms: Option<[Norm; 3]>,
    ) -> Result<()> {
        let (width, fused) = (self.width(input), format!("{prefix}.attn_qkv"));
        let mut qkv = ["q", "k", "v"].map(|role| self.local(role, width));
        if self.source.has(&format!("{fused}.weight")) {
            let all = self.matrix(&fused, width, 3 * width)?;
            let parts = (0..).zip(qkv).map(|(part, out)| (all.with_rows(part * width..(part + 1) * width), out));
            self.push(Op::Project { input, parts: parts.collect() });
        } else {
            for (out, roles) in qkv.iter_mut().zip([["q", "limited q"], ["k", "limited k"], ["v", "limited v"]]) {
                *out = self.linear(&format!("{prefix}.attn_{}", roles[0]), input, width, roles)?;
            }
        }
        let Attending { heads, rope, sections, run, scale } = how.clone();
        self.push(Op::AttendAll(Box::new(AttendAll { qkv, norms, heads, rope, sections, run, scale, out: input })));
        Ok(())
    }

    /// GELU of a product, times any `up`.
    pub(super) fn gelu(&mut self, name: &str, input: Buffer, rows: usize, up: Option<Buffer>) -> Result<Buffer> {
        let (gate, out) = (self.linear(name, input, rows, ["gate", "limited gate"])?, self.local("hidden", rows));
        self.push(Op::Activate { activation: Activation::Gelu, scale: 1.0, gate, up, out });
        Ok(out)
    }

    /// SigLIP's sublayer of attention.
    pub(super) fn attention(&mut self, prefix: &str, stream: Buffer, how: &Attending) -> Result<()> {
        let normed = self.layer_normed(&format!("{prefix}.ln1"), stream)?;
        self.attend(prefix, normed, how, None)?;
        self.add(&format!("{prefix}.attn_out"), normed, stream)
    }

    /// SigLIP's block.
    pub(super) fn block(&mut self, index: usize, stream: Buffer, inner: usize, how: &Attending) -> Result<()> {
        let prefix = format!("v.blk.{index}");
        self.attention(&prefix, stream, how)?;
        let normed = self.layer_normed(&format!("{prefix}.ln2"), stream)?;
        let hidden = self.gelu(&format!("{prefix}.ffn_up"), normed, inner, None)?;
        self.add(&format!("{prefix}.ffn_down"), hidden, stream)
    }

    /// Ends a pass with SigLIP's last norm.
    pub(super) fn end_normed(&mut self, stream: Buffer, rows: usize) -> Result<()> {
        let out = self.layer_normed("v.post_ln", stream)?;
        self.end_pass(out, rows);
        Ok(())
    }

    /// The last pass: a small network over the rows that a token joins, which the steps give.
    pub(super) fn merger(
        &mut self,
        [up, down]: [&str; 2],
        [joined, width]: [usize; 2],
        steps: Vec<Step>,
    ) -> Result<()> {
        let input = self.fed_local(joined, steps);
        let hidden = self.gelu(up, input, joined, None)?;
        let out = self.project(self.matrix(down, joined, width)?, hidden);
        self.end_pass(out, 1);
        Ok(())
    }
}
