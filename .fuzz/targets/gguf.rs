//! A model file gives a model and its plans, or is refused as bad input.
//!
//! An input is the start of a file, or else the number of a preset and then edits of it. Edits keep the header sound,
//! and so get further into the architectures than changed bytes do.

#![no_main]

use libfuzzer_sys::fuzz_target;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use strata_fuzz::{parts, preset, seed, write};
use strata_gguf::{Gguf, Metadata, TensorInfo, WeightType};
use strata_runtime::fuzzing;
use strata_text::Tokenizer;

/// Zeros follow a header up to this length, which holds the tensors of any of the presets.
const FILE_BYTES: usize = 32 << 20;

static PRESETS: LazyLock<Vec<Gguf>> = LazyLock::new(|| {
    let hybrids = ["qwen35moe", "qwen35", "qwen4exp", "lfm2moe", "glm5-next", "nemotron_h_moe"];
    let others = ["granitemoe", "llama", "gemma4", "gemma4-e", "gpt-oss", "deepseek2", "deepseek4"];
    hybrids.into_iter().chain(others).map(preset).collect()
});

fn header(preset: &Gguf) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), &parts(preset)).unwrap();
    let (mut file, tensors) = (fs::read(&path).unwrap(), Gguf::open(&path).unwrap().tensors()[0].location().1);
    assert!(file.len() <= FILE_BYTES);
    file.truncate(tensors as usize);
    file
}

fn edit(metadata: &mut Metadata, tensors: &mut Vec<TensorInfo>, [kind, place, item, digits, shift]: [u8; 5]) {
    let keys = metadata.iter().filter(|(key, _)| !key.starts_with("general."));
    let Some((key, old)) = keys.collect::<Vec<_>>().into_iter().cycle().nth(place.into()) else { return };
    let (key, old) = (key.to_owned(), old.clone());
    // Mostly a small number.
    let number = u64::from(digits) << shift.saturating_sub(192);
    let tensor = usize::from(u16::from_le_bytes([place, item])).checked_rem(tensors.len());
    match (kind % 8, tensor) {
        (0, _) => drop(metadata.remove(&key)),
        (1, _) => drop(metadata.set(key, f32::from_le_bytes([0, 0, digits, shift]))),
        (2, _) => {
            let items = old.as_array().map(|array| array.iter().map(|it| it.as_int().unwrap_or(0) as u64).collect());
            let mut items: Vec<u64> = items.unwrap_or_else(|| vec![number; usize::from(item % 16)]);
            match items.get_mut(usize::from(item % 16)) {
                Some(item) => *item = number,
                None => items.truncate(digits.into()),
            }
            metadata.set(key, items);
        }
        // A size changes in the shapes too, so that the file may still agree with itself.
        (3 | 4, _) if let Some(old @ 1..) = old.as_int() => {
            let follows =
                |size: &&mut usize| if kind % 8 == 3 { **size as i64 == old } else { **size as i64 % old == 0 };
            for size in tensors.iter_mut().flat_map(|info| &mut info.shape).filter(follows) {
                *size = (*size / old as usize).saturating_mul(number as usize);
            }
            metadata.set(key, number);
        }
        (5, Some(tensor)) => drop(tensors.remove(tensor)),
        (6, Some(tensor)) => tensors[tensor].ty = WeightType::ALL[usize::from(digits) % WeightType::ALL.len()],
        _ => drop(metadata.set(key, number)),
    }
}

fn write_edited(folder: &Path, preset: &Gguf, edits: &[u8]) -> Option<PathBuf> {
    let (mut metadata, mut tensors) = parts(preset);
    let text: Vec<_> = metadata.iter().map(|(key, _)| key.to_owned()).filter(|key| key.starts_with("token")).collect();
    text.iter().for_each(|key| drop(metadata.remove(key)));
    edits.as_chunks().0.iter().take(16).for_each(|&bytes| edit(&mut metadata, &mut tensors, bytes));
    let values = |info: &TensorInfo| info.shape.iter().fold(1usize, |all, &size| all.saturating_mul(size));
    tensors.iter().all(|info| values(info) <= FILE_BYTES).then_some(())?;
    write(folder, &(metadata, tensors))
}

fn check(path: &Path) {
    if let Err(error) = fuzzing::plan(path) {
        assert!(error.is_bad_input(), "{error}");
    }
}

fuzz_target!(
    init: {
        // Unedited, each must get past its plans. After that, only tensors that may not be zeros are refused.
        let is_zeros = |error: &str| ["tid2eid", "rope_freqs"].iter().any(|name| error.contains(name));
        for preset in &*PRESETS {
            let folder = tempfile::tempdir().unwrap();
            let error = fuzzing::plan(&write_edited(folder.path(), preset, &[]).unwrap()).err();
            assert!(error.as_ref().is_none_or(|error| is_zeros(&error.to_string())), "{error:?}");
        }
        let edited = (0..PRESETS.len() as u8).map(|preset| vec![preset, 7, 0, 0, 64, 0]);
        seed("gguf", PRESETS.iter().map(header).chain(edited));
    },
    |input: &[u8]| {
        let folder = tempfile::tempdir().unwrap();
        if let [preset, edits @ ..] = input
            && let Some(preset) = PRESETS.get(usize::from(*preset))
        {
            if let Some(path) = write_edited(folder.path(), preset, edits) {
                check(&path);
            }
            return;
        }
        let path = folder.path().join("model.gguf");
        fs::write(&path, input).unwrap();
        check(&path);
        File::options().write(true).open(&path).unwrap().set_len(FILE_BYTES as u64).unwrap();
        check(&path);
        if let Ok(Ok(tokenizer)) = Gguf::open(&path).map(|file| Tokenizer::from_gguf(file.metadata())) {
            tokenizer.decode(&tokenizer.encode("It's 12 é\n<|im_end|>"));
        }
    }
);
