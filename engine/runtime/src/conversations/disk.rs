//! Conversations parked in a folder.
//!
//! A file is a row of records, each followed by a checksum of its bytes, its offset and the model's key. Numbers are
//! little-endian u64.
//!
//! | Record | Holds |
//! |---|---|
//! | header | `STRATAKV`, the version, and the numbers of tokens, of prompt tokens among them, and of states |
//! | index | the position and size of each state, then the tokens |
//! | states | one record each |
//! | pages | one record each |

use super::history::{Checkpoint, History};
use crate::hash::{self, Hasher};
use crate::{Error, Result, Token};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use strata_ops::kv::PAGE_CELLS;

const MAGIC: u64 = u64::from_le_bytes(*b"STRATAKV");
const VERSION: u64 = 1;
const SUFFIX: &str = ".strata-kv";
const WORD: usize = size_of::<u64>();
const HEADER_WORDS: usize = 5;

/// The index of one file.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) path: PathBuf,
    pub(super) history: History,
    /// The position and size of each state.
    states: Vec<[usize; 2]>,
}

impl Entry {
    pub(super) fn positions(&self) -> impl Iterator<Item = usize> {
        self.states.iter().map(|&[position, _]| position)
    }

    /// The offset of a state, or of the first page.
    fn offset(&self, state: usize) -> usize {
        let words = HEADER_WORDS + 2 * self.states.len() + self.history.tokens.len() + 2;
        WORD * words + self.states[..state].iter().map(|[_, bytes]| bytes + WORD).sum::<usize>()
    }

    fn file_bytes(&self, page_bytes: usize) -> usize {
        self.offset(self.states.len()) + self.history.pages() * (page_bytes + WORD)
    }
}

/// A file, read or written one checked record at a time.
struct Records<'a> {
    file: &'a File,
    key: u64,
}

impl Records<'_> {
    fn checksum(&self, offset: u64, bytes: &[u8]) -> [u8; WORD] {
        let mut hasher = Hasher::default();
        hasher.write([self.key, offset].map(u64::to_le_bytes).as_flattened());
        hasher.write(bytes);
        hasher.finish().to_le_bytes()
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let offset = self.file.stream_position()?;
        self.file.write_all(bytes)?;
        self.file.write_all(&self.checksum(offset, bytes))
    }

    fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let offset = self.file.stream_position()?;
        if length as u64 > self.file.metadata()?.len().saturating_sub(offset + WORD as u64) {
            return Err(io::Error::other("it is cut short"));
        }
        let mut bytes = vec![0; length + WORD];
        self.file.read_exact(&mut bytes)?;
        let stored = bytes.split_off(length);
        if stored == self.checksum(offset, &bytes) { Ok(bytes) } else { Err(io::Error::other("a checksum is wrong")) }
    }

    fn read_words(&mut self, count: usize) -> io::Result<Vec<usize>> {
        let bytes = self.read(count.saturating_mul(WORD))?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as usize).collect())
    }
}

fn words(words: impl IntoIterator<Item = usize>) -> Vec<u8> {
    words.into_iter().flat_map(|word| (word as u64).to_le_bytes()).collect()
}

/// The folder, and the files in it that are for this model.
pub(crate) struct Disk {
    folder: PathBuf,
    /// Tells this model, device and KV format from all others.
    key: u64,
    limit: usize,
    page_bytes: usize,
    files: Vec<Entry>,
}

impl Disk {
    pub(crate) fn open(folder: &Path, identity: &str, limit: usize, page_bytes: usize) -> Result<Self> {
        let writable = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        writable
            .map_err(|cause| Error::Refused(format!("cannot write in --park-dir {}: {cause}", folder.display())))?;
        let key = hash::of_bytes(format!("{VERSION} {page_bytes} {identity}").as_bytes());
        let mut disk = Self { folder: folder.into(), key, limit, page_bytes, files: Vec::new() };
        disk.make_room(0);
        for (_, _, path) in disk.list() {
            if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{key:016x}-"))) {
                match disk.read_index(&path) {
                    Ok(entry) => disk.files.push(entry),
                    Err(cause) => disk.drop_damaged(&path, &cause),
                }
            }
        }
        Ok(disk)
    }

    pub(super) fn files(&self) -> &[Entry] {
        &self.files
    }

    /// Marks a file as just used.
    pub(super) fn touch(&self, index: usize) -> Entry {
        let entry = self.files[index].clone();
        // The date only orders evictions, and reading will tell if the file is gone.
        let _ = File::options().write(true).open(&entry.path).and_then(|file| file.set_modified(SystemTime::now()));
        entry
    }

    /// The parked files of all models, half-written ones too, with their sizes, the oldest first.
    fn list(&self) -> Vec<(Option<SystemTime>, usize, PathBuf)> {
        let all = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = all.filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX));
        let described = ours.filter_map(|file| Some((file.metadata().ok()?, file.path())));
        let mut files: Vec<_> =
            described.map(|(file, path)| (file.modified().ok(), file.len() as usize, path)).collect();
        files.sort();
        files
    }

    fn make_room(&mut self, bytes: usize) {
        let files = self.list();
        let mut total = bytes + files.iter().map(|(_, bytes, _)| bytes).sum::<usize>();
        for (_, bytes, path) in files {
            if total > self.limit {
                self.remove(&path);
                total -= bytes;
            }
        }
    }

    fn remove(&mut self, path: &Path) {
        self.files.retain(|entry| entry.path != path);
        if let Some(cause) = fs::remove_file(path).err().filter(|cause| cause.kind() != io::ErrorKind::NotFound) {
            tracing::warn!("cannot remove {}: {cause}", path.display());
        }
    }

    pub(super) fn drop_damaged(&mut self, path: &Path, cause: &impl Display) {
        tracing::warn!("dropping the parked conversation {}: {cause}", path.display());
        self.remove(path);
    }

    fn read_index(&self, path: &Path) -> io::Result<Entry> {
        let file = File::open(path)?;
        let mut records = Records { file: &file, key: self.key };
        let header = records.read_words(HEADER_WORDS)?;
        let (tokens, prompt, states) = (header[2], header[3], header[4]);
        let index = records.read_words(tokens.saturating_add(states.saturating_mul(2)))?;
        let (states, tokens) = index.split_at(2 * states);
        let history = History { tokens: tokens.iter().map(|&token| token as Token).collect(), prompt };
        let entry = Entry { path: path.into(), history, states: states.as_chunks().0.to_vec() };
        let length = file.metadata()?.len() as usize;
        let sound = header[..2] == [MAGIC as usize, VERSION as usize]
            && entry.states.iter().all(|&[position, bytes]| position <= tokens.len() && bytes <= length)
            && entry.file_bytes(self.page_bytes) == length;
        if sound { Ok(entry) } else { Err(io::Error::other("its size does not agree with its index")) }
    }

    /// Gives `load` the pages of the first `position` tokens, and returns the state there, if the model has one. A
    /// damaged file is dropped, and gives `None`.
    pub(super) fn read(
        &mut self,
        entry: &Entry,
        position: usize,
        load: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<Option<Vec<Checkpoint>>> {
        let mut read = || -> io::Result<Result<Vec<Checkpoint>>> {
            let file = File::open(&entry.path)?;
            let mut records = Records { file: &file, key: self.key };
            let mut checkpoints = Vec::new();
            if let Some(index) = entry.positions().position(|saved| saved == position) {
                records.file.seek(SeekFrom::Start(entry.offset(index) as u64))?;
                checkpoints.push(Checkpoint { position, state: Arc::new(records.read(entry.states[index][1])?) });
            }
            records.file.seek(SeekFrom::Start(entry.offset(entry.states.len()) as u64))?;
            for page in 0..position.div_ceil(PAGE_CELLS) {
                if let Err(error) = load(page, &records.read(self.page_bytes)?) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(checkpoints))
        };
        read().inspect_err(|cause| self.drop_damaged(&entry.path, cause)).ok().transpose()
    }

    /// Writes a file of any records, with the right checksums.
    #[cfg(fuzzing)]
    pub(crate) fn write_records(&self, all: &[Vec<u8>]) -> io::Result<()> {
        let file = File::create(self.folder.join(format!("{:016x}-{SUFFIX}", self.key)))?;
        let mut records = Records { file: &file, key: self.key };
        all.iter().try_for_each(|record| records.write(record))
    }

    /// Writes a conversation in place of its earlier turns. A failure loses only time, so it is a warning.
    pub(super) fn write(
        &mut self,
        history: &History,
        checkpoints: &[Checkpoint],
        save: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>,
    ) {
        let states: Vec<_> = checkpoints.iter().map(|saved| [saved.position, saved.state.len()]).collect();
        let tokens = history.tokens.iter().map(|&token| token as usize);
        let index = words(states.iter().flatten().copied().chain(tokens));
        let path = self.folder.join(format!("{:016x}-{:016x}{SUFFIX}", self.key, hash::of_bytes(&index)));
        let entry = Entry { path, history: history.clone(), states };
        let bytes = entry.file_bytes(self.page_bytes);
        if bytes > self.limit {
            return tracing::warn!("a conversation of {} MiB is too large for --park-disk-mib", bytes >> 20);
        }
        let earlier = self.files.iter().filter(|file| !file.history.outlives(&history.tokens));
        earlier.map(|file| file.path.clone()).collect::<Vec<_>>().iter().for_each(|path| self.remove(path));
        self.make_room(bytes);

        let mut write = || -> io::Result<()> {
            let file = tempfile::Builder::new().prefix("part-").suffix(SUFFIX).tempfile_in(&self.folder)?;
            let mut records = Records { file: file.as_file(), key: self.key };
            let counts = [history.tokens.len(), history.prompt, checkpoints.len()];
            records.write(&words([MAGIC as usize, VERSION as usize].into_iter().chain(counts)))?;
            records.write(&index)?;
            checkpoints.iter().try_for_each(|checkpoint| records.write(&checkpoint.state))?;
            let mut bytes = vec![0; self.page_bytes];
            for page in 0..history.pages() {
                save(page, &mut bytes).map_err(io::Error::other)?;
                records.write(&bytes)?;
            }
            Ok(file.persist(&entry.path).map(drop)?)
        };
        match write() {
            Ok(()) => self.files.push(entry),
            Err(cause) => tracing::warn!("cannot park a conversation in {}: {cause}", self.folder.display()),
        }
    }
}
