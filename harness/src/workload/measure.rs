//! Plays a script to a program, and turns the times at which tokens arrive into figures. It is the same for every
//! program.

use super::{Script, requests};
use crate::error::Stop;
use crate::evidence::Sample;
use crate::executor::{Counters, Executor, Generation, Request};
use crate::experiment::Sampling;
use crate::host::hash;
use crate::metric::{MIB, Metric, Metrics};
use crate::stats;
use serde::Deserialize;
use strata_text::Token;

/// The part of the engine's plan that goes beside each sample.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sizes {
    vram_mib: Option<f64>,
    ram_mib: Option<f64>,
    kv_mib: Option<f64>,
    kv_bytes_per_token: Option<f64>,
    weight_bytes_per_token: Option<f64>,
    experts: usize,
    /// The streams that the program takes at once, if that is known.
    parallel: Option<usize>,
}

/// Takes one sample. The caller names it. `text` spells out a reply.
pub fn measure(
    executor: &mut dyn Executor,
    script: &Script,
    sizes: Sizes,
    text: impl Fn(&[Token]) -> String,
) -> Result<Sample, Stop> {
    if let Some(&last) = script.prefix.last() {
        let tokens = [&script.prefix[..], &[last]].concat();
        executor.generate(&[Request {
            reuse: true,
            boundaries: vec![script.prefix.len()],
            ..Request::new(tokens, 1)
        }])?;
    }
    let before = executor.counters()?;
    let mut histories = vec![script.prefix.clone(); script.streams.len()];
    let (mut turns, mut timings) = (Vec::<Vec<Generation>>::new(), Vec::new());
    for turn in 0..script.streams.iter().map(|stream| stream.turns.len()).max().unwrap_or(0) {
        let (mut requests, mut speakers) = (Vec::new(), Vec::new());
        for (index, (stream, history)) in script.streams.iter().zip(&mut histories).enumerate() {
            let Some(turn) = stream.turns.get(turn) else { continue };
            let mut boundaries = turn.boundaries.clone();
            if turn.follows {
                boundaries.extend([script.prefix.len()].into_iter().filter(|&length| length > 0));
            } else {
                history.clear();
            }
            history.extend(&turn.tokens);
            requests.push(Request {
                reuse: script.reuse,
                boundaries,
                delay: script.schedule.as_ref().map_or(0.0, |times| times[index]),
                sampling: script.sampling.map(|given| Sampling { seed: given.seed + index as u32, ..given }),
                ..Request::new(history.clone(), script.new_tokens)
            });
            speakers.push(history);
        }
        let replies = executor.generate(&requests)?;
        speakers.into_iter().zip(&replies).for_each(|(history, reply)| history.extend(&reply.tokens));
        timings.extend(requests.iter().zip(&replies).map(|(request, reply)| requests::timing(request.delay, reply)));
        turns.push(replies);
    }

    let all = turns.concat();
    let queued = |turns: &[Vec<Generation>]| match script.schedule {
        Some(_) => turns.iter().flatten().map(|reply| reply.queued).sum(),
        None => Some(turns.iter().map(|turn| waits(turn, sizes.parallel)).sum()),
    };
    let speeds = |turns: &[Vec<Generation>]| speeds(&turns.concat(), queued(turns), script.streams.len() > 1);
    let mut metrics = speeds(&turns);
    metrics.set(Metric::Total, joint_rate(&turns));
    metrics.set(Metric::Elapsed, turns.iter().map(|turn| turn.iter().map(last).fold(0.0, f64::max)).sum::<f64>());
    metrics.extend(&requests::spread(&timings, script.limits));
    if script.schedule.is_some() {
        metrics.extend(&requests::under_load(&timings));
    }
    let needles = script.streams.iter().zip(&all).filter_map(|(stream, reply)| Some((stream.needle.as_ref()?, reply)));
    metrics
        .set(Metric::Needle, stats::mean(needles.map(|(needle, reply)| text(&reply.tokens).contains(needle).into())));
    if let Some((before, after)) = before.zip(executor.counters()?) {
        tiers(&mut metrics, &before, &after, sizes);
        if let Some((before, after)) = before.heap.zip(after.heap) {
            metrics.set(Metric::Allocations, after.allocations - before.allocations);
            metrics.set(Metric::Allocated, (after.bytes - before.bytes) / MIB);
        }
    }
    memory(&mut metrics, sizes, &all, script.streams.len());
    Ok(Sample {
        prompt: script.hash(),
        output: hash::short(all.iter().flat_map(|reply| reply.tokens.iter().copied())),
        metrics,
        turns: if turns.len() > 1 { turns.chunks(1).map(speeds).collect() } else { Vec::new() },
        requests: if script.schedule.is_some() { timings } else { Vec::new() },
        ..Sample::default()
    })
}

fn total(replies: &[Generation], part: impl Fn(&Generation) -> f64) -> f64 {
    replies.iter().map(part).sum()
}

fn first(reply: &Generation) -> f64 {
    reply.arrivals.first().copied().unwrap_or(f64::NAN)
}

fn last(reply: &Generation) -> f64 {
    reply.arrivals.last().copied().unwrap_or(f64::NAN)
}

/// The seconds that the streams of one turn waited in all. A prompt's turn comes when the one before it has its first
/// token and, if every slot is taken, when one has become free.
fn waits(replies: &[Generation], slots: Option<usize>) -> f64 {
    let [firsts, lasts] = [first, last].map(|time| {
        let mut times: Vec<_> = replies.iter().map(time).collect();
        times.sort_by(f64::total_cmp);
        times
    });
    let wait = |at: usize| {
        let freed = slots.and_then(|slots| at.checked_sub(slots)).map(|ended| lasts[ended]);
        freed.filter(|&freed| freed < firsts[at]).unwrap_or(0.0).max(firsts[at - 1])
    };
    (1..replies.len()).map(wait).sum()
}

/// The first token of a reply comes from its prompt, and a token that was reused was not read. `queued` is the seconds
/// that they waited in all, if that is known.
fn speeds(replies: &[Generation], queued: Option<f64>, has_streams: bool) -> Metrics {
    let read = total(replies, |reply| reply.prompt_tokens.saturating_sub(reply.cached_tokens) as f64);
    let generated = total(replies, |reply| reply.generated as f64);
    let (waited, count) = (total(replies, first), replies.len() as f64);
    let mut metrics = Metrics::default();
    metrics.set(Metric::Decode, (generated - count) / (total(replies, last) - waited));
    metrics.set(Metric::Prefill, queued.map(|queued| read / (waited - queued)).filter(|&rate| rate > 0.0));
    metrics.set(Metric::Ttft, 1e3 * waited / count);
    metrics.set(Metric::Wait, queued.filter(|_| has_streams).map(|queued| 1e3 * queued / count));
    let gaps = || replies.iter().flat_map(|reply| reply.arrivals.windows(2).map(|pair| 1e3 * (pair[1] - pair[0])));
    for (metric, share) in [(Metric::GapP50, 0.5), (Metric::GapP90, 0.9), (Metric::GapP99, 0.99)] {
        metrics.set(metric, stats::quantile(gaps(), share));
    }
    metrics.set(Metric::TokensRead, read);
    metrics.set(Metric::TokensCached, total(replies, |reply| reply.cached_tokens as f64));
    metrics.set(Metric::TokensGenerated, generated);
    let accepted = total(replies, |reply| reply.accepted as f64);
    metrics.set(Metric::Acceptance, accepted / total(replies, |reply| reply.drafted as f64));
    metrics
}

/// Decoded tokens a second over all streams, from the first token of any to the last.
fn joint_rate(turns: &[Vec<Generation>]) -> f64 {
    let span =
        |turn: &Vec<_>| turn.iter().map(last).fold(0.0, f64::max) - turn.iter().map(first).fold(f64::MAX, f64::min);
    total(&turns.concat(), |reply| reply.generated as f64 - 1.0) / turns.iter().map(span).sum::<f64>()
}

fn tiers(metrics: &mut Metrics, before: &Counters, after: &Counters, sizes: Sizes) {
    if sizes.experts == 0 {
        return;
    }
    let rise = |part: fn(&Counters) -> f64| part(after) - part(before);
    metrics.set(Metric::HitRate, rise(|count| count.hits) / rise(|count| count.lookups));
    metrics.set(Metric::Misses, rise(|count| count.lookups - count.hits));
    metrics.set(Metric::Replacements, rise(|count| count.replacements));
    metrics.set(Metric::RamSlots, after.ram_slots);
    metrics.set(Metric::Disk, rise(|count| count.disk_bytes) / MIB);
    metrics.set(Metric::DiskRate, rise(|count| count.disk_bytes) / rise(|count| count.disk_seconds) / 1e9);
    if sizes.vram_mib.is_some_and(|mib| mib > 0.0) {
        metrics.set(Metric::VramSlots, after.vram_slots);
        metrics.set(Metric::Bus, rise(|count| count.bus_bytes) / MIB);
        metrics.set(Metric::CpuPool, 1e3 * rise(|count| count.cpu_seconds));
    }
}

fn memory(metrics: &mut Metrics, sizes: Sizes, replies: &[Generation], streams: usize) {
    metrics.set(Metric::VramPlan, sizes.vram_mib.filter(|&mib| mib > 0.0));
    metrics.set(Metric::RamPlan, sizes.ram_mib);
    metrics.set(Metric::Kv, sizes.kv_mib);
    metrics.set(Metric::KvPerToken, sizes.kv_bytes_per_token);
    if let (Some(weights), Some(kv), 1) = (sizes.weight_bytes_per_token, sizes.kv_bytes_per_token, streams) {
        // A step reads the weights and the cache once, however many drafts it accepts.
        let bytes = total(replies, |reply| {
            let steps = reply.generated.saturating_sub(1 + reply.accepted);
            steps as f64 * (weights + kv * (reply.prompt_tokens + reply.generated / 2) as f64)
        });
        metrics.set(Metric::DecodeBandwidth, bytes / (total(replies, last) - total(replies, first)) / 1e9);
    }
}

#[cfg(test)]
mod tests {
    use super::super::script::{Stream, Turn};
    use super::*;

    /// Reads 100 tokens a second and decodes 10, and reuses whatever its last prompt shares with the next.
    #[derive(Default)]
    struct Steady(Vec<Token>);

    impl Executor for Steady {
        fn generate(&mut self, requests: &[Request]) -> Result<Vec<Generation>, Stop> {
            let reply = |request: &Request| {
                let shared = self.0.iter().zip(&request.tokens).take_while(|(a, b)| a == b).count();
                let cached_tokens = if request.reuse { shared.min(request.tokens.len() - 1) } else { 0 };
                let wait = (request.tokens.len() - cached_tokens) as f64 / 100.0;
                let tokens = vec![7; request.new_tokens];
                self.0 = [&request.tokens[..], &tokens].concat();
                let arrivals = (0..request.new_tokens).map(|step| wait + step as f64 / 10.0).collect();
                let (prompt_tokens, generated) = (request.tokens.len(), request.new_tokens);
                Generation { tokens, arrivals, prompt_tokens, cached_tokens, generated, ..Generation::default() }
            };
            Ok(requests.iter().map(reply).collect())
        }

        fn set_deadline(&mut self, _: std::time::Instant) {}
    }

    fn script(prefix: usize, turns: &[usize], streams: usize) -> Script {
        let turn = |&length| Turn { tokens: vec![2; length], follows: true, boundaries: Vec::new() };
        let stream = |_| Stream { turns: turns.iter().map(turn).collect(), needle: Some("77".to_owned()) };
        Script {
            prefix: vec![1; prefix],
            streams: (0..streams).map(stream).collect(),
            new_tokens: 5,
            reuse: streams == 1,
            ..Script::default()
        }
    }

    fn figures<const N: usize>(metrics: &Metrics, wanted: [Metric; N]) -> [f64; N] {
        wanted.map(|metric| metrics.get(metric).unwrap())
    }

    fn take(executor: &mut Steady, script: &Script) -> Sample {
        measure(executor, script, Sizes::default(), |tokens| tokens.iter().map(u32::to_string).collect()).unwrap()
    }

    #[test]
    fn no_cached_token_counts_as_prompt_speed() {
        let (mut executor, script) = (Steady::default(), script(0, &[200], 1));
        let wanted = [Metric::Prefill, Metric::Ttft, Metric::TokensCached, Metric::Decode];
        assert_eq!(figures(&take(&mut executor, &script).metrics, wanted), [100.0, 2000.0, 0.0, 10.0]);
        assert_eq!(figures(&take(&mut executor, &script).metrics, wanted), [100.0, 10.0, 199.0, 10.0]);
    }

    #[test]
    fn a_prefix_and_earlier_turns_are_not_timed_again() {
        let sample = take(&mut Steady::default(), &script(1000, &[50, 20], 1));
        let turns: Vec<_> =
            sample.turns.iter().map(|turn| figures(turn, [Metric::Ttft, Metric::TokensCached])).collect();
        assert_eq!(turns, [[500.0, 1000.0], [200.0, 1055.0]]);
    }

    #[test]
    fn waiting_is_shown_apart_from_prompt_speed() {
        // Each prompt of 100 tokens takes a second, and each reply two more.
        let reply = |first: f64| Generation {
            arrivals: vec![first, first + 2.0],
            prompt_tokens: 100,
            generated: 2,
            ..Generation::default()
        };
        let wanted = [Metric::Prefill, Metric::Wait, Metric::Ttft];
        let speeds = |replies: [Generation; 4], slots| speeds(&replies, Some(waits(&replies, slots)), true);
        let at_once = speeds([3.0, 1.0, 4.0, 2.0].map(reply), None);
        assert_eq!(figures(&at_once, wanted), [100.0, 1500.0, 2500.0]);
        let in_two_slots = speeds([1.0, 2.0, 4.0, 5.0].map(reply), Some(2));
        assert_eq!(figures(&in_two_slots, wanted), [100.0, 2000.0, 3000.0]);
    }

    #[test]
    fn streams_add_up() {
        let metrics = take(&mut Steady::default(), &script(0, &[10], 3)).metrics;
        let wanted = [Metric::Decode, Metric::Total, Metric::GapP99, Metric::Needle];
        assert_eq!(figures(&metrics, wanted), [10.0, 30.0, 100.0, 1.0]);
        assert_eq!(metrics.get(Metric::Acceptance), None);
    }
}
