//! Any history of steps, prompts, promotions and resizes gives every expert its own bytes.

use crate::device::Device;
use crate::model::Model;
use proptest::collection::vec;
use proptest::prelude::*;
use std::rc::Rc;
use strata_experts::{Split, StoreOptions};
use strata_gguf::WeightType::{F16, Q4_0, Q8_0};
use strata_ops::BatchKind::{Decode, Prompt};

const PER_LAYER: usize = 8;
const MOST_USED: usize = 5;

thread_local! {
    /// Not a static, which would never be dropped and so would leave its files behind.
    static MODELS: [Rc<Model>; 4] = [&[Q8_0][..], &[Q4_0; 3], &[Q4_0, F16, Q4_0, Q4_0], &[Q8_0, Q4_0, F16, Q8_0, Q4_0]]
        .map(|types| Rc::new(Model::new(types, PER_LAYER)));
}

#[derive(Clone, Debug)]
enum Event {
    Decode { layer: usize, used: Vec<usize> },
    Promote(usize),
    Promoted,
    Resize(f64),
    Prompt { wave: usize },
    AbandonedPrompt,
    NotePrompt { layer: usize, counts: Vec<u32> },
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        12 => (0..60usize, vec(0..PER_LAYER, 0..=MOST_USED)).prop_map(|(layer, used)| Event::Decode { layer, used }),
        2 => (0..6usize).prop_map(Event::Promote),
        2 => Just(Event::Promoted),
        2 => part().prop_map(Event::Resize),
        1 => (1..8usize).prop_map(|wave| Event::Prompt { wave }),
        1 => Just(Event::AbandonedPrompt),
        1 => (0..60usize, vec(0..50u32, PER_LAYER)).prop_map(|(layer, counts)| Event::NotePrompt { layer, counts }),
    ]
}

/// A number from 0 to 1, and often one of the two.
fn part() -> impl Strategy<Value = f64> {
    (-0.2..1.2f64).prop_map(|part| part.clamp(0.0, 1.0))
}

fn between(least: usize, most: usize, part: f64) -> usize {
    least + ((most - least) as f64 * part).round() as usize
}

/// Plays events on a device whose VRAM never has fewer than `least_vram` slots. Returns the bytes read from disk.
fn play(model: &Model, slots: [usize; 3], pinned: f64, share: f64, events: &[Event]) -> u64 {
    let [least_vram, vram_slots, ram_slots] = slots;
    let options = StoreOptions { ram_slots, vram_slots, ring_slots: MOST_USED, ..Default::default() };
    let (mut device, mut split) = (Device::new(model, &options, pinned), Split::fixed(share));
    let layers = model.table.layers.len();
    device.audit();
    for event in events {
        match event {
            Event::Decode { layer, used } => drop(device.decode(layer % layers, used, &mut split).unwrap()),
            Event::Promote(max) => device.promote(*max),
            Event::Promoted => device.finish_promotions(),
            Event::Resize(part) => device.resize(between(least_vram, model.table.total(), *part)),
            Event::Prompt { wave } => {
                device.store.end_stream();
                device.prompt(*wave).unwrap();
            }
            Event::AbandonedPrompt => {
                let absent: Vec<_> = model.ids().filter(|id| !device.table.contains_key(id)).collect();
                device.store.stream(&absent).unwrap();
            }
            Event::NotePrompt { layer, counts } => device.store.note_prompt(layer % layers, counts).unwrap(),
        }
        device.audit();
    }
    device.store.counters().disk_bytes
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_device_that_obeys_always_has_the_right_bytes(
        model in 0..4usize, vram in part(), ram in part(), pinned in part(), share in part(), events in vec(event(), 0..80),
    ) {
        let model = &MODELS.with(|models| models[model].clone());
        let [vram, ram] = [vram, ram].map(|part| between(0, model.table.total(), part));
        play(model, [0, vram, ram], pinned, share, &events);
    }

    #[test]
    fn nothing_is_read_from_disk_when_the_tiers_hold_all_and_two_slots_a_layer(
        model in 0..4usize, least in part(), vram in part(), share in part(), events in vec(event(), 0..120),
    ) {
        let model = &MODELS.with(|models| models[model].clone());
        let (total, layers) = (model.table.total(), model.table.layers.len());
        let least = between(0, total, least);
        let slots = [least, between(least, total, vram), total - least + 2 * layers];
        prop_assert_eq!(play(model, slots, 1.0, share, &events), 0);
    }

    #[test]
    fn acquiring_shows_each_expert_once_at_any_cap(
        model in 0..4usize, ram in part(), calls in vec((0..60usize, vec(0..PER_LAYER, 0..12), any::<bool>()), 0..20),
    ) {
        let model = &MODELS.with(|models| models[model].clone());
        let layers = model.table.layers.len();
        let mut store = model.in_ram(between(layers, model.table.total(), ram));
        for (layer, experts, decode) in calls {
            model.acquire(&mut store, layer % layers, &experts, if decode { Decode } else { Prompt });
        }
    }
}
