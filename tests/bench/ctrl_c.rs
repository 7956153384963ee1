//! A run that is interrupted on Windows. `interruptions.rs` does this and more with the tools of Linux.

use crate::console::{own_console, press_ctrl_c};
use crate::support::*;

#[test]
fn ctrl_c_says_how_to_go_on_and_fails_no_arm() {
    let bench = Bench::with(&format!("repeats = 1000{TINY}"));
    let log = std::fs::File::create(bench.path("log")).unwrap();
    let mut run = own_console(&mut bench.command("run m.toml")).stderr(log).spawn().unwrap();
    while !bench.path("out/m/samples.csv").exists() {
        assert_eq!(run.try_wait().unwrap(), None, "{}", bench.read("log"));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    press_ctrl_c(&run);
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert_has(&bench.read("log"), &["Interrupted", r"out\m", "--resume"]);
    let journal = bench.read("out/m/journal.jsonl");
    assert!(journal.lines().count() > 1 && !journal.contains(r#"{"stop""#), "{journal}");
}
