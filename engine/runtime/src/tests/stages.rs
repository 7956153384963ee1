//! Stages on test devices, each of which knows only its own memory.

use crate::devices::Found;
use crate::files::Files;
use crate::plan::{Layout, Machine};
use crate::{Auto, Device, Engine, Error, ExpertCache, Options, Percent, Request, Token, backend};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_gpu::Device as _;
use strata_ops::{Batch, BatchKind, Segment};
use strata_test_device::{Lateness, TestDevice, Traits};

/// With a quarter of the experts in VRAM, and drafts.
fn options(device: &str) -> Options {
    let mut options = super::options("synth:qwen35moe-small:q8_0");
    (options.device, options.max_context, options.prefill) = (device.parse().unwrap(), 256.into(), 64.into());
    options.expert_cache = ExpertCache::Share(Percent(25.0)).into();
    options
}

fn found(cards: &[Arc<TestDevice>]) -> Found {
    (0..).zip(cards).map(|(index, card)| (Device::CudaAt(index), Ok(card.clone() as _))).collect()
}

fn prompt(length: u32) -> Vec<Token> {
    (0..length).map(|index| 37 * index % 1000).collect()
}

/// The tokens reused, and the hash of each new token's logits. The new tokens join the conversation.
fn answer(engine: &Engine, conversation: &mut Vec<Token>) -> crate::Result<(usize, Vec<u64>)> {
    let mut request = Request::new(conversation.clone(), 4);
    (request.digests, request.ignore_eos) = (true, true);
    let answer = engine.generate(request)?;
    conversation.extend(answer.ids());
    Ok((answer.summary.cached_tokens, answer.tokens.iter().map(|token| token.digest.unwrap()).collect()))
}

#[test]
fn unlike_cards_give_the_bits_of_one_and_take_up_its_conversation() {
    let (folder, cards) = (tempfile::tempdir().unwrap(), [Traits::PLAIN, Traits::WINDOWS].map(TestDevice::new));
    let open = |device| {
        let mut options = options(device);
        options.park_dir = Some(folder.path().into());
        Engine::open_on(&options, found(&cards)).unwrap()
    };
    let one = Engine::open_on(&options("cuda"), found(&cards)).unwrap();
    let (mut ours, mut theirs) = (prompt(70), prompt(70));
    for (device, reused) in [("cuda:0,cuda:1", 0), ("cuda", 73), ("cuda:1,cuda:0,cuda:1", 77)] {
        let (engine, (_, expected)) = (open(device), answer(&one, &mut theirs).unwrap());
        cards[0].delay_host(1, Lateness::Absent);
        assert_eq!(answer(&engine, &mut ours).unwrap(), (reused, expected), "{device}");
        assert!(engine.stats().experts.hits < engine.stats().experts.lookups);
    }

    // Other arithmetic does not continue what a GPU has read, but what it has itself.
    assert_eq!(answer(&open("cpu,cuda"), &mut ours).unwrap().0, 0);
    let afresh = Engine::open_on(&options("cpu,cuda"), found(&cards)).unwrap();
    let (_, expected) = answer(&afresh, &mut ours.clone()).unwrap();
    assert_eq!(answer(&open("cpu,cuda"), &mut ours).unwrap(), (85, expected));
}

#[test]
fn a_card_that_fails_is_named() {
    for lost in 0..2 {
        let cards = [Traits::PLAIN; 2].map(TestDevice::new);
        let open = || Engine::open_on(&options("cuda:0,cuda:1"), found(&cards));
        let name = format!("cuda:{lost} (a test device, blocks {} to {})", 2 * lost, 2 * lost + 1);
        cards[lost].fail_allocation(0);
        assert!(open().unwrap_err().to_string().contains(&name));
        let engine = open().unwrap();
        cards[lost].lose(20);
        let error = answer(&engine, &mut prompt(130)).unwrap_err();
        assert!(matches!(&error, Error::Stopped(why) if why.contains(&name) && why.contains("lost")), "{error}");
    }
}

#[test]
fn the_first_stage_runs_announced_batches_while_the_last_is_idle() {
    let (cards, options) = ([Traits::PLAIN; 2].map(TestDevice::new), options("cuda:0,cuda:1"));
    let model = Files::open(&options).unwrap().model(&options).unwrap();
    let layout = Layout::new(&model, &options, &Machine::with(&found(&cards))).unwrap();
    let mut backend = backend::open(&model, &layout, &options, &found(&cards)).unwrap();
    let segments = &[Segment { slot: 0, position: 0, rows: 3, tentative: 0 }];
    let batch = Batch { kind: BatchKind::Prompt, segments, tokens: &[1, 2, 3], feed: None };
    let kernels = || cards.each_ref().map(|card| card.record().kernels);
    backend.run(model.passes.main, &batch).and_then(|()| backend.finish()).unwrap();
    let ([first, last], start) = (kernels(), Instant::now());

    backend.announce(model.passes.main, &batch).unwrap();
    while kernels()[0] == first && start.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(1));
    }
    backend.finish().unwrap();
    let ahead = kernels();
    backend.run(model.passes.main, &batch).and_then(|()| backend.finish()).unwrap();
    assert!(ahead[0] > first && ahead[1] == last && kernels()[0] == ahead[0] && kernels()[1] > last);
}

#[test]
fn conversations_go_in_groups_only_on_cards_of_their_own() {
    let cards = [Traits::PLAIN; 2].map(TestDevice::new);
    let [apart, shared] = ["cuda:0,cuda:1", "cuda:0,cuda:0"].map(|device| {
        let mut options = options(device);
        (options.parallel, options.no_draft, options.expert_cache) = (Some(2), true, Auto::Auto);
        let engine = Engine::open_on(&options, found(&cards)).unwrap();
        // The engine is held up until both are queued.
        let (open, gate) = std::sync::mpsc::channel::<()>();
        engine.call(move |_| Ok(gate.recv())).unwrap();
        let answers = std::thread::scope(|scope| {
            let engine = &engine;
            let threads = [3, 4].map(|length| scope.spawn(move || answer(engine, &mut prompt(length)).unwrap().1));
            while engine.stats().queued < 2 {
                std::thread::sleep(Duration::from_millis(1));
            }
            drop(open);
            threads.map(|thread| thread.join().unwrap())
        });
        (answers, engine.stats().steps)
    });
    assert_eq!(apart.0, shared.0);
    assert!(apart.1 == 6 && shared.1 < 6, "{} and {} steps", apart.1, shared.1);
}

#[test]
fn a_test_device_refuses_anothers_memory() {
    let [own, other] = [Traits::PLAIN; 2].map(TestDevice::new);
    let (to, from) = (own.allocate(256).unwrap(), other.allocate_host(256).unwrap().0);
    let queue = own.queue().unwrap();
    let error = queue.copy(to.address, from.address, 256).and_then(|()| queue.finish()).unwrap_err();
    assert!(error.to_string().contains("no allocation of this device"), "{error}");
}
