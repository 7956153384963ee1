//! Which orders a device gets.

use crate::device::Device;
use crate::model::Model;
use strata_experts::{Action, Split, StoreOptions};
use strata_gguf::WeightType::{Q4_0, Q8_0};
use strata_ops::experts::ExpertId;

fn device(model: &Model, vram_slots: usize, ram_slots: usize) -> Device<'_> {
    Device::new(model, &StoreOptions { vram_slots, ram_slots, ring_slots: 4, ..Default::default() }, 1.0)
}

fn resident(device: &Device, layer: usize) -> Vec<usize> {
    let mut indexes: Vec<usize> = device.table.keys().filter(|id| id.layer == layer).map(|id| id.index).collect();
    indexes.sort_unstable();
    indexes
}

#[test]
fn at_load_vram_is_spread_evenly_and_ram_holds_the_rest_first() {
    let model = Model::new(&[Q4_0, Q8_0, Q4_0], 8);
    let device = device(&model, 9, 18);
    for id in model.ids() {
        assert_eq!(device.store.vram_slot(id).is_some(), id.index < 3);
        assert_eq!(device.store.host_offset(id).is_some(), id.index >= 2);
    }
    let whole = Device::new(&model, &StoreOptions { vram_slots: 24, ..Default::default() }, 1.0);
    assert_eq!((whole.table.len(), whole.store.host_memory().1), (24, 0));
}

#[test]
fn the_hottest_misses_are_admitted_and_the_coldest_go_to_the_cpu() {
    let model = Model::new(&[Q4_0], 8);
    let mut device = device(&model, 2, 6);
    device.store.note_prompt(0, &[0, 0, 0, 0, 1, 30, 10, 20]).unwrap();
    let misses = device.decode(0, &[0, 4, 5, 6, 7], &mut Split::fixed(0.5)).unwrap();
    let admit = Action::Admit { slot: 1, evicted: Some(ExpertId { layer: 0, index: 1 }), swap: true };
    let actions: Vec<_> = misses.iter().map(|miss| (miss.index, miss.action)).collect();
    assert_eq!(actions, [(5, admit), (7, Action::InPlace), (6, Action::Cpu), (4, Action::Cpu)]);
    let counters = device.store.counters();
    assert_eq!((counters.lookups, counters.hits, counters.replacements, counters.cpu_experts), (5, 1, 1, 2));
}

#[test]
fn promotions_adapt_the_cache_while_the_cpu_takes_every_miss() {
    let model = Model::new(&[Q4_0], 16);
    for ram_slots in [13, 16] {
        let mut device = device(&model, 4, ram_slots);
        for _ in 0..12 {
            let misses = device.decode(0, &[9, 11, 13, 15], &mut Split::fixed(1.0)).unwrap();
            assert!(misses.iter().all(|miss| miss.action == Action::Cpu));
            device.finish_promotions();
            device.promote(2);
        }
        assert_eq!(resident(&device, 0), [9, 11, 13, 15]);
        assert_eq!((device.store.promotions(4), device.store.counters().disk_bytes), (vec![], 0));
    }
}

#[test]
fn shrinking_keeps_the_hottest_and_returned_slots_fill_first() {
    let model = Model::new(&[Q4_0], 8);
    let (mut device, mut split) = (device(&model, 6, 6), Split::fixed(0.0));
    device.decode(0, &[4, 5], &mut split).unwrap();
    device.resize(2);
    assert_eq!(resident(&device, 0), [4, 5]);
    device.resize(4);
    device.decode(0, &[7], &mut split).unwrap();
    device.promote(8);
    assert!(device.store.resize_vram(2).is_err());
    device.finish_promotions();
    assert_eq!((device.table.len(), device.store.counters().replacements), (4, 0));
    assert_eq!(device.store.counters().disk_bytes, 0);
}

#[test]
#[cfg_attr(windows, ignore = "a mapped file cannot be cut short")]
fn failures_leave_the_books_right() {
    let model = Model::new(&[Q8_0], 8);
    for ram_slots in [0, 3] {
        let (mut device, mut split) = (device(&model, 1, ram_slots), Split::fixed(0.0));
        let error = model.while_truncated(|| device.decode(0, &[6, 7], &mut split)).unwrap_err();
        assert!(error.to_string().contains("cut short"), "{error}");
        assert!(model.while_truncated(|| device.prompt(2)).is_err());
        assert!(device.store.next_wave(1).unwrap_err().to_string().contains("no expert is queued"));
        device.audit();
        device.decode(0, &[5, 6, 7], &mut split).unwrap();
        device.prompt(3).unwrap();
        device.audit();
    }
}

#[test]
fn a_ring_that_is_too_small_or_not_released_is_an_error() {
    let model = Model::new(&[Q8_0], 8);
    let mut device = device(&model, 0, 0);
    let error = device.decode(0, &[0, 1, 2, 3, 4], &mut Split::fixed(0.0)).unwrap_err();
    assert!(error.to_string().contains("ring of 4 slots is too small"), "{error}");
    device.store.stream(&model.ids().collect::<Vec<_>>()).unwrap();
    assert_eq!(device.store.next_wave(8).unwrap().len(), 4);
    assert!(device.store.next_wave(8).unwrap_err().to_string().contains("all taken"));
    device.store.release(3);
    assert_eq!(device.store.next_wave(8).unwrap().len(), 3);
}

#[test]
fn a_pool_too_large_to_search_whole_keeps_its_favourites_and_uses_its_last_slot() {
    let model = Model::new(&[Q4_0], 1024);
    let (mut device, mut split) = (device(&model, 400, 1024), Split::fixed(0.0));
    let favourites: Vec<usize> = (724..1024).collect();
    device.decode(0, &favourites, &mut split).unwrap();
    for passer in 400..700 {
        device.decode(0, &[passer], &mut split).unwrap();
        if passer % 8 == 0 {
            assert_eq!(device.decode(0, &favourites, &mut split).unwrap(), []);
        }
    }
    let misses = device.decode(0, &(623..1024).collect::<Vec<_>>(), &mut split).unwrap();
    assert_eq!(misses.iter().filter(|miss| miss.action == Action::InPlace).count(), 1);
}
