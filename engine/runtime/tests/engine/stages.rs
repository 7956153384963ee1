//! Stages on devices of one kind give the logits of one device, wherever the cuts are.

use crate::families::FAMILIES;
use crate::images::{mmproj, png};
use crate::support::*;
use rayon::prelude::*;
use serde_json::{Value, json};
use std::ops::ControlFlow;
use strata_gguf::Rng;
use strata_runtime::{Device, Event, KvFormat, PerStage, Picture, Plan, Token};

pub fn blocks_of(model: &str) -> usize {
    Plan::new(&options(model, json!({}))).unwrap().stages[0].blocks
}

/// `changes`, with the tests' device named once for each number of blocks.
pub fn staged(layers: &[usize], mut changes: Value) -> Value {
    let device = Device::staged(&vec![options("", json!({})).device; layers.len()]).unwrap();
    (changes["device"], changes["layers"]) = (json!(device), json!(PerStage(layers.into())));
    changes
}

/// Cuts after each block, or not, at random.
fn random_layers(rng: &mut Rng, blocks: usize) -> Vec<usize> {
    let mut layers = vec![1];
    (1..blocks).for_each(|_| if rng.below(2) == 0 { layers.push(1) } else { *layers.last_mut().unwrap() += 1 });
    layers
}

/// Three conversations take turns at once. After each turn the engine is started again with other cuts, and finds them
/// on disk. The first has a stage for each block.
#[test]
fn no_cut_changes_a_bit_in_any_family() {
    FAMILIES.into_par_iter().enumerate().for_each(|(seed, family)| {
        let seed = seed as u64;
        let (mut rng, model, folder) = (Rng::new(seed), small(family), tempfile::tempdir().unwrap());
        let (kv, blocks) = (KvFormat::ALL[seed as usize % KvFormat::ALL.len()], blocks_of(&model));
        let one = open(&model, json!({ "kv": kv }));
        let mut conversations = [134, 9, 2].map(|length| prompt(seed + length as u64, length));
        let mut held = 0;
        for layers in [vec![1; blocks], random_layers(&mut rng, blocks), vec![blocks], random_layers(&mut rng, blocks)]
        {
            let mut changes = json!({ "kv": kv, "prefill": 64, "parallel": 3, "spec": 3, "park_dir": folder.path() });
            if rng.below(2) == 0 && one.plan().experts > 0 {
                (changes["cap"], changes["expert_cache"]) = (json!(2), json!(0));
            }
            let ask = |tokens: &Vec<Token>| {
                let mut request = request(tokens, 5);
                // Some drafts are right and some wrong.
                request.sampling = tossing_two(500.0, 20.0, seed);
                request
            };
            let engine = open(&model, staged(&layers, changes));
            let answers = together(&engine, conversations.iter().map(ask).collect());
            let answers: Vec<_> = answers.into_iter().map(Result::unwrap).collect();
            assert_eq!(answers[0].summary.cached_tokens, held, "{family} {layers:?}");
            held = conversations[0].len() + 4;
            for (tokens, answer) in conversations.iter_mut().zip(answers) {
                assert_eq!(bits(&answer), bits(&one.generate(ask(tokens)).unwrap()), "{family} {layers:?}");
                tokens.extend(answer.ids().into_iter().chain(prompt(seed, rng.below(4))));
            }
        }
    });
}

#[test]
fn the_last_stage_drafts_as_one_device_does() {
    for family in ["qwen35moe", "qwen4exp", "deepseek4", "glm5-next"] {
        let model = two_tokens(&small(family)).write();
        let ask = |changes| {
            let mut request = request(&prompt(1, 20), 16);
            request.sampling = tossing_two(500.0, 20.0, 1);
            open(&model.path, changes).generate(request).unwrap()
        };
        let [one, cut] = [json!({ "mtp": 3 }), staged(&[3, 1], json!({ "mtp": 3 }))].map(ask);
        assert_same_with_some_accepted(&cut, &one);
        assert_eq!((cut.summary.drafted, cut.summary.accepted), (one.summary.drafted, one.summary.accepted));
    }
}

#[test]
fn images_and_their_positions_reach_every_stage() {
    let changes = json!({ "mmproj": mmproj("qwen4exp"), "image_max_tokens": 96, "prefill": 64, "mtp": 2 });
    let [one, cut] = [changes.clone(), staged(&[1, 2, 1], changes)].map(|changes| {
        let mut request = request(&prompt(1, 100), 6);
        request.pictures = vec![Picture::new(55, png([160, 96], 0))];
        bits(&open(&small("qwen4exp"), changes).generate(request).unwrap())
    });
    assert_eq!(cut, one);
}

#[test]
fn every_row_of_a_prompt_has_its_logits_and_an_edit_finds_its_checkpoint() {
    let [one, cut] = [json!({}), staged(&[1, 3], json!({ "prefill": 64 }))].map(|changes| {
        let (engine, tokens, mut rows) = (open(MOE, changes), prompt(1, 150), Vec::new());
        engine.logits(&tokens, 148, 60, |_, logits| rows.extend(logits.iter().map(|it| it.to_bits()))).unwrap();
        engine.generate(request(&tokens, 2)).unwrap();
        let edited = engine.generate(request(&[&tokens[..140], &[7; 3]].concat(), 4)).unwrap();
        assert_eq!(edited.summary.cached_tokens, 128);
        (rows, bits(&edited))
    });
    assert!(cut == one);
}

/// Its step may have begun on the earlier stages, and what it leaves must be whole.
#[test]
fn a_request_that_is_cancelled_among_others_can_be_continued() {
    let (one, engine) = (open(MOE, json!({})), open(MOE, staged(&[2, 2], json!({ "parallel": 2 }))));
    let _other = engine.submit(request(&prompt(1, 5), 1000), |_| ControlFlow::Continue(())).unwrap();
    let (tokens, (sender, events)) = (prompt(2, 70), std::sync::mpsc::channel());
    let sink = move |event| sender.send(event).map_or(ControlFlow::Break(()), ControlFlow::Continue);
    let (mut ticket, mut all) = (Some(engine.submit(request(&tokens, 900), sink).unwrap()), tokens);
    for event in events {
        if let Event::Token(token) = event {
            all.push(token.id);
            ticket.take_if(|_| all.len() > 74);
        }
    }
    let next = engine.generate(request(&all, 3)).unwrap();
    assert_eq!((next.summary.cached_tokens, bits(&next)), (all.len() - 1, fresh(&one, &all, 3)));
}

#[test]
fn stages_keep_one_expert_profile() {
    let folder = tempfile::tempdir().unwrap();
    let [one, cut] = [&[4][..], &[1, 3]].map(|layers| {
        let path = folder.path().join(layers.len().to_string());
        for _ in 0..2 {
            let changes = json!({ "expert_profile": path, "expert_cache": 0, "cap": 2 });
            open(MOE, staged(layers, changes)).generate(request(&prompt(1, 20), 1)).unwrap();
        }
        std::fs::read(path).unwrap()
    });
    assert!(cut == one);
}

#[test]
fn cuts_that_cannot_be_are_refused() {
    let refused = |changes| refusal(MOE, changes);
    assert_says(&refused(json!({ "device": "cpu,cpu", "layers": "3,2" })), &["--layers 3,2", "5 blocks", "are 4"]);
    assert_says(&refused(json!({ "device": "cpu,cpu", "layers": "4,0" })), &["--layers is 4,0", "nothing"]);
    assert_says(&refused(json!({ "device": "cpu", "layers": "2,2" })), &["one number for each device"]);
    assert_says(&refused(json!({ "device": "cpu,cpu", "stage_vram_mib": "0,9" })), &["the CPU has no VRAM"]);
    assert_says(&refused(json!({ "device": "cpu,cpu,cpu,cpu,cpu" })), &["5 devices", "4 blocks"]);
    assert_says(&refused(json!({ "device": "cpu,cuda:200" })), &["--device cuda:200 cannot be used"]);
}
