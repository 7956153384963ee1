//! Oracles pass on the right model, and fail on a wrong one.

use crate::support::*;
use serde_json::Value;
use strata_gguf::{Gguf, Writer};

/// The small model, with the metadata and the tensors that `edit` and `edit_tensor` leave.
pub fn write_model(bench: &Bench, edit: impl Fn(&mut strata_gguf::Metadata), edit_tensor: impl Fn(&str, &mut [u8])) {
    write_edited(bench, MODEL, edit, edit_tensor);
}

fn write_edited(
    bench: &Bench,
    preset: &str,
    edit: impl Fn(&mut strata_gguf::Metadata),
    edit_tensor: impl Fn(&str, &mut [u8]),
) {
    let file = Gguf::open(model_file(preset)).unwrap();
    let mut metadata = file.metadata().clone();
    edit(&mut metadata);
    let infos: Vec<_> = file.tensors().iter().map(|tensor| tensor.info()).collect();
    let mut writer = Writer::create(bench.path("edited.gguf"), &metadata, &infos).unwrap();
    for tensor in file.tensors() {
        let mut bytes = tensor.data().to_vec();
        edit_tensor(&tensor.name, &mut bytes);
        writer.write(&bytes).unwrap();
    }
    writer.finish().unwrap();
}

pub fn change_rope_base(metadata: &mut strata_gguf::Metadata) {
    metadata.set("qwen35moe.rope.freq_base", 1e7f32);
}

fn reference(name: &str) -> Value {
    serde_json::from_str(&std::fs::read_to_string(references().join(format!("synth-{name}.json"))).unwrap()).unwrap()
}

fn judged(bench: &Bench, model: &str) -> Value {
    judged_by(bench, model, "f16", reference("qwen35moe-small.f16"))
}

/// Runs the two recorded oracles on `model`, with the shortest cases of a reference relabelled as that model's.
fn judged_by(bench: &Bench, model: &str, kv: &str, mut reference: Value) -> Value {
    bench.write(
        "m.toml",
        format!("repeats = 1\nreferences = 'refs'{TINY}[[oracle]]\nkind = 'reference'\n[[oracle]]\nkind = 'exact'"),
    );
    let arguments = format!("run m.toml --model {model} --set kv={kv} --out run --force");
    std::fs::remove_dir_all(bench.path("refs")).ok();
    assert_has(&bench.exits(0, &arguments), &["no reference"]);
    let report = bench.report("run");
    let id = report["runs"][0]["provenance"]["models"].as_object().unwrap().values().next().unwrap();

    reference["model_sha256"] = id["digest"].as_str().unwrap().strip_prefix("sha256:").into();
    reference["model_bytes"] = id["bytes"].clone();
    reference["kv"] = kv.into();
    reference["cases"].as_array_mut().unwrap().truncate(2);
    bench.write("refs/relabelled.json", reference.to_string());
    let passed = bench.command(&arguments).output().unwrap().status.success();
    let report = bench.report("run");
    assert_eq!(passed, report["assessment"]["results"][0]["oracle"] == "pass");
    report
}

fn recorded(report: &Value) -> &Value {
    &report["runs"][0]["observations"][0]["finding"]["truth"]["recorded"]
}

fn outcomes(report: &Value) -> Vec<&str> {
    report["assessment"]["checks"].as_array().unwrap().iter().map(|check| check["outcome"].as_str().unwrap()).collect()
}

#[test]
fn the_recorded_oracles_pass_on_an_unchanged_copy() {
    let bench = Bench::with("");
    write_model(&bench, |_| (), |_, _| ());
    assert_eq!(outcomes(&judged(&bench, "edited.gguf")), ["pass", "pass"]);
}

#[test]
fn the_recorded_oracles_fail_on_another_rope_base() {
    let bench = Bench::with("");
    write_model(&bench, change_rope_base, |_, _| ());
    let report = judged(&bench, "edited.gguf");
    assert_eq!(outcomes(&report), ["fail", "fail"]);
    assert_has(
        &bench.read("run/report.md"),
        &["distance 0.", "described wrongly", "diverges at token", "\" against \""],
    );
}

#[test]
fn the_reference_oracle_fails_on_one_more_cell_or_group() {
    for (family, key, step) in [
        ("gemma4", "sliding_window", 1),
        ("qwen4exp", "indexer.top_k", 4),
        ("deepseek4", "indexer.top_k", 1),
        ("glm5-next", "indexer.top_k", 8),
    ] {
        let (bench, key) = (Bench::with(""), format!("{family}.attention.{key}"));
        let raise = |metadata: &mut strata_gguf::Metadata| {
            metadata.set(&key, metadata.usize(&key).unwrap() as u32 + step);
        };
        write_edited(&bench, &format!("synth:{family}-small"), raise, |_, _| ());
        let report = judged_by(&bench, "edited.gguf", "f16", reference(&format!("{family}-small.f16")));
        let found = &recorded(&report)["decode"];
        assert!(found["ours"]["median"].as_f64().unwrap() > found["allowed"]["median"].as_f64().unwrap(), "{found}");
        assert_eq!(outcomes(&report)[0], "fail", "{key}");
    }
}

#[test]
fn the_recorded_oracles_fail_on_swapped_value_heads() {
    let bench = Bench::with("");
    // The projection's rows are two query heads, two key heads and four value heads. This exchanges the middle two
    // value heads of one block, as the importer's reordering does.
    write_model(
        &bench,
        |_| (),
        |name, bytes| {
            if name == "blk.0.attn_qkv.weight" {
                let head = bytes.len() / 8;
                bytes[5 * head..7 * head].rotate_left(head);
            }
        },
    );
    assert_eq!(outcomes(&judged(&bench, "edited.gguf")), ["fail", "fail"]);
}

#[test]
fn our_q8_0_is_nearer_to_llama_cpps_than_our_f16_is() {
    let bench = Bench::with("");
    // With llama.cpp's own answers in the truth's place, the distance is from those.
    let mut reference = reference("qwen35moe-small.q8_0");
    for case in reference["cases"].as_array_mut().unwrap() {
        let values = |row: &Value| row.as_array().unwrap().iter().map(|entry| entry[1].clone()).collect::<Value>();
        case["truth"] = case["decode"].as_array().unwrap().iter().map(values).collect();
    }
    let [quantized, half] = ["q8_0", "f16"].map(|kv| judged_by(&bench, MODEL, kv, reference.clone()));
    for path in ["prompt", "decode"] {
        let distance = |report: &Value| recorded(report)[path]["ours"]["median"].as_f64().unwrap();
        assert!(distance(&quantized) < distance(&half), "{path}: {} and {}", distance(&quantized), distance(&half));
    }
}

#[test]
fn a_missing_reference_fails_only_where_it_is_required() {
    let oracle = "[[oracle]]\nkind = 'reference'\nrequired = { kv = 'int8' }";
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\nkv = ['k8v4', 'int8']\n{oracle}"));
    bench.exits(1, "run m.toml");
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle"), ["no reference", "fail"]);
}

#[test]
fn invariance_holds_over_placements_and_not_over_formats() {
    let oracle = "[[oracle]]\nkind = 'invariance'\nagainst = 'all'\nprompts = 1\nprompt_tokens = 8\nnew_tokens = 3";
    let arms = "[[arm]]\nname = 'all'\n[[arm]]\ncap = 1\nthreads = 2\n[[arm]]\nkv = 'f32'";
    let bench = Bench::with(&format!("repeats = 1{TINY}{arms}\n{oracle}"));
    assert_has(&bench.exits(1, "run m.toml"), &["identical logits at 3 steps", "logits differ from step 0"]);
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle")[1..], ["pass", "fail"]);

    // An engine whose prompts had other bits than its decode would leave this.
    let report = bench.read("out/m/report.json");
    assert_eq!(report.matches(r#""read":"#).count(), 3);
    let mut report: Value = serde_json::from_str(&report).unwrap();
    for finding in report["runs"][0]["observations"].as_array_mut().unwrap() {
        finding["finding"]["digests"][0]["read"] = 0.into();
    }
    bench.write("out/m/report.json", report.to_string());
    bench.exits(0, "render out/m");
    assert_has(&bench.read("out/m/report.md"), &["other logits when it is read than when it is generated"]);
}

#[test]
fn a_stretched_arm_is_judged_by_the_truth_and_not_by_a_plain_one() {
    let short = "prompts = 1\nprompt_tokens = 40\nnew_tokens = 3";
    let oracles = format!("[[oracle]]\nkind = 'invariance'\n{short}\n[[oracle]]\nkind = 'truth'\n{short}");
    let bench = Bench::with(&format!("repeats = 1{TINY}[[arm]]\nname = 'plain'\n[[arm]]\nrope_scale = 4\n{oracles}"));
    bench.exits(0, "run m.toml");
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle"), ["pass", "pass"]);
}

#[test]
fn quality_tells_eight_bits_from_four() {
    let oracle = "[[oracle]]\nkind = 'quality'\nprompts = 1\nprompt_tokens = 64\nmax_kl = 0.001";
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\nkv = ['q4_0', 'q8_0', 'f16']\n{oracle}"));
    assert_has(&bench.exits(1, "run m.toml"), &["over 32 positions"]);
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle"), ["fail", "pass", "no reference"]);
}
