//! The variants of real files run, and what cannot be run is named.

use crate::support::*;
use serde_json::json;
use strata_gguf::{Gguf, Value, WeightType, Writer};
use strata_runtime::Plan;

/// Joins tensors row-wise wherever a block has all of them, within each expert if they are stacks.
fn merge(edit: &mut Edit, parts: &[&str], merged: &str) {
    for block in 0..5 {
        let names: Vec<_> = parts.iter().map(|part| format!("blk.{block}.{part}.weight")).collect();
        if names.iter().all(|name| edit.tensors.iter().any(|(info, _)| info.name == *name)) {
            let parts: Vec<_> = names.iter().map(|name| edit.take(name)).collect();
            let mut info = parts[0].0.clone();
            assert!(parts.iter().all(|part| part.0.ty == info.ty));
            (info.name, info.shape[1]) =
                (format!("blk.{block}.{merged}.weight"), parts.iter().map(|part| part.0.shape[1]).sum());
            let experts = info.shape.get(2).copied().unwrap_or(1);
            let pieces =
                |expert| parts.iter().map(move |(_, bytes)| bytes.chunks(bytes.len() / experts).nth(expert).unwrap());
            edit.tensors.push((info, (0..experts).flat_map(pieces).collect::<Vec<_>>().concat()));
        }
    }
}

#[test]
fn other_spellings_of_the_same_model_give_the_same_bits() {
    let model = "synth:qwen35moe-small:q8_0";
    let expected = answer(model, json!({}));
    let variants: [fn(&mut Edit); 5] = [
        |edit| {
            merge(edit, &["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps");
            merge(edit, &["attn_qkv", "attn_gate"], "attn_qkv_gate");
            merge(edit, &["ssm_beta", "ssm_alpha"], "ssm_beta_alpha");
            merge(edit, &["attn_q", "attn_k", "attn_v"], "attn_qkv");
        },
        |edit| {
            edit.tensors.retain(|(info, _)| !info.name.starts_with("blk.4."));
            edit.metadata.set("qwen35moe.block_count", 4u32).remove("qwen35moe.nextn_predict_layers");
            let gates = edit.tensors.iter_mut().filter(|(info, _)| info.name.contains("ffn_gate_inp_shexp"));
            gates.for_each(|(info, _)| info.shape = vec![256, 1]);
        },
        |edit| edit.tensors.retain(|(info, _)| !info.name.starts_with("blk.4.")),
        |edit| {
            edit.metadata.set("qwen35moe.full_attention_interval", 3u32).remove("qwen35moe.nextn_predict_layers");
            edit.metadata.set("qwen35moe.attention.recurrent_layers", vec![true, false, true, false, false]);
        },
        |edit| {
            edit.take("blk.4.nextn.shared_head_norm.weight");
            for name in ["embed_tokens", "shared_head_head"] {
                edit.put(&format!("blk.4.nextn.{name}.weight"), &[256, 1024], WeightType::F16, &[0.5; 256 * 1024]);
            }
        },
    ];
    for (index, variant) in variants.into_iter().enumerate() {
        let mut edit = Edit::of(model);
        variant(&mut edit);
        assert_eq!(answer(&edit.write().path, json!({ "spec": 2 })), expected, "variant {index}");
    }
}

#[test]
fn a_missing_head_is_the_embedding() {
    let mut tied = Edit::of(MOE);
    tied.take("output.weight");
    let (mut copied, mut embedding) = (tied.clone(), tied.clone().take("token_embd.weight"));
    embedding.0.name = "output.weight".into();
    copied.tensors.push(embedding);
    assert_eq!(answer(&tied.write().path, json!({ "mtp": 1 })), answer(&copied.write().path, json!({})));
}

/// The mean distance between two models' logits.
fn distance(models: [&str; 2]) -> f32 {
    let [a, b] = models.map(|model| {
        let mut all = Vec::new();
        open(model, json!({})).logits(&prompt(1, 24), 20, 0, |_, logits| all.extend(logits)).unwrap();
        all
    });
    mean_distance(&a, &b)
}

#[test]
fn a_few_tensors_of_another_type_run() {
    let model = "synth:qwen35moe-small:q8_0";
    let mut edit = Edit::of(model);
    edit.change("blk.0.attn_qkv.weight", WeightType::F16, |_| {});
    edit.change("blk.2.ssm_alpha.weight", WeightType::BF16, |_| {});
    edit.change("blk.2.ssm_beta.weight", WeightType::F32, |_| {});
    edit.change("blk.1.attn_norm.weight", WeightType::F16, |_| {});
    let distance = distance([model, &edit.write().path]);
    assert!(distance < 0.15, "{distance}");
}

#[test]
fn rope_divisors_and_linear_scaling_stretch_the_angles_alike() {
    let (mut divided, mut scaled) = (Edit::of(LLAMA), Edit::of(LLAMA));
    divided.put("rope_freqs.weight", &[64], WeightType::F32, &[4.0; 64]);
    scaled.metadata.set("llama.rope.scaling.type", "linear").set("llama.rope.scaling.factor", 4f32);
    let stretched = answer(&divided.write().path, json!({}));
    assert_eq!(stretched, answer(&scaled.write().path, json!({})));
    assert_ne!(stretched, answer(LLAMA, json!({})));
}

#[test]
fn mixtral_is_granite_without_its_scalars() {
    let mut granite = Edit::of(GRANITE);
    for key in ["embedding_scale", "residual_scale", "logit_scale"] {
        granite.metadata.set(format!("granitemoe.{key}"), 1f32);
    }
    granite.metadata.remove("granitemoe.attention.scale");
    let mut mixtral = granite.clone();
    for (key, value) in granite.metadata.iter() {
        mixtral.metadata.set(key.replace("granitemoe.", "llama."), value.clone());
    }
    mixtral.metadata.set("general.architecture", "llama");
    assert_eq!(answer(&mixtral.write().path, json!({})), answer(&granite.write().path, json!({})));
}

#[test]
fn shards_run_with_an_empty_first_one_and_a_layer_across_two() {
    let edit = Edit::of(MOE);
    let shards = edit.write_with(|prefix, infos| {
        let cut = infos.iter().position(|info| info.name == "blk.1.ffn_up_exps.weight").unwrap();
        Writer::create_split(prefix, &edit.metadata, &[&[], &infos[..cut], &infos[cut..]]).unwrap()
    });
    let shard = |number: usize| shards.folder.path().join(format!("model-0000{number}-of-00003.gguf"));
    // Caches of downloads hold links to files with other names.
    #[cfg(unix)]
    for number in 1..=3 {
        let blob = shards.folder.path().join(format!("blob{number}"));
        std::fs::rename(shard(number), &blob).unwrap();
        std::os::unix::fs::symlink(blob, shard(number)).unwrap();
    }
    assert_eq!(answer(&shards.path, json!({ "cap": 1, "expert_cache": 0 })), answer(MOE, json!({})));
    std::fs::remove_file(shard(3)).unwrap();
    assert_says(&refusal(&shards.path, json!({})), &["shard 3 of 3 is missing"]);
}

#[test]
fn keys_that_cannot_be_honoured_are_named() {
    let cases: [(&str, Value, &str); 25] = [
        (
            "general.architecture",
            "mamba".into(),
            "`mamba` is not supported; the known ones are qwen35moe, qwen35, qwen4exp, lfm2moe",
        ),
        ("qwen35moe.block_count", 4_000_000u32.into(), "is missing"),
        ("qwen35moe.embedding_length", 512u32.into(), "`token_embd.weight` has the shape [256, 1024]"),
        ("qwen35moe.context_length", (1u32 << 28).into(), "context_length` is 268435456"),
        ("qwen35moe.attention.head_count", u64::MAX.into(), "head_count"),
        ("qwen35moe.attention.head_count_kv", 3u32.into(), "a divisor"),
        ("qwen35moe.attention.key_length", 96u32.into(), "96 wide"),
        ("qwen35moe.attention.layer_norm_rms_epsilon", f32::NAN.into(), "epsilon"),
        ("qwen35moe.attention.recurrent_layers", vec![true].into(), "recurrent_layers"),
        ("qwen35moe.rope.scaling.type", "longrope".into(), "is \"longrope\""),
        ("qwen35moe.rope.dimension_count", 66u32.into(), "at most 64"),
        ("qwen35moe.expert_used_count", 17u32.into(), "at most 16"),
        ("qwen35moe.ssm.v_head_reordered", false.into(), "order of heads"),
        ("qwen35moe.ssm.state_size", 64u32.into(), "must be 128"),
        ("qwen35moe.nextn_predict_layers", 5u32.into(), "less than the 5 blocks"),
        ("qwen35moe.nextn_predict_layers", 2u32.into(), "block 3 is no MTP block"),
        ("qwen35moe.rope.dimension_count", 0u32.into(), "dimension_count` is 0"),
        ("qwen35moe.rope.freq_base", 1f32.into(), "freq_base` is 1.0, but must be from 2.0"),
        ("qwen35moe.attention.layer_norm_rms_epsilon", 1f32.into(), "epsilon` is 1.0"),
        ("qwen35moe.rope.dimension_sections", vec![6, -5, 5, 0].into(), "three counts of pairs"),
        ("qwen35moe.rope.dimension_sections", vec![1; 9999].into(), "...] (9999 items)"),
        ("prism.hadamard.version", 1u32.into(), "`prism.hadamard.version` says that the weights are rotated"),
        ("general.architecture", "\u{1b}[2J".into(), "is \"\\u{1b}[2J\""),
        ("tokenizer.ggml.pre", "klingon".into(), "klingon"),
        ("tokenizer.chat_template", 7u32.into(), "must be a string"),
    ];
    for (key, value, text) in cases {
        let header = headers_with(MOE, |metadata, _| _ = metadata.set(key, value));
        let said = refusal(&header.path, json!({}));
        assert_says(&said, &["model.gguf", text]);
        assert_eq!(Plan::new(&options(&header.path, json!({}))).unwrap_err().to_string(), said);
    }
}

#[test]
fn no_key_of_any_family_takes_an_impossible_value() {
    // The converter writes these, and llama.cpp has no use for them either, or only with images.
    const UNUSED: [&str; 9] = [
        "qwen35moe.rope.section_order",
        "gpt-oss.feed_forward_length",
        "nemotron_h_moe.attention.layer_norm_epsilon",
        "nemotron_h_moe.expert_shared_count",
        "nemotron_h_moe.rope.scaling.type",
        "glm5-next.attention.value_length",
        "glm5-next.rope.freq_base",
        "qwen3moe.feed_forward_length",
        "qwen3next.feed_forward_length",
    ];
    let mut missed = Vec::new();
    for preset in strata_hub::presets().filter(|name| name.ends_with("-small")) {
        let model = resolve(&format!("synth:{preset}:q8_0"));
        let metadata = Gguf::open(&model).unwrap().metadata().clone();
        let family = metadata.string("general.architecture").unwrap();
        let own = metadata.iter().filter(|(key, _)| key.starts_with(family));
        let cases = own.flat_map(|(key, value)| {
            let wrong = match value {
                Value::F32(_) => [f32::NAN.into(), 3e38f32.into()],
                Value::Array(_) => [Vec::<i32>::new().into(), "text".into()],
                _ => [(1u64 << 40).into(), (-1).into()],
            };
            wrong.map(|value| (key.to_owned(), value))
        });
        let scaling = format!("{family}.rope.scaling.type");
        let has_yarn = ["deepseek", "gpt-oss", "granitemoe", "llama", "qwen"].iter().any(|it| family.starts_with(it));
        let unknown = Value::from(if has_yarn { "longrope" } else { "yarn" });
        for (key, value) in cases.chain([(scaling, unknown)]).filter(|(key, _)| !UNUSED.contains(&key.as_str())) {
            let what = format!("{key} = {value}");
            let header = headers_with(&model, |metadata, _| _ = metadata.set(&key, value));
            let error = Plan::new(&options(&header.path, json!({ "mtp": "auto" }))).err();
            if !error.as_ref().is_some_and(|error| error.is_bad_input() && error.to_string().contains(&key)) {
                missed.push(format!("{what}: {error:?}"));
            }
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn a_key_of_another_architecture_gets_a_warning() {
    let warnings = |model: &str| Plan::new(&options(model, json!({}))).unwrap().warnings.join("\n");
    let header = headers_with(LLAMA, |metadata, _| _ = metadata.set("llama.attention.sliding_window", 16u32));
    assert_says(&warnings(&header.path), &["`llama.attention.sliding_window` has no effect"]);
    for model in [GRANITE, &small("gemma4"), &small("deepseek4")] {
        assert!(!warnings(model).contains("no effect"), "{model}");
    }
}

#[test]
fn rope_divisors_must_be_positive() {
    for divisor in [0.0, f32::NAN] {
        let mut edit = Edit::of(LLAMA);
        edit.put("rope_freqs.weight", &[64], WeightType::F32, &[divisor; 64]);
        assert_says(&refusal(&edit.write().path, json!({})), &["model.gguf", "`rope_freqs.weight` holds"]);
    }
}

#[test]
fn the_mtp_file_of_a_wider_model_is_named() {
    let side = headers_with(MOE, |metadata, _| _ = metadata.set("qwen35moe.embedding_length", 512u32));
    assert_says(&refusal(MOE, json!({ "mtp": side.path })), &[&side.path, "the MTP file that came with the model"]);
}

#[test]
fn a_tensor_too_many_or_too_few_is_named() {
    let mut edit = Edit::of(LLAMA);
    edit.put("blk.1.attn_norm.bias", &[256], WeightType::F32, &[0.1; 256]);
    assert_says(&refusal(&edit.write().path, json!({})), &["blk.1.attn_norm.bias", "change the answers"]);
    edit.take("blk.0.ffn_up.weight");
    assert_says(&refusal(&edit.write().path, json!({})), &["`blk.0.ffn_up.weight` is missing"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_that_changes_under_the_engine_stops_it_by_name() {
    let other = std::fs::read(resolve(LLAMA)).unwrap();
    for (bytes, change) in [(&other[..100], "cut short"), (&[other.clone(), vec![0; 80 << 20]].concat(), "overwritten")]
    {
        let file = Edit::of(MOE).write();
        let engine = open(&file.path, json!({ "cap": 1, "expert_cache": 0 }));
        fresh(&engine, &prompt(1, 9), 2);
        std::fs::write(&file.path, bytes).unwrap();
        let error = engine.generate(request(&prompt(2, 9), 2)).unwrap_err();
        assert_says(&error.to_string(), &["model.gguf has changed", change]);
        assert_eq!(engine.health(), Err(error));
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_takes_the_model_s_name_changes_no_answer() {
    let (file, expected) = (Edit::of(MOE).write(), answer(MOE, json!({})));
    let engine = open(&file.path, json!({ "cap": 1, "expert_cache": 0 }));
    let before = fresh(&engine, &prompt(1, 9), 4);
    std::fs::rename(&Edit::of(LLAMA).write().path, &file.path).unwrap();
    assert_eq!(fresh(&engine, &prompt(1, 9), 4), before);
    assert_ne!(answer(&file.path, json!({})), expected);
}
