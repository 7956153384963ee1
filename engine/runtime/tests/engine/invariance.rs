//! Placement never changes the answer.

use crate::support::*;
use serde_json::json;
use strata_gguf::WeightType;
use strata_runtime::{KvFormat, Plan};

#[test]
fn chunks_threads_ram_and_kv_growth_change_no_bit() {
    for model in [MOE, GRANITE] {
        let run = |mut changes: serde_json::Value| {
            changes["kv"] = json!("q8_0");
            fresh(&open(model, changes), &prompt(1, 186), 10)
        };
        let expected = run(json!({}));
        let arms = [
            json!({ "prefill": 64, "kv_whole": true }),
            json!({ "prefill": 128, "threads": 2 }),
            json!({ "max_context": 200 }),
        ];
        for changes in arms.into_iter().chain([1, 3].map(|cap| json!({ "cap": cap, "expert_cache": 0 }))) {
            assert_eq!(run(changes.clone()), expected, "{model} {changes}");
        }
    }
}

#[test]
fn batch_mates_change_no_bit() {
    let model = two_tokens(MOE).write();
    let prompts = [prompt(1, 150), prompt(2, 5), prompt(3, 64), prompt(4, 70), prompt(5, 1)];
    let alone = open(&model.path, json!({}));
    let expected = prompts.each_ref().map(|prompt| fresh(&alone, prompt, 24));
    for changes in [json!({ "parallel": 4, "prefill": 64 }), json!({ "parallel": 3, "mtp": 3 })] {
        let engine = open(&model.path, changes.clone());
        let answers = together(&engine, prompts.iter().map(|prompt| request(prompt, 24)).collect());
        assert_eq!(
            answers.iter().map(|answer| bits(answer.as_ref().unwrap())).collect::<Vec<_>>(),
            expected,
            "{changes}"
        );
        assert!(engine.stats().steps < alone.stats().steps, "no step was shared");
    }
}

#[test]
fn teacher_forcing_gives_the_logits_that_chose_the_tokens() {
    let engine = open(MOE, json!({ "prefill": 64 }));
    let mut tokens = prompt(1, 70);
    let mut request = request(&tokens, 6);
    request.logprobs = Some(2);
    let answer = engine.generate(request).unwrap();
    tokens.extend(&answer.ids()[..5]);
    let rows = |prompt, first| {
        let mut rows = Vec::new();
        engine.logits(&tokens, prompt, first, |position, logits| rows.push((position, logits.to_vec()))).unwrap();
        assert!(rows.iter().map(|row| row.0).eq(first..tokens.len()));
        rows
    };
    let (decoded, read) = (rows(70, 69), rows(usize::MAX, 50));
    assert_eq!(decoded[0], read[19]);
    for ((_, logits), token) in decoded.iter().zip(&answer.tokens) {
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        assert!(logits.iter().all(|&logit| logit <= logits[token.id as usize]));
        assert!((token.logprob.unwrap() - (logits[token.id as usize] - total)).abs() < 1e-5);
        assert_eq!(token.top[0], (token.id, token.logprob.unwrap()));
        assert!((token.top[1].1 - (logits[token.top[1].0 as usize] - total)).abs() < 1e-5);
    }
}

#[test]
fn every_kv_format_is_honoured_on_every_architecture() {
    for model in [MOE, DENSE, GRANITE, LLAMA] {
        let size = |kv: KvFormat| Plan::new(&options(model, json!({ "kv": kv }))).unwrap().kv_mib;
        assert_eq!(
            KvFormat::ALL.map(|kv| 128.0 * size(kv) / size(KvFormat::F16)),
            [128.0, 68.0, 66.0, 51.0, 36.0, 256.0]
        );
        let digests = KvFormat::ALL.map(|kv| fresh(&open(model, json!({ "kv": kv })), &prompt(1, 9), 2)[1].1);
        assert_eq!(std::collections::HashSet::from(digests).len(), 6, "{model}");
    }
}

#[test]
fn experts_of_any_type_give_the_same_bits_from_disk() {
    for ty in [WeightType::Q2_0, WeightType::Q8_0, WeightType::Q5_1, WeightType::IQ3_S] {
        let model = with_experts(ty).write();
        assert_eq!(answer(&model.path, json!({ "cap": 1, "expert_cache": 0 })), answer(&model.path, json!({})), "{ty}");
    }
}

#[test]
fn two_models_in_one_process_leave_each_other_alone() {
    let models = [(MOE, json!({ "kv": "q4_0" })), (LLAMA, json!({}))];
    let expected = models.clone().map(|(model, changes)| answer(model, changes));
    let engines = models.map(|(model, changes)| open(model, changes));
    std::thread::scope(|scope| {
        for (engine, expected) in engines.iter().zip(&expected) {
            scope.spawn(move || (0..3).for_each(|_| assert_eq!(&fresh(engine, &prompt(1, 70), 8), expected)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_expert_cache_and_the_cpu_share_change_no_bit() {
    for ty in [WeightType::Q4_K, WeightType::Q2_0] {
        let model = with_experts(ty).write();
        let run = |mut changes: serde_json::Value| {
            changes["device"] = json!(gpu());
            changes["threads"] = json!(3);
            let engine = open(&model.path, changes);
            ([1, 2].map(|seed| fresh(&engine, &prompt(seed, 150), 24)), engine.stats().experts)
        };
        let expected = run(json!({})).0;
        for (cache, share) in
            [0, 10, 30, 60, 100].into_iter().flat_map(|cache| [0, 50, 100].map(|share| (cache, share)))
        {
            for cap in [0, 2] {
                let changes =
                    json!({ "expert_cache": format!("{cache}%"), "cpu_share": format!("{share}%"), "cap": cap });
                let (found, counters) = run(changes.clone());
                assert_eq!(found, expected, "{ty} {changes}");
                assert_eq!(counters.hits < counters.lookups, cache < 100, "{changes} {counters:?}");
                assert_eq!(counters.cpu_experts > 0, cache < 100 && share > 0, "{changes} {counters:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kv_in_ram_and_spans_change_no_bit() {
    let run = |mut changes: serde_json::Value| {
        changes["device"] = json!(gpu());
        changes["kv"] = json!("q8_0");
        fresh(&open(MOE, changes), &prompt(1, 630), 24)
    };
    let expected = run(json!({}));
    let arms = [
        json!({ "kv_resident": 0 }),
        json!({ "kv_resident": 256, "kv_whole": true }),
        json!({ "kv_resident": 640, "mtp": 2 }),
        json!({ "expert_cache": "30%", "prefill": 128, "mtp": 3 }),
        json!({ "expert_cache": "30%", "prefill": 64, "cap": 1, "kv_whole": true }),
    ];
    arms.into_iter().for_each(|changes| assert_eq!(run(changes.clone()), expected, "{changes}"));
}
