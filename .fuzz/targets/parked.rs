//! A parked conversation is taken up or dropped, whatever its records hold, and no request fails for it.
//!
//! An input describes a file, edits of its records, and prompts. The checksums are right, whatever the edits.

#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use std::cell::RefCell;
use strata_fuzz::{parts, preset, seed, write};
use strata_runtime::Token;
use strata_runtime::fuzzing::{PAGE_CELLS, Parking};

thread_local! {
    /// A model with recurrent state, and one without.
    static MODELS: RefCell<[Parking; 2]> = RefCell::new(["lfm2moe", "llama"].map(load));
}

fn load(architecture: &str) -> Parking {
    let folder = tempfile::tempdir().unwrap();
    Parking::new(&write(folder.path(), &parts(&preset(architecture))).unwrap())
}

fn words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn records(input: &mut Unstructured, model: &Parking) -> Result<Vec<Vec<u8>>> {
    let [tokens, prompt, count] = input.arbitrary::<[u8; 3]>()?.map(u64::from);
    let (mut index, mut states) = (Vec::new(), Vec::new());
    for _ in 0..count % 4 {
        let (position, growth): (u8, i8) = input.arbitrary()?;
        let mut state = model.state.clone();
        state.resize(state.len().saturating_add_signed((growth / 16).into()), 0);
        index.extend([position.into(), state.len() as u64]);
        states.push(state);
    }
    let header = words([u64::from_le_bytes(*b"STRATAKV"), 1, tokens, prompt, count % 4]);
    let pages = vec![vec![0; model.page_bytes]; (tokens as usize).div_ceil(PAGE_CELLS)];
    let mut records = [vec![header, words(index.into_iter().chain(0..tokens))], states, pages].concat();
    for _ in 0..input.int_in_range(0..=4)? {
        let (record, word, value): (u8, u8, u64) = input.arbitrary()?;
        let (count, at) = (records.len(), 8 * usize::from(word));
        let record = &mut records[usize::from(record) % count];
        match record.get_mut(at..at + 8) {
            Some(word) => word.copy_from_slice(&value.to_le_bytes()),
            None => record.resize(usize::from(value as u8), 0),
        }
    }
    Ok(records)
}

fn check(input: &mut Unstructured, models: &mut [Parking]) -> Result<()> {
    let model = &mut models[input.choose_index(2)?];
    let (budget, prompts): (u8, [[u8; 2]; 3]) = input.arbitrary()?;
    // Each starts as the file's tokens do, and then goes its own way.
    let prompts = prompts.map(|prompt| prompt.map(Token::from)).map(|[same, own]| (0..same).chain(500..=500 + own));
    let (folder, records) = (tempfile::tempdir().unwrap(), records(input, model)?);
    model.resume(folder.path(), &records, usize::from(budget) << 14, &prompts.map(Vec::from_iter));
    Ok(())
}

/// For each model, three prompts and a sound file of 130 tokens.
fn seeds() -> [Vec<u8>; 2] {
    let prompts = [9, 140, 5, 70, 0, 0, 80];
    [[&[0], &prompts[..], &[130, 128, 2, 64, 0, 130, 0]].concat(), [&[1], &prompts[..], &[130, 128, 0]].concat()]
}

fuzz_target!(init: seed("parked", seeds()), |input: &[u8]| {
    let _ = MODELS.with_borrow_mut(|models| check(&mut Unstructured::new(input), models));
});
