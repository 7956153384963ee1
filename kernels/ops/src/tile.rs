//! The layout of weights in RAM and VRAM.
//!
//! A matrix is cut into tiles of [`ROWS`] rows, the last padded with zeros. A tile holds its rows' blocks in order, and
//! the sixteen blocks at one place are interleaved element by element: the element of `size` bytes at `offset` in the
//! file's block lies at `16 · offset + row · size`. No bit moves within an element, and nothing grows.
//!
//! So a 4-byte element of all sixteen rows fills one AVX-512 register, as `vpdpbusd` wants it, and eight bytes of it
//! are one thread's share of a tensor-core operand. The same bytes serve both devices, and a miss is a plain copy.
//!
//! A matrix's [`Affine`](crate::Affine) map follows its tiles, as f32: the scale four times, and a bias for each row.

use strata_gguf::WeightType;

/// Rows in a tile.
pub const ROWS: usize = 16;

/// The elements of a type's block, in order, as runs of `(size, count)`.
pub const fn elements(ty: WeightType) -> &'static [(usize, usize)] {
    use WeightType::*;
    match ty {
        F32 | I32 => &[(4, 1)],
        F16 | BF16 => &[(2, 1)],
        Q4_0 | IQ4_NL | Q2_0 | Q1_0 => &[(2, 1), (4, 4)],
        Q4_1 => &[(2, 2), (4, 4)],
        Q5_0 => &[(2, 1), (4, 5)],
        Q5_1 => &[(2, 2), (4, 5)],
        Q8_0 => &[(2, 1), (4, 8)],
        Q2_K => &[(4, 20), (2, 2)],
        Q3_K => &[(4, 27), (2, 1)],
        Q4_K => &[(2, 2), (4, 35)],
        Q5_K => &[(2, 2), (4, 43)],
        Q6_K => &[(4, 52), (2, 1)],
        IQ2_XXS => &[(2, 1), (4, 16)],
        IQ2_XS => &[(2, 1), (4, 18)],
        IQ2_S => &[(2, 1), (4, 20)],
        IQ3_XXS => &[(2, 1), (4, 24)],
        IQ3_S => &[(2, 1), (4, 27)],
        IQ1_S => &[(2, 1), (4, 12)],
        IQ1_M => &[(4, 14)],
        TQ1_0 => &[(4, 13), (2, 1)],
        TQ2_0 => &[(4, 16), (2, 1)],
        IQ4_XS => &[(2, 2), (4, 33)],
        MXFP4 => &[(1, 1), (4, 4)],
        NVFP4 => &[(4, 9)],
    }
}

/// The size of a matrix in tiles.
pub const fn bytes(ty: WeightType, columns: usize, rows: usize) -> usize {
    rows.next_multiple_of(ROWS) * ty.row_bytes(columns)
}

/// Where the biases start in an affine map.
pub const BIASES: usize = 16;

/// The size of the affine map of a matrix with this many rows.
pub const fn affine_bytes(rows: usize) -> usize {
    BIASES + 4 * rows.next_multiple_of(ROWS)
}

/// Lays out whole rows, as the file stores them, in tiles. `tiles` has the size that [`bytes`] gives.
pub fn pack(ty: WeightType, columns: usize, rows: &[u8], tiles: &mut [u8]) {
    let row_bytes = ty.row_bytes(columns);
    assert_eq!(tiles.len(), bytes(ty, columns, rows.len() / row_bytes));
    for (rows, tile) in rows.chunks(ROWS * row_bytes).zip(tiles.chunks_exact_mut(ROWS * row_bytes)) {
        if rows.len() == tile.len() {
            pack_tile(ty, rows, tile);
        } else {
            let mut padded = rows.to_vec();
            padded.resize(tile.len(), 0);
            pack_tile(ty, &padded, tile);
        }
    }
}

fn pack_tile(ty: WeightType, rows: &[u8], tile: &mut [u8]) {
    let row_bytes = rows.len() / ROWS;
    let whole_row = [(ty.block_bytes(), row_bytes / ty.block_bytes())];
    let runs = if ty.is_float() { &whole_row } else { elements(ty) };
    let mut offset = 0;
    while offset < row_bytes {
        for &(size, count) in runs {
            let (from, to) = (&rows[offset..], &mut tile[ROWS * offset..][..ROWS * size * count]);
            match size {
                1 => interleave::<1>(from, row_bytes, to),
                2 => interleave::<2>(from, row_bytes, to),
                _ => interleave_words(from, row_bytes, to),
            }
            offset += size * count;
        }
    }
}

fn interleave<const SIZE: usize>(rows: &[u8], row_bytes: usize, lines: &mut [u8]) {
    for (element, line) in lines.chunks_exact_mut(ROWS * SIZE).enumerate() {
        for (row, to) in line.chunks_exact_mut(SIZE).enumerate() {
            to.copy_from_slice(&rows[row * row_bytes + element * SIZE..][..SIZE]);
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn interleave_words(rows: &[u8], row_bytes: usize, lines: &mut [u8]) {
    interleave::<4>(rows, row_bytes, lines);
}

/// Transposes four words of four rows at a time, since a model's load time is mostly this loop.
#[cfg(target_arch = "x86_64")]
fn interleave_words(rows: &[u8], row_bytes: usize, lines: &mut [u8]) {
    use std::arch::x86_64::*;
    const LINE: usize = 4 * ROWS;
    let (squares, rest) = lines.as_chunks_mut::<{ 4 * LINE }>();
    let done = 16 * squares.len();
    assert!((ROWS - 1) * row_bytes + done <= rows.len());
    for (index, square) in squares.iter_mut().enumerate() {
        for row in (0..ROWS).step_by(4) {
            // SAFETY: SSE2 is part of x86-64; the assertion covers the loads, and each store ends within `square`.
            unsafe {
                let load = |r: usize| _mm_loadu_si128(rows.as_ptr().add((row + r) * row_bytes + 16 * index).cast());
                let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                let low = (_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d));
                let high = (_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d));
                let to = square.as_mut_ptr().add(4 * row);
                _mm_storeu_si128(to.cast(), _mm_unpacklo_epi64(low.0, low.1));
                _mm_storeu_si128(to.add(LINE).cast(), _mm_unpackhi_epi64(low.0, low.1));
                _mm_storeu_si128(to.add(2 * LINE).cast(), _mm_unpacklo_epi64(high.0, high.1));
                _mm_storeu_si128(to.add(3 * LINE).cast(), _mm_unpackhi_epi64(high.0, high.1));
            }
        }
    }
    interleave::<4>(&rows[done..], row_bytes, rest);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_of_every_type_lands_where_the_formula_says() {
        for &ty in WeightType::ALL {
            let (columns, count) = (512, 19);
            let row_bytes = ty.row_bytes(columns);
            let rows: Vec<u8> = (0..count * row_bytes).map(|i| (i * 7 % 251 + 1) as u8).collect();
            let mut tiles = vec![0xff; bytes(ty, columns, count)];
            pack(ty, columns, &rows, &mut tiles);
            let sizes: Vec<usize> = elements(ty).iter().flat_map(|&(size, count)| vec![size; count]).collect();
            assert_eq!(sizes.iter().sum::<usize>(), ty.block_bytes(), "{ty}");
            for row in 0..2 * ROWS {
                let mut offset = 0;
                for &size in sizes.iter().cycle().take(sizes.len() * columns / ty.block_len()) {
                    let at = row / ROWS * ROWS * row_bytes + ROWS * offset + row % ROWS * size;
                    let stored = rows.get(row * row_bytes + offset..).filter(|rest| !rest.is_empty());
                    assert_eq!(tiles[at..][..size], stored.unwrap_or(&[0; 4])[..size], "{ty} row {row} at {offset}");
                    offset += size;
                }
            }
        }
    }
}
