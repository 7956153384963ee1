//! Products with quantized weights.
//!
//! A few rows unpack weights straight into registers. More rows share a [panel](super::panel).

use super::format::{Block, Coding, Format, SIGNED, each_byte};
use super::input::WHOLE;
use super::{Group, Operands, STREAMS, Tile, for_row_blocks};
use crate::prefetch::CACHE_LINE;
use crate::simd::{Floats, Ints, Line, Simd, WIDTH};
use std::marker::PhantomData;
use strata_gguf::WeightType::{self, *};
use strata_ops::exact::{GROUP, LANES, SPAN};

pub(super) const SPAN_GROUPS: usize = SPAN / GROUP;

/// One group of a tile's weights.
pub(super) trait Weights<S: Simd> {
    fn codes(&self, eighth: usize) -> [S::I; 2];
    fn scale(&self, run: usize) -> S::F;
    fn bias(&self, run: usize) -> S::F;
}

/// A group as it is stored.
pub(super) struct Packed<'a, S, W> {
    block: Block<'a, S>,
    group: usize,
    format: PhantomData<W>,
}

impl<'a, S: Simd, W: Format> Packed<'a, S, W> {
    pub(super) const BLOCK_BYTES: usize = WIDTH * W::TYPE.block_bytes();
    pub(super) const BLOCK_GROUPS: usize = W::TYPE.block_len() / GROUP;
    const GROUP_BYTES: usize = Self::BLOCK_BYTES / Self::BLOCK_GROUPS;
    pub(super) const SPAN_BYTES: usize = SPAN_GROUPS * Self::GROUP_BYTES;
    /// How much further ahead to prefetch. In most types, a block's first group needs bytes from its far end.
    const LEAD: usize = match W::TYPE {
        Q4_K | Q5_K | IQ4_XS => Self::GROUP_BYTES,
        _ => Self::BLOCK_BYTES - Self::GROUP_BYTES,
    };

    #[inline(always)]
    pub(super) fn new(s: S, bytes: &'a [u8], group: usize) -> Self {
        Self { block: Block { s, bytes }, group, format: PhantomData }
    }
}

impl<S: Simd, W: Format> Weights<S> for Packed<'_, S, W> {
    #[inline(always)]
    fn codes(&self, eighth: usize) -> [S::I; 2] {
        let codes = W::codes(self.block, self.group, eighth);
        if const { offset::<S, W::Coding>() == W::Coding::OFFSET } {
            return codes;
        }
        let sign_bits = self.block.s.splat_int(each_byte(128));
        [codes[0] ^ sign_bits, codes[1] ^ sign_bits]
    }

    #[inline(always)]
    fn scale(&self, run: usize) -> S::F {
        W::scale(self.block, self.group * (GROUP / W::Coding::RUN) + run)
    }

    #[inline(always)]
    fn bias(&self, run: usize) -> S::F {
        W::bias(self.block, self.group * (GROUP / W::Coding::RUN) + run)
    }
}

/// What [`Weights::codes`] adds to a code. A wide dot of unsigned bytes takes signed codes 128 higher.
const fn offset<S: Simd, C: Coding>() -> u8 {
    assert!(C::LARGEST < 128 || C::LARGEST == SIGNED, "a signed dot would take the largest bytes as negative");
    if C::LARGEST == SIGNED && !S::NARROW_DOT && !S::SIGNED_DOT { 128 } else { C::OFFSET }
}

/// Whether a dot starts so much lower that it ends without the [`offset`].
const fn starts_lower<S: Simd, C: Coding>() -> bool {
    !S::NARROW_DOT && offset::<S, C>() == 128 && C::RUN == GROUP
}

/// How many vectors a dot may take before it must widen: a power of two that divides a run.
const fn depth<S: Simd, C: Coding>() -> usize {
    let largest = if C::LARGEST == SIGNED { 128 } else { C::LARGEST as usize };
    let safe = 1 << (i16::MAX as usize / (2 * 127 * largest)).ilog2();
    if S::NARROW_DOT && safe < C::RUN / 4 { safe } else { C::RUN / 4 }
}

/// Adds one group to the lanes of `T` rows.
#[inline(always)]
pub(super) fn accumulate<S: Simd, C: Coding, const T: usize>(
    s: S,
    weights: &impl Weights<S>,
    x: [&Group; T],
    lanes: &mut [S::F; T],
) {
    let zeros = [s.splat_int(0); T];
    let (mut narrow, mut wide) = (zeros, zeros);
    macro_rules! take {
        ($($eighth:literal)*) => {$(
            let codes = weights.codes($eighth);
            if const { !S::NARROW_DOT && (8 * $eighth as usize).is_multiple_of(C::RUN) } {
                for row in 0..T {
                    let lower = const { starts_lower::<S, C>() };
                    narrow[row] = s.splat_int(if lower { x[row].signed_start } else { WHOLE.to_bits() });
                }
            }
            if const { depth::<S, C>() == 2 } {
                // A row's narrow sum then needs no register of its own.
                for row in 0..T {
                    dot::<S, C>(s, codes[0], 2 * $eighth, x[row], &mut narrow[row], &mut wide[row]);
                    dot::<S, C>(s, codes[1], 2 * $eighth + 1, x[row], &mut narrow[row], &mut wide[row]);
                }
            } else {
                for row in 0..T {
                    dot::<S, C>(s, codes[0], 2 * $eighth, x[row], &mut narrow[row], &mut wide[row]);
                }
                for row in 0..T {
                    dot::<S, C>(s, codes[1], 2 * $eighth + 1, x[row], &mut narrow[row], &mut wide[row]);
                }
            }
            if const { (8 * ($eighth + 1usize)).is_multiple_of(C::RUN) } {
                add_run::<S, C, T>(s, weights, 8 * $eighth / C::RUN, x, std::mem::replace(&mut wide, zeros), lanes);
            }
        )*};
    }
    take!(0 1 2 3);
}

#[inline(always)]
fn dot<S: Simd, C: Coding>(s: S, codes: S::I, word: usize, x: &Group, narrow: &mut S::I, wide: &mut S::I) {
    let x = s.splat_int(x.codes[word]);
    let (codes, x) =
        if const { C::LARGEST == SIGNED && S::NARROW_DOT } { S::I::move_signs(codes, x) } else { (codes, x) };
    let sum = narrow.dot(codes, x);
    if (word + 1).is_multiple_of(const { depth::<S, C>() }) {
        (*wide, *narrow) = ((*wide + sum.widen()).pin(), s.splat_int(0));
    } else {
        *narrow = sum.pin();
    }
}

#[inline(always)]
fn add_run<S: Simd, C: Coding, const T: usize>(
    s: S,
    weights: &impl Weights<S>,
    run: usize,
    x: [&Group; T],
    dots: [S::I; T],
    lanes: &mut [S::F; T],
) {
    let scale = weights.scale(run);
    // A wide dot holds `WHOLE` too. No scale has more than 19 bits, so this is exact, and takes that off again.
    let less_whole = scale * s.splat(-WHOLE);
    let bias = if C::BIASED { weights.bias(run) } else { scale };
    for row in 0..T {
        let x = x[row];
        let sum = s.splat(if C::RUN == GROUP { x.sum } else { x.half_sums[run] });
        let mut dot = if S::NARROW_DOT { dots[row].to_floats() } else { dots[row].cast() };
        if const { offset::<S, C>() > 0 && !starts_lower::<S, C>() } {
            // Exact, as all three are integers below 2^24.
            dot = sum.mul_add(s.splat(-f32::from(offset::<S, C>())), dot);
        }
        let scaled = if S::NARROW_DOT { scale * dot } else { dot.mul_add(scale, less_whole) };
        lanes[row] = scaled.mul_add(s.splat(x.scale), lanes[row]);
        if C::BIASED {
            let scaled_sum = if C::RUN == GROUP { s.splat(x.scaled_sum) } else { s.splat(x.scale) * sum };
            lanes[row] = bias.mul_add(scaled_sum, lanes[row]);
        }
    }
}

/// The most rows that are faster when each unpacks the weights for itself.
const fn few(ty: WeightType) -> usize {
    match ty {
        Q8_0 => 8,
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | NVFP4 => 1,
        _ => 3,
    }
}

pub(super) fn product<S: Simd, W: Format>(s: S, tiles: &[Tile], operands: &Operands, out: &mut [Line]) {
    let rows = operands.rows.len();
    if const { S::BLOCK == 1 } || rows > few(W::TYPE) {
        return super::panel::product::<S, W>(s, tiles, operands, out);
    }
    s.enable(
        #[inline(always)]
        || {
            // Rows share a pass only in the type that most matrices with several rows have, as each size of block
            // costs build time.
            for_row_blocks!(if matches!(W::TYPE, Q8_0) { 4 } else { 1 }, rows, |first, T| {
                few_rows::<S, W, T>(s, tiles, operands, first, out)
            });
        },
    );
}

/// Multiplies `T` rows by tiles that take turns, a group at a time.
#[inline(always)]
fn few_rows<S: Simd, W: Format, const T: usize>(
    s: S,
    tiles: &[Tile],
    operands: &Operands,
    first: usize,
    out: &mut [Line],
) {
    let (block_groups, group_bytes) = (Packed::<S, W>::BLOCK_GROUPS, Packed::<S, W>::GROUP_BYTES);
    let (groups, mut rows) = (operands.input.width / GROUP, [&[][..]; T]);
    operands.groups(first, &mut rows);
    let lookahead = operands.lookahead;
    let mut lanes = [[[s.splat(0.0); T]; STREAMS]; LANES];
    for start in (0..groups).step_by(block_groups) {
        let (x, lane) = (window(rows, start, block_groups), &mut lanes[start / SPAN_GROUPS % LANES]);
        macro_rules! take {
            ($($group:expr),*) => {{$(
                for (tile, sums) in tiles.iter().zip(&mut *lane) {
                    let block = &tile.bytes[start * group_bytes..][..Packed::<S, W>::BLOCK_BYTES];
                    let ahead = (start + $group) * group_bytes + Packed::<S, W>::LEAD + lookahead.distance;
                    if ahead < tile.reach {
                        lookahead.fetch(tile.bytes.as_ptr().wrapping_add(ahead), group_bytes.div_ceil(CACHE_LINE));
                    }
                    accumulate::<S, W::Coding, T>(s, &Packed::<S, W>::new(s, block, $group), column(&x, $group), sums);
                }
            )*}};
        }
        // Written out, a block's shifts are constants. That pays for its build time in the commonest types.
        if const { matches!(W::TYPE, Q4_K | Q5_K | Q6_K) } {
            take!(0, 1, 2, 3, 4, 5, 6, 7);
        } else {
            for group in 0..block_groups {
                take!(group);
            }
        }
    }
    for (stream, out) in out.chunks_mut(operands.rows.len()).enumerate() {
        for (row, out) in out[first..][..T].iter_mut().enumerate() {
            let mut total = lanes[0][stream][row];
            for lane in &lanes[1..LANES.min(groups.div_ceil(SPAN_GROUPS))] {
                total = total + lane[stream][row];
            }
            total.store(out);
        }
    }
}

/// Some groups of each row.
#[inline(always)]
pub(super) fn window<const T: usize>(mut rows: [&[Group]; T], first: usize, len: usize) -> [&[Group]; T] {
    for row in &mut rows {
        *row = &row[first..][..len];
    }
    rows
}

/// One group of each row.
#[inline(always)]
fn column<'a, const T: usize>(rows: &[&'a [Group]; T], group: usize) -> [&'a Group; T] {
    let mut groups = [&rows[0][group]; T];
    for row in 1..T {
        groups[row] = &rows[row][group];
    }
    groups
}
