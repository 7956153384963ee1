//! A manifest's keys and values.

use serde_json::Value;

/// Keys and their values, in the order they were written.
pub type Table = serde_json::Map<String, Value>;

/// A value as it appears in an arm's name or a cell.
pub fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Whether this value of this key is the path of a file or a folder.
pub fn is_path(key: &str, value: &str) -> bool {
    match key {
        "file" | "references" | "expert_profile" | "park_dir" => true,
        "model" | "mmproj" => !value.starts_with("synth:") && !value.starts_with("hf:"),
        "mtp" => !value.eq_ignore_ascii_case("auto") && value.parse::<usize>().is_err(),
        _ => false,
    }
}
