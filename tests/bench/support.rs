//! A folder to work in, and the program to run there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_strata-bench");
pub const MODEL: &str = "synth:qwen35moe-small";

/// The start of a manifest that runs in a moment. Top-level keys go before it, and tables after.
pub const TINY: &str = r#"
model = "synth:qwen35moe-small"
warmup_prompt_tokens = 1
warmup_new_tokens = 1

[engine]
device = "cpu"
threads = 1
max_context = 1024

[workload]
prompt_tokens = 8
new_tokens = 4
"#;

pub type Row = HashMap<String, String>;

fn cache() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")
}

pub fn model_file(name: &str) -> PathBuf {
    let mut hub = strata_hub::Hub::from_env();
    hub.cache = cache();
    hub.resolve(name).unwrap()
}

pub fn references() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("oracles/references")
}

pub struct Bench(tempfile::TempDir);

impl Bench {
    /// A folder with this manifest as `m.toml`.
    pub fn with(manifest: &str) -> Self {
        let bench = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        bench.write("m.toml", manifest);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.env("STRATA_CACHE", cache()).env_remove("RAM_GB");
        command.env(if cfg!(windows) { "USERPROFILE" } else { "HOME" }, self.0.path());
        command
    }

    /// Runs the program in a shell, after some commands of that shell.
    #[cfg(target_os = "linux")]
    pub fn in_shell(&self, before: &str, arguments: &str) -> std::process::Output {
        let (plain, mut shell) = (self.command(""), Command::new("sh"));
        shell.args(["-c", &format!("{before} '{PROGRAM}' {arguments}")]).env_remove("RAM_GB");
        shell.envs(plain.get_envs().filter_map(|(key, value)| Some((key, value?))));
        shell.current_dir(&self.0).output().unwrap()
    }

    /// Runs the program, checks its exit code, and returns all that it printed.
    #[track_caller]
    pub fn exits(&self, code: i32, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_eq!(output.status.code(), Some(code), "strata-bench {arguments}\n{text}");
        text
    }

    pub fn rows(&self, name: &str) -> Vec<Row> {
        csv::Reader::from_path(self.path(name)).unwrap().deserialize().map(Result::unwrap).collect()
    }

    pub fn report(&self, folder: &str) -> serde_json::Value {
        serde_json::from_str(&self.read(&format!("{folder}/report.json"))).unwrap()
    }
}

pub fn column<'a>(rows: &'a [Row], name: &str) -> Vec<&'a str> {
    rows.iter().map(|row| row[name].as_str()).collect()
}

pub fn figure(row: &Row, name: &str) -> f64 {
    row[name].parse().unwrap_or_else(|_| panic!("{name} is `{}`", row[name]))
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}
