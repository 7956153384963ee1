//! Drafts change the speed and nothing else.

use crate::support::*;
use serde_json::{Value, json};
use strata_runtime::{Completion, Finish, KvFormat, Plan, Sampling};

fn run(model: &str, changes: Value, sampling: &Sampling) -> Completion {
    let mut request = request(&prompt(1, 40), 40);
    request.sampling = sampling.clone();
    open(model, changes).generate(request).unwrap()
}

#[test]
fn greedy_logits_are_the_same_for_any_number_of_drafts() {
    let model = two_tokens(MOE).write();
    // Left alone the model soon repeats one token. The penalty keeps drafts failing, at every depth.
    let greedy = sampling(|it| (it.frequency_penalty, it.penalty_window) = (0.7, 7));
    for greedy in [&Sampling::default(), &greedy] {
        let plain = run(&model.path, json!({ "mtp": 0 }), greedy);
        assert_eq!(plain.summary.drafted, 0);
        let arms = (1..=7).map(|drafts| json!({ "mtp": drafts }));
        for changes in arms.chain([json!({ "spec": 4, "cap": 1, "expert_cache": 0 })]) {
            assert_same_with_some_accepted(&run(&model.path, changes, greedy), &plain);
        }
        assert_eq!(bits(&run(&model.path, json!({ "mtp": "auto" }), greedy)), bits(&plain));
    }
    for kv in &KvFormat::ALL[1..] {
        let [drafted, plain] = [3, 0].map(|drafts| run(&model.path, json!({ "mtp": drafts, "kv": kv }), &greedy));
        assert_same_with_some_accepted(&drafted, &plain);
    }
}

#[test]
fn models_with_no_mtp_block_draft_from_the_prompt() {
    let two = sampling(|it| (it.logit_bias, it.temperature, it.seed) = (vec![(300, 50.0), (301, 50.0)], 3.0, Some(1)));
    for model in [DENSE, GRANITE] {
        let plain = run(model, json!({}), &two);
        assert_same_with_some_accepted(&run(model, json!({ "spec": 8 }), &two), &plain);
        assert_eq!(bits(&run(model, json!({ "mtp": "auto" }), &two)), bits(&plain));
    }
}

/// Equal draws for equal seeds are equal distributions, and the frequencies show that it is the model's.
#[test]
fn sampled_requests_draft_and_keep_their_distribution() {
    let model = two_tokens(MOE).write();
    let engines = [0, 3].map(|drafts| open(&model.path, json!({ "mtp": drafts })));
    let (mut seen, mut expected, mut variance) = (0.0, 0.0, 0.0);
    for seed in 0..6 {
        let [plain, drafted] = engines.each_ref().map(|engine| {
            let mut request = request(&prompt(seed, 4), 64);
            request.sampling = tossing_two(50.0, 8.0, seed);
            request.logprobs = Some(1024);
            engine.generate(request).unwrap()
        });
        assert_same_with_some_accepted(&drafted, &plain);
        for token in drafted.tokens {
            let gap = f64::from(token.top[0].1 - token.top[1023].1);
            let best = 1.0 / (1.0 + (-gap / 8.0).exp());
            seen += f64::from(token.id == token.top[0].0);
            expected += best;
            variance += best * (1.0 - best);
        }
    }
    assert!(variance > 30.0 && (seen - expected).abs() < 3.5 * variance.sqrt(), "{seen} for {expected} ± √{variance}");
}

#[test]
fn a_least_probability_shortens_the_drafts() {
    let model = two_tokens(MOE).write();
    let [all, none] = [0.0, 1.0].map(|p| run(&model.path, json!({ "mtp": 3, "spec_min_p": p }), &Sampling::default()));
    assert_same_with_some_accepted(&all, &none);
    assert_eq!(none.summary.drafted, 0);
}

#[test]
fn drafts_stop_at_the_end_of_the_context() {
    let model = two_tokens(MOE).write();
    let [plain, drafted] =
        [0, 7].map(|drafts| run(&model.path, json!({ "mtp": drafts, "max_context": 64 }), &Sampling::default()));
    assert_same_with_some_accepted(&drafted, &plain);
    assert_eq!((drafted.summary.finish, drafted.tokens.len()), (Finish::Context, 25));
}

#[test]
fn a_side_file_drafts_as_the_block_in_the_model_does() {
    let whole = two_tokens(MOE);
    let [trunk, side] = whole.split_off_mtp();
    let [whole, trunk, side] = [whole, trunk, side].map(|edit| edit.write());

    let expected = run(&whole.path, json!({ "spec": 3 }), &Sampling::default());
    let found = run(&trunk.path, json!({ "spec": 3, "mtp": side.path }), &Sampling::default());
    assert_same_with_some_accepted(&found, &expected);
    assert_eq!(found.summary.accepted, expected.summary.accepted);
    assert_eq!(bits(&run(&trunk.path, json!({ "mtp": "auto" }), &Sampling::default())), bits(&expected));

    assert_says(&refusal(&side.path, json!({})), &["MTP block alone", "--mtp"]);
    assert_says(&refusal(&trunk.path, json!({ "mtp": 2 })), &["--mtp 2", "--spec 3"]);
    assert_says(&refusal(LLAMA, json!({ "mtp": side.path })), &["qwen35moe", "llama"]);
    assert_says(&refusal(&whole.path, json!({ "mtp": trunk.path })), &["blk.4.", "missing"]);
}

#[test]
fn the_block_is_planned_only_when_it_drafts() {
    let [on, off] = [json!({ "mtp": "auto" }), json!({})].map(|changes| Plan::new(&options(MOE, changes)).unwrap());
    assert_eq!((on.mtp, on.experts, off.mtp, off.experts), (true, 80, false, 64));
    assert_eq!(2 * on.kv_bytes_per_token, 3 * off.kv_bytes_per_token);
}
