//! Lays arguments out as C does.

use crate::Address;
use std::fmt::Arguments;

/// The type of one member of a kernel's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A pointer.
    Address,
    /// 64 bits.
    Wide,
    /// 32 bits.
    Int,
    /// An f32.
    Float,
}

/// One number among a kernel's arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// How C names it, from the struct on: `.parts[1].out`.
    pub path: String,
    /// Where it lies.
    pub offset: usize,
    /// What it is.
    pub kind: Kind,
}

#[derive(Default)]
pub struct Packer {
    pub bytes: Vec<u8>,
    /// Only where they are wanted, since naming them is slow.
    pub members: Option<Vec<Member>>,
}

impl Packer {
    pub fn align(&mut self, alignment: usize) {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
    }

    fn put(&mut self, path: Arguments, kind: Kind, bytes: &[u8]) {
        self.align(bytes.len());
        if let Some(members) = &mut self.members {
            members.push(Member { path: path.to_string(), offset: self.bytes.len(), kind });
        }
        self.bytes.extend(bytes);
    }
}

/// What can be a field of a kernel's arguments.
pub trait Field {
    const ALIGNMENT: usize;

    fn pack(&self, path: Arguments, to: &mut Packer);
}

macro_rules! scalars {
    ($($ty:ty: $kind:ident, $size:literal, |$value:ident| $number:expr;)*) => {$(
        impl Field for $ty {
            const ALIGNMENT: usize = $size;

            fn pack(&self, path: Arguments, to: &mut Packer) {
                let $value = *self;
                to.put(path, Kind::$kind, &$number.to_le_bytes());
            }
        }
    )*};
}

scalars! {
    Address: Address, 8, |address| address.0;
    u64: Wide, 8, |number| number;
    usize: Int, 4, |count| i32::try_from(count).expect("a kernel's count fits an int");
    bool: Int, 4, |flag| i32::from(flag);
    f32: Float, 4, |number| number;
}

/// A field that the kernel has only with certain constants.
impl<T: Field> Field for Option<T> {
    const ALIGNMENT: usize = T::ALIGNMENT;

    fn pack(&self, path: Arguments, to: &mut Packer) {
        self.iter().for_each(|field| field.pack(path, to));
    }
}

impl<T: Field> Field for [T] {
    const ALIGNMENT: usize = T::ALIGNMENT;

    fn pack(&self, path: Arguments, to: &mut Packer) {
        self.iter().enumerate().for_each(|(index, item)| item.pack(format_args!("{path}[{index}]"), to));
    }
}

impl<T: Field, const N: usize> Field for [T; N] {
    const ALIGNMENT: usize = T::ALIGNMENT;

    fn pack(&self, path: Arguments, to: &mut Packer) {
        self[..].pack(path, to);
    }
}

/// An array whose length is a constant of the kernel.
impl<T: Field> Field for Vec<T> {
    const ALIGNMENT: usize = T::ALIGNMENT;

    fn pack(&self, path: Arguments, to: &mut Packer) {
        self[..].pack(path, to);
    }
}

/// Declares structs that kernels take.
macro_rules! structs {
    ($($(#[$attribute:meta])* $name:ident { $($field:ident: $ty:ty),* $(,)? })*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Debug)]
        pub struct $name {
            $(pub $field: $ty),*
        }

        impl Field for $name {
            const ALIGNMENT: usize = if false $(|| <$ty>::ALIGNMENT == 8)* { 8 } else { 4 };

            fn pack(&self, path: std::fmt::Arguments, to: &mut Packer) {
                to.align(Self::ALIGNMENT);
                $(self.$field.pack(format_args!("{path}.{}", stringify!($field)), to);)*
                to.align(Self::ALIGNMENT);
            }
        }
    )*};
}

pub(super) use structs;
