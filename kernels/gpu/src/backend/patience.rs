//! Waiting for a step on a host that other programs keep busy.
//!
//! Spinning is the fastest way to wait. But where cores are short, a thread that spins must give up its own for
//! milliseconds at a time, while one that mostly sleeps gets it back as soon as it asks.

use crate::Queue;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use strata_ops::Result;

/// A pause between two looks at the queue that shows that the thread has lost its core.
const LOST_CORE: Duration = Duration::from_micros(700);

/// Two of those within this time start the naps, which then last as long.
const CROWDED: Duration = Duration::from_millis(500);

/// The share of a step that is slept through.
const NAP: f64 = 0.85;

/// How much later than asked a sleep may end.
const LATENESS: Duration = Duration::from_millis(if cfg!(windows) { 1 } else { 0 });

#[derive(Default)]
pub struct Waiter {
    /// How long each kind of step took last.
    times: HashMap<(usize, usize), Duration>,
    last_loss: Option<Instant>,
    naps_since: Option<Instant>,
}

impl Waiter {
    /// `step` is the stage and the number of rows.
    pub fn wait(&mut self, queue: &dyn Queue, step: (usize, usize)) -> Result<()> {
        let start = Instant::now();
        let nap =
            self.times.get(&step).filter(|_| self.naps(start)).and_then(|time| time.mul_f64(NAP).checked_sub(LATENESS));
        nap.into_iter().for_each(std::thread::sleep);
        // A step that is over by now may have been shorter than the nap.
        let (mut before, mut time) = (Instant::now(), nap.unwrap_or_default());
        while !queue.flush()? {
            time = before - start;
            before = self.note(before, Instant::now());
        }
        self.times.insert(step, time);
        Ok(())
    }

    fn naps(&self, now: Instant) -> bool {
        self.naps_since.is_some_and(|since| now - since < CROWDED)
    }

    /// Takes the times of two looks with no nap between them, and gives the second.
    fn note(&mut self, before: Instant, now: Instant) -> Instant {
        if now - before > LOST_CORE && self.last_loss.replace(now).is_some_and(|last| now - last < CROWDED) {
            self.naps_since = Some(now);
            strata_system::prefer_short_turns();
        }
        now
    }
}

#[test]
fn naps_start_when_the_core_is_lost_again_and_end_by_themselves() {
    let (mut waiter, start) = (Waiter::default(), Instant::now());
    let at = |milliseconds| start + Duration::from_millis(milliseconds);
    let mut naps_after_a_loss_at = |time| {
        waiter.note(at(time - 3), at(time));
        [waiter.naps(at(time + 1)), waiter.naps(at(time) + CROWDED)]
    };
    assert_eq!([10, 2000, 2010].map(&mut naps_after_a_loss_at), [[false; 2], [false; 2], [true, false]]);
}
