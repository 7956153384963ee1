//! The intermediate values of operations. Each in turn has the same memory.

use super::pieces::{Seen, partial_bytes};
use super::sequences::Window;
use super::view::{View, take_spans};
use crate::address::{Address, Bump};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{
    Attend, BatchKind, Buffer, DELTA_HEAD, Decays, Experts, Limits, Matrix, Op, Program, Select, Stage, StateSpec,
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
            Op::ProjectGroups { matrix, groups, .. } => {
                _ = spans_apart(bump, matrix, matrix.tensor.columns(), rows * groups)
            }
            Op::AttendAll(op) => _ = halves(bump, rows, 3 * program[op.out].width),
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
    let is_linear = parts.iter().all(|(matrix, _)| !matrix.affine.is_some());
    is_linear && columns >= 4 * SLICE && columns.is_multiple_of(SLICE) && outputs <= FEW_OUTPUTS
}

/// Room for the sums of each product's slices.
pub fn slice_sums(bump: &mut Bump, parts: &[(Matrix, Buffer)], rows: usize) -> Vec<View> {
    let sums = |(matrix, _): &(Matrix, _)| View::take(bump, rows * matrix.tensor.columns() / SLICE, matrix.rows.len());
    parts.iter().map(sums).collect()
}

/// For a product whose input rows are cut or joined at multiples of `width`. Unless those are where the spans of the int8
/// form start, it gives room for a form in which they do.
pub fn spans_apart(bump: &mut Bump, matrix: &Matrix, width: usize, rows: usize) -> Option<Address> {
    let apart = !matrix.tensor.ty.is_float() && !width.is_multiple_of(SPAN);
    apart.then(|| take_spans(bump, rows, matrix.tensor.columns()))
}

/// Room for rows of f16.
pub fn halves(bump: &mut Bump, rows: usize, width: usize) -> Address {
    bump.take(2 * rows * width)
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
            BatchKind::Decode => Seen::new(op, program, limits.kv).most_pieces(limits).iter().sum(),
        };
        Self {
            queries: halves(bump, heads, cache.query_width()),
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
    pub const ROWS: usize = 8;

    pub fn take(bump: &mut Bump, spec: &StateSpec, rows: usize) -> Self {
        let (rows, decays) = (rows.next_multiple_of(Self::ROWS), spec.decays.count());
        let strengths = if spec.decays == Decays::ByHalf { decays } else { 1 };
        Self {
            keys: bump.take(4 * rows * spec.key_heads * 2 * DELTA_HEAD),
            values: bump.take(4 * rows * spec.value_heads * (DELTA_HEAD + decays + strengths)),
        }
    }
}

/// The activations of a feed-forward network.
pub struct Network {
    /// In a prompt, the results of gate and up. They lie where `out` will.
    pub halves: [View; 2],
    /// It has only the form that `down` reads.
    pub hidden: View,
    pub out: View,
}

impl Network {
    fn take(bump: &mut Bump, kind: BatchKind, rows: usize, down: &Matrix) -> Self {
        let (width, empty) = (down.tensor.columns(), Address::NULL);
        let hidden = match down.tensor.ty.is_float() {
            true => View::take(bump, rows, width),
            false => View { address: empty, width, spans: take_spans(bump, rows, width) },
        };
        let mut before = Bump::at(bump.take(0));
        let halves = [(); 2].map(|()| View::take(&mut before, if kind == BatchKind::Prompt { rows } else { 0 }, width));
        let out = View { address: empty, width: down.rows.len(), spans: empty };
        Self { halves, hidden, out: View { address: bump.take(before.used.max(rows * out.row_bytes())), ..out } }
    }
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
    pub shared: Option<Network>,
}

impl Mixture {
    /// A prompt's jobs have room for at least this many pairs.
    pub const JOB_PAIRS: usize = 32;

    pub fn take(bump: &mut Bump, op: &Experts, Sizes { kind, rows, .. }: Sizes) -> Self {
        let pairs = rows * op.router.used;
        let (max_jobs, lists) = match kind {
            BatchKind::Decode => (pairs, 0),
            BatchKind::Prompt => (pairs.min(pairs / Self::JOB_PAIRS + op.count()), op.count() * rows),
        };
        Self {
            logits: View::take(bump, rows, op.count()),
            shared_logits: View::take(bump, rows, 1),
            weights: bump.take(4 * pairs),
            jobs: bump.take(32 * max_jobs),
            max_jobs,
            lists: bump.take(4 * lists),
            routed: Network::take(bump, kind, pairs, &op.down.matrix(0)),
            shared: op.shared.as_ref().map(|shared| Network::take(bump, kind, rows, &shared.down)),
        }
    }
}
