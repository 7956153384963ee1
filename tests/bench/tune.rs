//! `tune`. Which setting wins depends on timings, so the search itself is tested beside its code.

use crate::support::*;

const TUNE: &str = "tune -m synth:llama-small --device cpu --threads 1 --prefill 64 --spec 2 --max-context 512";

#[test]
fn the_file_keeps_what_was_given_and_strata_takes_it() {
    let bench = Bench::with("");
    // No format loses as little as this, so the defaults win whatever the timings.
    let arguments = format!("{TUNE} --prompt-tokens 8 --new-tokens 4 --max-kl 1e-30 --time-limit 60 --out t.toml");
    let output = bench.exits(0, &arguments);
    assert_has(&output, &["kv=q8_0", "kv=q4_0", "Nothing that was tried beats the defaults", "serve --config t.toml"]);
    assert!(!output.contains("round 1, threads") && !bench.read("t.toml").contains("kv ="), "{output}");
    let mut plan = std::process::Command::new(env!("CARGO_BIN_EXE_strata"));
    let plan = plan.args(["plan", "--json", "--config"]).arg(bench.path("t.toml")).output().unwrap();
    let plan: serde_json::Value = serde_json::from_slice(&plan.stdout).unwrap();
    assert_eq!([&plan["threads"], &plan["prefill"], &plan["max_context"]], [1, 64, 512]);
    assert_has(&bench.exits(2, &arguments), &["t.toml exists"]);
}

#[test]
fn bad_input_is_refused_and_writes_no_file() {
    let bench = Bench::with("");
    let cases = [
        ("--out .", "is a folder"),
        ("--out t.toml --max-kl=-1", "--max-kl is -1"),
        ("--out t.toml --file none.txt", "none.txt"),
        ("--out t.toml --expert-cache 30%", "expert-cache"),
        ("--out t.toml --for gaming", "chat, agent, batch"),
    ];
    for (arguments, message) in cases {
        assert_has(&bench.exits(2, &format!("{TUNE} {arguments}")), &[message]);
    }
    assert!(!bench.path("t.toml").exists());
}
