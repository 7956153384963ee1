//! The dispatches of a launch. A launch says what is to be done, and its grid suits CUDA's kernel. Here, each gets the
//! blocks that suit this crate's kernel and the card.
//!
//! All but a pass's grid depends only on the launch's kernel, so that one pipeline serves every launch of that.

mod attention;
mod products;

use crate::card::Abilities;
use strata_gguf::WeightType;
use strata_gpu::kernel::args::Turn;
use strata_gpu::kernel::{Args, Constant, Launch};
use strata_ops::{DELTA_HEAD, Error, Result};

pub use products::{has_bias, has_halves};

/// Every block has a multiple of the widest subgroup.
const WIDEST_SUBGROUP: usize = 64;

/// One dispatch. Those of a launch run beside each other.
pub struct Pass {
    /// The name of its file in `kernels/`.
    pub source: &'static str,
    /// Its constants, besides and before those of the launch.
    pub numbers: Vec<(&'static str, usize)>,
    /// The types of the weights that it reads.
    pub types: Vec<WeightType>,
    pub grid: [usize; 3],
    /// Whether it instead follows them, to tell the host that their results are there.
    pub reports: bool,
}

impl Pass {
    fn new(source: &'static str, threads: usize, grid: [usize; 3]) -> Self {
        Self { source, numbers: vec![("THREADS", threads)], types: Vec::new(), grid, reports: false }
    }

    fn with(mut self, numbers: impl IntoIterator<Item = (&'static str, usize)>) -> Self {
        self.numbers.extend(numbers);
        self
    }

    fn with_matrices(self, shape: Option<[usize; 3]>) -> Self {
        self.with(shape.into_iter().flat_map(|shape| ["MATRIX_M", "MATRIX_N", "MATRIX_K"].into_iter().zip(shape)))
    }

    /// Whether the address of the codebooks follows its arguments.
    pub fn looks_up(&self) -> bool {
        !self.types.is_empty()
    }
}

/// A launch, for a card.
#[derive(Clone, Copy)]
struct Job<'a> {
    launch: &'a Launch,
    card: &'a Abilities,
}

impl<'a> Job<'a> {
    fn constant(self, name: &str) -> Option<&'a Constant> {
        self.launch.kernel.constants.get(name)
    }

    /// A number or a flag, or 0 if the launch has none of that name.
    fn number(self, name: &str) -> usize {
        match self.constant(name) {
            Some(&Constant::Int(number)) => number,
            Some(&Constant::Flag(flag)) => flag.into(),
            _ => 0,
        }
    }

    /// The kernel of the launch's own name.
    fn pass(self, threads: usize, grid: [usize; 3]) -> Pass {
        Pass::new(self.launch.kernel.source.into(), threads, grid)
    }

    /// For a kernel whose blocks along x take a row each, as CUDA's do, and a thread four of its columns.
    fn by_fours(self) -> Pass {
        const THREADS: usize = 128;
        self.pass(THREADS, [self.launch.grid[0], self.number("WIDTH").div_ceil(4 * THREADS), 1])
    }
}

/// None, for what is no kernel here.
pub fn passes(launch: &Launch, card: &Abilities) -> Result<Vec<Pass>> {
    let (job, [x, y, _]) = (Job { launch, card }, launch.grid);
    // The threads of a norm fix the order of its sum, so they depend on its width alone.
    let norm_threads = (job.number("WIDTH") / 4).next_power_of_two().clamp(WIDEST_SUBGROUP, products::NORM_THREADS);
    let value_heads = job.number("VALUE_HEADS");
    #[allow(unreachable_patterns, reason = "a kernel that a device need not have is refused")]
    let pass = match &launch.args {
        Args::Stamp(_) => return Ok(Vec::new()),
        Args::Matmul(args) => return Ok(job.matmul(args)),
        Args::Route(args) => {
            let reports = Pass {
                reports: true,
                ..Pass::new("ticket", WIDEST_SUBGROUP, [usize::from(args.turn != Turn::Misses), 1, 1])
            };
            return Ok(std::iter::once(job.pass(256, [1; 3]))
                .chain((job.number("TIERED") != 0).then_some(reports))
                .collect());
        }
        Args::Project(args) => job.project(args),
        Args::NormedProject(_) => job.normed_project(),
        Args::ExpertUp(_) => job.expert_up(),
        Args::ExpertDown(_) => job.expert_down(),
        Args::AttentionDecode(_) | Args::AttentionPrompt(_) | Args::AttentionGather(_) => job.attend(),
        Args::AttendAll(_) => job.attend_all(),
        Args::AttentionStore(_) => job.attention_store(),
        Args::AttentionMerge(_) => job.pass(job.number("HEAD"), [job.number("HEADS"), y, 1]),
        Args::SelectQueries(_) => job.by_heads(job.number("HEADS").next_multiple_of(8), |blocks| [x, blocks, 1]),
        Args::Pool(_) => job.by_heads(1, |_| [x, 1, 1]),
        Args::Activate(_) | Args::Clamp(_) | Args::Convolution(_) | Args::ReadStreams(_) | Args::WriteStreams(_) => {
            job.by_fours()
        }
        Args::RmsNorm(_) | Args::LayerNorm(_) => job.pass(norm_threads, [x, y, 1]),
        Args::AddSlices(_) | Args::SelectScores(_) => job.pass(128, launch.grid),
        Args::DeltaDecode(_) => job.pass(4 * DELTA_HEAD, [value_heads, y, 1]),
        Args::DeltaPrepare(args) => {
            job.pass(128, [(2 * job.number("KEY_HEADS") + value_heads).div_ceil(4), args.segment.rows.div_ceil(8), 1])
        }
        Args::DeltaWalk(_) => job.pass(DELTA_HEAD, [4, value_heads, 1]),
        Args::DeltaFinish(args) => job.pass(256, [args.segment.rows, 1, 1]),
        Args::PromptRoute(args) => job.pass(256, [args.rows.div_ceil(8), 1, 1]).with([("ROUTED_ROWS", 8)]),
        Args::Upload(args) => job.pass(256, [args.count.div_ceil(4 * 256), 1, 1]),
        Args::WindowCopy(args) => job.pass(256, [args.from.page_bytes.div_ceil(16 * 256), y, 1]),
        Args::SelectBest(_) | Args::ReadAll(_) => job.pass(512, launch.grid),
        Args::AttendAllPrepare(_)
        | Args::Choose(_)
        | Args::Fetch(_)
        | Args::PromptJobs(_)
        | Args::Recall(_)
        | Args::Ring(_)
        | Args::Sift(_) => job.pass(256, launch.grid),
        other => return Err(Error::Device(format!("Vulkan has no kernel {}", <&str>::from(other.source())))),
    };
    Ok(vec![pass])
}
