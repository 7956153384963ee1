//! Parked files that are sound by their checksums, which no edit of their bytes gives.

use super::*;
use strata_ops::kv::{KvFormat, PageLayout};
use strata_ops::{CacheSpec, Limits, Program};

#[test]
fn a_file_whose_state_the_backend_refuses_is_dropped() {
    let (program, kv) = (Program { caches: vec![CacheSpec::full(1, 64)], ..Program::default() }, KvFormat::default());
    let limits = Limits { sequences: 1, context: 128, kv, kv_pages: 2, chunk: 64, span: 64, decode_rows: 1 };
    let isa = strata_cpu::Isa::detect().unwrap();
    let options = strata_cpu::Options { threads: 1, isa, ram_slots: 0, kv_whole: false, expert_profile: None };
    let mut backend = strata_cpu::open(&program, &limits, &options).unwrap();
    let (page_bytes, sound) = (PageLayout::new(&program, kv).bytes, backend.save_state(0).unwrap());
    // Where a request starts, and the files that are left.
    let mut resume = |state: &[u8]| {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = Disk::open(folder.path(), "", 1 << 20, page_bytes).unwrap();
        let checkpoint = Checkpoint { position: 64, state: Arc::new(state.into()) };
        disk.write(&History { tokens: vec![1; 64], prompt: 64 }, &[checkpoint], &mut |_, _| Ok(()));
        let start = Conversations::new(1, 0, page_bytes, true, Some(disk)).begin(&mut *backend, Some(&[1; 70]));
        (start.unwrap().position, std::fs::read_dir(folder.path()).unwrap().count())
    };
    assert_eq!(resume(&sound), (64, 1));
    assert_eq!(resume(&sound[..sound.len() - 1]), (0, 0));
}
