//! Every feature on every family. The outcome is the table in `docs/reference/architectures.md`.

use crate::images::{mmproj, png};
use crate::support::*;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use strata_runtime::{Completion, Engine, KvFormat, Picture, Plan, Request, Token};

pub const FAMILIES: [&str; 18] = [
    "qwen35moe",
    "qwen35",
    "qwen4exp",
    "lfm2moe",
    "gemma4",
    "gemma4-e",
    "deepseek4",
    "glm5-next",
    "qwen3next",
    "qwen3moe",
    "qwen3",
    "glm4moe",
    "minimax-m2",
    "gpt-oss",
    "deepseek2",
    "nemotron_h_moe",
    "granitemoe",
    "llama",
];

/// Checks a feature, and says whether the family has a use for it.
type Check = fn(&Family) -> bool;

const FEATURES: [(&str, Check); 11] = [
    ("Any chunk and threads", chunks_and_threads),
    ("Six KV formats", kv_formats),
    ("Experts from disk", experts_from_disk),
    ("Batching", batching),
    ("Prefix reuse", prefix_reuse),
    ("Parking", parking),
    ("Prompt drafts", prompt_drafts),
    ("MTP drafts", mtp_drafts),
    ("MTP side file", mtp_side_file),
    ("`--ple-io`", ngram_table),
    ("Images", images),
];

/// A prompt of this length crosses every seeded model's window, selection and largest pooled group.
const LONG: usize = 134;

/// Decoding crosses that group from here.
const BEFORE_A_GROUP_ENDS: usize = 118;

struct Family {
    model: String,
    /// The answer to the long prompt, with nothing special asked.
    expected: Bits,
}

impl Family {
    fn new(name: &str) -> Self {
        let model = small(name);
        Self { expected: long_answer(&model, json!({})), model }
    }

    fn plan(&self, changes: Value) -> strata_runtime::Result<Plan> {
        Plan::new(&options(&self.model, changes))
    }

    #[track_caller]
    fn assert_same_with(&self, changes: Value) {
        assert_eq!(long_answer(&self.model, changes.clone()), self.expected, "{} {changes}", self.model);
    }
}

fn long_answer(model: &str, changes: Value) -> Bits {
    fresh(&open(model, changes), &prompt(1, LONG), 6)
}

fn chunks_and_threads(family: &Family) -> bool {
    family.assert_same_with(json!({ "prefill": 64, "threads": 2, "kv_whole": true, "max_context": 150 }));
    true
}

fn kv_formats(family: &Family) -> bool {
    let mut seen = HashSet::new();
    let logits = KvFormat::ALL.map(|kv| {
        let mut all = Vec::new();
        open(&family.model, json!({ "kv": kv })).logits(&prompt(1, 10), 9, 8, |_, row| all.extend(row)).unwrap();
        seen.insert(all.iter().map(|logit: &f32| logit.to_bits()).collect::<Vec<_>>());
        all
    });
    // Where keys serve as values, `k8v4` is `int8`.
    let sizes = KvFormat::ALL.map(|kv| family.plan(json!({ "kv": kv })).unwrap().kv_mib.to_bits());
    assert!(seen.len() >= 5 && seen.len() == HashSet::from(sizes).len(), "{} answers differ", seen.len());
    let exact = &logits[KvFormat::F32 as usize];
    let size = mean_distance(exact, &vec![0.0; exact.len()]);
    for (kv, logits) in KvFormat::ALL.iter().zip(&logits) {
        let (error, bound) = (mean_distance(logits, exact) / size, if kv.name().contains('4') { 0.4 } else { 0.1 });
        assert!(error < bound, "{kv} is off by {error}");
    }
    true
}

fn experts_from_disk(family: &Family) -> bool {
    let routed = family.plan(json!({})).unwrap().experts > 0;
    if routed {
        let engine = open(&family.model, json!({ "cap": 1, "expert_cache": 0 }));
        assert_eq!(fresh(&engine, &prompt(1, LONG), 6), family.expected);
        assert!(engine.stats().experts.disk_bytes > 0);
    }
    routed
}

fn batching(family: &Family) -> bool {
    let engine = open(&family.model, json!({ "parallel": 3, "prefill": 64 }));
    let short = [prompt(2, 5), prompt(3, 1)];
    let alone = short.each_ref().map(|prompt| fresh(&engine, prompt, 12));
    let before = engine.stats().steps;
    let answers = together(&engine, vec![request(&short[0], 12), request(&short[1], 12), request(&prompt(1, LONG), 6)]);
    let answers: Vec<_> = answers.into_iter().map(|answer| bits(&answer.unwrap())).collect();
    assert_eq!((&answers[2], &answers[..2]), (&family.expected, &alone[..]));
    // The short ones start a step apart. Whether they outlast the long prompt depends on how fast that is read.
    assert!(engine.stats().steps - before <= 1 + 11 + 5, "the short requests did not share their steps");
    true
}

/// The tokens reused, and the answer.
fn ask(engine: &Engine, tokens: &[Token]) -> (usize, Bits) {
    let answer = engine.generate(request(tokens, 6)).unwrap();
    (answer.summary.cached_tokens, bits(&answer))
}

fn prefix_reuse(family: &Family) -> bool {
    let (engine, tokens) = (open(&family.model, json!({})), prompt(1, LONG));
    // The other ending is long enough to overwrite the rings, and what has left the windows.
    ask(&engine, &[&tokens[..130], &prompt(2, 55)].concat());
    let (reused, answer) = ask(&engine, &tokens);
    assert!((128..=130).contains(&reused), "{reused}");
    assert_eq!(answer, family.expected);
    true
}

fn parking(family: &Family) -> bool {
    let (folder, first) = (tempfile::tempdir().unwrap(), prompt(1, 110));
    let next_turn = |mut changes: Value, interrupted: bool| {
        changes["kv"] = json!("q4_0");
        let engine = open(&family.model, changes);
        let answer = ask(&engine, &first).1.into_iter().map(|token| token.0);
        if interrupted {
            assert_eq!(ask(&engine, &prompt(2, 20)).0, 0);
        }
        ask(&engine, &first.iter().copied().chain(answer).chain(prompt(3, 14)).collect::<Vec<_>>())
    };
    let expected = next_turn(json!({}), false);
    assert_eq!(expected.0, 115);
    assert_eq!(next_turn(json!({}), true), expected);
    assert_eq!(next_turn(json!({ "park_dir": folder.path(), "park_mib": 0 }), true), expected);
    true
}

/// Two tokens are drawn at random, so that some drafts are right and some wrong.
fn coin_tosses(model: &str, changes: Value) -> Completion {
    let tosses = prompt(2, 20).into_iter().map(|token| 300 + token % 2);
    let mut request: Request =
        request(&prompt(1, BEFORE_A_GROUP_ENDS - 20).into_iter().chain(tosses).collect::<Vec<_>>(), 20);
    request.sampling = tossing_two(500.0, 20.0, 1);
    open(model, changes).generate(request).unwrap()
}

fn prompt_drafts(family: &Family) -> bool {
    let [drafted, plain] = [8, 1].map(|spec| coin_tosses(&family.model, json!({ "mtp": 0, "spec": spec })));
    assert_same_with_some_accepted(&drafted, &plain);
    true
}

fn has_mtp(family: &Family) -> bool {
    family.plan(json!({ "mtp": "auto" })).unwrap().mtp
}

fn mtp_drafts(family: &Family) -> bool {
    if has_mtp(family) {
        let model = two_tokens(&family.model).write();
        let [drafted, plain] = [7, 0].map(|drafts| coin_tosses(&model.path, json!({ "mtp": drafts })));
        assert_same_with_some_accepted(&drafted, &plain);
    }
    has_mtp(family)
}

fn mtp_side_file(family: &Family) -> bool {
    if has_mtp(family) {
        let whole = two_tokens(&family.model);
        let [trunk, side] = whole.split_off_mtp().map(|edit| edit.write());
        let run = |model: &str, changes| open(model, changes).generate(request(&prompt(1, 10), 16)).unwrap();
        let expected = run(&whole.write().path, json!({ "spec": 3 }));
        let found = run(&trunk.path, json!({ "spec": 3, "mtp": side.path }));
        assert_eq!(bits(&found), bits(&expected));
        assert_eq!(
            (found.summary.drafted, found.summary.accepted),
            (expected.summary.drafted, expected.summary.accepted)
        );
        assert!(found.summary.drafted > 0);
        assert_says(&refusal(&side.path, json!({})), &["MTP block alone", "--mtp"]);
    }
    has_mtp(family)
}

fn ngram_table(family: &Family) -> bool {
    if let Err(refusal) = family.plan(json!({ "ple_io": "direct" })) {
        assert_says(&refusal.to_string(), &["--ple-io direct", "no n-gram table"]);
        return false;
    }
    ["mmap", "ram"].into_iter().for_each(|mode| family.assert_same_with(json!({ "ple_io": mode })));
    true
}

fn images(family: &Family) -> bool {
    // The small models that take images are all as wide.
    let plans = ["qwen35", "gemma4"].map(mmproj).map(|mmproj| (family.plan(json!({ "mmproj": mmproj })), mmproj));
    let Some((_, mmproj)) = plans.iter().find(|(plan, _)| plan.is_ok()) else {
        assert_says(&plans[0].0.as_ref().unwrap_err().to_string(), &["--mmproj", "qwen35moe, qwen35, qwen4exp"]);
        return false;
    };
    let answers = [64, 512].map(|chunk| {
        let engine = open(&family.model, json!({ "mmproj": mmproj, "image_max_tokens": 16, "prefill": chunk }));
        let mut request = request(&prompt(1, 50), 6);
        request.pictures = vec![Picture::new(41, png([160, 96], 0))];
        bits(&engine.generate(request).unwrap())
    });
    assert_eq!(answers[0], answers[1]);
    true
}

#[test]
fn the_manual_shows_which_family_passes_which_feature() {
    let mut table =
        format!("| Family | {} |\n|---{}|\n", FEATURES.map(|row| row.0).join(" | "), "|---".repeat(FEATURES.len()));
    for name in FAMILIES {
        let family = catch_unwind(|| Family::new(name));
        let cells = FEATURES.map(|(feature, check)| {
            match family.as_ref().ok().and_then(|family| catch_unwind(AssertUnwindSafe(|| check(family))).ok()) {
                Some(true) => "yes",
                Some(false) => "-",
                None => {
                    eprintln!("that was {name}: {feature}");
                    "FAILS"
                }
            }
        });
        table += &format!("| `{name}` | {} |\n", cells.join(" | "));
    }
    let mut paragraphs = include_str!("../../../../docs/reference/architectures.md").split("\n\n");
    let shown = paragraphs.any(|paragraph| paragraph.trim() == table.trim());
    assert!(
        shown && !table.contains("FAILS"),
        "docs/reference/architectures.md must have this table, with no failure:\n\n{table}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn no_placement_on_a_gpu_changes_a_bit_in_any_family() {
    let arms = [
        json!({ "expert_cache": "30%", "cpu_share": "0%", "prefill": 128 }),
        json!({ "expert_cache": "30%", "cpu_share": "100%", "spec": 3 }),
        json!({ "expert_cache": 0, "cpu_share": "50%", "cap": 2, "prefill": 64 }),
        json!({ "kv_resident": 0 }),
        json!({ "kv_resident": 192, "kv_whole": true, "spec": 4 }),
    ];
    let mut differing = Vec::new();
    for name in FAMILIES {
        let run = |mut changes: Value| {
            (changes["device"], changes["kv"], changes["threads"]) = (json!(gpu()), json!("q8_0"), json!(3));
            catch_unwind(|| fresh(&open(&small(name), changes), &prompt(1, 370), 24)).ok()
        };
        let expected = run(json!({}));
        let wrong = arms.iter().filter(|&arm| expected.is_none() || run(arm.clone()) != expected);
        differing.extend(wrong.map(|arm| format!("{name} {arm}")));
    }
    assert!(differing.is_empty(), "{differing:#?}");
}
