//! The expert profile.

use crate::model::Model;
use std::fs;
use std::path::Path;
use strata_experts::{Split, Store, StoreOptions};
use strata_gguf::WeightType::Q4_0;
use strata_ops::Result;

fn open(model: &Model, path: &Path) -> Result<Store> {
    let profile = Some(path.to_owned());
    Store::open(&model.table, &StoreOptions { vram_slots: 2, ram_slots: 16, profile, ..Default::default() })
}

/// Opens a store, teaches it two favourites and saves. Says whether it started with them in VRAM.
fn run(model: &Model, path: &Path) -> bool {
    let mut store = open(model, path).unwrap();
    let misses = store.settle(1, &[5, 6], &mut Split::fixed(0.0)).unwrap();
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
        files.push(good.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect());
    }
    for bytes in files {
        fs::write(&path, &bytes).unwrap();
        assert!(!run(&model, &path));
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
    assert!(!run(&model, model.folder.path()));
}

#[test]
fn a_missing_folder_is_refused_at_load() {
    let model = Model::new(&[Q4_0; 2], 8);
    let error = open(&model, &model.folder.path().join("absent/usage")).err().unwrap();
    assert!(error.to_string().contains("create the folder"), "{error}");
}
