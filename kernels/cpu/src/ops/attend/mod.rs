//! Attention: rotary positions, the store to the cache, and flash attention straight from its pages.

mod cells;
mod decode;
mod prompt;

use super::{Pass, Piece};
use crate::Cores;
use crate::buffers::chunk_rows;
use crate::math::{Rms, gated, lines, lines_mut, rms_norm, scale};
use crate::memory::{Parts, Region};
use crate::sequences::Sequences;
use crate::simd::{Floats, Simd, with_simd};
use cells::Plane;
use std::sync::Mutex;
use strata_ops::kv::{Encoding, PAGE_CELLS};
use strata_ops::{Attend, BatchKind, CacheSpec, Limits, MAX_WINDOW, Op, Pairing, Program, Result, Rope};

/// The widest head.
const MAX_WIDTH: usize = 256;

pub struct Attention {
    encodings: [Encoding; 2],
    /// For each row and head, the query as it multiplies the stored keys.
    queries: Region<f32>,
    partials: Region<f32>,
    /// One for each thread.
    scratch: Vec<Mutex<Region<f32>>>,
}

/// The lengths of the queries, of the partial results and of one thread's scratch.
fn lengths(program: &Program, limits: &Limits) -> [usize; 3] {
    let window = MAX_WINDOW.min(limits.decode_rows);
    let mut largest = [0; 3];
    for op in program.ops() {
        let Op::Attend(op) = op else { continue };
        let CacheSpec { heads, width, .. } = program[op.cache];
        let scratch = prompt::scratch_len(width).max(decode::scratch_len(window * op.heads / heads, width));
        let partials = decode::partials_len(window * op.heads, width, limits.context);
        let lengths = [chunk_rows(limits) * op.heads * width, partials, scratch];
        largest = std::array::from_fn(|index| lengths[index].max(largest[index]));
    }
    largest
}

impl Attention {
    pub fn bytes(program: &Program, limits: &Limits, threads: usize) -> usize {
        let [queries, partials, scratch] = lengths(program, limits);
        (queries + partials + threads * scratch) * size_of::<f32>()
    }

    pub fn new(program: &Program, limits: &Limits, threads: usize) -> Result<Self> {
        let [queries, partials, scratch] = lengths(program, limits);
        Ok(Self {
            encodings: limits.kv.encodings(),
            queries: Region::new(queries)?,
            partials: Region::new(partials)?,
            scratch: (0..threads).map(|_| Region::new(scratch).map(Mutex::new)).collect::<Result<_>>()?,
        })
    }

    /// Gives the bytes of cache that it read.
    pub fn run(&mut self, pass: &Pass, op: &Attend, sequences: &mut Sequences) -> usize {
        let (spec, mut bytes) = (pass.program[op.cache], 0);
        for piece in pass.pieces {
            let (pages, offsets) = sequences.cache(piece.segment.slot, op.cache);
            let planes =
                [0, 1].map(|at| Plane { encoding: self.encodings[at], width: spec.width, offset: offsets[at] });
            store(pass, op, piece, planes, pages);
            let Some(out) = op.out else { continue };
            self.prepare_queries(pass, op, piece, planes[0]);
            let (width, q, mut out) = (op.heads * spec.width, pass.read(op.q), pass.write(out));
            let problem = Problem {
                cores: pass.cores,
                scratch: &self.scratch,
                pages,
                keys: planes[0],
                values: planes[1],
                queries: &self.queries,
                gates: op.gated.then(|| &q[piece.values(2 * width)]),
                out: Parts::new(&mut out[piece.values(width)]),
                position: piece.segment.position,
                rows: piece.segment.rows,
                kv_heads: spec.heads,
                group: op.heads / spec.heads,
                width: spec.width,
            };
            match pass.kind {
                BatchKind::Prompt => prompt::attend(&problem),
                BatchKind::Decode => decode::attend(&problem, &mut self.partials),
            }
            let head_bytes: usize =
                self.encodings.iter().map(|encoding| encoding.head_bytes(spec.width, PAGE_CELLS)).sum();
            bytes += (problem.position + problem.rows) * spec.heads * head_bytes / PAGE_CELLS;
        }
        bytes
    }

    fn prepare_queries(&mut self, pass: &Pass, op: &Attend, piece: &Piece, keys: Plane) {
        let (isa, width, q) = (pass.cores.isa, keys.width, pass.read(op.q));
        let stride = if op.gated { 2 * width } else { width };
        let q = &q[piece.values(op.heads * stride)];
        let norm = op.q_norm.as_ref().map(|norm| pass.weights.norm(norm));
        pass.cores.for_rows(
            &mut self.queries[..piece.segment.rows * op.heads * width],
            op.heads * width,
            |row, out| {
                let turn = Turn::new(&op.rope, piece.segment.position + row);
                with_simd!(isa, |s| for (head, out) in out.chunks_mut(width).enumerate() {
                    turn.apply(s, &q[(row * op.heads + head) * stride..][..width], norm, out);
                    keys.match_query(out);
                    scale(s, out, op.scale);
                });
            },
        );
    }
}

/// Stores the keys and values of a piece's rows.
fn store(pass: &Pass, op: &Attend, piece: &Piece, [keys, values]: [Plane; 2], pages: &mut [Region<u8>]) {
    let (isa, position, CacheSpec { heads, width, .. }) =
        (pass.cores.isa, piece.segment.position, pass.program[op.cache]);
    let (k, v) = (pass.read(op.k), pass.read(op.v));
    let (k, v) = (&k[piece.values(heads * width)], &v[piece.values(heads * width)]);
    let norm = op.k_norm.as_ref().map(|norm| pass.weights.norm(norm));
    let pages = &mut pages[position / PAGE_CELLS..(position + piece.segment.rows).div_ceil(PAGE_CELLS)];
    let pages: Vec<_> = pages.iter_mut().map(|page| Parts::new(page)).collect();
    pass.cores.pool.run(piece.segment.rows, &|row| {
        let (turn, cell) = (Turn::new(&op.rope, position + row), position % PAGE_CELLS + row);
        let (page, cell) = (&pages[cell / PAGE_CELLS], cell % PAGE_CELLS);
        let buffer = &mut [0.0; MAX_WIDTH][..width];
        with_simd!(isa, |s| for head in 0..heads {
            let at = (row * heads + head) * width;
            turn.apply(s, &k[at..][..width], norm, buffer);
            keys.rotate_key(buffer);
            // SAFETY: each task has its own cell.
            unsafe { keys.store(page, head, cell, buffer) };
            buffer.copy_from_slice(&v[at..][..width]);
            values.rotate_value(buffer);
            // SAFETY: as above.
            unsafe { values.store(page, head, cell, buffer) };
        });
    });
}

/// The rotary angles of one position.
struct Turn {
    pairing: Pairing,
    pairs: usize,
    sines: [f32; MAX_WIDTH / 2],
    cosines: [f32; MAX_WIDTH / 2],
}

impl Turn {
    /// Angles are taken in f64: in f32, one at position 262,144 would be off by a hundredth of a radian.
    fn new(rope: &Rope, position: usize) -> Self {
        let (mut sines, mut cosines) = ([0.0; _], [0.0; _]);
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let (sine, cosine) = (position as f64 * frequency).sin_cos();
            (sines[pair], cosines[pair]) = (sine as f32, cosine as f32);
        }
        Self { pairing: rope.pairing, pairs: rope.frequencies.len(), sines, cosines }
    }

    /// `out = rope(rms(head))`, given the norm's weight and epsilon if there is one.
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, head: &[f32], norm: Option<Rms>, out: &mut [f32]) {
        match norm {
            Some(norm) => rms_norm(s, head, norm, out),
            None => out.copy_from_slice(head),
        }
        let angles = self.sines[..self.pairs].iter().zip(&self.cosines);
        let turn = |a: f32, b: f32, (sine, cosine): (&f32, &f32)| (a * cosine - b * sine, a * sine + b * cosine);
        match self.pairing {
            Pairing::Adjacent => {
                for ([a, b], angle) in out.as_chunks_mut().0.iter_mut().zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
            Pairing::Halves => {
                let (first, second) = out.split_at_mut(self.pairs);
                for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
        }
    }
}

/// Consecutive rows of one sequence, attending over its cache.
///
/// The queries of a KV head are numbered row after row: query `n` is head `n mod group` of its group in row
/// `n div group`.
struct Problem<'a> {
    cores: &'a Cores,
    scratch: &'a [Mutex<Region<f32>>],
    pages: &'a [Region<u8>],
    keys: Plane,
    values: Plane,
    queries: &'a [f32],
    /// Each head's query and then its gate.
    gates: Option<&'a [f32]>,
    out: Parts<'a, f32>,
    position: usize,
    rows: usize,
    kv_heads: usize,
    /// Query heads for each KV head.
    group: usize,
    width: usize,
}

impl Problem<'_> {
    /// A query's place among all heads of all rows.
    #[inline(always)]
    fn place(&self, kv_head: usize, query: usize) -> usize {
        (query / self.group * self.kv_heads + kv_head) * self.group + query % self.group
    }

    #[inline(always)]
    fn query(&self, kv_head: usize, query: usize) -> &[f32] {
        &self.queries[self.place(kv_head, query) * self.width..][..self.width]
    }

    /// How many cells a query sees.
    #[inline(always)]
    fn visible(&self, query: usize) -> usize {
        self.position + query / self.group + 1
    }

    /// Writes a query's result, given its weighted sum of stored values and the sum of its weights.
    ///
    /// # Safety
    /// No other thread may finish the same query.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, kv_head: usize, query: usize, sum: &[f32], weights: f32) {
        let place = self.place(kv_head, query);
        // SAFETY: the caller has this query alone.
        let out = unsafe { self.out.take(place * self.width, self.width) };
        out.copy_from_slice(sum);
        scale(s, out, 1.0 / weights);
        self.values.rotate_value(out);
        if let Some(gates) = self.gates {
            for (out, gate) in lines_mut(out).iter_mut().zip(lines(&gates[(2 * place + 1) * self.width..])) {
                gated(s, s.load(out), s.load(gate)).store(out);
            }
        }
    }
}
