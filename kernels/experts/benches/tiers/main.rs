//! Measures the cache's policy and the disk tier.
//!
//! ```text
//! cargo bench -p strata-experts -- policy [TRACE]
//! cargo bench -p strata-experts -- disk [FOLDER]
//! ```

mod disk;
mod policy;

use std::path::Path;
use strata_gguf::{Gguf, Metadata, Rng, TensorInfo, WeightType, Writer};
use strata_ops::Stack;
use strata_ops::experts::{ExpertLayer, ExpertTable};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Writes `layers` of random experts, each three matrices of Q4_K.
fn write_model(path: &Path, layers: usize, shape: [usize; 3]) -> Result<ExpertTable> {
    let infos: Vec<_> = (0..3 * layers).map(|n| TensorInfo::new(n.to_string(), shape, WeightType::Q4_K)).collect();
    let mut bytes = vec![0; infos[0].bytes()];
    Rng::new(1).fill(&mut bytes);
    let mut writer = Writer::create(path, &Metadata::new(), &infos)?;
    infos.iter().try_for_each(|_| writer.write(&bytes))?;
    let file = Gguf::open(writer.finish()?)?;
    let layer = |tensors: &[_; 3]| ExpertLayer::new(tensors.clone().map(Stack::from));
    Ok(ExpertTable { layers: file.tensors().as_chunks().0.iter().map(layer).collect(), per_layer: shape[2], used: 8 })
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let path = arguments.get(1).map(Path::new);
    match arguments.first().map(String::as_str) {
        Some("policy") => policy::report(path),
        Some("disk") => disk::report(path),
        None => policy::report(None).and_then(|()| disk::report(None)),
        // Cargo passes a filter that is meant for another benchmark to this one too.
        Some(_) => Ok(()),
    }
}
