//! Telling files apart by all their bytes. A digest is remembered for as long as its file is not touched.

use crate::{Error, Hub, Result, cache, progress};
use rayon::prelude::*;
use std::fs;
use strata_system::{MappedFile, read_exact_at};
use xxhash_rust::xxh3::xxh3_128;

/// Digests name stored files, so this never changes.
const PIECE_BYTES: usize = 1 << 20;

/// A smaller file is read sooner than a note of it is.
const REMEMBERED_BYTES: usize = 4 << 20;

impl Hub {
    /// A hash of every byte of a file. It finds accidents, not forgeries.
    pub fn digest(&self, file: &MappedFile) -> Result<u128> {
        let failed = || Error::io("read", file.path());
        if file.len() < REMEMBERED_BYTES {
            return read(file, &|_| ()).map_err(failed());
        }
        let note = self.cache.join("digests").join(format!("{:032x}", xxh3_128(&file.version().map_err(failed())?)));
        if let Some(bytes) = fs::read(&note).ok().and_then(|bytes| bytes.try_into().ok()) {
            return Ok(u128::from_le_bytes(bytes));
        }
        let name = file.path().file_name().unwrap_or_default().display();
        let bar = progress::bytes(format!("hashing {name}"), file.len() as u64);
        let digest = read(file, &|bytes| bar.inc(bytes)).map_err(failed())?;
        // A cache that cannot be written only costs time.
        cache::create_parent(&note).ok().and_then(|()| fs::write(&note, digest.to_le_bytes()).ok());
        Ok(digest)
    }
}

/// It does not use the mapping, which would count towards the process's RAM.
fn read(file: &MappedFile, advance: &(dyn Fn(u64) + Sync)) -> std::io::Result<u128> {
    let starts = (0..file.len()).into_par_iter().step_by(PIECE_BYTES);
    let pieces = starts.map_init(Vec::new, |piece, start| {
        piece.resize(PIECE_BYTES.min(file.len() - start), 0);
        advance(piece.len() as u64);
        read_exact_at(file.handle(), piece, start as u64).map(|()| xxh3_128(piece).to_le_bytes())
    });
    let pieces = pieces.collect::<std::io::Result<Vec<_>>>();
    file.check().and(pieces).map(|pieces| xxh3_128(pieces.as_flattened()))
}
