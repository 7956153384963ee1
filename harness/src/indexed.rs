//! A list whose items are found by key without a search, so that work on thousands of arms stays linear.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;

/// An item of an [`Indexed`] list. Several may have the same key.
pub trait Keyed {
    type Key: Clone + Debug + Eq + Hash;

    fn key(&self) -> Self::Key;
}

impl Keyed for String {
    type Key = Self;

    fn key(&self) -> Self {
        self.clone()
    }
}

/// It reads, and is stored, as a plain list.
#[derive(Clone, Debug)]
pub struct Indexed<T: Keyed> {
    items: Vec<T>,
    places: HashMap<T::Key, Vec<usize>>,
}

impl<T: Keyed> Indexed<T> {
    pub fn push(&mut self, item: T) {
        self.places.entry(item.key()).or_default().push(self.items.len());
        self.items.push(item);
    }

    /// The items that have this key, in order.
    pub fn with<'a, Q: Eq + Hash + ?Sized>(&'a self, key: &Q) -> impl Iterator<Item = &'a T> + use<'a, T, Q>
    where
        T::Key: Borrow<Q>,
    {
        self.places.get(key).into_iter().flatten().map(|&at| &self.items[at])
    }
}

impl<T: Keyed> Default for Indexed<T> {
    fn default() -> Self {
        Self { items: Vec::new(), places: HashMap::new() }
    }
}

impl<T: Keyed> std::ops::Deref for Indexed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T: Keyed + PartialEq> PartialEq for Indexed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.items == other.items
    }
}

impl<T: Keyed> FromIterator<T> for Indexed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|item| list.push(item));
        list
    }
}

impl<'a, T: Keyed> IntoIterator for &'a Indexed<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.iter()
    }
}

impl<T: Keyed + Serialize> Serialize for Indexed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.items.serialize(serializer)
    }
}

impl<'de, T: Keyed + Deserialize<'de>> Deserialize<'de> for Indexed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}

/// Implements [`Keyed`] for a type, given its key's type and how to get it.
macro_rules! keyed {
    ($item:ty, $key:ty, |$it:ident| $value:expr) => {
        impl $crate::indexed::Keyed for $item {
            type Key = $key;

            fn key(&self) -> $key {
                let $it = self;
                $value
            }
        }
    };
}
pub(crate) use keyed;
