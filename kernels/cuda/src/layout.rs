//! Where everything lies in memory. It is a pure function of the program and the limits, so a plan can count on it.

use crate::Gpu;
use crate::driver::Address;
use crate::lower::{self, PageRing};
use crate::tiers::{self, Mailbox};
use std::collections::HashMap;
use std::ops::Range;
use strata_gguf::Tensor;
use strata_ops::exact::SPAN;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{BatchKind, Lifetime, Limits, MAX_DECODE_ROWS, Matrix, Op, Program, Rope};

/// The size of `Batch` in `common.cuh`.
pub const BATCH_BYTES: usize = MAX_DECODE_ROWS * (6 * 4 + 1);

/// The summaries that `choose.cu` makes of a row of logits, and the size of each.
pub const SUMMARIES: usize = 64;
pub const SUMMARY_BYTES: usize = 16;

/// The size of `QuantizedSpan` in `quantized.cuh`.
pub const QUANTIZED_SPAN_BYTES: usize = 384;

/// The most decode graphs that are kept: one for each number of rows, and those of drafts and of fewer sequences.
pub fn max_graphs(limits: &Limits) -> usize {
    limits.decode_rows + 3 * limits.sequences
}

/// The driver hands out VRAM in pieces of this size.
const GRANULE: usize = 2 << 20;

/// Hands out consecutive ranges, each aligned for any access.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bump {
    base: Address,
    pub used: usize,
}

impl Bump {
    pub fn at(base: Address) -> Self {
        Self { base, used: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let address = self.base + self.used;
        self.used += bytes.next_multiple_of(256);
        address
    }
}

/// The type of a buffer's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
}

impl Element {
    /// That of local buffers.
    pub fn local(kind: BatchKind) -> Self {
        if kind == BatchKind::Prompt { Self::F16 } else { Self::F32 }
    }

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::F32 { "float" } else { "f16" })
    }
}

/// Rows of values on the device.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub address: Address,
    pub width: usize,
    pub element: Element,
    /// Their int8 form, which only the inputs of decode products have.
    pub spans: Address,
}

impl View {
    pub fn take(bump: &mut Bump, rows: usize, width: usize, element: Element) -> Self {
        let view = Self { address: Address::default(), width, element, spans: Address::default() };
        Self { address: bump.take(rows * view.row_bytes()), ..view }
    }

    /// A local buffer.
    pub fn local(bump: &mut Bump, rows: usize, width: usize, kind: BatchKind) -> Self {
        let view = Self::take(bump, rows, width, Element::local(kind));
        match kind {
            BatchKind::Decode => Self { spans: bump.take(rows * width.div_ceil(SPAN) * QUANTIZED_SPAN_BYTES), ..view },
            BatchKind::Prompt => view,
        }
    }

    /// Values from one row to the next.
    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(16)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * self.element.bytes()
    }

    pub fn starting_at(self, row: usize) -> Self {
        Self { address: self.address + row * self.row_bytes(), ..self }
    }
}

/// The activations of one batch.
#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: BatchKind,
    pub buffers: Vec<View>,
    /// Where each operation in turn keeps its intermediate values.
    pub scratch: Address,
}

impl Frame {
    pub fn take(bump: &mut Bump, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let chunk = if kind == BatchKind::Prompt { rows.min(limits.chunk) } else { rows };
        let buffers = program.buffers.iter().map(|spec| match spec.lifetime {
            Lifetime::Stream => View::take(bump, rows, spec.width, Element::F32),
            Lifetime::Local => View::local(bump, chunk, spec.width, kind),
        });
        let buffers = buffers.collect();
        Self { kind, buffers, scratch: bump.take(lower::scratch_bytes(program, limits, kind, chunk)) }
    }

    /// The workspace of a prompt of this many rows.
    pub fn prompt_bytes(program: &Program, limits: &Limits, rows: usize) -> usize {
        let mut bump = Bump::default();
        Self::take(&mut bump, program, limits, BatchKind::Prompt, rows);
        bump.used
    }
}

/// The program's weights, other than routed experts and embeddings.
pub struct Weights {
    matrices: HashMap<(String, Range<usize>), Address>,
    vectors: HashMap<String, Address>,
    /// The turns of each kind of rotary positions, as `Turns` in `heads.cuh` takes them.
    pub ropes: Vec<(Vec<u64>, Address)>,
}

impl Weights {
    fn take(bump: &mut Bump, program: &Program) -> Self {
        let matrices =
            program.matrices().iter().map(|matrix| (matrix.key(), bump.take(matrix.tiled_bytes()))).collect();
        let vector = |tensor: &&Tensor| (tensor.name.clone(), bump.take(4 * tensor.columns() * tensor.rows()));
        let vectors = program.vectors().iter().map(vector).collect();
        let mut ropes: Vec<(Vec<u64>, Address)> = Vec::new();
        for op in program.ops() {
            if let Some(turns) = op.rope().map(turns)
                && ropes.iter().all(|(known, _)| *known != turns)
            {
                let address = bump.take(8 * turns.len());
                ropes.push((turns, address));
            }
        }
        Self { matrices, vectors, ropes }
    }

    pub fn matrix(&self, matrix: &Matrix) -> Address {
        self.matrices[&matrix.key()]
    }

    pub fn vector(&self, tensor: &Tensor) -> Address {
        self.vectors[&tensor.name]
    }

    pub fn rope(&self, rope: &Rope) -> Address {
        let turns = turns(rope);
        self.ropes.iter().find(|(known, _)| *known == turns).expect("the operation is the program's").1
    }
}

fn turns(rope: &Rope) -> Vec<u64> {
    let turn = |radians: &f64| ((radians / std::f64::consts::TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
    let columns = rope.positions.iter().flat_map(|positions| &positions.columns);
    rope.frequencies.iter().map(turn).chain(columns.map(|&column| column as u64)).collect()
}

/// The recurrent states, rings and windows of all sequences.
pub struct Sequences {
    pub start: Address,
    pub slot_bytes: usize,
    /// Those of slot 0.
    pub states: Vec<Address>,
    pub rings: Vec<Address>,
    /// For each cache, its pages if it keeps a window.
    pub windows: Vec<Option<PageRing>>,
}

impl Sequences {
    fn take(bump: &mut Bump, program: &Program, limits: &Limits) -> Self {
        let start = bump.take(0);
        let mut slot = Bump::at(start);
        let states = program.states.iter().map(|spec| slot.take(lower::state_bytes(spec))).collect();
        let rings =
            program.rings.iter().map(|ring| View::take(&mut slot, ring.rows(), ring.width, Element::F32).address);
        let rings = rings.collect();
        let mut windows: Vec<_> =
            program.caches.iter().map(|cache| PageRing::for_sequence(&mut slot, cache, limits.kv)).collect();
        windows.iter_mut().flatten().for_each(|window| window.slot_bytes = slot.used);
        bump.take(limits.sequences * slot.used);
        Self { start, slot_bytes: slot.used, states, rings, windows }
    }
}

/// What the host and the kernels exchange, in pinned RAM.
pub struct HostLayout {
    pub batch: Address,
    /// The rows that the host makes: those of each `Embed` and `Feed` of a decode batch, or of one for a chunk.
    pub embeddings: Address,
    pub summaries: Address,
    /// One row of logits, on its way to the caller.
    pub logits: Address,
    /// For each layer of experts, how many rows of the last chunk took each.
    pub counts: Address,
    pub mailbox: Mailbox,
    pub bytes: usize,
}

impl HostLayout {
    fn new(base: Address, program: &Program, limits: &Limits, experts: &ExpertTable) -> Self {
        let widths = program.ops().filter_map(|op| match op {
            Op::Embed { table, .. } => Some(table.columns()),
            Op::Feed { out } => Some(program[*out].width),
            _ => None,
        });
        let row_bytes: Vec<_> = widths.map(|width| 4 * width.next_multiple_of(16)).collect();
        let chunk_bytes = limits.chunk * row_bytes.iter().max().unwrap_or(&0);
        let mut bump = Bump::at(base);
        Self {
            batch: bump.take(BATCH_BYTES),
            embeddings: bump.take(chunk_bytes.max(limits.decode_rows * row_bytes.iter().sum::<usize>())),
            summaries: bump.take(limits.decode_rows * SUMMARIES * SUMMARY_BYTES),
            logits: bump.take(4 * program.heads().map(|head| head.matrix.rows.len()).max().unwrap_or(0)),
            counts: bump.take(4 * experts.total()),
            mailbox: Mailbox::take(&mut bump, limits, experts),
            bytes: bump.used,
        }
    }
}

/// Everything outside the arena.
pub struct Layout {
    pub weights: Weights,
    pub sequences: Sequences,
    pub decode: Frame,
    /// The head's input and its logits.
    pub normed: View,
    pub logits: Address,
    pub batch: Address,
    /// For each slot, the addresses of its pages.
    pub page_table: Address,
    /// Those of their indexes, which stay in VRAM when the rest of a page is in RAM.
    pub index_table: Address,
    pub pages_per_slot: usize,
    pub page: PageLayout,
    pub experts: ExpertTable,
    /// For each expert, its slot in VRAM or null.
    pub expert_slots: Address,
    /// For each expert, its slot or its place in the staging area, during a prompt.
    pub staged_slots: Address,
    /// For each expert of a layer, how many rows of a chunk took it.
    pub counts: Address,
    /// `Settled` in `mailbox.cuh`.
    pub settled: Address,
    pub host: HostLayout,
    pub weight_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// Lays a program out from a base in VRAM and one in pinned RAM. The sizes do not depend on them.
    pub fn new(program: &Program, limits: &Limits, device: Address, host: Address) -> Self {
        let (experts, rows) = (ExpertTable::new(program), limits.decode_rows);
        let pages_per_slot = limits.context.div_ceil(PAGE_CELLS);
        let widest = |width: fn(&Matrix) -> usize| program.heads().map(|head| width(&head.matrix)).max().unwrap_or(0);
        let (page, table_bytes) = (PageLayout::new(program, limits.kv), 8 * limits.sequences * pages_per_slot);
        let mut bump = Bump::at(device);
        Self {
            weights: Weights::take(&mut bump, program),
            weight_bytes: bump.used,
            sequences: Sequences::take(&mut bump, program, limits),
            decode: Frame::take(&mut bump, program, limits, BatchKind::Decode, rows),
            normed: View::local(&mut bump, rows, widest(|matrix| matrix.tensor.columns()), BatchKind::Decode),
            logits: View::take(&mut bump, rows, widest(|matrix| matrix.rows.len()), Element::F32).address,
            batch: bump.take(BATCH_BYTES),
            page_table: bump.take(table_bytes),
            index_table: bump.take(if page.index_bytes > 0 { table_bytes } else { 0 }),
            pages_per_slot,
            page,
            expert_slots: bump.take(8 * experts.total()),
            staged_slots: bump.take(8 * experts.total()),
            counts: bump.take(4 * experts.per_layer),
            settled: bump.take(tiers::SETTLED_BYTES),
            host: HostLayout::new(host, program, limits, &experts),
            experts,
            bytes: bump.used,
        }
    }

    /// The layout at address 0, for its sizes.
    pub fn unplaced(program: &Program, limits: &Limits) -> Self {
        Self::new(program, limits, Address::default(), Address::default())
    }
}

/// The bytes that a backend takes besides KV pages and expert slots. The first five are fixed VRAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// CUDA's own context.
    pub context: usize,
    /// Weights other than routed experts. Embeddings stay in the file.
    pub weights: usize,
    /// Recurrent states, rings and windows.
    pub state: usize,
    /// The activations and logits of a decode batch, and the tables.
    pub scratch: usize,
    /// Kernels and graphs.
    pub graphs: usize,
    /// The activations of the longest prompt batch, borrowed from the arena while it runs.
    pub workspace: usize,
    /// Room for two layers' missing experts, borrowed with the workspace unless every expert is resident.
    pub staging: usize,
    /// RAM: the driver's, buffers, the embeddings' pages and the expert store's overhead.
    pub host: usize,
}

/// Counts what a backend will take.
pub fn footprint(program: &Program, limits: &Limits, gpu: &Gpu) -> Footprint {
    const DRIVER_RAM: usize = 400 << 20;
    const KERNEL_BYTES: usize = 8 << 20;
    const GRAPH_BYTES_FOR_AN_OP: usize = 8 << 10;
    let layout = Layout::unplaced(program, limits);
    let state = limits.sequences * layout.sequences.slot_bytes;
    let tables = program.ops().filter_map(|op| if let Op::Embed { table, .. } = op { Some(table) } else { None });
    let longest_stage = program.stages.iter().map(|stage| stage.ops().count()).max().unwrap_or(0);
    let store = strata_experts::StoreOptions {
        ring_slots: tiers::ring_slots(&layout.experts, limits),
        threads: crate::upload::MAX_THREADS,
        ..Default::default()
    };
    Footprint {
        context: gpu.context_bytes,
        weights: layout.weight_bytes,
        state,
        // The arena is rounded up to a granule too.
        scratch: layout.bytes.next_multiple_of(GRANULE) + GRANULE - layout.weight_bytes - state,
        graphs: KERNEL_BYTES + max_graphs(limits) * longest_stage * GRAPH_BYTES_FOR_AN_OP,
        workspace: Frame::prompt_bytes(program, limits, limits.span) + crate::arena::SLACK,
        staging: 2 * layout.experts.per_layer * layout.experts.largest(),
        host: DRIVER_RAM
            + crate::upload::BUFFER_BYTES.max(layout.experts.largest())
            + layout.host.bytes
            + tables.map(|table| table.data().len()).max().unwrap_or(0)
            + strata_experts::overhead_bytes(&layout.experts, &store),
    }
}
