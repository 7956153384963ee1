//! Requests at a rate, and sampling.

use crate::support::*;

const LOAD: &str = "request_rate = 200\nrequests = 5\nttft_limit_ms = 1e8\n";

#[test]
fn each_request_is_kept_and_the_figures_follow_from_them() {
    let bench = Bench::with(&format!("repeats = 2{TINY}{LOAD}[sweep]\nparallel = [1, 3]"));
    assert_has(&bench.exits(0, "run m.toml --set request_rate=100,400"), &["Under load", "100.0%"]);
    let (requests, samples) = (bench.rows("out/m/requests.csv"), bench.rows("out/m/samples.csv"));
    assert_eq!((requests.len(), samples.len()), (40, 8));
    for (sample, requests) in samples.iter().zip(requests.chunks(5)) {
        let mut times: Vec<_> = requests.iter().map(|request| figure(request, "ttft_ms")).collect();
        times.sort_by(f64::total_cmp);
        assert_eq!([figure(sample, "ttft_p50_ms"), figure(sample, "tokens_generated")], [times[2], 20.0]);
        assert!(requests.iter().all(|request| figure(request, "wait_ms") < figure(request, "ttft_ms")));
    }
    let last_sent = |sample: usize| figure(&requests[5 * sample + 4], "sent_s");
    assert!((last_sent(0) / last_sent(1) - 4.0).abs() < 1e-4 && last_sent(0) == last_sent(2));
    assert!(figure(&samples[0], "elapsed_s") > last_sent(0));
    // A batch changes no token.
    assert_eq!(samples[0]["output_hash"], samples[2]["output_hash"]);
    assert_has(&bench.read("out/m/plots/ttft_vs_throughput.svg"), &["parallel=3", "TTFT p99 ms"]);

    bench.exits(0, "verify out/m");
    let mut report = bench.report("out/m");
    report["runs"][0]["samples"][0]["requests"][0]["ttft_ms"] = 1e9.into();
    bench.write("out/m/report.json", report.to_string());
    assert_has(&bench.exits(1, "verify out/m"), &["its requests do not give"]);
}

#[test]
fn sampling_is_seeded_and_changes_the_reply() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\ntemperature = [0, 5]\nprefill = [64, 128]"));
    bench.exits(0, "run m.toml --set new_tokens=16");
    let samples = bench.rows("out/m/samples.csv");
    let replies = column(&samples, "output_hash");
    assert!(replies[0] == replies[1] && replies[2] == replies[3] && replies[0] != replies[2], "{replies:?}");
}

#[test]
fn a_load_that_makes_no_sense_is_refused() {
    let bench = Bench::with(&format!("{TINY}{LOAD}"));
    let cases = [
        ("request_rate=0", "request_rate is 0"),
        ("streams=2", "in place of `streams`"),
        ("turns=2", "one turn"),
        ("top_p=2", "from 0 to 1"),
        ("itl_limit_ms=2s", "milliseconds"),
    ];
    for (change, message) in cases {
        assert_has(&bench.exits(2, &format!("run m.toml --set {change}")), &[message]);
    }
}

#[test]
fn a_report_names_none_of_the_users_folders() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[arm]]\n[[arm]]\nmtp = 'missing.gguf'"));
    let mut command = bench.command("run m.toml");
    assert!(
        command
            .env("CUDA_VISIBLE_DEVICES", "GPU-8932f937")
            .env("VK_LOADER_DRIVERS_DISABLE", "*")
            .output()
            .unwrap()
            .status
            .success()
    );
    let folder = bench.path("m.toml").parent().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    for text in ["report.json", "report.md", "results.csv"].map(|name| bench.read(&format!("out/m/{name}"))) {
        assert!(text.contains("missing.gguf") && !text.contains(&folder) && !text.contains("8932f937"), "{text}");
    }
}
