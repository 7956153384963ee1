//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use strata_runtime::{Engine, Summary};

const TTFT_BOUNDS: [f64; 11] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];
const MIB: f64 = (1 << 20) as f64;

#[derive(Default)]
pub struct Metrics(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    responses: BTreeMap<u16, u64>,
    finished: u64,
    /// Finished requests at or under each bound.
    ttft_counts: [u64; TTFT_BOUNDS.len()],
    ttft_seconds: f64,
    queue_seconds: f64,
    prompt_seconds: f64,
    decode_seconds: f64,
    prompt_rate: Option<f64>,
    decode_rate: Option<f64>,
}

impl Metrics {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn responded(&self, status: StatusCode) {
        *self.totals().responses.entry(status.as_u16()).or_default() += 1;
    }

    pub fn finished(&self, summary: &Summary) {
        let mut totals = self.totals();
        totals.finished += 1;
        for (count, bound) in totals.ttft_counts.iter_mut().zip(TTFT_BOUNDS) {
            *count += u64::from(summary.ttft_seconds() <= bound);
        }
        totals.ttft_seconds += summary.ttft_seconds();
        totals.queue_seconds += summary.queue_seconds;
        totals.prompt_seconds += summary.prompt_seconds;
        totals.decode_seconds += summary.decode_seconds;
        totals.prompt_rate = summary.prompt_rate().or(totals.prompt_rate);
        totals.decode_rate = summary.decode_rate().or(totals.decode_rate);
    }

    pub fn render(&self, engine: &Engine) -> String {
        let (stats, plan, totals) = (engine.stats(), engine.plan(), self.totals());
        let experts = &stats.experts;
        let mut page = Page::default();
        for (name, help, value) in [
            ("prompt_tokens", "Prompt tokens read", stats.prompt_tokens as f64),
            ("cached_tokens", "Prompt tokens reused", stats.cached_tokens as f64),
            ("generated_tokens", "Tokens generated", stats.generated_tokens as f64),
            ("decode_steps", "Passes of the model over a batch", stats.steps as f64),
            ("queue_seconds", "Time that finished requests waited", totals.queue_seconds),
            ("prompt_seconds", "Time that finished requests took to read their prompts", totals.prompt_seconds),
            ("decode_seconds", "Time that finished requests took to decode", totals.decode_seconds),
            ("drafts", "Drafts verified", stats.drafted as f64),
            ("drafts_accepted", "Drafts accepted", stats.accepted as f64),
            ("expert_lookups", "Experts asked for", experts.lookups as f64),
            ("expert_hits", "Experts found in the fastest tier", experts.hits as f64),
            ("expert_bus_bytes", "Bytes of experts copied to the GPU", experts.bus_bytes as f64),
            ("expert_disk_bytes", "Bytes of experts read from disk", experts.disk_bytes as f64),
        ] {
            page.family(&format!("{name}_total"), "counter", help, [("", value)]);
        }
        let share = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        for (name, help, value) in [
            ("requests_active", "Requests being answered", Some(stats.active as f64)),
            ("requests_queued", "Requests that wait for their turn", Some(stats.queued as f64)),
            ("prompt_tokens_per_second", "Prompt speed of the latest request", totals.prompt_rate),
            ("decode_tokens_per_second", "Decode speed of the latest request", totals.decode_rate),
            ("expert_hit_ratio", "Expert hits over lookups, since the start", share(experts.hits, experts.lookups)),
            ("draft_acceptance_ratio", "Accepted over verified drafts", share(stats.accepted, stats.drafted)),
            ("kv_bytes", "KV that sequences hold", Some(stats.kv_bytes as f64)),
            ("parked_bytes", "Checkpoints and parked conversations in RAM", Some(stats.parked_bytes as f64)),
            ("planned_vram_bytes", "VRAM in the plan", Some(plan.vram_mib * MIB)),
            ("planned_ram_bytes", "RAM in the plan", Some(plan.ram_mib * MIB)),
            (
                "resident_bytes",
                "RAM that the process holds",
                strata_system::resident_bytes(std::process::id()).map(|bytes| bytes as f64),
            ),
        ] {
            page.family(name, "gauge", help, value.map(|value| ("", value)));
        }
        let responses =
            totals.responses.iter().map(|(status, &count)| (format!("{{status=\"{status}\"}}"), count as f64));
        page.family("http_responses_total", "counter", "Responses by status", responses);
        let bucket = |(bound, count): (&f64, u64)| (format!("_bucket{{le=\"{bound}\"}}"), count as f64);
        let finished = totals.finished as f64;
        let rest = [("_bucket{le=\"+Inf\"}", finished), ("_sum", totals.ttft_seconds), ("_count", finished)];
        let ttft = TTFT_BOUNDS.iter().zip(totals.ttft_counts).map(bucket).chain(rest.map(|(end, it)| (end.into(), it)));
        page.family("ttft_seconds", "histogram", "Time to the first token, the queue included", ttft);
        page.0
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample is what follows the name, and a value. What was not measured has none.
    fn family(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (impl Display, f64)>) {
        self.0 += &format!("# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(suffix, value)| format!("strata_{name}{suffix} {value}\n")));
    }
}
