//! Attention: the store to the cache, and flash attention straight from its pages.

pub mod all;
mod decode;
mod mask;
pub mod pool;
mod prompt;
mod rope;
pub mod select;
mod splits;

use super::{Pass, Piece};
use crate::Cores;
use crate::buffers::chunk_rows;
use crate::cache::{WINDOW_STEP, Writer};
use crate::cells::MAX_WIDTH;
use crate::math::{gated, lines, lines_mut, scale};
use crate::memory::{Parts, Region};
use crate::sequences::Sequences;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use mask::{Reach, View};
use rope::{Turn, copy_normed};
use std::ops::Range;
use std::sync::Mutex;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Attend, AttentionMask, BatchKind, CacheSpec, Holds, Limits, MAX_WINDOW, Op, Program, ROTARY_KEY};
use strata_ops::{Result, Rope, exact};

pub struct Attention {
    /// One for each row.
    turns: Region<Turn>,
    /// For each row and head, the query as it multiplies the stored keys.
    queries: Region<f32>,
    partials: Region<f32>,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
}

struct Scratch {
    floats: Region<f32>,
    /// Where the cells of a tile are put together.
    staging: Region<u8>,
}

/// The lengths of the turns, the queries, the partial results, and one thread's floats and staging.
fn lengths(program: &Program, limits: &Limits) -> [usize; 5] {
    let (rows, decode_rows) = (chunk_rows(limits), MAX_WINDOW.min(limits.decode_rows));
    let mut largest = [0; 5];
    for op in program.ops() {
        let Op::Attend(op) = op else { continue };
        let (spec @ CacheSpec { heads, width, .. }, reach) = (program[op.cache], Reach::of(program, op));
        let together = if reach.dense_end() == 0 { 1 } else { decode_rows };
        let widest = spec.query_width();
        let floats = prompt::scratch_len(widest).max(decode::scratch_len(together * op.heads / heads, widest));
        let partials = decode::partials_len(together * op.heads, width, reach, limits.context);
        let staging = reach.picks.map_or(0, |_| spec.page_bytes(limits.kv).iter().sum::<usize>() / heads);
        let lengths = [rows, rows * op.heads * widest, partials, floats, staging];
        largest = std::array::from_fn(|index| lengths[index].max(largest[index]));
    }
    largest
}

impl Attention {
    pub fn bytes(program: &Program, limits: &Limits, threads: usize) -> usize {
        let [turns, queries, partials, floats, staging] = lengths(program, limits);
        turns * size_of::<Turn>() + (queries + partials + threads * floats) * size_of::<f32>() + threads * staging
    }

    pub fn new(program: &Program, limits: &Limits, threads: usize) -> Result<Self> {
        let [turns, queries, partials, floats, staging] = lengths(program, limits);
        let scratch = |_| Ok(Mutex::new(Scratch { floats: Region::new(floats)?, staging: Region::new(staging)? }));
        Ok(Self {
            turns: Region::new(turns)?,
            queries: Region::new(queries)?,
            partials: Region::new(partials)?,
            scratch: (0..threads).map(scratch).collect::<Result<_>>()?,
        })
    }

    /// Gives its name, and the bytes of cache that it read.
    pub fn run(&mut self, pass: &Pass, op: &Attend, sequences: &mut Sequences) -> Result<(&'static str, usize)> {
        let (reach, mut bytes) = (Reach::of(pass.program, op), 0);
        let horizon = pass.horizon.filter(|_| reach.window.is_some() && reach.picks.is_none());
        if let (Some(last), [piece]) = (horizon, pass.pieces) {
            // All rows must be in the window at once, so they attend in a wider copy of it.
            let own = sequences.widen(piece.segment, op.cache)?;
            self.store(pass, op, piece, sequences.writer(piece.segment, op.cache));
            bytes = self.attend(pass, op, piece, Reach { least_end: last + 1, ..reach }, sequences);
            sequences.put_back(piece.segment.slot, op.cache, own);
        }
        let most = if reach.window.is_some() { WINDOW_STEP } else { usize::MAX };
        for piece in pass.pieces {
            let mut done = 0;
            while done < piece.segment.rows {
                let (reach, rows) = match reach.dense_end().saturating_sub(piece.segment.position + done) {
                    // The decode kernel needs rows that share their tiles.
                    0 => (reach, if pass.kind == BatchKind::Decode { 1 } else { most }),
                    dense => (reach.dense(), most.min(dense)),
                };
                let step = piece.part(done, rows);
                self.store(pass, op, &step, sequences.writer(step.segment, op.cache));
                if horizon.is_none() {
                    bytes += self.attend(pass, op, &step, reach, sequences);
                }
                done += step.segment.rows;
            }
        }
        let name = match (reach.picks, reach.window) {
            (Some(_), _) => "attend, sparse",
            (None, Some(_)) => "attend, window",
            (None, None) => "attend",
        };
        Ok((name, bytes))
    }

    /// Works out the turns of a piece's rows, and stores their keys and values.
    fn store(&mut self, pass: &Pass, op: &Attend, piece: &Piece, cache: Writer) {
        let (placement, CacheSpec { heads, width, .. }) = (&cache.placement, cache.placement.spec);
        let (k, v) = (pass.read(op.k), placement.holds_values().then(|| pass.read(op.v)));
        let (k, v) = (&k[piece.values(heads * width)], v.as_ref().map(|v| &v[piece.values(heads * width)]));
        let [k_norm, v_norm] = [&op.k_norm, &op.v_norm].map(|norm| pass.weights.optional_norm(norm));
        let (isa, turns, positions) = (pass.cores.isa, Parts::new(&mut self.turns), pass.positions(&op.rope));
        let rotary = op.decoupled.map(|parts| pass.read_piece(parts.k, piece));
        let (positions, rotary) = (positions.rows(), rotary.as_deref().zip(placement.rotary));
        pass.cores.pool.run(piece.segment.rows, &|row| {
            let (cell, buffer) = (piece.segment.position + row, &mut [0.0; MAX_WIDTH][..width]);
            // SAFETY: each task has its own row.
            let turn = &mut unsafe { turns.take(row, 1) }[0];
            *turn = Turn::new(&op.rope, positions.of(piece.first + row, cell));
            with_simd!(isa, |s| for head in 0..heads {
                let at = (row * heads + head) * width;
                if let Some((keys, plane)) = rotary {
                    turn.apply(s, &op.rope, &keys[row * ROTARY_KEY..][..ROTARY_KEY], None, &mut buffer[..ROTARY_KEY]);
                    // SAFETY: each task has its own cell.
                    unsafe { cache.store(plane, head, cell, &mut buffer[..ROTARY_KEY]) };
                    copy_normed(s, &k[at..][..width], k_norm, buffer);
                } else {
                    turn.apply(s, &op.rope, &k[at..][..width], k_norm, buffer);
                }
                // SAFETY: each task has its own cell.
                unsafe { cache.store(placement.keys, head, cell, buffer) };
                if let Some(v) = v {
                    copy_normed(s, &v[at..][..width], v_norm, buffer);
                    // SAFETY: as above.
                    unsafe { cache.store(placement.values, head, cell, buffer) };
                }
            });
        });
    }

    /// Gives the bytes of cache that it read.
    fn attend(&mut self, pass: &Pass, op: &Attend, piece: &Piece, reach: Reach, sequences: &Sequences) -> usize {
        let Some(out) = op.out else { return 0 };
        let (picked, selection) = match op.mask {
            AttentionMask::All => (op.cache, None),
            AttentionMask::Blocks { selection, .. } => (op.cache, Some(selection)),
            AttentionMask::WithPooled { cache, selection } => (cache, selection),
        };
        let [own, picked] = [op.cache, picked].map(|cache| sequences.reader(piece.segment.slot, cache));
        let (CacheSpec { heads, width, .. }, rows) = (own.placement.spec, piece.segment.rows);
        self.prepare_queries(pass, op, piece, own.placement.keys);
        let (q, mut out) = (pass.read(op.q), pass.write(out));
        let selection = selection.map(|selection| pass.read_piece(selection, piece));
        let problem = Problem {
            cores: pass.cores,
            scratch: &self.scratch,
            view: View { reach, position: piece.segment.position, own, picked, selection: selection.as_deref() },
            queries: &self.queries,
            gates: op.gated.then(|| &q[piece.values(2 * op.heads * width)]),
            sinks: op.sinks.as_ref().map(|sinks| pass.weights.vector(sinks)),
            turns: (own.placement.spec.holds == Holds::Keys).then_some((&op.rope, &self.turns)),
            out: Parts::new(&mut out[piece.values(op.heads * width)]),
            rows,
            kv_heads: heads,
            group: op.heads / heads,
            width,
            query_width: own.placement.spec.query_width(),
        };
        let cells = match reach.picks {
            Some(_) => (0..rows).map(|row| problem.view.slots(row).len()).sum(),
            None => problem.slots_of(0..rows * problem.group).len(),
        };
        match pass.kind {
            BatchKind::Prompt => prompt::attend(problem),
            BatchKind::Decode => decode::attend(problem, &mut self.partials),
        }
        cells * heads * own.placement.planes().map(|plane| plane.head_bytes()).sum::<usize>() / PAGE_CELLS
    }

    fn prepare_queries(&mut self, pass: &Pass, op: &Attend, piece: &Piece, keys: crate::cells::Plane) {
        let (isa, width, turns) = (pass.cores.isa, keys.width, &self.turns);
        let stride = if op.gated { 2 * width } else { width };
        let (q, norm) = (&*pass.read_piece(op.q, piece), pass.weights.optional_norm(&op.q_norm));
        let rotary =
            op.decoupled.map(|parts| (pass.read_piece(parts.q, piece), pass.buffers.width(parts.q) / op.heads));
        let (rotary, whole) = (rotary.as_ref().map(|(q, pitch)| (&**q, *pitch)), pass.program[op.cache].query_width());
        let queries = &mut self.queries[..piece.segment.rows * op.heads * whole];
        pass.cores.for_rows(queries, op.heads * whole, |row, out| {
            with_simd!(isa, |s| for (head, out) in (row * op.heads..).zip(out.chunks_mut(whole)) {
                let (own, (first, rest)) = (&q[head * stride..][..width], out.split_at_mut(width));
                if let Some((rotary, pitch)) = rotary {
                    copy_normed(s, own, norm, first);
                    turns[row].apply(s, &op.rope, &rotary[(head + 1) * pitch - ROTARY_KEY..][..ROTARY_KEY], None, rest);
                } else {
                    turns[row].apply(s, &op.rope, own, norm, first);
                }
                keys.match_query(first);
                scale(s, out, op.scale);
            });
        });
    }
}

/// Consecutive rows of one sequence, attending over its cache.
///
/// The queries of a KV head are numbered row after row: query `n` is head `n mod group` of its group in row
/// `n div group`.
struct Problem<'a> {
    cores: &'a Cores,
    scratch: &'a [Mutex<Scratch>],
    view: View<'a>,
    queries: &'a [f32],
    /// Each head's query and then its gate.
    gates: Option<&'a [f32]>,
    sinks: Option<&'a [f32]>,
    /// What turns each row's results back.
    turns: Option<(&'a Rope, &'a [Turn])>,
    out: Parts<'a, f32>,
    rows: usize,
    kv_heads: usize,
    /// Query heads for each KV head.
    group: usize,
    width: usize,
    /// The same, with any rotary part.
    query_width: usize,
}

/// A query's softmax over all its cells.
struct Totals {
    largest: f32,
    /// `Σ exp(score − largest)`.
    weights: f32,
}

impl Problem<'_> {
    /// A query's place among all heads of all rows.
    #[inline(always)]
    fn place(&self, kv_head: usize, query: usize) -> usize {
        (query / self.group * self.kv_heads + kv_head) * self.group + query % self.group
    }

    #[inline(always)]
    fn query(&self, kv_head: usize, query: usize) -> &[f32] {
        &self.queries[self.place(kv_head, query) * self.query_width..][..self.query_width]
    }

    /// Puts any rotary keys of a strip of a tile after its expanded keys, in rows of `stride` lines.
    #[inline(always)]
    fn expand_rotary<S: Simd>(&self, s: S, tile: usize, strip: usize, cells: &mut [Line], stride: usize) {
        if let Some(plane) = self.view.own.placement.rotary {
            plane.expand(
                s,
                plane.head(self.view.own.page(tile), 0),
                strip,
                &mut cells[self.width / WIDTH..],
                stride,
                &[],
            );
        }
    }

    /// The slots that a query sees.
    #[inline(always)]
    fn slots(&self, query: usize) -> Range<usize> {
        self.view.slots(query / self.group)
    }

    /// The slots that any of some queries sees, if they share their tiles.
    #[inline(always)]
    fn slots_of(&self, queries: Range<usize>) -> Range<usize> {
        self.slots(queries.start).start..self.slots(queries.end - 1).end
    }

    /// Writes a query's result, given its weighted sum of stored values.
    ///
    /// # Safety
    /// No other thread may finish the same query.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, kv_head: usize, query: usize, sum: &[f32], totals: Totals) {
        let place = self.place(kv_head, query);
        // SAFETY: the caller has this query alone.
        let out = unsafe { self.out.take(place * self.width, self.width) };
        out.copy_from_slice(sum);
        let sink = self.sinks.map_or(0.0, |sinks| exact::exp(sinks[place % sinks.len()] - totals.largest));
        scale(s, out, 1.0 / (totals.weights + sink));
        self.view.own.placement.values.rotate(out);
        if let Some((rope, turns)) = self.turns {
            turns[query / self.group].undo(rope, out);
        }
        if let Some(gates) = self.gates {
            for (out, gate) in lines_mut(out).iter_mut().zip(lines(&gates[(2 * place + 1) * self.width..])) {
                gated(s, s.load(out), s.load(gate)).store(out);
            }
        }
    }
}

/// The places that some slots have in a tile.
#[inline(always)]
fn within_tile(slots: &Range<usize>, tile: usize) -> Range<usize> {
    let place = |slot: usize| slot.saturating_sub(tile * PAGE_CELLS).min(PAGE_CELLS);
    place(slots.start)..place(slots.end)
}

/// The tiles that hold some slots.
#[inline(always)]
fn tiles(slots: &Range<usize>) -> Range<usize> {
    slots.start / PAGE_CELLS..slots.end.div_ceil(PAGE_CELLS)
}
