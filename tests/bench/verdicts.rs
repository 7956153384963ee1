//! A verdict comes first and says what was checked, and `verify` holds every file to the samples.

use crate::support::*;
use serde_json::json;

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap()
}

#[test]
fn only_checked_answers_are_a_pass_and_the_rest_are_named() {
    let sweep = "[sweep]\nkv = ['f16', 'k8v4']\n";
    let quality = "[[oracle]]\nkind = 'quality'\nprompts = 1\nprompt_tokens = 16\nmax_kl =";
    let unchecked = "not checked. No oracle judged any answer. Without a check: `kv=f16`, `kv=k8v4`.";
    let half = "Oracles judged the answers of 1 of 2 arms. Without a check: `kv=f16`.";
    let cases = [
        (String::new(), 0, unchecked.to_owned()),
        ("[[gate]]\nmetric = 'kv_mib'\nmax = 100".to_owned(), 0, format!("{unchecked} 2 bounds held.")),
        ("[[oracle]]\nkind = 'reference'\narms = { kv = 'k8v4' }".to_owned(), 0, unchecked.to_owned()),
        (format!("{quality} 10"), 0, format!("pass. {half}")),
        (format!("{quality} 0"), 1, format!("FAIL. {half}")),
    ];
    for (tables, code, verdict) in cases {
        let bench = Bench::with(&format!("repeats = 1{TINY}{sweep}{tables}"));
        for text in [bench.exits(code, "run m.toml"), bench.read("out/m/report.md")] {
            assert!(text.starts_with(&format!("Verdict: {verdict}")), "no `{verdict}` at the start of:\n{text}");
        }
    }
}

#[test]
fn a_noisy_machine_and_a_base_that_is_the_head_are_named_beside_the_verdict() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[gate]]\nmetric = 'kv_mib'\ntolerance = 0"));
    bench.exits(0, "run m.toml --out a");
    let with_load = |busy: f64, folder: &str| {
        let mut report = bench.report("a");
        report["runs"][0]["provenance"]["machine"]["cores"] = 10.into();
        report["runs"][0]["samples"][0]["metrics"]["other_load_cores"] = busy.into();
        bench.write(&format!("{folder}/report.json"), report.to_string());
        bench.exits(0, &format!("render {folder}"));
        first_line(&bench.read(&format!("{folder}/report.md"))).to_owned()
    };
    let noise = "The machine was noisy: other programs used up to 70% of the cores.";
    assert_has(&with_load(7.0, "busy"), &[noise]);
    assert!(!with_load(0.3, "quiet").contains("noisy"));

    let same = "The base is the same binary as the head.";
    bench.exits(0, "compare busy quiet");
    assert_has(first_line(&bench.read("out/compare/summary.md")), &["Verdict: pass.", same, noise]);
    assert_has(&bench.read("out/compare/junit.xml"), &[same, noise]);
    bench.write("copy", "");
    std::fs::copy(PROGRAM, bench.path("copy")).unwrap();
    assert_has(first_line(&bench.exits(0, "gate m.toml --base copy")), &[same]);
}

#[test]
fn numbers_have_no_exponent_and_no_share_of_the_bandwidth_is_above_the_whole() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    bench.exits(0, "run m.toml --profile --out a");
    let mut report = bench.report("a");
    let operation =
        |name, seconds| json!({ "phase": "decode", "name": name, "calls": 1, "seconds": seconds, "bytes": 370 });
    let operations = [operation("slow", 7.4e-7), operation("fast", 3.53e-7)];
    report["runs"][0]["profiles"]["default"] = json!({ "bytes_per_s": 1e9, "operations": operations });
    report["runs"][0]["samples"][0]["metrics"]["disk_mib"] = 2.5e-7.into();
    bench.write("a/report.json", report.to_string());
    bench.exits(0, "render a");
    let rows = ["| 0.740 | 0.000353 | 0.500 | 50.0% |", "| 0.000353 | 1.05 | cached |", "| 0.000000250 |"];
    assert_has(&bench.read("a/report.md"), &rows);
    assert_eq!(column(&bench.rows("a/results.csv"), "disk_mib"), ["0.00000025"]);
}

#[test]
fn verify_covers_every_file_of_a_comparison_and_its_base() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[gate]]\nmetric = 'kv_mib'\ntolerance = 0"));
    bench.exits(0, "run m.toml --out a");
    bench.exits(0, "run m.toml --out b --set kv=f32");
    bench.exits(1, "compare a b --out c");
    std::fs::remove_dir_all(bench.path("a")).unwrap();
    assert_has(&bench.exits(0, "verify c"), &["adds up. Verdict: FAIL. Against the base: regressed."]);
    let edits = [
        ("summary.md", "FAIL", "pass"),
        ("junit.xml", "+100.0%", "+1.0%"),
        ("plots/decode_tok_s.svg", "\n0\n", "\n1\n"),
        ("report.json", "\"change\":\"regressed\"", "\"change\":\"improved\""),
    ];
    for (file, old, new) in edits {
        let (name, honest) = (format!("c/{file}"), bench.read(&format!("c/{file}")));
        assert_has(&honest, &[old]);
        bench.write(&name, honest.replacen(old, new, 1));
        assert_has(&bench.exits(1, "verify c"), &["does not add up"]);
        bench.write(&name, honest);
    }
    let mut report = bench.report("c");
    report["earlier"]["runs"][0]["samples"][0]["metrics"]["kv_mib"] = 1000.into();
    std::fs::remove_file(bench.path("c/plots/ttft_ms.svg")).unwrap();
    bench.write("c/report.json", report.to_string());
    assert_has(&bench.exits(1, "verify c"), &["assessment.", "ttft_ms.svg"]);
}
