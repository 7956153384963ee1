//! What the commands write, where, and what they leave alone.

use crate::support::*;

#[test]
fn nothing_of_the_users_is_replaced_without_force() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    bench.exits(0, "run m.toml --out a");
    let gate = format!("gate m.toml --base {PROGRAM}");
    let files =
        ["plots/mine.svg", "summary.md", "junit.xml", "report.md", "results.csv", "quality.csv", "children.log"];
    for (file, number) in files.iter().zip(0..) {
        let mine = format!("{number}/{file}");
        bench.write(&mine, "mine");
        for command in ["run m.toml", "run m.toml --resume", "compare a a", "merge a", &gate] {
            let name = file.split('/').next().unwrap();
            assert_has(&bench.exits(2, &format!("{command} -o {number}")), &[name, "--force"]);
        }
        assert_eq!(bench.read(&mine), "mine");
        assert_eq!(std::fs::read_dir(bench.path(&number.to_string())).unwrap().count(), 1);
    }
    // Even then, only what has the name of a report's own file goes.
    for command in ["run m.toml -o 0 --force", "render 0", "compare a a -o 0 --force", "merge a -o 0 --force"] {
        bench.exits(0, command);
        assert_eq!(bench.read("0/plots/mine.svg"), "mine");
        bench.exits(0, "verify 0");
    }
    assert!(!bench.path("0/summary.md").exists(), "the comparison's summary went with the comparison");
}

#[test]
fn a_comparison_replaces_the_last_one_unless_that_was_edited() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    bench.exits(0, "run m.toml --out a");
    bench.exits(0, "compare a a");
    bench.exits(0, "compare a a");
    let edited = bench.read("out/compare/summary.md") + "My notes.";
    bench.write("out/compare/summary.md", &edited);
    assert_has(&bench.exits(2, "compare a a"), &["--force"]);
    assert_eq!(bench.read("out/compare/summary.md"), edited);
    assert_has(&bench.exits(2, "compare a a --out a"), &["holds a finished run"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    bench.write("words.txt", "one two three four five six seven eight nine ten");
    bench.write("own.gguf", std::fs::read(model_file(MODEL)).unwrap());
    let run = "run ~/m.toml --model=~/own.gguf --set prompt=text --set file=~/words.txt --out=~/a";
    for command in [run, "merge ~/a --out=~/b", "compare ~/a ~/b --out=~/c", "render ~/c", "verify ~", "init ~/d"] {
        bench.exits(0, command);
    }
    assert!(bench.path("c/summary.md").exists() && bench.path("d/manifests").exists() && !bench.path("~").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn ten_times_the_arms_write_ten_times_the_bytes() {
    let written = |arms: usize| {
        let seeds: Vec<_> = (0..arms).collect();
        let bench = Bench::with(&format!("repeats = 1\nshare_loads = true{TINY}[sweep]\nseed = {seeds:?}"));
        // A shell's counters take in those of the children that it has waited for.
        let text = String::from_utf8(bench.in_shell("", "run m.toml && cat /proc/$$/io").stdout).unwrap();
        text.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<f64>().ok()).unwrap()
    };
    model_file(MODEL);
    let (few, many) = (written(10), written(100));
    assert!(many < 11.0 * few, "{few} and {many}");
}
