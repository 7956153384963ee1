//! The kernels, at the shapes of Qwen3.6-35B-A3B.
//!
//! `STRATA_CPU_ISA` chooses the instruction set, and `STRATA_BENCH_THREADS` the threads: one unless it is set.

#[path = "../tests/runner/seeded.rs"]
mod seeded;

use criterion::{Criterion, Throughput};
use seeded::{expert, tensor};
use std::cell::LazyCell;
use strata_cpu::{ExpertJob, ExpertRunner, Isa, Options};
use strata_gguf::Rng;
use strata_gguf::WeightType::{self, F32, Q4_K, Q5_K};
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;

const WIDTH: usize = 2048;
const PROMPT_ROWS: usize = 128;

/// The cells before the rows that attend.
const HISTORY: usize = 2048;

fn threads() -> usize {
    std::env::var("STRATA_BENCH_THREADS").map_or(1, |text| text.parse().expect("STRATA_BENCH_THREADS is a number"))
}

/// One operation, behind embeddings that fill its inputs.
#[derive(Default)]
struct Draft {
    program: Program,
    ops: Vec<Op>,
}

impl Draft {
    fn input(&mut self, width: usize) -> Buffer {
        let table = tensor(&format!("input{}", self.ops.len()), &[width, PROMPT_ROWS], F32, 1.0);
        let out = self.program.local(width);
        self.ops.push(Op::Embed { table, scale: 1.0, out });
        out
    }

    fn open(mut self, op: Op, kv: KvFormat) -> Loaded {
        self.ops.push(op);
        let stage = self.program.add_stage(Stage { layers: vec![self.ops], head: None, prompts: true });
        let (context, chunk) = (HISTORY + PROMPT_ROWS, PROMPT_ROWS);
        let kv_pages = context / PAGE_CELLS;
        let limits = Limits { sequences: 1, context, kv, kv_pages, chunk, span: chunk, decode_rows: MAX_WINDOW };
        let options = Options {
            threads: threads(),
            isa: Isa::detect().unwrap(),
            ram_slots: 0,
            kv_whole: false,
            expert_profile: None,
        };
        Loaded { backend: strata_cpu::open(&self.program, &limits, &options).unwrap(), stage }
    }
}

struct Loaded {
    backend: Box<dyn Backend>,
    stage: StageId,
}

impl Loaded {
    /// Runs a batch some times, and gives the time of the operation alone.
    fn time(&mut self, position: usize, rows: usize, times: u64) -> std::time::Duration {
        let kind = if rows > MAX_WINDOW { BatchKind::Prompt } else { BatchKind::Decode };
        let tokens: Vec<_> = (0..rows as u32).collect();
        let batch =
            Batch { kind, segments: &[Segment { slot: 0, position, rows, tentative: 0 }], tokens: &tokens, feed: None };
        self.backend.profile(true).unwrap();
        (0..times).for_each(|_| self.backend.run(self.stage, &batch).unwrap());
        self.backend.profile(false).unwrap().iter().filter(|op| op.name != "embed").map(|op| op.time).sum()
    }
}

/// Times an operation for one row, a window and a prompt. `work` is its multiply-adds in one row.
fn bench(criterion: &mut Criterion, name: &str, position: usize, work: usize, load: impl FnOnce() -> Loaded) {
    let (mut group, mut loaded) = (criterion.benchmark_group(name), LazyCell::new(load));
    for rows in [1, 4, PROMPT_ROWS] {
        group.throughput(Throughput::Elements((rows * work) as u64));
        group.bench_function(rows.to_string(), |bencher| {
            bencher.iter_custom(|times| loaded.time(position, rows, times))
        });
    }
}

/// The matrix fits the caches, so this times the arithmetic.
fn products(criterion: &mut Criterion) {
    let outputs = 512 * threads();
    for &ty in WeightType::ALL {
        bench(criterion, &format!("product/{ty}"), 0, WIDTH * outputs, || {
            let mut draft = Draft::default();
            let parts = vec![(tensor("matrix", &[WIDTH, outputs], ty, 0.02).into(), draft.program.local(outputs))];
            let input = draft.input(WIDTH);
            draft.open(Op::Project { input, parts }, KvFormat::F16)
        });
    }
}

fn attention(criterion: &mut Criterion) {
    let shapes = KvFormat::ALL.map(|kv| (kv, 2, 256)).into_iter().chain([(KvFormat::F16, 8, 64)]);
    for (kv, kv_heads, width) in shapes {
        let heads = 16;
        bench(criterion, &format!("attend/{kv}/{kv_heads}x{width}"), HISTORY, 2 * heads * width * HISTORY, || {
            let mut draft = Draft::default();
            let frequencies = (0..32).map(|pair| 1e7f64.powf(f64::from(pair) / -32.0)).collect();
            let op = Attend {
                q: draft.input(2 * heads * width),
                k: draft.input(kv_heads * width),
                v: draft.input(kv_heads * width),
                out: Some(draft.program.local(heads * width)),
                cache: draft.program.add_cache(CacheSpec::full(kv_heads, width)),
                sight: Sight::All,
                heads,
                gated: true,
                q_norm: None,
                k_norm: None,
                v_norm: None,
                sinks: None,
                rope: Rope { pairing: Pairing::Halves, offset: 0, frequencies },
                scale: (width as f32).sqrt().recip(),
            };
            let mut loaded = draft.open(Op::Attend(Box::new(op)), kv);
            (0..HISTORY).step_by(PROMPT_ROWS).for_each(|position| _ = loaded.time(position, PROMPT_ROWS, 1));
            loaded
        });
    }
}

fn delta_rule(criterion: &mut Criterion) {
    let spec = StateSpec { key_heads: 16, value_heads: 32, decays_by_key: false };
    let (heads, values) = (spec.value_heads, spec.value_heads * DELTA_HEAD);
    bench(criterion, "delta_rule", 0, 4 * values * DELTA_HEAD, || {
        let mut draft = Draft::default();
        let op = DeltaRule {
            qkv: vec![draft.input(spec.channels())],
            z: draft.input(values),
            alpha: draft.input(heads),
            beta: draft.input(heads),
            out: draft.program.local(values),
            state: draft.program.add_state(spec),
            conv: vec![tensor("conv", &[DELTA_TAPS, spec.channels()], F32, 0.5)],
            a: tensor("a", &[heads], F32, 0.01),
            dt_bias: tensor("dt_bias", &[heads], F32, 1.0),
            decay: Decay::Softplus,
            eps: 1e-6,
            norm: Norm { weight: Some(tensor("norm", &[DELTA_HEAD], F32, 1.0)), eps: 1e-6 },
            gate: Gate::Silu,
        };
        draft.open(Op::DeltaRule(Box::new(op)), KvFormat::F16)
    });
}

/// Experts of one row, as a GPU's misses are. They take turns among more copies than the caches hold.
fn misses(criterion: &mut Criterion) {
    const COPIES: usize = 256;
    let (layer, expert) = expert([Q4_K, Q4_K, Q5_K], WIDTH, 512);
    let slots = LazyCell::new(|| {
        let mut slots = memmap2::MmapMut::map_anon(COPIES * layer.bytes).unwrap();
        #[cfg(target_os = "linux")]
        slots.advise(memmap2::Advice::HugePage).ok();
        slots.chunks_mut(layer.bytes).for_each(|slot| slot.copy_from_slice(&expert));
        slots
    });
    let (mut runner, mut rng) = (ExpertRunner::new(threads(), Isa::detect().unwrap()), Rng::new(0));
    let input: Vec<_> = (0..WIDTH).map(|_| rng.normal()).collect();
    let (mut group, mut turns) = (criterion.benchmark_group("misses"), (0..COPIES).cycle());
    for count in [1, 2, 8] {
        let (rows, mut outputs): (Vec<_>, _) = ((0..count).map(|job| [(0, job)]).collect(), vec![0.0; count * WIDTH]);
        group.throughput(Throughput::Bytes((count * layer.bytes) as u64));
        group.bench_function(count.to_string(), |bencher| {
            let slots = &*slots;
            bencher.iter(|| {
                let jobs = rows
                    .iter()
                    .zip(&mut turns)
                    .map(|(rows, turn)| ExpertJob { weights: &slots[turn * layer.bytes..], rows });
                runner.run(&layer, Activation::Silu, &input, &jobs.collect::<Vec<_>>(), &mut outputs);
            });
        });
    }
}

fn main() {
    let second = std::time::Duration::from_secs(1);
    let mut criterion =
        Criterion::default().warm_up_time(second / 5).measurement_time(second).sample_size(20).configure_from_args();
    for benches in [products, attention, delta_rule, misses] {
        benches(&mut criterion);
    }
    criterion.final_summary();
}
