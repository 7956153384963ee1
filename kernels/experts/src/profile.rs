//! The file that carries the experts' usage from one run to the next. `docs/reference/expert-profile.md` gives its bytes.
//!
//! Each layer has a record of its own, so that one file serves a model with and without its last layer, the MTP block.

use crate::source::Source;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_ops::experts::ExpertTable;
use strata_ops::{Error, Result};

/// Every version starts with this, and then its number.
const MAGIC: &[u8; 8] = b"STRATAEP";
const VERSION: u32 = 1;

/// No more of a file is read: the rates of four million experts.
const MOST_BYTES: u64 = 16 << 20;

/// The bytes of a layer that its fingerprint covers, to tell two models of one shape apart.
const SAMPLE_BYTES: usize = 4096;

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The usage of one layer.
struct Record {
    fingerprint: u64,
    rates: Vec<f32>,
}

/// Why a file is of no use.
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("it is not a file")]
    NotAFile,
    #[error("it cannot be read ({0})")]
    Unreadable(#[from] io::Error),
    #[error("it is not an expert profile")]
    NotAProfile,
    #[error("it has version {0}, and this build of Strata reads version {VERSION}")]
    Later(u32),
    #[error("it is damaged")]
    Damaged,
    #[error("it belongs to another model")]
    OtherModel,
}

fn encode(per_layer: usize, records: &[Record]) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &(per_layer as u32).to_le_bytes()].concat();
    for Record { fingerprint, rates } in records {
        bytes.extend(fingerprint.to_le_bytes());
        bytes.extend(rates.iter().flat_map(|rate| rate.to_le_bytes()));
    }
    bytes.extend(hash(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> std::result::Result<Vec<Record>, Unusable> {
    let rest = bytes.strip_prefix(MAGIC).ok_or(Unusable::NotAProfile)?;
    let (&version, rest) = rest.split_first_chunk().ok_or(Unusable::Damaged)?;
    match u32::from_le_bytes(version) {
        VERSION => decode_records(bytes, rest).ok_or(Unusable::Damaged),
        0 => Err(Unusable::Damaged),
        later => Err(Unusable::Later(later)),
    }
}

/// Reads the `rest` of a file, which follows its version.
fn decode_records(file: &[u8], rest: &[u8]) -> Option<Vec<Record>> {
    let (&per_layer, rest) = rest.split_first_chunk()?;
    let (mut rest, &checksum) = rest.split_last_chunk::<8>()?;
    if checksum != hash(&file[..file.len() - checksum.len()]).to_le_bytes() {
        return None;
    }
    let (mut records, rate_bytes) = (Vec::new(), (u32::from_le_bytes(per_layer) as usize).checked_mul(4)?);
    while !rest.is_empty() {
        let fingerprint = u64::from_le_bytes(*rest.split_off(..8)?.as_array()?);
        let rates = rest.split_off(..rate_bytes)?.as_chunks().0.iter().map(|&rate| f32::from_le_bytes(rate));
        let rates = rates.map(|rate| (rate.is_finite() && rate.is_sign_positive()).then_some(rate));
        records.push(Record { fingerprint, rates: rates.collect::<Option<_>>()? });
    }
    Some(records)
}

/// Where a store keeps its experts' usage.
#[derive(Clone, Debug)]
pub struct ProfileFile {
    /// The file.
    pub path: PathBuf,
    /// How many of the model's layers of experts come before the store's. Theirs must be saved first.
    pub earlier_layers: usize,
}

pub(crate) struct Profile {
    path: PathBuf,
    earlier_layers: usize,
    /// One for each layer.
    fingerprints: Vec<u64>,
    per_layer: usize,
}

impl Profile {
    pub(crate) fn new(file: &ProfileFile, table: &ExpertTable, source: &Source) -> Result<Self> {
        let ProfileFile { ref path, earlier_layers } = *file;
        if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
            let (path, folder) = (path.display(), folder.display());
            return Err(Error::Refused(format!(
                "the expert profile {path} cannot be kept: create the folder {folder}"
            )));
        }
        // A link is followed, so that saving does not replace it.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let fingerprints = (0..table.layers.len()).map(|layer| Ok(hash(&source.first_bytes(layer, SAMPLE_BYTES)?)));
        Ok(Self {
            path,
            earlier_layers,
            fingerprints: fingerprints.collect::<Result<_>>()?,
            per_layer: table.per_layer,
        })
    }

    /// The file's records, which may be fewer or more than the layers. An absent or empty file has none.
    fn read(&self) -> std::result::Result<Vec<Record>, Unusable> {
        let mut bytes = Vec::new();
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Ok(metadata) if !metadata.is_file() => return Err(Unusable::NotAFile),
            _ => _ = File::open(&self.path)?.take(MOST_BYTES).read_to_end(&mut bytes)?,
        }
        let records = if bytes.is_empty() { Vec::new() } else { decode(&bytes)? };
        let ours = |(record, &layer): (&Record, _)| (record.fingerprint, record.rates.len()) == (layer, self.per_layer);
        if records.iter().skip(self.earlier_layers).zip(&self.fingerprints).all(ours) {
            Ok(records)
        } else {
            Err(Unusable::OtherModel)
        }
    }

    /// The saved rates, layer after layer, for as many layers as the file has.
    pub(crate) fn load(&self) -> Result<Vec<f32>> {
        let path = self.path.display();
        match self.read() {
            Ok(records) => Ok(records.into_iter().skip(self.earlier_layers).flat_map(|record| record.rates).collect()),
            Err(reason @ Unusable::Later(_)) => Err(Error::Refused(format!(
                "the expert profile {path} cannot be used: {reason}; update Strata or name another file"
            ))),
            Err(reason) => {
                tracing::warn!("ignoring the expert profile {path}: {reason}; delete it or name another file");
                Ok(Vec::new())
            }
        }
    }

    /// Replaces the file, unless it is something other than this model's profile. Its records of other layers stay.
    pub(crate) fn save(&self, rates: &[f32]) -> Result<()> {
        let path = self.path.display();
        let mut records = match self.read() {
            // The store of the earlier layers has said why they are missing.
            Ok(records) if records.len() < self.earlier_layers => return Ok(()),
            Ok(records) => records,
            Err(reason) => {
                tracing::warn!("the experts' usage is not saved, and {path} is left as it is: {reason}");
                return Ok(());
            }
        };
        let record = |(&fingerprint, rates): (_, &[f32])| Record { fingerprint, rates: rates.to_vec() };
        let own = self.earlier_layers..records.len().min(self.earlier_layers + self.fingerprints.len());
        records.splice(own, self.fingerprints.iter().zip(rates.chunks(self.per_layer)).map(record));
        replace(&self.path, &encode(self.per_layer, &records))
            .map_err(|source| Error::Io { what: format!("writing the expert profile {path}"), source })
    }
}

/// Gives a file new contents at once, or leaves it as it was.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    static SAVES: AtomicUsize = AtomicUsize::new(0);
    let partial =
        path.with_added_extension(format!("{}-{}.part", std::process::id(), SAVES.fetch_add(1, Ordering::Relaxed)));
    let written = File::create(&partial).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| _ = fs::remove_file(&partial))
}
