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
