//! A thread that steps in when a launch does not return.
//!
//! The thread that launches a decode graph goes on to answer it. But the driver may keep that thread until the graph has
//! run, as it does under a debugging tool, and then each would wait for the other. To launch from another thread at
//! every step would put a wake-up before every token.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use strata_ops::{Error, Result};

/// Far longer than a launch takes that only queues its work.
const PATIENCE: Duration = Duration::from_millis(10);

/// An answer that nobody has begun. It borrows from the caller of [`Standby::launch_and_answer`].
struct Waiting {
    since: Instant,
    answer: Box<dyn FnOnce() + Send>,
}

/// Locked for as long as the standby answers.
type Desk = Mutex<Option<Waiting>>;

/// Takes an answer off the desk, or waits for its end, even in a panic.
struct Withdrawal<'a>(&'a Desk);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

pub struct Standby {
    desk: Arc<Desk>,
    /// Asks for a look at the desk. The thread sleeps between looks, and ends when this is dropped.
    bell: SyncSender<()>,
}

impl Standby {
    pub fn new() -> Result<Self> {
        let (desk, (bell, rings)) = (Arc::new(Desk::default()), sync_channel(1));
        let watched = Arc::clone(&desk);
        let watch = move || {
            for () in rings {
                std::thread::sleep(PATIENCE);
                let mut desk = watched.lock().unwrap_or_else(PoisonError::into_inner);
                // A younger one has rung since, and gets the next look.
                if let Some(waiting) = desk.take_if(|waiting| waiting.since.elapsed() >= PATIENCE) {
                    (waiting.answer)();
                }
            }
        };
        let started = std::thread::Builder::new().name("strata-standby".into()).spawn(watch);
        started.map_err(|source| Error::Io { what: "starting a thread to answer the GPU".into(), source })?;
        Ok(Self { desk, bell })
    }

    /// Calls `launch` and, if that succeeds, `answer`. If `launch` is slow to return, the standby calls `answer` meanwhile.
    pub fn launch_and_answer<T: Send>(
        &mut self,
        launch: impl FnOnce() -> Result<()>,
        mut answer: impl FnMut() -> T + Send,
    ) -> Result<T> {
        let mut answered = None;
        let withdrawal = Withdrawal(&self.desk);
        let borrowing: Box<dyn FnOnce() + Send + '_> = Box::new(|| answered = Some(answer()));
        // SAFETY: only the lifetime changes, and the closure is gone once `withdrawal` is dropped.
        let lent = unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(borrowing) };
        *self.desk.lock().expect("no answer has panicked") = Some(Waiting { since: Instant::now(), answer: lent });
        // If the channel is full, a look is due already.
        self.bell.try_send(()).ok();
        let launched = launch();
        drop(withdrawal);
        assert!(!self.desk.is_poisoned(), "an answer has panicked");
        launched.map(|()| answered.unwrap_or_else(answer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    #[test]
    fn a_launch_that_waits_for_its_answer_gets_it() {
        let mut standby = Standby::new().unwrap();
        for step in 0..3 {
            // Launches that return at once leave the standby at any point of its round.
            (0..step * 1000).for_each(|_| standby.launch_and_answer(|| Ok(()), || ()).unwrap());
            let (answers, device) = channel();
            let launch = || device.recv_timeout(Duration::from_secs(60)).map_err(|why| Error::Device(why.to_string()));
            let answer = || answers.send(()).map(|()| step);
            assert_eq!(standby.launch_and_answer(launch, answer).unwrap(), Ok(step));
            assert!(device.try_recv().is_err(), "it was answered twice");
        }
    }

    #[test]
    fn each_launch_is_answered_once_however_long_it_takes() {
        let (mut standby, mut answers) = (Standby::new().unwrap(), 0);
        for quarters in 0..12 {
            let launch = || {
                std::thread::sleep(PATIENCE * quarters / 4);
                Ok(())
            };
            standby.launch_and_answer(launch, || answers += 1).unwrap();
            assert_eq!(answers, quarters + 1);
        }
    }

    #[test]
    fn a_failed_launch_gives_its_error_and_leaves_no_answer_behind() {
        let mut standby = Standby::new().unwrap();
        let failed = standby.launch_and_answer(|| Err(Error::Device("no launch".into())), || ());
        assert!(matches!(failed, Err(Error::Device(why)) if why == "no launch"));
        assert!(standby.desk.lock().unwrap().is_none());
    }
}
