//! Quality as a metric: what a KV format or a weight type loses, in the tables and the plots.

use crate::support::*;

const SWEEP: &str = "[sweep]\nkv = ['q4_0', 'q8_0', 'f16']\n";
const ORACLE: &str = "[[oracle]]\nkind = 'quality'\nprompts = 2\nprompt_tokens = 64\n";

#[test]
fn an_oracle_without_a_bound_measures_each_text_and_checks_nothing() {
    let bench = Bench::with(&format!("repeats = 1{TINY}{SWEEP}{ORACLE}file = ['long.txt', 'short.txt']"));
    bench.write("long.txt", "The ferry waits for the tide, and so does everybody else. ".repeat(8));
    bench.write("short.txt", "0123456789".repeat(7));
    assert!(bench.exits(0, "run m.toml").starts_with("Verdict: not checked."));

    let texts = bench.rows("out/m/quality.csv");
    assert_eq!(column(&texts, "text"), ["long.txt", "short.txt"].repeat(3));
    assert_eq!(column(&texts, "against"), ["kv=f16"; 6]);
    assert!(figure(&texts[0], "positions") == 64.0 && figure(&texts[1], "positions") < 40.0, "none is scored twice");
    let results = bench.rows("out/m/results.csv");
    for row in texts[..4].iter().chain(&results[..2]) {
        for name in ["kl_mean", "kl_p99", "top1", "perplexity", "perplexity_ratio"] {
            let [low, value, high] = ["_low", "", "_high"].map(|end| figure(row, &format!("{name}{end}")));
            assert!(low <= value && value <= high && low < high, "{name}: {value} [{low}, {high}]");
        }
        assert!(figure(row, "kl_p99") > figure(row, "kl_mean"));
    }
    let kl: Vec<_> = results.iter().map(|row| figure(row, "kl_mean")).collect();
    assert!(kl[0] > 10.0 * kl[1] && kl[1] > 0.0 && kl[2] == 0.0, "{kl:?}");
    let size = model_file(MODEL).metadata().unwrap().len() as f64 / 1048576.0;
    assert!((figure(&results[0], "model_mib") - size).abs() < 1e-3);

    for (plot, axis) in [("quality_vs_memory", "KV MiB"), ("quality_vs_speed", "decode tok/s")] {
        assert_has(&bench.read("out/m/report.md"), &[&format!("(plots/{plot}.svg)")]);
        assert_has(&bench.read(&format!("out/m/plots/{plot}.svg")), &[axis, "mean KL", "kv=q4_0", "kv=f16 (KL 0)"]);
    }
    bench.exits(0, "verify out");
}

#[test]
fn the_figures_are_those_of_the_engines_own_logits() {
    let text = "Twice a day the tide goes out, and a bank of sand rises.";
    let logprobs = |kv: &str| {
        let options = serde_json::json!({ "model": model_file(MODEL), "device": "cpu", "threads": 1, "kv": kv });
        let engine = strata::Engine::open(&serde_json::from_value(options).unwrap()).unwrap();
        let (tokens, mut rows) = (engine.tokenizer().encode(text), Vec::new());
        let read = &tokens[..tokens.len() - 1];
        let add = |at: usize, logits: &[f32]| {
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            let row: Vec<_> = logits.iter().map(|&logit| f64::from(logit) - total).collect();
            rows.push((row[tokens[at + 1] as usize], row));
        };
        engine.logits(read, read.len(), tokens.len() / 2 - 1, add).unwrap();
        (tokens.len(), rows)
    };
    let ((length, theirs), (_, ours)) = (logprobs("f16"), logprobs("q4_0"));
    let best = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let (mut kl, mut same, mut surprise) = (0.0, 0.0, 0.0);
    for ((_, p), (next, q)) in theirs.iter().zip(&ours) {
        kl += p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        same += f64::from(best(p) == best(q));
        surprise -= next;
    }

    let oracle = format!("[[oracle]]\nkind = 'quality'\nfile = 'a.txt'\nprompts = 1\nprompt_tokens = {length}");
    let bench = Bench::with(&format!("repeats = 1{TINY}[sweep]\nkv = ['q4_0', 'f16']\n{oracle}"));
    bench.write("a.txt", text);
    bench.exits(0, "run m.toml");
    let (row, count) = (&bench.rows("out/m/results.csv")[0], ours.len() as f64);
    for (name, expected) in [("kl_mean", kl / count), ("top1", same / count), ("perplexity", (surprise / count).exp())]
    {
        assert!((figure(row, name) / expected - 1.0).abs() < 1e-4, "{name}: {} for {expected}", row[name]);
    }
}

#[test]
fn a_gate_bounds_quality_like_any_metric() {
    let gate = "[[gate]]\nmetric = 'kl_mean'\nmax = 0.001";
    let bench = Bench::with(&format!("repeats = 1{TINY}{SWEEP}{ORACLE}{gate}"));
    let text = bench.exits(1, "run m.toml");
    assert!(text.contains("`kv=q4_0` fails the gate on kl_mean") && !text.contains("`kv=q8_0` fails"), "{text}");
}

#[test]
fn the_stock_manifest_ranks_a_users_files_against_the_largest() {
    let bench = Bench::with("");
    for quant in ["q4_0", "f16", "q8_0"] {
        bench
            .write(&format!("{quant}.gguf"), std::fs::read(model_file(&format!("synth:llama-small:{quant}"))).unwrap());
    }
    let options = "--set repeats=1 --set device=cpu --set threads=1 --out w";
    let text = bench.exits(0, &format!("run weight-quality -m q4_0.gguf -m f16.gguf -m q8_0.gguf {options}"));
    assert_has(&text, &["`model=q8_0.gguf` loses least, and then `model=q4_0.gguf`."]);
    assert_eq!(column(&bench.rows("w/quality.csv"), "against"), ["model=f16.gguf"; 6]);
    assert_has(&bench.read("w/plots/quality_vs_memory.svg"), &["model MiB", "model=q4_0.gguf"]);
}

#[test]
fn an_arm_may_answer_to_one_that_answers_to_a_third() {
    let arms = "[[arm]]\nname = 'a'\nkv = 'q4_0'\n[[arm]]\nname = 'b'\nkv = 'q8_0'\n[[arm]]\nname = 'c'\n";
    let oracles = format!("{ORACLE}arms = 'a'\nagainst = 'b'\n{ORACLE}arms = 'b'\nagainst = 'c'");
    let bench = Bench::with(&format!("repeats = 1{TINY}{arms}{oracles}"));
    bench.exits(0, "run m.toml");
    let texts = bench.rows("out/m/quality.csv");
    let row = texts.iter().find(|row| row["arm"] == "b" && row["against"] == "c").unwrap();
    assert!(figure(row, "kl_mean") > 0.0);
    assert_eq!(figure(&bench.rows("out/m/results.csv")[1], "kl_mean"), figure(row, "kl_mean"));
}
