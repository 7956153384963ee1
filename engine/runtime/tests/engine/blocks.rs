//! Ranges of blocks, chained by the caller.

use crate::families::FAMILIES;
use crate::stages::{blocks_of, staged};
use crate::support::*;
use rayon::prelude::*;
use serde_json::json;
use strata_runtime::{Blocks, Engine, Token};

fn open_range(model: &str, range: std::ops::Range<usize>) -> Blocks {
    Blocks::open(&options(model, json!({ "prefill": 64, "parallel": 2 })), range).unwrap()
}

fn through(ranges: &mut [Blocks], sequence: usize, tokens: &[Token]) -> Vec<u32> {
    let logits = ranges.iter_mut().fold(Vec::new(), |hidden, range| range.run(sequence, tokens, &hidden).unwrap());
    logits.into_iter().map(f32::to_bits).collect()
}

/// The logits of the last two tokens.
fn last_two(engine: &Engine, tokens: &[Token]) -> Vec<Vec<u32>> {
    let mut rows = Vec::new();
    let keep = |_, row: &[f32]| rows.push(row.iter().map(|logit| logit.to_bits()).collect());
    engine.logits(tokens, tokens.len(), tokens.len() - 2, keep).unwrap();
    rows
}

/// Each block is a range, so that a selection also passes through ranges that do not use it.
#[test]
fn chained_ranges_give_an_engines_logits_in_any_family_and_after_a_restore() {
    FAMILIES.into_par_iter().for_each(|family| {
        let (model, tokens) = (small(family), prompt(1, 135));
        let expected = last_two(&open(&model, json!({})), &tokens);
        let mut ranges: Vec<_> = (0..blocks_of(&model)).map(|block| open_range(&model, block..block + 1)).collect();
        assert!(through(&mut ranges, 0, &tokens[..134]) == expected[0], "{family}");
        for range in &mut ranges {
            let saved = range.save(0).unwrap();
            range.restore(1, &saved).unwrap();
        }
        assert!(through(&mut ranges, 1, &tokens[134..]) == expected[1], "{family}");
    });
}

#[test]
fn two_halves_take_only_their_own_memory_and_may_have_stages() {
    let [mut edit, _] = Edit::of(MOE).split_off_mtp();
    for (mut info, bytes) in edit.tensors.clone() {
        if let Some((block, name)) = info.name.strip_prefix("blk.").and_then(|name| name.split_once('.')) {
            info.name = format!("blk.{}.{name}", 4 + block.parse::<usize>().unwrap());
            edit.tensors.push((info, bytes));
        }
    }
    edit.metadata.set("qwen35moe.block_count", 8u32);
    let (model, tokens) = (edit.write(), prompt(1, 70));
    let (engine, back) = (open(&model.path, json!({})), options(&model.path, staged(&[3, 1], json!({}))));
    let mut halves = [open_range(&model.path, 0..4), Blocks::open(&back, 4..8).unwrap()];
    for half in &halves {
        let (own, all) = (half.plan(), engine.plan());
        assert_eq!((2 * own.experts, 2 * own.kv_bytes_per_token), (all.experts, all.kv_bytes_per_token));
    }
    let expected = last_two(&engine, &tokens);
    assert!(through(&mut halves, 0, &tokens[..69]) == expected[0]);
    let saved = halves[1].save(0).unwrap();
    halves[1] = open_range(&model.path, 4..8);
    halves[1].restore(0, &saved).unwrap();
    assert!(through(&mut halves, 0, &tokens[69..]) == expected[1]);
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let refused = |changes, range| Blocks::open(&options(MOE, changes), range).unwrap_err().to_string();
    assert_says(&refused(json!({}), 2..5), &["2..5", "4 blocks"]);
    assert_says(&refused(json!({}), 2..2), &["2..2"]);
    assert_says(&refused(json!({ "spec": 3 }), 0..2), &["`spec`"]);

    let [mut front, mut back] = [0..2, 2..4].map(|range| open_range(MOE, range));
    let hidden = front.run(0, &[1, 2], &[]).unwrap();
    assert_eq!((hidden.len(), front.output_width()), (2 * back.input_width(), back.input_width()));
    back.run(0, &[1, 2], &hidden).unwrap();
    let (saved, foreign) = (back.save(0).unwrap(), front.save(0).unwrap());
    let mut flipped = saved.clone();
    flipped[saved.len() / 2] ^= 1;
    let errors = [
        back.run(0, &[1], &hidden).err(),
        back.run(0, &[], &[]).err(),
        back.run(2, &[1, 2], &hidden).err(),
        back.run(0, &[1, 1 << 20], &hidden).err(),
        front.run(0, &[1; 1023], &[]).err(),
        back.restore(0, &foreign).err(),
        back.restore(0, &flipped).err(),
        back.restore(0, &saved[..20]).err(),
    ];
    assert!(errors.iter().all(|error| error.as_ref().is_some_and(|error| error.is_bad_input())), "{errors:?}");
    assert!(back.save(0).unwrap() == saved && front.tokens(0).unwrap() == [1, 2]);
    let empty = back.save(1).unwrap();
    back.restore(0, &empty).unwrap();
    assert!(back.tokens(0).unwrap().is_empty());
}
