//! Attention over windows, selections and pooled cells, and whatever else the dense kernels lack.

use super::window::pages_touched;
use super::{Reading, partial_bytes, pieces};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, Source, args};
use crate::lower::{DecodeShape, Lowering, segment_args, segment_words};
use strata_ops::kv::Encoding;
use strata_ops::{Attend, BatchKind, Buffer, Cache, Cells, Limits, MAX_WINDOW, Program, Segment, Sight};

/// `PIECE_BITS` in `sight.cuh`.
const PIECE_BITS: usize = 4;

/// What a row sees, as `sight.cuh` takes it.
pub struct Seen {
    window: Option<usize>,
    block: Option<usize>,
    /// The pooled cache, and the positions in a cell of it.
    pooled: Option<(Cache, usize)>,
    /// The selection, and its width.
    selection: Option<(Buffer, usize)>,
}

impl Seen {
    pub fn new(op: &Attend, program: &Program) -> Self {
        let (block, pooled, selection) = match op.sight {
            Sight::All => (None, None, None),
            Sight::Blocks { selection, size } => (Some(size), None, Some(selection)),
            Sight::WithPooled { cache, selection } => (None, Some(cache), selection),
        };
        Self {
            window: if let Cells::Window(window) = program[op.cache].cells { Some(window) } else { None },
            block,
            pooled: pooled.map(|cache| (cache, program[cache].group())),
            selection: selection.map(|buffer| (buffer, program[buffer].width)),
        }
    }

    /// The most pieces that a decode segment has in its own cache, and in the pooled one.
    pub fn pieces(&self, limits: &Limits) -> [usize; 2] {
        let groups = |size: usize| (limits.context / size).min(self.selection.map_or(usize::MAX, |(_, width)| width));
        let own = match (self.window, self.block) {
            (Some(window), _) => pages_touched(window + MAX_WINDOW - 1),
            (None, Some(size)) => pieces(groups(size) * size + size - 1, PIECE_BITS),
            (None, None) => pieces(limits.context, PIECE_BITS),
        };
        [own, self.pooled.map_or(0, |(_, size)| pieces(groups(size), PIECE_BITS))]
    }
}

impl Lowering<'_> {
    pub(super) fn decode_gathering(&mut self, reading: &Reading, shape: DecodeShape) {
        let (op, seen) = (reading.op, Seen::new(reading.op, self.target.program));
        let [own, pooled] = seen.pieces(self.target.limits);
        let partials = args![reading.scratch.partials, own, own + pooled];
        self.push(self.gather(reading, &self.rows_args(), &partials, [shape.window(), own + pooled, shape.segments]));
        let args = args![&self.rows_args(), &partials, &self.results(reading)];
        self.push(self.sight_kernel(Source::AttentionFinish, op, &seen).launch([op.heads, shape.rows, 1], 256, args));
    }

    /// Attends for a chunk's rows from `first_row`.
    pub(super) fn prompt_gathering(&mut self, reading: &Reading, segment: Segment, first_row: usize) {
        let rows = args![Address::default(), &segment_args(segment_words(&segment, first_row, 0))];
        self.push(self.gather(reading, &rows, &args![Address::default(), 0usize, 0usize], [segment.rows, 1, 1]));
    }

    /// A launch for the most rows of a segment, the pieces and the segments.
    fn gather(&self, reading: &Reading, rows: &Args, partials: &Args, [count, pieces, segments]: [usize; 3]) -> Launch {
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
        let pooled = seen
            .pooled
            .map_or_else(|| args![Address::default(), 0usize, 0usize, 0usize], |(cache, _)| self.pages(cache));
        let selection = seen.selection.map(|(buffer, _)| self.view(buffer).address).unwrap_or_default();
        let inputs = args![rows, &reading.storage, &pooled, selection, reading.scratch.queries];
        let args = args![&inputs, partials, &self.results(reading), reading.scale()];
        let kernel = self.sight_kernel(Source::AttentionGather, op, &seen).with("DECODE", decode);
        let kernel = kernel.with("TILES", tiles).with("SPLIT", split).with("KEYS", keys);
        let launch =
            kernel.launch([cache.heads * units, pieces, segments], 32 * tiles * split, args).with_shared(shared);
        match (seen.window, seen.block) {
            (None, None) => launch.named("attention").moving(self.whole_cache(op.cache)),
            _ => launch.named("attention_sparse"),
        }
    }

    /// A source with the macros of `sight.cuh`.
    fn sight_kernel(&self, source: Source, op: &Attend, seen: &Seen) -> Kernel {
        self.attention_kernel(source, op)
            .with_rope(&op.rope, self.target.program)
            .with("WINDOW", seen.window.unwrap_or(0))
            .with("BLOCK", seen.block.unwrap_or(0))
            .with("POOL", seen.pooled.map_or(0, |(_, size)| size))
            .with("SELECTED", seen.selection.map_or(0, |(_, width)| width))
    }

    /// `Results` in `sight.cuh`.
    fn results(&self, &Reading { op, out, .. }: &Reading) -> Args {
        let weights = &self.target.layout.weights;
        let sinks = op.sinks.as_ref().map(|sinks| weights.vector(sinks)).unwrap_or_default();
        args![self.view(op.q).address, out, sinks, weights.rope(&op.rope)]
    }
}
