//! A kernel's source and specialisation, and the description of one launch.

use crate::driver::{Address, Shape};
use crate::layout::View;
use std::fmt::{Display, Write};
use std::sync::LazyLock;
use strata_gguf::codebooks;

macro_rules! sources {
    ($($variant:ident = $name:literal,)*) => {
        /// A file in `kernels/`, which holds the kernel of its name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Source {
            $($variant,)*
        }

        impl Source {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn text(self) -> &'static str {
                match self { $(Self::$variant => include_str!(concat!("../kernels/", $name, ".cu")),)* }
            }
        }
    };
}

sources! {
    Activate = "activate",
    AddBias = "add_bias",
    AddSlices = "add_slices",
    AttendAll = "attend_all",
    AttendAllPrepare = "attend_all_prepare",
    AttentionDecode = "attention_decode",
    AttentionFinish = "attention_finish",
    AttentionGather = "attention_gather",
    AttentionMerge = "attention_merge",
    AttentionPrompt = "attention_prompt",
    AttentionStore = "attention_store",
    Choose = "choose",
    Convolution = "convolution",
    DeltaDecode = "delta_decode",
    DeltaFinish = "delta_finish",
    DeltaPrepare = "delta_prepare",
    DeltaScan = "delta_scan",
    DeltaWalk = "delta_walk",
    ExpertDown = "expert_down",
    ExpertUp = "expert_up",
    Fetch = "fetch",
    Matmul = "matmul",
    MatmulParts = "matmul_parts",
    Norm = "rms_norm",
    Pool = "pool",
    Project = "project",
    PromptJobs = "prompt_jobs",
    PromptRoute = "prompt_route",
    ReadAll = "read_all",
    ReadStreams = "read_streams",
    Recall = "recall",
    Ring = "ring",
    Route = "route",
    SelectBest = "select_best",
    SelectQueries = "select_queries",
    SelectScores = "select_scores",
    Stamp = "stamp",
    Standardize = "standardize",
    Upload = "upload",
    WindowCopy = "window_copy",
    WriteStreams = "write_streams",
}

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// Every header, by name.
pub static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let files = headers!(
        "activation.cuh",
        "attention.cuh",
        "common.cuh",
        "delta.cuh",
        "expert_sum.cuh",
        "groups.cuh",
        "heads.cuh",
        "kv.cuh",
        "mailbox.cuh",
        "matmul.cuh",
        "matvec.cuh",
        "ptx.cuh",
        "quantized.cuh",
        "router.cuh",
        "routing.cuh",
        "select.cuh",
        "sight.cuh",
        "tile.cuh",
        "weight_types.cuh"
    );
    files.into_iter().chain([("codebooks.cuh", &*codebook_header().leak())]).collect()
});

/// The grids of the IQ types, as arrays of words.
fn codebook_header() -> String {
    let halves = |grid: &[u64]| grid.iter().flat_map(|&entry| [entry as u32, (entry >> 32) as u32]).collect();
    let grids: [(&str, Vec<u32>); 6] = [
        ("IQ1_GRID", halves(&codebooks::IQ1_GRID)),
        ("IQ2_XXS_GRID", halves(&codebooks::IQ2_XXS_GRID)),
        ("IQ2_XS_GRID", halves(&codebooks::IQ2_XS_GRID)),
        ("IQ2_S_GRID", halves(&codebooks::IQ2_S_GRID)),
        ("IQ3_XXS_GRID", codebooks::IQ3_XXS_GRID.to_vec()),
        ("IQ3_S_GRID", codebooks::IQ3_S_GRID.to_vec()),
    ];
    let array = |(name, words): (&str, Vec<u32>)| {
        let words: Vec<_> = words.iter().map(|word| format!("{word}u")).collect();
        format!("static __device__ const unsigned {name}[] = {{{}}};\n", words.join(","))
    };
    grids.map(array).concat()
}

/// A source with the macros that specialise it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    pub source: Source,
    pub defines: String,
}

impl Source {
    pub fn kernel(self) -> Kernel {
        Kernel { source: self, defines: String::new() }
    }
}

impl Kernel {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        writeln!(self.defines, "#define {name} {value}").expect("a string takes any text");
        self
    }

    /// For a number that all layers share. One that varies belongs in the arguments, or each would be compiled apart.
    pub fn with_float(self, name: &str, value: f32) -> Self {
        self.with(name, format_args!("float_of({:#x}u)", value.to_bits()))
    }

    /// The text to compile.
    pub fn text(&self) -> String {
        format!("{}#line 1 \"{}.cu\"\n{}", self.defines, self.source.name(), self.source.text())
    }

    pub fn launch(self, grid: [usize; 3], threads: usize, args: Args) -> Launch {
        let (name, shape) = (self.source.name(), Shape { grid, threads, shared_bytes: 0 });
        Launch { kernel: self, shape, args, name, traffic: Traffic::Fixed(0) }
    }
}

/// The bytes of weights, cache and state that a launch must move.
#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    Fixed(usize),
    /// This many for each cell of each of the batch's sequences.
    PerCell(usize),
}

/// One launch of a kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub shape: Shape,
    pub args: Args,
    /// Its row in a profile.
    pub name: &'static str,
    pub traffic: Traffic,
}

impl Launch {
    pub fn with_shared(mut self, bytes: usize) -> Self {
        self.shape.shared_bytes = bytes;
        self
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn moving(self, traffic: Traffic) -> Self {
        Self { traffic, ..self }
    }
}

/// The bytes of a kernel's `Args`, laid out as C does it.
#[derive(Clone, Debug, Default)]
pub struct Args(Vec<u8>);

impl Args {
    pub fn and(mut self, field: impl Field) -> Self {
        field.push(&mut self);
        self
    }

    /// Ends a struct that holds a pointer.
    pub fn end(mut self) -> Self {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn aligned(&mut self, alignment: usize, bytes: &[u8]) {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self.0.extend(bytes);
    }
}

/// What can be a field of [`Args`].
pub trait Field {
    fn push(self, args: &mut Args);
}

/// A pointer.
impl Field for Address {
    fn push(self, args: &mut Args) {
        self.0.push(args);
    }
}

impl Field for u64 {
    fn push(self, args: &mut Args) {
        args.aligned(8, &self.to_le_bytes());
    }
}

/// An `int`.
impl Field for usize {
    fn push(self, args: &mut Args) {
        args.aligned(4, &i32::try_from(self).expect("a kernel's count fits an int").to_le_bytes());
    }
}

impl Field for f32 {
    fn push(self, args: &mut Args) {
        args.aligned(4, &self.to_le_bytes());
    }
}

/// `Output` in `quantized.cuh`.
impl Field for View {
    fn push(self, args: &mut Args) {
        self.address.push(args);
        self.spans.push(args);
    }
}

/// A struct that holds a pointer, or one at the start.
impl Field for &Args {
    fn push(self, args: &mut Args) {
        args.aligned(8, &self.0);
    }
}

/// Builds a struct from its fields.
macro_rules! args {
    ($($field:expr),* $(,)?) => { $crate::kernel::Args::default()$(.and($field))*.end() };
}

pub(crate) use args;
