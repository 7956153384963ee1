//! The operations, each with its contract.
//!
//! An operation acts on every row of a batch; a row is one token of one sequence. Below,
//! `rms(x, w) = w ∘ x / sqrt(mean(x²) + eps)`, `σ` is the sigmoid and `silu(x) = x · σ(x)`. An output aliases no input.
//! Buffers are [local](crate::Lifetime::Local) unless a contract calls them streams, or says "any buffer".

mod attention;
mod encoder;
mod experts;
mod operands;
mod recurrent;
mod streams;
mod weights;

pub use attention::*;
pub use encoder::*;
pub use experts::*;
pub use operands::*;
pub use recurrent::*;
pub use streams::*;
pub use weights::*;

use crate::{Buffer, Ring};
use strata_gguf::Tensor;

/// One step of a forward pass.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Op {
    /// `out = scale · table[token]`, repeated if `out` is a multiple of the table's width. `out` is any buffer.
    /// If it is `replaceable`, a row's own [embedding](crate::Feed::embedding) stands for `scale · table[token]`.
    Embed { table: Tensor, scale: f32, replaceable: bool, out: Buffer },
    /// `out`, any buffer, gets the rows that the batch's [`Feed`](crate::Feed) gives for it.
    Feed { out: Buffer },
    /// RMS norms.
    Norm(Normalize),
    /// `stream = scale · (stream + rms(input, norm))`. `input` is any buffer. If the norm's weight is narrower, each part
    /// of that width has a norm of its own.
    NormAdd { input: Buffer, norm: Norm, stream: Buffer, scale: f32 },
    /// Copies some columns of each part of a buffer.
    Columns(Columns),
    /// `out = matrix · input` for each part. An `out` is any buffer.
    Project { input: Buffer, parts: Vec<(Matrix, Buffer)> },
    /// `stream += scale · matrix · input`.
    ProjectAdd { input: Buffer, matrix: Matrix, scale: f32, stream: Buffer },
    /// `out_g = matrix_g · input_g`, where both buffers are cut into groups, `input` at the matrix's width. The matrix
    /// has the rows of each group in turn, or those of one, which then serve all. `out` is any buffer, and a group of
    /// it is a multiple of 32 wide. The matrix has no [`Affine`] map.
    ProjectGroups { input: Buffer, matrix: Matrix, groups: usize, out: Buffer },
    /// `out = activation(scale · gate, up)`. Without `up` it is taken as 1.
    Activate { activation: Activation, scale: f32, gate: Buffer, up: Option<Buffer>, out: Buffer },
    /// Causal attention over a cache.
    Attend(Box<Attend>),
    /// Pools groups of positions into the cells of a cache.
    Pool(Box<Pool>),
    /// Picks the cells that sparse attention sees.
    Select(Box<Select>),
    /// The gated delta rule, or Mamba-2.
    DeltaRule(Box<DeltaRule>),
    /// A causal, depthwise convolution.
    Convolve(Box<Convolve>),
    /// Routed experts, and a shared one.
    Experts(Box<Experts>),
    /// Merges parallel residual streams into a sublayer's input.
    ReadStreams(Box<ReadStreams>),
    /// Adds a sublayer's result to parallel residual streams.
    WriteStreams(Box<WriteStreams>),
    /// Adds a value to parallel residual streams, as far as each agrees with its key.
    Recall(Recall),
    /// Saves rows of the stream `input` in the sequence's ring, by position: each segment's last row, or its last
    /// [`MAX_WINDOW`](crate::MAX_WINDOW) rows.
    Keep { input: Buffer, ring: Ring, last_only: bool },
    /// The stream `out` gets the row of the position before: from the stream `batch` if that is given and the row is in
    /// this batch, else from the ring. Position 0 gets zeros. A `Keep` to the same ring follows in the same layer.
    Previous { ring: Ring, batch: Option<Buffer>, out: Buffer },
    /// `out = norm(input)`, where `input` is a stream: a multiple of 32 wide, and at most [`LayerNorm::WIDEST`].
    LayerNorm { input: Buffer, norm: LayerNorm, out: Buffer },
    /// Attention among all rows of a batch.
    AttendAll(Box<AttendAll>),
    /// `out = min(max(input, least), most)`.
    Clamp { input: Buffer, least: f32, most: f32, out: Buffer },
}

/// `out_i[column..][..width] = rms(input_i, norm_i)`.
///
/// `out` is cut into `parts`. `input` and the norm's weight are `width` wide, and then serve every part, or have that
/// many values for each. `input` and `out` are any buffers. `width` and `column` are multiples of 32.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Normalize {
    pub input: Buffer,
    pub norm: Norm,
    pub out: Buffer,
    pub parts: usize,
    pub column: usize,
    pub width: usize,
}

/// `out_i = input_i[column..]`, as far as it has room, where both buffers are cut into `parts`.
///
/// `input` is any buffer. `column` and the widths of the parts are multiples of 32.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct Columns {
    pub input: Buffer,
    pub out: Buffer,
    pub parts: usize,
    pub column: usize,
}

/// How a feed-forward network joins its gate and up values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) · up`.
    Silu,
    /// `silu(min(gate, limit)) · clamp(up, −limit, limit)`.
    ClampedSilu {
        /// The limit.
        limit: f32,
    },
    /// `g · σ(1.702 · g) · (clamp(up, −limit, limit) + 1)`, with `g = min(gate, limit)`.
    ClampedQuickGelu {
        /// The limit.
        limit: f32,
    },
    /// `gelu(gate) · up`, in GELU's tanh form.
    Gelu,
    /// `max(gate, 0)² · up`.
    SquaredRelu,
}

impl Op {
    /// What it does, in a word or two.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Feed { .. } => "feed",
            Self::Norm(_) => "norm",
            Self::NormAdd { .. } => "norm and add",
            Self::Columns(_) => "columns",
            Self::Project { .. } => "project",
            Self::ProjectAdd { .. } => "project and add",
            Self::ProjectGroups { .. } => "project groups",
            Self::Activate { .. } => "activate",
            Self::Attend(_) => "attention",
            Self::Pool(_) => "pool",
            Self::Select(_) => "select",
            Self::DeltaRule(_) => "delta rule",
            Self::Convolve(_) => "convolve",
            Self::Experts(_) => "experts",
            Self::ReadStreams(_) => "read streams",
            Self::WriteStreams(_) => "write streams",
            Self::Recall(_) => "recall",
            Self::Keep { .. } => "keep",
            Self::Previous { .. } => "previous",
            Self::LayerNorm { .. } => "layer norm",
            Self::AttendAll(_) => "attend all",
            Self::Clamp { .. } => "clamp",
        }
    }

    /// Its routed experts, if it is a layer of them.
    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(op) = self { Some(op) } else { None }
    }

    /// The matrices that this operation always reads: all but routed experts and embeddings.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Project { parts, .. } => parts.iter().map(|(matrix, _)| matrix).collect(),
            Self::ProjectAdd { matrix, .. } | Self::ProjectGroups { matrix, .. } => vec![matrix],
            Self::Experts(op) => {
                let shared = op.shared.iter().flat_map(|s| s.matrices().chain(&s.weight));
                std::iter::once(&op.router.matrix).chain(shared).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The small tensors that this operation reads as f32.
    pub fn vectors(&self) -> Vec<&Tensor> {
        fn weights<'a>(norms: impl IntoIterator<Item = &'a Option<Norm>>) -> impl Iterator<Item = &'a Tensor> {
            norms.into_iter().flatten().filter_map(|norm| norm.weight.as_ref())
        }
        match self {
            Self::Norm(Normalize { norm, .. }) | Self::NormAdd { norm, .. } => norm.weight.iter().collect(),
            Self::Attend(op) => weights([&op.q_norm, &op.k_norm, &op.v_norm]).chain(&op.sinks).collect(),
            Self::Pool(op) => {
                let before = op.value_norm.iter().flat_map(|norm| [&norm.weight, &norm.bias]);
                weights([&op.norm]).chain(before).chain(op.scores.iter().map(|scores| &scores.bias)).collect()
            }
            Self::Select(op) => weights([&op.q_norm]).collect(),
            Self::DeltaRule(op) => {
                let own: Vec<_> = match &op.update {
                    Update::Delta { norm, .. } => norm.weight.iter().collect(),
                    Update::Mamba { conv_bias, skip } => conv_bias.iter().chain([skip]).collect(),
                };
                op.conv.iter().chain([&op.a, &op.dt_bias]).chain(own).collect()
            }
            Self::Convolve(op) => vec![&op.taps],
            Self::Experts(op) => op.router.bias.iter().collect(),
            Self::ReadStreams(op) => match &op.blend {
                Blend::Weighted { bias, .. } => vec![bias],
                Blend::Mean | Blend::Gated { .. } => Vec::new(),
            },
            Self::LayerNorm { norm, .. } => vec![&norm.weight, &norm.bias],
            Self::AttendAll(op) => op.norms.iter().flatten().filter_map(|norm| norm.weight.as_ref()).collect(),
            Self::WriteStreams(op) => op.bias.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// The rotary positions that this operation applies.
    pub fn rope(&self) -> Option<&Rope> {
        match self {
            Self::Attend(op) => Some(&op.rope),
            Self::AttendAll(op) => Some(&op.rope),
            Self::Pool(op) => Some(&op.rope),
            Self::Select(op) => Some(&op.rope),
            _ => None,
        }
    }

    /// The same, to change.
    pub fn rope_mut(&mut self) -> Option<&mut Rope> {
        match self {
            Self::Attend(op) => Some(&mut op.rope),
            Self::AttendAll(op) => Some(&mut op.rope),
            Self::Pool(op) => Some(&mut op.rope),
            Self::Select(op) => Some(&mut op.rope),
            _ => None,
        }
    }
}
