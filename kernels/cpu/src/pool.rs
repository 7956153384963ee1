//! A pool of threads for runs of tasks that last microseconds.

use crate::prefetch::Expected;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long an idle worker spins before it sleeps. Waking it then costs about 1% of the pause.
const PATIENCE: Duration = Duration::from_millis(5);

/// Spins between two offers of the core to another thread: some tens of microseconds.
const SPINS: usize = 512;

/// Takes a task's index and the index of the thread that runs it.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Keeps a value off the cache lines of its neighbours.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Apart<T>(pub T);

#[derive(Default)]
struct Shared {
    /// The run's number of tasks in the high half, and the next task in the low half. One addition thus claims a task
    /// and tells whether it exists, however long ago the thread last looked.
    tickets: Apart<AtomicU64>,
    finished: Apart<AtomicUsize>,
    /// Points at the caller's [`Job`], which lives until every task has finished.
    job: AtomicPtr<()>,
    /// All are kept, since dropping one may panic too, and nothing may unwind from a run that is under way.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
    closing: AtomicBool,
}

/// Threads that share out numbered tasks.
///
/// A run waits only for tasks that have been taken, so a worker that has lost its core to another process delays
/// nothing unless it holds one.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

impl Pool {
    /// Starts a pool of `threads` threads, of which the caller of [`run`](Self::run) is one. If the system refuses a
    /// thread, the pool warns and goes on with fewer.
    pub(crate) fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let start = |thread| {
            let shared = Arc::clone(&shared);
            let started =
                std::thread::Builder::new().name(format!("strata-{thread}")).spawn(move || shared.serve(thread));
            started.inspect_err(|error| tracing::warn!("only {thread} of {threads} threads started: {error}")).ok()
        };
        let workers = (1..threads).map_while(start).collect();
        Self { shared, workers, busy: AtomicBool::new(false) }
    }

    /// The number of threads, the caller's included.
    pub(crate) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each of `0..tasks`, and returns when all calls have. Tasks start in order. If the pool is
    /// busy with another run, the caller does them all. A task's panic passes to the caller.
    pub fn run(&self, tasks: usize, task: &(impl Fn(usize) + Sync)) {
        self.run_on_threads(tasks, &|index, _| task(index));
    }

    /// As [`run`](Self::run), also telling each task which thread has it.
    pub(crate) fn run_on_threads(&self, tasks: usize, job: Job) {
        assert!(tasks <= i32::MAX as usize, "{tasks} tasks are too many for one run");
        if tasks < 2 || self.workers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..tasks).for_each(|index| job(index, 0));
        }
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.finished.0.store(0, Relaxed);
        shared.tickets.0.store((tasks as u64) << 32, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            shared.wake();
        }
        shared.work(0);
        wait_until(|| shared.finished.0.load(Acquire) == tasks);
        let panics = std::mem::take(&mut *lock(&shared.panics));
        self.busy.store(false, Release);
        if let Some(panic) = panics.into_iter().next() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.wake();
        // Workers catch their tasks' panics, so joining has nothing to report.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let called = || task_of(self.tickets.0.load(SeqCst)).is_some() || self.closing.load(SeqCst);
        while !self.closing.load(Relaxed) {
            let mut idle_since = None;
            while !spin(called) {
                if idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                    std::thread::yield_now();
                    continue;
                }
                let bed = lock(&self.bed);
                self.sleepers.fetch_add(1, SeqCst);
                if !called() {
                    drop(self.alarm.wait(bed));
                }
                self.sleepers.fetch_sub(1, SeqCst);
                // The run that woke it may be over, but more will follow.
                idle_since = None;
            }
            self.work(thread);
        }
    }

    fn work(&self, thread: usize) {
        let mut finished = 0;
        while let Some(index) = task_of(self.tickets.0.fetch_add(1, AcqRel)) {
            // SAFETY: the run cannot end, nor its job be replaced, before this thread reports the task it holds.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(index, thread))) {
                lock(&self.panics).push(panic);
            }
            finished += 1;
        }
        if finished > 0 {
            self.finished.0.fetch_add(finished, Release);
        }
    }

    fn wake(&self) {
        drop(lock(&self.bed));
        self.alarm.notify_all();
    }
}

fn task_of(ticket: u64) -> Option<usize> {
    let (tasks, index) = (ticket >> 32, ticket & u64::from(u32::MAX));
    (index < tasks).then_some(index as usize)
}

fn spin(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        if !Expected::fetch_more() {
            std::hint::spin_loop();
        }
    }
    false
}

/// Spins, yielding now and then, until another thread makes `ready` true.
pub(crate) fn wait_until(ready: impl Fn() -> bool) {
    while !spin(&ready) {
        std::thread::yield_now();
    }
}

/// Locks a mutex whose contents stay valid through a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_on_more_threads_than_cores() {
        let pool = Pool::new(24);
        for tasks in (0..400).map(|round| round % 37) {
            let calls: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|index| _ = calls[index].fetch_add(1, Relaxed));
            assert!(calls.iter().all(|calls| calls.load(Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_workers_wake_for_a_run() {
        let pool = Pool::new(3);
        wait_until(|| pool.shared.sleepers.load(SeqCst) == 2);
        let barrier = std::sync::Barrier::new(3);
        let leaders = AtomicUsize::new(0);
        pool.run(3, &|_| _ = leaders.fetch_add(usize::from(barrier.wait().is_leader()), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn the_pool_survives_a_panic_and_a_nested_run() {
        let pool = Pool::new(3);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|index| assert_ne!(index, 5)))).is_err());
        let calls = AtomicUsize::new(0);
        pool.run(4, &|_| pool.run(5, &|_| _ = calls.fetch_add(1, Relaxed)));
        assert_eq!(calls.into_inner(), 20);
    }
}
