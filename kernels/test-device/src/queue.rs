//! A queue, and the thread that runs it.

use crate::clock::{self, WATCHDOG};
use crate::kernels::Processor;
use crate::machine::Machine;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use strata_gpu::kernel::{Kernel, Launch};
use strata_gpu::{Address, Handle, Queue, Queued};
use strata_ops::Result;

/// Set when a queue has come so far.
type Fence = Arc<OnceLock<()>>;

enum Work {
    Clear(Address, usize),
    Copy {
        to: Address,
        from: Address,
        bytes: usize,
    },
    Write(Address, Vec<u8>),
    /// From the host's address of pinned RAM, which is read only now.
    Fetch {
        to: Address,
        from: usize,
        bytes: usize,
    },
    Launches(Arc<[Launch]>),
    Signal(Fence),
    Await(Fence),
}

struct Unsent {
    work: Vec<Work>,
    /// Follows all that has been sent.
    end: Fence,
}

pub struct Thread {
    machine: Arc<Machine>,
    submissions: Sender<Vec<Work>>,
    unsent: Mutex<Unsent>,
}

impl Thread {
    pub fn start(machine: Arc<Machine>) -> Self {
        let ((submissions, inbox), own) = (channel::<Vec<Work>>(), machine.clone());
        std::thread::spawn(move || {
            let mut processor = Processor::new(&own);
            inbox.into_iter().for_each(|submission| run(&own, &mut processor, submission));
        });
        Self { machine, submissions, unsent: Unsent { work: Vec::new(), end: Arc::new(().into()) }.into() }
    }

    fn push(&self, work: Work) -> Result<()> {
        self.machine.check()?;
        self.unsent.lock().expect("no caller panics").work.push(work);
        match (self.machine.traits.blocks_launches, self.machine.traits.defers_launches) {
            (true, _) => self.finish(),
            (false, true) => Ok(()),
            (false, false) => self.flush().map(drop),
        }
    }

    fn send(&self) -> Fence {
        let Unsent { work, end } = &mut *self.unsent.lock().expect("no caller panics");
        if !work.is_empty() {
            *end = Fence::default();
            work.push(Work::Signal(end.clone()));
            self.submissions.send(std::mem::take(work)).expect("the thread lives as long as its queue");
        }
        end.clone()
    }
}

/// A lost device does nothing more, but lets nobody wait.
fn run(machine: &Machine, processor: &mut Processor, submission: Vec<Work>) {
    let mut total = Duration::ZERO;
    for work in submission {
        match work {
            Work::Signal(fence) => _ = fence.set(()),
            Work::Await(fence) => _ = fence.wait(),
            _ if machine.check().is_err() => {}
            work => match catch_unwind(AssertUnwindSafe(|| perform(machine, processor, work))) {
                Ok(time) => {
                    total += time;
                    let mut record = machine.record();
                    record.longest_submission = record.longest_submission.max(total);
                    if total > WATCHDOG {
                        machine.lose(format!("the watchdog ended a submission of {total:?}"));
                    }
                }
                Err(panic) => machine.lose(panic.downcast::<String>().map_or("a kernel panicked".into(), |why| *why)),
            },
        }
    }
}

fn perform(machine: &Machine, processor: &mut Processor, work: Work) -> Duration {
    let memory = || machine.memory.view();
    match work {
        // SAFETY: `pointer` checks the range.
        Work::Clear(to, bytes) => unsafe { memory().pointer::<u8>(to, bytes).write_bytes(0, bytes) },
        Work::Copy { to, from, bytes } => {
            let memory = memory();
            memory.write(to, &memory.read::<u8>(from, bytes));
        }
        Work::Write(to, bytes) => memory().write(to, &bytes),
        Work::Fetch { to, from, bytes } => {
            // SAFETY: the backend keeps what it uploads from pinned RAM until the queue has finished.
            memory()
                .write(to, unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(from), bytes) });
        }
        Work::Launches(launches) => {
            let running = launches.iter().take_while(|_| machine.start_kernel().is_ok());
            let times = running.map(|launch| {
                let waited = if machine.traits.computes { processor.run(launch) } else { Duration::ZERO };
                let (time, mut record) = (clock::time(launch) + waited, machine.record());
                record.longest_kernel = record.longest_kernel.max(time);
                time
            });
            return times.sum();
        }
        Work::Signal(_) | Work::Await(_) => unreachable!("fences work on a lost device too"),
    }
    Duration::ZERO
}

fn checked(Queued { function, launch, .. }: &Queued) -> Launch {
    assert_eq!(function.get::<Kernel>(), &launch.kernel);
    assert!(launch.grid.iter().all(|&blocks| blocks > 0) && launch.grid[1].max(launch.grid[2]) < 1 << 16, "{launch:?}");
    assert!((1..=1024).contains(&launch.threads) && launch.shared_bytes <= 99 << 10, "{launch:?}");
    (*launch).clone()
}

impl Queue for Thread {
    fn clear(&self, to: Address, bytes: usize) -> Result<()> {
        self.push(Work::Clear(to, bytes))
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.push(Work::Copy { to, from, bytes })
    }

    fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        let pinned = self.machine.memory.view().is_pinned(from);
        self.push(match pinned {
            true => Work::Fetch { to, from: from.as_ptr().expose_provenance(), bytes: from.len() },
            false => Work::Write(to, from.into()),
        })
    }

    fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.finish().map(|()| to.copy_from_slice(&self.machine.memory.view().read(from, to.len())))
    }

    fn launch(&self, launch: Queued) -> Result<()> {
        self.push(Work::Launches([checked(&launch)].into()))
    }

    fn record(&self, launches: &[Queued]) -> Result<Handle> {
        self.machine.check().map(|()| Handle::new(launches.iter().map(checked).collect::<Arc<[_]>>()))
    }

    fn replay(&self, recording: &Handle) -> Result<()> {
        self.push(Work::Launches(recording.get::<Arc<[Launch]>>().clone()))
    }

    fn fence(&self) -> Result<Handle> {
        let fence = Fence::default();
        self.push(Work::Signal(fence.clone())).map(|()| Handle::new(fence))
    }

    fn wait_for(&self, fence: &Handle) -> Result<()> {
        self.push(Work::Await(fence.get::<Fence>().clone()))
    }

    fn flush(&self) -> Result<bool> {
        let idle = self.send().get().is_some();
        self.machine.check().map(|()| idle)
    }

    fn finish(&self) -> Result<()> {
        self.send().wait();
        self.machine.check()
    }
}
