//! Queues launches, one by one or as a recording, and times them for a profile.

use crate::kernel::args::{ReadAll, Stamp};
use crate::kernel::{Constants, Kernel, LONGEST, Launch, Traffic};
use crate::memory::Pinned;
use crate::{Address, Device, Handle, Queue, Queued, in_parallel};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_ops::{BatchKind, OpTime, Result};

/// The most stamps between two readings, of single launches and of recordings each.
const STAMPS: usize = 1 << 14;

/// The pinned RAM of a profile.
pub const PROFILE_BYTES: usize = 2 * 8 * STAMPS;

/// A launch that lies between the stamp of this number and the one before.
struct Timed {
    stamp: usize,
    kind: BatchKind,
    name: &'static str,
    bytes: usize,
}

struct Profile {
    stamps: Pinned,
    /// Those that single launches have taken.
    used: usize,
    queued: Vec<Timed>,
    totals: Vec<OpTime>,
}

/// Launches of a decode batch.
pub struct Recording {
    handle: Handle,
    /// Those that have a stamp after them, with its number.
    timed: Vec<(usize, &'static str, Traffic)>,
}

pub struct Executor {
    pub queue: Box<dyn Queue>,
    functions: HashMap<Kernel, Handle>,
    /// How long the launches may take that the driver has not been told to send.
    unsent: Duration,
    profile: Option<Profile>,
    device: Arc<dyn Device>,
}

pub fn stamp(time: Address) -> Launch {
    Launch::new(Stamp { time }, Constants::new(), [1; 3], 32)
}

pub fn read_all(from: Address, bytes: usize, cores: usize) -> Launch {
    let args = ReadAll { from, count: bytes as u64 / 16, sink: Address::NULL };
    Launch::new(args, Constants::new(), [16 * cores, 1, 1], 512)
}

impl Executor {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let (queue, device) = (device.queue()?, device.clone());
        Ok(Self { queue, functions: HashMap::new(), unsent: Duration::ZERO, profile: None, device })
    }

    /// Builds those kernels of some launches that are new, on all the threads that the machine has. The user waits.
    pub fn load<'a>(&mut self, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        let mut seen = HashSet::new();
        let is_new = |launch: &&'a Launch| !self.functions.contains_key(&launch.kernel) && seen.insert(&launch.kernel);
        let new: Vec<_> = launches.into_iter().filter(is_new).collect();
        if !new.is_empty() {
            let (device, threads) = (&self.device, std::thread::available_parallelism().map_or(1, usize::from));
            let functions = in_parallel(&new, threads, || Ok(()), |(), launch| device.load(launch))?;
            self.functions.extend(new.iter().map(|launch| launch.kernel.clone()).zip(functions));
        }
        Ok(())
    }

    fn send(&mut self, launch: &Launch) -> Result<()> {
        match self.functions.get(&launch.kernel) {
            Some(function) => self.queue.launch(Queued { function, launch, early: false }),
            None => self.load([launch]).and_then(|()| self.send(launch)),
        }
    }

    /// Sends what is queued on its way, if the driver would keep it.
    pub fn flush(&mut self) -> Result<()> {
        self.unsent = Duration::ZERO;
        if self.device.gpu().defers_launches { self.queue.flush().map(drop) } else { Ok(()) }
    }

    /// Queues one launch, of a batch whose sequences have this many cells.
    pub fn launch(&mut self, launch: &Launch, kind: BatchKind, cells: usize) -> Result<()> {
        // A watchdog times all that the driver sends at once.
        if self.unsent + launch.time > LONGEST {
            self.flush()?;
        }
        self.unsent += launch.time;
        match self.profile.as_ref().map(|profile| profile.used) {
            Some(STAMPS) => self.finish().and_then(|()| self.stamp())?,
            Some(0) => self.stamp()?,
            _ => {}
        }
        self.send(launch)?;
        if let Some(Profile { used, queued, .. }) = &mut self.profile {
            queued.push(Timed { stamp: *used, kind, name: launch.name, bytes: launch.traffic.bytes(cells) });
        }
        self.stamp()
    }

    fn stamp(&mut self) -> Result<()> {
        let Some(profile) = &mut self.profile else { return Ok(()) };
        let time = profile.stamps.address() + 8 * profile.used;
        profile.used += 1;
        self.send(&stamp(time))
    }

    /// Records launches of a decode step. `stamps` counts those that the step's other recordings have taken. Without
    /// `overlap`, no kernel starts early.
    pub fn record(&mut self, launches: &[Launch], stamps: &mut usize, overlap: bool) -> Result<Recording> {
        let (mut all, mut timed) = (launches.to_vec(), Vec::new());
        if let Some(profile) = self.profile.as_ref().filter(|_| *stamps + launches.len() < STAMPS) {
            let first = STAMPS + *stamps;
            let stamp = |number: usize| stamp(profile.stamps.address() + 8 * number);
            all = vec![stamp(first)];
            for (launch, number) in launches.iter().zip(first + 1..) {
                all.extend([launch.clone(), stamp(number)]);
                timed.push((number, launch.name, launch.traffic));
            }
            *stamps += launches.len() + 1;
        }
        self.load(&all)?;
        let overlap = overlap && self.device.gpu().overlaps_launches;
        let early = std::iter::once(false).chain(all.iter().map(|before| overlap && !before.barrier));
        let queued = |(launch, early)| Queued { launch, function: &self.functions[&launch.kernel], early };
        Ok(Recording { handle: self.queue.record(&all.iter().zip(early).map(queued).collect::<Vec<_>>())?, timed })
    }

    /// Sends a recording on its way. It runs at most once between two calls of [`finish`](Self::finish).
    pub fn replay(&mut self, recording: &Recording, cells: usize) -> Result<()> {
        if let Some(profile) = &mut self.profile {
            let kind = BatchKind::Decode;
            let timed = recording.timed.iter();
            profile.queued.extend(timed.map(|&(stamp, name, traffic)| Timed {
                stamp,
                kind,
                name,
                bytes: traffic.bytes(cells),
            }));
        }
        self.queue.replay(&recording.handle)?;
        self.flush()
    }

    /// Waits for all that is queued.
    pub fn finish(&mut self) -> Result<()> {
        self.queue.finish()?;
        self.unsent = Duration::ZERO;
        let Some(Profile { stamps, used, queued, totals }) = &mut self.profile else { return Ok(()) };
        let times = stamps.slice::<u64>(stamps.address(), 2 * STAMPS);
        for Timed { stamp, kind, name, bytes } in queued.drain(..) {
            let time = Duration::from_nanos(times[stamp].saturating_sub(times[stamp - 1]));
            OpTime::record(totals, kind, name, time, bytes);
        }
        *used = 0;
        Ok(())
    }

    /// Turns timing on, with [`PROFILE_BYTES`] for it, or off. That outdates every recording. It gives what was timed.
    pub fn profile(&mut self, stamps: Option<Pinned>) -> Result<Vec<OpTime>> {
        self.finish()?;
        let new = stamps.map(|stamps| Profile { stamps, used: 0, queued: Vec::new(), totals: Vec::new() });
        Ok(std::mem::replace(&mut self.profile, new).map(|profile| profile.totals).unwrap_or_default())
    }

    /// The best of a few timed reads of a range, in bytes a second.
    pub fn read_rate(&mut self, from: Address, bytes: usize) -> Result<f64> {
        const READS: usize = 8;
        let launch = read_all(from, bytes, self.device.gpu().cores);
        self.load([&launch])?;
        self.finish()?;
        (0..3).try_fold(0f64, |best, _| {
            let start = Instant::now();
            (0..READS).try_for_each(|_| self.send(&launch))?;
            self.queue.finish()?;
            Ok(best.max((READS * bytes) as f64 / start.elapsed().as_secs_f64()))
        })
    }
}
