//! Products of quantized weights with many rows. A span of each tile unpacks into a panel, which all the rows then read.

use super::format::{Coding, Format};
use super::integer::{Packed, SPAN_GROUPS, Weights, accumulate, window};
use super::{Group, Operands, STREAMS, Sums, Tile, for_row_blocks};
use crate::prefetch::{CACHE_LINE, Lookahead};
use crate::simd::{Floats, Line, Simd, opaque};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use strata_ops::exact::{GROUP, LANES, SPAN};

/// A group of a panel.
struct Unpacked<S: Simd> {
    codes: [[S::I; 2]; 4],
    scales: [S::F; 2],
    biases: [S::F; 2],
}

impl<S: Simd> Weights<S> for Unpacked<S> {
    #[inline(always)]
    fn codes(&self, eighth: usize) -> [S::I; 2] {
        self.codes[eighth]
    }

    #[inline(always)]
    fn scale(&self, run: usize) -> S::F {
        self.scales[run]
    }

    #[inline(always)]
    fn bias(&self, run: usize) -> S::F {
        self.biases[run]
    }
}

type Panel<S> = [MaybeUninit<Unpacked<S>>; SPAN_GROUPS];

type Unpack<S> = for<'a> fn(S, &[u8], &'a mut Panel<S>) -> &'a [Unpacked<S>];

/// Unpacks a span.
fn unpack<'a, S: Simd, W: Format>(s: S, bytes: &[u8], panel: &'a mut Panel<S>) -> &'a [Unpacked<S>] {
    let mut len = 0;
    s.enable(
        #[inline(always)]
        || {
            for block in bytes.chunks_exact(Packed::<S, W>::BLOCK_BYTES) {
                for group in 0..Packed::<S, W>::BLOCK_GROUPS {
                    let packed = Packed::<S, W>::new(s, block, group);
                    let last = GROUP / W::Coding::RUN - 1;
                    panel[len].write(Unpacked {
                        codes: [packed.codes(0), packed.codes(1), packed.codes(2), packed.codes(3)],
                        scales: [packed.scale(0), packed.scale(last)],
                        biases: [packed.bias(0), packed.bias(last)],
                    });
                    len += 1;
                }
            }
        },
    );
    // SAFETY: they have just been written.
    unsafe { panel[..len].assume_init_ref() }
}

/// All that depends on the type. The rest is built once for each instruction set.
struct Kernels<S: Simd> {
    span_bytes: usize,
    unpack: Unpack<S>,
    multiply: fn(S, Step<S>),
}

/// Adds the products to `out`.
pub(super) fn product<S: Simd, W: Format>(s: S, tiles: &[Tile], operands: &Operands, out: &mut [Line]) {
    let (span_bytes, unpack, multiply) = (Packed::<S, W>::SPAN_BYTES, unpack::<S, W>, multiply::<S, W::Coding>);
    take_spans(s, &Kernels { span_bytes, unpack, multiply }, tiles, operands, out);
}

/// One span of every tile.
struct Step<'a, S: Simd> {
    spans: &'a mut [Span<'a, S>],
    operands: &'a Operands<'a>,
    first_group: usize,
    starts_lane: bool,
    ends_lane: bool,
    /// The size of each tile's next span.
    next_bytes: usize,
    /// The sums of a lane that has spans to come, and the results. Each has a line for each row, tile after tile.
    lane: &'a mut [Line],
    out: &'a mut [Line],
}

struct Span<'a, S: Simd> {
    panel: &'a [Unpacked<S>],
    /// The weights of the next step, which arrive during this one. It moves on as they are asked for.
    next: *const u8,
}

#[inline(never)]
fn take_spans<S: Simd>(s: S, kernels: &Kernels<S>, tiles: &[Tile], operands: &Operands, out: &mut [Line]) {
    let (spans, span_bytes) = (operands.input.width.div_ceil(SPAN), kernels.span_bytes);
    let (mut panels, mut sums) = ([const { [const { MaybeUninit::uninit() }; SPAN_GROUPS] }; STREAMS], Sums::new());
    let lane = sums.zeros(if spans > LANES { out.len() } else { 0 });
    let mut order = (0..LANES.min(spans)).flat_map(|lane| (lane..spans).step_by(LANES)).peekable();
    while let Some(span) = order.next() {
        let mut unpacked = [const { Span { panel: &[], next: std::ptr::null() } }; STREAMS];
        for ((Tile { bytes, .. }, panel), unpacked) in tiles.iter().zip(&mut panels).zip(&mut unpacked) {
            let panel = (kernels.unpack)(s, &bytes[span * span_bytes..bytes.len().min((span + 1) * span_bytes)], panel);
            let next = order.peek().map_or(bytes.len(), |next| next * span_bytes);
            *unpacked = Span { panel, next: bytes.as_ptr().wrapping_add(next) };
        }
        let (first_group, starts_lane, ends_lane) = (span * SPAN_GROUPS, span < LANES, span + LANES >= spans);
        let (spans, next_bytes) = (&mut unpacked[..tiles.len()], span_bytes);
        (kernels.multiply)(s, Step { spans, operands, first_group, starts_lane, ends_lane, next_bytes, lane, out });
    }
}

/// How the next weights are asked for. A burst of prefetches would stall on the few buffers that track misses, so each
/// group of each block of rows has a share.
#[derive(Clone, Copy)]
struct Pace {
    lookahead: Lookahead,
    requests: usize,
    /// From one request to the next: a cache line at most.
    stride: usize,
}

fn multiply<S: Simd, C: Coding>(s: S, mut step: Step<S>) {
    let rows = step.operands.rows.len();
    let shares = step.spans[0].panel.len() * (rows / S::BLOCK + (rows % S::BLOCK).count_ones() as usize);
    let requests = step.next_bytes.div_ceil(shares * CACHE_LINE);
    let pace =
        Pace { lookahead: step.operands.lookahead, requests, stride: step.next_bytes.div_ceil(shares * requests) };
    s.enable(
        #[inline(always)]
        || {
            for_row_blocks!(S::BLOCK, rows, |first, T| multiply_rows::<S, C, T>(s, &mut step, first, pace));
        },
    );
}

/// The tiles take `T` rows in turn, so that all but the first find them in the first cache.
#[inline(always)]
fn multiply_rows<S: Simd, C: Coding, const T: usize>(s: S, step: &mut Step<S>, first: usize, pace: Pace) {
    let (mut rows, count) = ([&[][..]; T], step.operands.rows.len());
    step.operands.groups(first, &mut rows);
    for (tile, Span { panel, next }) in step.spans.iter_mut().enumerate() {
        let (mut rows, own) = (Cursors::new(rows, step.first_group, panel.len()), tile * count + first);
        let mut sums = [s.splat(0.0); T];
        if !step.starts_lane {
            for (sum, line) in sums.iter_mut().zip(&step.lane[own..][..T]) {
                *sum = s.load(line);
            }
        }
        let mut ahead = *next;
        for weights in *panel {
            for _ in 0..pace.requests {
                pace.lookahead.fetch(ahead, 1);
                ahead = opaque(ahead.wrapping_add(pace.stride));
            }
            // SAFETY: the rows have as many groups as the panel.
            accumulate::<S, C, T>(s, weights, unsafe { rows.groups() }, &mut sums);
            rows.advance();
        }
        *next = ahead;
        if step.ends_lane {
            for (sum, line) in sums.into_iter().zip(&mut step.out[own..][..T]) {
                (s.load(line) + sum).store(line);
            }
        } else {
            for (sum, line) in sums.into_iter().zip(&mut step.lane[own..][..T]) {
                sum.store(line);
            }
        }
    }
}

/// A place in each of some rows.
struct Cursors<'a, const T: usize>([*const Group; T], PhantomData<&'a Group>);

impl<'a, const T: usize> Cursors<'a, T> {
    #[inline(always)]
    fn new(rows: [&'a [Group]; T], first: usize, len: usize) -> Self {
        Self(window(rows, first, len).map(<[_]>::as_ptr), PhantomData)
    }

    /// # Safety
    /// They must have advanced fewer times than they have groups.
    #[inline(always)]
    unsafe fn groups(&self) -> [&'a Group; T] {
        // SAFETY: each then points at a group of its row.
        self.0.map(|group| unsafe { &*group })
    }

    #[inline(always)]
    fn advance(&mut self) {
        for group in &mut self.0 {
            *group = opaque(group.wrapping_add(1));
        }
    }
}
