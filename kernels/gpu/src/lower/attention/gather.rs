//! Attention over windows, selections and pooled cells, and whatever else the dense kernels lack.

use super::{Reading, rope_constants};
use crate::kernel::args::{AttentionFinish, AttentionGather, Partials, Results, Rows, Segment};
use crate::kernel::{Constants, Launch};
use crate::layout::pieces::{Seen, partial_bytes};
use crate::lower::{DecodeShape, Lowering};
use strata_ops::kv::Encoding;
use strata_ops::{Attend, BatchKind};

impl Lowering<'_> {
    pub(super) fn decode_gathering(&mut self, reading: &Reading, shape: DecodeShape) {
        let (op, seen, rows) = (reading.op, Seen::new(reading.op, self.target.program), self.rows_args());
        let [own, pooled] = seen.pieces(self.target.limits);
        let partials = Partials { all: reading.scratch.partials, own, both: own + pooled };
        self.push(self.gather(reading, rows, partials, [shape.window(), own + pooled, shape.segments]));
        let args = AttentionFinish { rows, partials, results: self.results(reading) };
        self.push(Launch::new(args, self.mask_constants(op, &seen), [op.heads, shape.rows, 1], 256));
    }

    pub(super) fn prompt_gathering(&self, reading: &Reading, segment: Segment) -> Launch {
        self.gather(reading, segment.into(), Partials::default(), [segment.rows, 1, 1])
    }

    /// A launch for the most rows of a segment, the pieces and the segments.
    fn gather(
        &self,
        reading: &Reading,
        rows: Rows,
        partials: Partials,
        [count, pieces, segments]: [usize; 3],
    ) -> Launch {
        let (op, seen) = (reading.op, Seen::new(reading.op, self.target.program));
        let (cache, decode) = (self.target.program[op.cache], self.frame.kind == BatchKind::Decode);
        let (sharing, (encoding, values)) = (op.heads / cache.heads, cache.encodings(self.target.limits.kv));

        // Up to eight warps, each with at most 256 columns. None of this may depend on the batch.
        let tiles = match seen.selection {
            _ if decode => 1,
            Some(_) => sharing.div_ceil(16).next_power_of_two().min(4),
            None => 8 / cache.width.div_ceil(256),
        };
        let split = (8 / tiles).min(4).min(cache.width / 32);
        let parts = if encoding == Encoding::F32 { 2 } else { 1 };
        // Values that are unpacked wait in registers beside the scores, for which the widest warps have little room.
        let crowded = values.is_some() && encoding != Encoding::F16 && cache.width / split == 256;
        let keys = if crowded || (parts == 2 && cache.width >= 256) { 16 } else { 32 };
        let exchange = if split > 1 { tiles * split * 16 * keys * 4 } else { 0 };
        let wholes = if decode { 0 } else { 8 * tiles * partial_bytes(cache.width) };
        let shared = wholes.max(2 * parts * keys * (2 * cache.width + 16) + exchange);

        let units = match seen.selection {
            Some(_) => count * sharing.div_ceil(16 * tiles),
            None => (count * sharing).div_ceil(16 * tiles),
        };
        let args = AttentionGather {
            rows,
            pages: reading.pages,
            pooled: seen.pooled.map(|(cache, _)| self.pages(cache)).unwrap_or_default(),
            selection: self.address(seen.selection.map(|(buffer, _)| buffer)),
            queries: reading.scratch.queries,
            partials,
            results: self.results(reading),
            scale: reading.scale(),
        };
        let constants = self.mask_constants(op, &seen).with("DECODE", decode);
        let constants = constants.with("TILES", tiles).with("SPLIT", split).with("KEYS", keys);
        let launch = Launch::new(args, constants, [cache.heads * units, pieces, segments], 32 * tiles * split)
            .with_shared(shared);
        match (seen.window, seen.block) {
            (None, None) => launch.named("attention").moving(self.whole_cache(op.cache)),
            _ => launch.named("attention_sparse"),
        }
    }

    fn mask_constants(&self, op: &Attend, seen: &Seen) -> Constants {
        rope_constants(self.attention_constants(op), &op.rope, self.target.program)
            .with("WINDOW", seen.window.unwrap_or(0))
            .with("BLOCK", seen.block.unwrap_or(0))
            .with("POOL", seen.pooled.map_or(0, |(_, size)| size))
            .with("SELECTED", seen.selection.map_or(0, |(_, width)| width))
    }

    fn results(&self, &Reading { op, out, .. }: &Reading) -> Results {
        let (sinks, turns) = (self.vector(&op.sinks), self.turns(&op.rope).pairs);
        Results { q: self.address(op.q), out: out.output(), sinks, turns }
    }
}
