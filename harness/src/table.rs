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

/// An option as a word of a command line. A switch that is off has none.
pub fn flag(key: &str, value: &Value) -> Option<String> {
    let name = key.replace('_', "-");
    value
        .as_bool()
        .map_or_else(|| Some(format!("--{name}={}", shown(value))), |is_on| is_on.then(|| format!("--{name}")))
}

/// Whether every stage of a value of `device` is the CPU.
pub fn is_on_cpu(device: &str) -> bool {
    device.split(',').all(|stage| stage == "cpu")
}
