//! What the targets share.

use std::path::{Path, PathBuf};
use strata_gguf::{Gguf, Metadata, Tensor, TensorInfo, Writer};

/// The headers of an architecture's small preset.
pub fn preset(architecture: &str) -> Gguf {
    strata_hub::headers(&format!("synth:{architecture}-small:q8_0")).unwrap()
}

/// The keys and the tensor table of a file.
pub fn parts(file: &Gguf) -> (Metadata, Vec<TensorInfo>) {
    (file.metadata().clone(), file.tensors().iter().map(Tensor::info).collect())
}

/// Writes a model whose weights are zeros, unless the writer refuses it.
pub fn write(folder: &Path, (metadata, tensors): &(Metadata, Vec<TensorInfo>)) -> Option<PathBuf> {
    Writer::create(folder.join("model.gguf"), metadata, tensors).and_then(Writer::finish_sparse).ok()
}

/// Writes a target's first inputs where `cargo fuzz run` looks for them.
pub fn seed(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, input) in inputs.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), input).unwrap();
    }
}
