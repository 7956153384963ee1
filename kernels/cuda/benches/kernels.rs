//! Times the kernels on the GPU, by its own clock: `cargo bench -p strata-cuda -- product/Q4_K`.
//!
//! A single matrix or cache may stay in L2, so these compare one version of a kernel with another. They do not predict
//! a model's speed.

#[path = "../tests/programs/mod.rs"]
mod programs;

use criterion::{Criterion, Throughput};
use programs::masks::Layer;
use std::time::Duration;
use strata_cuda::KernelCache;
use strata_gguf::WeightType;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{KvFormat, PageLayout};
use strata_ops::{Backend, Batch, BatchKind, Limits, Program, Segment, Stage, StageId};

const SHAPES: [(BatchKind, usize); 3] = [(BatchKind::Decode, 1), (BatchKind::Decode, 8), (BatchKind::Prompt, 4096)];

struct Subject {
    backend: Box<dyn Backend>,
    stage: StageId,
}

impl Subject {
    /// Opens a program, and fills a sequence up to `position`.
    fn open((mut program, limits): (Program, Limits), position: usize) -> Self {
        let only: Stage = program.stages.remove(0);
        let stage = program.add_stage(only);
        let device = strata_cuda::open(0, KernelCache::On).unwrap();
        let footprint = strata_gpu::footprint(&program, &limits, device.gpu());
        let (experts, page) = (ExpertTable::new(&program), PageLayout::new(&program, limits.kv).bytes);
        let arena = footprint.workspace + experts.bytes_of(experts.total()) + limits.kv_pages * page;
        let options = strata_gpu::Options::resident(arena, 4, strata_cpu::Isa::detect().unwrap());
        let mut subject = Self { backend: strata_gpu::open(&device, &program, &limits, &options).unwrap(), stage };
        (0..position).step_by(limits.span).for_each(|at| subject.run(BatchKind::Prompt, at, limits.span));
        subject
    }

    fn run(&mut self, kind: BatchKind, position: usize, rows: usize) {
        let tokens: Vec<_> = (0..programs::TOKENS).cycle().take(rows).collect();
        let segments = [Segment { slot: 0, position, rows, tentative: 0 }];
        self.backend.run(self.stage, &Batch { kind, segments: &segments, tokens: &tokens, feed: None }).unwrap();
    }

    /// The time that the kernels whose names start so take in some runs.
    fn time(&mut self, name: &str, (kind, rows): (BatchKind, usize), position: usize, runs: u64) -> Duration {
        self.backend.profile(true).unwrap();
        (0..runs).for_each(|_| self.run(kind, position, rows));
        self.backend.profile(false).unwrap().iter().filter(|op| op.name.starts_with(name)).map(|op| op.time).sum()
    }
}

fn bench(criterion: &mut Criterion, group: &str, name: &str, position: usize, program: impl Fn() -> (Program, Limits)) {
    bench_shapes(criterion, group, name, position, &SHAPES, program);
}

fn bench_shapes(
    criterion: &mut Criterion,
    group: &str,
    name: &str,
    position: usize,
    shapes: &[(BatchKind, usize)],
    program: impl Fn() -> (Program, Limits),
) {
    let (mut group, mut subject) = (criterion.benchmark_group(group), None);
    for shape @ (kind, rows) in shapes.iter().copied() {
        group.throughput(Throughput::Elements(rows as u64)).bench_function(format!("{kind:?}/{rows}"), |bencher| {
            let subject = subject.get_or_insert_with(|| Subject::open(program(), position));
            bencher.iter_custom(|runs| subject.time(name, shape, position, runs));
        });
    }
    programs::remove_files();
}

fn main() {
    if let Err(why) = strata_cuda::open(0, KernelCache::On) {
        return eprintln!("skipped: {why}");
    }
    let (warm_up, measured) = (Duration::from_millis(10), Duration::from_millis(50));
    let criterion = Criterion::default().sample_size(10).warm_up_time(warm_up).measurement_time(measured);
    let mut criterion = criterion.configure_from_args();
    for &ty in WeightType::ALL {
        bench(&mut criterion, &format!("product/{ty}"), "project", 0, || programs::product(ty, 8192));
    }
    for kv in KvFormat::ALL {
        bench(&mut criterion, &format!("attention/{kv}"), "attention", 32_768, || programs::attention(kv));
    }
    for layer in Layer::ALL {
        bench(&mut criterion, &format!("attention/{layer:?}"), "attention", 32_768, || layer.program(KvFormat::F16));
    }
    for layer in [Layer::DeepSeek, Layer::FlashNext] {
        bench(&mut criterion, &format!("select/{layer:?}"), "select", 32_768, || layer.program(KvFormat::F16));
    }
    let patches = [(BatchKind::Prompt, 4096)];
    bench_shapes(&mut criterion, "attention/all", "attend_all", 0, &patches, programs::encoder::encoder);
    bench(&mut criterion, "delta_rule", "delta", 0, programs::every_operation);
    bench(&mut criterion, "experts", "expert", 0, programs::every_operation);
    bench(&mut criterion, "experts/narrow", "expert", 0, programs::families::variants);
    bench(&mut criterion, "delta_rule/by_key", "delta", 0, programs::families::decay_by_key);
    bench(&mut criterion, "delta_rule/mamba", "delta", 0, programs::families::mamba);
    bench(&mut criterion, "product/sliced", "project_slices", 0, programs::families::gated_streams);
    criterion.final_summary();
}
