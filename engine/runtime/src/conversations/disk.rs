//! The folder of parked conversations, and those that are on their way to it.

use super::Parked;
use super::catalogue::{Entries, Usage};
use super::file::{self, Entry, Format, Reader, SUFFIX, UNFINISHED, VERSION, Writer};
use super::history::{Checkpoint, History};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use strata_ops::Backend;

/// A conversation that waits to be written.
pub(super) enum Leaving {
    Ram(Parked),
    /// Its pages are in a slot, which must keep them until it is written.
    Slot(usize, History, Vec<Checkpoint>),
}

impl Leaving {
    fn parts(&self) -> (&History, &[Checkpoint]) {
        match self {
            Self::Ram(Parked { history, checkpoints, .. }) | Self::Slot(_, history, checkpoints) => {
                (history, checkpoints)
            }
        }
    }

    fn save_page(&self, backend: &mut dyn Backend, page: usize, out: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Ram(parked) => out.copy_from_slice(&parked.pages[page * out.len()..][..out.len()]),
            Self::Slot(slot, ..) => backend.save_pages(*slot, page, out).map_err(io::Error::other)?,
        }
        Ok(())
    }
}

/// The folder, and the files in it that are for this model.
pub(crate) struct Disk {
    folder: PathBuf,
    format: Format,
    limit: usize,
    files: Entries,
    /// Other processes may share the folder, so this is taken afresh for each run of writes.
    usage: Option<Usage>,
    /// In order. Only the first can have a writer.
    leaving: VecDeque<(Leaving, Option<Writer>)>,
}

/// The version of a file that a later build wrote. Such a file is never read, replaced, counted or removed.
fn later_version(path: &Path) -> Option<u64> {
    file::version(path).filter(|&version| version > VERSION)
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}

impl Disk {
    pub(crate) fn open(folder: &Path, identity: (&str, u64), limit: usize, page_bytes: usize) -> Result<Self> {
        let writable = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable
            .map_err(|cause| Error::Refused(format!("cannot write in --park-dir {}: {cause}", folder.display())))?;
        let format = Format::new(identity, page_bytes);
        let mut disk = Self {
            folder: folder.into(),
            format,
            limit,
            files: Entries::default(),
            usage: None,
            leaving: VecDeque::new(),
        };
        let mut later = Vec::new();
        for path in disk.list() {
            if let Some(version) = later_version(&path) {
                later.push((path, version));
                continue;
            }
            let path = format.renamed(&path).filter(|renamed| fs::rename(&path, renamed).is_ok()).unwrap_or(path);
            if is_named(&path, &format.prefix()) {
                match Entry::read(&path, format) {
                    Ok(entry) => disk.files.insert(entry),
                    Err(cause) => disk.give_up(&path, &cause),
                }
            } else if is_named(&path, UNFINISHED) && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                disk.remove(&path);
            }
        }
        if let [(path, version), more @ ..] = &later[..] {
            let more = if more.is_empty() { String::new() } else { format!(" (and {} more)", more.len()) };
            tracing::warn!(
                "the parked conversation {}{more} has version {version}, and this build reads {VERSION}; it is left as \
                 it is, for a later Strata",
                path.display()
            );
        }
        disk.make_room(0, &[]);
        Ok(disk)
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Entry> {
        self.files.iter()
    }

    /// The parked files of all models and versions, unfinished ones too.
    fn list(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        all.filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX)).map(|file| file.path()).collect()
    }

    /// Removes files until `bytes` more fit: those that are `spare` first, and then the oldest.
    fn make_room(&mut self, bytes: usize, spare: &[PathBuf]) {
        let mut usage = self.usage.take().unwrap_or_else(|| {
            let mut usage = Usage::default();
            self.list().into_iter().filter(|path| later_version(path).is_none()).for_each(|path| usage.insert(path));
            usage
        });
        let mut spare = spare.iter().cloned();
        while usage.bytes() + bytes > self.limit
            && let Some(path) = spare.next().or_else(|| usage.oldest())
        {
            usage.remove(&path);
            self.remove(&path);
        }
        self.usage = Some(usage);
    }

    fn remove(&mut self, path: &Path) {
        self.files.remove(path);
        self.usage.iter_mut().for_each(|usage| usage.remove(path));
        if let Some(cause) = fs::remove_file(path).err().filter(|cause| cause.kind() != io::ErrorKind::NotFound) {
            tracing::warn!("cannot remove {}: {cause}", path.display());
        }
    }

    /// Stops using a file that could not be read. It is removed only if its own bytes are at fault.
    pub(super) fn give_up(&mut self, path: &Path, cause: &io::Error) {
        if cause.kind() == io::ErrorKind::InvalidData && later_version(path).is_none() {
            tracing::warn!("dropping the parked conversation {}: {cause}", path.display());
            self.remove(path);
        } else {
            tracing::warn!("cannot read the parked conversation {}: {cause}", path.display());
            self.files.remove(path);
        }
    }

    /// Opens one of [`files`](Self::files) as far as `position`, and marks it as just used.
    pub(super) fn read(&mut self, index: usize, position: usize) -> Option<(PathBuf, Reader)> {
        let entry = self.files().nth(index)?;
        let path = entry.path.clone();
        // The date only orders evictions.
        let _ = File::options().write(true).open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        let reader = Reader::open(entry, self.format, position);
        reader.inspect_err(|cause| self.give_up(&path, cause)).ok().map(|reader| (path, reader))
    }

    /// Writes a file of any records, with the right checksums.
    #[cfg(fuzzing)]
    pub(crate) fn write_records(&self, all: &[Vec<u8>]) -> io::Result<()> {
        self.format.write_records(&self.folder, all)
    }

    /// Queues a conversation for [`write_next`](Self::write_next).
    pub(super) fn send(&mut self, conversation: Leaving) {
        self.usage.take_if(|_| self.leaving.is_empty());
        self.leaving.push_back((conversation, None));
    }

    pub(super) fn is_writing(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// The RAM that will be free when all is written.
    pub(super) fn held_bytes(&self) -> usize {
        self.leaving
            .iter()
            .map(|(leaving, _)| if let Leaving::Ram(parked) = leaving { parked.bytes() } else { 0 })
            .sum()
    }

    /// Writes one record. A failure loses only the time to read that conversation again, so it is a warning.
    pub(super) fn write_next(&mut self, backend: &mut dyn Backend) {
        let Some((leaving, writer)) = self.leaving.pop_front() else { return };
        let (history, checkpoints) = leaving.parts();
        let written = writer.map_or_else(|| self.create(history, checkpoints), Ok).and_then(|mut writer| match writer
            .write_next(checkpoints, |page, out| leaving.save_page(backend, page, out))?
        {
            true => Ok(Some(writer)),
            false => writer.finish().map(|entry| self.add(entry)).map(|()| None),
        });
        match written {
            Ok(None) => {}
            Ok(writer) => self.leaving.push_front((leaving, writer)),
            Err(cause) => tracing::warn!(
                "cannot park a conversation of {} tokens in {}: {cause}; it will be read afresh if it comes back",
                history.tokens.len(),
                self.folder.display()
            ),
        }
    }

    fn create(&mut self, history: &History, checkpoints: &[Checkpoint]) -> io::Result<Writer> {
        let entry = Entry::new(&self.folder, self.format, history.clone(), checkpoints);
        let bytes = entry.file_bytes(self.format);
        if bytes > self.limit {
            return Err(io::Error::other(format!("its {} MiB exceed --park-disk-mib", bytes.div_ceil(1 << 20))));
        }
        if later_version(&entry.path).is_some() {
            return Err(io::Error::other("a file of a later version has its name"));
        }
        self.make_room(bytes, &self.files.earlier_turns(&history.tokens));
        Writer::create(&self.folder, self.format, entry)
    }

    /// Takes a whole file in place of its earlier turns, which stay until then in case the disk is full.
    fn add(&mut self, entry: Entry) {
        self.files.remove(&entry.path);
        self.files.earlier_turns(&entry.history.tokens).iter().for_each(|path| self.remove(path));
        self.usage.iter_mut().for_each(|usage| usage.insert(entry.path.clone()));
        self.files.insert(entry);
    }
}
