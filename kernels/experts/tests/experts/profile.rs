//! The expert profile.

use crate::model::Model;
use std::fs;
use std::path::Path;
use strata_experts::{Split, Store, StoreOptions};
use strata_gguf::WeightType::Q4_0;
use strata_ops::{Error, Result};

/// Where a profile has its version.
const VERSION: std::ops::Range<usize> = 8..12;

fn open(model: &Model, path: &Path) -> Result<Store> {
    let profile = Some(strata_experts::ProfileFile { path: path.to_owned(), earlier_layers: 0 });
    Store::open(&model.table, &StoreOptions { vram_slots: 2, ram_slots: 16, profile, ..Default::default() })
}

/// Opens a store, teaches it two favourites and saves. Says whether it started with them in VRAM.
fn run(model: &Model, path: &Path) -> bool {
    let mut store = open(model, path).unwrap();
    let misses = store.resolve_misses(1, &[5, 6], &mut Split::fixed(0.0)).unwrap();
    store.save_profile().unwrap();
    misses.is_empty()
}

#[test]
fn a_saved_profile_places_the_experts_of_the_next_run() {
    let model = Model::new(&[Q4_0; 2], 8);
    let path = model.folder.path().join("usage");
    assert_eq!([run(&model, &path), run(&model, &path)], [false, true]);
    assert_eq!(fs::read_dir(model.folder.path()).unwrap().count(), 3, "two shards and the profile");
    fs::write(&path, "").unwrap();
    assert_eq!([run(&model, &path), run(&model, &path)], [false, true]);
}

#[test]
fn any_other_file_is_ignored_and_kept() {
    let (model, other) = (Model::new(&[Q4_0; 2], 8), Model::with(&[Q4_0; 2], 8, [32, 19], 2));
    let path = model.folder.path().join("usage");
    run(&other, &path);
    let mut files = vec![fs::read(&path).unwrap(), b"my notes".to_vec()];
    fs::remove_file(&path).unwrap();
    run(&model, &path);
    let good = fs::read(&path).unwrap();
    files.push([&good[..], b"\n"].concat());
    for at in 1..good.len() {
        files.push(good[..at].to_vec());
        if !VERSION.contains(&at) {
            files.push(good.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect());
        }
    }
    for bytes in files {
        fs::write(&path, &bytes).unwrap();
        assert!(!run(&model, &path));
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
    assert!(!run(&model, model.folder.path()));
}

#[test]
fn a_later_version_is_refused_and_kept() {
    let model = Model::new(&[Q4_0; 2], 8);
    let path = model.folder.path().join("usage");
    let running = open(&model, &path).unwrap();
    let later = b"STRATAEP\x02\0\0\0 and whatever it holds";
    fs::write(&path, later).unwrap();
    let refusal = open(&model, &path).err().unwrap();
    assert!(matches!(&refusal, Error::Refused(text) if text.contains("usage cannot be used: it has version 2")));
    running.save_profile().unwrap();
    assert_eq!(fs::read(&path).unwrap(), later);
}

#[test]
fn one_profile_serves_a_model_with_and_without_its_last_layer() {
    let (whole, mut cut) = (Model::new(&[Q4_0; 3], 8), Model::new(&[Q4_0; 3], 8));
    cut.table.layers.pop();
    let path = whole.folder.path().join("usage");
    assert_eq!([run(&cut, &path), run(&whole, &path)], [false, true]);
    let last_layer = || fs::read(&path).unwrap()[16 + 2 * 40..][..40].to_vec();
    let before = last_layer();
    assert!(run(&cut, &path));
    assert_eq!(last_layer(), before);
}

/// Writes a file from the table in `docs/reference/expert-profile.md`, which users' files follow.
#[test]
fn version_1_has_the_documented_bytes() {
    let fnv = |bytes: &[u8]| {
        let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(1_099_511_628_211);
        bytes.iter().fold(14_695_981_039_346_656_037, step).to_le_bytes()
    };
    let model = Model::with(&[Q4_0; 2], 8, [512, 19], 1);
    let mut bytes = b"STRATAEP\x01\0\0\0\x08\0\0\0".to_vec();
    for (layer, rates) in model.table.layers.iter().zip([[0f32; 8], [0.0, 0.0, 0.0, 0.0, 0.0, 0.5, 0.25, 0.0]]) {
        bytes.extend(fnv(&layer.stacks[0].tensor.data()[..4096]));
        bytes.extend(rates.map(f32::to_le_bytes).as_flattened());
    }
    bytes.extend(fnv(&bytes));
    let path = model.folder.path().join("usage");
    fs::write(&path, &bytes).unwrap();
    open(&model, &path).unwrap().save_profile().unwrap();
    assert_eq!(fs::read(&path).unwrap(), bytes);
    assert!(run(&model, &path));
}

#[test]
fn a_missing_folder_is_refused_at_load() {
    let model = Model::new(&[Q4_0; 2], 8);
    let error = open(&model, &model.folder.path().join("absent/usage")).err().unwrap();
    assert!(error.to_string().contains("create the folder"), "{error}");
}
