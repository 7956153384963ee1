//! On one device, logits depend on the model, the KV format and the tokens alone.

use crate::families::FAMILIES;
use crate::support::*;
use serde_json::json;
use strata_gguf::Rng;
use strata_runtime::{Engine, KvFormat, Token};

/// Requests continue, repeat, edit and leave earlier conversations at random, and the engine is sometimes started
/// again. Each answer is that of an engine that keeps nothing.
#[test]
fn no_history_changes_a_bit() {
    for (seed, family) in (0..).zip(FAMILIES) {
        let (mut rng, model, folder) = (Rng::new(seed), small(family), tempfile::tempdir().unwrap());
        let kv = KvFormat::ALL[seed as usize % KvFormat::ALL.len()];
        let start = |park_mib: usize| {
            open(&model, json!({ "kv": kv, "prefill": 64, "spec": 3, "park_dir": folder.path(), "park_mib": park_mib }))
        };
        let (plain, mut engine) = (open(&model, json!({ "kv": kv })), Some(start(64)));
        let (mut histories, mut generated_and_reused) = (vec![(prompt(seed, 70), 70)], false);
        for turn in 0..12 {
            if rng.below(6) == 0 {
                drop(engine.take());
                engine = Some(start(rng.below(2) * 64));
            }
            let (earlier, read) = &histories[histories.len() - 1 - rng.below(histories.len().min(2))];
            let kept = [earlier.len(), earlier.len(), *read, 1 + rng.below(earlier.len())][rng.below(4)];
            let tokens: Vec<Token> = [&earlier[..kept], &prompt(100 * seed + turn, rng.below(3) * 11)].concat();
            let (count, boundary) = (2 + rng.below(12), rng.below(tokens.len()));
            let ask = |engine: &Engine, cache_prompt: bool| {
                let mut request = request(&tokens, count);
                (request.boundaries, request.cache_prompt) = (vec![boundary], cache_prompt);
                request.sampling = sampling(|it| (it.temperature, it.seed) = (1.0, Some(turn)));
                engine.generate(request).unwrap()
            };
            let answer = ask(engine.as_ref().unwrap(), true);
            assert_eq!(bits(&answer), bits(&ask(&plain, false)), "{family}, turn {turn}");
            generated_and_reused |= answer.summary.cached_tokens > *read;
            histories.push(([&tokens[..], &answer.ids()].concat(), tokens.len()));
        }
        assert!(generated_and_reused, "{family}");
    }
}

#[test]
fn a_token_has_the_same_logits_whether_it_is_read_or_generated() {
    for family in FAMILIES {
        let (engine, tokens) = (open(&small(family), json!({ "prefill": 64 })), prompt(1, 150));
        let rows = |prompt: usize| {
            let mut rows = Vec::new();
            engine.logits(&tokens, prompt, 140, |_, logits| rows.extend(logits.iter().map(|it| it.to_bits()))).unwrap();
            rows
        };
        assert!(rows(1) == rows(150) && rows(77) == rows(150), "{family}");
    }
}
