//! Attention.

use super::{Lowering, Rows, segment_args, segment_words};
use crate::driver::Address;
use crate::kernel::{Kernel, Source, Traffic, args};
use crate::layout::Bump;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::{Attend, BatchKind, CacheSpec, Error, Limits, Norm, Op, Pairing, Program, Result, Sight};

/// The queries of a block of `attention_prompt.cu`.
const PROMPT_QUERIES: usize = 128;

/// The pieces of a full context: `piece_of_page` in `attention.cuh`.
fn pieces(limits: &Limits) -> usize {
    let page = (limits.context - 1) / PAGE_CELLS;
    let shift = page.max(64).ilog2() as usize - 6;
    64 * shift + (page >> shift) + 1
}

/// Refuses attention that the kernels cannot run.
pub fn check(program: &Program) -> Result<()> {
    let runs = |op: &Op| match op {
        Op::Attend(op) => {
            let weighed = [&op.q_norm, &op.k_norm].into_iter().flatten().all(|norm| norm.weight.is_some());
            weighed
                && matches!(op.sight, Sight::All)
                && op.v_norm.is_none()
                && op.sinks.is_none()
                && op.rope.offset == 0
        }
        _ => true,
    };
    let full = |cache: &CacheSpec| *cache == CacheSpec::full(cache.heads, cache.width) && cache.width <= 256;
    if program.ops().all(runs) && program.caches.iter().all(full) {
        return Ok(());
    }
    Err(Error::Refused("the CUDA backend lacks this model's attention; try --device cpu".into()))
}

pub fn scratch(bump: &mut Bump, op: &Attend, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) {
    Scratch::take(bump, op, &program[op.cache], limits, kind, rows);
}

struct Scratch {
    queries: Address,
    partials: Address,
}

impl Scratch {
    fn take(bump: &mut Bump, op: &Attend, cache: &CacheSpec, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let partials = if kind == BatchKind::Decode { pieces(limits) } else { 0 };
        let heads = rows * op.heads;
        Self {
            queries: bump.take(heads * 2 * cache.width),
            partials: bump.take(heads * partials * (4 * cache.width + 16)),
        }
    }
}

impl Lowering<'_> {
    fn attention_kernel(&self, source: Source, op: &Attend) -> Kernel {
        let (cache, [keys, values]) = (self.target.program[op.cache], self.target.limits.kv.encodings());
        source
            .kernel()
            .with("HEADS", op.heads)
            .with("KV_HEADS", cache.heads)
            .with("HEAD", cache.width)
            .with("GATED", op.gated)
            .with("KeyEncoding", format!("Kv{keys:?}"))
            .with("ValueEncoding", format!("Kv{values:?}"))
            .with("Local", self.local())
    }

    pub(super) fn attend(&mut self, op: &Attend) {
        let (layout, limits, cache) = (self.target.layout, self.target.limits, self.target.program[op.cache]);
        let Scratch { queries, partials } =
            Scratch::take(&mut self.scratch(), op, &cache, limits, self.frame.kind, self.count());
        let [keys, values] = layout.page.offsets[op.cache.index()].expect("the cache is in pages");
        let pages = args![layout.page_table, layout.pages_per_slot, keys, values];
        let q = self.view(op.q).address;

        let weight = |norm: &Option<Norm>| norm.as_ref().map(|norm| self.norm_weight(norm)).unwrap_or_default();
        let eps = |norm: &Option<Norm>| norm.as_ref().map_or(0.0, |norm| norm.eps);
        let threads = 32 * (op.heads + 2 * cache.heads).min(if self.frame.kind == BatchKind::Decode { 32 } else { 8 });
        let store = self
            .attention_kernel(Source::AttentionStore, op)
            .with("PAIRS", op.rope.frequencies.len())
            .with("ADJACENT", op.rope.pairing == Pairing::Adjacent)
            .with("THREADS", threads);
        let inputs = args![&self.rows_args(), &pages, q, self.view(op.k).address, self.view(op.v).address];
        let (norms, turns) = (args![weight(&op.q_norm), weight(&op.k_norm)], layout.weights.rope(&op.rope));
        let args = args![
            &inputs,
            op.out.map(|_| queries).unwrap_or_default(),
            &norms,
            turns,
            eps(&op.q_norm),
            eps(&op.k_norm)
        ];
        self.push(store.launch([self.count(), 1, 1], threads, args));

        let Some(out) = op.out.map(|out| self.view(out)) else { return };
        self.wrote(out, true);
        let (sharing, scale) = (op.heads / cache.heads, op.scale * std::f32::consts::LOG2_E);
        let cell_bytes = cache.page_bytes(limits.kv).map(|bytes| bytes / PAGE_CELLS);
        let traffic = Traffic::PerCell(cell_bytes[0] + cell_bytes[1]);
        match self.rows {
            Rows::Decode(shape) => {
                let (pieces, tiles) = (pieces(limits), (shape.window() * sharing).div_ceil(16).min(2));
                let grid = [cache.heads * (shape.window() * sharing).div_ceil(16 * tiles), pieces, shape.segments];
                let args = args![layout.batch, &pages, queries, partials, pieces, scale];
                let kernel = self.attention_kernel(Source::AttentionDecode, op).with("TILES", tiles);
                self.push(kernel.launch(grid, cache.width / 2, args).named("attention").moving(traffic));
                let (grid, args) =
                    ([op.heads * cache.width / 64, shape.rows, 1], args![&self.rows_args(), partials, q, out, pieces]);
                self.push(self.attention_kernel(Source::AttentionMerge, op).launch(grid, 256, args));
            }
            Rows::Chunk { segment, .. } => {
                let parts = if limits.kv == KvFormat::F32 { 2 } else { 1 };
                let shared = |keys: usize| (PROMPT_QUERIES + 2 * parts * keys) * 2 * cache.width;
                let keys = [64 / parts, 32].into_iter().find(|&keys| shared(keys) <= self.target.gpu.shared_limit());
                let keys = keys.unwrap_or(16);
                let grid = [cache.heads, (segment.rows * sharing).div_ceil(PROMPT_QUERIES), 1];
                let args = args![&segment_args(segment_words(&segment, 0, 0)), &pages, queries, q, out.address, scale];
                let launch =
                    self.attention_kernel(Source::AttentionPrompt, op).with("KEYS", keys).launch(grid, 256, args);
                self.push(launch.with_shared(shared(keys)).named("attention").moving(traffic));
            }
        }
    }
}
