//! The `strata` program, from the command line.

#[cfg(windows)]
mod console;

use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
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
    command
        .env("STRATA_CACHE", std::env::temp_dir().join("strata-test-models"))
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("VK_LOADER_DRIVERS_DISABLE", "*");
    command
}

fn finish(command: &mut Command, input: impl AsRef<[u8]>) -> Outcome {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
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
        ("-n -2", "`-2` is not a count"),
        ("-ngl 20", "--vram-budget-mib"),
        ("--max-contxt 9", "--max-context"),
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
const SAVING: &str = "--park-dir parked --expert-profile parked/usage";

#[test]
fn a_signal_ends_a_run_or_a_server_after_it_has_saved() {
    let message = "some words ".repeat(20) + "\n";
    // What to run, the line of its log after which it gets a signal, the signal, the exit code and the files.
    for (arguments, ready, signal, code, files) in [
        ("run -n 2", "prompt", "-INT", 130, 2),
        ("run -p hello --ignore-eos --json", "loaded", "-TERM", 143, 1),
        ("serve --port 0", "serving", "-INT", 0, 1),
        ("serve --port 0", "serving", "-TERM", 0, 1),
    ] {
        if cfg!(windows) && signal == "-TERM" {
            continue;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut command = command(folder.path(), &format!("{arguments} {SMALL} {SAVING}"));
        #[cfg(windows)]
        console::own_console(&mut command);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut input, mut log) = (child.stdin.take().unwrap(), BufReader::new(child.stderr.take().unwrap()));
        input.write_all(message.as_bytes()).unwrap();
        assert!(log.by_ref().lines().any(|line| line.unwrap().starts_with(ready)));
        #[cfg(windows)]
        console::press_ctrl_c(&child);
        #[cfg(unix)]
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
        let run = finish(&mut limited, format!("{first}and then?\n"));
        assert!(run.code == Some(0) && run.log.contains(reports), "{}", run.log);
        let changed: Vec<_> = files().symmetric_difference(&before).map(|(_, path)| path.clone()).collect();
        assert!(changed.iter().all(|path| blocks > 0 && path.ends_with("usage")), "{changed:?}");
    }
}

#[test]
fn a_llama_server_command_line_is_taken_or_refused_whole() {
    let plan = |options: &str| strata(&format!("plan -m synth:llama-small --json {options}"));
    let taken = plan("-c 512 -t 1 -np 2 -ctk q8_0 -ctv=Q8_0 -ngl 99 -fa on --jinja").json();
    let ours = plan("--max-context 512 --threads 1 --parallel 2 --kv q8_0").json();
    ["max_context", "threads", "parallel", "kv", "memory"].iter().for_each(|key| assert_eq!(taken[key], ours[key]));
    assert_eq!(plan("-fa -ctv q4_0 -ctk q8_0 -c 0").json()["kv"], "k8v4");
    let refused =
        strata("serve -m a.gguf --temp 0.6 -n -1 -a me -ot exps=CPU --mlock -ub 64 -fa off -ctk q8_0 -ngld 9 --lora x");
    for text in ["-ot exps=CPU", "--expert-cache", "--ram-gb", "--prefill", "-fa off", "-ctv f16", "--mtp", "--lora x"]
    {
        refused.is_refused(text);
    }
    assert!(!refused.log.contains("--temp"), "{}", refused.log);
    let mut offline = command(&std::env::temp_dir(), "plan -hf nobody/nothing:Q4_K_M");
    finish(offline.env("HF_HUB_OFFLINE", "1"), "").is_refused("hf:nobody/nothing");
    // A prompt is never read as an option.
    assert_eq!(strata(&format!("run {SMALL} -p -ngl -n 1")).code, Some(0));
}

#[test]
fn a_config_file_gives_what_the_command_line_does_not() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("sub")).unwrap();
    assert_eq!(strata_in(folder.path(), "import synth:qwen35-small -o sub/a.gguf").code, Some(0));
    let plan = |text: &str, options: &str| {
        let wide = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        std::fs::write(
            folder.path().join("sub/c.toml"),
            wide.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        )
        .unwrap();
        strata_in(folder.path(), &format!("plan --config sub/c.toml --json {options}"))
    };
    let text = "model = 'a.gguf'\nmax_context = '1K'\nKV = 'q8_0'\nno-draft = true\nport = 9\ntemperature = 0.6";
    let [alone, overridden] = ["", "-c 256 --spec 2"].map(|options| plan(text, options).json());
    assert_eq!((&alone["max_context"], &alone["kv"]), (&1024.into(), &"q8_0".into()));
    assert_eq!((&overridden["max_context"], &overridden["kv"]), (&256.into(), &"q8_0".into()));
    for (text, problem) in [
        ("max_contxt = 1", "c.toml: `max_contxt` is no option; did you mean `max_context`?"),
        ("kv = 'q9'", "c.toml: `kv` is refused"),
        ("no_draft = 'yes'", "true or false"),
        ("[engine]\nkv = 'f16'", "under no heading"),
        (r#"model = "C:\temp\new.gguf""#, "single quotes"),
        (r#"model = "C:\models\a.gguf""#, "single quotes"),
        ("top_k = 1\ntop-k = 2\nkv = 'f16'\nKv = 'f32'", "the same option"),
    ] {
        plan(text, "").is_refused(problem);
    }
}

#[test]
fn run_takes_the_values_of_a_file_that_was_written_for_the_server() {
    let folder = tempfile::tempdir().unwrap();
    let text = "seed = -1\ntop_k = -1\nn_predict = -1\nrepeat_last_n = -1\npresence_penalty = -0.5\nport = 9";
    std::fs::write(folder.path().join("c.toml"), text).unwrap();
    let run = strata_in(folder.path(), &format!("run {SMALL} --config c.toml -c 192 --synthetic 8 --json")).json();
    assert!(run["tokens"].as_array().unwrap().len() > 128, "{run}");
}

#[test]
fn a_chat_reads_utf_16_as_a_file_is_read() {
    let (run, text) = (format!("run {SMALL} -n 8 --temp 0"), "\u{feff}grüß dich\r\nand then?\r\n");
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [plain, wide] = [text.as_bytes(), &wide].map(|input| finish(&mut command(&std::env::temp_dir(), &run), input));
    assert_eq!((wide.code, wide.out), (Some(0), plain.out));
    finish(&mut command(&std::env::temp_dir(), &run), b"caf\xe9\n").is_refused("UTF-8");
}

#[test]
fn a_tilde_is_the_home_folder_in_every_path() {
    let [home, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::fs::write(home.path().join("prompt"), "some words ".repeat(20)).unwrap();
    std::fs::write(home.path().join("c.toml"), "expert_profile = '~/usage'").unwrap();
    let run = "run -m ~/a.gguf --file=~/prompt --park-dir=~/park --config=~/c.toml -n 1";
    for arguments in ["import synth:qwen35moe-small:q8_0 --output=~/a.gguf", run] {
        let homes = ["HOME", "USERPROFILE"].map(|name| (name, home.path()));
        let done = finish(command(folder.path(), arguments).envs(homes), "");
        assert_eq!(done.code, Some(0), "{}", done.log);
    }
    assert!(home.path().join("park").is_dir() && home.path().join("usage").is_file());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_whole_path_with_spaces_works_in_options_and_in_a_config_file() {
    let [home, folder] = [(); 2].map(|()| tempfile::Builder::new().prefix("My Files é").tempdir().unwrap());
    let [model, prompt, config, park, usage] =
        ["new a.gguf", "t 1.txt", "c 1.toml", "park 1", "usage 1"].map(|name| home.path().join(name));
    std::fs::write(&prompt, "some words ".repeat(20)).unwrap();
    std::fs::write(&config, format!("model = '{}'\nexpert_profile = '{}'", model.display(), usage.display())).unwrap();
    let [mut import, mut run] =
        ["import synth:qwen35moe-small:q8_0 -o", "run -n 1"].map(|arguments| command(folder.path(), arguments));
    run.arg("--file").arg(&prompt).arg("--config").arg(&config).arg(format!("--park-dir={}", park.display()));
    for command in [import.arg(&model), &mut run] {
        let done = finish(command, "");
        assert_eq!(done.code, Some(0), "{}", done.log);
    }
    assert!(park.is_dir() && usage.is_file());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn the_cache_is_listed_removed_and_pruned() {
    let folder = tempfile::tempdir().unwrap();
    let strata = |arguments: &str| {
        let mut command = command(folder.path(), arguments);
        finish(command.env("STRATA_CACHE", folder.path()).env("HF_HUB_CACHE", folder.path().join("hub")), "")
    };
    let left = || {
        let listing = strata("cache list").out;
        let rows = listing.lines().filter(|line| line.starts_with(' '));
        rows.map(|row| row.rsplit(' ').next().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
    };
    for model in ["llama-small:q4_k", "llama-small:q8_0"] {
        assert_eq!(strata(&format!("run -m synth:{model} --tokens 1 -n 1")).code, Some(0));
    }
    let old = ["hub/models--a--b/blobs/1", "hub/models--a--b/blobs/2.incomplete", "hub/models--a--b-c/blobs/1"];
    for name in old.into_iter().chain(["models/a-b-0123456789ab-q8_0-v1.gguf", "models/cut.gguf", "models/notes.txt"]) {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(&path, "GGUF")).unwrap();
        std::fs::File::options().write(true).open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let (all, presets) = (left(), "synth-llama-small-q4_k-v1 synth-llama-small-q8_0-v1");
    assert_eq!(all, format!("a-b-0123456789ab-q8_0-v1 cut {presets} hf:a/b hf:a/b-c"));
    assert!(strata("cache prune --dry-run").out.contains("would remove 2.incomplete (4 B)"));
    strata("cache remove cut absent").is_refused("absent");
    strata("cache remove hf:a/b:q8_0").is_refused("removed whole");
    strata("cache remove ../hub").is_refused("nothing of this name");
    assert_eq!(left(), all);

    assert!(strata("cache remove hf:a/b").out.ends_with("freed 12 B\n"));
    strata("cache prune --older-than 30");
    assert_eq!(left(), format!("{presets} hf:a/b-c"));
    strata("cache remove synth:llama-small:q4_k");
    assert_eq!(left(), "synth-llama-small-q8_0-v1 hf:a/b-c");
    strata("cache prune --older-than 0");
    assert!(left() == "hf:a/b-c" && folder.path().join("models/notes.txt").exists());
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
fn an_image_comes_from_an_option_or_from_the_chat() {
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
