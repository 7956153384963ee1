//! The intermediate values of operations. Each in turn has the same memory.

use super::pieces::{Seen, decodes_densely, dense_pieces, partial_bytes};
use super::sequences::Window;
use super::view::{QUANTIZED_SPAN_BYTES, View, local_element};
use crate::address::{Address, Bump};
use crate::kernel::Element;
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{
    Attend, BatchKind, Buffer, DELTA_HEAD, Experts, Limits, Matrix, Op, Program, Select, Stage, StateSpec,
};

/// Whose scratch it is.
#[derive(Clone, Copy)]
pub struct Sizes<'a> {
    pub program: &'a Program,
    pub limits: &'a Limits,
    pub kind: BatchKind,
    pub rows: usize,
}

/// The most scratch that any operation takes for this many rows.
pub fn bytes(program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> usize {
    let (sizes, stages) = (Sizes { program, limits, kind, rows }, program.stages.iter());
    let ops = stages.filter(|stage| kind == BatchKind::Decode || stage.prompts).flat_map(Stage::ops);
    let bytes = ops.map(|op| {
        let bump = &mut Bump::default();
        match op {
            Op::Project { parts, .. } if is_sliced(parts) => _ = slice_sums(bump, parts, rows),
            Op::ProjectGroups { matrix, groups, .. } => _ = group_spans(bump, matrix, kind, rows * groups),
            Op::Attend(op) => _ = Attention::take(bump, op, sizes),
            Op::Select(op) => _ = Selection::take(bump, op, sizes),
            Op::DeltaRule(op) if kind == BatchKind::Prompt => _ = DeltaChunks::take(bump, &program[op.state], rows),
            Op::Experts(op) => _ = Mixture::take(bump, op, sizes),
            _ => {}
        }
        bump.used
    });
    bytes.max().unwrap_or(0)
}

/// The columns of a slice: one span for each warp of a decode block.
pub const SLICE: usize = LANES * SPAN;

/// The most outputs of products that are cut into slices.
pub const FEW_OUTPUTS: usize = 512;

/// Whether some products with one input are so few and wide that they would leave most of the GPU idle, and so are cut
/// into slices. It depends on their shape alone, since it changes the order of the sums.
pub fn is_sliced(parts: &[(Matrix, Buffer)]) -> bool {
    let columns = parts.first().map_or(0, |(matrix, _)| matrix.tensor.columns());
    let outputs: usize = parts.iter().map(|(matrix, _)| matrix.rows.len()).sum();
    columns >= 4 * SLICE && columns.is_multiple_of(SLICE) && outputs <= FEW_OUTPUTS
}

/// Room for the sums of each product's slices.
pub fn slice_sums(bump: &mut Bump, parts: &[(Matrix, Buffer)], rows: usize) -> Vec<View> {
    let sums = |(matrix, _): &(Matrix, _)| {
        View::take(bump, rows * matrix.tensor.columns() / SLICE, matrix.rows.len(), Element::F32)
    };
    parts.iter().map(sums).collect()
}

/// If groups do not start with a span of the int8 form, room for a form in which they do.
pub fn group_spans(bump: &mut Bump, matrix: &Matrix, kind: BatchKind, group_rows: usize) -> Option<Address> {
    let columns = matrix.tensor.columns();
    let apart = kind == BatchKind::Decode && !columns.is_multiple_of(SPAN);
    apart.then(|| bump.take(group_rows * columns.div_ceil(SPAN) * QUANTIZED_SPAN_BYTES))
}

pub struct Attention {
    pub queries: Address,
    pub partials: Address,
    /// In a prompt, a window's cells and those of the chunk.
    pub staged: Option<Window>,
}

impl Attention {
    pub fn take(bump: &mut Bump, op: &Attend, Sizes { program, limits, kind, rows }: Sizes) -> Self {
        let (cache, heads) = (&program[op.cache], rows * op.heads);
        let pieces = match kind {
            BatchKind::Prompt => 0,
            BatchKind::Decode if decodes_densely(op, program) => dense_pieces(limits),
            BatchKind::Decode => Seen::new(op, program).pieces(limits).iter().sum(),
        };
        Self {
            queries: bump.take(heads * 2 * cache.width),
            partials: bump.take(heads * pieces * partial_bytes(cache.width)),
            staged: (kind == BatchKind::Prompt).then(|| Window::for_chunk(bump, cache, limits.kv, rows)).flatten(),
        }
    }
}

pub struct Selection {
    pub queries: Address,
    pub ranks: Address,
    /// How many ranks fit.
    pub room: usize,
}

impl Selection {
    /// The cells of a block of `select_scores`.
    pub const BLOCK_CELLS: usize = 128;

    /// The most scores that a prompt keeps at once. It takes its rows in groups that have so many.
    const PROMPT_SCORES: usize = 8 << 20;

    /// The heads of an operation, in tiles of eight.
    pub fn tiles(op: &Select, program: &Program) -> usize {
        (program[op.q].width / program[op.cache].width).div_ceil(8)
    }

    /// The room for the scores of a row that follows this many positions, its own included.
    pub fn stride(op: &Select, program: &Program, positions: usize) -> usize {
        (positions / program[op.cache].group()).max(1).next_multiple_of(Self::BLOCK_CELLS)
    }

    pub fn take(bump: &mut Bump, op: &Select, Sizes { program, limits, kind, rows }: Sizes) -> Self {
        let stride = Self::stride(op, program, limits.context);
        let room =
            stride * if kind == BatchKind::Prompt { rows.min(Self::PROMPT_SCORES.div_ceil(stride)) } else { rows };
        // The kernels' `Queries`.
        let query_bytes = 8 * Self::tiles(op, program) * (2 * program[op.cache].width + 4);
        Self { queries: bump.take(rows * query_bytes), ranks: bump.take(4 * room), room }
    }
}

/// The kernels' `KeyChunk` and `ValueChunk`, for a prompt.
pub struct DeltaChunks {
    pub keys: Address,
    pub values: Address,
}

impl DeltaChunks {
    /// The rows of each.
    pub const ROWS: usize = 16;

    pub fn take(bump: &mut Bump, spec: &StateSpec, rows: usize) -> Self {
        const CHUNK: usize = DeltaChunks::ROWS;
        // Rows that start within a chunk may reach into one more.
        let (chunks, vectors) = (rows.div_ceil(CHUNK) + 1, 2 * CHUNK * DELTA_HEAD);
        let mixing = if spec.decays_by_key { 4 * CHUNK * (DELTA_HEAD + 1) } else { 2 * 2 * CHUNK * CHUNK + 4 * CHUNK };
        Self {
            keys: bump.take(chunks * spec.key_heads * 2 * vectors),
            values: bump.take(chunks * spec.value_heads * (vectors + mixing)),
        }
    }
}

/// The activations of a feed-forward network.
pub struct Network {
    pub hidden: View,
    pub out: View,
}

/// That of a layer of experts.
pub struct Mixture {
    pub logits: View,
    pub shared_logits: View,
    pub weights: Address,
    pub jobs: Address,
    pub max_jobs: usize,
    pub lists: Address,
    pub routed: Network,
    pub shared: Network,
}

impl Mixture {
    /// A prompt's jobs have room for at least this many pairs.
    pub const JOB_PAIRS: usize = 64;

    pub fn take(bump: &mut Bump, op: &Experts, Sizes { kind, rows, .. }: Sizes) -> Self {
        let (pairs, width) = (rows * op.router.used, op.router.matrix.tensor.columns());
        let (max_jobs, lists) = match kind {
            BatchKind::Decode => (pairs, 0),
            BatchKind::Prompt => (pairs.min(pairs / Self::JOB_PAIRS + op.count()), op.count() * rows),
        };
        let (shared_rows, shared_hidden) = op.shared.as_ref().map_or((0, 0), |shared| (rows, shared.gate.rows.len()));
        let network = |bump: &mut Bump, rows, hidden| Network {
            hidden: View::local(bump, rows, hidden, kind),
            out: View::take(bump, rows, width, local_element(kind)),
        };
        Self {
            logits: View::take(bump, rows, op.count(), Element::F32),
            shared_logits: View::take(bump, shared_rows, 1, Element::F32),
            weights: bump.take(4 * pairs),
            jobs: bump.take(32 * max_jobs),
            max_jobs,
            lists: bump.take(4 * lists),
            routed: network(bump, pairs, op.gate.rows.len()),
            shared: network(bump, shared_rows, shared_hidden),
        }
    }
}
