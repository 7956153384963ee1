//! A process that runs out of room, or is killed, while it gets a model.

use crate::checkpoint::Checkpoint;
use crate::server::{Fault, Server};
use crate::{hub, text};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use strata_gguf::Gguf;
use strata_hub::Hub;
use tempfile::tempdir;

const MODEL: &str = "hf:owner/repo";

/// What [`start`] runs.
#[test]
#[ignore = "other tests run it in a process of its own"]
fn child() {
    let (Ok(task), hub) = (std::env::var("STRATA_TEST_TASK"), Hub::from_env()) else { return };
    let result = match task.split_once(' ').unwrap() {
        ("headers", model) => hub.headers(model).map(drop),
        (_, model) => hub.resolve(model).map(drop),
    };
    if let Err(error) = result {
        println!("{error} (bad input: {})", error.is_bad_input());
    }
}

/// Starts a process that does `task`, and can write no file of more than `blocks` of 512 or 1024 bytes.
fn start(dir: &Path, hub: &Hub, task: &str, blocks: &str) -> Child {
    let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" --ignored --nocapture interrupted::child");
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &script]).arg(std::env::current_exe().unwrap()).stdout(Stdio::piped()).env_clear();
    command.env("XDG_CACHE_HOME", dir).env("TMPDIR", dir).env("HF_ENDPOINT", &hub.endpoint);
    command.env("STRATA_TEST_TASK", task).env("RAYON_NUM_THREADS", "1").spawn().unwrap()
}

fn without_room(dir: &Path, hub: &Hub, model: &str) -> String {
    let output = start(dir, hub, &format!("resolve {model}"), "8").wait_with_output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(["cannot write", "make room", "bad input: false"].iter().all(|part| said.contains(part)), "{said}");
    said
}

fn kill_when(mut child: Child, is_time: impl Fn() -> bool) {
    while !is_time() {
        assert!(child.try_wait().unwrap().is_none(), "it ended by itself");
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Every file under `dir` that has bytes, with their number.
fn files(dir: &Path) -> Vec<(PathBuf, u64)> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| match path.symlink_metadata().unwrap() {
        found if found.is_dir() => files(&path),
        found => vec![(path, found.len())],
    });
    all.filter(|(_, len)| *len > 0).collect()
}

fn serve() -> (Server, Vec<u8>) {
    let content: Vec<u8> = (0..=250).cycle().take(50_000).collect();
    (Server::start([("m.gguf".into(), content.clone())].into()), content)
}

/// Checks that only the start of the download is left, and that the next try fetches only the rest.
fn assert_resumes(dir: &Path, server: &Server, content: &[u8]) {
    let [(path, len)] = &files(dir)[..] else { panic!("{:?}", files(dir)) };
    assert_eq!(path.extension().unwrap(), "incomplete");
    assert!(fs::read(server.hub(dir).resolve(MODEL).unwrap()).unwrap() == content);
    assert_eq!(server.state().fetched.last().unwrap().1 as u64, *len);
    assert!(!path.exists());
}

#[test]
fn a_download_without_room_says_so_and_resumes() {
    let (dir, (server, content)) = (tempdir().unwrap(), serve());
    for _ in 0..2 {
        assert!(without_room(dir.path(), &server.hub(dir.path()), MODEL).contains("48.83 KiB of m.gguf"));
    }
    assert_resumes(dir.path(), &server, &content);
}

#[test]
fn headers_take_no_room() {
    let (dir, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let file = fs::read(hub(folder.path()).resolve("synth:llama-small:q8_0").unwrap()).unwrap();
    let server = Server::start([("m.gguf".into(), file)].into());
    for model in [MODEL, "synth:qwen3.6-35b"] {
        let output = start(dir.path(), &server.hub(dir.path()), &format!("headers {model}"), "0").wait_with_output();
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(said.contains("1 passed") && !said.contains("bad input"), "{said}");
    }
    assert!(!server.state().fetched.is_empty());
}

#[test]
fn a_download_that_is_killed_resumes() {
    let (dir, (server, content)) = (tempdir().unwrap(), serve());
    let hub = server.hub(dir.path());
    server.state().faults = [Fault::StallAfter(1000), Fault::StallAfter(1000)].into();
    kill_when(start(dir.path(), &hub, &format!("headers {MODEL}"), "unlimited"), || !server.state().fetched.is_empty());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    kill_when(start(dir.path(), &hub, &format!("resolve {MODEL}"), "unlimited"), || !files(dir.path()).is_empty());
    assert_resumes(dir.path(), &server, &content);
}

#[test]
fn a_model_without_room_leaves_nothing_and_is_made_later() {
    let (dir, folder) = (tempdir().unwrap(), tempdir().unwrap());
    Checkpoint::llama().write(folder.path());
    for model in ["synth:llama-small:q8_0", text(folder.path())] {
        let (hub, before) = (hub(dir.path()), files(dir.path()));
        assert!(without_room(dir.path(), &hub, model).contains("STRATA_CACHE"));
        assert_eq!(files(dir.path()), before);
        Gguf::open(hub.resolve(model).unwrap()).unwrap();
    }
}

/// Other systems have no unnamed files, and there one `.partial` file is left for the next try to reuse.
#[test]
#[cfg(target_os = "linux")]
fn a_model_whose_writer_is_killed_leaves_nothing() {
    let dir = tempdir().unwrap();
    let child = start(dir.path(), &hub(dir.path()), "resolve synth:qwen35moe-4block", "unlimited");
    let handles = format!("/proc/{}/fd", child.id());
    let is_model = |handle: fs::DirEntry| handle.path().metadata().is_ok_and(|file| file.len() > 1 << 30);
    kill_when(child, || fs::read_dir(&handles).into_iter().flatten().flatten().any(is_model));
    let unnamed = strata_system::create_unnamed(dir.path()).is_some();
    assert!(files(dir.path()).iter().all(|(path, _)| !unnamed && path.extension().unwrap() == "partial"));
}
