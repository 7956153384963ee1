//! What publishers put in their files, and seeded models lack.

use crate::support::*;
use serde_json::json;
use std::f64::consts::TAU;
use strata_gguf::WeightType;
use strata_runtime::{Plan, Token};

/// Renames the tensors that end in `usual`, and adds one for each of the other `parts` of a checkpoint.
fn as_ollama_writes(model: &str, [usual, other]: [&str; 2], parts: &[&str]) -> Edit {
    let mut edit = Edit::of(model);
    let renamed = edit.tensors.iter_mut().filter(|(info, _)| info.name.ends_with(usual));
    assert!(renamed.map(|(info, _)| info.name = info.name.replace(usual, other)).count() > 0);
    parts.iter().for_each(|part| edit.put(&format!("{part}.weight"), &[32], WeightType::F32, &[1.0; 32]));
    edit
}

#[test]
fn ollama_s_files_give_the_same_bits() {
    for (family, model) in [("qwen35moe", MOE), ("qwen35", DENSE)] {
        let parts = ["v.blk.0.attn_q", "mm.0", "mtp.layers.0.mlp.experts.0.up_proj"];
        let mut edit = as_ollama_writes(model, ["ssm_dt.bias", "ssm_dt"], &parts);
        let key = |key| format!("{family}.{key}");
        let heads = edit.metadata.usize(&key("attention.head_count_kv")).unwrap() as u32;
        let attends = |block| edit.tensors.iter().any(|(info, _)| info.name == format!("blk.{block}.attn_k.weight"));
        let blocks = 0..edit.metadata.usize(&key("block_count")).unwrap();
        let by_block: Vec<_> = blocks.map(|block| heads * u32::from(attends(block))).collect();
        edit.metadata.set(key("attention.head_count_kv"), by_block).set(key("ssm.v_head_reordered"), true);
        assert_eq!(answer(&edit.write().path, json!({})), answer(model, json!({})), "{family}");
    }
    let (model, parts) = (small("gemma4"), ["a.blk.0.attn_q", "v.patch_embd", "mm.a.fc", "model.vision_tower.std"]);
    let edit = as_ollama_writes(&model, ["ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"], &parts);
    assert_eq!(answer(&edit.write().path, json!({})), answer(&model, json!({})));
}

#[test]
fn suppressed_tokens_are_never_written() {
    let tokens = |model: &str, temperature| -> Vec<Token> {
        let mut request = request(&prompt(1, 9), 12);
        request.sampling = tossing_two(100.0, temperature, 1);
        open(model, json!({})).generate(request).unwrap().tokens.iter().map(|token| token.id).collect()
    };
    let mut edit = Edit::of(LLAMA);
    edit.metadata.set("tokenizer.ggml.suppress_tokens", vec![300, -1, 1 << 20]);
    assert!(tokens(LLAMA, 5.0).contains(&300));
    assert_eq!(tokens(&edit.write().path, 5.0), [301; 12]);

    let first = |model: &str| answer(model, json!({}))[0].0;
    edit.metadata.set("tokenizer.ggml.suppress_tokens", vec![first(LLAMA) as i32]);
    assert_ne!(first(&edit.write().path), first(LLAMA));
}

/// YaRN as its paper gives it, written into a file that has no keys for it.
fn spell_out_yarn(edit: &mut Edit, family: &str, factor: f64, context: f64) {
    let turned = edit.metadata.usize(&format!("{family}.rope.dimension_count")).unwrap();
    let base = f64::from(edit.metadata.f32(&format!("{family}.rope.freq_base")).unwrap());
    let turns = |pair: usize| context * base.powf(-2.0 * pair as f64 / turned as f64) / TAU;
    let kept = (0..turned).rfind(|&pair| turns(pair) >= 32.0).unwrap() as f64;
    let stretched = (0..turned).find(|&pair| turns(pair) <= 1.0).unwrap() as f64;
    let ramp = |pair| ((pair as f64 - kept) / (stretched - kept)).clamp(0.0, 1.0);
    let divisors: Vec<_> =
        (0..turned / 2).map(|pair| (1.0 - ramp(pair) + ramp(pair) / factor).recip() as f32).collect();
    edit.put("rope_freqs.weight", &[turned / 2], WeightType::F32, &divisors);

    let gain = (0.1 * factor.ln() + 1.0) as f32;
    // Where heads have no norms, all of their values turn.
    let (parts, count) =
        if family.starts_with("qwen") { (["q_norm", "k_norm"], turned) } else { (["attn_q.", "attn_k."], usize::MAX) };
    let names = edit.tensors.iter().map(|(info, _)| info.name.clone());
    for name in Vec::from_iter(names.filter(|name| parts.iter().any(|part| name.contains(part)))) {
        edit.change(&name, WeightType::F32, |values| values.iter_mut().take(count).for_each(|value| *value *= gain));
    }
}

#[test]
fn qwen_and_llama_are_stretched_by_yarn() {
    let logits = |edit: &Edit| {
        let (file, mut all) = (edit.write(), Vec::new());
        let engine = open(&file.path, json!({ "kv": "f32" }));
        engine.logits(&prompt(1, 200), 190, 0, |_, logits| all.extend(logits)).unwrap();
        all
    };
    for family in ["qwen35", "qwen35moe", "qwen4exp", "llama", "granitemoe"] {
        let plain = Edit::of(&format!("synth:{family}-small:f32"));
        let (mut keyed, mut spelled) = (plain.clone(), plain.clone());
        let key = |key| format!("{family}.rope.scaling.{key}");
        keyed.metadata.set(key("type"), "yarn").set(key("factor"), 4f32).set(key("original_context_length"), 512u32);
        spell_out_yarn(&mut spelled, family, 4.0, 512.0);
        let expected = logits(&spelled);
        let [near, far] = [keyed, plain].map(|edit| mean_distance(&logits(&edit), &expected));
        assert!(near < far / 100.0, "{family}: {near} and {far}");
    }
}

#[test]
fn rope_scale_does_what_the_keys_do() {
    for family in ["qwen35moe", "qwen4exp", "deepseek4", "llama"] {
        let key = |key| format!("{family}.{key}");
        let mut short = Edit::of(&small(family));
        short.metadata.set(key("context_length"), 512u32).remove(&key("rope.scaling.original_context_length"));
        let mut keyed = short.clone();
        keyed.metadata.set(key("rope.scaling.type"), "yarn").set(key("rope.scaling.factor"), 2.5f32);
        let (short, stretched) = (short.write(), json!({ "rope_scale": 2.5, "max_context": "auto" }));
        assert_eq!(Plan::new(&options(&short.path, stretched.clone())).unwrap().max_context, 1280);
        let expected = answer(&keyed.write().path, json!({}));
        assert_eq!(answer(&short.path, stretched), expected, "{family}");
        assert_ne!(answer(&short.path, json!({})), expected, "{family}");
    }
    for family in ["lfm2moe", "gemma4", "glm5-next", "glm4moe", "minimax-m2"] {
        assert_says(&refusal(&small(family), json!({ "rope_scale": 2 })), &["--rope-scale", family]);
    }
}

/// Files in NVFP4 have a `.scale` beside each matrix. Powers of two change no bit of a product with floats.
#[test]
fn a_matrix_and_each_expert_may_have_a_scale() {
    for model in ["synth:qwen35moe-small", "synth:nemotron_h_moe-small"] {
        let (mut edit, kinds) = (Edit::of(model), ["attn_", "ffn_", "ssm_in", "ssm_out", "ssm_alpha", "output."]);
        let is_matrix = |name: &str| kinds.iter().any(|kind| name.contains(kind)) && !name.contains("gate_inp");
        let infos = edit.tensors.iter().map(|(info, _)| info.clone());
        let matrices: Vec<_> = infos.filter(|info| info.shape.len() > 1 && is_matrix(&info.name)).collect();
        for (info, first) in matrices.iter().zip(0..) {
            let count = info.shape.get(2).copied().unwrap_or(1);
            let scales: Vec<_> = (first..first + count).map(|index| [4.0, 0.5, 16.0][index % 3]).collect();
            edit.change(&info.name, WeightType::F32, |values| {
                let each = values.len() / count;
                values.iter_mut().enumerate().for_each(|(at, value)| *value /= scales[at / each]);
            });
            edit.put(&info.name.replace(".weight", ".scale"), &[count], WeightType::F32, &scales);
        }
        assert_eq!(answer(&edit.write().path, json!({})), answer(model, json!({})), "{model}");
    }
}

/// gpt-oss does not round the ends of YaRN's ramp to whole pairs, and newer converters say so.
#[test]
fn yarn_s_ramp_may_end_between_pairs() {
    let frequencies = |truncate: Option<bool>| {
        let file = headers_with(&small("gpt-oss"), |metadata, _| {
            truncate.into_iter().for_each(|flag| _ = metadata.set("gpt-oss.rope.scaling.yarn_truncate", flag));
        });
        let file = strata_gguf::Gguf::open(&file.path).unwrap();
        let model = strata_models::Model::build(&file, strata_models::WithMtp::No, None).unwrap();
        model.program.ops().find_map(|op| op.rope()).unwrap().frequencies.clone()
    };
    // Of the 32 pairs, the ramp runs from 8.09 to 17.40, or from 8 to 18.
    let stretched = |share: f64| 1.5e5f64.powf(-12.0 / 32.0) * (1.0 - share + share / 32.0);
    for (truncate, share) in [(None, 0.4), (Some(true), 0.4), (Some(false), 0.419_894)] {
        assert!((frequencies(truncate)[12] / stretched(share) - 1.0).abs() < 1e-4, "{truncate:?}");
    }
}
