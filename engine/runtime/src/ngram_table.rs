//! Reading the rows of a model's n-gram table, which is far larger than RAM can usually spare.

use crate::{Error, PleIo, Result, Token};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};
use strata_models::Ngrams;
use strata_ops::{Buffer, Feed};
use strata_system::read_exact_at;

/// They mostly wait, so their number is the depth of the disk's queue and does not follow the cores.
const THREADS: usize = 16;

/// More rows than this are worth waking the threads for, even if all are cached.
const FEW_ROWS: usize = 256;

/// A row that takes longer than this came from the disk, and not from a cache.
const CACHED: Duration = Duration::from_micros(30);

/// The size of the pieces in which a whole table is read.
const PIECE_BYTES: usize = 4 << 20;

enum Store {
    File,
    Mapped,
    Ram(Vec<u8>),
}

/// An open table.
pub(crate) struct NgramTable {
    ngrams: Ngrams,
    store: Store,
    readers: ThreadPool,
}

impl NgramTable {
    pub(crate) fn open(ngrams: &Ngrams, mode: PleIo) -> Result<Self> {
        let ((path, start), bytes) = (ngrams.table.location(), ngrams.table.bytes());
        let open = || -> io::Result<Self> {
            let readers = ThreadPoolBuilder::new().num_threads(THREADS).thread_name(|_| "strata-n-grams".into());
            let (file, readers) = (ngrams.table.file().handle(), readers.build().map_err(io::Error::other)?);
            let store = match mode {
                PleIo::Direct => Store::File,
                PleIo::Mmap => {
                    // Reading ahead would fetch a thousand rows for each one that is wanted.
                    strata_system::expect_random_reads(ngrams.table.data());
                    Store::Mapped
                }
                PleIo::Ram => Store::Ram(readers.install(|| load(file, start, bytes))?),
            };
            Ok(Self { ngrams: ngrams.clone(), store, readers })
        };
        open().map_err(|cause| Error::Failed(format!("cannot read the n-gram table in {}: {cause}", path.display())))
    }

    /// The feed of a batch. Each segment is its sequence's earlier tokens, and its own.
    pub(crate) fn feed<'a>(&self, segments: impl IntoIterator<Item = [&'a [Token]; 2]>) -> Rows<'_> {
        let mut rows = Vec::new();
        segments.into_iter().for_each(|[before, tokens]| self.ngrams.find_rows(before, tokens, &mut rows));
        Rows { table: self, rows }
    }

    fn read(&self, row: usize, scratch: &mut Vec<u8>, out: &mut [f32]) -> strata_ops::Result<()> {
        let tensor = &self.ngrams.table;
        let bytes = tensor.ty.row_bytes(out.len());
        let stored = match &self.store {
            Store::Mapped => &tensor.data()[row * bytes..][..bytes],
            Store::Ram(table) => &table[row * bytes..][..bytes],
            Store::File => {
                let (path, start) = tensor.location();
                scratch.resize(bytes, 0);
                read_exact_at(tensor.file().handle(), scratch, start + (row * bytes) as u64).map_err(|source| {
                    let what = format!("reading row {row} of the n-gram table in {}", path.display());
                    strata_ops::Error::Io { what, source }
                })?;
                scratch
            }
        };
        strata_gguf::dequantize(tensor.ty, stored, out);
        Ok(())
    }
}

/// The rows of the table that a batch's tokens take.
pub(crate) struct Rows<'a> {
    table: &'a NgramTable,
    rows: Vec<usize>,
}

impl Feed for Rows<'_> {
    fn fill(&self, _: Buffer, tokens: Range<usize>, stride: usize, out: &mut [f32]) -> strata_ops::Result<()> {
        let table = self.table;
        let (heads, width) = (table.ngrams.heads(), table.ngrams.table.columns());
        let rows = &self.rows[tokens.start * heads..tokens.end * heads];
        let places = out.chunks_mut(stride).flat_map(|token| token.chunks_mut(width).take(heads));
        let mut reads = rows.iter().copied().zip(places);
        // Waking threads takes longer than a step's cached rows do, so they are left asleep until a read is slow.
        if rows.len() <= FEW_ROWS {
            let mut scratch = Vec::new();
            loop {
                let (Some((row, out)), started) = (reads.next(), Instant::now()) else { return Ok(()) };
                table.read(row, &mut scratch, out)?;
                if started.elapsed() > CACHED {
                    break;
                }
            }
        }
        let reads = reads.collect::<Vec<_>>().into_par_iter();
        table.readers.install(|| reads.try_for_each_init(Vec::new, |scratch, (row, out)| table.read(row, scratch, out)))
    }
}

fn load(file: &File, start: u64, bytes: usize) -> io::Result<Vec<u8>> {
    let mut table = vec![0; bytes];
    let pieces = table.par_chunks_mut(PIECE_BYTES).enumerate();
    pieces.try_for_each(|(index, piece)| read_exact_at(file, piece, start + (index * PIECE_BYTES) as u64))?;
    Ok(table)
}
