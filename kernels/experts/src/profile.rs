//! The file that carries the experts' usage from one run to the next.
//!
//! It holds, in little-endian order: [`MAGIC`], a `u32` version, the model's `u64` fingerprint, an `f32` rate of use
//! for each expert, layer after layer, and a `u64` checksum of all that.

use crate::source::Source;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_ops::experts::ExpertTable;
use strata_ops::{Error, Result};

const MAGIC: &[u8; 8] = b"STRATAEP";
const VERSION: u32 = 1;
const FRAME_BYTES: usize = 8 + 4 + 8 + 8;

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

pub(crate) struct Profile {
    path: PathBuf,
    fingerprint: u64,
    experts: usize,
}

impl Profile {
    pub(crate) fn new(path: &Path, table: &ExpertTable, source: &Source) -> Result<Self> {
        if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
            let (path, folder) = (path.display(), folder.display());
            return Err(Error::Refused(format!(
                "the expert profile {path} cannot be kept: create the folder {folder}"
            )));
        }
        let mut identity = source.sample()?;
        identity.extend([table.layers.len(), table.per_layer].iter().flat_map(|&size| (size as u64).to_le_bytes()));
        // A link is followed, so that saving does not replace it.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Ok(Self { path, fingerprint: hash(&identity), experts: table.total() })
    }

    /// The saved rates, if there is a file, or else why it is of no use.
    fn read(&self) -> std::result::Result<Option<Vec<f32>>, String> {
        let (mut bytes, size) = (Vec::new(), FRAME_BYTES + 4 * self.experts);
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Ok(metadata) if !metadata.is_file() => return Err("it is not a file".into()),
            _ => File::open(&self.path).and_then(|file| file.take(size as u64 + 1).read_to_end(&mut bytes)),
        }
        .map_err(|error| format!("it cannot be read ({error})"))?;
        if bytes.is_empty() {
            return Ok(None);
        }
        const DAMAGED: &str = "it is damaged";
        let rest = bytes.strip_prefix(MAGIC).ok_or("it is not an expert profile")?;
        let (&version, rest) = rest.split_first_chunk().ok_or(DAMAGED)?;
        if version != VERSION.to_le_bytes() {
            return Err(format!("it has version {}, and this build reads {VERSION}", u32::from_le_bytes(version)));
        }
        let (&fingerprint, rest) = rest.split_first_chunk().ok_or(DAMAGED)?;
        if fingerprint != self.fingerprint.to_le_bytes() {
            return Err("it belongs to another model".into());
        }
        let (rates, &checksum) = rest.split_last_chunk().ok_or(DAMAGED)?;
        let rates: Vec<f32> = rates.as_chunks().0.iter().map(|&rate| f32::from_le_bytes(rate)).collect();
        let whole = bytes.len() == size && checksum == hash(&bytes[..size - 8]).to_le_bytes();
        if !whole || !rates.iter().all(|rate| rate.is_finite() && rate.is_sign_positive()) {
            return Err(DAMAGED.into());
        }
        Ok(Some(rates))
    }

    pub(crate) fn load(&self) -> Option<Vec<f32>> {
        self.read().unwrap_or_else(|reason| {
            let path = self.path.display();
            tracing::warn!("ignoring the expert profile {path}: {reason}; delete it or name another file");
            None
        })
    }

    /// Replaces the file, unless it is something other than this model's profile.
    pub(crate) fn save(&self, rates: &[f32]) -> Result<()> {
        static SAVES: AtomicUsize = AtomicUsize::new(0);
        let path = self.path.display();
        if let Err(reason) = self.read() {
            tracing::warn!("the experts' usage is not saved, and {path} is left as it is: {reason}");
            return Ok(());
        }
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &self.fingerprint.to_le_bytes()].concat();
        bytes.extend(rates.iter().flat_map(|rate| rate.to_le_bytes()));
        bytes.extend(hash(&bytes).to_le_bytes());
        let unique = format!("{}-{}.part", std::process::id(), SAVES.fetch_add(1, Ordering::Relaxed));
        let partial = self.path.with_added_extension(unique);
        let written = File::create(&partial).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()));
        written.and_then(|()| fs::rename(&partial, &self.path)).map_err(|source| {
            fs::remove_file(&partial).ok();
            Error::Io { what: format!("writing the expert profile {path}"), source }
        })
    }
}
