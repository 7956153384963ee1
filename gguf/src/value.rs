//! Metadata values and their encoding.

use crate::cursor::{Cursor, put_text};
use std::fmt;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A value of fixed size, stored little-endian.
trait Scalar: Copy {
    fn decode(bytes: &[u8]) -> Self;
    fn encode(self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($ty:ty),*) => {$(
        impl Scalar for $ty {
            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|i| bytes[i]))
            }
            fn encode(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Scalar for bool {
    fn decode(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
    fn encode(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

macro_rules! values {
    ($($variant:ident($ty:ty) = $tag:literal),*) => {
        /// A metadata value. `From` makes one of any number, string or vector of them.
        #[allow(missing_docs)]
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($ty),)*
            String(String),
            Array(Array),
        }

        /// A list of values of one type.
        #[allow(missing_docs)]
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $($variant(Vec<$ty>),)*
            String(Strings),
        }

        $(
            impl From<$ty> for Value {
                fn from(value: $ty) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$ty>> for Value {
                fn from(values: Vec<$ty>) -> Self {
                    Self::Array(Array::$variant(values))
                }
            }
        )*

        impl Value {
            pub(crate) fn decode(cursor: &mut Cursor) -> Result<Self, String> {
                Ok(match cursor.u32()? {
                    $($tag => Self::$variant(Scalar::decode(cursor.take(1, size_of::<$ty>())?)),)*
                    STRING => Self::String(cursor.text()?.into()),
                    ARRAY => Self::Array(Array::decode(cursor)?),
                    other => return Err(format!("the header is damaged: {other} is not a value type")),
                })
            }

            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => {
                        u32::encode($tag, out);
                        value.encode(out);
                    })*
                    Self::String(text) => {
                        STRING.encode(out);
                        put_text(out, text);
                    }
                    Self::Array(array) => {
                        ARRAY.encode(out);
                        array.encode(out);
                    }
                }
            }
        }

        /// One short line: long strings and arrays are cut, and control characters are escaped.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => write!(f, "{value:?}"),)*
                    Self::String(text) => match text.char_indices().nth(60) {
                        Some((cut, _)) => write!(f, "{:?}... ({} bytes)", &text[..cut], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => {
                        let first: Vec<_> = array.iter().take(6).map(|value| value.to_string()).collect();
                        match array.len() {
                            len if len > first.len() => write!(f, "[{}, ...] ({len} items)", first.join(", ")),
                            _ => write!(f, "[{}]", first.join(", ")),
                        }
                    }
                }
            }
        }

        impl Array {
            /// The number of items.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::String(items) => items.len(),
                }
            }

            /// Each item, as a value of its own.
            pub fn iter(&self) -> impl ExactSizeIterator<Item = Value> {
                (0..self.len()).map(move |index| match self {
                    $(Self::$variant(items) => items[index].into(),)*
                    Self::String(items) => items[index].into(),
                })
            }

            fn decode(cursor: &mut Cursor) -> Result<Self, String> {
                let (tag, count) = (cursor.u32()?, cursor.count()?);
                Ok(match tag {
                    $($tag => {
                        let bytes = cursor.take(count, size_of::<$ty>())?;
                        Self::$variant(bytes.chunks_exact(size_of::<$ty>()).map(Scalar::decode).collect())
                    })*
                    STRING => Self::String((0..count).map(|_| cursor.text()).collect::<Result<_, _>>()?),
                    ARRAY => return Err("arrays of arrays are not supported".into()),
                    other => return Err(format!("the header is damaged: {other} is not a value type")),
                })
            }

            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(_) => $tag,)*
                    Self::String(_) => STRING,
                }
                .encode(out);
                (self.len() as u64).encode(out);
                match self {
                    $(Self::$variant(items) => items.iter().for_each(|item| item.encode(out)),)*
                    Self::String(items) => items.iter().for_each(|item| put_text(out, item)),
                }
            }
        }
    };
}

values! {
    U8(u8) = 0, I8(i8) = 1, U16(u16) = 2, I16(i16) = 3, U32(u32) = 4, I32(i32) = 5, F32(f32) = 6, Bool(bool) = 7,
    U64(u64) = 10, I64(i64) = 11, F64(f64) = 12
}

impl Value {
    /// The value of an integer of any width.
    pub fn as_int(&self) -> Option<i64> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::I8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::I16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::I32(value) => Some(value.into()),
            Self::U64(value) => value.try_into().ok(),
            Self::I64(value) => Some(value),
            _ => None,
        }
    }

    /// The value of any number.
    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Self::F32(value) => Some(value),
            Self::F64(value) => Some(value as f32),
            _ => self.as_int().map(|value| value as f32),
        }
    }

    /// The value of a boolean.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }

    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The items of an array.
    pub fn as_array(&self) -> Option<&Array> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }
}

impl Array {
    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<Vec<&str>> for Value {
    fn from(items: Vec<&str>) -> Self {
        Self::Array(Array::String(items.into_iter().collect()))
    }
}

impl From<Vec<String>> for Value {
    fn from(items: Vec<String>) -> Self {
        Self::Array(Array::String(items.into_iter().collect()))
    }
}

/// Many strings in one buffer, so that a vocabulary costs two allocations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    /// The number of strings.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Each string, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| &self[index])
    }
}

impl std::ops::Index<usize> for Strings {
    type Output = str;

    fn index(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[index]]
    }
}

impl<S: AsRef<str>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        for item in items {
            strings.text.push_str(item.as_ref());
            strings.ends.push(strings.text.len());
        }
        strings
    }
}
