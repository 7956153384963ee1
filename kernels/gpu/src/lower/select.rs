//! Picks the cells that sparse attention sees.

use super::attention::rope_constants;
use super::{Chunk, Lowering, Rows};
use crate::Address;
use crate::kernel::args::{self, Ranks, SelectBest, SelectQueries, SelectScores};
use crate::kernel::{Constants, Launch};
use crate::layout::scratch::Selection;
use strata_ops::{BatchKind, Segment, Select};

/// The rows of a block of `select_scores`.
const BLOCK_ROWS: usize = 64;

impl Lowering<'_> {
    pub(super) fn select(&mut self, op: &Select) {
        let program = self.target.program;
        let Selection { queries, ranks: all, room } = Selection::take(&mut self.scratch(), op, self.sizes());
        let (query, q, weights) =
            (self.preparation(&op.q_norm, &op.rope), self.address(op.q), self.address(op.weights));
        let args = SelectQueries { rows: self.rows_args(), query, q, weights, queries };
        let constants = rope_constants(self.select_constants(op), &op.rope, program);
        self.push(Launch::new(args, constants, [self.count(), Selection::tiles(op, program), 1], 256));
        self.wrote(self.view(op.out), false);

        match self.rows {
            Rows::Decode(shape) => {
                let stride = Selection::stride(op, program, self.target.limits.context);
                // Blocks take turns at a long context, so that few are idle at a short one.
                let grid = [(stride / Selection::BLOCK_CELLS).min(4 * self.target.gpu.cores), 1, shape.segments];
                self.keep_best(op, self.rows_args(), shape.rows, queries, Ranks { all, stride, first_row: 0 }, grid);
            }
            Rows::Chunk(Chunk { segment, .. }) => {
                let stride = Selection::stride(op, program, segment.position + segment.rows);
                for first_row in (0..segment.rows).step_by(room / stride) {
                    let rows = (room / stride).min(segment.rows - first_row);
                    let group = args::Segment::new(
                        &Segment { position: segment.position + first_row, rows, ..segment },
                        first_row,
                    );
                    let grid = [stride / Selection::BLOCK_CELLS, rows.div_ceil(BLOCK_ROWS), 1];
                    self.keep_best(op, group.into(), rows, queries, Ranks { all, stride, first_row }, grid);
                }
            }
        }
    }

    /// Scores the cells for `count` rows on a grid, and writes their selections.
    fn keep_best(
        &mut self,
        op: &Select,
        rows: args::Rows,
        count: usize,
        queries: Address,
        ranks: Ranks,
        grid: [usize; 3],
    ) {
        let (encoding, _) = self.target.program[op.cache].encodings(self.target.limits.kv);
        let constants = self.select_constants(op).with("Encoding", encoding).with("ROWS", BLOCK_ROWS);
        let args = SelectScores { rows, pages: self.pages(op.cache), queries, ranks };
        let time = self.target.gpu.time_to_multiply(count * ranks.stride * self.view(op.q).width);
        self.push(Launch::new(args, constants, grid, Selection::BLOCK_CELLS).taking(time));
        let threads = if self.frame.kind == BatchKind::Decode { 1024 } else { 512 };
        let (args, constants) = (SelectBest { rows, ranks, out: self.address(op.out) }, self.select_constants(op));
        self.push(Launch::new(args, constants.with("THREADS", threads), [count, 1, 1], threads));
    }

    fn select_constants(&self, op: &Select) -> Constants {
        let (program, cache) = (self.target.program, self.target.program[op.cache]);
        Constants::new()
            .with("HEADS", program[op.q].width / cache.width)
            .with("HEAD", cache.width)
            .with("POOL", cache.group())
            .with("SELECTED", program[op.out].width)
    }
}
