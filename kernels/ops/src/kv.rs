//! The formats of the KV cache, and the layout of its pages.
//!
//! A page holds [`PAGE_CELLS`] consecutive positions of one sequence, for every cache of the program but those that keep
//! a window. A pooled cell is in the page of its group's last position. The indexes come first. Each cache has its key
//! heads and then its value heads, or its rotary key. A head has a plane of codes, cell after cell, and then a plane of
//! f16 scales, cell after cell. Cells that were never written hold anything, and must not reach a result.

use crate::{CacheSpec, Cells, Holds, Program, ROTARY_KEY};

/// Positions in a page.
pub const PAGE_CELLS: usize = 64;

/// How the KV cache is stored.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
pub enum KvFormat {
    /// Half precision.
    #[default]
    F16,
    /// ggml's Q8_0: int8 in groups of 32.
    Q8_0,
    /// int8 in groups of 64.
    Int8,
    /// Keys as `Int8`, values as `Q4_0`.
    K8V4,
    /// A Hadamard rotation, then ggml's Q4_0.
    Q4_0,
    /// Single precision.
    F32,
}

impl KvFormat {
    /// Every format.
    #[doc(hidden)]
    pub const ALL: [Self; 6] = [Self::F16, Self::Q8_0, Self::Int8, Self::K8V4, Self::Q4_0, Self::F32];

    /// The name that options use.
    pub const fn name(self) -> &'static str {
        ["f16", "q8_0", "int8", "k8v4", "q4_0", "f32"][self as usize]
    }

    /// The encodings of keys and of values.
    const fn encodings(self) -> [Encoding; 2] {
        match self {
            Self::F16 => [Encoding::F16; 2],
            Self::Q8_0 => [Encoding::Q8_0; 2],
            Self::Int8 => [Encoding::Int8; 2],
            Self::K8V4 => [Encoding::Int8, Encoding::Q4_0],
            Self::Q4_0 => [Encoding::Q4_0; 2],
            Self::F32 => [Encoding::F32; 2],
        }
    }
}

impl std::fmt::Display for KvFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for KvFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase().replace("fp", "f");
        let known = Self::ALL.map(Self::name).join(", ");
        let found = Self::ALL.into_iter().find(|format| format.name() == name);
        found.ok_or_else(|| format!("unknown KV format `{text}`; the formats are {known}"))
    }
}

impl TryFrom<String> for KvFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<KvFormat> for &str {
    fn from(format: KvFormat) -> Self {
        format.name()
    }
}

/// How one head of one cell is stored. Codes are computed with the scale `d` before it is rounded to f16, and a group
/// of zeros takes 0 for `1/d`.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// The values themselves.
    F32,
    /// The values, rounded to f16.
    F16,
    /// Groups of 32: `d = max|x| / 127`, and the code is `x · (1/d)`, rounded with ties away from zero.
    Q8_0,
    /// As `Q8_0`, in groups of 64.
    Int8,
    /// Groups of 32: `d = m / −8`, where `m` is the first value of largest magnitude, and the code is
    /// `min(15, trunc(x · (1/d) + 8.5))`. Byte `j` of a group holds codes `j` (low) and `j + 16`; a value is
    /// `d · (code − 8)`.
    ///
    /// The head is first multiplied by `H[i][j] = (−1)^popcount(i & j) / sqrt(n)`, which spreads outliers and is its
    /// own inverse. For keys, and so for queries, `n` is the head's width. For values, and so for the result, it is 64,
    /// unless the keys serve as values.
    Q4_0,
}

impl Encoding {
    /// The bytes of one head's codes in one cell.
    pub const fn code_bytes(self, width: usize) -> usize {
        match self {
            Self::F32 => 4 * width,
            Self::F16 => 2 * width,
            Self::Q8_0 | Self::Int8 => width,
            Self::Q4_0 => width / 2,
        }
    }

    /// The number of one head's scales in one cell.
    pub const fn scales(self, width: usize) -> usize {
        match self {
            Self::F32 | Self::F16 => 0,
            Self::Q8_0 | Self::Q4_0 => width / 32,
            Self::Int8 => width / 64,
        }
    }

    /// The bytes of one head in a page that has this many cells: a multiple of 16.
    pub const fn head_bytes(self, width: usize, cells: usize) -> usize {
        (cells * (self.code_bytes(width) + 2 * self.scales(width))).next_multiple_of(16)
    }
}

impl CacheSpec {
    /// The encodings of its keys and, if it holds any, of its values.
    ///
    /// An index is never quantized: it is small, and an error in it changes which cells are seen at all.
    pub const fn encodings(&self, format: KvFormat) -> (Encoding, Option<Encoding>) {
        let [keys, values] = format.encodings();
        match (self.holds, format) {
            (Holds::KeysAndValues, _) => (keys, Some(values)),
            (Holds::Keys | Holds::Latent, _) | (Holds::Index, KvFormat::F32) => (keys, None),
            (Holds::Index, _) => (Encoding::F16, None),
        }
    }

    /// The encoding of its rotary key, if it holds one. That is small, and is never quantized.
    pub const fn rotary_encoding(&self, format: KvFormat) -> Option<Encoding> {
        match (self.holds, format) {
            (Holds::Latent, KvFormat::F32) => Some(Encoding::F32),
            (Holds::Latent, _) => Some(Encoding::F16),
            _ => None,
        }
    }

    /// The positions that make one cell.
    pub const fn group(&self) -> usize {
        if let Cells::Pooled(group) = self.cells { group } else { 1 }
    }

    /// The cells that a page has room for.
    pub const fn page_cells(&self) -> usize {
        PAGE_CELLS.div_ceil(self.group())
    }

    /// The page that holds a cell, and the cell's place in it.
    pub const fn locate(&self, cell: usize) -> (usize, usize) {
        let last = (cell + 1) * self.group() - 1;
        (last / PAGE_CELLS, last % PAGE_CELLS / self.group())
    }

    /// The bytes of all its key heads, and of all its value heads or its rotary key, for the positions of one page.
    pub fn page_bytes(&self, format: KvFormat) -> [usize; 2] {
        let (keys, values) = self.encodings(format);
        let bytes = |encoding: Encoding| self.heads * encoding.head_bytes(self.width, self.page_cells());
        let rotary = self.rotary_encoding(format).map(|encoding| encoding.head_bytes(ROTARY_KEY, self.page_cells()));
        [bytes(keys), values.map(bytes).or(rotary).unwrap_or(0)]
    }
}

/// Where each cache lies in a page.
#[derive(Clone, Debug)]
pub struct PageLayout {
    /// For each cache, the offsets of its first key head and of its first value head or its rotary key. They are equal
    /// if it holds neither. A cache that keeps a window has none.
    pub offsets: Vec<Option<[usize; 2]>>,
    /// The size of the indexes, with which a page starts: a multiple of 256.
    pub index_bytes: usize,
    /// The size of a page: a multiple of 256, and not 0.
    pub bytes: usize,
}

impl PageLayout {
    /// Lays out the caches of a program.
    pub fn new(program: &Program, format: KvFormat) -> Self {
        let mut offsets = vec![None; program.caches.len()];
        let mut bytes = 0;
        let [index_bytes, bytes] = [true, false].map(|indexes| {
            for (cache, offsets) in program.caches.iter().zip(&mut offsets) {
                if (cache.holds == Holds::Index) == indexes && !matches!(cache.cells, Cells::Window(_)) {
                    let [keys, values] = cache.page_bytes(format);
                    *offsets = Some([bytes, if values == 0 { bytes } else { bytes + keys }]);
                    bytes += (keys + values).next_multiple_of(256);
                }
            }
            bytes
        });
        Self { offsets, index_bytes, bytes: bytes.max(256) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_ten_layers_takes_the_bytes_of_ggml() {
        let program = Program { caches: vec![CacheSpec::full(2, 256); 10], ..Program::default() };
        let bytes = KvFormat::ALL.map(|format| PageLayout::new(&program, format).bytes / PAGE_CELLS);
        assert_eq!(bytes, [20_480, 10_880, 10_560, 8_160, 5_760, 40_960]);
    }

    #[test]
    fn indexes_come_first_and_windows_take_no_room() {
        let cache = |holds, cells| CacheSpec { heads: 1, width: 128, holds, cells };
        let (window, pooled) = (cache(Holds::Keys, Cells::Window(32)), cache(Holds::Keys, Cells::Pooled(128)));
        let index = cache(Holds::Index, Cells::Pooled(4));
        let program = Program { caches: vec![window, pooled, index], ..Program::default() };
        let page = PageLayout::new(&program, KvFormat::Q8_0);
        assert_eq!(page.offsets, [None, Some([4096; 2]), Some([0; 2])]);
        assert_eq!((page.index_bytes, page.bytes), (4096, 4352));
        assert_eq!([pooled.locate(1), index.locate(17)], [(3, 0), (1, 1)]);
    }

    #[test]
    fn names_are_read_as_people_type_them() {
        assert_eq!("Q8_0".parse(), Ok(KvFormat::Q8_0));
        assert_eq!("fp16".parse(), Ok(KvFormat::F16));
        assert!("q8".parse::<KvFormat>().unwrap_err().contains("q8_0"));
    }
}
