//! Products of whole matrices that share an input.

use crate::Cores;
use crate::deal::{Deal, Turn};
use crate::forecast::Starts;
use crate::math::add_scaled;
use crate::memory::{Parts, Region};
use crate::prefetch::Expected;
use crate::product::{Group, Input, MAX_ROWS, Rows, STREAMS, Streams, Tiled, quantize};
use crate::simd::{Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::exact::GROUP;
use strata_ops::{Op, Program, Result};

/// The least weights that are worth another thread.
const LEAST_BYTES: usize = 16 << 10;

/// The least tiles for each thread at which they are read in several streams. With fewer, the shares would be too coarse.
const STREAMED_TILES: usize = 2 * STREAMS;

/// What becomes of a product, times a factor.
#[derive(Clone, Copy)]
pub enum Write {
    Store(f32),
    Add(f32),
}

/// A matrix, and the rows that take its results.
pub struct Target<'a> {
    matrix: Tiled<'a>,
    out: Parts<'a, f32>,
    write: Write,
    /// The matrix's rows are cut into this many groups. Each takes one of so many consecutive rows of the input.
    groups: usize,
}

impl<'a> Target<'a> {
    pub fn new(matrix: Tiled<'a>, out: &'a mut [f32], write: Write) -> Self {
        Self { matrix, out: Parts::new(out), write, groups: 1 }
    }

    pub fn in_groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The tiles of a group, in `count` streams.
    fn streams(&self, group: usize, count: usize) -> Streams {
        let each = self.matrix.shape.tiles() / self.groups;
        Streams::new(group * each..(group + 1) * each, count)
    }

    fn steps(&self, streams: usize) -> usize {
        self.groups * self.streams(0, streams).steps
    }

    /// Takes one step, of those of all groups.
    ///
    /// # Safety
    /// No other thread may have this step with any of these rows.
    unsafe fn compute(&self, cores: &Cores, streams: usize, turn: &Turn, input: Input, rows: Range<usize>) {
        let width = self.matrix.shape.rows;
        let take = |tile: usize, lines: &[Line]| {
            let (column, len) = (tile * WIDTH, WIDTH.min(width - tile * WIDTH));
            with_simd!(cores.isa, |s| for (row, line) in rows.clone().zip(lines) {
                // SAFETY: the caller has this tile of this row alone.
                write(s, self.write, line, unsafe { self.out.take(row * width + column, len) });
            });
        };
        let (group, turn) = turn.split(self.streams(0, streams).steps);
        let listed: Vec<_>;
        let rows = if self.groups == 1 {
            Rows::Consecutive(rows.clone())
        } else {
            listed = rows.clone().map(|row| (row * self.groups + group, row)).collect();
            Rows::Listed(&listed)
        };
        self.matrix.step(cores.isa, &self.streams(group, streams), &turn, (input, rows), take);
    }
}

#[inline(always)]
fn write<S: Simd>(s: S, write: Write, line: &Line, out: &mut [f32]) {
    match write {
        Write::Store(factor) if out.len() == WIDTH => {
            out.copy_from_slice(line);
            crate::math::scale(s, out, factor);
        }
        Write::Add(factor) if out.len() == WIDTH => add_scaled(s, out, factor, line),
        Write::Store(factor) => out.iter_mut().zip(line).for_each(|(out, value)| *out = factor * value),
        Write::Add(factor) => out.iter_mut().zip(line).for_each(|(out, value)| *out = factor.mul_add(*value, *out)),
    }
}

/// The steps of some targets' products with each block of rows, dealt out among the threads.
struct Steps<'a> {
    targets: &'a [Target<'a>],
    block_rows: usize,
    streams: usize,
    /// Of one block.
    count: usize,
    deal: Deal,
}

impl<'a> Steps<'a> {
    fn new(targets: &'a [Target], rows: usize, threads: usize) -> Self {
        let blocks = rows.div_ceil(MAX_ROWS);
        let block_rows = rows.div_ceil(blocks).next_multiple_of(8);
        let work = blocks * targets.iter().map(|target| target.matrix.bytes.len()).sum::<usize>();
        let threads = threads.min(work.div_ceil(LEAST_BYTES));
        let tiles = blocks * targets.iter().map(|target| target.matrix.shape.tiles()).sum::<usize>();
        let streams = if tiles >= STREAMED_TILES * threads { STREAMS } else { 1 };
        let (count, mut deal) = (targets.iter().map(|target| target.steps(streams)).sum::<usize>(), Deal::default());
        deal.reset(blocks * count, work * block_rows.min(rows) / (blocks * count).max(1), threads);
        Self { targets, block_rows, streams, count, deal }
    }

    /// A turn's first row, its target, and its turn among the target's steps. A block of rows stays in a thread's caches
    /// while the weights stream past.
    fn locate(&self, turn: &Turn) -> (usize, &'a Target<'a>, Turn) {
        let ((block, turn), mut first) = (turn.split(self.count), 0);
        for target in self.targets {
            let own = first..first + target.steps(self.streams);
            if own.contains(&turn.items.start) {
                return (block * self.block_rows, target, turn.within(own));
            }
            first = own.end;
        }
        unreachable!("each step is a target's")
    }
}

/// Multiplies `rows` rows by every target's matrix, in one run of the pool. Each thread `then` expects its next weights.
pub fn multiply(cores: &Cores, input: Input, rows: usize, targets: &mut [Target], then: &Starts) {
    let threads = cores.pool.threads();
    let steps = Steps::new(targets, rows, threads);
    cores.pool.run_on_threads(steps.deal.hands(), &|task, thread| {
        for turn in steps.deal.turns(steps.deal.hand_of(task, thread, threads)) {
            let (first, target, turn) = steps.locate(&turn);
            // SAFETY: this call has the targets alone, and its turns differ in their target, step or rows.
            unsafe { target.compute(cores, steps.streams, &turn, input, first..rows.min(first + steps.block_rows)) };
        }
        then.expect(thread);
    });
}

/// What each thread reads first when some matrices multiply a few rows. Nothing, if some threads have no share.
pub fn first_streams<'a>(matrices: impl Iterator<Item = Tiled<'a>>, threads: usize) -> Vec<Expected> {
    let targets: Vec<_> = matrices.map(|matrix| Target::new(matrix, &mut [], Write::Store(1.0))).collect();
    let steps = Steps::new(&targets, 1, threads);
    let expected = |turn: Turn| {
        let (_, target, turn) = steps.locate(&turn);
        Expected::new(target.streams(0, steps.streams).of(&turn).map(|tiles| target.matrix.bytes_of(tiles)))
    };
    steps.deal.first_turns(threads).map(expected).collect()
}

/// Holds the quantized form of the last input.
pub struct Projector {
    groups: Region<Group>,
}

fn groups(program: &Program, rows: usize) -> usize {
    let grouped = |op: &Op| if let Op::ProjectGroups { input, .. } = op { program[*input].width } else { 0 };
    let whole = program.matrices().into_iter().map(|matrix| matrix.tensor.columns());
    rows * whole.chain(program.ops().map(grouped)).max().unwrap_or(0) / GROUP
}

impl Projector {
    pub fn bytes(program: &Program, rows: usize) -> usize {
        groups(program, rows) * size_of::<Group>()
    }

    pub fn new(program: &Program, rows: usize) -> Result<Self> {
        Ok(Self { groups: Region::new(groups(program, rows))? })
    }

    /// Makes an input that weights of any type can read.
    pub fn quantize<'a>(&'a mut self, cores: &Cores, values: &'a [f32], width: usize) -> Input<'a> {
        let groups = &mut self.groups[..values.len() / GROUP];
        cores.for_rows(groups, width / GROUP, |row, groups| {
            with_simd!(cores.isa, |s| quantize(s, &values[row * width..][..width], groups));
        });
        Input { values, groups, width }
    }

    /// Multiplies every row of `values` by the targets' matrices, and gives the size of those.
    pub fn run(&mut self, cores: &Cores, values: &[f32], targets: &mut [Target], then: &Starts) -> usize {
        let Some(width) = targets.first().map(|target| target.matrix.shape.columns) else { return 0 };
        let input = match targets.iter().all(|target| target.matrix.shape.ty.is_float()) {
            true => Input { values, groups: &[], width },
            false => self.quantize(cores, values, width),
        };
        multiply(cores, input, values.len() / width / targets[0].groups, targets, then);
        targets.iter().map(|target| target.matrix.bytes.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::product::Shape;
    use strata_gguf::WeightType::Q8_0;

    #[test]
    fn each_thread_expects_its_own_tiles_of_both_halves_of_a_matrix() {
        let shapes = [16, 8].map(|tiles| Shape::new(Q8_0, 1024, tiles * WIDTH, false));
        let bytes = shapes.map(|shape| vec![0; shape.bytes()]);
        let [tall, short] = [0, 1].map(|at| Tiled { shape: shapes[at], bytes: &bytes[at] });
        let of = |matrix: Tiled, tiles: [Range<usize>; 2]| Expected::new(tiles.map(|tiles| matrix.bytes_of(tiles)));
        let expected = [of(tall, [0..4, 8..12]), of(tall, [4..8, 12..16]), of(short, [0..4, 4..8])];
        assert_eq!(first_streams([tall, short].into_iter(), 3), expected);
        assert_eq!(first_streams([tall, short].into_iter(), 32), []);
    }
}
