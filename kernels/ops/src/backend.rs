//! What a backend does for the runtime.

use crate::kv::KvFormat;
use crate::sift::{Sieve, Sifted};
use crate::{Buffer, Error, Program, Result, StageId};
use std::ops::Range;
use std::time::Duration;

/// The most rows that a decode batch may have.
pub const MAX_DECODE_ROWS: usize = 64;

/// The sizes that a backend is built for.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Sequences, each with a slot for its state.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// The format of every cache.
    pub kv: KvFormat,
    /// [Pages](crate::kv) that all sequences may hold together.
    pub kv_pages: usize,
    /// Rows that a prompt kernel takes at once: a multiple of 64.
    pub chunk: usize,
    /// Rows in a prompt batch: a multiple of `chunk`.
    pub span: usize,
    /// Rows in a decode batch, and in one call of [`Backend::head`]: at most [`MAX_DECODE_ROWS`]. With 0, the backend
    /// takes only prompts.
    pub decode_rows: usize,
}

/// Which kernels a batch takes. That changes no bit: on one device, a row's result depends neither on the kind, nor on
/// the other rows of the batch, nor on how its sequence was cut into batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BatchKind {
    /// One segment of up to [`Limits::span`] firm rows.
    Prompt,
    /// Segments of different sequences, each of up to [`MAX_WINDOW`](crate::MAX_WINDOW) rows.
    Decode,
}

/// Consecutive positions of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The sequence's slot.
    pub slot: usize,
    /// The position of the first row. Cells from here on are overwritten, and 0 starts afresh. In a recurrent stage it
    /// must be 0, the end of the slot's last segment, or lie among that segment's tentative rows, which accepts those
    /// before it and takes back the rest.
    pub position: usize,
    /// How many rows.
    pub rows: usize,
    /// How many of the last rows may be taken back: fewer than `rows`.
    pub tentative: usize,
}

/// The rows of one pass.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// Which kernels it takes.
    pub kind: BatchKind,
    /// Whose rows they are, in order.
    pub segments: &'a [Segment],
    /// One token for each row.
    pub tokens: &'a [u32],
    /// The source of each [`Op::Feed`](crate::Op::Feed), if the stage has any.
    pub feed: Option<&'a dyn Feed>,
}

/// Rows that the caller makes, and that a backend asks for a chunk at a time.
pub trait Feed: Sync {
    /// Writes some of the batch's rows of a buffer, each `stride` values after the one before.
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()>;

    /// A row's own embedding, if it has one: as wide as the table of any replaceable [`Op::Embed`](crate::Op::Embed).
    fn embedding(&self, _row: usize) -> Option<&[f32]> {
        None
    }

    /// Whether the rows see each other: in attention over a window alone, each then sees all later rows too. Such a
    /// batch is a prompt that fits a chunk, and its results do depend on where it ends.
    fn is_mutual(&self) -> bool {
        false
    }
}

/// The best token of a row of logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The token with the largest logit; the lowest id on a tie.
    pub token: u32,
    /// Its probability under a softmax of the row. It is not finite if the row holds a NaN or `+∞`.
    pub probability: f32,
}

/// What the expert tiers have done since loading. The lookups are those of decode batches.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExpertCounters {
    /// Experts asked for, once for each layer and batch.
    pub lookups: u64,
    /// Those found in the fastest tier: VRAM with a GPU, RAM without.
    pub hits: u64,
    /// Experts that took another's slot in the fastest tier.
    pub replacements: u64,
    /// Misses that the CPU computed for the GPU.
    pub cpu_experts: u64,
    /// The time that the CPU spent on them.
    pub cpu_time: Duration,
    /// Decode steps that a GPU gave up because the host was late, and that were run again.
    pub repeated_steps: u64,
    /// Bytes of experts that crossed PCIe, for prompts too.
    pub pcie_bytes: u64,
    /// Bytes of experts read from disk, for prompts too.
    pub disk_bytes: u64,
    /// The time during which a read from disk was under way.
    pub disk_time: Duration,
    /// Slots in VRAM now.
    pub vram_slots: usize,
    /// Slots in RAM.
    pub ram_slots: usize,
}

/// The time spent in one kind of kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct OpTime {
    /// The kind of batch.
    pub kind: BatchKind,
    /// What the kernel does.
    pub name: &'static str,
    /// How often it ran.
    pub calls: u64,
    /// Its time in all.
    pub time: Duration,
    /// The time of its longest call.
    pub longest: Duration,
    /// The bytes of weights, cache and state that it had to move.
    pub bytes: u64,
}

impl OpTime {
    /// Adds a call to its row of a table.
    pub fn record(table: &mut Vec<Self>, kind: BatchKind, name: &'static str, time: Duration, bytes: usize) {
        let call = Self { kind, name, calls: 1, time, longest: time, bytes: bytes as u64 };
        match table.iter_mut().find(|row| (row.kind, row.name) == (kind, name)) {
            Some(row) => row.add(&call),
            None => table.push(call),
        }
    }

    /// Counts other calls as its own.
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.time += other.time;
        self.longest = self.longest.max(other.longest);
        self.bytes += other.bytes;
    }
}

/// The roundings coarser than f32 that a backend makes, besides those of the KV format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Roundings {
    /// Quantized weights meet activations that are [int8](crate::exact::quantize).
    pub int8_products: bool,
    /// Attention's queries are rounded to Q8_0, as ggml does when the keys are.
    pub q8_0_queries: bool,
    /// Attention's queries, keys, values and weights may be f16.
    pub half_attention: bool,
}

/// Takes an operation's place in its stage, one of its [results](crate::Op::writes), and that buffer's rows.
pub type Tap<'a> = &'a mut dyn FnMut(usize, Buffer, Vec<f32>);

/// Uses the backend of a program that is [hosted](Backend::host).
pub type Guest<'a> = &'a mut dyn FnMut(&mut dyn Backend) -> Result<()>;

/// A loaded [`Program`](crate::Program) with the memory of its sequences.
pub trait Backend: Send {
    /// Runs a stage's layers over a batch. It may return before they finish.
    fn run(&mut self, stage: StageId, batch: &Batch) -> Result<()>;

    /// Promises that [`run`](Self::run) will get this batch of the first stage, after those of the same sequences that
    /// were announced before. A backend of several devices starts it on all but the last. Until it is run, its
    /// sequences can only be read in their earlier pages, or released to be started afresh.
    fn announce(&mut self, _stage: StageId, _batch: &Batch) -> Result<()> {
        Ok(())
    }

    /// As [`run`](Self::run), with the same kernels and bits, for a batch that fits a chunk. `tap` gets what each
    /// operation wrote, in order.
    fn trace(&mut self, stage: StageId, batch: &Batch, tap: Tap) -> Result<()>;

    /// What it rounds.
    fn roundings(&self) -> Roundings;

    /// Applies the last stage's head to some rows of the last batch: at most [`Limits::decode_rows`] a call.
    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>>;

    /// The logits of one of the batch's rows that the last call of [`head`](Self::head) covered.
    fn logits(&mut self, row: usize) -> Result<Vec<f32>>;

    /// One pass over such a row. It depends on the sieve and the logits alone.
    fn sift(&mut self, row: usize, sieve: &Sieve) -> Result<Sifted> {
        Ok(sieve.row(&self.logits(row)?))
    }

    /// Waits until the last batch has finished. Once the device is of no more use, every call fails.
    fn finish(&mut self) -> Result<()>;

    /// The last batch's rows of a buffer, one after another. A local buffer is whole only if the batch fits a chunk,
    /// and the last layer has it.
    fn read(&mut self, buffer: Buffer) -> Result<Vec<f32>>;

    /// Frees the pages of a sequence that lie wholly beyond its first `cells` positions.
    fn release(&mut self, slot: usize, cells: usize) -> Result<()>;

    /// The recurrent states, rings and windows of a sequence. Only the same kind of backend can load them. After a header
    /// of a fixed size they follow in that order, and each takes the same bytes whatever else the program has.
    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>>;

    /// Restores what [`save_state`](Self::save_state) gave, to any slot. It refuses a recurrent state that cannot
    /// continue at `position`.
    fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()>;

    /// Copies out consecutive [pages](crate::kv) of a sequence: as many as fill `out`.
    fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()>;

    /// Overwrites consecutive pages of a sequence, which grows to hold them.
    fn load_pages(&mut self, slot: usize, first: usize, pages: &[u8]) -> Result<()>;

    /// Loads another program, which has no experts, for as long as `work` takes. A GPU lends it the VRAM of experts.
    /// Where there are several devices, `place` says which. The last batch's results are lost.
    fn host(&mut self, _place: usize, _program: &Program, _limits: &Limits, _work: Guest) -> Result<()> {
        Err(Error::Refused("this backend hosts no other program".into()))
    }

    /// What the expert tiers have done.
    fn counters(&mut self) -> ExpertCounters;

    /// Writes the experts' usage to the profile file, if the backend was given one.
    fn save_expert_profile(&mut self) -> Result<()>;

    /// Turns the timing of kernels on or off, and returns what was timed since the last call. Timing slows a pass.
    fn profile(&mut self, on: bool) -> Result<Vec<OpTime>>;

    /// Measures how many bytes a second the device reads from its own memory.
    fn measure_bandwidth(&mut self) -> Result<f64>;
}

/// A loaded backend with a sequence to run on it, lent to an oracle.
pub struct Inspection<'a> {
    /// The backend.
    pub backend: &'a mut dyn Backend,
    /// What it was loaded with.
    pub program: &'a Program,
    /// What it was built for.
    pub limits: &'a Limits,
    /// The stage that reads tokens and predicts the next.
    pub stage: StageId,
    /// A slot that is free to be overwritten.
    pub slot: usize,
    /// The sequence.
    pub tokens: &'a [u32],
    /// The feed of a batch that holds all of it.
    pub feed: &'a dyn Feed,
}
