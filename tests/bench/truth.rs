//! The truth oracle judges a file that nobody has recorded, and `locate` names what a failed oracle saw.

use crate::oracles::write_model;
use crate::support::*;

const SHORT: &str = "prompts = 1\nprompt_tokens = 70\nnew_tokens = 4";

/// The arguments of the one `locate` command that a run printed.
fn advised(output: &str) -> &str {
    let commands: Vec<_> = output.lines().filter_map(|line| line.trim().strip_prefix("strata-bench ")).collect();
    assert_eq!(commands.len(), 1, "{output}");
    commands[0]
}

/// Block 1 adds so much to the stream that its square is beyond f32, though not beyond the naive operations' f64.
fn write_overflowing_model(bench: &Bench) {
    let enlarge = |name: &str, bytes: &mut [u8]| {
        if name == "blk.1.attn_output.weight" {
            for word in bytes.as_chunks_mut().0 {
                *word = (1e25 * f32::from_le_bytes(*word)).to_le_bytes();
            }
        }
    };
    write_model(bench, |_| (), enlarge);
}

#[test]
fn every_kv_format_of_an_unrecorded_file_is_judged() {
    let formats = "[sweep]\nkv = ['f16', 'q8_0', 'int8', 'k8v4', 'q4_0', 'f32']";
    let bench = Bench::with(&format!("repeats = 1{TINY}{formats}\n[[oracle]]\nkind = 'truth'\n{SHORT}"));
    write_model(&bench, crate::oracles::change_rope_base, |_, _| ());
    let output = bench.exits(0, "run m.toml --model edited.gguf");
    assert_has(
        &output,
        &["Verdict: pass", "in every block, over 74 positions", "prompt logits: distance", "decode logits"],
    );
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle"), ["pass"; 6]);
    bench.exits(0, "verify out/m");
}

#[test]
fn with_little_time_some_blocks_are_judged_and_named() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[oracle]]\nkind = 'truth'\nseconds = 0.0001\n{SHORT}"));
    assert_has(&bench.exits(0, "run m.toml"), &["4 of 5 layers (0, 2, 3, 4)", "the whole program was not run"]);
}

#[test]
fn a_failed_truth_oracle_prints_the_command_that_names_the_operation() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[oracle]]\nkind = 'truth'\n{SHORT}"));
    write_overflowing_model(&bench);
    let output = bench.exits(1, "run m.toml --model edited.gguf");
    let fault = "block 1, norm (blk.1.post_attention_norm.weight), in a prompt, leaves the truth at position 0";
    assert_has(&output, &["Verdict: FAIL", fault]);
    assert_has(&bench.exits(1, advised(&output)), &[fault]);
    assert_has(&bench.read("out/locate/layers.svg"), &["<circle", "against the truth"]);
    let rows = bench.rows("out/locate/operations.csv");
    let first = rows.iter().find(|row| row["wrong"] == "true").unwrap();
    assert_eq!([&first["block"], &first["operation"]], ["1", "norm"]);
}

#[test]
fn a_failed_invariance_oracle_prints_the_command_that_names_the_first_difference() {
    let arms = "[[arm]]\nname = 'plain'\n[[arm]]\nkv = 'f32'\nkv_whole = true";
    let bench =
        Bench::with(&format!("repeats = 1{TINY}{arms}\n[[oracle]]\nkind = 'invariance'\nagainst = 'plain'\n{SHORT}"));
    let output = bench.exits(1, "run m.toml");
    assert_has(advised(&output), &["--kv=f32 --kv-whole", "--against=kv= --against=kv_whole="]);
    assert_has(
        &bench.exits(1, advised(&output)),
        &["block 1, attention", "differs from position 0 of prompt 1: by up to"],
    );
}

#[test]
fn locate_finds_nothing_in_a_right_engine_and_replaces_nothing() {
    let bench = Bench::with("");
    let locate = format!(
        "locate -m {MODEL}:q4_k --device cpu --threads 1 --prompts 1 --prompt-tokens 70 --new-tokens 9 -o found"
    );
    assert_has(&bench.exits(0, &locate), &["Nothing found", "in every block"]);
    assert_has(&bench.exits(2, &locate), &["operations.csv already"]);
    let placed = format!("{locate} --force --against cap=1 --against threads=2 --against prefill=64");
    assert_has(&bench.exits(0, &placed), &["have the same bits in both settings"]);
    for (wrong, message) in
        [("thread=2", "`thread`"), ("model=x", "other than the model"), ("threads=0", "--threads is 0")]
    {
        assert_has(&bench.exits(2, &format!("{locate} --force --against {wrong}")), &[message]);
    }
}

#[test]
#[cfg(unix)]
fn the_printed_command_survives_a_shell() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[oracle]]\nkind = 'truth'\n{SHORT}"));
    write_overflowing_model(&bench);
    let name = "it's a $(touch made) `model`;.gguf";
    std::fs::rename(bench.path("edited.gguf"), bench.path(name)).unwrap();
    let output = bench.command("run m.toml --model").arg(name).output().unwrap();
    let line = format!("\"$0\" {}", advised(&String::from_utf8_lossy(&output.stderr)));
    let mut shell = std::process::Command::new("sh");
    let located =
        shell.args(["-c", &line, PROGRAM]).current_dir(bench.path("")).env("STRATA_CACHE", bench.path("cache"));
    assert_has(&String::from_utf8_lossy(&located.output().unwrap().stdout), &["block 1, norm"]);
    assert!(!bench.path("made").exists());
}
