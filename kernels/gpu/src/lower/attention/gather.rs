//! Attention over windows, selections and pooled cells, and whatever else the dense kernels lack.

use super::Reading;
use crate::kernel::Launch;
use crate::kernel::args::{AttentionGather, Partials, Rows};
use crate::layout::pieces::partial_bytes;
use crate::lower::{self, Lowering};
use strata_ops::BatchKind;
use strata_ops::kv::Encoding;

impl Lowering<'_> {
    /// A launch for the most rows of a segment, the pieces and the segments.
    pub(super) fn gather(
        &self,
        reading: &Reading,
        rows: Rows,
        partials: Partials,
        [count, pieces, segments]: [usize; 3],
    ) -> Launch {
        let (op, seen) = (reading.op, reading.seen);
        let (cache, decode) = (self.target.program[op.cache], self.frame.kind == BatchKind::Decode);
        let (sharing, (encoding, values)) = (op.heads / cache.heads, cache.encodings(self.target.limits.kv));

        // Up to eight warps. Values that are unpacked wait in registers, and so leave room for fewer columns.
        let columns = if values.is_some() && encoding != Encoding::F16 { 128 } else { 256 };
        let most = 8 / cache.width.div_ceil(columns);
        let tiles = match seen.selection {
            _ if decode => 1,
            Some(_) => sharing.div_ceil(16).next_power_of_two().min(4).min(most),
            None => most,
        };
        let split = (8 / tiles).min(4).min(cache.width / 32);
        let (parts, keys) = (if encoding == Encoding::F32 { 2 } else { 1 }, seen.pieces.keys);
        let exchange = if split > 1 { tiles * split * 16 * keys * 4 } else { 0 };
        let wholes = if decode { 0 } else { 8 * tiles * partial_bytes(cache.width) };
        let shared = wholes.max(2 * parts * keys * (2 * cache.query_width() + 16) + exchange);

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
            horizon: if let lower::Rows::Chunk(chunk) = self.rows { chunk.horizon } else { 0 },
        };
        let constants = self.flash_constants(reading).with("DECODE", decode).with("TILES", tiles).with("SPLIT", split);
        let constants = constants.with("MAY_WAIT", !decode && seen.has_long_pieces(self.target.limits));
        let launch = Launch::new(args, constants, [cache.heads * units, pieces, segments], 32 * tiles * split)
            .with_shared(shared);
        match (seen.window, seen.block) {
            (None, None) => launch.named("attention").moving(self.whole_cache(op.cache)),
            _ => launch.named("attention_sparse"),
        }
    }
}
