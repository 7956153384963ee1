//! Waiting for a step on a host that other programs keep busy.
//!
//! Spinning is the fastest way to wait. But where cores are short, a thread that spins must give up its own for
//! milliseconds at a time, while one that mostly sleeps gets it back as soon as it asks.

use crate::Queue;
use std::time::{Duration, Instant};
use strata_ops::Result;

/// A pause between two looks at the queue that shows that the thread has lost its core.
const LOST_CORE: Duration = Duration::from_micros(700);

/// Two of those within this time start the naps, which then last as long.
const CROWDED: Duration = Duration::from_millis(500);

const NAP: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct Waiter {
    last_loss: Option<Instant>,
    naps_since: Option<Instant>,
}

impl Waiter {
    pub fn wait(&mut self, queue: &dyn Queue) -> Result<()> {
        let mut before = Instant::now();
        while !queue.flush()? {
            if self.naps(before) {
                std::thread::sleep(NAP);
                before = Instant::now();
            } else {
                before = self.note(before, Instant::now());
            }
        }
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
