//! What a run reads beside its manifest and its models, so that a change to any of it is noticed.

use crate::experiment::{Against, Experiment};
use crate::host::{files, hash};
use crate::table::is_path;
use crate::workload::Library;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// The variables that change what the engine computes, or how.
const VARIABLES: [&str; 7] = [
    "CUDA_VISIBLE_DEVICES",
    "RAM_GB",
    "STRATA_CPU_ISA",
    "STRATA_CUDA_ARCH",
    "STRATA_NO_PINNING",
    "STRATA_VULKAN_FORM",
    "STRATA_VULKAN_LEAST",
];

/// Those of them that the children inherit.
pub fn environment() -> BTreeMap<String, String> {
    let value = |name: &str| Some((name.to_owned(), std::env::var_os(name)?.to_string_lossy().into_owned()));
    // A card's UUID names one card in the world.
    let concealed = |(name, value): (String, String)| match value.contains("GPU-") || value.contains("MIG-") {
        true => (name, format!("sha256:{:.12}", hash::of_bytes(value.as_bytes()))),
        false => (name, value),
    };
    VARIABLES.into_iter().filter_map(value).map(concealed).collect()
}

/// The hash of each file, by its name in the manifest. `library` has read the texts of these arms. An expert profile
/// and parked conversations are left out, since the run itself changes them.
pub fn digests(experiment: &Experiment, arms: &[String], library: &Library) -> Result<BTreeMap<String, String>> {
    let of_text = |text: &str| format!("sha256:{}", hash::of_bytes(text.as_bytes()));
    let mut digests: BTreeMap<_, _> = library.files().map(|(name, text)| (name.clone(), of_text(text))).collect();
    let options = experiment.named(arms).flat_map(|arm| ["mmproj", "mtp"].map(|key| (key, arm.engine.get(key))));
    let names = options.filter_map(|(key, value)| value?.as_str().filter(|name| is_path(key, name)));
    for name in names.collect::<BTreeSet<_>>() {
        let path = files::resolve(&experiment.root, name);
        // A file that is missing is the engine's to refuse.
        if let Some(metadata) = path.metadata().ok().filter(std::fs::Metadata::is_file) {
            digests.insert(name.to_owned(), hash::identity(&[path], metadata.len())?);
        }
    }
    if experiment.checks.iter().any(|check| check.against == Against::Recording) {
        let entries = std::fs::read_dir(&experiment.references).into_iter().flatten().flatten();
        let paths = entries.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|end| end == "json"));
        let texts = paths.collect::<BTreeSet<_>>().into_iter().map(|path| files::read_text(&path));
        digests.insert("the folder of references".to_owned(), of_text(&texts.collect::<Result<String>>()?));
    }
    Ok(digests)
}
