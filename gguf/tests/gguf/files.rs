//! Reading and writing, of sound files and of damaged ones.

use proptest::prelude::*;
use std::fs;
use std::path::{Path, PathBuf};
use strata_gguf::WeightType::*;
use strata_gguf::{Gguf, Metadata, TensorInfo, Writer};
use tempfile::tempdir;

fn metadata() -> Metadata {
    let mut metadata = Metadata::new();
    metadata.set("key.a", "llama").set("key.b", 41u32).set("small", -3i8).set("eps", 1e-6f32).set("flag", true);
    metadata.set("tokens", vec!["", "Ġé", "x"]).set("sections", vec![11i32, 10]).set("mask", vec![true, false]);
    metadata
}

fn table() -> [TensorInfo; 3] {
    [
        TensorInfo::new("blk.0.a", [3], F32),
        TensorInfo::new("blk.0.b", [64, 2], Q8_0),
        TensorInfo::new("c", [32, 1, 2], F16),
    ]
}

fn content(info: &TensorInfo) -> Vec<u8> {
    (0..info.bytes()).map(|i| (i * 7 + info.bytes()) as u8).collect()
}

fn fill(mut writer: Writer) -> PathBuf {
    for info in table() {
        content(&info).chunks(50).for_each(|piece| writer.write(piece).unwrap());
    }
    writer.finish().unwrap()
}

fn sound_file() -> Vec<u8> {
    let dir = tempdir().unwrap();
    fs::read(fill(Writer::create(dir.path().join("m.gguf"), &metadata(), &table()).unwrap())).unwrap()
}

/// The first shard has no tensors, and block 0 lies across the other two.
fn shards(dir: &Path) -> Vec<PathBuf> {
    let table = table();
    let first = fill(Writer::create_split(dir.join("m"), &metadata(), &[&[], &table[..1], &table[1..]]).unwrap());
    Gguf::open(first).unwrap().paths().to_vec()
}

fn assert_tensors(path: &Path) -> Gguf {
    let model = Gguf::open(path).unwrap();
    assert_eq!(model.tensors().iter().map(|tensor| tensor.info()).collect::<Vec<_>>(), table());
    for info in table() {
        let tensor = model.tensor(&info.name).unwrap();
        let (file, offset) = tensor.location();
        assert_eq!(tensor.data(), content(&info));
        assert_eq!(fs::read(file).unwrap()[offset as usize..][..info.bytes()], content(&info));
    }
    model
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let error = Gguf::open(path).unwrap_err();
    let message = error.to_string();
    assert!(error.is_bad_input() && message.contains(cause), "{message}");
    assert!(message.contains(path.parent().unwrap().to_str().unwrap()), "{message}");
}

#[track_caller]
fn assert_bytes_refused(bytes: &[u8], cause: &str) {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("m.gguf"), bytes).unwrap();
    assert_refused(&dir.path().join("m.gguf"), cause);
}

/// The sound file, with `new` written `skip` bytes after the start of `marker`.
fn patched(marker: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = sound_file();
    let at = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap();
    bytes[at + skip..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn what_is_written_is_read() {
    let dir = tempdir().unwrap();
    for alignment in [32u32, 4096] {
        let mut metadata = metadata();
        metadata.set("general.alignment", alignment);
        let model = assert_tensors(&fill(Writer::create(dir.path().join("m.gguf"), &metadata, &table()).unwrap()));
        assert_eq!(model.metadata(), &metadata);
        assert!(model.tensors().iter().all(|tensor| tensor.location().1 % u64::from(alignment) == 0));
    }
}

#[test]
fn getters_convert_or_say_why_not() {
    let metadata = metadata();
    assert_eq!(metadata.string("key.a").unwrap(), "llama");
    assert_eq!(metadata.usize("key.b").unwrap(), 41);
    assert_eq!((metadata.f32("eps").unwrap(), metadata.f32("key.b").unwrap()), (1e-6, 41.0));
    assert_eq!(metadata.strings("tokens").unwrap(), ["", "Ġé", "x"]);
    assert_eq!(metadata.ints("sections").unwrap(), [11, 10]);
    assert_eq!(
        (metadata.optional_bool("flag").unwrap(), metadata.optional_bool("absent").unwrap()),
        (Some(true), None)
    );
    assert!(metadata.usize("absent").unwrap_err().to_string().contains("`absent` is missing"));
    assert!(metadata.optional_usize("small").unwrap_err().to_string().contains("`small` is -3, but must be"));
}

#[test]
fn shards_open_as_one_model_and_merge() {
    let dir = tempdir().unwrap();
    let model = assert_tensors(&shards(dir.path())[0]);
    assert!(model.paths()[2].ends_with("m-00003-of-00003.gguf"));
    assert_tensors(&fill(Writer::create(dir.path().join("merged.gguf"), model.metadata(), &table()).unwrap()));
}

#[test]
#[cfg(unix)]
fn shards_may_be_links() {
    use std::os::unix::fs::symlink;
    let dir = tempdir().unwrap();
    let paths = shards(dir.path());
    for (index, path) in paths.iter().enumerate() {
        fs::rename(path, dir.path().join(format!("blob{index}"))).unwrap();
        symlink(format!("blob{index}"), path).unwrap();
    }
    assert_tensors(&paths[0]);
    symlink(paths[0].file_name().unwrap(), dir.path().join("alias.gguf")).unwrap();
    assert_tensors(&dir.path().join("alias.gguf"));
}

#[test]
fn faulty_sets_of_shards_are_named() {
    let dir = tempdir().unwrap();
    let paths = shards(dir.path());
    assert_refused(&paths[1], "m-00001-of-00003.gguf");
    fs::copy(&paths[0], dir.path().join("renamed.gguf")).unwrap();
    assert_refused(&dir.path().join("renamed.gguf"), "first of 3 shards");
    fs::copy(&paths[1], &paths[2]).unwrap();
    assert_refused(&paths[0], "misnamed or from another set");
    fs::remove_file(&paths[2]).unwrap();
    assert_refused(&paths[0], "shard 3 of 3 is missing");
}

#[test]
fn failed_downloads_are_named() {
    assert_bytes_refused(b"", "empty");
    assert_bytes_refused("\u{feff}\n<!DOCTYPE html><html>".as_bytes(), "HTML page");
    assert_bytes_refused(b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 3\n", "Git LFS pointer");
    assert_bytes_refused(b"{\"error\":\"Invalid credentials\"}", "JSON");
    assert_bytes_refused(b"\x10\0\0\0\0\0\0\0{\"a\":{}}", "safetensors");
    assert_bytes_refused(&[0; 1000], "unfinished download");
    assert_bytes_refused(b"hello", "not a GGUF file");
    let sound = sound_file();
    (1..sound.len()).for_each(|len| assert_bytes_refused(&sound[..len], "cut short"));
    let dir = tempdir().unwrap();
    assert_refused(dir.path(), "folder");
    assert_refused(&dir.path().join("absent.gguf"), "cannot read");
}

#[test]
fn damaged_headers_are_named() {
    let huge = (1u64 << 62).to_le_bytes();
    // After a tensor's name come its dimension count (4 bytes), dimensions (8 each), type (4) and offset (8).
    let cases: [(&str, usize, &[u8], &str); 19] = [
        ("GGUF", 4, &[9], "version 9"),
        ("GGUF", 4, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 8, &huge, "claims"),
        ("key.b", 4, b"a", "`key.a` appears twice"),
        ("key.b", 4, b"\x1b", "unprintable"),
        ("key.b", 5, &[77], "77 is not a value type"),
        ("tokens", 14, &huge, "too large"),
        ("mask", 12, &[0, 0, 0, 4], "67108864 items"),
        ("key.a", 9, &huge, "too large"),
        ("llama", 0, &[0xff], "not UTF-8"),
        ("blk.0.b", 6, b"a", "`blk.0.a` appears twice"),
        ("blk.0.b", 7, &[5], "5 dimensions"),
        ("blk.0.b", 11, &[33], "Q8_0 needs a multiple of 32"),
        ("blk.0.b", 19, &huge, "impossible shape"),
        ("blk.0.b", 19, &[0], "impossible shape"),
        ("blk.0.b", 27, &[43], "F8_E4M3"),
        ("blk.0.b", 27, &[144], "unknown type 144"),
        ("blk.0.b", 31, &[33], "not a multiple of 32"),
        ("blk.0.b", 31, &[0], "overlaps"),
    ];
    for (marker, skip, new, cause) in cases {
        assert_bytes_refused(&patched(marker, skip, new), cause);
    }
}

#[test]
fn an_unfinished_write_leaves_the_old_file_alone() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("m.gguf");
    fs::write(&path, "old").unwrap();
    let mut writer = Writer::create(&path, &metadata(), &table()).unwrap();
    assert!(writer.write(&[0; 13]).is_err());
    writer.write(&[0; 12]).unwrap();
    assert!(writer.finish().unwrap_err().to_string().contains("`blk.0.b` got 0 of its 136 bytes"));
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

proptest! {
    #[test]
    fn any_damage_is_refused_or_stays_in_bounds(edits in prop::collection::vec((0..400usize, any::<u8>()), 1..5)) {
        static SOUND: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(sound_file);
        let (dir, mut bytes) = (tempdir().unwrap(), SOUND.clone());
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        fs::write(dir.path().join("m.gguf"), bytes).unwrap();
        match Gguf::open(dir.path().join("m.gguf")) {
            Ok(model) => prop_assert!(model.tensors().iter().all(|tensor| !tensor.to_f32().is_empty())),
            Err(error) => prop_assert!(error.is_bad_input()),
        }
    }
}

#[test]
fn a_file_that_appears_meanwhile_is_not_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("m.gguf");
    let writer = Writer::create(&path, &metadata(), &table()).unwrap().never_replacing();
    fs::write(&path, "mine").unwrap();
    assert!(writer.finish_sparse().unwrap_err().is_bad_input());
    assert_eq!((fs::read(path).unwrap(), fs::read_dir(dir.path()).unwrap().count()), (b"mine".into(), 1));
}
