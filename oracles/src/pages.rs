//! Writing and reading the cells of KV pages.

use half::f16;
use std::ops::Range;
use std::sync::Arc;
use strata_ops::kv::{Encoding, KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::{Cache, CacheSpec, Program};

/// The bytes of a page. Attention reads clones of one page only once, which is what makes a long cache affordable.
pub type Page = Arc<Vec<u8>>;

/// Which half of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The key.
    Key,
    /// The value.
    Value,
}

/// Turns the cells of a program's pages into numbers and back.
#[derive(Clone, Debug)]
pub struct Codec {
    format: KvFormat,
    caches: Vec<CacheSpec>,
    layout: PageLayout,
}

/// Where and how one head of one cell is stored.
struct Place {
    encoding: Encoding,
    codes: Range<usize>,
    scales: Range<usize>,
    /// The size of the Hadamard rotation: 1 leaves the head as it is.
    rotation: usize,
}

impl Codec {
    /// The codec of a program's caches.
    pub fn new(program: &Program, format: KvFormat) -> Self {
        Self { format, caches: program.caches.clone(), layout: PageLayout::new(program, format) }
    }

    /// A page that was never written. Every float in it is a NaN.
    pub fn blank(&self) -> Vec<u8> {
        vec![0xff; self.layout.bytes]
    }

    fn places(&self, cache: Cache, side: Side, position: usize) -> impl Iterator<Item = Place> {
        let CacheSpec { heads, width } = self.caches[cache.index()];
        let encoding = self.format.encodings()[side as usize];
        let first = self.layout.offsets[cache.index()][side as usize];
        let (codes, scales, cell) = (encoding.code_bytes(width), 2 * encoding.scales(width), position % PAGE_CELLS);
        let rotation = match (encoding, side) {
            (Encoding::Q4_0, Side::Key) => width,
            (Encoding::Q4_0, Side::Value) => 64,
            _ => 1,
        };
        (0..heads).map(move |head| {
            let start = first + head * encoding.head_bytes(width);
            let of_cell = |plane: usize, size: usize| plane + cell * size..plane + (cell + 1) * size;
            let (codes, scales) = (of_cell(start, codes), of_cell(start + PAGE_CELLS * codes, scales));
            Place { encoding, codes, scales, rotation }
        })
    }

    /// Stores the heads of one position, side by side in `row`, in the page that holds it.
    pub fn write(&self, page: &mut [u8], cache: Cache, side: Side, position: usize, row: &[f64]) {
        for (place, head) in self.places(cache, side, position).zip(row.chunks(self.caches[cache.index()].width)) {
            let rotated: Vec<f32> = hadamard(head.to_vec(), place.rotation).into_iter().map(|x| x as f32).collect();
            let (codes, scales) = encode(place.encoding, &rotated);
            page[place.codes].copy_from_slice(&codes);
            page[place.scales].copy_from_slice(&halves(&scales));
        }
    }

    /// The values that one position's heads stand for, with any rotation undone.
    pub fn read(&self, page: &[u8], cache: Cache, side: Side, position: usize) -> Vec<f64> {
        let head =
            |place: Place| hadamard(decode(place.encoding, &page[place.codes], &page[place.scales]), place.rotation);
        self.places(cache, side, position).map(head).collect::<Vec<_>>().concat()
    }

    /// The bytes of one position: for each head its codes, then its scales.
    pub fn bytes(&self, page: &[u8], cache: Cache, side: Side, position: usize) -> Vec<u8> {
        self.places(cache, side, position)
            .flat_map(|place| [&page[place.codes], &page[place.scales]].concat())
            .collect()
    }
}

/// A query, rounded as a Q8_0 key is.
pub(crate) fn through_q8_0(head: &[f64]) -> Vec<f64> {
    let (codes, scales) = encode(Encoding::Q8_0, &head.iter().map(|&x| x as f32).collect::<Vec<_>>());
    decode(Encoding::Q8_0, &codes, &halves(&scales))
}

/// Multiplies each run of `size` values by the normalised Hadamard matrix.
fn hadamard(mut values: Vec<f64>, size: usize) -> Vec<f64> {
    for stride in (0..size.ilog2()).map(|bit| 1 << bit) {
        for run in values.chunks_mut(2 * stride) {
            let (low, high) = run.split_at_mut(stride);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = (size as f64).sqrt().recip();
    values.into_iter().map(|value| value * factor).collect()
}

fn halves(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()
}

fn encode(encoding: Encoding, head: &[f32]) -> (Vec<u8>, Vec<f32>) {
    match encoding {
        Encoding::F32 => return (head.iter().flat_map(|value| value.to_le_bytes()).collect(), Vec::new()),
        Encoding::F16 => return (halves(head), Vec::new()),
        Encoding::Q8_0 | Encoding::Int8 | Encoding::Q4_0 => {}
    }
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in head.chunks(head.len() / encoding.scales(head.len())) {
        let extreme = group.iter().fold(0f32, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
        let scale = if encoding == Encoding::Q4_0 { extreme / -8.0 } else { extreme.abs() / 127.0 };
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        if encoding == Encoding::Q4_0 {
            let code = |j: usize| ((group[j] * inverse + 8.5) as u8).min(15);
            codes.extend((0..16).map(|j| code(j) | code(j + 16) << 4));
        } else {
            codes.extend(group.iter().map(|x| (x * inverse).round() as i8 as u8));
        }
        scales.push(scale);
    }
    (codes, scales)
}

fn decode(encoding: Encoding, codes: &[u8], scales: &[u8]) -> Vec<f64> {
    let halves = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair).to_f64()).collect();
    let mut values: Vec<f64> = match encoding {
        Encoding::F32 => return codes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect(),
        Encoding::F16 => return halves(codes),
        Encoding::Q8_0 | Encoding::Int8 => codes.iter().map(|&code| (code as i8).into()).collect(),
        Encoding::Q4_0 => {
            let code = |i: usize| codes[i / 32 * 16 + i % 16] >> (i % 32 / 16 * 4) & 15;
            (0..2 * codes.len()).map(|i| f64::from(code(i)) - 8.0).collect()
        }
    };
    let group = values.len() / (scales.len() / 2);
    for (group, scale) in values.chunks_mut(group).zip(halves(scales)) {
        group.iter_mut().for_each(|value| *value *= scale);
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::{Rng, WeightType, dequantize, quantize};

    #[test]
    fn the_rotation_is_the_matrix_of_the_contract() {
        for j in 0..64_usize {
            let column = hadamard((0..64).map(|i| f64::from(i == j)).collect(), 64);
            let entry = |i: usize| (-1f64).powi((i & j).count_ones() as i32) / 8.0;
            assert_eq!(column, (0..64).map(entry).collect::<Vec<_>>());
        }
    }

    #[test]
    fn groups_hold_the_numbers_of_the_weight_types_of_the_same_name() {
        let mut rng = Rng::new(1);
        for (encoding, ty) in [(Encoding::Q8_0, WeightType::Q8_0), (Encoding::Q4_0, WeightType::Q4_0)] {
            let head: Vec<f32> = (0..256).map(|_| rng.normal()).collect();
            let (mut blocks, mut expected) = (vec![0; ty.row_bytes(256)], vec![0.0; 256]);
            quantize(ty, &head, &mut blocks);
            dequantize(ty, &blocks, &mut expected);
            let (codes, scales) = encode(encoding, &head);
            let expected: Vec<f64> = expected.into_iter().map(f64::from).collect();
            assert_eq!(decode(encoding, &codes, &halves(&scales)), expected, "{ty}");
        }
    }
}
