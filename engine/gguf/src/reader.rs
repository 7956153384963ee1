//! Opening a model.

use crate::tensor::Shard;
use crate::{Error, Metadata, Result, Tensor, header, split};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// An open model: the metadata and the tensors of one file, or of all its shards.
#[derive(Clone, Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    paths: Vec<PathBuf>,
}

impl Gguf {
    /// Maps a file, or the first shard and those named after it. Only headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (metadata, tensors) = open_file(path)?;
        let mut model = Self { metadata, tensors: Vec::new(), by_name: HashMap::new(), paths: Vec::new() };
        model.add(path, tensors)?;
        if let Some(count @ 2..) = model.metadata.optional_usize(split::COUNT_KEY)? {
            model.add_shards(path, count)?;
        }
        Ok(model)
    }

    /// The model's keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// Every tensor, in the files' order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The file, or every shard in order. There is at least one.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    fn add(&mut self, path: &Path, tensors: Vec<Tensor>) -> Result<()> {
        for tensor in tensors {
            if self.by_name.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                return Err(Error::invalid(path, format!("tensor `{}` appears twice", tensor.name)));
            }
            self.tensors.push(tensor);
        }
        self.paths.push(path.into());
        Ok(())
    }

    fn add_shards(&mut self, first: &Path, count: usize) -> Result<()> {
        let invalid = |problem: String| Err(Error::invalid(first, problem));
        let number = self.metadata.usize(split::NUMBER_KEY)?;
        let total = self.metadata.usize(split::TENSORS_KEY)?;
        let name = |prefix: &Path| split::shard_path(prefix, 0, count).display().to_string();
        let prefix = match (number, split::prefix(first, number, count)) {
            (0, Some(prefix)) => prefix,
            (0, None) => {
                let name = name("NAME".as_ref());
                return invalid(format!(
                    "this is the first of {count} shards; name it {name} so that the rest are found"
                ));
            }
            (_, prefix) => {
                let name = name(&prefix.unwrap_or("NAME".into()));
                return invalid(format!("this is shard {} of {count}; give the first one, {name}", number + 1));
            }
        };
        for index in 1..count {
            let path = split::shard_path(&prefix, index, count);
            if !path.exists() {
                return invalid(format!("shard {} of {count} is missing; download {}", index + 1, path.display()));
            }
            let (metadata, tensors) = open_file(&path)?;
            for (key, expected) in [(split::NUMBER_KEY, index), (split::COUNT_KEY, count), (split::TENSORS_KEY, total)]
            {
                let found = metadata.usize(key)?;
                if found != expected {
                    let problem =
                        format!("is {found} in place of {expected}: the shard is misnamed or from another set");
                    return Err(metadata.error(key, problem));
                }
            }
            self.add(&path, tensors)?;
        }
        if self.tensors.len() != total {
            let found = self.tensors.len();
            return invalid(format!(
                "the {count} shards hold {found} tensors in place of {total}; download them again"
            ));
        }
        Ok(())
    }
}

fn open_file(path: &Path) -> Result<(Metadata, Vec<Tensor>)> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    // Asked before opening, since opening a pipe would wait for its writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::invalid(path, "this is a folder, a pipe or a device; give a GGUF file"));
    }
    let file = std::fs::File::open(path).map_err(unreadable)?;
    // SAFETY: the map is read-only, and a model is not changed in place while it is in use: our writer replaces
    // files by renaming. The header is copied out as it is checked.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(unreadable)?;
    let header = header::decode(&map).map_err(|problem| Error::invalid(path, problem))?;
    let shard = Arc::new(Shard { path: path.into(), map });
    let tensors = header.tensors.into_iter().map(|(info, offset)| Tensor {
        name: info.name,
        shape: info.shape,
        ty: info.ty,
        shard: shard.clone(),
        offset,
    });
    Ok((Metadata::read_from(path, header.entries), tensors.collect()))
}
