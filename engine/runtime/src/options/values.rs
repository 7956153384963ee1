//! The values of options, read as people type them.

use super::{Device, PerStage};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;
use std::str::FromStr;
use strum::VariantArray;

/// A number of things: `4096`, `32K` (32,768), `1M` or `262,144`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count(pub usize);

/// A share from 0 to 100, typed as `30%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percent(pub f64);

/// A value, or `auto` to leave it to the engine. `into()` makes one of a value, and of a plain number for a [`Count`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Auto<T> {
    /// The engine chooses.
    #[default]
    Auto,
    /// This value.
    Is(T),
}

/// How many experts VRAM holds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ExpertCache {
    /// Slots, over all layers.
    Slots(usize),
    /// A share of all experts.
    Share(Percent),
}

/// How the model's MTP block drafts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mtp {
    /// This many drafts a step.
    Drafts(usize),
    /// The block is in this side file.
    File(PathBuf),
}

/// How a model's n-gram table is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum PleIo {
    /// Each row from the file, when it is needed.
    #[default]
    Direct,
    /// Through a mapping of the file.
    Mmap,
    /// All of it into RAM, at load.
    Ram,
}

/// How a decode step on a GPU meets the experts that VRAM lacks. Both forms give the same logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DecodeStep {
    /// The step is one submission, in which the GPU waits briefly for the host at each miss.
    Whole,
    /// The step is cut at each router, and the GPU never waits for the host.
    Cut,
}

impl<T> Auto<T> {
    /// The value, unless it is left to the engine.
    pub fn given(&self) -> Option<&T> {
        match self {
            Self::Auto => None,
            Self::Is(value) => Some(value),
        }
    }
}

impl<T> From<T> for Auto<T> {
    fn from(value: T) -> Self {
        Self::Is(value)
    }
}

impl From<usize> for Auto<Count> {
    fn from(count: usize) -> Self {
        Self::Is(Count(count))
    }
}

/// The value of this name, in either case.
fn named<T: VariantArray + Display + Copy>(text: &str) -> Option<T> {
    T::VARIANTS.iter().copied().find(|value| text.trim().eq_ignore_ascii_case(&value.to_string()))
}

impl Count {
    /// Reads a count, or `-1` for no limit, which gives `usize::MAX`.
    pub fn limit(text: &str) -> Result<usize, String> {
        if text == "-1" {
            Ok(usize::MAX)
        } else {
            text.parse().map(|Self(count)| count).map_err(|why| why + ", or -1 for no limit")
        }
    }
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.trim().to_lowercase().replace('_', "");
        let (number, unit) = match (plain.strip_suffix('k'), plain.strip_suffix('m')) {
            (Some(number), _) => (number.trim(), 1 << 10),
            (_, Some(number)) => (number.trim(), 1 << 20),
            _ => (plain.as_str(), 1),
        };
        // A comma that does not set off thousands may be a decimal mark.
        let grouped = number.split(',').skip(1).all(|group| group.len() == 3);
        let count = number.replace(',', "").parse::<usize>().ok().and_then(|number| number.checked_mul(unit));
        let count = count.filter(|&count| grouped && count <= u32::MAX as usize);
        count.map(Self).ok_or_else(|| format!("`{text}` is not a count; give a whole number such as 4096 or 32K"))
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().strip_suffix('%').or((text.trim() == "0").then_some("0"));
        let share = number.and_then(|number| number.trim().parse().ok()).filter(|share| (0.0..=100.0).contains(share));
        share.map(Self).ok_or_else(|| format!("`{text}` is not a share; give 0% to 100%, with the sign"))
    }
}

impl<T: FromStr<Err = String>> FromStr for Auto<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        text.parse().map(Self::Is).map_err(|problem| problem + ", or auto")
    }
}

impl FromStr for ExpertCache {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cache = text.parse().map(|Count(slots)| Self::Slots(slots)).or_else(|_| text.parse().map(Self::Share));
        cache.map_err(|_| format!("`{text}` is not a size of cache; give slots such as 4000, a share such as 30%"))
    }
}

impl FromStr for Mtp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            path if path.contains(['/', '\\']) || path.to_lowercase().ends_with(".gguf") => Ok(Self::File(path.into())),
            number => number
                .parse()
                .map(Self::Drafts)
                .map_err(|_| format!("`{text}` is not a setting of MTP; give 0 to 7 drafts, a .gguf file")),
        }
    }
}

impl FromStr for PleIo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        named(text)
            .ok_or_else(|| format!("`{text}` is no way to read an n-gram table; the ways are direct, mmap and ram"))
    }
}

impl FromStr for DecodeStep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        named(text).ok_or_else(|| format!("`{text}` is no form of decode step; give whole, cut"))
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Display for Percent {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

impl<T: Display> Display for Auto<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Is(value) => value.fmt(f),
        }
    }
}

impl Display for ExpertCache {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slots(slots) => slots.fmt(f),
            Self::Share(share) => share.fmt(f),
        }
    }
}

impl Display for Mtp {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drafts(drafts) => drafts.fmt(f),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Reads a number or a string as the text that a command line would give.
struct Typed;

impl Visitor<'_> for Typed {
    type Value = String;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }
}

macro_rules! stored_as_typed {
    ($($ty:ty $(where $param:ident)?),*) => {$(
        impl<$($param: Display)?> Serialize for $ty {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let text = self.to_string();
                match text.parse() {
                    Ok(number) => serializer.serialize_u64(number),
                    Err(_) => serializer.serialize_str(&text),
                }
            }
        }

        impl<'de, $($param: FromStr<Err = String>)?> Deserialize<'de> for $ty {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Typed)?.parse().map_err(Error::custom)
            }
        }
    )*};
}

stored_as_typed!(Device, PerStage, Count, PleIo, Auto<T> where T);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["32768", "32K", " 32 k ", "32,768", "32_768"] {
            assert_eq!(text.parse(), Ok(Count(32768)), "{text}");
        }
        for text in ["", "-1", "1.5", "1,5K", "32KB", "99999999M"] {
            assert!(text.parse::<Count>().is_err(), "{text}");
        }
        assert_eq!("30 %".parse(), Ok(Auto::Is(ExpertCache::Share(Percent(30.0)))));
        assert_eq!("0".parse(), Ok(ExpertCache::Slots(0)));
        assert_eq!("AUTO".parse(), Ok(Auto::<Mtp>::Auto));
        assert_eq!("mtp-a.gguf".parse(), Ok(Mtp::File("mtp-a.gguf".into())));
        for text in ["101%", "nan%", "0.5", "50"] {
            assert!(text.parse::<Percent>().is_err(), "{text}");
        }
    }
}
