//! The file of a parked conversation.
//!
//! It is a row of records, each followed by a checksum of its bytes, its offset and the model's key. Numbers are
//! little-endian u64. Every version starts with the same two.
//!
//! | Record | Holds |
//! |---|---|
//! | header | `STRATAKV`, the version, and the numbers of tokens, of prompt tokens among them, and of states |
//! | index | the position and size of each state, then the tokens |
//! | states | one record for each 4 MiB of a state, and one for its rest |
//! | pages | one record each |
//!
//! The states and pages are written and read a record a call, so that the engine can decode in between.

use super::history::{Checkpoint, History};
use crate::Token;
use crate::hash::{self, Hasher};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_ops::kv::PAGE_CELLS;
use tempfile::TempPath;

pub(super) const VERSION: u64 = 1;
pub(super) const SUFFIX: &str = ".strata-kv";
/// Starts the name of a file until it is whole. Its writer keeps it locked.
pub(super) const UNFINISHED: &str = "part-";
const MAGIC: u64 = u64::from_le_bytes(*b"STRATAKV");
const WORD: usize = size_of::<u64>();
const HEADER_WORDS: usize = 5;
const STATE_RECORD_BYTES: usize = 4 << 20;

/// The version that a parked file says it has.
pub(super) fn version(path: &Path) -> Option<u64> {
    let mut start = [[0; WORD]; 2];
    File::open(path).ok()?.read_exact(start.as_flattened_mut()).ok()?;
    let [magic, version] = start.map(u64::from_le_bytes);
    (magic == MAGIC).then_some(version)
}

fn damaged(how: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how)
}

fn words(words: impl IntoIterator<Item = usize>) -> Vec<u8> {
    words.into_iter().flat_map(|word| (word as u64).to_le_bytes()).collect()
}

/// What all the files of one model have in common.
#[derive(Clone, Copy)]
pub(super) struct Format {
    /// Stands for the outline of the model's files, the device and the KV format.
    key: u64,
    /// Stands for every byte of those files.
    contents: u64,
    page_bytes: usize,
}

impl Format {
    pub(super) fn new((identity, contents): (&str, u64), page_bytes: usize) -> Self {
        Self { key: hash::of_bytes(format!("{VERSION} {page_bytes} {identity}").as_bytes()), contents, page_bytes }
    }

    /// How the names of its files start.
    pub(super) fn prefix(self) -> String {
        format!("{:016x}-{:016x}-", self.key, self.contents)
    }

    /// Today's name for a file that Strata 0.1 named by the key alone, if it has this key.
    pub(super) fn renamed(self, path: &Path) -> Option<PathBuf> {
        let rest = path.file_name()?.to_str()?.strip_prefix(&format!("{:016x}-", self.key))?;
        (rest.len() == 2 * WORD + SUFFIX.len()).then(|| path.with_file_name(self.prefix() + rest))
    }

    /// Writes a file of any records, with the right checksums.
    #[cfg(fuzzing)]
    pub(super) fn write_records(self, folder: &Path, all: &[Vec<u8>]) -> io::Result<()> {
        let mut records = Records { file: File::create(folder.join(self.prefix() + SUFFIX))?, format: self };
        all.iter().try_for_each(|record| records.write(record))
    }
}

/// A file, read or written one checked record at a time.
struct Records {
    file: File,
    format: Format,
}

impl Records {
    fn checksum(&self, offset: u64, bytes: &[u8]) -> [u8; WORD] {
        let mut hasher = Hasher::default();
        hasher.write([self.format.key, offset].map(u64::to_le_bytes).as_flattened());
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
        if (length as u64).saturating_add(WORD as u64) > self.file.metadata()?.len().saturating_sub(offset) {
            return Err(damaged("it is cut short"));
        }
        let mut bytes = vec![0; length + WORD];
        self.file.read_exact(&mut bytes)?;
        let stored = bytes.split_off(length);
        if stored == self.checksum(offset, &bytes) { Ok(bytes) } else { Err(damaged("a checksum is wrong")) }
    }

    fn read_words(&mut self, count: usize) -> io::Result<Vec<usize>> {
        let bytes = self.read(count.saturating_mul(WORD))?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as usize).collect())
    }
}

/// What a record after the index holds.
enum Content {
    /// Some bytes of the state with this index.
    State(usize, Range<usize>),
    Page(usize),
}

/// The index of one file.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) path: PathBuf,
    pub(super) history: History,
    /// The position and size of each state.
    states: Vec<[usize; 2]>,
}

impl Entry {
    /// The file that would hold a conversation.
    pub(super) fn new(folder: &Path, format: Format, history: History, checkpoints: &[Checkpoint]) -> Self {
        let states = checkpoints.iter().map(|saved| [saved.position, saved.state.len()]).collect();
        let mut entry = Self { path: folder.into(), history, states };
        entry.path.push(format!("{}{:016x}{SUFFIX}", format.prefix(), hash::of_bytes(&entry.index())));
        entry
    }

    pub(super) fn read(path: &Path, format: Format) -> io::Result<Self> {
        let mut records = Records { file: File::open(path)?, format };
        let header = records.read_words(HEADER_WORDS)?;
        let (tokens, prompt, states) = (header[2], header[3], header[4]);
        let index = records.read_words(tokens.saturating_add(states.saturating_mul(2)))?;
        let (states, tokens) = index.split_at(2 * states);
        let history = History { tokens: tokens.iter().map(|&token| token as Token).collect(), prompt };
        let entry = Self { path: path.into(), history, states: states.as_chunks().0.to_vec() };
        let length = records.file.metadata()?.len() as usize;
        let sound = header[..2] == [MAGIC as usize, VERSION as usize]
            && prompt <= tokens.len()
            && entry.states.iter().all(|&[position, bytes]| position <= tokens.len() && bytes <= length)
            && entry.file_bytes(format) == length;
        if sound { Ok(entry) } else { Err(damaged("its size does not agree with its index")) }
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = usize> {
        self.states.iter().map(|&[position, _]| position)
    }

    pub(super) fn file_bytes(&self, format: Format) -> usize {
        let states = self.states.iter().map(|&[_, bytes]| bytes + WORD * bytes.div_ceil(STATE_RECORD_BYTES));
        self.head_bytes() + states.sum::<usize>() + self.history.pages() * (format.page_bytes + WORD)
    }

    /// The size of the header and the index.
    fn head_bytes(&self) -> usize {
        WORD * (HEADER_WORDS + 1 + 2 * self.states.len() + self.history.tokens.len() + 1)
    }

    fn index(&self) -> Vec<u8> {
        words(self.states.iter().flatten().copied().chain(self.history.tokens.iter().map(|&token| token as usize)))
    }

    /// The records after the index, each with the place of its bytes in the file.
    fn contents(&self, format: Format) -> impl Iterator<Item = (Range<usize>, Content)> {
        let states = self.states.iter().enumerate().flat_map(|(index, &[_, bytes])| {
            let parts = (0..bytes).step_by(STATE_RECORD_BYTES).map(move |at| at..bytes.min(at + STATE_RECORD_BYTES));
            parts.map(move |part| (part.len(), Content::State(index, part)))
        });
        let pages = (0..self.history.pages()).map(move |page| (format.page_bytes, Content::Page(page)));
        states.chain(pages).scan(self.head_bytes(), |next, (bytes, content)| {
            let start = std::mem::replace(next, *next + bytes + WORD);
            Some((start..start + bytes, content))
        })
    }
}

/// A file that is being written. Dropping it leaves nothing.
pub(super) struct Writer {
    records: Records,
    unfinished: TempPath,
    entry: Entry,
    left: VecDeque<Content>,
}

impl Writer {
    pub(super) fn create(folder: &Path, format: Format, entry: Entry) -> io::Result<Self> {
        let file = tempfile::Builder::new().prefix(UNFINISHED).suffix(SUFFIX).tempfile_in(folder)?;
        let (file, unfinished) = file.into_parts();
        // Where files cannot be locked, nobody can tell that this one is abandoned, and nobody removes it.
        let _ = file.try_lock();
        let mut records = Records { file, format };
        let counts = [entry.history.tokens.len(), entry.history.prompt, entry.states.len()];
        records.write(&words([MAGIC as usize, VERSION as usize].into_iter().chain(counts)))?;
        records.write(&entry.index())?;
        Ok(Self { left: entry.contents(format).map(|(_, content)| content).collect(), records, unfinished, entry })
    }

    /// Writes a record, and says whether more are left. `checkpoints` are those that the entry was made from.
    pub(super) fn write_next(
        &mut self,
        checkpoints: &[Checkpoint],
        save_page: impl FnOnce(usize, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<bool> {
        match self.left.pop_front() {
            Some(Content::State(index, part)) => self.records.write(&checkpoints[index].state[part])?,
            Some(Content::Page(page)) => {
                let mut bytes = vec![0; self.records.format.page_bytes];
                save_page(page, &mut bytes)?;
                self.records.write(&bytes)?;
            }
            None => {}
        }
        Ok(!self.left.is_empty())
    }

    /// Gives the whole file its name.
    pub(super) fn finish(self) -> io::Result<Entry> {
        self.unfinished.persist(&self.entry.path)?;
        Ok(self.entry)
    }
}

/// Reads the pages of a conversation's first tokens, and the state after them if the model has one.
pub(super) struct Reader {
    records: Records,
    position: usize,
    left: VecDeque<(Range<usize>, Content)>,
    state: Option<Vec<u8>>,
}

/// What reading one more record gave.
pub(super) enum Found {
    Nothing,
    Page(usize, Vec<u8>),
    End(Option<Checkpoint>),
}

impl Reader {
    pub(super) fn open(entry: &Entry, format: Format, position: usize) -> io::Result<Self> {
        let wanted = entry.positions().position(|saved| saved == position);
        let left = entry.contents(format).filter(|(_, content)| match *content {
            Content::State(index, _) => Some(index) == wanted,
            Content::Page(page) => page < position.div_ceil(PAGE_CELLS),
        });
        let state = wanted.map(|index| Vec::with_capacity(entry.states[index][1]));
        Ok(Self { records: Records { file: File::open(&entry.path)?, format }, position, left: left.collect(), state })
    }

    pub(super) fn read_next(&mut self) -> io::Result<Found> {
        let Some((place, content)) = self.left.pop_front() else {
            let checkpoint = |state| Checkpoint { position: self.position, state: Arc::new(state) };
            return Ok(Found::End(self.state.take().map(checkpoint)));
        };
        self.records.file.seek(SeekFrom::Start(place.start as u64))?;
        let bytes = self.records.read(place.len())?;
        Ok(match content {
            Content::Page(page) => Found::Page(page, bytes),
            Content::State(..) => {
                self.state.get_or_insert_default().extend(bytes);
                Found::Nothing
            }
        })
    }
}
