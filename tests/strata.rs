//! The `strata` program, from the command line.

use serde_json::Value;
use std::io::Write;
#[cfg(unix)]
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

const SMALL: &str = "-m synth:qwen35moe-small:q8_0 --device cpu --threads 1";

struct Outcome {
    code: Option<i32>,
    out: String,
    log: String,
}

impl Outcome {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.log);
        serde_json::from_str(self.out.lines().last().filter(|line| line.len() > 1).unwrap_or(&self.out)).unwrap()
    }

    #[track_caller]
    fn is_refused(&self, text: &str) {
        assert!(self.code == Some(2) && self.log.contains(text), "{:?} without `{text}`: {}", self.code, self.log);
    }
}

fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_strata"));
    command.args(arguments.split_whitespace()).current_dir(folder).env_remove("RAM_GB").env_remove("STRATA_LOG");
    command.env("STRATA_CACHE", std::env::temp_dir().join("strata-test-models")).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn finish(command: &mut Command, input: &str) -> Outcome {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { code: output.status.code(), out, log }
}

fn strata_in(folder: &Path, arguments: &str) -> Outcome {
    finish(&mut command(folder, arguments), "")
}

fn strata(arguments: &str) -> Outcome {
    strata_in(&std::env::temp_dir(), arguments)
}

#[test]
fn run_prints_the_same_answer_as_text_and_as_json() {
    let json = strata(&format!("run {SMALL} -p hello -n 12 --json")).json();
    assert_eq!((json["tokens"].as_array().unwrap().len(), &json["finish"]), (12, &"length".into()));
    assert!(json["format"] == "strata-run/1" && json["plan"]["format"] == "strata-plan/1");
    let text = strata(&format!("run {SMALL} -p hello -n 12 --cap 1 --mtp 2"));
    assert_eq!(text.out, format!("{}\n", json["text"].as_str().unwrap()));
    assert!(text.log.contains("tok/s") && text.log.contains("from disk"), "{}", text.log);

    let sampled =
        |seed| strata(&format!("run {SMALL} --tokens 5,6 -n 12 --seed {seed} --json")).json()["tokens"].take();
    assert!(sampled(1) == sampled(1) && sampled(1) != sampled(2));
}

#[test]
fn a_profile_lists_the_operations_of_both_kinds() {
    let run = strata(&format!("run {SMALL} --synthetic 70 -n 4 --repeat 2 --profile --json"));
    assert_eq!(run.out.lines().count(), 3);
    let operations = run.json()["profile"]["operations"].take();
    for phase in ["prompt", "decode"] {
        let mut operations = operations.as_array().unwrap().iter();
        assert!(operations.any(|op| op["phase"] == phase && op["name"] == "experts" && op["bytes"].as_u64() > Some(0)));
    }
}

#[test]
fn a_chat_answers_each_line_and_reuses_the_turns_before() {
    let input = format!("\u{feff}/clear\n{}\r\n\nand then?\n/clear\nhello\n/quit\nunread\n", "some words ".repeat(20));
    let chat = finish(&mut command(&std::env::temp_dir(), &format!("run {SMALL} -n 4 --temp 0")), &input);
    let reused: Vec<_> =
        chat.log.lines().filter(|line| line.starts_with("prompt")).map(|line| line.contains("reused")).collect();
    assert_eq!((chat.code, reused), (Some(0), vec![false, true, false]), "{}", chat.log);
}

#[test]
#[cfg(target_os = "linux")]
fn memory_stays_flat_and_within_the_plan_over_hundreds_of_prompts() {
    let options = format!("{SMALL} --max-context 256 --cap 8 --park-mib 4");
    let planned = strata(&format!("plan {options} --json")).json()["ram_mib"].as_f64().unwrap();
    // Writing the model into the cache is not part of the plan.
    strata(&format!("run {options} --tokens 1 -n 1 --json")).json();
    let mut chat = command(&std::env::temp_dir(), &format!("run {options} -n 2"));
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut input, mut log) = (chat.stdin.take().unwrap(), BufReader::new(chat.stderr.take().unwrap()).lines());
    let mut peak_after = |prompts: std::ops::Range<usize>| {
        for index in prompts {
            writeln!(input, "/clear\n{index} {}", "7".repeat(index * 37 % 90)).unwrap();
            assert!(log.any(|line| line.unwrap().starts_with("prompt")));
        }
        let status = std::fs::read_to_string(format!("/proc/{}/status", chat.id())).unwrap();
        let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kib.parse::<f64>().unwrap() / 1024.0
    };
    let (early, late) = (peak_after(0..40), peak_after(40..200));
    drop(input);
    assert!(chat.wait().unwrap().success());
    assert!(late <= planned && late < early + 3.0, "{early} MiB, then {late}, of {planned}");
}

#[test]
fn a_plan_for_a_gpu_needs_no_gpu_and_no_weights() {
    let large = "plan -m synth:qwen3.6-35b --device cuda --max-context 256K";
    let plan = strata(&format!("{large} --vram-budget-mib 15360 --kv Q8_0 --json")).json();
    assert!(plan["vram_mib"].as_f64().unwrap() <= 15360.0 && plan["vram_expert_slots"].as_u64() > Some(4000));
    assert_eq!(plan["kv_mib"], 2992.0);
    assert!(strata(&format!("{large} --vram-budget-mib 15360")).out.contains("KV cache"));
    strata(&format!("{large} --vram-budget-mib 7168")).is_refused("k8v4");
    strata(large).is_refused("--device cuda cannot be used");
    strata("run -m synth:llama-small --device cuda --vram-budget-mib 7168 -p x").is_refused("--device cuda");
}

#[test]
fn a_senseless_ram_budget_is_a_warning() {
    let plan = finish(command(&std::env::temp_dir(), &format!("plan {SMALL} --json")).env("RAM_GB", "lots"), "");
    assert!(plan.log.starts_with("warning: RAM_GB=lots") && plan.json()["ram_expert_slots"] == 80, "{}", plan.log);
}

#[test]
fn an_import_runs_and_files_that_are_no_models_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let strata = |arguments: &str| strata_in(folder.path(), arguments);
    assert_eq!(strata("import synth:llama-small -o a.gguf --quant Q4_K").code, Some(0));
    strata("import synth:llama-small -o a.gguf").is_refused("exists");
    let listing = strata("inspect a.gguf --tensors").out;
    assert!(["llama.block_count", "blk.1.ffn_up.weight", "Q4_K"].iter().all(|text| listing.contains(text)));
    assert_eq!(strata("run --native a.gguf --tokens 1 -n 1 --threads 1 --json").json()["plan"]["device"], "cpu");

    let whole = std::fs::read(folder.path().join("a.gguf")).unwrap();
    let files: [(&[u8], &str); 3] = [
        (&whole[..whole.len() / 2], "cut short"),
        (b"<!DOCTYPE html>\n<html><body>Not found</body></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
    ];
    for (bytes, cause) in files {
        std::fs::write(folder.path().join("b.gguf"), bytes).unwrap();
        ["run -p x -m", "plan -m", "inspect"]
            .iter()
            .for_each(|verb| strata(&format!("{verb} b.gguf")).is_refused(cause));
    }
    strata("run -p x -m absent.gguf").is_refused("absent.gguf");
    strata("run -f absent.txt -m a.gguf").is_refused("absent.txt");
}

#[test]
fn bad_input_exits_with_two() {
    let cases = [
        ("--kv q9", "k8v4"),
        ("--max-context 1.5K", "32K"),
        ("--cpu-share 0.5", "100%"),
        ("--pack x", "GGUF itself"),
        ("--max-context 4", "the context holds 4"),
        ("--top-p 2", "top_p is 2"),
        ("-n -1", "`-1` is not a count"),
        ("-c 4096", "--max-context"),
        ("-ngl 99", "--vram-budget-mib"),
        ("-hf a/b", "hf:owner/repo"),
        ("world", "in quotes"),
    ];
    cases.iter().for_each(|(option, text)| strata(&format!("run {SMALL} -p hello {option}")).is_refused(text));
    strata("run -p hello").is_refused("--model");
    strata("inspect -m a.gguf").is_refused("strata inspect MODEL");
}

#[test]
fn an_answer_that_fills_the_context_says_so() {
    let run = strata(&format!("run {SMALL} --tokens 1,2 --ignore-eos --max-context 8"));
    assert!(run.code == Some(0) && run.log.contains("warning: the answer ended because the context"), "{}", run.log);
}

#[test]
fn a_weight_that_is_not_finite_fails_the_run_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(strata_in(folder.path(), "import synth:granitemoe-small -o a.gguf").code, Some(0));
    let whole = std::fs::read(folder.path().join("a.gguf")).unwrap();
    let file = strata_gguf::Gguf::open(folder.path().join("a.gguf")).unwrap();
    for (name, value) in [
        ("blk.0.attn_k.weight", f32::NAN),
        ("blk.1.ffn_gate_inp.weight", f32::NAN),
        ("blk.0.attn_v.weight", f32::INFINITY),
    ] {
        let (mut bytes, tensor) = (whole.clone(), file.tensors().iter().find(|it| it.name == name).unwrap());
        bytes[tensor.location().1 as usize..][..4].copy_from_slice(&value.to_le_bytes());
        std::fs::write(folder.path().join("b.gguf"), bytes).unwrap();
        let run = strata_in(folder.path(), "run -m b.gguf --threads 1 --tokens 1,2 -n 2");
        assert!(run.code == Some(1) && run.out.is_empty() && run.log.contains("not finite"), "{name}: {}", run.log);
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let endless = format!("run {SMALL} -p hello --ignore-eos");
    for arguments in [&endless, "plan -m synth:llama-small", "inspect synth:llama-small", "doctor", "completions zsh"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(&std::env::temp_dir(), arguments).stdout(writer).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && !log.contains("error"), "{arguments}: {log}");
    }
}

/// Options that leave two files when the engine ends.
#[cfg(unix)]
const SAVING: &str = "--park-dir parked --expert-profile parked/usage";

#[test]
#[cfg(unix)]
fn a_signal_ends_a_run_or_a_server_after_it_has_saved() {
    let message = "some words ".repeat(20) + "\n";
    // What to run, the line of its log after which it gets a signal, the signal, the exit code and the files.
    for (arguments, ready, signal, code, files) in [
        ("run -n 2", "prompt", "-INT", 130, 2),
        ("run -p hello --ignore-eos --json", "loaded", "-TERM", 143, 1),
        ("serve --port 0", "serving", "-INT", 0, 1),
        ("serve --port 0", "serving", "-TERM", 0, 1),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = command(folder.path(), &format!("{arguments} {SMALL} {SAVING}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut input, mut log) = (child.stdin.take().unwrap(), BufReader::new(child.stderr.take().unwrap()));
        input.write_all(message.as_bytes()).unwrap();
        assert!(log.by_ref().lines().any(|line| line.unwrap().starts_with(ready)));
        assert!(Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap().success());
        let rest = std::io::read_to_string(log).unwrap();
        assert!(child.wait().unwrap().code() == Some(code) && !rest.contains("error"), "{arguments}: {rest}");
        assert_eq!(std::fs::read_dir(folder.path().join("parked")).unwrap().count(), files, "{arguments}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_disk_that_takes_no_more_is_reported_and_keeps_what_it_had() {
    let (folder, first) = (tempfile::tempdir().unwrap(), "some words ".repeat(20) + "\n");
    let files = || {
        let paths = std::fs::read_dir(folder.path().join("parked")).unwrap().map(|file| file.unwrap().path());
        paths.map(|path| (std::fs::read(&path).unwrap(), path)).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(strata_in(folder.path(), "import synth:qwen35moe-small:q8_0 -o a.gguf").code, Some(0));
    let mut chat = command(folder.path(), &format!("run -m a.gguf --threads 1 {SAVING} -n 2 --temp 0"));
    assert_eq!(finish(&mut chat, &first).code, Some(0));
    let before = files();

    // A limit on the size of files makes a write fail as a full disk does. The profile is smaller than one block.
    for (blocks, reports) in [(0, "writing the expert profile"), (64, "cannot park a conversation")] {
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("ulimit -f {blocks}; exec \"$@\""), "sh"]);
        limited.arg(chat.get_program()).args(chat.get_args()).current_dir(folder.path());
        limited.envs(chat.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let run = finish(&mut limited, &format!("{first}and then?\n"));
        assert!(run.code == Some(0) && run.log.contains(reports), "{}", run.log);
        let changed: Vec<_> = files().symmetric_difference(&before).map(|(_, path)| path.clone()).collect();
        assert!(changed.iter().all(|path| blocks > 0 && path.ends_with("usage")), "{changed:?}");
    }
}

#[test]
fn completions_know_the_options() {
    assert!(strata("completions bash").out.contains("--vram-budget-mib"));
}

#[test]
fn the_doctor_says_why_no_gpu_is_used() {
    let doctor = strata("doctor");
    assert!(doctor.code == Some(0) && doctor.out.contains("models run on the CPU: "), "{}", doctor.out);
}

#[test]
fn a_picture_comes_from_an_option_or_from_the_chat() {
    const ONE_PIXEL: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0:~\x9bU\
                               \0\0\0\nIDATx\x9cc`\x07\0\0\t\0\x08 #\xc3\x8c\0\0\0\0IEND\xaeB`\x82";
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    std::fs::write(folder.join("dot.png"), ONE_PIXEL).unwrap();
    let run = format!("run {SMALL} --mmproj synth:qwen35moe-small-mmproj -n 12 --temperature 0");
    let [plain, shown] = ["", "--image dot.png"].map(|image| strata_in(folder, &format!("{run} -p hello {image}")).out);
    assert_ne!(plain, shown);
    assert_eq!(finish(&mut command(folder, &run), "/image dot.png\nhello\n").out, shown);
    strata_in(folder, &format!("{run} -p hello --image none.png")).is_refused("cannot read none.png");
    strata_in(folder, &format!("run {SMALL} -p hello --image dot.png")).is_refused("--mmproj");
}
