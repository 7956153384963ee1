//! Runs that are killed, are interrupted, fill the disk or lose their reader.

use crate::gate::{manifest, write_base};
use crate::support::*;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

const GATE: &str = "gate m.toml --base base";

/// Starts a gate in a process group of its own, and waits for its second round. There the base reads the returned pipe
/// and ignores the harness, so the run cannot end by itself.
fn stuck_gate() -> (Bench, Child, File) {
    let bench = Bench::with(&manifest("").replace("repeats = 1", "repeats = 2"));
    write_base(&bench, "");
    let hold = r#"[ -n "$HOLD" ] && [ -e out/m-gate/samples.csv ] && exec cat "$HOLD" 3>&1 >/dev/null"#;
    bench.write("base", format!("#!/bin/sh\n{hold}\nexec '{PROGRAM}' worker\n"));
    assert!(Command::new("mkfifo").arg(bench.path("pipe")).status().unwrap().success());
    let log = File::create(bench.path("log")).unwrap();
    let mut run = bench.command(GATE).env("HOLD", "pipe").process_group(0).stderr(log).spawn().unwrap();
    let (opened, waiting) = std::sync::mpsc::channel();
    let path = bench.path("pipe");
    std::thread::spawn(move || opened.send(File::options().write(true).open(path).unwrap()));
    loop {
        assert_eq!(run.try_wait().unwrap(), None, "the run ended before its last round");
        if let Ok(pipe) = waiting.recv_timeout(std::time::Duration::from_millis(50)) {
            return (bench, run, pipe);
        }
    }
}

fn assert_no_child_and_resume(bench: &Bench, pipe: &File) {
    // Writing fails once the child, which is the only reader, is gone.
    assert!(std::io::copy(&mut std::io::repeat(0).take(64 << 20), &mut { pipe }).is_err());
    assert!(!bench.path("out/m-gate/report.json").exists());
    let kept = bench.rows("out/m-gate/samples.csv");
    bench.exits(0, &format!("{GATE} --resume"));
    let samples = bench.rows("out/m-gate/samples.csv");
    assert_eq!((samples.len(), &samples[..3]), (4, &kept[..]));
    bench.exits(0, "verify out/m-gate");
}

#[test]
fn a_killed_run_leaves_no_child_and_resumes() {
    let (bench, mut run, pipe) = stuck_gate();
    let second = bench.command(&format!("{GATE} --resume")).output().unwrap();
    run.kill().unwrap();
    run.wait().unwrap();
    assert_has(&String::from_utf8_lossy(&second.stderr), &["another run"]);
    bench.write("out/m-gate/journal.jsonl", bench.read("out/m-gate/journal.jsonl") + "{\"sample\":{\"ar");
    assert_has(&bench.exits(2, &format!("{GATE} --out out/m-gate")), &["--resume"]);
    assert_has(&bench.exits(2, &format!("{GATE} --resume --set kv=q8_0")), &["changed"]);
    assert_no_child_and_resume(&bench, &pipe);
}

#[test]
fn ctrl_c_says_how_to_go_on_and_fails_no_arm() {
    let (bench, mut run, pipe) = stuck_gate();
    // A terminal signals the whole group, and so the child as well.
    assert!(Command::new("sh").args(["-c", &format!("kill -INT -{}", run.id())]).status().unwrap().success());
    assert_eq!(run.wait().unwrap().signal(), Some(2));
    assert_has(&bench.read("log"), &["Interrupted", "out/m-gate", "--resume"]);
    assert_no_child_and_resume(&bench, &pipe);
}

/// Runs the program where a write fails beyond so many blocks of a file, as on a full disk. It must exit with 1.
fn with_room_for(bench: &Bench, blocks: usize, arguments: &str) -> String {
    let output = bench.in_shell(&format!("trap '' XFSZ; ulimit -f {blocks}; exec"), arguments);
    let text = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{text}");
    text
}

#[test]
fn a_full_disk_fails_no_arm_and_leaves_no_half_report() {
    // The child is the first to run out, as it saves its logits for the other arm.
    let oracle = "[[oracle]]\nkind = 'quality'\nprompts = 1\nprompt_tokens = 64\nmax_kl = 1";
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\nkv = ['f16', 'q8_0']\n{oracle}"));
    model_file(MODEL);
    assert_has(&with_room_for(&bench, 48, "run m.toml"), &["cannot write", "out/m", "--resume"]);
    assert!(!bench.path("out/m/report.json").exists());
    bench.exits(0, "run m.toml --resume");
    assert_eq!(column(&bench.rows("out/m/results.csv"), "oracle"), ["no reference", "pass"]);

    let count = || std::fs::read_dir(bench.path("out/m")).unwrap().count();
    let before = count();
    assert_has(&with_room_for(&bench, 6, "render out/m"), &["cannot write"]);
    assert_eq!(count(), before);
    bench.exits(0, "verify out/m");
}

#[test]
fn a_run_is_resumed_only_with_the_inputs_that_it_began_with() {
    let oracles = "[[oracle]]\nkind = 'quality'\nfile = 'scored.txt'\nprompts = 1\nprompt_tokens = 64\n\
        [[oracle]]\nkind = 'reference'\narms = { kv = 'k8v4' }";
    let tables = format!("prompt = 'text'\nfile = 'read.txt'\n[sweep]\nkv = ['f16', 'k8v4']\n{oracles}");
    let bench = Bench::with(&format!("repeats = 1\nreferences = 'refs'{}{tables}", TINY.replace(MODEL, "own.gguf")));
    bench.write("own.gguf", std::fs::read(model_file(MODEL)).unwrap());
    bench.write("refs/a.json", std::fs::read(references().join("synth-qwen35moe-small.f16.json")).unwrap());
    ["read.txt", "scored.txt"].iter().for_each(|name| bench.write(name, "one two three four ".repeat(9)));
    with_room_for(&bench, 48, "run m.toml");
    let refuses_each_change = || {
        let inputs = [
            ("read.txt", "read.txt changed"),
            ("scored.txt", "scored.txt changed"),
            ("refs/a.json", "references changed"),
            ("own.gguf", "the model changed"),
        ];
        for (name, message) in inputs {
            // The size and the date stay as they were.
            let (kept, date) =
                (std::fs::read(bench.path(name)).unwrap(), bench.path(name).metadata().unwrap().modified());
            bench.write(name, [&kept[..kept.len() - 1], b"\t"].concat());
            File::options().write(true).open(bench.path(name)).unwrap().set_modified(date.unwrap()).unwrap();
            assert_has(&bench.exits(2, "run m.toml --resume"), &[message]);
            bench.write(name, kept);
        }
        let output = bench.command("run m.toml --resume").env("RAM_GB", "64").output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), &["the variable RAM_GB changed"]);
    };
    refuses_each_change();
    bench.write("out/m/report.md", "mine");
    assert_has(&bench.exits(2, "run m.toml --resume"), &["would replace the report.md"]);
    std::fs::remove_file(bench.path("out/m/report.md")).unwrap();
    bench.exits(0, "run m.toml --resume");
    refuses_each_change();
}

#[test]
fn a_model_that_changes_under_a_run_ends_it() {
    let bench = Bench::with(&manifest("").replace(MODEL, "own.gguf"));
    bench.write("own.gguf", std::fs::read(model_file(MODEL)).unwrap());
    write_base(&bench, "");
    bench.write("base", format!("#!/bin/sh\n[ -e out ] && echo >>own.gguf\nexec '{PROGRAM}' worker\n"));
    assert_has(&bench.exits(2, GATE), &["own.gguf changed during the run"]);
    assert!(!bench.path("out/m-gate/report.json").exists());
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    for (arguments, code) in [("run m.toml", 0), ("verify out", 0), ("init", 0), ("run none.toml", 2)] {
        let closed = || Stdio::from(std::io::pipe().unwrap().1);
        let status = bench.command(arguments).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(status.code(), Some(code), "{arguments}");
    }
}
