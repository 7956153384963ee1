//! The kernels, as their contracts say and with no care for speed. What one passes to the next is its own business.

mod attention;
mod call;
mod delta;
mod experts;
mod products;
mod routing;
mod rows;

use crate::machine::Machine;
use call::Call;
use std::cell::Cell;
use std::time::{Duration, Instant};
use strata_cpu::{ExpertRunner, Isa};
use strata_gpu::kernel::{Args, Constant, Launch, Source};
use strata_ops::kv::Encoding;

/// Whether there is a form of a launch's kernel.
pub fn has(launch: &Launch) -> bool {
    use Source::*;
    let lacking = [AttendAll, AttendAllPrepare, AttentionGather, Clamp, Convolution, LayerNorm];
    let more = [Pool, ReadStreams, Recall, SelectBest, SelectQueries, SelectScores, WindowCopy, WriteStreams];
    let is_beyond = |constant: (_, &Constant)| match constant {
        (_, Constant::Encoding(encoding)) => *encoding != Encoding::F16,
        (_, Constant::Weights(weights)) => weights.affine,
        (_, Constant::Parts(parts)) => {
            parts.iter().flatten().any(|it| matches!(it, Constant::Weights(it) if it.affine))
        }
        ("ACTIVATION", value) => *value != Constant::Name("SILU"),
        ("LIMIT", _) => true,
        ("RENORMALIZED", value) => *value == Constant::Flag(false),
        ("EXPERT_GROUPS", value) => *value != Constant::Int(1),
        (name, value) => ["BY_KEY", "GROUPED"].contains(&name) && *value == Constant::Flag(true),
    };
    !lacking.iter().chain(&more).any(|&source| source == launch.kernel.source)
        && !launch.kernel.constants.iter().any(is_beyond)
}

/// What runs the kernels of one queue.
pub struct Processor<'a> {
    machine: &'a Machine,
    start: Instant,
    runner: ExpertRunner,
    /// The CPU's kernel computes an expert whole, so the first product waits for the second.
    first_product: Option<Launch>,
}

impl<'a> Processor<'a> {
    pub fn new(machine: &'a Machine) -> Self {
        let runner = ExpertRunner::new(1, Isa::detect().expect("the CPU has kernels"));
        Self { machine, start: Instant::now(), runner, first_product: None }
    }

    /// Runs a kernel, and says how long it would have waited in vain, or for PCIe.
    pub fn run(&mut self, launch: &Launch) -> Duration {
        let call =
            &Call { launch, memory: &self.machine.memory.view(), machine: self.machine, waited: Cell::default() };
        match &launch.args {
            Args::Stamp(args) => call.memory.write(args.time, &[self.start.elapsed().as_nanos() as u64]),
            Args::ReadAll(args) => _ = call.memory.pointer::<u128>(args.from, args.count as usize),
            Args::Upload(args) => rows::upload(call, args),
            Args::Activate(args) => rows::activate(call, args),
            Args::RmsNorm(args) => rows::rms_norm(call, args),
            Args::Ring(args) => rows::ring(call, args),
            Args::Choose(args) => rows::choose(call, args),
            Args::Sift(args) => rows::sift(call, args),
            Args::Project(args) => products::project(call, args),
            Args::NormedProject(args) => products::normed_project(call, args),
            Args::Matmul(args) => products::matmul(call, args),
            Args::AddSlices(args) => products::add_slices(call, args),
            Args::AttentionStore(args) => attention::store(call, args),
            Args::AttentionDecode(args) => attention::decode(call, args),
            Args::AttentionMerge(args) => attention::merge(call, args),
            Args::AttentionPrompt(args) => attention::prompt(call, args),
            Args::DeltaDecode(args) => delta::decode(call, args),
            Args::DeltaWalk(args) => delta::walk(call, args),
            Args::DeltaPrepare(_) | Args::DeltaFinish(_) => {}
            Args::Route(args) => routing::route(call, args),
            Args::Fetch(args) => routing::fetch(call, args),
            Args::PromptRoute(args) => routing::prompt_route(call, args),
            Args::PromptJobs(args) => routing::prompt_jobs(call, args),
            Args::ExpertUp(_) => self.first_product = Some(launch.clone()),
            Args::ExpertDown(args) => {
                let first = self.first_product.take().expect("the first product has run");
                experts::compute(
                    call,
                    args,
                    &Call { launch: &first, waited: Cell::default(), ..*call },
                    &mut self.runner,
                );
            }
            _ => unreachable!("it was refused when it was loaded"),
        }
        call.waited.get()
    }
}
