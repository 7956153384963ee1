//! Queues launches on the backend's stream, one by one or as a graph, and times them for a profile.

use crate::Gpu;
use crate::compiler::{self, compile_threads, in_parallel};
use crate::driver::{Address, Function, Graph, PinnedMemory, Stream};
use crate::kernel::{Kernel, Launch, Source, Traffic, args};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use strata_ops::{BatchKind, OpTime, Result};

/// The most launches that are timed between two readings, and so in one graph.
const STAMPS: usize = 1 << 14;

/// What a profile knows of the launch before a stamp. The first of a run has none.
type Timed = Option<(BatchKind, &'static str, usize)>;

struct Profile {
    stamps: PinnedMemory,
    queued: Vec<Timed>,
    totals: Vec<OpTime>,
}

/// The launches of a decode batch.
pub struct Recording {
    graph: Graph,
    /// The launches that have a stamp after them.
    timed: Vec<(&'static str, Traffic)>,
}

pub struct Executor {
    pub stream: Stream,
    gpu: Gpu,
    functions: HashMap<Kernel, Function>,
    profile: Option<Profile>,
}

impl Traffic {
    fn bytes(self, cells: usize) -> usize {
        match self {
            Self::Fixed(bytes) => bytes,
            Self::PerCell(bytes) => bytes * cells,
        }
    }
}

fn stamp(time: Address) -> Launch {
    Source::Stamp.kernel().launch([1, 1, 1], 32, args![time])
}

impl Executor {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { stream: Stream::new()?, gpu: gpu.clone(), functions: HashMap::new(), profile: None })
    }

    /// Compiles and loads those of some kernels that are new.
    pub fn load<'a>(&mut self, kernels: impl IntoIterator<Item = &'a Kernel>) -> Result<()> {
        let mut new: Vec<_> = kernels.into_iter().filter(|kernel| !self.functions.contains_key(kernel)).collect();
        new.sort();
        new.dedup();
        let gpu = &self.gpu;
        let images = in_parallel(&new, compile_threads(), || Ok(()), |(), kernel| compiler::image(kernel, gpu))?;
        for (kernel, image) in new.into_iter().zip(images) {
            self.functions.insert(kernel.clone(), Function::load(&image, kernel.source.name(), gpu.shared_limit())?);
        }
        Ok(())
    }

    fn queue(&self, launch: &Launch, overlap: bool) -> Result<()> {
        self.stream.launch(&self.functions[&launch.kernel], launch.shape, launch.args.bytes(), overlap)
    }

    /// Queues one launch, of a batch whose sequences have this many cells.
    pub fn launch(&mut self, launch: &Launch, kind: BatchKind, cells: usize) -> Result<()> {
        if !self.functions.contains_key(&launch.kernel) {
            self.load([&launch.kernel])?;
        }
        match self.profile.as_ref().map(|profile| profile.queued.len()) {
            Some(STAMPS) => self.finish().and_then(|()| self.stamp(None))?,
            Some(0) => self.stamp(None)?,
            _ => {}
        }
        self.queue(launch, false)?;
        self.stamp(Some((kind, launch.name, launch.traffic.bytes(cells))))
    }

    fn stamp(&mut self, timed: Timed) -> Result<()> {
        let Some(profile) = &mut self.profile else { return Ok(()) };
        let time = profile.stamps.address() + 8 * profile.queued.len();
        profile.queued.push(timed);
        self.queue(&stamp(time), false)
    }

    /// Records the launches of a decode batch. The first brings the batch to the device, and any later kernel may read
    /// that before it awaits the others, so the second does not start early. Without `overlap`, none does.
    pub fn record(&mut self, launches: &[&Launch], overlap: bool) -> Result<Recording> {
        self.load(launches.iter().map(|launch| &launch.kernel))?;
        let stamps = self.profile.as_ref().map(|profile| profile.stamps.address());
        let timed = if stamps.is_some() { &launches[1..launches.len().min(STAMPS)] } else { &[] };
        let graph = self.stream.capture(|| {
            let mut queued = 0;
            for (index, &launch) in launches.iter().enumerate() {
                let stamp = stamps.filter(|_| index < STAMPS).map(|stamps| stamp(stamps + 8 * index));
                for launch in std::iter::once(launch).chain(&stamp) {
                    self.queue(launch, overlap && queued > 1 && self.gpu.overlaps_launches())?;
                    queued += 1;
                }
            }
            Ok(())
        })?;
        Ok(Recording { graph, timed: timed.iter().map(|launch| (launch.name, launch.traffic)).collect() })
    }

    /// Queues a recording on the finished stream.
    pub fn replay(&mut self, recording: &Recording, cells: usize) -> Result<()> {
        if let Some(profile) = &mut self.profile {
            let timed = recording.timed.iter().map(|&(name, traffic)| (BatchKind::Decode, name, traffic.bytes(cells)));
            profile.queued = std::iter::once(None).chain(timed.map(Some)).collect();
        }
        self.stream.replay(&recording.graph)
    }

    /// Waits for all that is queued.
    pub fn finish(&mut self) -> Result<()> {
        self.stream.finish()?;
        let Some(Profile { stamps, queued, totals }) = &mut self.profile else { return Ok(()) };
        let times = stamps.slice::<u64>(stamps.address(), queued.len());
        for (index, timed) in queued.drain(..).enumerate() {
            let Some((kind, name, bytes)) = timed else { continue };
            let row = totals.iter().position(|row| (row.kind, row.name) == (kind, name)).unwrap_or_else(|| {
                totals.push(OpTime { kind, name, calls: 0, time: Duration::ZERO, bytes: 0 });
                totals.len() - 1
            });
            totals[row].calls += 1;
            totals[row].time += Duration::from_nanos(times[index].saturating_sub(times[index - 1]));
            totals[row].bytes += bytes as u64;
        }
        Ok(())
    }

    /// Turns timing on or off, which outdates every recording, and gives what was timed.
    pub fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        self.finish()?;
        let totals = self.profile.take().map(|profile| profile.totals).unwrap_or_default();
        if on {
            self.load([&Source::Stamp.kernel()])?;
            self.profile =
                Some(Profile { stamps: PinnedMemory::new(8 * STAMPS)?, queued: Vec::new(), totals: Vec::new() });
        }
        Ok(totals)
    }

    /// The best of a few timed reads of a range, in bytes a second.
    pub fn read_rate(&mut self, from: Address, bytes: usize) -> Result<f64> {
        const READS: usize = 8;
        let args = args![from, bytes as u64 / 16, Address::default()];
        let launch = Source::ReadAll.kernel().launch([16 * self.gpu.sm_count, 1, 1], 512, args);
        self.load([&launch.kernel])?;
        self.finish()?;
        (0..3).try_fold(0f64, |best, _| {
            let start = Instant::now();
            (0..READS).try_for_each(|_| self.queue(&launch, false))?;
            self.stream.finish()?;
            Ok(best.max((READS * bytes) as f64 / start.elapsed().as_secs_f64()))
        })
    }
}
