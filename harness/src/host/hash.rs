//! SHA-256 of bytes, tokens and files. A file's hash is remembered for as long as the file is not touched.

use super::files;
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const PIECE: u64 = 64 << 20;
const LARGEST_HASHED_WHOLE: u64 = 4 << 30;

pub fn of_bytes(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The first 48 bits of the hash of some words.
pub fn short(words: impl IntoIterator<Item = u32>) -> String {
    hex::encode(&Sha256::digest(words.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>())[..6])
}

fn feed(hasher: &mut Sha256, path: &Path, start: u64, length: u64) -> Result<()> {
    let mut read = || -> std::io::Result<()> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(start))?;
        let (mut part, mut buffer) = (file.take(length), vec![0; 1 << 20]);
        while let count @ 1.. = part.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        Ok(())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A text that changes whenever one of the files is written or replaced.
pub fn stamp(paths: &[PathBuf]) -> Result<String> {
    let stamp = |path: &PathBuf| {
        let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        // A copy can keep the size and the time of modification, but not the time of the last change.
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let changed = metadata.created().ok();
        Ok((path.canonicalize()?, metadata.len(), metadata.modified()?, changed))
    };
    Ok(format!("{:?}", paths.iter().map(stamp).collect::<Result<Vec<_>>>()?))
}

fn remembered(method: &str, paths: &[PathBuf], compute: impl FnOnce() -> Result<String>) -> Result<String> {
    let note = files::cache().join("digests").join(of_bytes(format!("{method} {}", stamp(paths)?).as_bytes()));
    if let Some(digest) = std::fs::read_to_string(&note).ok().filter(|digest| digest.len() == 64) {
        return Ok(digest);
    }
    let digest = compute()?;
    // A cache that cannot be written only costs time.
    files::write(&note, &digest).ok();
    Ok(digest)
}

/// The SHA-256 of the files, one after another.
pub fn of_files(paths: &[PathBuf]) -> Result<String> {
    remembered("whole", paths, || {
        let mut hasher = Sha256::new();
        paths.iter().try_for_each(|path| feed(&mut hasher, path, 0, u64::MAX))?;
        Ok(hex::encode(hasher.finalize()))
    })
}

/// `sha256:` and the hash of the files. Above 4 GiB it is `sha256-64m:` and the hash of the hashes of their 64 MiB
/// pieces, which every core can work on.
pub fn identity(paths: &[PathBuf], bytes: u64) -> Result<String> {
    if bytes <= LARGEST_HASHED_WHOLE {
        return Ok(format!("sha256:{}", of_files(paths)?));
    }
    Ok(format!("sha256-64m:{}", remembered("pieces", paths, || of_pieces(paths, PIECE))?))
}

fn of_pieces(paths: &[PathBuf], piece: u64) -> Result<String> {
    let mut pieces = Vec::new();
    for path in paths {
        pieces.extend((0..path.metadata()?.len().div_ceil(piece)).map(|index| (path, index * piece)));
    }
    let share = pieces.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(1);
    let hash = |&(path, start): &(&PathBuf, u64)| {
        let mut hasher = Sha256::new();
        feed(&mut hasher, path, start, piece).map(|()| hasher.finalize().to_vec())
    };
    let hashes = std::thread::scope(|scope| {
        let spawn = |share: &'_ [_]| {
            scope.spawn({
                let share = share.to_vec();
                move || share.iter().map(hash).collect::<Vec<_>>()
            })
        };
        let threads: Vec<_> = pieces.chunks(share).map(spawn).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("hashing does not panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(of_bytes(&hashes.concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_hashed_in_order() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let bytes: Vec<u8> = (0..250).collect();
        std::fs::write(&file, &bytes).unwrap();
        let expected: Vec<u8> = bytes.chunks(16).flat_map(Sha256::digest).collect();
        assert_eq!(of_pieces(&[file.path().to_owned()], 16).unwrap(), of_bytes(&expected));
    }
}
