//! The large presets, checked without writing them.

use super::*;
use crate::blueprint::pieces;
use ring::digest;
use std::ops::Range;
use strata_gguf::WeightType::*;
use strata_gguf::dequantize;

fn blueprint(name: &str, quant: Option<WeightType>) -> Blueprint<'static> {
    Synth::new(name, quant).unwrap().blueprint()
}

fn bytes((info, fill): &(TensorInfo, Fill), rows: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; rows.len() * info.ty.row_bytes(info.shape[0])];
    fill(rows, &mut bytes).unwrap();
    bytes
}

fn rows(model: &Blueprint, name: &str, rows: Range<usize>) -> Vec<Vec<f32>> {
    let tensor = model.tensors.iter().find(|(info, _)| info.name == name).unwrap();
    let mut values = vec![0.0; rows.len() * tensor.0.shape[0]];
    dequantize(tensor.0.ty, &bytes(tensor, rows), &mut values);
    values.chunks(tensor.0.shape[0]).map(Vec::from).collect()
}

fn count(model: &Blueprint, ty: WeightType) -> usize {
    model.tensors.iter().filter(|(info, _)| info.ty == ty).count()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn stand_ins_have_the_published_files_tensors() {
    let xl = blueprint("qwen3.6-35b", None);
    assert_eq!([F32, BF16, Q8_0, Q4_K, Q5_K, Q6_K].map(|ty| count(&xl, ty)), [368, 2, 260, 80, 40, 3]);
    assert_eq!(xl.tensors.iter().map(|(info, _)| info.bytes()).sum::<usize>(), 22_842_671_616);
    let gsq = blueprint("qwen3.6-35b-gsq", None);
    assert_eq!([F32, BF16, Q8_0, Q2_0].map(|ty| count(&gsq, ty)), [301, 61, 251, 120]);
    assert!(gsq.metadata.get("qwen35moe.nextn_predict_layers").is_none());
    assert_eq!(blueprint("qwen3.5-4b", None).tensors.len(), 426 + 1);
    assert_eq!(count(&blueprint("qwen3.6-35b-cut", Some(IQ2_S)), IQ2_S), 3 * 5);
}

#[test]
fn the_other_stand_ins_fit_in_24_gib_and_flash_next_not_in_15() {
    let gib = |name| blueprint(name, None).tensors.iter().map(|(info, _)| info.bytes()).sum::<usize>() >> 30;
    let names = ["qwen3.8-flash-cut", "lfm2-8b", "gemma4-26b", "deepseek4-flash-cut", "glm5.3-flash-cut"];
    assert_eq!(names.map(gib), [20, 5, 16, 8, 14]);
}

#[test]
fn hashed_routing_is_even_and_names_no_expert_twice() {
    let mut uses = [0; 256];
    for ids in rows(&blueprint("deepseek4-flash-cut", None), "blk.0.ffn_gate_tid2eid.weight", 0..12_800) {
        assert!((1..ids.len()).all(|at| !ids[..at].contains(&ids[at])), "{ids:?}");
        ids.iter().for_each(|&id| uses[id as usize] += 1);
    }
    assert!(uses.iter().all(|uses| (230..370).contains(uses)), "{uses:?}");
}

#[test]
fn rows_that_a_block_does_not_divide_take_another_type() {
    for name in presets().filter(|name| name.ends_with("-small")) {
        for &ty in WeightType::ALL {
            let model = blueprint(name, Some(ty));
            assert!(count(&model, ty) > 0, "{name}:{ty}");
            for (info, _) in &model.tensors {
                assert!(info.shape[0].is_multiple_of(info.ty.block_len()), "{name}:{ty}: {}", info.name);
            }
        }
    }
}

#[test]
fn a_stand_in_counts_upward_and_most_drafts_are_right() {
    let model = blueprint("qwen3.6-35b-cut", None);
    let (embedding, head) = (rows(&model, "token_embd.weight", 0..256), rows(&model, "output.weight", 0..257));
    let right = |width: usize| {
        let best = |row: &[f32]| {
            (0..).zip(head.iter().map(|head| dot(&head[..width], row))).max_by(|a, b| a.1.total_cmp(&b.1))
        };
        (0..).zip(&embedding).filter(|(token, row)| best(row).unwrap().0 == token + 1).count()
    };
    assert_eq!(right(2048), 256);
    assert!((190..220).contains(&right(1536)));
}

#[test]
fn a_topic_drifts_smoothly_across_pieces() {
    let model = blueprint("qwen3.6-35b-cut", None);
    let token = |id| rows(&model, "token_embd.weight", id..id + 1).remove(0);
    let similarity = |a, b| dot(&token(a), &token(b)) / 2048.0;
    // The variances are 0.25 for the constant, 1.21 for the topic and 1 for the noise.
    for (a, b, expected) in [(0, 0, 2.46), (1023, 1024, 1.42), (1000, 1023, 0.85), (1000, 5000, 0.25)] {
        assert!((similarity(a, b) - expected).abs() < 0.2, "{a}, {b}: {}", similarity(a, b));
    }
}

/// Recorded references name this file by its hash. Writing all of it is an ignored test.
#[test]
fn the_last_piece_of_every_4block_tensor_is_pinned() {
    let mut hash = digest::Context::new(&digest::SHA256);
    for tensor in &blueprint("qwen35moe-4block", None).tensors {
        hash.update(&bytes(tensor, pieces(&tensor.0).last().unwrap()));
    }
    assert_eq!(hex::encode(hash.finish()), "d49b843477f1cda6a59511e34ca509a41b345277970c1cf54dbdb68aba546723");
}
