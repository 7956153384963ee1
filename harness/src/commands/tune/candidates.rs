//! The settings that are worth a try, given what the defaults came to.

use crate::table::Table;
use serde_json::{Value, json};
use strata_runtime::{Options, Plan};

const DEVICES: [&str; 6] = ["cuda", "vulkan", "cuda:1", "vulkan:1", "cuda:0,cuda:1", "cpu"];

fn planned(options: Table) -> Option<Value> {
    Some(json!(Plan::new(&serde_json::from_value::<Options>(options.into()).ok()?).ok()?))
}

/// Groups of changes, of which a setting takes at most one each. The likeliest gains come first. `plan` is the one of
/// the `given` options.
pub fn dimensions(given: &Table, plan: &Value, allows_loss: bool) -> Vec<Vec<Table>> {
    let size = |key: &str| plan[key].as_u64().unwrap_or_default() as usize;
    let is_open = |keys: &[&str]| keys.iter().all(|key| !given.contains_key(*key));
    let each = |key: &str, is_wanted: bool, values: Vec<Value>| -> Vec<Table> {
        let mut seen = vec![plan[key].clone()];
        let is_new = |value: &Value| (!seen.contains(value)).then(|| seen.push(value.clone())).is_some();
        let values = values.into_iter().filter(|_| is_wanted && is_open(&[key])).filter(is_new);
        values.map(|value| Table::from_iter([(key.to_owned(), value)])).collect()
    };
    let counts = |counts: &[usize]| counts.iter().filter(|&&count| count > 0).map(|&count| count.into()).collect();
    let words = |words: &[&str]| words.iter().map(|&word| word.into()).collect();

    let on_cpu = plan["device"] == "cpu";
    let has_misses = !on_cpu && size("vram_expert_slots") < size("experts");
    let (threads, chunk) = (size("threads"), size("prefill"));
    let logical = std::thread::available_parallelism().map_or(1, usize::from);
    let drafts = is_open(&["no_draft", "mtp", "spec", "spec_min_p"]) && size("max_drafts") > 0;
    let mut dimensions = vec![
        [each("no_draft", drafts, vec![true.into()]), each("spec", drafts, counts(&[4, 2, 3, 6]))].concat(),
        each("cpu_share", has_misses, words(&["50%", "0%", "100%", "25%", "75%"])),
        each("threads", on_cpu || has_misses, counts(&[threads / 2, threads * 3 / 4, logical, threads - 1])),
        each("kv", allows_loss, words(&["q8_0", "k8v4", "q4_0"])),
        each("prefill", true, counts(&[chunk / 128 * 64, chunk * 2, chunk / 256 * 64])),
        each("device", true, words(&DEVICES)),
    ];
    let place = |plan: &Value| [plan["device"].clone(), plan["device_name"].clone()];
    for changes in &mut dimensions {
        // No gain in speed may cost context.
        changes.retain(|change| {
            planned(given.clone().into_iter().chain(change.clone()).collect()).is_some_and(|own| {
                own["max_context"].as_u64() >= plan["max_context"].as_u64()
                    && change.get("prefill").is_none_or(|_| own["prefill"] != plan["prefill"])
                    && change.get("device").is_none_or(|_| place(&own) != place(plan))
            })
        });
    }
    dimensions
}
