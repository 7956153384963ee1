//! Addresses on a device.

/// An address that kernels can use. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    /// No address.
    pub const NULL: Self = Self(0);
}

impl std::ops::Add<usize> for Address {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// Hands out ranges as a [`Bump`] does, from one allocation after another.
pub struct Pieces<'a> {
    /// Where each starts. Those that are lacking count as null.
    bases: &'a [Address],
    largest: usize,
    pub sizes: Vec<usize>,
}

impl<'a> Pieces<'a> {
    pub fn new(bases: &'a [Address], largest: usize) -> Self {
        Self { bases, largest, sizes: vec![0] }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let bytes = bytes.next_multiple_of(256);
        if self.sizes.last().is_some_and(|&used| used > 0 && used + bytes > self.largest) {
            self.sizes.push(0);
        }
        let last = self.sizes.len() - 1;
        self.sizes[last] += bytes;
        self.bases.get(last).copied().unwrap_or_default() + (self.sizes[last] - bytes)
    }
}

/// Hands out consecutive ranges, each aligned for any access.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bump {
    base: Address,
    pub used: usize,
}

impl Bump {
    pub fn at(base: Address) -> Self {
        Self { base, used: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let address = self.base + self.used;
        self.used += bytes.next_multiple_of(256);
        address
    }
}
