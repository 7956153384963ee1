//! The threads that fill slots in the background, from disk or from other slots.

use crate::memory::Memory;
use crate::source::{PIECE_BYTES, Source};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use strata_ops::experts::ExpertId;
use strata_ops::{Error, Result};

/// They mostly wait, so their number is the depth of the disk's queue and does not follow the cores.
pub(crate) const THREADS: usize = 16;

enum Work {
    Read { id: ExpertId, piece: usize },
    Copy { from: usize, within: usize, len: usize },
}

/// A slot that is being filled.
struct Filling {
    parts_left: usize,
    result: Result<()>,
}

#[derive(Default)]
struct State {
    /// Parts of slots, each with its slot's offset.
    queue: VecDeque<(usize, Work)>,
    filling: HashMap<usize, Filling>,
    filled: VecDeque<(usize, Result<()>)>,
    /// Pieces that are queued or being read, and since when there have been any.
    reads: Option<(usize, Instant)>,
    disk_bytes: u64,
    disk_time: Duration,
    stopped: bool,
}

struct Shared {
    source: Arc<Source>,
    memory: Arc<Memory>,
    scratch: Memory,
    state: Mutex<State>,
    queued: Condvar,
    filled: Condvar,
}

const POISONED: &str = "no reader panics";

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(POISONED)
    }

    /// # Safety
    /// No two calls may have the same `thread`.
    unsafe fn serve(&self, thread: usize) {
        let len = self.source.scratch_bytes;
        // SAFETY: each thread has its own part of the scratch.
        let scratch = unsafe { self.scratch.bytes_mut(thread * len, len) };
        loop {
            let idle = |state: &mut State| state.queue.is_empty() && !state.stopped;
            let Some((to, work)) = self.queued.wait_while(self.state(), idle).expect(POISONED).queue.pop_front() else {
                return;
            };
            // SAFETY: it comes from the queue, and its slot is not reported before `record`.
            let result = unsafe { self.perform(to, &work, scratch) };
            if self.record(to, &work, result) {
                self.filled.notify_one();
            }
        }
    }

    /// # Safety
    /// The work must have been taken from the queue, and not yet recorded.
    unsafe fn perform(&self, to: usize, work: &Work, scratch: &mut [u8]) -> Result<()> {
        match *work {
            Work::Read { id, piece } => {
                let piece = &self.source.pieces(id.layer)[piece];
                // SAFETY: the caller of `read` gave up the slot, and `Source::open` saw that its pieces are disjoint.
                let tiles = unsafe { self.memory.bytes_mut(to + piece.tiles.start, piece.tiles.len()) };
                self.source.read_piece(id, piece, scratch, tiles)
            }
            Work::Copy { from, within, len } => {
                // SAFETY: the caller of `copy` gave up the one slot and holds the other still; the parts are disjoint.
                unsafe {
                    self.memory.bytes_mut(to + within, len).copy_from_slice(self.memory.bytes(from + within, len))
                };
                Ok(())
            }
        }
    }

    /// Says whether this was the last part of its slot.
    fn record(&self, to: usize, work: &Work, result: Result<()>) -> bool {
        let mut state = self.state();
        if let (&Work::Read { id, piece }, Some((count, since))) = (work, state.reads) {
            if result.is_ok() {
                state.disk_bytes += self.source.pieces(id.layer)[piece].stored_bytes as u64;
            }
            state.reads = (count > 1).then_some((count - 1, since));
            if count == 1 {
                state.disk_time += since.elapsed();
            }
        }
        let before = state.filling.remove(&to).expect("a slot is listed until its last part");
        let (parts_left, result) = (before.parts_left - 1, before.result.and(result));
        if parts_left == 0 {
            state.filled.push_back((to, result));
        } else {
            state.filling.insert(to, Filling { parts_left, result });
        }
        parts_left == 0
    }
}

/// Slots are named by their offset in the memory. One is reported once, when no thread touches it any more.
pub(crate) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Readers {
    /// With no threads, nothing may be asked of them.
    pub(crate) fn new(source: Arc<Source>, memory: Arc<Memory>, threads: usize) -> Result<Self> {
        let scratch = Memory::new(threads * source.scratch_bytes)?;
        let (state, queued, filled) = Default::default();
        let shared = Arc::new(Shared { source, memory, scratch, state, queued, filled });
        let mut readers = Self { shared, threads: Vec::new() };
        for thread in 0..threads {
            let shared = readers.shared.clone();
            // SAFETY: each thread has its own number.
            let serve = move || unsafe { shared.serve(thread) };
            let spawned = std::thread::Builder::new().name("strata-read".into()).spawn(serve);
            let what = "starting a thread to read experts".into();
            readers.threads.push(spawned.map_err(|source| Error::Io { what, source })?);
        }
        Ok(readers)
    }

    /// # Safety
    /// Until the slot at `to` is reported, nothing may use what the parts write, or write what they read.
    unsafe fn start(&self, to: usize, parts: impl ExactSizeIterator<Item = Work>) {
        assert!(!self.threads.is_empty());
        let parts_left = parts.len();
        let mut state = self.shared.state();
        let earlier = state.filling.insert(to, Filling { parts_left, result: Ok(()) });
        assert!(earlier.is_none(), "the slot at {to} is being filled already");
        for work in parts {
            if let Work::Read { .. } = work {
                state.reads.get_or_insert_with(|| (0, Instant::now())).0 += 1;
            }
            state.queue.push_back((to, work));
        }
        drop(state);
        for _ in 0..parts_left.min(self.threads.len()) {
            self.shared.queued.notify_one();
        }
    }

    /// Starts to read an expert from disk.
    ///
    /// # Safety
    /// Nothing may use the slot at `to` until it is reported.
    pub(crate) unsafe fn read(&self, id: ExpertId, to: usize) {
        let parts = (0..self.shared.source.pieces(id.layer).len()).map(|piece| Work::Read { id, piece });
        // SAFETY: the pieces lie within the slot, which the caller gives up.
        unsafe { self.start(to, parts) };
    }

    /// Starts to copy a slot.
    ///
    /// # Safety
    /// Until the slot at `to` is reported, nothing may use it or write the one at `from`.
    pub(crate) unsafe fn copy(&self, from: usize, to: usize, len: usize) {
        let starts = (0..len).step_by(PIECE_BYTES);
        let parts = starts.map(|within| Work::Copy { from, within, len: PIECE_BYTES.min(len - within) });
        // SAFETY: the parts lie within the two slots, for which the caller vouches.
        unsafe { self.start(to, parts) };
    }

    /// A slot that is filled or has failed, if there is one.
    pub(crate) fn poll(&self) -> Option<(usize, Result<()>)> {
        self.shared.state().filled.pop_front()
    }

    /// The next slot that is filled or has failed, unless none is under way.
    pub(crate) fn wait(&self) -> Option<(usize, Result<()>)> {
        let busy = |state: &mut State| state.filled.is_empty() && !state.filling.is_empty();
        self.shared.filled.wait_while(self.shared.state(), busy).expect(POISONED).filled.pop_front()
    }

    /// Waits for every slot, and gives the first failure.
    pub(crate) fn finish(&self) -> Result<()> {
        let mut first = Ok(());
        while let Some((_, result)) = self.wait() {
            first = first.and(result);
        }
        first
    }

    /// The bytes read from disk, and the time during which a read was under way.
    pub(crate) fn disk_use(&self) -> (u64, Duration) {
        let state = self.shared.state();
        (state.disk_bytes, state.disk_time)
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.shared.state().stopped = true;
        self.shared.queued.notify_all();
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}
