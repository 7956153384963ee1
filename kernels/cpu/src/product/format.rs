//! What a quantized type must say about itself, and the tools to say it with.

use crate::simd::{Ints, Simd, WIDTH};
use strata_gguf::WeightType;

/// How a type's codes are multiplied. Types that agree in this share their kernel for many rows.
pub trait Coding {
    /// Values that share a scale: 16 or 32.
    const RUN: usize;
    /// The largest unpacked byte, or [`SIGNED`].
    const LARGEST: u8;
    /// What is taken off an unpacked byte to give its code.
    const OFFSET: u8;
    /// Whether runs have a bias.
    const BIASED: bool;
}

/// For [`Coding::LARGEST`]: the unpacked bytes are the codes themselves, as i8.
pub const SIGNED: u8 = u8::MAX;

pub struct Codes<const RUN: usize, const LARGEST: u8, const OFFSET: u8, const BIASED: bool = false>;

impl<const RUN: usize, const LARGEST: u8, const OFFSET: u8, const BIASED: bool> Coding
    for Codes<RUN, LARGEST, OFFSET, BIASED>
{
    const RUN: usize = RUN;
    const LARGEST: u8 = LARGEST;
    const OFFSET: u8 = OFFSET;
    const BIASED: bool = BIASED;
}

/// The unpacker of a quantized type. Each lane is one row of the tile.
pub trait Format {
    const TYPE: WeightType;
    type Coding: Coding;

    /// Bytes for values `8 · eighth..` of the block's group of 32: four in the first vector and four in the second.
    fn codes<S: Simd>(block: Block<S>, group: usize, eighth: usize) -> [S::I; 2];

    /// The scale of one of the block's runs.
    fn scale<S: Simd>(block: Block<S>, run: usize) -> S::F;

    /// The bias of one of the block's runs.
    #[inline(always)]
    fn bias<S: Simd>(block: Block<S>, _run: usize) -> S::F {
        block.s.splat(0.0)
    }
}

/// Defines a [`Format`] under the name of its type.
macro_rules! format {
    ($(#[$doc:meta])* $name:ident: $coding:ty;
        codes($block:ident, $group:pat, $eighth:ident) $codes:block
        $($part:ident($part_block:ident, $run:pat) $body:block)+
    ) => {
        $(#[$doc])*
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub struct $name;

        impl $crate::product::format::Format for $name {
            const TYPE: strata_gguf::WeightType = strata_gguf::WeightType::$name;
            type Coding = $coding;

            #[inline(always)]
            fn codes<S: Simd>($block: Block<S>, $group: usize, $eighth: usize) -> [S::I; 2] $codes

            $(
                #[inline(always)]
                fn $part<S: Simd>($part_block: Block<S>, $run: usize) -> S::F $body
            )+
        }
    };
}

/// `[$body, $body]` with `$word` counting the vectors of a group: the two of one eighth.
macro_rules! words {
    ($eighth:ident, |$word:ident| $body:expr) => {
        [
            {
                let $word = 2 * $eighth;
                $body
            },
            {
                let $word = 2 * $eighth + 1;
                $body
            },
        ]
    };
}

pub(super) use {format as define_format, words};

/// The sixteen blocks at one place of a tile. Offsets are those within one block of the file.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
}

#[inline(always)]
pub fn array<const N: usize>(bytes: &[u8]) -> &[u8; N] {
    bytes.first_chunk().expect("an element lies within its block")
}

/// A byte in all four places of a word.
pub const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}

impl<S: Simd> Block<'_, S> {
    #[inline(always)]
    pub fn byte(self, offset: usize) -> S::I {
        self.s.load_bytes(array(&self.bytes[WIDTH * offset..]))
    }

    #[inline(always)]
    pub fn short(self, offset: usize) -> S::I {
        self.s.load_shorts(array(&self.bytes[WIDTH * offset..]))
    }

    #[inline(always)]
    pub fn half(self, offset: usize) -> S::F {
        self.s.load_halves(array(&self.bytes[WIDTH * offset..]))
    }

    /// One of the words that start at `offset`.
    #[inline(always)]
    pub fn word(self, offset: usize, index: usize) -> S::I {
        self.s.load_words(array(&self.bytes[WIDTH * (offset + 4 * index)..]))
    }

    /// `len` bits from bit `first` of the words that start at `offset`. They lie within one word.
    #[inline(always)]
    pub fn bits(self, offset: usize, first: usize, len: usize) -> S::I {
        (self.word(offset, first / 32) >> (first % 32)) & ((1 << len) - 1)
    }

    /// Field number `field`, of `len` bits, of each byte of a word.
    #[inline(always)]
    pub fn fields(self, offset: usize, index: usize, field: usize, len: usize) -> S::I {
        (self.word(offset, index) >> (field * len)) & each_byte((1 << len) - 1)
    }

    /// Vector `word` of 32 nibbles, of which the low ones come first.
    #[inline(always)]
    pub fn nibbles(self, offset: usize, word: usize) -> S::I {
        self.fields(offset, word % 4, word / 4, 4)
    }

    /// `value − offset`.
    #[inline(always)]
    pub fn less(self, value: S::I, offset: u32) -> S::F {
        (value + self.s.splat_int(offset.wrapping_neg())).to_floats()
    }
}

/// Moves each of a lane's lowest four bits to bit `place` of its own byte.
#[inline(always)]
pub fn spread<S: Simd>(bits: S::I, place: usize) -> S::I {
    ((bits & 15) * (0x0020_4081 << place)) & each_byte(1 << place)
}

/// A table of codes as unpacked bytes.
pub const fn with_offset(codes: [i8; 16], offset: u8) -> [u8; 16] {
    let mut bytes = [0; 16];
    let mut index = 0;
    while index < 16 {
        bytes[index] = offset.wrapping_add_signed(codes[index]);
        index += 1;
    }
    bytes
}
