//! Manifests as people type them, and mistype them.

use crate::support::*;

#[test]
fn a_manifest_is_read_as_people_type_it() {
    let typed = "\u{feff}Model = '~/my models/m.gguf'\r\nrepeats = \"1\"\r\n[engine]\r\nmax-context = \"1K\"\r\n\
        device = 'CPU'\r\nthreads = 1\r\n[workload]\r\nprompt = 'Text'\r\nfile = 'words.txt'\r\nprompt_tokens = 8.0\r\n\
        new_tokens = 2\r\n[sweep]\r\nkv = ['FP16', 'Q8_0']\r\n";
    let bench = Bench::with("");
    bench.write("sub/m.toml", typed);
    bench.write("sub/words.txt", "one two three four five six seven eight nine ten");
    bench.write("my models/m.gguf", std::fs::read(model_file(MODEL)).unwrap());
    bench.exits(0, "run sub/m.toml");
    assert_eq!(column(&bench.rows("out/m/results.csv"), "arm"), ["kv=f16", "kv=q8_0"]);
    assert_eq!(bench.report("out/m")["runs"][0]["setups"][0]["resolved"]["max_context"], 1024);
}

#[test]
fn an_encoder_is_found_beside_the_manifest() {
    let bench = Bench::with("");
    let engine = "[engine]\ndevice = 'cpu'\nmax_context = 1024\nmmproj = 'eyes.gguf'";
    bench.write("sub/m.toml", format!("model = 'synth:qwen35moe-small'\n{engine}"));
    bench.write("sub/eyes.gguf", std::fs::read(model_file("synth:qwen35moe-small-mmproj")).unwrap());
    assert_has(&bench.exits(0, "run sub/m.toml --dry-run"), &["yes"]);
}

#[test]
fn the_command_line_is_taken_as_typed_and_wins() {
    let bench = Bench::with("");
    bench.write("sub/m.toml", format!("repeats = 1{TINY}[[arm]]\nengine.kv = 'f32'"));
    bench.exits(0, "run sub/m.toml --set kv=q8_0 --set env.CARDS=0,1 --set expert_profile=new.bin");
    let arm = &bench.report("out/m")["experiment"]["arms"][0];
    assert_eq!([&arm["engine"]["kv"], &arm["env"]["CARDS"]], ["q8_0", "0,1"]);
    assert!(bench.path("new.bin").exists(), "a new file is made where the command runs");
}

#[test]
fn a_comma_that_can_be_read_in_two_ways_is_refused_with_both() {
    let bench = Bench::with(TINY);
    let plan = |code, setting: &str| bench.exits(code, &format!("run m.toml --dry-run --set {setting}"));
    let ambiguous = [
        ("max_context=32,768", ["max_context=32768", "max_context=[32,768]"]),
        ("ram_gb=1,5", ["ram_gb=1.5", "ram_gb=[1,5]"]),
        ("workload.prompt_tokens=128,512", ["workload.prompt_tokens=128512", "workload.prompt_tokens=[128,512]"]),
        ("prompt_tokens=1,5K", ["prompt_tokens=1.5K", "prompt_tokens=[1,5K]"]),
    ];
    for (typed, [one, list]) in ambiguous {
        assert_has(&plan(2, typed), &[&format!("--set \"{one}\""), &format!("--set \"{list}\"")]);
        assert_has(&plan(0, one), &["1 arm,"]);
        assert_has(&plan(0, list), &["2 arms,"]);
    }
    bench.write("a,b.gguf", std::fs::read(model_file(MODEL)).unwrap());
    let plain = [
        ("max_context=2,048", "2048"),
        ("max_context=512,1024", "2 arms,"),
        ("threads=1,2", "2 arms,"),
        ("streams=1,2,4", "3 arms,"),
        ("ram_gb=1.5,2", "2 arms,"),
        ("repeats=1,000", "1000 repeats"),
        ("time_limit=0,5", "1 arm,"),
        ("model=a,b.gguf", "1 arm,"),
    ];
    for (typed, meaning) in plain {
        assert_has(&plan(0, typed), &[meaning]);
    }
    let only = "run m.toml --dry-run --set max_context=[32,768,32768] --only max_context=32,768";
    assert_has(&bench.exits(2, only), &["--only \"max_context=32768\"", "--only \"max_context=[32,768]\""]);
}

#[test]
fn a_manifest_anywhere_has_the_stock_references() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[oracle]]\nkind = 'exact'\nrequired = true"));
    assert_has(&bench.exits(0, "run m.toml"), &["prompts match"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_manifest_for_a_gpu_is_refused_at_once_without_one() {
    if std::path::Path::new("/dev/nvidiactl").exists() {
        return eprintln!("skipped: this machine has a GPU");
    }
    let bench = Bench::with(&TINY.replace("cpu", "cuda"));
    assert_has(&bench.exits(2, "run m.toml"), &["m runs on a GPU", "NVIDIA"]);
    assert!(!bench.path("out").exists());
}

#[test]
fn a_mistake_is_named_with_its_line_and_a_suggestion() {
    let cases = [
        ("repeets = 3", "line 2", "`repeats`"),
        ("repeats = 0", "line 2", "from 1 to"),
        ("time_limit = '10m'", "line 2", "number of seconds"),
        ("[engine]\npark_mib = '512M'", "line 3", "number of MiB"),
        ("[engine]\nram_gb = '8GB'", "line 3", "number of GB"),
        ("[engine]\nvram_mib = '8G'", "line 3", "unknown key"),
        ("[gate]\nmetric = 'kv_mib'", "line 2", "[[gate]]"),
        ("[engine]\nmax_contxt = 3", "line 3", "`max_context`"),
        ("[engine]\nkv = 'q8'", "line 3", "`q8_0`"),
        ("[engine]\nkv = q8_0", "line 3", "not TOML"),
        ("[workload]\nprompt = 'scatered'", "line 3", "`scattered`"),
        ("[workload]\nnew_tokens = -1", "line 3", "new_tokens"),
        ("[workload]\nfile = 'a.txt'", "line 3", "needs prompt"),
        ("[sweep]\nkv = [\n'f16',\n'k8v5']", "line 5", "`k8v4`"),
        ("[sweep]\nprompt_token = [1]", "line 3", "`prompt_tokens`"),
        ("[sweep]\nkv = []", "line 3", "at least one"),
        ("[sweep]\nkv = ['f16', 'fp16']", "line 2", "two arms"),
        ("[[arm]]\n[[arm]]\nthread = 1", "line 4", "`threads`"),
        ("[[oracle]]\nkind = 'exakt'", "line 3", "`exact`"),
        ("[[oracle]]\nkind = 'exact'\nrequierd = true", "line 4", "`required`"),
        ("[[oracle]]\nkind = 'invariance'\nmax_kl = 1", "line 4", "unknown key"),
        ("[[oracle]]\nkind = 'exact'\narms = { kv = 'q4_0' }", "line 4", "matches no arm"),
        ("[[oracle]]\nkind = 'quality'\nfile = []", "line 4", "file = []"),
        ("[[gate]]\nmetric = 'decode_toks'\nmin = 1", "line 3", "`decode_tok_s`"),
        ("[[gate]]\nmetric = 'kv_mib'", "line 2", "`min`"),
        ("[[gate]]\nmetric = 'kv_mib'\nmax = 1\nagainst = 'base'", "line 5", "`max_ratio`"),
        ("[[gate]]\nmetric = 'kv_mib'\ntolerance = 0\narms = { kv = 'f16' }", "line 5", "every arm"),
        ("[[arm]]\nbaseline = true\n[[arm]]\nbaseline = true", "line 5", "no more"),
        ("[sweep]\nkv = ['f16']\n[[arm]]\nengine.kv = 'f32'", "line 5", "also in [sweep]"),
        ("[workload]\nmin_prompt_tokens = 513", "line 3", "to 512"),
        ("format = 1", "line 2", "strata-manifest/1"),
        ("[[peer]]\nurl = 'localhost'", "line 2", "http://"),
    ];
    for (text, line, hint) in cases {
        let bench = Bench::with(&format!("model = '{MODEL}'\n{text}\n"));
        assert_has(&bench.exits(2, "run m.toml"), &[&format!("m.toml, {line}:"), hint]);
        assert!(!bench.path("out").exists());
    }
    let bench = Bench::with(TINY);
    assert_has(&bench.exits(2, "run m.toml --set kw=f16"), &["--set kw=f16", "unknown key"]);
    assert_has(&bench.exits(2, "run m.toml --set kv=q9"), &["--set kv=q9"]);
    assert_has(&bench.exits(2, "run m.toml --model none.gguf"), &["none.gguf"]);
    assert_has(&bench.exits(2, "run m.toml --model a.gguf --set model=b.gguf"), &["give one of them"]);
    assert_has(&bench.exits(2, "run m.toml --only nothing"), &["matches no arm", "default"]);
    assert_has(&bench.exits(2, "run m.toml --set prompt=text --set prompt_tokens=1M"), &["1048576"]);
    assert_has(&bench.exits(2, "run none.toml"), &["none.toml", "kv-sweep"]);
}

#[test]
fn text_from_a_manifest_stays_text() {
    let top = "repeats = 1\nname = '../<b>x</b>'\nhypothesis = '![a](b) <script>'";
    let bench = Bench::with(&format!("{top}{TINY}[[arm]]\nname = '=1+1 | <i>&\"'"));
    bench.exits(0, "run m.toml");
    assert_eq!(column(&bench.rows("out/b-x-b/results.csv"), "arm"), ["'=1+1 | <i>&\""]);
    let markdown = bench.read("out/b-x-b/report.md");
    assert_has(&markdown, &["=1+1 \\| &lt;i&gt;&amp;"]);
    let svg = bench.read("out/b-x-b/plots/decode_tok_s.svg");
    assert_has(&svg, &["&lt;i&gt;&amp;", "decode tok/s", "stand-in"]);
    assert!(
        ["<b>", "<i>", "<script>", "](b)"].iter().all(|markup| !markdown.contains(markup) && !svg.contains(markup))
    );
}

#[test]
fn a_dry_run_lists_the_arms_that_the_command_line_leaves() {
    let bench = Bench::with(&format!("{TINY}[sweep]\nkv = ['f16', 'q8_0', 'q4_0']"));
    let text = bench.exits(0, "run m.toml --dry-run --set prompt_tokens=16,2K --only kv=q8_0,q4_0");
    assert_has(&text, &["4 arms", "`kv=q4_0 prompt_tokens=2048`: the workload needs a context of 2051"]);
    assert!(!text.contains("f16") && !bench.path("out").exists());
}

#[test]
fn every_stock_manifest_is_valid_away_from_the_checkout() {
    let bench = Bench::with("");
    bench.exits(0, "init");
    let files = std::fs::read_dir(bench.path("manifests")).unwrap().map(|entry| entry.unwrap().file_name());
    let names: Vec<_> = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".toml")?.to_owned())).collect();
    assert!(names.contains(&"kv-sweep".to_owned()));
    for name in names {
        // The folder is checked after the manifest, and before any model is fetched.
        bench.write("taken/report.json", "");
        assert_has(&bench.exits(2, &format!("run {name} --out taken")), &["holds a finished run"]);
    }
    bench.write("manifests/kv-sweep.toml", "mine");
    bench.exits(2, "init");
    assert_eq!(bench.read("manifests/kv-sweep.toml"), "mine");
}
