//! Sweeps of devices and cuts.

use crate::support::*;

#[test]
fn cuts_are_swept_and_must_give_the_logits_of_one_device() {
    let bench = Bench::with(&format!(
        "repeats = 1{TINY}
        [[arm]]
        device = 'cpu'
        [[arm]]
        device = 'cpu,cpu'
        layers = '1,3'
        [[oracle]]
        kind = 'invariance'
        required = true"
    ));
    bench.exits(0, "run m.toml");
    let report = bench.report("out/m");
    let blocks = |setup: usize| {
        let stages = report["runs"][0]["setups"][setup]["resolved"]["stages"].as_array().unwrap();
        stages.iter().map(|stage| stage["blocks"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!([blocks(0), blocks(1)], [&[4][..], &[1, 3]]);
}

#[test]
fn commas_on_the_command_line_make_stages_only_where_they_cannot_make_a_list() {
    let bench = Bench::with(TINY);
    let plan = |code, settings: &str| bench.exits(code, &format!("run m.toml --dry-run {settings}"));
    assert_has(&plan(0, "--set device='cpu,cpu' --set layers=1,3"), &["1 arm,", "cpu,cpu"]);
    assert_has(&plan(0, "--set device='cpu,cpu' --set layers=['1,3','2,2']"), &["2 arms,"]);
    assert_has(&plan(2, "--set device=cuda:0,cuda:1"), &["device='cuda:0,cuda:1'", "device=[cuda:0,cuda:1]"]);
}
