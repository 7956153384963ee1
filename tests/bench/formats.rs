//! Files from released versions still open, and those from later ones are refused by name.
//!
//! The files in `frozen/` stand for those that users have. Never edit one to pass a test; add others beside them.

use crate::support::*;
use std::path::Path;

/// A folder with a copy of the files of one version.
fn frozen(version: u32) -> Bench {
    fn copy(bench: &Bench, from: &Path, to: &str) {
        for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
            let name = format!("{to}/{}", entry.file_name().display());
            match std::fs::read(entry.path()) {
                Ok(bytes) => bench.write(&name, bytes),
                Err(_) => copy(bench, &entry.path(), &name),
            }
        }
    }
    let bench = Bench::with("");
    copy(&bench, &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/bench/frozen/{version}")), ".");
    bench
}

#[test]
fn a_manifest_with_every_key_opens() {
    let bench = frozen(1);
    // The folder is checked after the manifest, and before any model is fetched.
    assert_has(&bench.exits(2, "run every-key.toml --out report"), &["holds a finished run"]);
    bench.write("m.toml", bench.read("every-key.toml").replace("manifest/1\"", "manifest/2\"\nnovelty = 1"));
    assert_has(&bench.exits(2, "run m.toml"), &["m.toml, line 2", "strata-manifest/2", "update strata-bench"]);
}

#[test]
fn a_report_adds_up_and_keeps_its_columns() {
    let bench = frozen(1);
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

    bench.write("report/report.json", r#"{"format": "strata-report/99"}"#);
    for command in ["verify report", "render report", "merge report", "compare report report"] {
        assert_has(&bench.exits(2, command), &["report.json", "strata-report/99", "update strata-bench"]);
    }
}

#[test]
fn a_report_of_version_1_is_held_to_its_samples_and_can_be_brought_up_to_date() {
    let bench = frozen(1);
    assert_has(&bench.exits(0, "verify quality profile"), &["quality: adds up. Verdict: FAIL.", "profile: adds up"]);
    let edits = [
        ("quality/report.md", "KL 0.07143", "KL 0.01143"),
        ("quality/report.md", "Verdict: FAIL.", "Verdict: pass."),
        ("quality/plots/kv_mib.svg", "\n49.5\n", "\n39.5\n"),
        ("profile/report.md", "e-4", "e-5"),
        ("gate/summary.md", "+32.8%", "+42.8%"),
    ];
    for (name, old, new) in edits {
        let honest = bench.read(name);
        assert_has(&honest, &[old]);
        bench.write(name, honest.replacen(old, new, 1));
        assert_has(&bench.exits(1, "verify quality profile gate"), &[name.split_once('/').unwrap().1]);
        bench.write(name, honest);
    }
    for folder in ["report", "gate", "quality", "profile"] {
        let samples = bench.report(folder)["runs"][0]["samples"].clone();
        bench.exits(0, &format!("render {folder}"));
        bench.exits(0, &format!("verify {folder}"));
        assert!(bench.read(&format!("{folder}/report.md")).starts_with("Verdict: "));
        assert_eq!(bench.report(folder)["runs"][0]["samples"], samples);
    }
    assert_has(&bench.read("quality/results.csv"), &[",0.0715"]);
}

#[test]
fn reports_of_version_2_add_up_and_its_references_judge() {
    let bench = frozen(2);
    assert_has(&bench.exits(0, "verify ."), &["report: adds up", "comparison: adds up"]);
    assert_has(&bench.exits(0, "run m.toml --set repeats=1 --only kv=f16"), &["of 12 sure tokens", "our truth is"]);
}

#[test]
fn a_reference_still_judges() {
    let bench = frozen(1);
    let oracle = "[[oracle]]\nkind = 'reference'\nrequired = true";
    bench.write("m.toml", format!("repeats = 1\nreferences = 'references'{TINY}{oracle}"));
    assert_has(&bench.exits(0, "run m.toml"), &["distance 0.000"]);
    bench.write("references/later.json", r#"{"format": "strata-reference/99"}"#);
    assert_has(&bench.exits(2, "run m.toml"), &["later.json", "strata-reference/99", "update strata-bench"]);
}

#[test]
fn a_journal_of_another_build_is_understood_and_left_alone() {
    let bench = frozen(1);
    let later = "{\"format\": \"strata-journal/2\"}\nthe rest".to_owned();
    let cases = [(bench.read("unfinished/journal.jsonl"), "the program changed"), (later, "update strata-bench")];
    bench.write("m.toml", TINY);
    for (journal, message) in cases {
        bench.write("unfinished/journal.jsonl", &journal);
        assert_has(&bench.exits(2, "run m.toml --out unfinished --resume"), &[message]);
        assert_eq!(bench.read("unfinished/journal.jsonl"), journal);
    }
}
