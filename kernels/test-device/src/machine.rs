//! What all of a device's queues share.

use crate::memory::Memory;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use strata_ops::{Error, Result};

/// How a device and its driver behave.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Whether work waits for a flush, and then counts as one submission.
    pub defers_launches: bool,
    /// Whether a launch returns only when it has ended, as under a debugging tool.
    pub blocks_launches: bool,
    /// Whether a kernel may wait for the host. If not, one that does loses the device.
    pub may_wait: bool,
    /// The most RAM that is pinned at once.
    pub pinned_limit: usize,
    /// Whether kernels compute. If not, they only take their time, and so may be of any size.
    pub computes: bool,
}

impl Traits {
    /// As under Linux.
    pub const PLAIN: Self = Self {
        defers_launches: false,
        blocks_launches: false,
        may_wait: true,
        pinned_limit: usize::MAX,
        computes: true,
    };

    /// As under Windows, but for the limit on pinned RAM.
    pub const WINDOWS: Self = Self { defers_launches: true, may_wait: false, ..Self::PLAIN };
}

/// How late a host is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lateness {
    /// The kernel has given up before the host looks.
    Absent,
    /// The host answers just as the kernel gives up.
    Just,
}

/// What a device has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    /// Kernels that have run.
    pub kernels: usize,
    /// Times that one has waited for the host.
    pub waits: usize,
    /// The longest that a kernel took.
    pub longest_kernel: Duration,
    /// The longest that all which was submitted at once took.
    pub longest_submission: Duration,
    /// RAM that is pinned now.
    pub pinned_bytes: usize,
    /// Allocations that are live now.
    pub allocations: usize,
}

/// How many more of each go well.
#[derive(Default)]
pub struct Script {
    pub allocations: Option<usize>,
    pub kernels: Option<usize>,
    pub late: Option<(usize, Lateness)>,
}

/// Counts down, and says once when the count has run out.
fn is_due(count: &mut Option<usize>) -> bool {
    let due = *count == Some(0);
    *count = count.and_then(|count| count.checked_sub(1));
    due
}

pub struct Machine {
    pub traits: Traits,
    pub memory: Arc<Memory>,
    script: Mutex<Script>,
    record: Mutex<Record>,
    lost: OnceLock<String>,
}

impl Machine {
    pub fn new(traits: Traits) -> Self {
        Self {
            traits,
            memory: Arc::default(),
            script: Mutex::default(),
            record: Mutex::default(),
            lost: OnceLock::new(),
        }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, every call fails.
    pub fn lose(&self, why: impl Into<String>) {
        self.lost.get_or_init(|| why.into());
    }

    pub fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |why| Err(Error::Device(format!("the test device is lost: {why}"))))
    }

    /// Allows an allocation, of which this much is pinned.
    pub fn admit(&self, pinned: usize) -> Result<()> {
        self.check()?;
        let over = pinned > self.traits.pinned_limit.saturating_sub(self.memory.pinned_bytes());
        if is_due(&mut self.script().allocations) || over {
            Err(Error::OutOfMemory("the test device refused".into()))
        } else {
            Ok(())
        }
    }

    /// Counts a kernel that is about to run.
    pub fn start_kernel(&self) -> Result<()> {
        if is_due(&mut self.script().kernels) {
            self.lose("it was pulled out");
        }
        self.record().kernels += 1;
        self.check()
    }

    /// Counts a wait for the host, and says whether that is late for it.
    pub fn start_wait(&self) -> Option<Lateness> {
        assert!(self.traits.may_wait, "a kernel waited for the host");
        self.record().waits += 1;
        let late = &mut self.script().late;
        let (count, lateness) = late.take()?;
        *late = count.checked_sub(1).map(|count| (count, lateness));
        (count == 0).then_some(lateness)
    }
}
