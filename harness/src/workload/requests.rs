//! The figures of single requests, and their percentiles.

use crate::evidence::Timing;
use crate::executor::Generation;
use crate::metric::{Metric, Metrics};
use crate::stats::{self, tidy};

/// The times of a request that was due `sent_s` into its sample.
pub fn timing(sent_s: f64, reply: &Generation) -> Timing {
    let ms = |seconds: f64| tidy(1e3 * seconds);
    Timing {
        sent_s: tidy(sent_s),
        prompt_tokens: reply.prompt_tokens,
        tokens_generated: reply.generated,
        wait_ms: reply.queued.map(ms),
        ttft_ms: ms(reply.arrivals.first().copied().unwrap_or_default()),
        itl_max_ms: reply.arrivals.windows(2).map(|pair| pair[1] - pair[0]).reduce(f64::max).map(ms),
        total_ms: ms(reply.arrivals.last().copied().unwrap_or_default()),
    }
}

/// The spread over a sample's requests, and the share of them that is within `limits`.
pub fn spread(requests: &[Timing], limits: [Option<f64>; 2]) -> Metrics {
    let mut metrics = Metrics::default();
    if requests.len() > 1 {
        for (metric, share) in [(Metric::TtftP50, 0.5), (Metric::TtftP90, 0.9), (Metric::TtftP99, 0.99)] {
            metrics.set(metric, stats::quantile(requests.iter().map(|request| request.ttft_ms), share));
        }
    }
    metrics.set(Metric::GapMax, requests.iter().filter_map(|request| request.itl_max_ms).reduce(f64::max));
    let is_within = |request: &Timing| {
        let mut pairs = [Some(request.ttft_ms), request.itl_max_ms].into_iter().zip(limits);
        pairs.all(|(time, limit)| time.zip(limit).is_none_or(|(time, limit)| time <= limit))
    };
    let share = stats::mean(requests.iter().map(|request| is_within(request).into()));
    metrics.set(Metric::WithinLimits, share.filter(|_| limits != [None; 2]));
    metrics
}

/// What differs under load, where requests start at their own times. The waits are those that the program tells of.
pub fn under_load(requests: &[Timing]) -> Metrics {
    let ends = requests.iter().map(|request| request.sent_s + request.total_ms / 1e3);
    let (elapsed, waits) = (ends.fold(0.0, f64::max), || requests.iter().filter_map(|request| request.wait_ms));
    let mut metrics = Metrics::default();
    metrics.set(Metric::Elapsed, elapsed);
    metrics.set(Metric::Requests, requests.len() as f64 / elapsed);
    metrics.set(Metric::Total, requests.iter().map(|request| request.tokens_generated as f64).sum::<f64>() / elapsed);
    metrics.set(Metric::Wait, stats::mean(waits()));
    metrics.set(Metric::WaitP99, stats::quantile(waits(), 0.99));
    metrics
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_within_the_limits_only_if_every_token_is() {
        let reply = |arrivals: [f64; 3], queued| Generation {
            arrivals: arrivals.into(),
            generated: 3,
            queued: Some(queued),
            ..Generation::default()
        };
        let requests = [
            timing(0.0, &reply([0.1, 0.2, 0.3], 0.0)),
            timing(1.0, &reply([0.1, 0.2, 3.0], 0.0)),
            timing(1.5, &reply([2.0, 2.1, 2.2], 1.2)),
            timing(2.0, &reply([0.3, 0.4, 0.5], 0.0)),
        ];
        let mut metrics = spread(&requests, [Some(500.0), Some(200.0)]);
        metrics.extend(&under_load(&requests));
        let wanted = {
            use Metric::*;
            [WithinLimits, TtftP50, GapMax, Wait, Elapsed, Requests, Total]
        };
        assert_eq!(wanted.map(|metric| metrics.get(metric).unwrap()), [0.5, 200.0, 2800.0, 300.0, 4.0, 1.0, 3.0]);
        assert_eq!(spread(&requests, [None; 2]).get(Metric::WithinLimits), None);
    }
}
