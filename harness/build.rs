//! Lists the stock manifests, their texts and the references, for `include_str!`.

use std::path::Path;

fn main() -> std::io::Result<()> {
    let root = Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it")).join("..");
    let mut entries = Vec::new();
    for folder in ["manifests", "manifests/texts", "oracles/references"] {
        println!("cargo::rerun-if-changed=../{folder}");
        for entry in std::fs::read_dir(root.join(folder))? {
            let path = entry?.path();
            if path.extension().is_some_and(|end| ["toml", "txt", "json", "jsonl"].iter().any(|known| end == *known)) {
                let name = format!("{folder}/{}", path.file_name().unwrap_or_default().display());
                entries.push(format!("({name:?}, include_str!({path:?})),"));
            }
        }
    }
    entries.sort();
    let out = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets it")).join("stock.rs");
    std::fs::write(out, format!("&[{}]", entries.join("\n")))
}
