//! Seeded numbers that are the same on every machine.

/// SplitMix64 (Steele, Lea and Flood, 2014). Floats come from integer arithmetic and one multiplication, so no maths
/// library can change them.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// The stream of this seed.
    pub fn new(seed: u64) -> Self {
        Self(Self(seed).next_u64())
    }

    /// An independent stream for `label`, such as a row's number. It does not advance this one.
    pub fn fork(&self, label: u64) -> Self {
        Self::new(self.0 ^ Self::new(label).0)
    }

    /// 64 random bits.
    #[inline]
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A whole number in `0..bound`.
    #[inline]
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// A number in `0.0..1.0`.
    #[inline]
    pub fn uniform(&mut self) -> f32 {
        (self.next_u64() >> 40) as i32 as f32 / (1 << 24) as f32
    }

    /// A bell-shaped number with mean 0 and deviation 1: the sum of four uniform ones, so within ±3.47.
    #[inline]
    pub fn normal(&mut self) -> f32 {
        const SCALE: f32 = 1.732_050_8 / 65536.0;
        let bits = self.next_u64();
        let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        (sum as i32 - 2 * 0xffff) as f32 * SCALE
    }

    /// Fills `bytes` with random bits.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.fill_with(|| self.next_u64().to_le_bytes());
        rest.copy_from_slice(&self.next_u64().to_le_bytes()[..rest.len()]);
    }
}
