//! The blocks of attention.

use super::{Job, Pass, WIDEST_SUBGROUP};
use strata_gpu::kernel::{Args, Constant};
use strata_ops::MAX_WINDOW;
use strata_ops::kv::Encoding;

const FLASH_THREADS: usize = 256;

/// The queries of a block, where there are many and where there are few.
const QUERIES: [usize; 2] = [32, 16];

impl Job<'_> {
    fn head_threads(self) -> usize {
        WIDEST_SUBGROUP.max(self.number("HEAD") / 4)
    }

    fn blocks_for(self, heads: usize) -> usize {
        (heads * self.number("HEAD") / 4).div_ceil(self.head_threads())
    }

    /// For a kernel in which a thread has four values of one of some heads.
    pub(super) fn by_heads(self, heads: usize, grid: impl FnOnce(usize) -> [usize; 3]) -> Pass {
        self.pass(self.head_threads(), grid(self.blocks_for(heads)))
    }

    pub(super) fn attention_store(self) -> Pass {
        let stored = (1 + self.number("HAS_VALUES")) * self.blocks_for(self.number("KV_HEADS"));
        self.by_heads(self.number("HEADS"), |blocks| [self.launch.grid[0], stored + blocks, 1])
    }

    /// The form depends on the cache alone, since each has bits of its own.
    fn flash(self, source: &'static str, queries: usize, grid: [usize; 3]) -> Pass {
        let is_f32 = self.constant("KeyEncoding") == Some(&Constant::Encoding(Encoding::F32));
        let (matrices, head) = (self.card.half_matrices.filter(|_| !is_f32), self.number("HEAD"));
        let chunk = match matrices {
            Some(_) if head < 128 => head.next_multiple_of(16),
            Some(_) if self.card.shared_bytes >= 40 << 10 => 128,
            _ => 64,
        };
        Pass::new(source, FLASH_THREADS, grid).with([("QUERIES", queries), ("CHUNK", chunk)]).with_matrices(matrices)
    }

    pub(super) fn attend(self) -> Pass {
        let (kv_heads, [_, pieces, segments]) = (self.number("KV_HEADS"), self.launch.grid);
        let (sharing, selects) = (self.number("HEADS") / kv_heads, self.number("SELECTED") != 0);
        // In decode, the blocks beyond a segment's rows leave at once.
        let (decodes, rows) = match &self.launch.args {
            Args::AttentionPrompt(args) => (false, args.segment.rows),
            Args::AttentionGather(args) if self.number("DECODE") == 0 => (false, args.rows.chunk.rows),
            _ => (true, MAX_WINDOW),
        };
        let queries = QUERIES[usize::from(decodes || (selects && sharing <= QUERIES[1]))];
        let units = if selects { rows * sharing.div_ceil(queries) } else { (rows * sharing).div_ceil(queries) };
        let grid = if decodes { [kv_heads * units, pieces, segments] } else { [kv_heads * units, 1, 1] };
        self.flash("attend", queries, grid).with([("DECODE", decodes.into())])
    }

    pub(super) fn attend_all(self) -> Pass {
        /// The rows of a block of the launch's own grid.
        const ROWS: usize = 128;
        let [blocks, heads, _] = self.launch.grid;
        self.flash("attend_all", QUERIES[0], [blocks * ROWS / QUERIES[0], heads, 1]).with([("KEYS", 64)])
    }
}
