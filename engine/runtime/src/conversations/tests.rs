//! Parked files that are sound by their checksums, which no edit of their bytes gives.

use super::*;
use strata_ops::kv::{KvFormat, PageLayout};
use strata_ops::{CacheSpec, Decays, Limits, Program, Progress, Segment, StateSpec};

#[test]
fn a_file_whose_state_the_backend_refuses_is_dropped() {
    // The state takes more than one record.
    let states = vec![StateSpec { key_heads: 1, value_heads: 72, decays: Decays::ByHead }];
    let program = Program { caches: vec![CacheSpec::full(1, 64)], states, ..Program::default() };
    let kv = KvFormat::default();
    let limits = Limits { sequences: 1, context: 128, kv, kv_pages: 2, chunk: 64, span: 64, decode_rows: 1 };
    let isa = strata_cpu::Isa::detect().unwrap();
    let options = strata_cpu::Options { threads: 1, isa, ram_slots: 0, kv_whole: false, expert_profile: None };
    let mut backend = strata_cpu::open(&program, &limits, &options).unwrap();
    let (page_bytes, empty) = (PageLayout::new(&program, kv).bytes, backend.save_state(0).unwrap());
    // The CPU's state has a tag of eight bytes, then its progress.
    let after = |rows| {
        let (mut progress, mut state) = (Progress::default(), empty.clone());
        progress.advance(&Segment { slot: 0, position: 0, rows, tentative: 0 }).unwrap();
        state[8..][..Progress::BYTES].copy_from_slice(&progress.to_bytes());
        state.iter_mut().enumerate().skip(8 + Progress::BYTES).for_each(|(at, byte)| *byte = (at % 251) as u8);
        state
    };
    // Where a request starts, the files that are left, and whether the backend has the state.
    let mut resume = |state: &[u8]| {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = Disk::open(folder.path(), ("", 0), 1 << 30, page_bytes).unwrap();
        let checkpoints = vec![Checkpoint { position: 64, state: Arc::new(state.into()) }];
        let history = History { tokens: vec![1; 64], prompt: 64 };
        disk.send(Leaving::Ram(Parked { history, checkpoints, pages: vec![0; page_bytes] }));
        let mut conversations = Conversations::new(1, 0, page_bytes, true, Some(disk));
        conversations.write_all(&mut *backend);
        let restore = conversations.begin(Some(vec![1; 70]));
        let start = conversations.complete(&mut *backend, restore).unwrap();
        (start.position, std::fs::read_dir(folder.path()).unwrap().count(), backend.save_state(0).unwrap() == state)
    };
    let sound = after(64);
    assert_eq!(resume(&sound), (64, 1, true));
    assert_eq!(resume(&sound[..sound.len() - 1]), (0, 0, false));
    assert_eq!(resume(&after(63)), (0, 0, false));
}
