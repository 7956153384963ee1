//! The figures of one run.

use anyhow::Result;
use serde_json::{Value, json};
use std::fmt::{self, Display, Formatter};
use strata_runtime::text::TextStream;
use strata_runtime::{Engine, ExpertStats, Finish, OpTime, Phase, Stats, Summary, Token};

/// Changes when a key of `--json` goes or changes its meaning, but not when one is added.
const FORMAT: &str = "strata-run/1";
const GB: f64 = 1e9;

pub(super) struct Report<'a> {
    engine: &'a Engine,
    tokens: Vec<Token>,
    summary: Summary,
    steps: u64,
    /// This run's share of the counters.
    experts: ExpertStats,
}

impl<'a> Report<'a> {
    /// `before` is what the engine had done when the run began.
    pub(super) fn new(engine: &'a Engine, tokens: Vec<Token>, summary: Summary, before: &Stats) -> Self {
        let after = engine.stats();
        let mut experts = after.experts;
        experts.lookups -= before.experts.lookups;
        experts.hits -= before.experts.hits;
        experts.cpu_experts -= before.experts.cpu_experts;
        experts.bus_bytes -= before.experts.bus_bytes;
        experts.disk_bytes -= before.experts.disk_bytes;
        Self { engine, tokens, summary, steps: after.steps - before.steps, experts }
    }

    /// Says so if the answer was cut short by something that nobody asked for.
    pub(super) fn warn(&self) {
        if self.summary.finish == Finish::Context {
            let context = self.engine.plan().max_context;
            tracing::warn!("the answer ended because the context of {context} tokens is full; see --max-context");
        }
    }

    fn hit_rate(&self) -> Option<f64> {
        (self.experts.lookups > 0).then(|| self.experts.hits as f64 / self.experts.lookups as f64)
    }

    /// What the steps read, if each read the weights of one token and the cache once.
    fn decode_gb_s(&self) -> Option<f64> {
        let (plan, summary) = (self.engine.plan(), &self.summary);
        let cache = (summary.prompt_tokens + summary.generated_tokens / 2) * plan.kv_bytes_per_token;
        let bytes = self.steps as f64 * (plan.weight_bytes_per_token + cache) as f64;
        summary.decode_rate().map(|_| bytes / GB / summary.decode_seconds)
    }

    pub(super) fn json(&self, load_seconds: f64, profile: Option<&Profile>) -> Value {
        let (summary, mut stream) = (&self.summary, TextStream::new(self.engine.tokenizer(), &[]));
        let text = self.tokens.iter().map(|&token| stream.push(token)).collect::<String>() + &stream.finish();
        json!({
            "format": FORMAT,
            "text": text,
            "tokens": self.tokens,
            "finish": summary.finish,
            "prompt_tokens": summary.prompt_tokens,
            "generated_tokens": summary.generated_tokens,
            "load_ms": 1e3 * load_seconds,
            "ttft_ms": 1e3 * summary.ttft_seconds(),
            "prefill_tok_s": summary.prompt_rate(),
            "decode_tok_s": summary.decode_rate(),
            "decode_gb_s": self.decode_gb_s(),
            "steps": self.steps,
            "drafted": summary.drafted,
            "accepted": summary.accepted,
            "expert_hit_rate": self.hit_rate(),
            "cpu_experts": self.experts.cpu_experts,
            "bus_bytes": self.experts.bus_bytes,
            "disk_bytes": self.experts.disk_bytes,
            "profile": profile.map(Profile::json),
            "plan": self.engine.plan(),
        })
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Summary { prompt_tokens, cached_tokens, generated_tokens, drafted, accepted, .. } = self.summary;
        write!(f, "prompt {prompt_tokens} tokens")?;
        if cached_tokens > 0 {
            write!(f, " ({cached_tokens} reused)")?;
        }
        if let Some(rate) = self.summary.prompt_rate() {
            write!(f, ", {rate:.0} tok/s, {:.1} ms", 1e3 * self.summary.ttft_seconds())?;
        }
        write!(f, " | answer {generated_tokens} tokens")?;
        if let Some((rate, gb_s)) = self.summary.decode_rate().zip(self.decode_gb_s()) {
            let step = 1e3 * self.summary.decode_seconds / self.steps as f64;
            write!(f, ", {rate:.1} tok/s, {step:.3} ms a step, {gb_s:.1} GB/s")?;
        }
        if drafted > 0 {
            write!(f, " | {accepted} of {drafted} drafts accepted")?;
        }
        if let Some(rate) = self.hit_rate().filter(|&rate| rate < 1.0) {
            let [bus, disk] = [self.experts.bus_bytes, self.experts.disk_bytes].map(|bytes| bytes as f64 / GB);
            write!(f, " | experts {:.1}% hit, {} to the CPU", 100.0 * rate, self.experts.cpu_experts)?;
            write!(f, ", {bus:.2} GB over PCIe, {disk:.2} GB from disk")?;
        }
        Ok(())
    }
}

/// The time of each kind of operation, the dearest first, and the device's bandwidth.
pub(super) struct Profile {
    ops: Vec<OpTime>,
    bandwidth: f64,
}

impl Profile {
    /// Ends the engine's profiling.
    pub(super) fn take(engine: &Engine) -> Result<Self> {
        let mut ops = engine.profile(false)?;
        ops.sort_by_key(|op| std::cmp::Reverse(op.time));
        Ok(Self { ops, bandwidth: engine.measure_bandwidth()? })
    }

    fn json(&self) -> Value {
        let op = |op: &OpTime| {
            let (phase, [ms, longest]) =
                (op.phase.to_string(), [op.time, op.longest].map(|time| 1e3 * time.as_secs_f64()));
            json!({ "phase": phase, "name": op.name, "calls": op.calls, "ms": ms, "longest_ms": longest, "bytes": op.bytes })
        };
        json!({ "bandwidth_gb_s": self.bandwidth / GB, "operations": self.ops.iter().map(op).collect::<Value>() })
    }
}

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for phase in [Phase::Prompt, Phase::Decode] {
            let ops = || self.ops.iter().filter(|op| op.phase == phase);
            let total: f64 = ops().map(|op| op.time.as_secs_f64()).sum();
            if total == 0.0 {
                continue;
            }
            writeln!(
                f,
                "\n{phase:<26}   calls         ms  share    us/call    longest        MB     GB/s  of bandwidth"
            )?;
            for op in ops() {
                let (seconds, bytes) = (op.time.as_secs_f64(), op.bytes as f64);
                let (share, each, rate) = (100.0 * seconds / total, 1e6 * seconds / op.calls as f64, bytes / seconds);
                write!(f, "{:<26}{:>8}{:>11.2}{share:>6.1}%{each:>11.1}", op.name, op.calls, 1e3 * seconds)?;
                write!(f, "{:>11.1}", 1e6 * op.longest.as_secs_f64())?;
                if op.bytes > 0 {
                    write!(f, "{:>10.0}{:>9.1}{:>13.0}%", bytes / 1e6, rate / GB, 100.0 * rate / self.bandwidth)?;
                }
                writeln!(f)?;
            }
            writeln!(f, "{:<34}{:>11.2}", "total", 1e3 * total)?;
        }
        writeln!(f, "\nThe device reads {:.1} GB/s. Timing each operation slows the run.", self.bandwidth / GB)
    }
}
