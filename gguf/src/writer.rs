//! Writing a model.

use crate::partial::PartialFile;
use crate::{Error, Metadata, Result, TensorInfo, header, split};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Writes a model without holding it in memory.
///
/// The tensor table is given first. Bytes then arrive in order through [`write`](Self::write), or in any order and from
/// many threads through [`write_at`](Self::write_at). A file takes its name only in [`finish`](Self::finish): until
/// then any older file stays whole, and dropping the writer leaves nothing behind.
#[derive(Debug)]
pub struct Writer {
    files: Vec<PartialFile>,
    slots: Vec<Slot>,
    current: usize,
    replaces: bool,
}

#[derive(Debug)]
struct Slot {
    name: String,
    file: usize,
    offset: u64,
    len: usize,
    written: AtomicUsize,
}

impl Writer {
    /// Starts a single file. Any `split.*` keys in `metadata` are left out.
    pub fn create(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let mut metadata = metadata.clone();
        for key in [split::NUMBER_KEY, split::COUNT_KEY, split::TENSORS_KEY] {
            metadata.remove(key);
        }
        Self::start([(path.as_ref().into(), metadata, tensors)])
    }

    /// Starts `<prefix>-00001-of-0000N.gguf` and the rest, with a list of tensors for each. Tensors are numbered
    /// through all the lists.
    pub fn create_split(prefix: impl AsRef<Path>, metadata: &Metadata, shards: &[&[TensorInfo]]) -> Result<Self> {
        let Ok(count @ 1..) = u16::try_from(shards.len()) else {
            return Err(Error::invalid(prefix.as_ref(), format!("a model cannot have {} shards", shards.len())));
        };
        let total = shards.iter().map(|tensors| tensors.len()).sum::<usize>() as i32;
        Self::start(shards.iter().zip(0..count).map(|(tensors, number)| {
            let mut metadata = if number == 0 { metadata.clone() } else { Metadata::new() };
            metadata.set(split::NUMBER_KEY, number).set(split::COUNT_KEY, count).set(split::TENSORS_KEY, total);
            (split::shard_path(prefix.as_ref(), number.into(), count.into()), metadata, *tensors)
        }))
    }

    fn start<'a>(files: impl IntoIterator<Item = (PathBuf, Metadata, &'a [TensorInfo])>) -> Result<Self> {
        let mut writer = Self { files: Vec::new(), slots: Vec::new(), current: 0, replaces: true };
        let mut names = HashSet::new();
        for (path, metadata, tensors) in files {
            if let Some(info) = tensors.iter().find(|info| !names.insert(&info.name)) {
                return Err(Error::invalid(&path, format!("tensor `{}` appears twice", info.name)));
            }
            let (header, offsets, len) =
                header::encode(&metadata, tensors).map_err(|problem| Error::invalid(&path, problem))?;
            writer.slots.extend(tensors.iter().zip(offsets).map(|(info, offset)| Slot {
                name: info.name.clone(),
                file: writer.files.len(),
                offset,
                len: info.bytes(),
                written: AtomicUsize::new(0),
            }));
            writer.files.push(PartialFile::create(&path, &header, len)?);
        }
        Ok(writer)
    }

    /// Makes [`finish`](Self::finish) fail, and not replace a file that has the name by then.
    pub fn never_replacing(self) -> Self {
        Self { replaces: false, ..self }
    }

    /// Appends to the first tensor that is not yet full. A tensor may come in many pieces; a piece stays within one.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        while self.slots.get(self.current).is_some_and(|slot| slot.written.load(Relaxed) == slot.len) {
            self.current += 1;
        }
        let offset = self.slots.get(self.current).map_or(0, |slot| slot.written.load(Relaxed));
        self.write_at(self.current, offset, bytes)
    }

    /// Writes `bytes` at `offset` within the tensor numbered `tensor`. Each byte is written once.
    pub fn write_at(&self, tensor: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let Some(slot) = self.slots.get(tensor).filter(|slot| offset.saturating_add(bytes.len()) <= slot.len) else {
            let problem = format!("{} bytes at offset {offset} do not fit in tensor number {tensor}", bytes.len());
            return Err(Error::invalid(&self.files[0].path, problem));
        };
        self.files[slot.file].write_at(bytes, slot.offset + offset as u64)?;
        slot.written.fetch_add(bytes.len(), Relaxed);
        Ok(())
    }

    /// Checks that every tensor is full, and gives the files their names. Returns the path to open.
    pub fn finish(self) -> Result<PathBuf> {
        if let Some(slot) = self.slots.iter().find(|slot| slot.written.load(Relaxed) != slot.len) {
            let problem =
                format!("tensor `{}` got {} of its {} bytes", slot.name, slot.written.load(Relaxed), slot.len);
            return Err(Error::invalid(&self.files[slot.file].path, problem));
        }
        self.finish_sparse()
    }

    /// Gives the files their names, with zeros wherever nothing was written. Such bytes take no room on most disks.
    pub fn finish_sparse(mut self) -> Result<PathBuf> {
        // The first shard comes last, so that its presence vouches for the others.
        for file in self.files.iter_mut().rev() {
            file.publish(self.replaces)?;
        }
        Ok(self.files[0].path.clone())
    }
}
