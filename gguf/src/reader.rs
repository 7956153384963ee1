//! Opening a model.

use crate::tensor::Storage;
use crate::{Error, Metadata, Result, Tensor, TensorInfo, header, split};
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
        Self::read(path.as_ref(), &|path| path.exists(), &open_file)
    }

    /// A model whose tensors have no bytes, from the start of each of its files and that file's whole length. The first
    /// is the one to open.
    pub fn from_headers(starts: &[(PathBuf, Vec<u8>, u64)]) -> Result<Self> {
        let find = |path: &Path| starts.iter().find(|(name, ..)| name == path);
        Self::read(&starts[0].0, &|path| find(path).is_some(), &|path| {
            let (_, start, len) = find(path).expect("the shard exists");
            Shard::decode(path, start, *len as usize, None)
        })
    }

    /// A model that is not written yet. Its tensors have no bytes.
    pub fn outline(path: &Path, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let (header, _, len) = header::encode(metadata, tensors).map_err(|problem| Error::invalid(path, problem))?;
        Self::from_headers(&[(path.into(), header, len)])
    }

    fn read(path: &Path, exists: &dyn Fn(&Path) -> bool, open: &dyn Fn(&Path) -> Result<Shard>) -> Result<Self> {
        let Shard { file, metadata, tensors } = open(path)?;
        let mut model =
            Self { metadata, tensors: Vec::new(), by_name: HashMap::new(), paths: Vec::new(), files: Vec::new() };
        model.add(path, file, tensors)?;
        if let Some(count @ 2..) = model.metadata.optional_usize(split::COUNT_KEY)? {
            model.add_shards(path, count, exists, open)?;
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

    /// The open files, in the order of their paths. A model of headers alone has none.
    pub fn files(&self) -> &[Arc<MappedFile>] {
        &self.files
    }

    fn add(&mut self, path: &Path, file: Option<Arc<MappedFile>>, tensors: Vec<Tensor>) -> Result<()> {
        for tensor in tensors {
            if self.by_name.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                return Err(Error::invalid(path, format!("tensor `{}` appears twice", tensor.name)));
            }
            self.tensors.push(tensor);
        }
        self.paths.push(path.into());
        self.files.extend(file);
        Ok(())
    }

    fn add_shards(
        &mut self,
        first: &Path,
        count: usize,
        exists: &dyn Fn(&Path) -> bool,
        open: &dyn Fn(&Path) -> Result<Shard>,
    ) -> Result<()> {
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
            if !exists(&path) {
                return invalid(format!("shard {} of {count} is missing; download {}", index + 1, path.display()));
            }
            let Shard { file, metadata, tensors } = open(&path)?;
            for (key, expected) in [(split::NUMBER_KEY, index), (split::COUNT_KEY, count), (split::TENSORS_KEY, total)]
            {
                let found = metadata.usize(key)?;
                if found != expected {
                    let problem =
                        format!("is {found} in place of {expected}: the shard is misnamed or from another set");
                    return Err(metadata.error(key, problem));
                }
            }
            self.add(&path, file, tensors)?;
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

/// What one file holds.
struct Shard {
    file: Option<Arc<MappedFile>>,
    metadata: Metadata,
    tensors: Vec<Tensor>,
}

impl Shard {
    fn decode(path: &Path, start: &[u8], len: usize, file: Option<Arc<MappedFile>>) -> Result<Self> {
        let header = header::decode(start, len).map_err(|problem| Error::invalid(path, problem))?;
        let tensors = header.tensors.into_iter().map(|(info, offset)| Tensor {
            storage: file.clone().map_or(Storage::Nowhere, |file| Storage::File(file, offset)),
            ..info.into()
        });
        Ok(Self { tensors: tensors.collect(), metadata: Metadata::read_from(path, header.entries), file })
    }
}

fn open_file(path: &Path) -> Result<Shard> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    // Asked before opening, since opening a pipe would wait for its writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::invalid(path, "this is a folder, a pipe or a device; give a GGUF file"));
    }
    let file = Arc::new(MappedFile::open(path).map_err(unreadable)?);
    Shard::decode(path, &file, file.len(), Some(file.clone()))
}
