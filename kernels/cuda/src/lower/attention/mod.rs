//! Attention: filling the cache, and the choice of the kernels that read it.

mod dense;
mod gather;
mod window;

use super::{Lowering, Rows};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Source, Traffic, args};
use crate::layout::{Bump, View};
use gather::Seen;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Attend, BatchKind, Cache, Cells, Holds, Limits, Norm, Pairing, Program, Rope, Segment, Sight};

pub use window::PageRing;

/// The pieces that decode makes of this many cells: `piece_of_page` in `attention.cuh`.
fn pieces(cells: usize, bits: usize) -> usize {
    let Some(page) = cells.div_ceil(PAGE_CELLS).checked_sub(1) else { return 0 };
    let shift = page.max(1 << bits).ilog2() as usize - bits;
    (shift << bits) + (page >> shift) + 1
}

/// The size of `Partial` in `attention.cuh`.
fn partial_bytes(width: usize) -> usize {
    4 * width + 16
}

/// Whether an operation asks for nothing that the dense kernels lack, apart from its sight.
fn is_plain(op: &Attend, program: &Program) -> bool {
    let cache = program[op.cache];
    (cache.holds, cache.cells) == (Holds::KeysAndValues, Cells::Every) && op.sinks.is_none()
}

fn decodes_densely(op: &Attend, program: &Program) -> bool {
    is_plain(op, program) && matches!(op.sight, Sight::All)
}

pub fn scratch(bump: &mut Bump, op: &Attend, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) {
    Scratch::take(bump, op, program, limits, kind, rows);
}

struct Scratch {
    queries: Address,
    partials: Address,
    /// In a prompt, a window's cells and those of the chunk.
    staged: Option<PageRing>,
}

impl Scratch {
    fn take(bump: &mut Bump, op: &Attend, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let (cache, heads) = (&program[op.cache], rows * op.heads);
        let pieces = match kind {
            BatchKind::Prompt => 0,
            BatchKind::Decode if decodes_densely(op, program) => dense::pieces(limits),
            BatchKind::Decode => Seen::new(op, program).pieces(limits).iter().sum(),
        };
        Self {
            queries: bump.take(heads * 2 * cache.width),
            partials: bump.take(heads * pieces * partial_bytes(cache.width)),
            staged: (kind == BatchKind::Prompt).then(|| PageRing::for_chunk(bump, cache, limits.kv, rows)).flatten(),
        }
    }
}

/// What the kernels that read the cache are given.
struct Reading<'a> {
    op: &'a Attend,
    scratch: Scratch,
    /// `Storage` in `attention.cuh`.
    storage: Args,
    out: View,
}

impl Reading<'_> {
    /// The kernels raise 2 to the scores.
    fn scale(&self) -> f32 {
        self.op.scale * std::f32::consts::LOG2_E
    }
}

impl Kernel {
    /// Adds the macros of `heads.cuh`.
    pub(super) fn with_rope(self, rope: &Rope, program: &Program) -> Self {
        self.with("PAIRS", rope.frequencies.len())
            .with("ADJACENT", rope.pairing == Pairing::Adjacent)
            .with("ROPE_OFFSET", rope.offset)
            .with("POSITIONS", rope.positions.as_ref().map_or(0, |positions| program[positions.stream].width))
    }
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, op: &Attend) {
        let (program, limits) = (self.target.program, self.target.limits);
        let scratch = Scratch::take(&mut self.scratch(), op, program, limits, self.frame.kind, self.count());
        let window = self.target.layout.sequences.windows[op.cache.index()];
        if let (Some(window), Some(staged), Rows::Chunk { segment, .. }) = (window, scratch.staged, self.rows) {
            self.push(window.copy_to(&staged, &segment));
        }
        let lasting = window.map_or_else(|| self.pages(op.cache), |window| window.args());
        let storage = scratch.staged.map_or_else(|| lasting.clone(), |staged| staged.args());
        self.store(op, &scratch, &storage, &lasting);

        let Some(out) = op.out.map(|out| self.view(out)) else { return };
        self.wrote(out, true);
        let reading = Reading { op, scratch, storage, out };
        match self.rows {
            Rows::Decode(shape) if decodes_densely(op, program) => self.decode_densely(&reading, shape),
            Rows::Decode(shape) => self.decode_gathering(&reading, shape),
            Rows::Chunk { segment, .. } => {
                // While there are too few blocks to choose among, rows see all, and can share their reads.
                let seeing_all = match op.sight {
                    _ if !is_plain(op, program) || program[op.cache].width > dense::WIDEST_IN_PROMPT => 0,
                    Sight::Blocks { selection, size } => program[selection].width * size,
                    Sight::All => limits.context,
                    Sight::WithPooled { .. } => 0,
                };
                let early = seeing_all.saturating_sub(segment.position).min(segment.rows);
                if early > 0 {
                    self.prompt_densely(&reading, Segment { rows: early, ..segment });
                }
                if early < segment.rows {
                    let late = Segment { position: segment.position + early, rows: segment.rows - early, ..segment };
                    self.prompt_gathering(&reading, late, early);
                }
            }
        }
    }

    fn store(&mut self, op: &Attend, scratch: &Scratch, storage: &Args, lasting: &Args) {
        let cache = self.target.program[op.cache];
        let heads = op.heads + cache.heads * if cache.holds == Holds::KeysAndValues { 2 } else { 1 };
        // Decode has few rows, so it spreads each out. The widest heads take too many registers for a large block.
        let (warps, blocks) = match self.frame.kind {
            BatchKind::Prompt => (heads.min(8), 1),
            BatchKind::Decode if cache.width <= 256 => (heads.min(32), 1),
            BatchKind::Decode => (heads.min(8), heads.div_ceil(8)),
        };
        let is_bare = |norm: &Option<Norm>| norm.as_ref().is_some_and(|norm| norm.weight.is_none());
        let kernel = self
            .attention_kernel(Source::AttentionStore, op)
            .with_rope(&op.rope, self.target.program)
            .with("BARE_Q_NORM", is_bare(&op.q_norm))
            .with("BARE_K_NORM", is_bare(&op.k_norm))
            .with("V_NORM", op.v_norm.is_some())
            .with("THREADS", 32 * warps)
            .with("BLOCKS", blocks)
            .with("STAGED", scratch.staged.is_some());
        let [q, k, v] = [op.q, op.k, op.v].map(|buffer| self.view(buffer).address);
        let [(q_norm, q_eps), (k_norm, k_eps), (v_norm, v_eps)] =
            [&op.q_norm, &op.k_norm, &op.v_norm].map(|norm| self.head_norm(norm));
        let inputs = args![&self.rows_args(), storage, q, k, v, op.out.map(|_| scratch.queries).unwrap_or_default()];
        let turns = self.target.layout.weights.rope(&op.rope);
        let args =
            args![&inputs, q_norm, k_norm, turns, q_eps, k_eps, v_norm, v_eps, lasting, self.positions(&op.rope)];
        self.push(kernel.launch([self.count(), blocks, 1], 32 * warps, args));
    }

    /// A source with the macros of `attention.cuh`.
    fn attention_kernel(&self, source: Source, op: &Attend) -> Kernel {
        let cache = self.target.program[op.cache];
        let (keys, values) = cache.encodings(self.target.limits.kv);
        source
            .kernel()
            .with("HEADS", op.heads)
            .with("KV_HEADS", cache.heads)
            .with("HEAD", cache.width)
            .with("GATED", op.gated)
            .with("HAS_VALUES", values.is_some())
            .with("KeyEncoding", format!("Kv{keys:?}"))
            .with("ValueEncoding", format!("Kv{:?}", values.unwrap_or(keys)))
            .with("Storage", if matches!(cache.cells, Cells::Window(_)) { "PageRing" } else { "Pages" })
            .with("Local", self.local())
    }

    /// The traffic of reading all of a cache that is in pages.
    pub(super) fn whole_cache(&self, cache: Cache) -> Traffic {
        let [keys, values] = self.target.program[cache].page_bytes(self.target.limits.kv);
        Traffic::PerCell((keys + values) / PAGE_CELLS)
    }

    /// `Pages` in `kv.cuh`.
    pub(super) fn pages(&self, cache: Cache) -> Args {
        let layout = self.target.layout;
        let table =
            if self.target.program[cache].holds == Holds::Index { layout.index_table } else { layout.page_table };
        let [keys, values] = layout.page.offsets[cache.index()].expect("the cache is in pages");
        args![table, layout.pages_per_slot, keys, values]
    }

    /// The weight of a norm, or null, and its epsilon.
    fn head_norm(&self, norm: &Option<Norm>) -> (Address, f32) {
        norm.as_ref().map(|norm| (self.norm_weight(norm), norm.eps)).unwrap_or_default()
    }

    /// `Turns` in `heads.cuh`.
    pub(super) fn turns(&self, rope: &Rope) -> Args {
        args![self.target.layout.weights.rope(rope), self.positions(rope)]
    }

    /// The stream of a rope's positions, or null.
    fn positions(&self, rope: &Rope) -> Address {
        rope.positions.as_ref().map(|positions| self.view(positions.stream).address).unwrap_or_default()
    }

    /// `Preparation` in `heads.cuh`.
    pub(super) fn preparation(&self, norm: &Option<Norm>, rope: &Rope) -> Args {
        let (weight, eps) = self.head_norm(norm);
        args![&self.turns(rope), weight, eps, usize::from(norm.is_some())]
    }
}
