//! `history`, on copies of one run with other commits and speeds.

use crate::support::*;

#[test]
fn a_step_is_marked_at_its_commit_and_machines_stay_apart() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[arm]]\nname = '<b>arm'"));
    bench.exits(0, "run m.toml");
    for day in 10..26 {
        let mut report = bench.report("out/m");
        let run = &mut report["runs"][0];
        run["provenance"]["started"] = format!("2026-01-{day}T00:00:00Z").into();
        run["provenance"]["programs"]["head"]["commit"] = format!("c0ffee{day}").into();
        run["provenance"]["programs"]["head"]["dirty"] = false.into();
        let speed = if day < 18 { 100.0 } else { 90.0 } + f64::from(day * 7 % 5) / 4.0;
        run["samples"][0]["metrics"]["decode_tok_s"] = speed.into();
        run["samples"][0]["metrics"]["kv_mib"] = if day < 25 { 1.0 } else { 0.5 }.into();
        // The folders' names have no order.
        bench.write(&format!("runs/{}/report.json", day * 7 % 16), report.to_string());
        report["runs"][0]["provenance"]["machine"]["cpu"] = "an abacus".into();
        report["runs"][0]["samples"][0]["metrics"]["decode_tok_s"] = 1.0.into();
        report["runs"][0]["samples"][0]["metrics"]["kv_mib"] = 1.0.into();
        bench.write(&format!("runs/slow/{day}/report.json"), report.to_string());
    }
    let released = format!("{}/tests/bench/frozen/1", env!("CARGO_MANIFEST_DIR"));
    let output = bench.command("history runs --out page").arg(released).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    assert_has(&output, &["36 reports", "2 change points", "decode_tok_s  c0ffee18", "kv_mib        c0ffee25"]);
    let page = bench.read("page/index.html");
    assert_has(&page, &["an abacus", "m: &lt;b&gt;arm", "% worse", "-50.0% better", "<svg", "kv=q8_0"]);
    assert!(["<b>", "<script", "src=", "href=\"h"].iter().all(|part| !page.contains(part)));

    bench.exits(0, "history runs --out page --metric decode_tok_s");
    bench.write("mine/index.html", "mine");
    assert_has(&bench.exits(2, "history runs --out mine"), &["--force"]);
    assert_has(&bench.exits(2, "history mine"), &["no report.json"]);
    assert_has(&bench.exits(2, "history runs --metric speed"), &["decode_tok_s"]);
}
