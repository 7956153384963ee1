//! How much of a model is judged within a budget. It is estimated from the shapes, so it is the same in every run.

use strata_ops::{Cells, DELTA_HEAD, Matrix, Op, Program, StageId};

/// The most rows that the interpreter takes at once.
pub const ROWS: usize = 128;

/// The most rows of logits that are held at once.
pub const HEAD_ROWS: usize = 32;

/// What one core takes for a multiply-add of a product, for one of any other operation, and to expand a weight.
const PRODUCT_SECONDS: f64 = 0.15e-9;
const OTHER_SECONDS: f64 = 0.5e-9;
const WEIGHT_SECONDS: f64 = 3e-9;

/// What the naive operations may spend.
#[derive(Clone, Debug)]
pub struct Budget {
    lengths: Vec<usize>,
    core_seconds: f64,
    bytes: f64,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    seconds: f64,
    bytes: f64,
}

impl Cost {
    fn plus(self, times: f64, other: Self) -> Self {
        Self { seconds: self.seconds + times * other.seconds, bytes: self.bytes + times * other.bytes }
    }
}

impl Budget {
    /// About this time on all cores and this RAM, for sequences of these lengths.
    pub fn new(lengths: Vec<usize>, seconds: f64, bytes: f64) -> Self {
        Self { lengths, core_seconds: seconds * rayon::current_num_threads() as f64, bytes }
    }

    fn affords(&self, cost: Cost) -> bool {
        cost.seconds <= self.core_seconds && cost.bytes <= self.bytes
    }

    fn rows(&self) -> f64 {
        self.lengths.iter().sum::<usize>() as f64
    }

    /// A product with `count` matrices of one size, of which a row takes `used`, in batches of this many rows.
    fn product(&self, matrix: &Matrix, [count, used]: [usize; 2], batch: usize) -> f64 {
        let batches: usize = self.lengths.iter().map(|length| length.div_ceil(batch) + 1).sum();
        let expanded = (batches as f64 * count as f64).min(self.rows() * used as f64);
        let weights = (matrix.rows.len() * matrix.tensor.columns()) as f64;
        weights * (self.rows() * used as f64 * PRODUCT_SECONDS + expanded * WEIGHT_SECONDS)
    }

    /// One interpreter's run of an operation.
    fn operation(&self, program: &Program, op: &Op) -> Cost {
        let longest = self.lengths.iter().copied().max().unwrap_or(0);
        let mut seconds: f64 = op.matrices().into_iter().map(|matrix| self.product(matrix, [1, 1], ROWS)).sum();
        let (terms, values) = match op {
            Op::Experts(op) => {
                seconds +=
                    op.stacks().map(|it| self.product(&it.matrix(0), [op.count(), op.router.used], ROWS)).sum::<f64>();
                (0, 0)
            }
            Op::Attend(op) => {
                let cache = program[op.cache];
                let (seen, held) = match cache.cells {
                    Cells::Window(size) => (longest.min(2 * size), longest),
                    _ => (longest, longest / 2),
                };
                (seen * op.heads * cache.width, 2 * held * cache.heads * cache.width)
            }
            Op::Select(op) => (longest / program[op.cache].group() * program[op.q].width, 0),
            Op::DeltaRule(op) => {
                let state = program[op.state].value_heads * DELTA_HEAD * DELTA_HEAD;
                (4 * state, state)
            }
            Op::Pool(op) => (0, longest * program[op.ring].width),
            Op::Convolve(op) => (0, longest * program[op.ring].width),
            _ => (0, 0),
        };
        Cost { seconds: seconds + self.rows() * terms as f64 * OTHER_SECONDS, bytes: 8.0 * values as f64 }
    }

    fn layer(&self, program: &Program, layer: &[Op]) -> Cost {
        layer.iter().fold(Cost::default(), |sum, op| sum.plus(1.0, self.operation(program, op)))
    }

    /// One interpreter's buffers and head.
    fn base(&self, program: &Program, stage: StageId) -> Cost {
        let head = program[stage].head.iter().map(|head| &head.matrix);
        let values = ROWS * program.buffers.iter().map(|buffer| buffer.width).sum::<usize>()
            + 2 * HEAD_ROWS * head.clone().map(|matrix| matrix.rows.len()).sum::<usize>();
        Cost { seconds: head.map(|matrix| self.product(matrix, [1, 1], HEAD_ROWS)).sum(), bytes: 8.0 * values as f64 }
    }

    fn run(&self, program: &Program, stage: StageId) -> Cost {
        let layers = program[stage].layers.iter();
        layers.fold(self.base(program, stage), |sum, layer| sum.plus(1.0, self.layer(program, layer)))
    }
}

/// Whether the truth alone can be computed.
pub fn affords_one_run(program: &Program, stage: StageId, budget: &Budget) -> bool {
    budget.affords(budget.run(program, stage))
}

/// What is judged.
pub struct Coverage {
    /// For each layer, whether its operations are.
    pub layers: Vec<bool>,
    /// Whether the whole program is run too. If not, the head is judged on some rows of each batch.
    pub whole: bool,
}

impl Coverage {
    /// An operation is run twice to judge it, and the whole program twice more.
    pub fn new(program: &Program, stage: StageId, budget: &Budget) -> Self {
        let layers = &program[stage].layers;
        if budget.affords(Cost::default().plus(4.0, budget.run(program, stage))) {
            return Self { layers: vec![true; layers.len()], whole: true };
        }
        let base = budget.base(program, stage);
        let mut spent = Cost { seconds: 2.0 * base.seconds * HEAD_ROWS as f64 / ROWS as f64, bytes: 2.0 * base.bytes };
        let mut chosen = vec![false; layers.len()];
        for (turn, layer) in in_turns(layers) {
            spent = spent.plus(2.0, budget.layer(program, &layers[layer]));
            // Whatever it costs, one layer of each kind is judged, or some kernel would not be.
            if turn > 0 && !budget.affords(spent) {
                break;
            }
            chosen[layer] = true;
        }
        Self { layers: chosen, whole: false }
    }
}

/// What tells apart layers that take different kernels.
fn kind(layer: &[Op]) -> String {
    let describe = |op: &Op| {
        let types: Vec<_> = op.matrices().iter().map(|matrix| (matrix.tensor.ty, matrix.rows.len())).collect();
        let more = match op {
            Op::Experts(op) => format!("{:?}", op.stacks().map(|stack| stack.tensor.ty).collect::<Vec<_>>()),
            Op::Attend(op) => format!("{:?}", std::mem::discriminant(&op.mask)),
            _ => String::new(),
        };
        format!("{} {types:?} {more}", op.name())
    };
    layer.iter().map(describe).collect()
}

/// All layers, each with its turn. A turn has a layer of each kind, and the turns spread over the depth.
fn in_turns(layers: &[Vec<Op>]) -> Vec<(usize, usize)> {
    let kinds: Vec<String> = layers.iter().map(|layer| kind(layer)).collect();
    let mut turns: Vec<(usize, usize)> = Vec::new();
    for first in (0..layers.len()).filter(|&layer| !kinds[..layer].contains(&kinds[layer])) {
        let mut alike: Vec<_> =
            (0..layers.len()).rev().filter(|&layer| kinds[layer] == kinds[first]).enumerate().collect();
        alike.sort_by_key(|(place, _)| place.reverse_bits());
        turns.extend(alike.into_iter().map(|(_, layer)| layer).enumerate());
    }
    turns.sort();
    turns
}
