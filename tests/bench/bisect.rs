//! `bisect`, in a repository whose commits hold a script in place of a program, and with a `cargo` that copies it.

use crate::gate::write_base;
use crate::oracles::{change_rope_base, write_model};
use crate::support::*;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

/// The last argument is the target folder.
const CARGO: &str = r#"#!/bin/sh
for target; do :; done
echo >> "$target/../../../builds"
test ! -e broken && mkdir -p "$target/release" && cp base "$target/release/strata-bench"
"#;

fn git(bench: &Bench, arguments: &str) -> String {
    let mut git = Command::new("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]).args(arguments.split(' '));
    let output = git.current_dir(bench.path("")).env("GIT_CONFIG_GLOBAL", "/dev/null").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Commits `c0` to `c7`. From `c5` on they edit the worker's commands, and `broken` does not build.
fn repository(edit: &str, broken: usize) -> Bench {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[gate]]\nmetric = 'kv_mib'\ntolerance = 0"));
    bench.write("cargo", CARGO);
    std::fs::set_permissions(bench.path("cargo"), std::fs::Permissions::from_mode(0o755)).unwrap();
    bench.write(".gitignore", "/*\n!/base\n!/broken\n");
    git(&bench, "init --quiet");
    for number in 0..8 {
        write_base(&bench, if number < 5 { "" } else { edit });
        if number == broken {
            bench.write("broken", "");
        }
        git(&bench, "add --all");
        git(&bench, &format!("commit --quiet --allow-empty --message c{number}"));
        std::fs::remove_file(bench.path("broken")).ok();
    }
    bench
}

#[track_caller]
fn bisect(bench: &Bench, code: i32, arguments: &str) -> String {
    let mut command = bench.command(&format!("bisect m.toml --model synth:qwen35moe-small {arguments}"));
    let output = command.env("CARGO", bench.path("cargo")).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

#[test]
fn the_first_bad_commit_is_found_past_one_that_does_not_build() {
    let bench = repository("s/\"threads\"/\"kv\":\"f32\",&/", 3);
    bench.write("base", "work in progress");
    let state = || ["status --short", "for-each-ref", "worktree list", "reflog"].map(|command| git(&bench, command));
    let before = state();
    let output = bisect(&bench, 0, "--good HEAD~7 --bad HEAD");
    assert_has(&output, &["c3: skip, as it does not build", "with a regression in kv_mib is:"]);
    assert!(output.ends_with(" c5\n") && state() == before && bench.read("base") == "work in progress", "{output}");

    let builds = bench.read("builds");
    let again = bisect(&bench, 0, "--good HEAD~7 --bad HEAD --resume");
    assert!(again.ends_with(" c5\n") && !again.contains("tok/s") && bench.read("builds") == builds, "{again}");
    assert_has(&bisect(&bench, 2, "--good HEAD~7 --bad HEAD --out out/m-bisect"), &["--resume"]);
    assert_has(&bisect(&bench, 2, "--good HEAD --bad HEAD~7"), &["must be an ancestor"]);
    assert_has(&bisect(&bench, 2, "--good nothing --bad HEAD"), &["no revision"]);
    assert_has(&bisect(&bench, 2, "--good HEAD~2 --bad HEAD --metric kv_mib"), &["nothing to bisect"]);
}

#[test]
fn an_oracle_is_bisected_and_a_skipped_neighbour_stays_a_suspect() {
    let bench = repository("s/\"model\":\"[^\"]*\"/\"model\":\"edited.gguf\"/", 4);
    write_model(&bench, change_rope_base, |_, _| ());
    let output = bisect(&bench, 1, "--good HEAD~4 --bad HEAD~1 --oracle exact");
    let suspects = output.split_once("the exact oracle is one of these").unwrap().1;
    assert_eq!(suspects.lines().skip(1).map(|line| &line[13..]).collect::<Vec<_>>(), ["c5", "c4"]);
}
