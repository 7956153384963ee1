//! Opening a model.

use crate::{Error, Metadata, Result, Tensor, header, split};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_system::MappedFile;

/// An open model: the metadata and the tensors of one file, or of all its shards.
#[derive(Clone, Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    paths: Vec<PathBuf>,
    files: Vec<Arc<MappedFile>>,
}

impl Gguf {
    /// Maps a file, or the first shard and those named after it. Only headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, metadata, tensors) = open_file(path)?;
        let mut model =
            Self { metadata, tensors: Vec::new(), by_name: HashMap::new(), paths: Vec::new(), files: Vec::new() };
        model.add(file, tensors)?;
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

    /// The open files, in the order of their paths.
    pub fn files(&self) -> &[Arc<MappedFile>] {
        &self.files
    }

    fn add(&mut self, file: Arc<MappedFile>, tensors: Vec<Tensor>) -> Result<()> {
        let path = file.path();
        for tensor in tensors {
            if self.by_name.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                return Err(Error::invalid(path, format!("tensor `{}` appears twice", tensor.name)));
            }
            self.tensors.push(tensor);
        }
        self.paths.push(path.into());
        self.files.push(file);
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
            let (file, metadata, tensors) = open_file(&path)?;
            for (key, expected) in [(split::NUMBER_KEY, index), (split::COUNT_KEY, count), (split::TENSORS_KEY, total)]
            {
                let found = metadata.usize(key)?;
                if found != expected {
                    let problem =
                        format!("is {found} in place of {expected}: the shard is misnamed or from another set");
                    return Err(metadata.error(key, problem));
                }
            }
            self.add(file, tensors)?;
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

fn open_file(path: &Path) -> Result<(Arc<MappedFile>, Metadata, Vec<Tensor>)> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    // Asked before opening, since opening a pipe would wait for its writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::invalid(path, "this is a folder, a pipe or a device; give a GGUF file"));
    }
    let file = Arc::new(MappedFile::open(path).map_err(unreadable)?);
    let header = header::decode(&file).map_err(|problem| Error::invalid(path, problem))?;
    let tensors = header.tensors.into_iter().map(|(info, offset)| Tensor {
        name: info.name,
        shape: info.shape,
        ty: info.ty,
        file: file.clone(),
        offset,
    });
    Ok((file.clone(), Metadata::read_from(path, header.entries), tensors.collect()))
}
