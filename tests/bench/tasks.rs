//! The task oracle.

use crate::support::*;
use serde_json::{Value, json};

fn write_task(bench: &Bench, questions: impl Iterator<Item = Value>) {
    bench.write("q.jsonl", questions.map(|question| format!("{question}\r\n")).collect::<String>());
}

#[test]
fn arms_are_compared_question_by_question() {
    let arms = "[[arm]]\nname = 'ours'\n[[arm]]\nname = 'other'\nmodel = 'synth:llama-small'";
    let manifest =
        format!("repeats = 1{TINY}{arms}\n[[oracle]]\nkind = 'task'\nfile = 'q.jsonl'\nnew_tokens = 3\nstop = ''\n");
    let bench = Bench::with(&manifest);
    let question = |index: usize, answer: &str| match index {
        ..6 => json!({ "prompt": format!("Question {index}:"), "choices": ["ab", "ac", "xy", "zq"], "answer": answer }),
        _ => {
            json!({ "id": format!("=q{index}"), "prompt": format!("Say {index}"), "answer": answer, "pattern": "[a-zA-Z0-9]" })
        }
    };
    write_task(&bench, (0..8).map(|index| question(index, "ab")));
    assert_has(&bench.exits(0, "run m.toml"), &["Verdict: not checked", "Tasks"]);
    let first = bench.rows("out/m/answers.csv");
    for row in &first[..6] {
        let logprobs: Vec<f64> = serde_json::from_str(&row["logprobs"]).unwrap();
        let best = (0..4).max_by(|&a, &b| logprobs[a].total_cmp(&logprobs[b])).unwrap();
        assert_eq!(row["answer"], ["ab", "ac", "xy", "zq"][best]);
    }

    // With its own answers as the key, the first arm has all right, and the other loses where it differs.
    write_task(&bench, (0..8).map(|index| question(index, &first[index]["answer"])));
    let lost = (0..8).filter(|&index| first[index]["answer"] != first[8 + index]["answer"]).count();
    bench.write("m.toml", manifest + "max_accuracy_loss = '10%'\nmin_accuracy = '1%'");
    let output = bench.exits(1, "run m.toml --out keyed");
    assert_has(
        &output,
        &["`other` fails the task oracle", &format!("{lost} lost and 0 gained"), "Answers that flipped"],
    );
    let results = bench.rows("keyed/results.csv");
    assert_eq!(column(&results, "oracle"), ["pass", "fail"]);
    assert_eq!([0, 1].map(|at| figure(&results[at], "task_accuracy")), [1.0, 1.0 - lost as f64 / 8.0]);
    let answers = bench.rows("keyed/answers.csv");
    assert_eq!(answers.iter().filter(|row| row["flipped"] == "true").count(), lost);
    assert_eq!(answers[7]["question"], "'=q7");
    bench.exits(0, "verify keyed");
}

#[test]
fn the_built_in_task_needs_no_file_and_a_bad_file_names_its_line() {
    let bench = Bench::with(&format!("repeats = 1{TINY}[[oracle]]\nkind = 'task'\nquestions = 2\nnew_tokens = 2\n"));
    bench.exits(0, "run m.toml --model synth:llama-small");
    assert_eq!(column(&bench.rows("out/m/answers.csv"), "question"), ["lookup 1", "sum 1"]);
    bench.write("m.toml", bench.read("m.toml") + "file = 'q.jsonl'");
    write_task(&bench, [json!({ "prompt": "a", "answer": "b" }), json!({ "prompt": "a" })].into_iter());
    assert_has(&bench.exits(2, "run m.toml"), &["q.jsonl, line 2", "`answer`"]);
}
