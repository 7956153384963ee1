//! Attention: filling the cache, and the choice of the kernels that read it.

mod dense;
mod gather;

use super::{Chunk, DecodeShape, Lowering, Rows};
use crate::Address;
use crate::kernel::args::{
    self, AttentionMerge, AttentionStore, Pages, Partials, Preparation, Results, RotaryParts, Storage, Turns,
    WindowCopy,
};
use crate::kernel::{Constants, LONGEST, Launch, Traffic};
use crate::layout::pieces::Seen;
use crate::layout::scratch::Attention;
use crate::layout::{View, Window};
use std::ops::Range;
use std::time::Duration;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::{Attend, BatchKind, Cache, Cells, Holds, Norm, Pairing, Program, Rope, Segment};

/// How many times slower the gathering kernel is than the dense one, at most.
const GATHERING: usize = 2;

/// How many times more a cell in RAM costs than one in VRAM, at most.
const IN_RAM: usize = 32;

/// Cuts rows that take this long into as few equal runs, of whole `step`s, as keep each launch short. Each comes with its
/// share of the time.
pub fn slices(rows: usize, step: usize, time: Duration) -> impl Iterator<Item = (Range<usize>, Duration)> {
    let count = (time.div_duration_f64(LONGEST).ceil() as usize).max(1);
    let size = rows.div_ceil(count).next_multiple_of(step);
    let runs = (0..rows).step_by(size).map(move |first| first..rows.min(first + size));
    runs.map(move |run| (run.clone(), time.mul_f64(run.len() as f64 / rows as f64)))
}

/// Adds those of rotary positions.
pub fn rope_constants(constants: Constants, rope: &Rope, program: &Program) -> Constants {
    constants
        .with("PAIRS", rope.frequencies.len())
        .with("ADJACENT", rope.pairing == Pairing::Adjacent)
        .with("ROPE_OFFSET", rope.offset)
        .with("POSITIONS", rope.positions.as_ref().map_or(0, |positions| program[positions.stream].width))
}

/// Copies the pages of a window that a chunk's first row sees.
fn copy_window(from: Window, to: Window, chunk: &Segment) -> Launch {
    let first_page = (chunk.position + 1).saturating_sub(from.cells) / PAGE_CELLS;
    let grid = [from.pages.page_bytes.div_ceil(16 * 256), chunk.position / PAGE_CELLS + 1 - first_page, 1];
    Launch::new(
        WindowCopy { from: from.pages, to: to.pages, slot: chunk.slot, first_page },
        Constants::new(),
        grid,
        256,
    )
}

/// What the kernels that read the cache are given.
#[derive(Clone, Copy)]
struct Reading<'a> {
    op: &'a Attend,
    seen: Seen,
    scratch: &'a Attention,
    pages: Storage,
    out: View,
}

impl Reading<'_> {
    /// The kernels raise 2 to the scores.
    fn scale(&self) -> f32 {
        self.op.scale * std::f32::consts::LOG2_E
    }
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, op: &Attend) {
        let scratch = Attention::take(&mut self.scratch(), op, self.sizes());
        let window = self.target.layout.sequences.windows[op.cache.index()];
        if let (Some(window), Some(staged), Rows::Chunk(chunk)) = (window, scratch.staged, self.rows) {
            self.push(copy_window(window, staged, &chunk.segment));
        }
        let lasting = window.map_or_else(|| Storage::Pages(self.pages(op.cache)), |window| Storage::Ring(window.pages));
        let pages = scratch.staged.map_or(lasting, |staged| Storage::Ring(staged.pages));
        self.store(op, &scratch, pages, lasting);

        let Some(out) = op.out.map(|out| self.view(out)) else { return };
        self.wrote(out, true);
        let seen = Seen::new(op, self.target.program, self.target.limits.kv);
        let reading = Reading { op, seen, scratch: &scratch, pages, out };
        match self.rows {
            Rows::Decode(shape) => self.attend_in_decode(&reading, shape),
            Rows::Chunk(chunk) => self.attend_in_prompt(reading, chunk),
        }
    }

    fn attend_in_decode(&mut self, reading: &Reading, shape: DecodeShape) {
        let ([own, pooled], rows) = (reading.seen.most_pieces(self.target.limits), self.rows_args());
        let partials = Partials { all: reading.scratch.partials, own, both: own + pooled };
        self.push(match reading.seen.dense {
            true => self.decode_densely(reading, partials, shape),
            false => self.gather(reading, rows, partials, [shape.window(), own + pooled, shape.segments]),
        });
        let has_values = self.target.program[reading.op.cache].holds == Holds::KeysAndValues;
        let grid = [if has_values { reading.out.width / 64 } else { reading.op.heads }, shape.rows, 1];
        let args = AttentionMerge { rows, partials, results: self.results(reading) };
        self.push(Launch::new(args, self.flash_constants(reading), grid, 256));
    }

    /// A row's result does not depend on the other rows of its launch, so a long chunk may take several.
    fn attend_in_prompt(&mut self, reading: Reading, Chunk { segment, cells_in_ram, .. }: Chunk) {
        // While there are too few blocks to choose among, rows see all, and can share their reads.
        let seeing_all = reading.seen.block.zip(reading.seen.selection).map_or(0, |(size, (_, width))| size * width);
        let early = seeing_all.saturating_sub(segment.position).min(segment.rows);
        let unselected = Reading { seen: Seen { block: None, selection: None, ..reading.seen }, ..reading };
        for (rows, reading) in [(0..early, unselected), (early..segment.rows, reading)] {
            if rows.is_empty() {
                continue;
            }
            let seen: usize = reading.seen.cells(segment.position + rows.end).iter().sum();
            let cells = seen + (IN_RAM - 1) * seen.min(cells_in_ram);
            let parts = if self.target.limits.kv == KvFormat::F32 { 2 } else { 1 };
            let slowness = parts * if reading.seen.dense { 1 } else { GATHERING };
            let time = self.target.gpu.time_to_multiply(2 * rows.len() * cells * reading.out.width * slowness);
            for (run, time) in slices(rows.len(), 16, time) {
                let first_row = rows.start + run.start;
                let part = Segment { position: segment.position + first_row, rows: run.len(), ..segment };
                let part = args::Segment::new(&part, first_row);
                let launch = match reading.seen.dense {
                    true => self.prompt_densely(&reading, part),
                    false => self.gather(&reading, part.into(), Partials::default(), [part.rows, 1, 1]),
                };
                self.push(launch.taking(time));
            }
        }
    }

    fn flash_constants(&self, &Reading { op, seen, .. }: &Reading) -> Constants {
        rope_constants(self.attention_constants(op), &op.rope, self.target.program)
            .with("WINDOW", seen.window.unwrap_or(0))
            .with("BLOCK", seen.block.unwrap_or(0))
            .with("POOL", seen.pooled.map_or(0, |(_, size)| size))
            .with("SELECTED", seen.selection.map_or(0, |(_, width)| width))
            .with("KEYS", seen.pieces.keys)
            .with("SINGLES", seen.pieces.singles)
            .with("PIECE_BITS", seen.pieces.bits)
    }

    fn results(&self, &Reading { op, out, .. }: &Reading) -> Results {
        let (sinks, turns) = (self.vector(&op.sinks), self.turns(&op.rope).pairs);
        Results { q: self.address(op.q), out: out.output(), sinks, turns }
    }

    fn store(&mut self, op: &Attend, scratch: &Attention, pages: Storage, window: Storage) {
        let cache = self.target.program[op.cache];
        let heads = op.heads + cache.heads * if cache.holds == Holds::KeysAndValues { 2 } else { 1 };
        // Decode has few rows, so it spreads each out. The widest heads take too many registers for a large block.
        let (warps, blocks) = match self.frame.kind {
            BatchKind::Prompt => (heads.min(8), 1),
            BatchKind::Decode if cache.width <= 256 => (heads.min(32), 1),
            BatchKind::Decode => (heads.min(8), heads.div_ceil(8)),
        };
        let is_bare = |norm: &Option<Norm>| norm.as_ref().is_some_and(|norm| norm.weight.is_none());
        let constants = rope_constants(self.attention_constants(op), &op.rope, self.target.program)
            .with("BARE_Q_NORM", is_bare(&op.q_norm))
            .with("BARE_K_NORM", is_bare(&op.k_norm))
            .with("V_NORM", op.v_norm.is_some())
            .with("THREADS", 32 * warps)
            .with("BLOCKS", blocks)
            .with("STAGED", scratch.staged.is_some())
            .with_some("ROTARY_PITCH", op.decoupled.map(|parts| self.view(parts.q).width / op.heads));
        let [q, k, v] = [op.q, op.k, op.v].map(|buffer| self.address(buffer));
        let [(q_norm, q_eps), (k_norm, k_eps), (v_norm, v_eps)] =
            [&op.q_norm, &op.k_norm, &op.v_norm].map(|norm| self.head_norm(norm));
        let (rows, queries) = (self.rows_args(), op.out.map(|_| scratch.queries).unwrap_or_default());
        let Turns { pairs: turns, positions } = self.turns(&op.rope);
        let args = AttentionStore {
            rows,
            pages,
            q,
            k,
            v,
            queries,
            q_norm,
            k_norm,
            turns,
            q_eps,
            k_eps,
            v_norm,
            v_eps,
            window,
            positions,
            rotary: op.decoupled.map(|parts| RotaryParts { q: self.address(parts.q), k: self.address(parts.k) }),
        };
        self.push(Launch::new(args, constants, [self.count(), blocks, 1], 32 * warps));
    }

    fn attention_constants(&self, op: &Attend) -> Constants {
        let cache = self.target.program[op.cache];
        let (keys, values) = cache.encodings(self.target.limits.kv);
        Constants::new()
            .with("HEADS", op.heads)
            .with("KV_HEADS", cache.heads)
            .with("HEAD", cache.width)
            .with("ROTARY", cache.query_width() - cache.width)
            .with("GATED", op.gated)
            .with("HAS_VALUES", values.is_some())
            .with("KeyEncoding", keys)
            .with("ValueEncoding", values.unwrap_or(keys))
            .with("Storage", if matches!(cache.cells, Cells::Window(_)) { "PageRing" } else { "Pages" })
    }

    /// The traffic of reading all of a cache that is in pages.
    fn whole_cache(&self, cache: Cache) -> Traffic {
        let [keys, values] = self.target.program[cache].page_bytes(self.target.limits.kv);
        Traffic::PerCell((keys + values) / PAGE_CELLS)
    }

    pub(super) fn pages(&self, cache: Cache) -> Pages {
        let layout = self.target.layout;
        let table =
            if self.target.program[cache].holds == Holds::Index { layout.index_table } else { layout.page_table };
        let offsets = layout.page.offsets[cache.index()].expect("the cache is in pages");
        Pages { table, per_slot: layout.pages_per_slot, offsets }
    }

    /// The weight of a norm, or null, and its epsilon.
    fn head_norm(&self, norm: &Option<Norm>) -> (Address, f32) {
        norm.as_ref().map(|norm| (self.norm_weight(norm), norm.eps)).unwrap_or_default()
    }

    pub(super) fn turns(&self, rope: &Rope) -> Turns {
        let positions = self.address(rope.positions.as_ref().map(|positions| positions.stream));
        Turns { pairs: self.target.layout.weights.rope(rope), positions }
    }

    pub(super) fn preparation(&self, norm: &Option<Norm>, rope: &Rope) -> Preparation {
        let (weights, eps) = self.head_norm(norm);
        Preparation { turns: self.turns(rope), weights, eps, normed: norm.is_some() }
    }
}
