//! The tensors of a folder of safetensors files.

use super::json::{Json, shown};
use crate::{Error, Result};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_gguf::{WeightType, dequantize};
use strata_system::MappedFile;

pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

pub(super) struct Checkpoint {
    folder: PathBuf,
    maps: Vec<Arc<MappedFile>>,
    entries: BTreeMap<String, Entry>,
}

struct Entry {
    file: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
    taken: Cell<bool>,
}

/// The values of one tensor.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    ty: WeightType,
    bytes: &'a [u8],
}

impl Values<'_> {
    /// Reads row `row`, where rows are as long as `out`.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let len = self.ty.row_bytes(out.len());
        dequantize(self.ty, &self.bytes[row * len..][..len], out);
    }
}

/// The names of the files that hold the weights.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    let index = Json::read_optional(folder, INDEX_FILE)?;
    if index.root.is_null() {
        return Ok(["model.safetensors".into()].into());
    }
    let map = index.root["weight_map"].as_object().ok_or_else(|| index.must_be("weight_map", "an object"))?;
    let name = |file: &serde_json::Value| {
        let name = file.as_str().filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
        name.map(String::from)
            .ok_or_else(|| index.error(format!("{} is not the name of a file in this folder", shown(file))))
    };
    map.values().map(name).collect()
}

impl Checkpoint {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let mut checkpoint = Self { folder: folder.into(), maps: Vec::new(), entries: BTreeMap::new() };
        for name in weight_files(folder)? {
            checkpoint.add(&folder.join(name))?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if !path.is_file() {
            return Err(Error::input(path.display(), "this file of the checkpoint is missing; download it"));
        }
        let map = MappedFile::open(path).map_err(Error::io("read", path))?;
        let (header_len, table) = SafeTensors::read_metadata(&map).map_err(|cause| {
            let problem = match cause {
                _ if map.starts_with(b"version https://git-lfs") => {
                    "this is a Git LFS pointer; run `git lfs pull`".into()
                }
                SafeTensorError::MetadataIncompleteBuffer
                | SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength => {
                    "the file is cut short, or too long; download it again".into()
                }
                _ => format!("this is not a sound safetensors file ({cause}); download it again"),
            };
            Error::input(path.display(), problem)
        })?;
        let start = size_of::<u64>() + header_len;
        for (name, info) in table.tensors() {
            let entry = Entry {
                file: self.maps.len(),
                bytes: start + info.data_offsets.0..start + info.data_offsets.1,
                dtype: info.dtype,
                shape: info.shape.clone(),
                taken: Cell::new(false),
            };
            let plain_name = name.replacen("language_model.", "", 1).replacen("model.mtp.", "mtp.", 1);
            if self.entries.insert(plain_name, entry).is_some() {
                return Err(Error::input(path.display(), format!("tensor {name:?} appears twice")));
            }
        }
        self.maps.push(Arc::new(map));
        Ok(())
    }

    pub(super) fn files(&self) -> &[Arc<MappedFile>] {
        &self.maps
    }

    fn error(&self, problem: String) -> Error {
        Error::input(self.folder.display(), problem)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// A tensor that must have `shape`, in ggml's order. Axes of length 1 do not count.
    pub(super) fn take(&self, name: &str, shape: &[usize]) -> Result<Values<'_>> {
        let entry = self.entries.get(name).ok_or_else(|| self.error(format!("tensor `{name}` is missing")))?;
        let wanted: Vec<_> = shape.iter().rev().filter(|&&size| size != 1).collect();
        if !entry.shape.iter().filter(|&&size| size != 1).eq(wanted.iter().copied()) {
            let found = &entry.shape;
            return Err(
                self.error(format!("tensor `{name}` has the shape {found:?}, but config.json implies {wanted:?}"))
            );
        }
        let ty = match entry.dtype {
            Dtype::F32 => WeightType::F32,
            Dtype::F16 => WeightType::F16,
            Dtype::BF16 => WeightType::BF16,
            other => {
                return Err(self.error(format!("tensor `{name}` is {other}; only F32, F16 and BF16 can be imported")));
            }
        };
        entry.taken.set(true);
        Ok(Values { ty, bytes: &self.maps[entry.file][entry.bytes.clone()] })
    }

    /// Fails if the language model has a tensor that the file would lack, such as a bias.
    pub(super) fn check_all_taken(&self) -> Result<()> {
        let left = self.entries.iter().filter(|(name, entry)| !entry.taken.get() && !name.ends_with(".inv_freq"));
        let (vision, language): (Vec<_>, Vec<_>) =
            left.map(|(name, _)| name).partition(|name| name.contains("visual."));
        if let Some(name) = language.first() {
            return Err(self.error(format!("tensor {name:?} has no place in this architecture; look for a GGUF")));
        }
        if !vision.is_empty() {
            tracing::warn!("{}: importing the language model, without the vision encoder", self.folder.display());
        }
        Ok(())
    }
}
