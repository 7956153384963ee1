//! Importing checkpoints, and converting GGUF files.

use crate::checkpoint::Checkpoint;
use crate::{assert_refused, hub, text};
use serde_json::json;
use std::fs;
use std::path::Path;
use strata_gguf::Gguf;
use strata_gguf::WeightType::{self, *};
use tempfile::{TempDir, tempdir};

/// Imports `checkpoint` after `damage` has had its folder.
fn try_import(
    checkpoint: &Checkpoint,
    quant: WeightType,
    damage: impl Fn(&Path),
) -> strata_hub::Result<(Gguf, TempDir)> {
    let dir = tempdir().unwrap();
    let (folder, out) = (dir.path().join("model"), dir.path().join("out.gguf"));
    checkpoint.write(&folder);
    damage(&folder);
    let result = hub(dir.path()).import(text(&folder), &out, Some(quant));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1 + usize::from(result.is_ok()));
    result.map(|()| (Gguf::open(out).unwrap(), dir))
}

fn import(checkpoint: &Checkpoint, quant: WeightType) -> (Gguf, TempDir) {
    try_import(checkpoint, quant, |_| {}).unwrap()
}

/// Checks that every `step`th value of `name` is the one at those multiples of `step` in `source`.
#[track_caller]
fn assert_moved(model: &Gguf, name: &str, checkpoint: &Checkpoint, source: &str, step: usize, from: &[usize]) {
    let found: Vec<_> = model.tensor(name).unwrap().to_f32().into_iter().step_by(step).take(from.len()).collect();
    assert_eq!(found, from.iter().map(|from| checkpoint.value(source, from * step)).collect::<Vec<_>>(), "{name}");
}

#[test]
fn llama_pairs_its_rope_rows() {
    let checkpoint = Checkpoint::llama();
    let (model, _dir) = import(&checkpoint, F32);
    let paired = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15, 16, 24];
    assert_moved(&model, "blk.0.attn_q.weight", &checkpoint, "q_proj.weight", 256, &paired);
    assert_moved(&model, "blk.0.attn_k.weight", &checkpoint, "k_proj.weight", 256, &paired[..16]);
    assert_moved(&model, "blk.0.attn_v.weight", &checkpoint, "v_proj.weight", 256, &[0, 1, 2]);
    assert_moved(&model, "blk.0.ffn_norm.weight", &checkpoint, "post_attention_layernorm.weight", 1, &[0, 1]);
    assert_eq!(model.metadata().f32("llama.rope.freq_base").unwrap(), 500.0);
    assert!(model.tensor("output.weight").is_none());
}

#[test]
fn llama_3_slows_its_low_frequencies() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["rope_scaling"] = json!({"rope_type": "llama3", "original_max_position_embeddings": 64});
    let divisors = import(&checkpoint, F32).0.tensor("rope_freqs.weight").unwrap().to_f32();
    // Pair 2 turns 2.154 times in 64 positions, so 38.5% of it is kept.
    assert_eq!((&divisors[..2], &divisors[3..]), (&[1.0; 2][..], &[8.0; 5][..]));
    assert!((divisors[2] - 2.166).abs() < 0.001, "{divisors:?}");
}

#[test]
fn experts_are_stacked_or_split() {
    let checkpoint = Checkpoint::mixtral();
    let (model, _dir) = import(&checkpoint, F32);
    for (name, source) in [("gate", "1.w1.weight"), ("up", "1.w3.weight"), ("down", "1.w2.weight")] {
        assert_eq!(
            model.tensor(&format!("blk.0.ffn_{name}_exps.weight")).unwrap().to_f32()[2048 + 5],
            checkpoint.value(source, 5)
        );
    }
    assert_moved(&model, "output.weight", &checkpoint, "lm_head.weight", 1, &[0]);

    let checkpoint = Checkpoint::granite();
    let (model, _dir) = import(&checkpoint, F32);
    assert_moved(&model, "blk.0.ffn_gate_exps.weight", &checkpoint, "input_linear.weight", 2048, &[0, 2]);
    assert_moved(&model, "blk.0.ffn_up_exps.weight", &checkpoint, "input_linear.weight", 2048, &[1, 3]);
    assert_eq!(model.metadata().f32("granitemoe.logit_scale").unwrap(), 6.0);
}

#[test]
fn qwen_reorders_value_heads_and_bakes_in_its_norms() {
    let checkpoint = Checkpoint::qwen();
    let (model, _dir) = import(&checkpoint, F32);
    let (heads, after_keys) = ([0, 3, 1, 4, 2, 5], [0, 1, 2, 3, 4, 7, 5, 8, 6, 9]);
    for (name, source, step, from) in [
        ("blk.0.attn_qkv.weight", "in_proj_qkv.weight", 4 * 256, &after_keys[..]),
        ("blk.0.ssm_conv1d.weight", "conv1d.weight", 4 * 4, &after_keys),
        ("blk.0.attn_gate.weight", "in_proj_z.weight", 4 * 256, &heads),
        ("blk.0.ssm_alpha.weight", "in_proj_a.weight", 256, &heads),
        ("blk.0.ssm_beta.weight", "in_proj_b.weight", 256, &heads),
        ("blk.0.ssm_dt.bias", "dt_bias", 1, &heads),
        ("blk.0.ssm_out.weight", "out_proj.weight", 4, &heads),
        ("blk.0.ssm_norm.weight", "linear_attn.norm.weight", 1, &[0, 1]),
        ("blk.1.attn_q.weight", "q_proj.weight", 256, &[0, 1, 2]),
        ("blk.1.nextn.eh_proj.weight", "mtp.fc.weight", 256, &[0, 1]),
    ] {
        assert_moved(&model, name, &checkpoint, source, step, from);
    }
    for (name, source) in [
        ("output_norm.weight", "model.norm.weight"),
        ("blk.1.attn_k_norm.weight", "k_norm.weight"),
        ("blk.1.nextn.enorm.weight", "norm_embedding.weight"),
        ("blk.1.nextn.hnorm.weight", "norm_hidden.weight"),
        ("blk.1.nextn.shared_head_norm.weight", "mtp.norm.weight"),
    ] {
        assert_eq!(model.tensor(name).unwrap().to_f32()[0], checkpoint.value(source, 0) + 1.0, "{name}");
    }
    let decay = model.tensor("blk.0.ssm_a").unwrap().to_f32()[1];
    assert!(((-decay).ln() - checkpoint.value("A_log", 3)).abs() < 1e-5);
    let key = |name| model.metadata().f32(&format!("qwen35moe.{name}")).unwrap();
    assert_eq!(
        ["block_count", "nextn_predict_layers", "rope.dimension_count", "rope.freq_base"].map(key),
        [2.0, 1.0, 4.0, 7.0]
    );
}

#[test]
fn tokenizers_become_keys() {
    let mut checkpoint = Checkpoint::llama();
    let (model, _dir) = import(&checkpoint, F32);
    let keys = model.metadata();
    assert_eq!(keys.strings("tokenizer.ggml.tokens").unwrap()[2..6], ["ab", "<s>", "<think>", "[PAD5]"]);
    assert_eq!(keys.ints("tokenizer.ggml.token_type").unwrap()[2..6], [1, 3, 4, 5]);
    assert_eq!(keys.strings("tokenizer.ggml.merges").unwrap(), ["a b"]);
    assert_eq!(["bos", "eos"].map(|name| keys.usize(&format!("tokenizer.ggml.{name}_token_id")).unwrap()), [3, 3]);
    assert_eq!(["tokenizer.ggml.pre", "tokenizer.chat_template"].map(|key| keys.string(key).unwrap()), ["gpt-2", "T"]);
    assert!(!keys.bool("tokenizer.ggml.add_bos_token").unwrap());

    checkpoint.tokenizer = json!({
        "model": {"byte_fallback": true, "vocab": {"<0x0A>": 0, "ab": 1, "ba": 2}, "merges": ["b a", "a b"]},
        "normalizer": {"normalizers": [{"type": "Prepend"}]},
        "post_processor": {"single": [{"SpecialToken": {"id": "<s>"}}]},
    });
    let (model, _dir) = import(&checkpoint, F32);
    let keys = model.metadata();
    assert_eq!(keys.string("tokenizer.ggml.model").unwrap(), "llama");
    assert_eq!(keys.f32s("tokenizer.ggml.scores").unwrap()[1..3], [-1.0, 0.0]);
    assert_eq!(keys.ints("tokenizer.ggml.token_type").unwrap()[..2], [6, 1]);
    assert!(
        keys.bool("tokenizer.ggml.add_bos_token").unwrap() && keys.bool("tokenizer.ggml.add_space_prefix").unwrap()
    );
}

#[test]
fn each_row_gets_a_type_that_fits_it() {
    let (direct, _dir) = import(&Checkpoint::granite(), Q4_K);
    let names = ["token_embd", "blk.0.ffn_up_exps", "blk.0.attn_output", "blk.0.ffn_down_exps", "blk.0.ffn_gate_inp"];
    assert_eq!(names.map(|name| direct.tensor(&format!("{name}.weight")).unwrap().ty), [Q6_K, Q4_K, Q5_0, F16, F32]);

    // By way of an F32 file, and then copied, the result is the same.
    let (exact, dir) = import(&Checkpoint::granite(), F32);
    let (converted, copied) = (dir.path().join("converted.gguf"), dir.path().join("copied.gguf"));
    hub(dir.path()).import(text(&exact.paths()[0]), &converted, Some(Q4_K)).unwrap();
    hub(dir.path()).import(text(&converted), &copied, None).unwrap();
    assert!(fs::read(copied).unwrap() == fs::read(&direct.paths()[0]).unwrap());
}

#[test]
fn what_would_be_ignored_is_refused() {
    for (key, value, cause) in [
        ("model_type", json!("gpt2"), "`gpt2` cannot be imported"),
        ("quantization_config", json!({}), "already quantized"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("sliding_window", json!(16), "sliding_window"),
        ("rope_scaling", json!({"type": "yarn"}), "yarn"),
        ("rope_scaling", json!({"factor": 4.0}), "with a `rope_type`"),
        ("rope_scaling", json!("yarn"), "with a `rope_type`"),
        ("rope_scaling", json!({"type": "llama3", "low_freq_factor": 4.0}), "must be below"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("sliding_window", json!("16"), "sliding_window"),
        ("tie_word_embeddings", json!("no"), "true or false"),
        ("rms_norm_eps", json!(1e-300), "a positive number"),
        ("hidden_size", json!(null), "`hidden_size` is missing"),
        ("num_hidden_layers", json!(1u64 << 40), "from 1 to"),
        ("num_key_value_heads", json!(0), "from 1 to"),
        ("num_hidden_layers", json!(2), "layers.1.input_layernorm.weight` is missing"),
        ("tie_word_embeddings", json!(false), "`lm_head.weight` is missing"),
        ("intermediate_size", json!(9), "[8, 256], but config.json implies [9, 256]"),
        ("vocab_size", json!(4), "<think>"),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config[key] = value;
        assert_refused(try_import(&checkpoint, F32, |_| {}), cause);
    }
    // A model's card may say to add this key, though its configuration has the newer one.
    let mut checkpoint = Checkpoint::qwen();
    checkpoint.config["text_config"]["rope_scaling"] = json!({"rope_type": "yarn", "factor": 4.0});
    assert_refused(try_import(&checkpoint, F32, |_| {}), "yarn");

    let mut checkpoint = Checkpoint::llama();
    assert_refused(try_import(&checkpoint, IQ2_XS, |_| {}), "read but not written");
    checkpoint.add("model.layers.0.", &[("self_attn.q_proj.bias", &[32])]);
    assert_refused(try_import(&checkpoint, F32, |_| {}), "q_proj.bias");
    checkpoint.tokenizer["pre_tokenizer"] = json!({"type": "Whitespace"});
    assert_refused(try_import(&checkpoint, F32, |_| {}), "pre_tokenizer");
}

#[test]
fn damaged_checkpoints_are_named() {
    let checkpoint = Checkpoint::llama();
    let shard = &checkpoint.files()["model-1.safetensors"];
    let with_nan = [&shard[..shard.len() - 4], &f32::NAN.to_le_bytes()].concat();
    for (name, bytes, cause) in [
        ("model-1.safetensors", &shard[..shard.len() - 4], "cut short"),
        ("model-1.safetensors", &with_nan, "holds NaN"),
        ("model-1.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors.index.json", br#"{"weight_map": {"a": "../b"}}"#, "not the name of a file"),
        ("model.safetensors.index.json", b"{}", "`weight_map` is missing"),
        ("config.json", b"{", "not valid JSON"),
        ("tokenizer_config.json", b"[1]", "no JSON object"),
        ("tokenizer.json", br#"{"model": {"vocab": {"a": 1, "b": 1}, "merges": []}}"#, "the same id"),
    ] {
        assert_refused(try_import(&checkpoint, Q8_0, |folder| fs::write(folder.join(name), bytes).unwrap()), cause);
    }
    let swell = |folder: &Path| fs::File::create(folder.join("config.json")).unwrap().set_len(81 << 20).unwrap();
    assert_refused(try_import(&checkpoint, Q8_0, swell), "at most 80 MiB");
    for name in ["model-0.safetensors", "tokenizer.json"] {
        assert_refused(try_import(&checkpoint, Q8_0, |folder| fs::remove_file(folder.join(name)).unwrap()), name);
    }
}

#[test]
fn an_import_overwrites_nothing() {
    let dir = tempdir().unwrap();
    let (hub, out) = (hub(dir.path()), dir.path().join("out.gguf"));
    assert_refused(hub.import("synth:llama-small:q8_0", &out, Some(Q4_K)), "give one of them");
    assert_refused(hub.import("synth:llama-small", dir.path().join("absent/out.gguf"), None), "no folder");
    fs::write(&out, "mine").unwrap();
    assert_refused(hub.import("synth:llama-small", &out, None), "exists already");
    assert_eq!(fs::read(out).unwrap(), b"mine");
}

#[test]
fn a_changed_folder_is_imported_again() {
    let dir = tempdir().unwrap();
    let (folder, mut checkpoint) = (dir.path().join("model"), Checkpoint::llama());
    let resolve = || hub(dir.path()).resolve(text(&folder)).unwrap();
    checkpoint.write(&folder);
    assert_eq!(resolve(), resolve());
    checkpoint.config["rope_theta"] = json!(12345.0);
    checkpoint.write(&folder);
    assert_eq!(Gguf::open(resolve()).unwrap().metadata().f32("llama.rope.freq_base").unwrap(), 12345.0);
}

#[test]
fn a_folder_that_is_renamed_or_touched_is_imported_once() {
    let dir = tempdir().unwrap();
    let [first, second] = ["model", "renamed"].map(|name| dir.path().join(name));
    Checkpoint::llama().write(&first);
    let imported = hub(dir.path()).resolve(text(&first)).unwrap();
    fs::rename(first, &second).unwrap();
    let weights = fs::File::options().write(true).open(second.join("model-0.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    // Windows lets nobody map a model that is open for writing.
    drop(weights);
    assert_eq!(hub(dir.path()).resolve(text(&second)).unwrap(), imported);
    assert_eq!(fs::read_dir(imported.parent().unwrap()).unwrap().count(), 1);
}
