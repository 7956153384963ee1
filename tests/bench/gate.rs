//! `gate` and `compare`. A base that behaves differently is this program behind a script that edits its commands.

use crate::oracles::{change_rope_base, write_model};
use crate::support::*;
use std::os::unix::fs::PermissionsExt;

/// Only an exact quantity is compared, so that no verdict depends on a timing.
pub fn manifest(tables: &str) -> String {
    let oracle = "[[oracle]]\nkind = 'exact'\nagainst = 'base'\nprompts = 1\nprompt_tokens = 100";
    format!("repeats = 1{TINY}{tables}\n{oracle}\n[[gate]]\nmetric = 'kv_mib'\ntolerance = 0")
}

pub fn write_base(bench: &Bench, edit: &str) {
    let filter = format!("while IFS= read -r line; do printf '%s\\n' \"$line\" | sed '{edit}'; done");
    bench.write("base", format!("#!/bin/sh\n{filter} | '{PROGRAM}' worker\n"));
    std::fs::set_permissions(bench.path("base"), std::fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_gate_judges_each_way_and_writes_its_summaries() {
    let bench = Bench::with(&manifest("[[arm]]\nkv = 'f32'"));
    write_base(&bench, "");
    assert_has(
        &bench.exits(0, "gate m.toml --base base"),
        &["Verdict: pass. Against the base: no change.", "1 of 1 prompts match"],
    );
    assert_has(&bench.read("out/m-gate/junit.xml"), &["tests=\"3\" failures=\"0\""]);
    assert!(!bench.read("out/m-gate/summary.md").contains("same binary"));
    bench.exits(0, "verify out/m-gate");

    write_base(&bench, "s/\"f32\"/\"f16\"/");
    bench.exits(1, "gate m.toml --base base --out worse --allow-changed-tokens");
    assert_has(&bench.read("worse/summary.md"), &["+100.0%", "regressed in kv_mib"]);
    assert_has(&bench.read("worse/junit.xml"), &["<failure message=\"regressed +100.0%\""]);
    let swapped = format!("gate m.toml --head base --base {PROGRAM} --allow-changed-tokens");
    assert_has(&bench.exits(0, &swapped), &["-50.0%", "Verdict: not checked. Against the base: improved."]);
}

#[test]
fn changed_tokens_fail_a_gate_that_does_not_ask_about_them() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[gate]]\nmetric = 'kv_mib'\ntolerance = 0"));
    write_model(&bench, change_rope_base, |_, _| ());
    write_base(&bench, "s/\"model\":\"[^\"]*\"/\"model\":\"edited.gguf\"/");
    assert_has(&bench.exits(1, "gate m.toml --base base"), &["no change", "diverges at token", "Verdict: FAIL"]);
    bench.exits(0, "gate m.toml --base base --allow-changed-tokens");
}

#[test]
fn an_option_that_the_base_refuses_is_judged_against_the_heads_baseline() {
    let bench = Bench::with(&manifest("[[arm]]\nname = 'old'\n[[arm]]\nname = 'new'\nkv = 'q8_0'"));
    write_base(&bench, "s/\"kv\"/\"unheard_of\"/");
    bench.exits(0, "gate m.toml --base base");
    let report = bench.report("out/m-gate");
    let verdict = |at: usize| {
        ["arm", "against", "change"].map(|key| report["assessment"]["comparisons"][at][key].as_str().unwrap())
    };
    assert_eq!(verdict(0), ["old build=head", "old build=base", "no change"]);
    assert_eq!(verdict(1), ["new build=head", "old build=head", "improved"]);
    let swapped = format!("gate m.toml --head base --base {PROGRAM}");
    assert_has(&bench.exits(1, &swapped), &["is refused, though the base runs it"]);
}

#[test]
fn an_unsure_gate_adds_repeats_up_to_its_limit() {
    // Three pairs cannot reach the gate's confidence, whatever their timings.
    let bench = Bench::with(&format!("repeats = 1\nmax_repeats = 3{TINY}"));
    write_base(&bench, "");
    assert_has(
        &bench.exits(0, "gate m.toml --base base --allow-changed-tokens"),
        &["Verdict: not checked. Against the base: inconclusive."],
    );
    assert_eq!(
        column(&bench.rows("out/m-gate/samples.csv"), "build"),
        ["base", "head", "head", "base", "base", "head"]
    );
    bench.exits(1, "gate m.toml --base base --allow-changed-tokens --resume --strict");
}

#[test]
fn a_base_that_dies_is_a_row_and_a_missing_one_is_bad_input() {
    let bench = Bench::with(&manifest(""));
    assert_has(&bench.exits(2, "gate m.toml --base no-such-thing"), &["neither a program nor a revision"]);
    assert_has(&bench.exits(2, "gate m.toml --base m.toml"), &["not a usable strata-bench"]);
    write_base(&bench, "");
    bench.write("base", format!("#!/bin/sh\n'{PROGRAM}' worker </dev/null\necho no memory left >&2\nkill -9 $$\n"));
    assert_has(&bench.exits(1, "gate m.toml --base base"), &["SIGKILL", "no memory left"]);
    assert_eq!(column(&bench.rows("out/m-gate/results.csv"), "status"), ["failed", "ok"]);
}

#[test]
fn compare_judges_like_runs_and_names_what_makes_others_unlike() {
    let bench = Bench::with(&manifest(""));
    for (folder, change) in
        [("a", "kv=f16"), ("b", "kv=f32"), ("longer", "prompt_tokens=9"), ("other", "model=synth:llama-small")]
    {
        bench.exits(0, &format!("run m.toml --out {folder} --set {change}"));
    }
    assert_has(&bench.exits(0, "compare a a"), &["Verdict: pass. Against the base: no change."]);
    assert_has(&bench.exits(1, "compare a b"), &["regressed"]);
    assert_has(&bench.read("out/compare/summary.md"), &["+100.0%"]);
    assert_has(&bench.read("out/compare/junit.xml"), &["<failure"]);
    assert_has(&bench.exits(2, "compare a longer"), &["workload's prompt_tokens differs: 8 against 9"]);
    assert_has(&bench.exits(2, "compare a other"), &["the model differs"]);
    let mut report = bench.report("a");
    report["runs"][0]["provenance"]["machine"]["cpu"] = "an abacus".into();
    bench.write("elsewhere/report.json", report.to_string());
    assert_has(&bench.exits(2, "compare a elsewhere"), &["the machine differs", "an abacus"]);
    assert_has(&bench.exits(2, "compare a nowhere"), &["no finished run"]);
}

#[test]
fn more_work_is_a_regression_at_once_and_the_operations_are_named() {
    let counts = ["launches", "kernel_read_mib", "allocations"]
        .map(|name| format!("[[gate]]\nmetric = '{name}'\ntolerance = '2%'\n"));
    let bench =
        Bench::with(&format!("repeats = 1{}{}", TINY.replace("threads", "no_draft = true\nthreads"), counts.concat()));
    write_base(&bench, "");
    assert_has(&bench.exits(0, "gate m.toml --base base --allow-changed-tokens"), &["Against the base: no change"]);
    write_base(&bench, "s/\"new_tokens\":4/\"new_tokens\":2/");
    bench.exits(1, "gate m.toml --base base --allow-changed-tokens --out more");
    let regressions = ["regressed in launches", "regressed in kernel_read_mib", "regressed in allocations"];
    assert_has(&bench.read("more/summary.md"), &regressions);
    assert_has(&bench.read("more/summary.md"), &["Operations that slowed in `build=head`", "| decode | "]);
    bench.exits(0, "verify more");
}

#[test]
fn calibration_resamples_a_gate_of_one_build() {
    let bench = Bench::with(&format!("repeats = 12\nmax_repeats = 24{TINY}"));
    bench.exits(0, &format!("gate m.toml --base {PROGRAM} --set repeats=1 --set max_repeats=1 --allow-changed-tokens"));
    assert_has(&bench.exits(2, "calibrate m.toml out/m-gate"), &["needs 24 rounds"]);
    let mut report = bench.report("out/m-gate");
    let sample = |index: usize| {
        let mut sample = report["runs"][0]["samples"][index % 2].clone();
        sample["repeat"] = (index / 2).into();
        for metric in ["decode_tok_s", "prefill_tok_s"] {
            sample["metrics"][metric] = (100.0 + (index * index % 7) as f64 / 10.0).into();
        }
        sample
    };
    report["runs"][0]["samples"] = (0..60).map(sample).collect();
    bench.write("quiet/report.json", report.to_string());
    let output =
        bench.exits(0, "calibrate m.toml quiet --gates 20 --loss 10%").split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&output, &["identical 0 0 20 0 12", "10.0% slower 20 0 0 0 12"]);
}
