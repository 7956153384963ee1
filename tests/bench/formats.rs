//! Files from released versions still open, and those from later ones are refused by name.
//!
//! The files in `frozen/` stand for those that users have. Never edit one to pass a test; add others beside them.

use crate::support::*;
use std::path::Path;

/// A folder with a copy of the files of version 1.
fn frozen() -> Bench {
    let bench = Bench::with("");
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/bench/frozen/1");
    for folder in ["", "references", "report", "gate", "unfinished"] {
        for entry in std::fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap) {
            if entry.path().is_file() {
                let name = Path::new(folder).join(entry.file_name());
                bench.write(name.to_str().unwrap(), std::fs::read(entry.path()).unwrap());
            }
        }
    }
    bench
}

#[test]
fn a_manifest_with_every_key_opens() {
    let bench = frozen();
    // The folder is checked after the manifest, and before any model is fetched.
    assert_has(&bench.exits(2, "run every-key.toml --out report"), &["holds a finished run"]);
    bench.write("m.toml", bench.read("every-key.toml").replace("manifest/1\"", "manifest/2\"\nnovelty = 1"));
    assert_has(&bench.exits(2, "run m.toml"), &["m.toml, line 2", "strata-manifest/2", "update strata-bench"]);
}

#[test]
fn a_report_adds_up_and_keeps_its_columns() {
    let bench = frozen();
    assert_has(&bench.exits(0, "verify report gate"), &["report: adds up", "gate: adds up"]);

    // Only a column that is empty may be absent, as that of a metric which came later is.
    let columns = bench.read("report/samples.csv");
    let without = |name: &str| {
        let at = columns.lines().next().unwrap().split(',').position(|known| known == name).unwrap();
        let cells = |line: &str| {
            let mut cells: Vec<_> = line.split(',').collect();
            cells.remove(at);
            cells.join(",") + "\n"
        };
        bench.write("report/samples.csv", columns.lines().map(cells).collect::<String>());
    };
    without("vram_peak_mib");
    bench.exits(0, "verify report");
    without("ttft_ms");
    assert_has(&bench.exits(1, "verify report"), &["samples.csv"]);

    bench.write("report/report.json", r#"{"format": "strata-report/2"}"#);
    for command in ["verify report", "render report", "merge report", "compare report report"] {
        assert_has(&bench.exits(2, command), &["report.json", "strata-report/2", "update strata-bench"]);
    }
}

#[test]
fn a_reference_still_judges() {
    let bench = frozen();
    let oracle = "[[oracle]]\nkind = 'reference'\nrequired = true";
    bench.write("m.toml", format!("repeats = 1\nreferences = 'references'{TINY}{oracle}"));
    assert_has(&bench.exits(0, "run m.toml"), &["distance 0.000"]);
    bench.write("references/later.json", r#"{"format": "strata-reference/2"}"#);
    assert_has(&bench.exits(2, "run m.toml"), &["later.json", "strata-reference/2", "update strata-bench"]);
}

#[test]
fn a_journal_of_another_build_is_understood_and_left_alone() {
    let bench = frozen();
    let later = "{\"format\": \"strata-journal/2\"}\nthe rest".to_owned();
    let cases = [(bench.read("unfinished/journal.jsonl"), "the program changed"), (later, "update strata-bench")];
    bench.write("m.toml", TINY);
    for (journal, message) in cases {
        bench.write("unfinished/journal.jsonl", &journal);
        assert_has(&bench.exits(2, "run m.toml --out unfinished --resume"), &[message]);
        assert_eq!(bench.read("unfinished/journal.jsonl"), journal);
    }
}
