//! Reusing prompts, and parking conversations.

use crate::support::*;
use serde_json::json;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use strata_runtime::{Engine, Event, KvFormat, Token};

/// The tokens reused, and the answer.
fn ask(engine: &Engine, tokens: &[Token], boundaries: &[usize]) -> (usize, Bits) {
    let mut request = request(tokens, 6);
    request.boundaries = boundaries.into();
    let answer = engine.generate(request).unwrap();
    (answer.summary.cached_tokens, bits(&answer))
}

fn next_turn(first: &[Token], answer: &Bits) -> Vec<Token> {
    first.iter().copied().chain(answer.iter().map(|token| token.0)).chain(prompt(9, 20)).collect()
}

#[test]
fn only_what_follows_the_nearest_checkpoint_is_read_again_and_the_bits_are_the_same() {
    for (model, mtp) in [(MOE, 2), (LLAMA, 0)] {
        let [engine, plain] = [mtp, 0].map(|mtp| open(model, json!({ "mtp": mtp, "prefill": 64 })));
        let base = prompt(1, 400);
        let check = |kept: usize, seed: u64, reused: [usize; 2]| {
            let tokens = [&base[..kept], &prompt(seed, 400 - kept)].concat();
            let expected = (reused[usize::from(model == LLAMA)], fresh(&plain, &tokens, 6));
            assert_eq!(ask(&engine, &tokens, &[395]), expected, "{model} with {kept} kept");
        };
        check(400, 0, [0, 0]);
        check(400, 0, [395, 399]);
        // A history that has lost its reasoning parts just after the last message.
        check(396, 2, [395, 396]);
        // An edit far from the end, and then other endings from the same place.
        check(200, 3, [128, 200]);
        check(200, 4, [200, 200]);
    }
}

#[test]
fn a_short_conversation_is_reused_while_few_experts_are_on_disk() {
    let (engine, first) = (open(MOE, json!({ "cap": 14 })), prompt(1, 200));
    ask(&engine, &first, &[195]);
    assert_eq!(ask(&engine, &[&first[..196], &prompt(2, 30)].concat(), &[]).0, 195);
}

#[test]
fn a_next_turn_reads_only_what_is_new_with_or_without_drafts() {
    let model = two_tokens(MOE).write();
    let turns = |model: &str, mtp: usize| {
        let (engine, first) = (open(model, json!({ "mtp": mtp })), prompt(1, 100));
        let second = next_turn(&first, &ask(&engine, &first, &[]).1);
        ask(&engine, &second, &[])
    };
    assert_eq!(turns(&model.path, 0).0, 105);
    assert_eq!(turns(&model.path, 7), turns(&model.path, 0));
    assert_eq!(turns(LLAMA, 0).0, 105);
}

#[test]
fn a_parked_conversation_continues_with_the_same_bits_in_every_format() {
    let (first, other) = (prompt(1, 70), prompt(2, 66));
    let cases = KvFormat::ALL.map(|kv| (MOE, kv, 2)).into_iter().chain([(GRANITE, KvFormat::Q8_0, 0)]);
    for (model, kv, mtp) in cases {
        let folder = tempfile::tempdir().unwrap();
        let in_ram = json!({ "kv": kv, "mtp": mtp });
        let on_disk = json!({ "kv": kv, "mtp": mtp, "park_dir": folder.path(), "park_mib": 0 });
        let engine = open(model, in_ram.clone());
        let second = next_turn(&first, &ask(&engine, &first, &[]).1);
        let expected = ask(&engine, &second, &[]);
        assert_eq!(expected.0, 75);

        for changes in [in_ram, on_disk] {
            let engine = open(model, changes.clone());
            ask(&engine, &first, &[]);
            assert_eq!(ask(&engine, &other, &[]).0, 0);
            assert_eq!(ask(&engine, &second, &[]), expected, "{model} {changes}");
        }
    }
}

#[test]
fn conversations_outlive_the_process_and_a_damaged_file_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let files = || std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()).collect::<Vec<_>>();
    let start = |kv: &str| open(MOE, json!({ "park_dir": folder.path(), "kv": kv }));
    let tokens = prompt(1, 80);
    let expected = ask(&start("q8_0"), &tokens, &[]).1;
    assert_eq!(ask(&start("q8_0"), &tokens, &[]), (64, expected.clone()));
    assert_eq!(files().len(), 1);

    let length = std::fs::read(&files()[0]).unwrap().len();
    let first_page = length - 2 * 64 * start("q8_0").plan().kv_bytes_per_token;
    for place in [Some(3), Some(17), Some(100), Some(2000), Some(first_page + 9), None] {
        let mut bytes = std::fs::read(&files()[0]).unwrap();
        match place {
            Some(place) => bytes[place] ^= 4,
            None => bytes.truncate(length - 1),
        }
        std::fs::write(&files()[0], bytes).unwrap();
        assert_eq!(ask(&start("q8_0"), &tokens, &[]), (0, expected.clone()), "{place:?}");
    }
    assert_eq!(ask(&start("int8"), &tokens, &[]).0, 0);
    assert_eq!(files().len(), 2);
    let stretched = open(MOE, json!({ "park_dir": folder.path(), "kv": "q8_0", "rope_scale": 2 }));
    assert_eq!(ask(&stretched, &tokens, &[]).0, 0);
}

#[test]
fn a_turn_that_is_cancelled_before_its_prompt_leaves_the_conversation_as_it_was() {
    let (folder, first) = (tempfile::tempdir().unwrap(), prompt(1, 70));
    let start = || open(MOE, json!({ "park_dir": folder.path() }));
    let second = next_turn(&first, &ask(&start(), &first, &[]).1);
    let (engine, (sender, events)) = (start(), mpsc::channel());
    let _ticket = engine.submit(request(&second, 6), move |event| {
        sender.send(event).unwrap();
        ControlFlow::Break(())
    });
    let Some(Event::Done(summary)) = events.iter().last() else { panic!("it did not end") };
    assert_eq!((summary.cached_tokens, engine.stats().prompt_tokens), (75, 0));
    drop(engine);
    assert_eq!(ask(&start(), &second, &[]).0, 75);
}

/// `tests/parked` has a file of each version, which users' folders hold too. Never write one again to pass this.
#[test]
fn a_file_of_each_version_continues() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), prompt(1, 70));
    let model = folder.path().join("model.gguf");
    std::fs::copy(resolve(MOE), &model).unwrap();
    let date = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000_000_000);
    std::fs::File::options().write(true).open(&model).unwrap().set_modified(date).unwrap();
    let frozen = [("21345fb62638818b-7d515bf3296d916d.strata-kv", &include_bytes!("../parked/1.strata-kv")[..])];
    for (name, bytes) in frozen {
        let parked = tempfile::tempdir().unwrap();
        std::fs::write(parked.path().join(name), bytes).unwrap();
        let engine = open(model.to_str().unwrap(), json!({ "device": "cpu", "kv": "q8_0", "park_dir": parked.path() }));
        let ids = |bits: Bits| bits.into_iter().map(|(id, _)| id).collect::<Vec<_>>();
        let (cached, answer) = ask(&engine, &tokens, &[]);
        assert_eq!((cached, ids(answer)), (64, ids(fresh(&engine, &tokens, 6))));
    }
}

#[test]
fn models_that_differ_only_deep_inside_keep_their_own_conversations() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), prompt(1, 70));
    let mut bytes = std::fs::read(resolve(MOE)).unwrap();
    let twins = ["a", "b"].map(|name| {
        let (model, middle) = (folder.path().join(name).join("model.gguf"), bytes.len() / 8 * 4);
        bytes[middle] ^= 1;
        std::fs::create_dir(model.parent().unwrap()).and_then(|()| std::fs::write(&model, &bytes)).unwrap();
        std::fs::File::options().write(true).open(&model).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        model.to_str().unwrap().to_owned()
    });
    let cached = |twin: usize| ask(&open(&twins[twin], json!({ "park_dir": folder.path().join("c") })), &tokens, &[]).0;
    assert_eq!([0, 1, 0, 1].map(cached), [0, 0, 64, 64]);
}

#[test]
fn a_later_version_is_left_alone_and_an_abandoned_file_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let start = || open(MOE, json!({ "park_dir": folder.path(), "park_disk_mib": 4 }));
    ask(&start(), &prompt(1, 80), &[]);
    let path = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let mut later = std::fs::read(&path).unwrap();
    later[8] += 1;
    later.resize(5 << 20, 0);
    let [renamed, abandoned, in_use] =
        ["other", "part-a", "part-b"].map(|name| folder.path().join(format!("{name}.strata-kv")));
    for (path, bytes) in [(&path, &later[..]), (&renamed, &later), (&abandoned, b"STRA"), (&in_use, b"STRA")] {
        std::fs::write(path, bytes).unwrap();
    }
    let writer = std::fs::File::open(&in_use).unwrap();
    writer.lock().unwrap();

    assert_eq!(ask(&start(), &prompt(1, 80), &[]).0, 0);
    assert!([path, renamed].iter().all(|path| std::fs::read(path).unwrap() == later));
    assert!(!abandoned.exists() && in_use.exists());
}

#[test]
fn an_answer_goes_on_while_another_conversation_is_written_and_read() {
    for park_mib in [0, 3] {
        let folder = tempfile::tempdir().unwrap();
        let engine = open(MOE, json!({ "parallel": 2, "park_mib": park_mib, "park_dir": folder.path() }));
        let (engine, first) = (Arc::new(engine), prompt(1, 70));
        let alone = fresh(&engine, &[7], 40);
        let second = next_turn(&first, &ask(&engine, &first, &[]).1);
        (2..6).for_each(|seed| drop(ask(&engine, &prompt(seed, 70), &[])));

        // The first token of the running answer submits the conversation that lies on disk.
        let ((sender, events), mut resumed, mut _ticket) = (mpsc::channel(), Some(request(&second, 1)), None);
        let weak = Arc::downgrade(&engine);
        let sink = move |event: Event| {
            if let (Event::Token(_), Some(engine)) = (&event, weak.upgrade())
                && let Some(request) = resumed.take()
            {
                let sender = sender.clone();
                let sink = move |event| sender.send((1, event)).map_or(ControlFlow::Break(()), ControlFlow::Continue);
                _ticket = Some(engine.submit(request, sink).unwrap());
            }
            sender.send((0, event)).map_or(ControlFlow::Break(()), ControlFlow::Continue)
        };
        let _running = engine.submit(request(&[7], 40), sink).unwrap();
        let (mut running, mut started) = (Bits::new(), None);
        for event in events {
            match event {
                (0, Event::Token(token)) => running.push((token.id, token.digest.unwrap())),
                (1, Event::Progress { cached, .. }) => started = started.or(Some((cached, running.len()))),
                _ => {}
            }
        }
        // The turn that gave the first token gave a second, before the other request was looked at.
        assert!(matches!(started, Some((75, 3..))), "{started:?} with {park_mib} MiB");
        assert_eq!(running, alone);
    }
}

#[test]
fn parking_stays_within_its_bounds_and_forgets_the_oldest() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    let engine = open(MOE, json!({ "park_mib": 4, "park_dir": folder.path(), "park_disk_mib": 4, "parallel": 2 }));
    for seed in 0..10 {
        ask(&engine, &prompt(seed, 66), &[]);
        let files = std::fs::read_dir(folder.path()).unwrap();
        assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 4 << 20);
        assert!((1..=4 << 20).contains(&engine.stats().parked_bytes));
    }
    assert_eq!([9, 8, 7, 6, 0].map(|seed| ask(&engine, &prompt(seed, 66), &[]).0), [64, 64, 64, 64, 0]);
    assert!(folder.path().join("notes.txt").exists());
}

#[test]
fn a_request_that_opts_out_reuses_and_leaves_nothing() {
    let (engine, tokens) = (open(MOE, json!({})), prompt(1, 70));
    fresh(&engine, &tokens, 2);
    assert_eq!((engine.stats().parked_bytes, engine.stats().kv_bytes), (0, 0));
    assert_eq!(ask(&engine, &tokens, &[]).0, 0);
    fresh(&engine, &tokens, 2);
    assert_eq!(engine.stats().cached_tokens, 0);
    assert_eq!(ask(&engine, &tokens, &[]).0, 64);
}
