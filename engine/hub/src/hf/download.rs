//! Downloading one file: resumed where it stopped, and checked before it takes its name.

use super::client::{Blob, Client, failure};
use crate::{Error, Result, cache, progress};
use indicatif::ProgressBar;
use ring::digest;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Attempts in a row that may fail without bringing a new byte.
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const BUFFER_BYTES: usize = 1 << 20;
/// The most that one request asks for. Hugging Face refuses to send its largest files whole.
const RANGE_BYTES: u64 = 256 << 20;

/// Downloads `url` to `path`. The caller holds the blob's lock.
pub(super) fn fetch(client: &Client, url: &str, name: &str, blob: &Blob, path: &Path) -> Result<()> {
    cache::create_parent(path)?;
    let mut partial = Partial::open(path.with_added_extension("incomplete"), blob)?;
    let bar = progress::bytes(format!("downloading {name}"), blob.size);
    let mut was_resumed = partial.len > 0;
    loop {
        let (mut failures, mut furthest) = (0, partial.len);
        while partial.len < blob.size {
            let Err(error) = partial.extend(client, url, &bar) else { continue };
            failures = if partial.len > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(partial.len);
            if failures == ATTEMPTS || !matches!(error, Error::Download { .. }) {
                return Err(error);
            }
            tracing::warn!("{error}; trying again");
            std::thread::sleep(RETRY_PAUSE * failures);
        }
        let found = hex::encode(partial.hash.clone().finish());
        if found == blob.hash {
            let synced = partial.file.sync_data();
            // On Windows nobody could open the model while it is open for writing.
            drop(partial.file);
            return synced.and_then(|()| fs::rename(&partial.path, path)).map_err(Error::io("write", path));
        }
        // What an earlier run left may be the damaged part, so it is worth one more try without it.
        if !std::mem::take(&mut was_resumed) {
            let _ = fs::remove_file(&partial.path);
            return Err(failure(url, format!("its checksum is {found} in place of {}; try again", blob.hash)));
        }
        partial.clear()?;
    }
}

/// The first `len` bytes of a file, which no checksum covers.
pub(super) fn fetch_start(client: &Client, url: &str, blob: &Blob, len: u64) -> Result<Vec<u8>> {
    let mut start = vec![0; len.min(blob.size) as usize];
    let mut body = client.range(url, 0..start.len() as u64)?.into_body().into_reader();
    body.read_exact(&mut start).map_err(|cause| failure(url, cause))?;
    Ok(start)
}

/// The start of a file, and its hash so far.
struct Partial<'a> {
    blob: &'a Blob,
    path: PathBuf,
    file: File,
    len: u64,
    hash: digest::Context,
}

fn start_hash(blob: &Blob) -> digest::Context {
    if blob.hash.len() == 2 * digest::SHA256_OUTPUT_LEN {
        return digest::Context::new(&digest::SHA256);
    }
    let mut hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", blob.size).as_bytes());
    hash
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, blob: &'a Blob) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let mut partial =
            Self { blob, file: file.map_err(Error::io("create", &path))?, path, len: 0, hash: start_hash(blob) };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = partial.file.read(&mut buffer).map_err(Error::io("read", &partial.path))? {
            partial.hash.update(&buffer[..count]);
            partial.len += count as u64;
        }
        Ok(partial)
    }

    fn clear(&mut self) -> Result<()> {
        (self.len, self.hash) = (0, start_hash(self.blob));
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(Error::io("write", &self.path))
    }

    /// Makes one request for what follows, and keeps whatever it brings.
    fn extend(&mut self, client: &Client, url: &str, bar: &ProgressBar) -> Result<()> {
        let mut end = self.blob.size.min(self.len + RANGE_BYTES);
        let response = client.range(url, self.len..end)?;
        let range = response.headers().get("content-range").map(|range| range.as_bytes());
        if response.status() == 200 {
            end = self.blob.size;
            self.clear()?;
        } else if !range.is_some_and(|range| range.starts_with(format!("bytes {}-", self.len).as_bytes())) {
            return Err(failure(url, "the server sent another range than was asked for"));
        }
        if bar.position() != self.len {
            bar.set_position(self.len);
            bar.reset_eta();
        }
        let (mut body, mut buffer) = (response.into_body().into_reader().take(end - self.len), vec![0; BUFFER_BYTES]);
        while self.len < end {
            let count = match body.read(&mut buffer) {
                Ok(0) => Err("the connection closed".into()),
                other => other.map_err(|cause| cause.to_string()),
            };
            let stopped =
                |cause| format!("{cause} after {} of {} bytes; run again to resume", self.len, self.blob.size);
            let bytes = &buffer[..count.map_err(|cause| failure(url, stopped(cause)))?];
            self.file.write_all(bytes).map_err(Error::io("write", &self.path))?;
            self.hash.update(bytes);
            self.len += bytes.len() as u64;
            bar.set_position(self.len);
        }
        Ok(())
    }
}
