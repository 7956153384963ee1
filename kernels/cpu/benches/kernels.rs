//! The kernels, at the shapes of Qwen3.6-35B-A3B unless a benchmark names another model.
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

/// The positions before the rows that select, and that attend to what they selected.
const LONG_HISTORY: usize = 32_768;

fn threads() -> usize {
    std::env::var("STRATA_BENCH_THREADS").map_or(1, |text| text.parse().expect("STRATA_BENCH_THREADS is a number"))
}

/// One operation, behind those that fill its inputs.
#[derive(Default)]
struct Draft {
    program: Program,
    ops: Vec<Op>,
}

impl Draft {
    fn input(&mut self, width: usize) -> Buffer {
        let table = tensor(&format!("input{}", self.ops.len()), &[width, PROMPT_ROWS], F32, 1.0);
        let out = self.program.local(width);
        self.ops.push(Op::Embed { table, scale: 1.0, replaceable: false, out });
        out
    }

    /// Attention over a new cache, with no norms and no gates.
    fn attend(&mut self, heads: usize, cache: CacheSpec) -> Attend {
        Attend {
            q: self.input(heads * cache.width),
            k: self.input(cache.heads * cache.width),
            v: self.input(cache.heads * cache.width),
            out: Some(self.program.local(heads * cache.width)),
            cache: self.program.add_cache(cache),
            mask: AttentionMask::All,
            heads,
            gated: false,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            rope: rope(),
            decoupled: None,
            scale: (cache.width as f32).sqrt().recip(),
            sinks: None,
        }
    }

    /// A cache of the means of four positions.
    fn pooled(&mut self, width: usize, holds: Holds) -> Cache {
        let cache = self.program.add_cache(CacheSpec { heads: 1, width, holds, cells: Cells::Pooled(4) });
        let (values, ring) = (self.input(width), self.program.add_ring(RingSpec { width, reach: 3 }));
        let op = Pool { values, value_norm: None, scores: None, norm: None, rope: rope(), cache, ring };
        self.ops.push(Op::Pool(Box::new(op)));
        cache
    }

    /// The choice of 512 cells of a new index.
    fn select(&mut self, heads: usize) -> Select {
        let (q, cache, out) = (self.input(heads * 128), self.pooled(128, Holds::Index), self.program.stream(512));
        Select { q, q_norm: None, rope: rope(), weights: None, cache, out }
    }

    /// Loads the operation, and fills the caches of the positions before `position`.
    fn open(mut self, op: Op, kv: KvFormat, position: usize) -> Loaded {
        self.ops.push(op);
        let filling = self.ops.iter().filter_map(|op| match op {
            Op::Attend(op) => Some(Op::Attend(Box::new(Attend { out: None, ..*op.clone() }))),
            Op::Select(_) => None,
            op => Some(op.clone()),
        });
        let [filling, stage] = [filling.collect(), self.ops]
            .map(|ops| self.program.add_stage(Stage { layers: vec![ops], head: None, prompts: true }));
        let (context, chunk) = (position + PROMPT_ROWS, PROMPT_ROWS);
        let kv_pages = context / PAGE_CELLS;
        let limits = Limits { sequences: 1, context, kv, kv_pages, chunk, span: chunk, decode_rows: MAX_WINDOW };
        let options = Options {
            threads: threads(),
            isa: Isa::detect().unwrap(),
            ram_slots: 0,
            kv_whole: false,
            expert_profile: None,
        };
        let backend = strata_cpu::open(&self.program, &limits, &options).unwrap();
        let mut loaded = Loaded { backend, stage: filling, position: 0 };
        while loaded.position < position {
            loaded.time(PROMPT_ROWS, 1);
            loaded.position += PROMPT_ROWS;
        }
        Loaded { stage, ..loaded }
    }
}

fn rope() -> Rope {
    let frequencies = (0..32).map(|pair| 1e7f64.powf(f64::from(pair) / -32.0)).collect();
    Rope { pairing: Pairing::Halves, offset: 0, frequencies, positions: None }
}

struct Loaded {
    backend: Box<dyn Backend>,
    stage: StageId,
    position: usize,
}

impl Loaded {
    /// Runs a batch some times, and gives the time of the last operation alone.
    fn time(&mut self, rows: usize, times: u64) -> std::time::Duration {
        let kind = if rows > MAX_WINDOW { BatchKind::Prompt } else { BatchKind::Decode };
        let tokens: Vec<_> = (0..rows as u32).collect();
        let segments = &[Segment { slot: 0, position: self.position, rows, tentative: 0 }];
        let batch = Batch { kind, segments, tokens: &tokens, feed: None };
        self.backend.profile(true).unwrap();
        (0..times).for_each(|_| self.backend.run(self.stage, &batch).unwrap());
        self.backend.profile(false).unwrap().last().unwrap().time
    }
}

/// Times an operation for one row, a window and a prompt. `work` is its multiply-adds in one row.
fn bench(criterion: &mut Criterion, name: &str, work: usize, load: impl FnOnce() -> Loaded) {
    let (mut group, mut loaded) = (criterion.benchmark_group(name), LazyCell::new(load));
    for rows in [1, 4, PROMPT_ROWS] {
        group.throughput(Throughput::Elements((rows * work) as u64));
        group.bench_function(rows.to_string(), |bencher| bencher.iter_custom(|times| loaded.time(rows, times)));
    }
}

/// The matrix fits the caches, so this times the arithmetic.
fn products(criterion: &mut Criterion) {
    let outputs = 512 * threads();
    for &ty in WeightType::ALL {
        bench(criterion, &format!("product/{ty}"), WIDTH * outputs, || {
            let mut draft = Draft::default();
            let parts = vec![(tensor("matrix", &[WIDTH, outputs], ty, 0.02).into(), draft.program.local(outputs))];
            let input = draft.input(WIDTH);
            draft.open(Op::Project { input, parts }, KvFormat::F16, 0)
        });
    }
}

fn attention(criterion: &mut Criterion) {
    let shapes = KvFormat::ALL.map(|kv| (kv, 2, 256)).into_iter().chain([(KvFormat::F16, 8, 64)]);
    for (kv, kv_heads, width) in shapes {
        let heads = 16;
        bench(criterion, &format!("attend/{kv}/{kv_heads}x{width}"), 2 * heads * width * HISTORY, || {
            let mut draft = Draft::default();
            let q = draft.input(2 * heads * width);
            let op = Attend { q, gated: true, ..draft.attend(heads, CacheSpec::full(kv_heads, width)) };
            draft.open(Op::Attend(Box::new(op)), kv, HISTORY)
        });
    }
}

fn sparse_attention(criterion: &mut Criterion) {
    let latent = CacheSpec { holds: Holds::Keys, ..CacheSpec::full(1, 512) };
    // Each model's query heads, its cache, its index's heads, and the cells that a row sees.
    let models = [
        ("qwen4exp", 24, CacheSpec::full(2, 256), 4, 2048),
        ("glm5-next", 64, latent, 32, 2048),
        ("deepseek4", 64, CacheSpec { cells: Cells::Window(128), ..latent }, 64, 640),
    ];
    for (model, heads, cache, index_heads, seen) in models {
        bench(criterion, &format!("select/{model}"), index_heads * 128 * LONG_HISTORY / 4, || {
            let mut draft = Draft::default();
            let op = draft.select(index_heads);
            draft.open(Op::Select(Box::new(op)), KvFormat::F16, LONG_HISTORY)
        });
        bench(criterion, &format!("attend/{model}"), 2 * heads * cache.width * seen, || {
            let mut draft = Draft::default();
            let select = draft.select(index_heads);
            let mask = match cache.cells {
                Cells::Every => AttentionMask::Blocks { selection: select.out, size: 4 },
                _ => AttentionMask::WithPooled {
                    cache: draft.pooled(cache.width, Holds::Keys),
                    selection: Some(select.out),
                },
            };
            draft.ops.push(Op::Select(Box::new(select)));
            let op = Attend { mask, ..draft.attend(heads, cache) };
            draft.open(Op::Attend(Box::new(op)), KvFormat::F16, LONG_HISTORY)
        });
    }
}

fn delta_rule(criterion: &mut Criterion) {
    let by_head = StateSpec { key_heads: 16, value_heads: 32, decays: Decays::ByHead };
    let by_key = StateSpec { key_heads: 64, value_heads: 64, decays: Decays::ByKey };
    for (name, spec) in [("delta_rule", by_head), ("delta_rule/glm5-next", by_key)] {
        let (heads, values) = (spec.value_heads, spec.value_heads * DELTA_HEAD);
        let decays = heads * spec.decays.count();
        bench(criterion, name, 4 * values * DELTA_HEAD, || {
            let mut draft = Draft::default();
            let op = DeltaRule {
                qkv: vec![draft.input(spec.channels())],
                z: draft.input(values),
                alpha: draft.input(decays),
                out: draft.program.local(values),
                state: draft.program.add_state(spec),
                conv: vec![tensor("conv", &[DELTA_TAPS, spec.channels()], F32, 0.5)],
                a: tensor("a", &[heads], F32, 0.01),
                dt_bias: tensor("dt_bias", &[decays], F32, 1.0),
                decay: Decay::Softplus,
                update: Update::Delta {
                    beta: draft.input(heads),
                    eps: 1e-6,
                    norm: Norm { weight: Some(tensor("norm", &[DELTA_HEAD], F32, 1.0)), eps: 1e-6 },
                },
                gate: Gate::Silu,
                order: HeadOrder::Tiled,
            };
            draft.open(Op::DeltaRule(Box::new(op)), KvFormat::F16, 0)
        });
    }
}

/// Experts of one row, as a GPU's misses are. They take turns among more copies than the caches hold.
fn misses(criterion: &mut Criterion) {
    const COPIES: usize = 256;
    let (layer, expert) = expert([Q4_K, Q4_K, Q5_K], WIDTH, 512);
    let slots = LazyCell::new(|| {
        let mut slots = memmap2::MmapMut::map_anon(COPIES * layer.bytes).unwrap();
        strata_system::prefer_huge_pages(&slots);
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
    for benches in [products, attention, sparse_attention, delta_rule, misses] {
        benches(&mut criterion);
    }
    criterion.final_summary();
}
