//! What Linux and Windows both promise.
#![cfg(any(target_os = "linux", windows))]

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::Duration;
use strata_system::MappedFile;

const BLOCK: usize = 4096;

#[repr(align(4096))]
struct Block([u8; BLOCK]);

#[test]
fn threads_share_a_direct_handle_and_read_up_to_the_end() {
    // The system's own temporary folder may be in RAM, where there are no direct reads.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (path, bytes) = (folder.path().join("a b"), Vec::from_iter((0..64 * BLOCK + 100).map(|at| (at % 251) as u8)));
    std::fs::write(&path, &bytes).unwrap();
    let mapped = MappedFile::open(&path).unwrap();
    let direct = strata_system::open_direct(&mapped).unwrap();
    let read_all = |file| {
        let mut block = Block([0; BLOCK]);
        for (index, wanted) in bytes.chunks(BLOCK).chain([&[][..]]).enumerate() {
            let count = strata_system::read_at(file, &mut block.0, (index * BLOCK) as u64).unwrap();
            assert!(block.0[..count] == *wanted, "block {index}");
        }
    };
    std::thread::scope(|scope| {
        for file in [&direct, mapped.handle()].repeat(4) {
            scope.spawn(move || read_all(file));
        }
    });
}

/// This program, to run one of its tests in another role.
fn again(test: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).env("ROLE", role);
    command
}

/// Tells the test that this process is ready, and lives until its input ends.
fn stay() {
    eprintln!("ready");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn start_until_ready(mut command: Command) -> std::process::Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(child.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap() == "ready"));
    child
}

#[test]
fn another_process_shows_its_memory() {
    const HELD: u64 = 64 << 20;
    if std::env::var_os("ROLE").is_some() {
        drop(std::hint::black_box(vec![1u8; 3 * HELD as usize]));
        let _held = std::hint::black_box(vec![1u8; HELD as usize]);
        return stay();
    }
    let mut child = start_until_ready(again("another_process_shows_its_memory", "child"));
    let [now, peak] = [strata_system::resident_bytes, strata_system::peak_resident_bytes].map(|of| of(child.id()));
    assert!(strata_system::cpu_seconds_except(child.id()).is_some_and(|seconds| seconds > 0.0));
    assert!(child.wait().unwrap().success());
    assert_eq!([now, peak].map(|bytes| bytes.map(|bytes| bytes / HELD)), [Some(1), Some(3)], "{now:?} {peak:?}");
}

#[test]
fn a_tied_child_ends_when_its_parent_is_killed() {
    const TEST: &str = "a_tied_child_ends_when_its_parent_is_killed";
    match std::env::var("ROLE").as_deref() {
        Ok("child") => return stay(),
        Ok(_) => {
            let mut child = again(TEST, "child");
            strata_system::tie_to_parent(&mut child);
            return assert!(child.status().unwrap().success());
        }
        Err(_) => {}
    }
    let mut parent = start_until_ready(again(TEST, "parent"));
    // The child shares both pipes. Its input stays open, so only a kill can end it, and with it the log.
    let (_input, log) = (parent.stdin.take(), parent.stderr.take().unwrap());
    parent.kill().unwrap();
    parent.wait().unwrap();
    let (ended, end) = std::sync::mpsc::channel();
    std::thread::spawn(move || ended.send(std::io::read_to_string(log).unwrap()));
    assert_eq!(end.recv_timeout(Duration::from_secs(120)).as_deref(), Ok(""));
}
