//! Running, resuming, sharding and verifying.

use crate::support::*;

#[test]
fn a_sweep_is_interleaved_and_its_report_adds_up() {
    let gate = "[[gate]]\nmetric = 'kv_mib'\nmax_ratio = '54%'";
    let bench = Bench::with(&format!("repeats = 3{TINY}[sweep]\nkv = ['f16', 'q8_0']\n{gate}"));
    assert_has(&bench.exits(0, "run m.toml --profile"), &["[6/6]", "stand-in", "of bandwidth", "Verdict: not checked"]);
    let samples = bench.rows("out/m/samples.csv");
    assert_eq!(column(&samples, "kv"), ["f16", "q8_0", "q8_0", "f16", "f16", "q8_0"]);
    let prompts = column(&samples, "prompt_hash");
    assert!(prompts[0] == prompts[1] && prompts[1] != prompts[2], "arms share a prompt, and repeats do not");

    let results = bench.rows("out/m/results.csv");
    assert_eq!(figure(&results[1], "kv_mib_of_baseline"), 0.53125);
    assert_eq!(
        (&*results[0]["status"], &*results[0]["oracle"], &*results[0]["vram_peak_mib"]),
        ("ok", "no reference", "")
    );
    let mut speeds = [0, 3, 4].map(|at| figure(&samples[at], "decode_tok_s"));
    speeds.sort_by(f64::total_cmp);
    assert_eq!(["low", "median", "high"].map(|part| figure(&results[0], &format!("decode_tok_s_{part}"))), speeds);
    assert_has(&bench.exits(0, "verify out"), &["adds up"]);

    let honest = bench.report("out/m");
    let edits = [
        ("/assessment/results/0/figures/decode_tok_s/value", 1e6.into(), "decode_tok_s.value"),
        ("/assessment/results/0/oracle", "pass".into(), "oracle"),
        ("/runs/0/samples/0/metrics/prefill_tok_s", 1e9.into(), "TTFT does not give"),
        ("/runs/0/samples/0/repeat", 1.into(), "is missing"),
        ("/experiment/bounds/0/limits/max_ratio", 0.5.into(), "verdict.outcome"),
    ];
    for (pointer, value, complaint) in edits {
        let mut report = honest.clone();
        *report.pointer_mut(pointer).unwrap() = value;
        bench.write("out/m/report.json", report.to_string());
        assert_has(&bench.exits(1, "verify out/m"), &[complaint]);
    }
    bench.write("out/m/report.json", honest.to_string());
    for file in ["results.csv", "samples.csv", "report.md"] {
        bench.write(&format!("out/m/{file}"), bench.read(&format!("out/m/{file}")).replacen('1', "2", 1));
        assert_has(&bench.exits(1, "verify out/m"), &[file]);
    }
    bench.exits(0, "render out/m");
    bench.exits(0, "verify out/m");
}

#[test]
fn a_finished_run_is_never_overwritten_unasked() {
    let bench = Bench::with(&format!("repeats = 1{TINY}"));
    bench.exits(0, "run m.toml");
    let first = bench.read("out/m/report.json");
    assert_has(&bench.exits(2, "run m.toml --out out/m"), &["--force"]);
    bench.exits(0, "run m.toml --out out/m --resume");
    bench.exits(2, "run m.toml --out out/m --resume --set kv=q8_0");
    assert_has(&bench.exits(0, "run m.toml"), &["m-2"]);
    bench.write("mine/samples.csv", "mine");
    assert_has(&bench.exits(2, "run m.toml --out mine --resume"), &["has a samples.csv"]);
    assert_eq!(bench.read("out/m/report.json"), first);
    assert_has(&bench.exits(2, "run m.toml --out out/m --force --set prefill=100"), &["is kept", "multiple of 64"]);
    assert_eq!(bench.read("out/m/report.json"), first);
    bench.exits(0, "verify out/m");
    assert_has(&bench.exits(2, "compare out/m/report.json out/m"), &["give the folder"]);
    bench.exits(0, "run m.toml --out out/m --force");
    assert_ne!(bench.read("out/m/report.json"), first);
}

#[test]
fn a_refusal_a_time_limit_and_a_broken_bound_are_rows() {
    let bench = Bench::with(&format!("repeats = 1\nshare_loads = true{TINY}[sweep]\nprompt_tokens = ['2K', 8]"));
    assert_has(&bench.exits(0, "run m.toml"), &["2048", "1024"]);
    let results = bench.rows("out/m/results.csv");
    assert_eq!((column(&results, "status"), &*results[0]["decode_tok_s_median"]), (vec!["refused", "ok"], ""));
    assert_has(&bench.exits(2, "run m.toml --set prefill=65"), &["every arm was refused", "multiple of 64"]);
    assert_has(&bench.exits(1, "run m.toml --set time_limit=1e-9 --out late"), &["time limit"]);
    assert_eq!(column(&bench.rows("late/results.csv"), "status"), ["failed", "failed"]);
    bench.write("m.toml", format!("repeats = 1{TINY}[[gate]]\nmetric = 'kv_mib'\nmax = 0.001"));
    assert_has(&bench.exits(1, "run m.toml"), &["must be at most 0.001"]);
    let arms = "[[arm]]\nname = 'old'\nprompt_tokens = '2K'\n[[arm]]\nname = 'new'";
    bench.write(
        "m.toml",
        format!("repeats = 1{TINY}{arms}\n[[gate]]\nmetric = 'decode_tok_s'\narms = 'new'\nmin_ratio = 0"),
    );
    assert_has(&bench.exits(1, "run m.toml"), &["not measured in `old`"]);
}

#[test]
fn shards_keep_compared_arms_together_and_merge() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\nkv = ['f16', 'q8_0']\nprompt_tokens = [4, 8]"));
    bench.exits(0, "run m.toml --shard 1/2 --out a");
    bench.exits(0, "run m.toml --shard 2/2 --out b");
    assert_eq!(column(&bench.rows("b/results.csv"), "arm"), ["kv=f16 prompt_tokens=8", "kv=q8_0 prompt_tokens=8"]);
    assert_has(&bench.exits(2, "merge a"), &["missing"]);
    assert_has(&bench.exits(2, "merge a a b"), &["two of them"]);
    bench.exits(2, "run m.toml --shard 3/2");
    bench.exits(0, "merge b a --out all");
    assert_eq!(column(&bench.rows("all/results.csv"), "prompt_tokens"), ["4", "8", "4", "8"]);
    bench.exits(0, "verify all a b");
}

#[test]
fn each_kind_of_workload_counts_what_it_reads() {
    let arms = r#"
        [[arm]]
        name = "same"
        same_prompt = true
        prompt_tokens = 70
        [[arm]]
        name = "same, reused"
        same_prompt = true
        prompt_tokens = 70
        reuse = true
        [[arm]]
        name = "prefix"
        prompt = "scattered"
        prefix_tokens = 64
        [[arm]]
        name = "turns"
        prompt_tokens = 70
        turns = 2
        turn_tokens = 5
        [[arm]]
        name = "streams"
        streams = 3
        parallel = 2
        [[arm]]
        name = "needle"
        prompt = "needle"
        prompt_tokens = 128
        [[arm]]
        name = "chats"
        prompt = "conversations"
        file = "chats.jsonl"
    "#;
    let bench = Bench::with(&format!("repeats = 2\nsamples_per_load = 2\nshare_loads = true{TINY}{arms}"));
    let said = |role: &str| format!(r#"{{"role": "{role}", "content": "hello"}}"#);
    bench.write(
        "chats.jsonl",
        format!("\n{{\"messages\": [{}]}}\n{{}}", ["user", "assistant", "user"].map(said).join(",")),
    );
    assert_has(&bench.exits(2, "run m.toml"), &["chats.jsonl, line 3", "messages"]);
    bench.write("chats.jsonl", bench.read("chats.jsonl").replace("{}", ""));
    bench.exits(0, "run m.toml");
    let samples = bench.rows("out/m/samples.csv");
    let last = |arm: &str| samples.iter().rfind(|row| row["arm"] == arm).unwrap();
    let counts = |arm| ["tokens_read", "tokens_cached", "tokens_generated"].map(|name| figure(last(arm), name));
    assert_eq!(counts("same"), [70.0, 0.0, 4.0]);
    assert_eq!(counts("prefix"), [8.0, 64.0, 4.0]);
    assert_eq!(counts("streams"), [24.0, 0.0, 12.0]);
    let [wait, ttft, speed] = ["wait_ms", "ttft_ms", "prefill_tok_s"].map(|name| figure(last("streams"), name));
    assert!(wait > 0.0 && (speed * (ttft - wait) / 1e3 - 8.0).abs() < 0.01, "waiting is no part of prompt speed");
    assert_eq!(counts("needle"), [128.0, 0.0, 4.0]);
    assert_eq!(figure(last("needle"), "needle_found"), 0.0, "random weights find nothing");
    assert_eq!(counts("chats")[2], 8.0);
    let [read, cached, _] = counts("turns");
    assert!(cached >= 64.0 && read + cached == 70.0 + 79.0);
    let [read, cached, _] = counts("same, reused");
    let implied = figure(last("same, reused"), "prefill_tok_s") * figure(last("same, reused"), "ttft_ms") / 1e3;
    assert!(cached >= 64.0 && (implied - read).abs() < 0.01, "no cached token counts as prompt speed");
    // A prompt that repeats can flatter the speed, so the hit rate is in the same table.
    assert_has(&bench.read("out/m/report.md"), &["decode GB/s | expert hit rate", "## Turns"]);
}

#[test]
#[cfg(any(target_os = "linux", windows))]
fn prompts_of_varied_length_show_whether_memory_grows() {
    let gate = "[[gate]]\nmetric = 'rss_growth_mib'\nmax = 8";
    let bench = Bench::with(&format!("repeats = 8\nsamples_per_load = 8{TINY}min_prompt_tokens = 2\n{gate}"));
    bench.exits(0, "run m.toml --set prompt_tokens=64");
    let samples = bench.rows("out/m/samples.csv");
    assert_eq!(column(&samples, "tokens_read"), ["64", "8", "28", "3", "12", "47", "5", "21"]);
    assert_eq!(column(&samples, "rss_growth_mib")[..2], ["", ""]);
    // Conversations that are kept for reuse do take more and more, until their budget is full.
    let kept = bench.exits(1, "run m.toml --set prompt_tokens=70 --set min_prompt_tokens=70 --set reuse=true --set repeats=24 --set samples_per_load=24");
    assert_has(&kept, &["fails the gate on rss_growth_mib"]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_page_cache_is_set_as_asked_and_recorded() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\npage_cache = ['cold', 'warm']"));
    bench.write("own.gguf", std::fs::read(model_file(MODEL)).unwrap());
    bench.exits(0, "run m.toml --model own.gguf");
    let results = bench.rows("out/m/results.csv");
    // On a RAM disk nothing can be dropped, and then the arm must not pass for cold.
    assert!(results[0]["note"].contains("stays in the page cache") || figure(&results[0], "page_cache_share") < 0.5);
    assert_eq!(figure(&results[1], "page_cache_share"), 1.0);
}
