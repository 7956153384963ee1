//! The RAM and disk tiers, as a backend without a device sees them.

use crate::model::Model;
use strata_experts::{Store, StoreOptions, overhead_bytes};
use strata_gguf::WeightType::{self, Q4_0, Q8_0};
use strata_ops::BatchKind::{Decode, Prompt};
use strata_ops::experts::ExpertTable;

#[test]
fn a_model_without_experts_takes_nothing() {
    let table = ExpertTable::default();
    let options = StoreOptions { ram_slots: 9, vram_slots: 9, ring_slots: 9, ..Default::default() };
    let mut store = Store::open(&table, &options).unwrap();
    assert_eq!((store.host_memory().1, overhead_bytes(&table, &options)), (0, 0));
    assert_eq!((store.promotions(4), store.resize_vram(3).unwrap()), (vec![], vec![]));
    assert_eq!(store.counters(), Default::default());
}

#[test]
fn every_type_comes_whole_from_ram_and_from_disk() {
    let model = Model::with(WeightType::ALL, 3, [256, 21], 1);
    for cap in [1, 3] {
        let mut store = model.in_ram(cap * WeightType::ALL.len());
        for layer in 0..WeightType::ALL.len() {
            model.acquire(&mut store, layer, &[0, 1, 2], Decode);
        }
        assert_eq!(store.counters().disk_bytes == 0, cap == 3);
    }
}

#[test]
fn an_expert_of_many_pieces_comes_after_those_at_hand_and_is_counted() {
    let model = Model::with(&[Q8_0], 4, [1024, 601], 1);
    let mut store = model.in_ram(3);
    let waves = model.acquire(&mut store, 0, &[3, 1, 0], Decode);
    assert_eq!(waves[0][..2], [0, 1]);
    let counters = store.counters();
    assert_eq!((counters.lookups, counters.hits, counters.replacements, counters.ram_slots), (3, 2, 1, 3));
    assert_eq!(counters.disk_bytes as usize, 3 * 601 * Q8_0.row_bytes(1024));
    assert!(!counters.disk_time.is_zero());
}

#[test]
#[cfg_attr(windows, ignore = "a mapped file cannot be cut short")]
fn a_short_read_is_an_error_and_spoils_no_slot() {
    let model = Model::new(&[Q8_0; 2], 8);
    let mut store = model.in_ram(4);
    let all: Vec<usize> = (0..8).collect();
    for kind in [Decode, Prompt].repeat(4) {
        let visit = || store.acquire(1, &all, kind, |wave| assert!(wave.iter().all(|&(index, _)| index != 7)));
        let error = model.while_truncated(visit).unwrap_err().to_string();
        assert!(error.contains("expert 7 of layer 1") && error.contains("cut short"), "{error}");
        assert!(error.contains(model.last_shard().to_str().unwrap()), "{error}");
    }
    assert!(model.acquire(&mut store, 1, &all, Decode).len() >= 2);
    let options = StoreOptions { ram_slots: 16, threads: 3, ..Default::default() };
    assert!(model.while_truncated(|| Store::open(&model.table, &options)).is_err());
}

#[test]
fn wrong_requests_are_refused() {
    let model = Model::new(&[Q8_0, Q4_0], 4);
    let mut store = model.in_ram(1);
    let mut refusal =
        |layer, index| store.acquire(layer, &[index], Decode, |_| panic!("a wave")).unwrap_err().to_string();
    assert!(refusal(0, 4).contains("no expert 4 in layer 0"));
    assert!(refusal(2, 0).contains("no expert 0 in layer 2"));
    assert!(refusal(1, 0).contains("one for each layer"));
    assert!(store.note_prompt(0, &[1; 5]).is_err() && store.note_prompt(2, &[1; 4]).is_err());
}

#[test]
fn a_table_whose_matrices_overlap_or_leave_their_slot_is_refused() {
    let model = Model::new(&[Q8_0], 2);
    let (mut overlapping, mut short) = (model.table.clone(), model.table.clone());
    overlapping.layers[0].offsets[1] -= 256;
    short.layers[0].bytes -= 256;
    for table in [overlapping, short] {
        let error = Store::open(&table, &StoreOptions::default()).err().unwrap();
        assert!(error.to_string().contains("do not fit a slot"), "{error}");
    }
}

#[test]
fn one_pool_serves_all_layers_and_a_prompt_does_not_flush_it() {
    let model = Model::new(&[Q4_0; 4], 32);
    let mut store = model.in_ram(24);
    let favourites: Vec<usize> = (14..32).collect();
    let step_misses = |store: &mut Store| {
        let before = store.counters().hits;
        model.acquire(store, 2, &favourites, Decode);
        favourites.len() as u64 - (store.counters().hits - before)
    };
    assert_eq!((0..40).map(|_| step_misses(&mut store)).sum::<u64>(), 18);
    for layer in (0..4).cycle().take(12) {
        model.acquire(&mut store, layer, &(0..32).collect::<Vec<_>>(), Prompt);
        store.note_prompt(layer, &[32; 32]).unwrap();
    }
    assert_eq!(step_misses(&mut store), 0);
}
