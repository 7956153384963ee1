//! Routing, the routed and shared experts, and the sum of their results.

use super::Pass;
use super::project::{Projector, Target, Write, multiply};
use super::route::{Pick, Routing};
use crate::ffn::{Ffn, Form, Network};
use crate::forecast::{Forecast, Starts};
use crate::math::add_scaled;
use crate::memory::{Parts, Region};
use crate::product::{Input, Shape};
use crate::runner::shapes;
use crate::simd::with_simd;
use crate::{ExpertJob, Options};
use strata_experts::{Store, StoreOptions};
use strata_ops::experts::ExpertTable;
use strata_ops::{BatchKind, Experts, Matrix, Op, Program, Result, SharedExpert, exact};

/// Values of one row that a task sums the experts' results for.
const SUM_PIECE: usize = 512;

pub struct Mixture {
    pub store: Store,
    table: ExpertTable,
    ffn: Ffn,
    /// The router's logits of all rows, and then the shared expert's.
    logits: Region<f32>,
    /// For each row, the result of each pick and then of the shared expert.
    results: Region<f32>,
    picks: Vec<Pick>,
    /// For each expert, pairs of a row and the place of its result.
    takers: Vec<Vec<(usize, usize)>>,
}

/// The largest `size` of a program's expert operations.
fn largest(program: &Program, size: impl Fn(&Experts) -> usize) -> usize {
    program.ops().map(|op| if let Op::Experts(op) = op { size(op) } else { 0 }).max().unwrap_or(0)
}

fn logits_len(program: &Program, rows: usize) -> usize {
    rows * largest(program, |op| op.count() + 1)
}

fn results_len(program: &Program, rows: usize) -> usize {
    rows * largest(program, |op| places(op) * op.down.rows.len())
}

/// Results in a row.
fn places(op: &Experts) -> usize {
    op.router.used + usize::from(op.shared.is_some())
}

/// The router and the shared expert's weight, where they read the experts' own input.
pub fn scorers(op: &Experts) -> [Option<&Matrix>; 2] {
    let weight = op.shared.as_ref().and_then(|shared| shared.weight.as_ref());
    [(op.router.input == op.input).then_some(&op.router.matrix), weight]
}

impl Mixture {
    pub fn bytes(program: &Program, rows: usize) -> usize {
        let routed = largest(program, |op| Ffn::bytes(Shape::of(&op.down.matrix(0)), rows * op.router.used));
        let shared = |op: &Experts| op.shared.as_ref().map_or(0, |shared| Ffn::bytes(Shape::of(&shared.down), rows));
        let lists =
            rows * largest(program, |op| op.router.used * size_of::<Pick>() + op.count() * size_of::<(usize, usize)>());
        let floats = logits_len(program, rows) + results_len(program, rows);
        floats * size_of::<f32>() + routed + largest(program, shared) + lists
    }

    pub fn new(program: &Program, rows: usize, options: &Options) -> Result<Self> {
        let table = ExpertTable::new(program);
        let (ram_slots, threads, profile) = (options.ram_slots, options.threads, options.expert_profile.clone());
        Ok(Self {
            store: Store::open(&table, &StoreOptions { ram_slots, threads, profile, ..StoreOptions::default() })?,
            ffn: Ffn::default(),
            logits: Region::new(logits_len(program, rows))?,
            results: Region::new(results_len(program, rows))?,
            picks: Vec::new(),
            takers: vec![Vec::new(); table.per_layer],
            table,
        })
    }

    /// Gives the bytes of weights that it read.
    pub fn run(&mut self, pass: &Pass, op: &Experts, forecast: &Forecast, projector: &mut Projector) -> Result<usize> {
        let values = pass.read(op.input);
        let router = pass.weights.matrix(&op.router.matrix);
        if op.router.input != op.input {
            let target = Target::new(router, &mut self.logits, Write::Store(1.0));
            projector.run(pass.cores, &pass.read(op.router.input), &mut [target], Starts::NONE);
        }
        let input = projector.quantize(pass.cores, &values, pass.buffers.width(op.input));
        self.score(pass, op, input, &forecast.after_router);
        self.route(pass, op)?;
        let mut bytes = router.bytes.len();
        if let Some(shared) = &op.shared {
            bytes += self.run_shared(pass, op, shared, input);
        }
        bytes += self.run_routed(pass, op, input, &forecast.next)?;
        self.add_results(pass, op);
        Ok(bytes)
    }

    fn score(&mut self, pass: &Pass, op: &Experts, input: Input, then: &Starts) {
        let (logits, shared_logits) = self.logits.split_at_mut(pass.rows.len() * op.count());
        let target = |(matrix, out)| Some(Target::new(pass.weights.matrix(matrix?), out, Write::Store(1.0)));
        let mut targets: Vec<_> = scorers(op).into_iter().zip([logits, shared_logits]).filter_map(target).collect();
        multiply(pass.cores, input, pass.rows.len(), &mut targets, then);
    }

    fn route(&mut self, pass: &Pass, op: &Experts) -> Result<()> {
        let (rows, count, used, isa) = (pass.rows.len(), op.count(), op.router.used, pass.cores.isa);
        let (routing, logits) = (Routing::new(pass.weights, &op.router), &self.logits);
        self.picks.resize(rows * used, Pick::default());
        if let Some(chosen) = op.router.chosen {
            routing.name(&pass.read(chosen), &mut self.picks)?;
        }
        pass.cores.for_rows(&mut self.picks, used, |row, picks| {
            with_simd!(isa, |s| routing.pick(s, &logits[row * count..][..count], picks));
        });
        self.takers.iter_mut().for_each(Vec::clear);
        for (row, picks) in self.picks.chunks(op.router.used).enumerate() {
            for (place, pick) in picks.iter().enumerate() {
                self.takers[pick.expert].push((row, row * places(op) + place));
            }
        }
        Ok(())
    }

    fn run_routed(&mut self, pass: &Pass, op: &Experts, input: Input, then: &Starts) -> Result<usize> {
        let Self { store, table, ffn, results, takers, .. } = self;
        let index = table.layer_of(op);
        let layer = &table.layers[index];
        if pass.kind == BatchKind::Prompt {
            store.note_prompt(index, &takers.iter().map(|rows| rows.len() as u32).collect::<Vec<_>>())?;
        }
        let taken: Vec<_> = (0..takers.len()).filter(|&expert| !takers[expert].is_empty()).collect();
        let results = &mut results[..pass.rows.len() * places(op) * op.down.rows.len()];
        store.acquire(index, &taken, pass.kind, |ready| {
            let network = |at: usize| ExpertJob { weights: ready[at].1, rows: &takers[ready[at].0] }.network(layer);
            ffn.run(
                pass.cores,
                Form { shapes: shapes(layer), activation: op.activation, then },
                input,
                ready.len(),
                network,
                results,
            );
        })?;
        Ok(taken.len() * layer.bytes)
    }

    fn run_shared(&mut self, pass: &Pass, op: &Experts, shared: &SharedExpert, input: Input) -> usize {
        let weights = shared.matrices().map(|matrix| pass.weights.matrix(matrix).bytes).collect();
        let rows: Vec<_> = (0..pass.rows.len()).map(|row| (row, row * places(op) + op.router.used)).collect();
        let results = &mut self.results[..rows.len() * places(op) * op.down.rows.len()];
        let form =
            Form { shapes: shared.matrices().map(Shape::of).collect(), activation: op.activation, then: Starts::NONE };
        self.ffn.run(pass.cores, form, input, 1, |_| Network { weights, rows: &rows }, results);
        shared.matrices().map(Matrix::tiled_bytes).sum()
    }

    fn add_results(&self, pass: &Pass, op: &Experts) {
        let (rows, width, isa) = (pass.rows.len(), op.down.rows.len(), pass.cores.isa);
        let Self { logits, results, picks, .. } = self;
        let (pieces, mut stream) = (width.div_ceil(SUM_PIECE), pass.write(op.stream));
        let stream = Parts::new(&mut stream);
        pass.cores.pool.run(rows * pieces, &|task| {
            let (row, column) = (task / pieces, task % pieces * SUM_PIECE);
            let sum = &mut [0.0; SUM_PIECE][..SUM_PIECE.min(width - column)];
            let result = |place: usize| &results[(row * places(op) + place) * width + column..];
            with_simd!(isa, |s| {
                for (place, pick) in picks[row * op.router.used..][..op.router.used].iter().enumerate() {
                    add_scaled(s, sum, pick.weight, result(place));
                }
                if let Some(shared) = &op.shared {
                    let weight =
                        if shared.weight.is_some() { exact::sigmoid(logits[rows * op.count() + row]) } else { 1.0 };
                    add_scaled(s, sum, weight, result(op.router.used));
                }
                // SAFETY: each task has its own piece of a row.
                let stream = unsafe { stream.take(row * width + column, sum.len()) };
                if op.overwrite {
                    stream.fill(0.0);
                }
                add_scaled(s, stream, op.scale, sum);
            });
        });
    }
}
