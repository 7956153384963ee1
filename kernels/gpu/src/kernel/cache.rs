//! Keeps compiled kernels on disk.

use std::io::Write;
use std::path::Path;
use strata_ops::Result;
use xxhash_rust::xxh3::xxh3_128;

/// Whether compiled kernels are kept in Strata's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum KernelCache {
    On,
    Off,
}

impl KernelCache {
    /// The kept image of this name, or else a new one. The name must depend on all that the image does.
    pub fn get_or_build(self, name: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if self == Self::Off {
            return build();
        }
        let path = strata_system::cache_folder().join("kernels").join(name);
        if let Some(image) = read_cached(&path) {
            return Ok(image);
        }
        let image = build()?;
        if let Err(error) = write_cached(&path, &image) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| tracing::warn!("kernels will be compiled at each start: {}: {error}", path.display()));
        }
        Ok(image)
    }
}

/// A cached file is the image and then its hash. A damaged one counts as absent, and is written anew.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let digest = image.split_off(image.len().checked_sub(size_of::<u128>())?);
    (xxh3_128(&image).to_le_bytes()[..] == digest[..]).then_some(image)
}

fn write_cached(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the path has a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &xxh3_128(image).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_image_counts_as_absent() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/image");
        write_cached(&path, b"an image").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"an image");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[1..], &whole[..whole.len() - 1], &[]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
