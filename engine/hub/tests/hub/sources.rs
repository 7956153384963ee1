//! The forms of a MODEL, the cache, and the seeded models.

use crate::{assert_refused, hub, sha256, text};
use std::fs;
use strata_gguf::{Gguf, WeightType};
use strata_hub::Hub;
use tempfile::tempdir;

/// Recorded references name their model by its hash, so a change here voids them.
#[test]
fn small_presets_keep_their_bytes() {
    let dir = tempdir().unwrap();
    for (model, expected) in [
        ("synth:qwen35moe-small", "34fafa3ced1cd21221af78e21e95ca9650ff11939c58aacec17f9c41bbc9d23e"),
        ("synth:qwen35-small", "091bee327cb3bb5fb4eb2b54262314d2185cf7ddfb4e2c3d5d01b48629e9e229"),
        ("synth:granitemoe-small", "67837f5f03480a92b5b7aa5f34b983e6bc578094e9e7634e2ddfb1eeb612fba0"),
        ("synth:llama-small", "de13206d16ae67504112b3da059f54c9bc96ac6e3340107ab08bb7a7012f30b2"),
        ("synth:qwen4exp-small", "41176c048d8b6b7824b36d071c8cd5ff6b2da25b10414e5027bce2138953d25d"),
        ("synth:lfm2moe-small", "104bb46a0db4fcf26610dcf84d593a0c8808b6d7d81403ed6015a1cecd374f52"),
        ("synth:gemma4-small", "24367495ea8c36ea5137c131cdecb14d3908fb6429c718350a1d11f98edf8b66"),
        ("synth:deepseek4-small", "ff30ae21ffdd2565c513fb7820b6d67c075dcf45c85420b3b15f0ed3083b9164"),
        ("synth:glm5-next-small", "4e83cb2f07695f025e46d5c3b218696d641fdc5b3e489b8edd0a18b1a170f363"),
        ("synth:qwen35moe-small:q4_k", "dab6d86bf2c83f3969a8580be1feaebbe9217740a21b7a484cb85db8663215e9"),
        ("synth:qwen35moe-small:q2_0", "833e784d3492a64b68e3b1ce63d6a95ff26f486c7d842031ef0f147fea9e7cfc"),
    ] {
        assert_eq!(sha256(&fs::read(hub(dir.path()).resolve(model).unwrap()).unwrap()), expected, "{model}");
    }
}

#[test]
#[ignore = "writes 2.8 GB"]
fn the_4block_preset_keeps_its_bytes() {
    let dir = tempdir().unwrap();
    let path = hub(dir.path()).resolve("synth:qwen35moe-4block").unwrap();
    assert_eq!(sha256(&fs::read(path).unwrap()), "9e6dc9481bfd357c1be5ddecce99c032bd00a66e4a741f381bad7f5397bc0510");
}

#[test]
fn a_small_preset_takes_every_type() {
    let dir = tempdir().unwrap();
    for &ty in WeightType::ALL {
        let model = Gguf::open(hub(dir.path()).resolve(&format!("synth:llama-small:{ty}")).unwrap()).unwrap();
        assert!(model.tensors().iter().all(|tensor| tensor.ty == if tensor.rows() > 1 { ty } else { WeightType::F32 }));
        let values = model.tensor("blk.1.attn_v.weight").unwrap().to_f32();
        let gain = values.iter().map(|value| value * value).sum::<f32>() / 256.0;
        assert!((0.9..1.1).contains(&gain), "{ty}: {gain}");
    }
}

#[test]
fn converting_a_file_keeps_its_table_of_experts() {
    let dir = tempdir().unwrap();
    let (from, to) = (hub(dir.path()).resolve("synth:deepseek4-small").unwrap(), dir.path().join("q8_0.gguf"));
    hub(dir.path()).import(text(&from), &to, Some(WeightType::Q8_0)).unwrap();
    let [from, to] = [from, to].map(|path| Gguf::open(path).unwrap());
    assert_eq!(to.tensor("blk.0.attn_kv.weight").unwrap().ty, WeightType::Q8_0);
    let [from, to] = [&from, &to].map(|model| model.tensor("blk.0.ffn_gate_tid2eid.weight").unwrap());
    assert!(to.ty == WeightType::I32 && to.data() == from.data());
}

#[test]
fn the_cache_makes_a_model_once_and_mends_it() {
    let dir = tempdir().unwrap();
    let resolve = |model| hub(dir.path()).resolve(model).unwrap();
    let made_at = |model| resolve(model).metadata().unwrap().modified().unwrap();
    let spellings = ["synth:llama-small", "synth:llama-small:F32", "Synth:Llama-Small"];
    let times = std::thread::scope(|scope| {
        spellings.map(|model| scope.spawn(move || made_at(model))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(times, [made_at(spellings[0]); 3]);

    let path = resolve(spellings[0]);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert!(fs::read(resolve(spellings[0])).unwrap() == whole);
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_folder_stands_for_its_only_model() {
    let dir = tempdir().unwrap();
    let resolve = || hub(dir.path()).resolve(text(dir.path()));
    assert_refused(resolve(), "holds no GGUF or safetensors");
    for name in ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-F16.gguf"] {
        fs::write(dir.path().join(name), "").unwrap();
    }
    assert_eq!(resolve().unwrap(), dir.path().join("a-00001-of-00002.gguf"));
    fs::write(dir.path().join("b.gguf"), "").unwrap();
    assert_refused(resolve(), "a-00001-of-00002.gguf, b.gguf");
    fs::write(dir.path().join("out-00000.safetensors"), "").unwrap();
    assert_refused(resolve(), "colibri container");
}

#[test]
fn mistyped_models_say_what_to_type() {
    let dir = tempdir().unwrap();
    for (model, cause) in [
        ("", "hf:owner/repo"),
        ("absent.gguf", "no such file"),
        ("llama-small", "synth:llama-small"),
        ("synth:lama", "llama-small"),
        ("synth:llama-small:q9", "q8_0"),
        ("hf:repo", "hf:owner/repo"),
        ("hf:../x", "hf:owner/repo"),
        ("hf:a/b@../c", "hf:owner/repo"),
        ("hf:a/b:", "hf:owner/repo"),
        ("hf:a/b", "HF_HUB_OFFLINE"),
        ("https://example.invalid/a/b", "hf:owner/repo"),
    ] {
        assert_refused(hub(dir.path()).resolve(model), cause);
    }
}

#[test]
fn settings_follow_the_usual_variables() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("token"), "saved\n").unwrap();
    let with = |vars: &[(&str, &str)]| Hub::from_vars(|name| Some(vars.iter().find(|var| var.0 == name)?.1.into()));
    let hub = with(&[("XDG_CACHE_HOME", "x"), ("STRATA_CACHE", ""), ("HF_HOME", text(dir.path()))]);
    assert_eq!((hub.cache, hub.hf_cache), ("x/strata".into(), dir.path().join("hub")));
    assert_eq!((hub.token.as_deref(), hub.offline), (Some("saved"), false));
    let hub = with(&[("STRATA_CACHE", "s"), ("HF_HUB_CACHE", "h"), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!((hub.cache, hub.hf_cache), ("s".into(), "h".into()));
    assert_eq!((hub.token.as_deref(), hub.offline), (Some("given"), true));
}
