//! The names and versions of the stored formats.
//!
//! A later release reads every earlier version. It may add keys, columns and metrics to a version, each with a default
//! for the files that lack it. Any other change needs a new version, and `tests/bench/frozen` shows when.

use serde_json::Value;

/// A kind of file, at the latest version that this program knows. It is written as `strata-report/1`.
#[derive(Clone, Copy)]
pub struct Format {
    kind: &'static str,
    version: u32,
}

pub const MANIFEST: Format = Format { kind: "manifest", version: 1 };
pub const REPORT: Format = Format { kind: "report", version: 2 };
pub const REFERENCE: Format = Format { kind: "reference", version: 2 };
pub const JOURNAL: Format = Format { kind: "journal", version: 1 };

impl Format {
    /// Whether a file that names this format is of its first version.
    pub fn is_first(self, named: &str) -> bool {
        named == Self { version: 1, ..self }.to_string()
    }

    /// Checks the format that a file names. Call it first, since the rest of a later version may mean anything.
    pub fn check(self, named: &Value) -> Result<(), String> {
        let prefix = format!("strata-{}/", self.kind);
        match named.as_str().and_then(|name| name.strip_prefix(&prefix)?.parse::<u32>().ok()) {
            Some(version) if version > self.version => Err(format!(
                "its format is {prefix}{version}, and this program reads up to {self}; update strata-bench"
            )),
            Some(1..) => Ok(()),
            _ if named.is_null() => Err(format!("it names no format, and a {} has \"{self}\"", self.kind)),
            _ => Err(format!("its format is {:.60}, and a {} has \"{self}\"", named.to_string(), self.kind)),
        }
    }

    /// Reads a JSON object whose key `format` names this format.
    pub fn parse<T: serde::de::DeserializeOwned>(self, text: &str) -> Result<T, String> {
        let tree: Value = serde_json::from_str(text).map_err(|error| format!("it is damaged: {error}"))?;
        self.check(&tree["format"])?;
        serde_json::from_value(tree).map_err(|error| format!("it is damaged, or from a later strata-bench: {error}"))
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "strata-{}/{}", self.kind, self.version)
    }
}
