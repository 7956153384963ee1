//! Whole paths with spaces, which on Windows have a drive letter and backslashes too.

use crate::support::*;

#[test]
fn a_whole_path_with_spaces_works_in_a_manifest_and_in_each_option() {
    let bench = Bench::with("");
    let whole = |name: &str| std::path::absolute(bench.path(name)).unwrap().display().to_string();
    let [first, second, text, manifest, out] =
        ["My Models/new a.gguf", "My Models/b.gguf", "My Texts/t 1.txt", "My Runs/m 1.toml", "My Runs/out 1"]
            .map(whole);
    [&first, &second].iter().for_each(|name| bench.write(name, std::fs::read(model_file(MODEL)).unwrap()));
    bench.write(&text, "one two three four ".repeat(9));
    let tiny = TINY.replace(&format!("\"{MODEL}\""), &format!("'{first}'"));
    bench.write(&manifest, format!("repeats = 1{tiny}prompt = 'text'\nfile = '{text}'"));
    let models_run = |options: &[&str]| {
        let output = bench.command("run --force --out").args([&out, &manifest]).args(options).output().unwrap();
        assert!(output.status.success(), "{options:?}: {}", String::from_utf8_lossy(&output.stderr));
        let arms = bench.report(&out)["experiment"]["arms"].as_array().unwrap().clone();
        Vec::from_iter(arms.iter().map(|arm| arm["model"].as_str().unwrap().to_owned()))
    };
    assert_eq!(models_run(&[]), [&*first]);
    assert_eq!(models_run(&["--model", &second, "--set", &format!("file={text}")]), [&*second]);
    let (both, one) = (format!("model={first},{second}"), format!("model={second} threads=1"));
    assert_eq!(models_run(&["--set", &both, "--only", &one]), [&*second]);
    assert!(bench.command("verify").arg(&out).output().unwrap().status.success());
}

#[test]
fn backslashes_in_double_quotes_are_refused_with_advice() {
    // The first is no TOML. The second is, with a tab and a line's end in it.
    for path in [r"C:\models\a.gguf", r"C:\temp\new.gguf"] {
        let bench = Bench::with(&TINY.replace(MODEL, path));
        assert_has(&bench.exits(2, "run m.toml"), &["m.toml, line 2", "single quotes"]);
    }
}
