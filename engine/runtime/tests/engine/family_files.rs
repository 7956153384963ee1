//! What is particular to the files of one family.

use crate::support::*;
use serde_json::json;
use strata_gguf::{Value, WeightType};
use strata_runtime::Plan;

const TABLE: &str = "per_layer_token_embd.weight";

#[test]
fn what_a_family_does_not_implement_is_named_from_the_headers() {
    let cases: Vec<(&str, &str, Value, &str)> = vec![
        ("qwen4exp", "hyper_connection.count", 2u32.into(), "must be 4"),
        ("qwen4exp", "attention.compress_ratios", vec![3i32; 9].into(), "a power of two"),
        ("qwen4exp", "attention.indexer.top_k", 102u32.into(), "a multiple of 4"),
        ("qwen4exp", "attention.indexer.key_length", 96u32.into(), "64 or 128"),
        ("qwen4exp", "ple.layers", vec![0i32, 2].into(), "one of the"),
        ("qwen4exp", "ple.head_vocab_sizes", vec![7u64, 7, 0, 7].into(), "from 1 up"),
        ("qwen4exp", "ple.layer_multipliers", vec![3u64, 5].into(), "a list of 3"),
        ("qwen4exp", "ple.conv_kernel", 9u32.into(), "from 2 to 8"),
        ("qwen4exp", "ple.eos_token_id", 1024u32.into(), "from 0 to 1023"),
        ("lfm2moe", "attention.head_count_kv", vec![0i32].into(), "for block 1"),
        ("qwen3next", "ssm.v_head_reordered", true.into(), "must be false"),
        ("minimax-m2", "feed_forward_length", 64u32.into(), "must be 128"),
        ("deepseek2", "attention.temperature_scale", 0.1f32.into(), "not implemented"),
        ("deepseek2", "expert_group_count", 7u32.into(), "equal groups"),
        ("nemotron_h_moe", "moe_latent_size", 64u32.into(), "not implemented"),
        ("nemotron_h_moe", "ssm.state_size", 64u32.into(), "must be 128"),
        ("gpt-oss", "rope.freq_base_swa", 1e4f32.into(), "the other blocks"),
        ("qwen3moe", "expert_group_count", 2u32.into(), "under a softmax"),
        ("lfm2moe", "expert_gating_func", 1u32.into(), "sigmoid"),
        ("gemma4", "attention.shared_kv_layers", 2u32.into(), "end in a window"),
        ("gemma4", "attention.sliding_window_pattern", 6u32.into(), "booleans"),
        ("gemma4", "final_logit_softcapping", (-1f32).into(), "from 1e-6"),
        ("gemma4", "attention.sliding_window", (1u32 << 28).into(), "from 1 to"),
        ("deepseek4", "attention.head_count_kv", 2u32.into(), "must be 1"),
        ("glm5-next", "attention.head_count_kv", vec![0, 3, 0, 3, 3].into(), "must be 1"),
        ("glm5-next", "attention.key_length", 256u32.into(), "must be 512"),
        ("deepseek4", "attention.compress_ratios", vec![8i32; 9].into(), "0, 4 or 128"),
        ("deepseek4", "swiglu_clamp_shexp", 77f32.into(), "one limit"),
        ("deepseek4", "hyper_connection.sinkhorn_iterations", u32::MAX.into(), "from 1 to"),
        ("glm5-next", "rope.dimension_count", 64u32.into(), "not implemented"),
        ("glm5-next", "attention.indexer.kpool_select_tail", false.into(), "not implemented"),
        ("glm5-next", "attention.indexer.types", vec![false; 9].into(), "the first block with attention"),
        ("glm5-next", "kda.gate_lower_bound", 5f32.into(), "negative"),
    ];
    for (family, key, value, text) in cases {
        let key = format!("{family}.{key}");
        let header = headers_with(&small(family), |metadata, _| _ = metadata.set(&key, value));
        assert_says(&refusal(&header.path, json!({})), &["model.gguf", &key, text]);
    }
}

#[test]
fn the_hash_cannot_reach_beyond_its_table() {
    let beyond = vec![0, 0, 0, i64::MAX as u64];
    let header = headers_with(&small("qwen4exp"), |metadata, _| _ = metadata.set("qwen4exp.ple.head_offsets", beyond));
    assert_says(&refusal(&header.path, json!({})), &[TABLE, "the keys imply"]);
}

#[test]
fn both_spellings_of_glm_are_one_architecture() {
    let mut edit = Edit::of(&small("glm5-next"));
    for (key, value) in edit.metadata.clone().iter() {
        edit.metadata.remove(key);
        edit.metadata.set(key.replace("glm5-next.", "glm5next."), value.clone());
    }
    edit.metadata.set("general.architecture", "glm5next");
    let other = edit.write();
    let run = |model: &str| fresh(&open(model, json!({ "mtp": other.path })), &prompt(1, 9), 4);
    assert_eq!(run(&other.path), run(&small("glm5-next")));
}

#[test]
fn integers_are_ids_of_experts_and_nothing_else() {
    let (name, sound) = ("blk.0.ffn_gate_tid2eid.weight", Edit::of(&small("deepseek4")));
    type Change = fn(&mut [f32]);
    let cases: [(&str, WeightType, Change, &str); 5] = [
        (name, WeightType::I32, |ids| *ids.last_mut().unwrap() = 1000.0, "token 1023"),
        (name, WeightType::I32, |ids| ids[0] = -1.0, "[-1, "),
        (name, WeightType::I32, |ids| ids[1] = ids[0], "must differ"),
        (name, WeightType::F32, |_| {}, "must be I32"),
        ("blk.1.attn_norm.weight", WeightType::I32, |_| {}, "holds integers"),
    ];
    for (name, ty, change, text) in cases {
        let mut edit = sound.clone();
        edit.change(name, ty, change);
        assert_says(&refusal(&edit.write().path, json!({})), &["model.gguf", name, text]);
    }
}

#[test]
fn a_side_file_has_its_own_tensors_under_the_names_of_the_models() {
    let [mut trunk, mut side] = Edit::of(&small("deepseek4")).split_off_mtp();
    trunk.metadata.set("deepseek4.nextn_predict_layers", 1u32);
    side.change("output_hc_fn.weight", WeightType::F32, |weights| weights.fill(f32::NAN));
    let [trunk, side] = [trunk, side].map(|edit| edit.write());
    let answer = open(&trunk.path, json!({ "mtp": side.path, "spec": 3 })).generate(request(&prompt(1, 9), 6)).unwrap();
    assert_eq!(bits(&answer), fresh(&open(&small("deepseek4"), json!({})), &prompt(1, 9), 6));
    assert_eq!(answer.summary.drafted, 0, "a head that gives no numbers drafts nothing");
}

#[test]
#[cfg(unix)]
fn an_ngram_table_that_is_cut_short_fails_the_request_however_it_is_read() {
    let mut edit = Edit::of(&small("qwen4exp"));
    let table = edit.take(TABLE);
    let bytes = table.1.len() as u64;
    edit.tensors.push(table);
    let model = edit.write();
    let engines = ["direct", "mmap", "ram"].map(|mode| open(&model.path, json!({ "ple_io": mode })));

    let file = std::fs::File::options().write(true).open(&model.path).unwrap();
    file.set_len(file.metadata().unwrap().len() - bytes / 2).unwrap();
    for engine in engines {
        let error = engine.generate(request(&prompt(1, 70), 2)).unwrap_err();
        assert!(!error.is_bad_input());
        assert_says(&error.to_string(), &["model.gguf", "cut short"]);
    }
}

#[test]
fn an_ngram_table_of_29_gb_takes_no_ram_unasked() {
    let model = headers_with(&small("qwen4exp"), |_, tensors| {
        let table = tensors.iter_mut().find(|info| info.name == TABLE).unwrap();
        (table.ty, table.shape[1]) = (WeightType::IQ4_NL, 800_000_000);
    });
    let plan = |model: &str, mode: &str| Plan::new(&options(model, json!({ "ple_io": mode, "park_mib": 8 })));
    let usual = plan(&small("qwen4exp"), "direct").unwrap();
    for mode in ["direct", "mmap"] {
        assert_eq!(plan(&model.path, mode).unwrap().ram_mib, usual.ram_mib);
    }
}
