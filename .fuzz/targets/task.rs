//! A task's file gives questions, or is refused.

#![no_main]

use libfuzzer_sys::fuzz_target;

const SEEDS: [&str; 2] = [
    r#"{"id": 1, "prompt": "1 + 1 =", "choices": ["1", 2, " 3"], "answer": [1, "2"]}"#,
    r#"{"question": "2 + 2 =", "answer": 4, "pattern": "(?i)is (\\d+|[a-z]{2,5})$"}"#,
];

fuzz_target!(init: strata_fuzz::seed("task", SEEDS.map(Vec::from)), |input: &[u8]| {
    strata_harness::fuzzing::parse_task(&String::from_utf8_lossy(input));
});
