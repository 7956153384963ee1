//! How many rows of a prompt to read at once while other requests decode, each of which stalls for as long as that takes.

use std::time::Duration;
use strata_ops::kv::PAGE_CELLS;

/// What a batch should take. Within one range of positions its cost can nearly double.
const TARGET: Duration = Duration::from_millis(100);

/// The rows of the first batch, before any has been timed.
const FIRST_ROWS: usize = 256;

/// The end of the first range of positions. Each later one is twice as long as the one before.
const FIRST_RANGE: usize = 4096;

/// For each range of positions, the rows that are known to take about [`TARGET`].
#[derive(Default)]
pub(super) struct StallLimit([Option<usize>; u32::BITS as usize]);

fn range(position: usize) -> usize {
    (position / FIRST_RANGE + 1).ilog2() as usize
}

impl StallLimit {
    /// The rows of a batch that starts at `position`, in whole pages.
    pub(super) fn rows(&self, position: usize) -> usize {
        // A row's cost grows no faster than its position, so each range takes at least half the rows of the one before.
        let mut known = self.0[..=range(position)].iter().rev().zip(0..);
        let rows = known.find_map(|(rows, distance)| Some((*rows)? >> distance)).unwrap_or(FIRST_ROWS);
        (rows / PAGE_CELLS).max(1) * PAGE_CELLS
    }

    /// Notes what a batch took.
    pub(super) fn learn(&mut self, position: usize, rows: usize, time: Duration) {
        let (fitting, known) = ((rows as f64 * TARGET.div_duration_f64(time)) as usize, &mut self.0[range(position)]);
        // A short batch is mostly its fixed cost, so it says only that this many fit at least.
        *known = if time > TARGET { Some(fitting) } else { Some(fitting).max(*known) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a prompt on a device that is `slowness` times slower than one with 30,000 rows a second at the start and
    /// 4,000 after 256K. Gives the longest batch, and the time of all over that of whole chunks.
    fn read(limit: &mut StallLimit, from: usize, slowness: f64) -> (f64, f64) {
        let cost = |at: usize, rows: usize| slowness * (0.008 + rows as f64 * (31e-6 + 8e-10 * (at + rows / 2) as f64));
        let (mut at, mut longest, mut all) = (from, 0f64, 0.0);
        while at < 1 << 18 {
            let rows = limit.rows(at).min(4096).min((1 << 18) - at);
            limit.learn(at, rows, Duration::from_secs_f64(cost(at, rows)));
            (longest, all, at) = (longest.max(cost(at, rows)), all + cost(at, rows), at + rows);
        }
        (longest, all / (from..1 << 18).step_by(4096).map(|at| cost(at, 4096)).sum::<f64>())
    }

    #[test]
    fn no_batch_takes_200_ms_and_a_prompt_takes_little_longer() {
        for (slowness, most) in [(1.0, 1.2), (3.0, 1.6)] {
            let mut limit = StallLimit::default();
            // The first is a turn whose history was reused.
            for from in [1 << 17, 0, 0, 200_000, 0] {
                let (longest, longer) = read(&mut limit, from, slowness);
                assert!(longest < 0.2 && longer < most, "{slowness} {from}: {longest} {longer}");
            }
        }
    }

    #[test]
    fn a_short_batch_does_not_shorten_the_next() {
        let mut limit = StallLimit::default();
        limit.learn(0, 2048, TARGET);
        limit.learn(2048, 3, Duration::from_millis(5));
        assert_eq!(limit.rows(0), 2048);
        limit.learn(0, 64, 10 * TARGET);
        assert_eq!(limit.rows(0), 64);
    }
}
