//! The arguments of each kernel. Its source has a struct with the same fields, and says what they mean.
#![allow(missing_docs, reason = "the kernels' sources have the contracts")]

use super::packing::{Field, Member, Packer, structs};
use crate::Address;

// What several kernels take.
structs! {
    /// Consecutive positions of one sequence.
    #[derive(Copy, Default)]
    Segment { slot: usize, position: usize, first_row: usize, rows: usize, firm: usize, held: usize, replay: usize }
    /// A decode batch in VRAM or, if that is null, one chunk of a prompt.
    #[derive(Copy)]
    Rows { batch: Address, chunk: Segment }
    /// A buffer and its int8 form, each of which may be null.
    #[derive(Copy)]
    Output { values: Address, spans: Address }
    #[derive(Copy, Default)]
    Pages { table: Address, per_slot: usize, offsets: [usize; 2] }
    #[derive(Copy)]
    PageRing { start: Address, slot_bytes: u64, count: usize, page_bytes: usize, offsets: [usize; 2] }
    #[derive(Copy)]
    Turns { pairs: Address, positions: Address }
    #[derive(Copy)]
    Preparation { turns: Turns, weights: Address, eps: f32, normed: bool }
    #[derive(Copy, Default)]
    Partials { all: Address, own: usize, both: usize }
    #[derive(Copy)]
    Results { q: Address, out: Output, sinks: Address, turns: Address }
    #[derive(Copy)]
    Ranks { all: Address, stride: usize, first_row: usize }
    #[derive(Copy)]
    Router { bias: Address, chosen: Address }
    #[derive(Copy, Default)]
    DeltaMemory { states: Address, held: Address, slot_bytes: u64 }
    Delta {
        memory: DeltaMemory, qkv: Vec<Address>, z: Address, alpha: Address, beta: Address,
        out: Output, conv: Vec<Address>, a: Address, dt_bias: Address, norm: Address, eps: f32, norm_eps: f32,
        mamba: Option<Mamba>,
    }
    Mamba { conv_bias: Vec<Address>, skip: Address }
    /// A `ticket` of 0 says that the CPU's results need not be waited for.
    ExpertSum {
        weights: Address, routed: Address, shared: Address, shared_logits: Address, scale: f32, ticket: usize,
        answer: Address, resolved: Address, host_results: Address,
    }
}

// Parts of one kernel's arguments.
structs! {
    AddedNorm { norm: Address, stream: Address, eps: f32, scale: f32 }
    NormedOut { norm: Address, out: Output, width: usize, column: usize, eps: f32 }
    DownPart { hidden: Output, out: Address }
    MatmulMatrix { out: Address, weights: u64, outputs: usize, kind: usize, across: usize }
    ProjectPart { weights: Address, out: Address }
    RotaryParts { q: Address, k: Address }
    SlicePart { sums: Address, out: Address }
    Mixes { mixes: Address, bias: Address, scale: f32, eps: f32 }
}

/// Where a cache's cells are.
#[derive(Clone, Copy, Debug)]
pub enum Storage {
    Pages(Pages),
    Ring(PageRing),
}

impl Field for Storage {
    const ALIGNMENT: usize = 8;

    fn pack(&self, path: std::fmt::Arguments, to: &mut Packer) {
        match self {
            Self::Pages(pages) => pages.pack(path, to),
            Self::Ring(ring) => ring.pack(path, to),
        }
    }
}

/// Which part of a decode step a launch of [`Route`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// It reports, waits for the orders if an expert is missing, and makes jobs of all that the GPU computes.
    Whole,
    /// It reports, and makes jobs of the experts that VRAM holds.
    Hits,
    /// It takes the orders, which are there, and makes jobs of the misses that the GPU computes.
    Misses,
}

impl Field for Turn {
    const ALIGNMENT: usize = 4;

    fn pack(&self, path: std::fmt::Arguments, to: &mut Packer) {
        (*self as usize).pack(path, to);
    }
}

macro_rules! kernels {
    ($($name:ident $fields:tt)*) => {
        structs! { $($name $fields)* }

        /// A kernel. As a string, it is the name of its source.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray)]
        #[strum(serialize_all = "snake_case")]
        pub enum Source {
            $($name,)*
        }

        /// The arguments of any kernel.
        #[derive(Clone, Debug)]
        pub enum Args {
            $($name($name),)*
        }

        impl Args {
            /// The kernel that takes them.
            pub fn source(&self) -> Source {
                match self { $(Self::$name(_) => Source::$name,)* }
            }

            fn packed(&self, mut packer: Packer) -> Packer {
                match self { $(Self::$name(args) => args.pack(format_args!(""), &mut packer),)* }
                packer
            }
        }

        $(impl From<$name> for Args {
            fn from(args: $name) -> Self {
                Self::$name(args)
            }
        })*
    };
}

kernels! {
    Activate { gate: Address, up: Address, out: Output }
    AddSlices { parts: Vec<SlicePart>, activated: Option<Output> }
    AttendAll { qkv: Address, out: Address, rows: usize, first_query: usize, scale: f32 }
    AttendAllPrepare {
        q: Address, k: Address, v: Address, q_norm: Address, k_norm: Address, v_norm: Address, out: Address, turns: Turns,
        eps: f32,
    }
    AttentionDecode { batch: Address, pages: Storage, queries: Address, partials: Partials, scale: f32 }
    AttentionGather {
        rows: Rows, pages: Storage, pooled: Pages, selection: Address, queries: Address, partials: Partials,
        results: Results, scale: f32, horizon: usize,
    }
    AttentionMerge { rows: Rows, partials: Partials, results: Results }
    AttentionPrompt { segment: Segment, pages: Storage, queries: Address, results: Results, scale: f32 }
    AttentionStore {
        rows: Rows, pages: Storage, q: Address, k: Address, v: Address, queries: Address, q_norm: Address,
        k_norm: Address, turns: Address, q_eps: f32, k_eps: f32, v_norm: Address, v_eps: f32, window: Storage,
        positions: Address, rotary: Option<RotaryParts>,
    }
    Choose { logits: Address, summaries: Address, vocabulary: usize }
    Clamp { input: Address, out: Address, least: f32, most: f32 }
    Convolution {
        rows: Rows, ring: Address, slot_bytes: u64, input: Address, times: Address, taps: Address, first_row: usize,
        gate: Option<Address>, out: Option<Output>, stream: Option<Address>,
    }
    DeltaDecode { rows: Rows, delta: Delta, is_current: bool, next: DeltaMemory }
    DeltaFinish { segment: Segment, delta: Delta }
    DeltaPrepare { segment: Segment, delta: Delta, keys: Address, values: Address }
    DeltaWalk { segment: Segment, delta: Delta, keys: Address, values: Address }
    ExpertDown { jobs: Address, routed: DownPart, shared: DownPart, shared_weights: Address, shared_rows: usize }
    ExpertUp {
        jobs: Address, input: Output, routed: Output, shared: Output, shared_weights: [Address; 2], shared_rows: usize,
    }
    Fetch { resolved: Address, answer: Address, bytes: usize }
    LayerNorm { stream: Address, out: Output, weight: Address, bias: Address, eps: f32 }
    Matmul {
        input: Output, rows: usize, scale: f32, jobs: Address, pairs: Address, experts: Address,
        matrices: Vec<MatmulMatrix>,
    }
    NormedProject {
        stream: Address, norm: Address, normed: Output, eps: f32, rows: usize, product_bytes: usize,
        parts: Vec<ProjectPart>,
    }
    Pool {
        rows: Rows, pages: Pages, key: Preparation, inputs: [Address; 2], score_bias: Address, norm_weight: Address,
        norm_bias: Address, ring: Address, slot_bytes: u64, norm_eps: f32, first_row: usize, row_step: usize,
        pools: bool, saves: bool,
    }
    Project { input: Output, rows: usize, scale: f32, parts: Vec<ProjectPart> }
    PromptJobs {
        counts: Address, host_counts: Address, jobs: Address, experts: usize, rows: usize, job_rows: usize,
        max_jobs: usize,
    }
    PromptRoute { logits: Address, weights: Address, counts: Address, pairs: Address, rows: usize, router: Router }
    ReadAll { from: Address, count: u64, sink: Address }
    ReadStreams { input: Address, out: Output, gates: Option<Address>, weighted: Option<Mixes> }
    Recall { keys: Address, queries: Address, value: Address, out: Address, streams: Address }
    Ring {
        rows: Rows, ring: Address, slot_bytes: u64, from: Address, to: Address, stride: usize, kept: usize,
        has_earlier_chunk: bool,
    }
    RmsNorm { input: Address, sum: Option<ExpertSum>, added: Option<AddedNorm>, normed: Option<NormedOut> }
    Route {
        logits: Address, table: Address, weights: Address, jobs: Address, rows: usize, ticket: usize, turn: Turn,
        input: Address, host_input: Address, report: Address, answer: Address, resolved: Address, router: Router,
    }
    SelectBest { rows: Rows, ranks: Ranks, out: Address }
    SelectQueries { rows: Rows, query: Preparation, q: Address, weights: Address, queries: Address }
    SelectScores { rows: Rows, pages: Pages, queries: Address, ranks: Ranks }
    Sift {
        logits: Address, changes: Address, mask: Address, tiles: Address, best: Address,
        vocabulary: usize, count: usize, above_token: usize, above_logit: f32, has_above: bool,
        inverse_temperature: f32, share: f32, probe: usize, starts: Vec<usize>,
    }
    Stamp { time: Address }
    Upload { from: Address, to: Address, count: usize, places: Option<Address> }
    WindowCopy { from: PageRing, to: PageRing, slot: usize, first_page: usize }
    WriteStreams {
        result: Address, sum: Option<ExpertSum>, streams: Address, mixes: Address, bias: Address, scale: f32,
        matrix_scale: f32, rounds: usize, eps: f32,
    }
}

impl Args {
    /// As the kernel takes them.
    pub fn bytes(&self) -> Vec<u8> {
        self.packed(Packer::default()).bytes
    }

    /// Each number among them, for a device to check against the kernel.
    pub fn members(&self) -> Vec<Member> {
        self.packed(Packer { bytes: Vec::new(), members: Some(Vec::new()) }).members.unwrap_or_default()
    }
}

impl Segment {
    /// The size of one in a decode batch.
    pub const BYTES: usize = 7 * 4;

    /// As it lies in a decode batch.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut packer = Packer::default();
        self.pack(format_args!(""), &mut packer);
        packer.bytes
    }

    /// A segment whose rows start at `first_row`, and whose states are up to date.
    pub(crate) fn new(segment: &strata_ops::Segment, first_row: usize) -> Self {
        let strata_ops::Segment { slot, position, rows, tentative } = *segment;
        Self { slot, position, first_row, rows, firm: rows - tentative, held: 0, replay: 0 }
    }
}

impl From<Segment> for Rows {
    fn from(chunk: Segment) -> Self {
        Self { batch: Address::NULL, chunk }
    }
}
