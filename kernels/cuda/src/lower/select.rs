//! Picks the cells that sparse attention sees.

use super::{Lowering, Rows, segment_args, segment_words};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Source, args};
use crate::layout::Bump;
use strata_ops::{BatchKind, Limits, Program, Segment, Select};

/// The cells and the rows of a block of `select_scores.cu`.
const BLOCK_CELLS: usize = 128;
const BLOCK_ROWS: usize = 64;

/// The most scores that a prompt keeps at once. It takes its rows in groups that have so many.
const PROMPT_SCORES: usize = 8 << 20;

pub fn scratch(bump: &mut Bump, op: &Select, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) {
    Scratch::take(bump, op, program, limits, kind, rows);
}

/// The heads of an operation, in tiles of eight.
fn tiles(op: &Select, program: &Program) -> usize {
    (program[op.q].width / program[op.cache].width).div_ceil(8)
}

/// The room for the scores of a row that follows this many positions, its own included.
fn stride(op: &Select, program: &Program, positions: usize) -> usize {
    (positions / program[op.cache].group()).max(1).next_multiple_of(BLOCK_CELLS)
}

struct Scratch {
    queries: Address,
    ranks: Address,
    /// How many ranks fit.
    room: usize,
}

impl Scratch {
    fn take(bump: &mut Bump, op: &Select, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let stride = stride(op, program, limits.context);
        let room = stride * if kind == BatchKind::Prompt { rows.min(PROMPT_SCORES.div_ceil(stride)) } else { rows };
        // `Queries` in `select.cuh`.
        let query_bytes = 8 * tiles(op, program) * (2 * program[op.cache].width + 4);
        Self { queries: bump.take(rows * query_bytes), ranks: bump.take(4 * room), room }
    }
}

impl Lowering<'_> {
    pub(super) fn select(&mut self, op: &Select) {
        let (program, limits) = (self.target.program, self.target.limits);
        let scratch = Scratch::take(&mut self.scratch(), op, program, limits, self.frame.kind, self.count());
        let weights = op.weights.map(|weights| self.view(weights).address).unwrap_or_default();
        let query = self.preparation(&op.q_norm, &op.rope);
        let args = args![&self.rows_args(), &query, self.view(op.q).address, weights, scratch.queries];
        let kernel = self
            .select_kernel(Source::SelectQueries, op)
            .with_rope(&op.rope, self.target.program)
            .with("Local", self.local());
        self.push(kernel.launch([self.count(), tiles(op, program), 1], 256, args));
        self.wrote(self.view(op.out), false);

        match self.rows {
            Rows::Decode(shape) => {
                let stride = stride(op, program, limits.context);
                // Blocks take turns at a long context, so that few are idle at a short one.
                let grid = [(stride / BLOCK_CELLS).min(4 * self.target.gpu.sm_count), 1, shape.segments];
                let ranks = args![scratch.ranks, stride, 0usize];
                self.keep_best(op, &self.rows_args(), shape.rows, scratch.queries, &ranks, grid);
            }
            Rows::Chunk { segment, .. } => {
                let stride = stride(op, program, segment.position + segment.rows);
                let most = scratch.room / stride;
                for first in (0..segment.rows).step_by(most) {
                    let group =
                        Segment { position: segment.position + first, rows: most.min(segment.rows - first), ..segment };
                    let rows = args![Address::default(), &segment_args(segment_words(&group, first, 0))];
                    let grid = [stride / BLOCK_CELLS, group.rows.div_ceil(BLOCK_ROWS), 1];
                    self.keep_best(op, &rows, group.rows, scratch.queries, &args![scratch.ranks, stride, first], grid);
                }
            }
        }
    }

    /// Scores the cells for `count` rows on a grid, and writes their selections.
    fn keep_best(&mut self, op: &Select, rows: &Args, count: usize, queries: Address, ranks: &Args, grid: [usize; 3]) {
        let (encoding, _) = self.target.program[op.cache].encodings(self.target.limits.kv);
        let kernel = self.select_kernel(Source::SelectScores, op).with("Encoding", format!("Kv{encoding:?}"));
        let args = args![rows, &self.pages(op.cache), queries, ranks];
        self.push(kernel.with("ROWS", BLOCK_ROWS).launch(grid, BLOCK_CELLS, args));
        let threads = if self.frame.kind == BatchKind::Decode { 1024 } else { 512 };
        let kernel = self.select_kernel(Source::SelectBest, op).with("THREADS", threads);
        self.push(kernel.launch([count, 1, 1], threads, args![rows, ranks, self.view(op.out).address]));
    }

    /// A source with the macros of `select.cuh`.
    fn select_kernel(&self, source: Source, op: &Select) -> Kernel {
        let (program, cache) = (self.target.program, self.target.program[op.cache]);
        source
            .kernel()
            .with("HEADS", program[op.q].width / cache.width)
            .with("HEAD", cache.width)
            .with("POOL", cache.group())
            .with("SELECTED", program[op.out].width)
    }
}
