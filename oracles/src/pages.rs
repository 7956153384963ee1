//! Writing and reading the cells of KV pages.

use crate::rounding::{code_of, slack};
use half::f16;
use std::ops::Range;
use std::sync::Arc;
use strata_ops::kv::{Encoding, KvFormat, PageLayout};
use strata_ops::{Cache, CacheSpec, Program, ROTARY_KEY};

/// The bytes of a page. Attention reads clones of one page only once, which is what makes a long cache affordable.
pub type Page = Arc<Vec<u8>>;

/// Which part of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The key.
    Key,
    /// The value, which is the key in a cache that holds no values.
    Value,
    /// The rotary key, which only a cache of latents holds.
    Rotary,
}

impl Side {
    /// The key, and then the value.
    pub const BOTH: [Self; 2] = [Self::Key, Self::Value];
}

/// Turns the cells of a program's pages into numbers and back.
#[derive(Clone, Debug)]
pub struct Codec {
    format: KvFormat,
    caches: Vec<CacheSpec>,
    layout: PageLayout,
    doubt: bool,
}

/// How one head of one cell is stored.
#[derive(Clone, Copy)]
struct Form {
    encoding: Encoding,
    /// The size of the Hadamard rotation: 1 leaves the head as it is.
    rotation: usize,
    /// Whether a value on the edge between two codes takes the other one.
    doubt: bool,
}

impl Form {
    /// The bytes of a head's codes, and of its scales.
    fn store(self, head: &[f64]) -> [Vec<u8>; 2] {
        let rotated: Vec<f32> = hadamard(head.to_vec(), self.rotation).into_iter().map(|x| x as f32).collect();
        let (codes, scales) = encode(self.encoding, &rotated, self.doubt);
        [codes, scales.into_iter().flat_map(|scale| half(scale, scale, self.doubt)).collect()]
    }

    fn load(self, [codes, scales]: [&[u8]; 2]) -> Vec<f64> {
        hadamard(decode(self.encoding, codes, scales), self.rotation)
    }

    fn round(self, head: &[f64]) -> Vec<f64> {
        let [codes, scales] = self.store(head);
        self.load([&codes, &scales])
    }
}

impl Codec {
    /// The codec of a program's caches.
    pub fn new(program: &Program, format: KvFormat) -> Self {
        Self { format, caches: program.caches.clone(), layout: PageLayout::new(program, format), doubt: false }
    }

    /// With `doubt`, a value that lies on the edge between two codes takes the other one.
    pub(crate) fn in_doubt(self, doubt: bool) -> Self {
        Self { doubt, ..self }
    }

    /// A page that was never written. Every float in it is a NaN.
    pub fn blank(&self) -> Vec<u8> {
        vec![0xff; self.layout.bytes]
    }

    /// The values in a head.
    pub fn width(&self, cache: Cache, side: Side) -> usize {
        if side == Side::Rotary { ROTARY_KEY } else { self.caches[cache.index()].width }
    }

    fn form(&self, cache: Cache, side: Side) -> Form {
        let spec = self.caches[cache.index()];
        let (encoding, rotation) = match (side, spec.encodings(self.format)) {
            (Side::Rotary, _) => (spec.rotary_encoding(self.format).expect("the cache holds latents"), 1),
            (Side::Value, (_, Some(values))) => (values, 64),
            (_, (keys, _)) => (keys, spec.width),
        };
        Form { encoding, rotation: if encoding == Encoding::Q4_0 { rotation } else { 1 }, doubt: self.doubt }
    }

    /// Where each head of a cell has its codes and its scales.
    fn places(&self, cache: Cache, side: Side, cell: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (spec, encoding) = (self.caches[cache.index()], self.form(cache, side).encoding);
        let is_second = side == Side::Rotary || (side == Side::Value && spec.encodings(self.format).1.is_some());
        let first = self.layout.offsets[cache.index()].expect("a window is in no page")[usize::from(is_second)];
        let (width, cells) = (self.width(cache, side), spec.page_cells());
        let (codes, scales) = (encoding.code_bytes(width), 2 * encoding.scales(width));
        let of_cell = move |plane: usize, size: usize| plane + cell % cells * size..plane + (cell % cells + 1) * size;
        let starts = (0..spec.heads).map(move |head| first + head * encoding.head_bytes(width, cells));
        starts.map(move |start| [of_cell(start, codes), of_cell(start + cells * codes, scales)])
    }

    /// Stores the heads of one cell, side by side in `row`, in the page that holds it.
    pub fn write(&self, page: &mut [u8], cache: Cache, side: Side, cell: usize, row: &[f64]) {
        for (places, head) in self.places(cache, side, cell).zip(row.chunks(self.width(cache, side))) {
            for (place, bytes) in places.into_iter().zip(self.form(cache, side).store(head)) {
                page[place].copy_from_slice(&bytes);
            }
        }
    }

    /// The values that one cell's heads stand for, with any rotation undone.
    pub fn read(&self, page: &[u8], cache: Cache, side: Side, cell: usize) -> Vec<f64> {
        let head = |places: [Range<usize>; 2]| self.form(cache, side).load(places.map(|place| &page[place]));
        self.places(cache, side, cell).map(head).collect::<Vec<_>>().concat()
    }

    /// What [`read`](Self::read) would give after [`write`](Self::write), for a cache that is in no page.
    pub(crate) fn round(&self, cache: Cache, side: Side, row: &[f64]) -> Vec<f64> {
        row.chunks(self.caches[cache.index()].width).flat_map(|head| self.form(cache, side).round(head)).collect()
    }

    /// The bytes of one cell: for each head its codes, then its scales.
    pub fn bytes(&self, page: &[u8], cache: Cache, side: Side, cell: usize) -> Vec<u8> {
        self.places(cache, side, cell).flatten().map(|place| &page[place]).collect::<Vec<_>>().concat()
    }
}

/// A query, rounded as a Q8_0 key is.
pub(crate) fn through_q8_0(head: &[f64], doubt: bool) -> Vec<f64> {
    Form { encoding: Encoding::Q8_0, rotation: 1, doubt }.round(head)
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

/// The bytes of a value as f16, among values up to `largest`.
fn half(value: f32, largest: f32, doubt: bool) -> [u8; 2] {
    code_of(value, largest, doubt, |value| f16::from_f32(value).to_le_bytes())
}

/// The first value of largest magnitude. In `doubt`, one of the other sign if that is as good as a tie.
fn extreme(group: &[f32], doubt: bool) -> f32 {
    let first = group.iter().fold(0f32, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
    group.iter().copied().find(|rival| doubt && (rival + first).abs() < slack(first)).unwrap_or(first)
}

fn encode(encoding: Encoding, head: &[f32], doubt: bool) -> (Vec<u8>, Vec<f32>) {
    match encoding {
        Encoding::F32 => return (head.iter().flat_map(|value| value.to_le_bytes()).collect(), Vec::new()),
        Encoding::F16 => {
            let largest = extreme(head, false);
            return (head.iter().flat_map(|&value| half(value, largest, doubt)).collect(), Vec::new());
        }
        Encoding::Q8_0 | Encoding::Int8 | Encoding::Q4_0 => {}
    }
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in head.chunks(head.len() / encoding.scales(head.len())) {
        let extreme = extreme(group, doubt);
        let scale = if encoding == Encoding::Q4_0 { extreme / -8.0 } else { extreme.abs() / 127.0 };
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        if encoding == Encoding::Q4_0 {
            let code = |j: usize| code_of(group[j], extreme, doubt, |x| ((x * inverse + 8.5) as u8).min(15));
            codes.extend((0..16).map(|j| code(j) | code(j + 16) << 4));
        } else {
            codes.extend(group.iter().map(|&x| code_of(x, extreme, doubt, |x| (x * inverse).round() as i8 as u8)));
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
            let head: Vec<f64> = head.into_iter().map(f64::from).collect();
            let expected: Vec<f64> = expected.into_iter().map(f64::from).collect();
            assert_eq!(Form { encoding, rotation: 1, doubt: false }.round(&head), expected, "{ty}");
        }
    }
}
