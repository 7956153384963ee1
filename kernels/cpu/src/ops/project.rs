//! Products of whole matrices that share an input.

use crate::Cores;
use crate::deal::{Deal, Turn};
use crate::math::add_scaled;
use crate::memory::{Parts, Region};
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

/// Multiplies `rows` rows by every target's matrix, in one run of the pool.
pub fn multiply(cores: &Cores, input: Input, rows: usize, targets: &mut [Target]) {
    let targets = &*targets;
    let blocks = rows.div_ceil(MAX_ROWS);
    let block_rows = rows.div_ceil(blocks).next_multiple_of(8);
    let work = blocks * targets.iter().map(|target| target.matrix.bytes.len()).sum::<usize>();
    let threads = cores.pool.threads().min(work.div_ceil(LEAST_BYTES));
    let tiles = blocks * targets.iter().map(|target| target.matrix.shape.tiles()).sum::<usize>();
    let streams = if tiles >= STREAMED_TILES * threads { STREAMS } else { 1 };
    let steps_of = |target: &Target| target.groups * target.streams(0, streams).steps;
    let (steps, mut deal) = (targets.iter().map(steps_of).sum::<usize>(), Deal::default());
    deal.reset(blocks * steps, work * block_rows.min(rows) / (blocks * steps).max(1), threads);
    // A block of rows stays in a thread's caches while the weights stream past.
    let take = |turn: Turn| {
        let ((block, turn), mut first) = (turn.split(steps), 0);
        let rows = block * block_rows..rows.min((block + 1) * block_rows);
        for target in targets {
            let own = first..first + steps_of(target);
            if own.contains(&turn.items.start) {
                // SAFETY: this call has the targets alone, and its turns differ in their target, step or rows.
                return unsafe { target.compute(cores, streams, &turn.within(own), input, rows) };
            }
            first = own.end;
        }
    };
    cores.pool.run(deal.hands(), &|hand| deal.turns(hand).for_each(take));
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
    pub fn run(&mut self, cores: &Cores, values: &[f32], targets: &mut [Target]) -> usize {
        let Some(width) = targets.first().map(|target| target.matrix.shape.columns) else { return 0 };
        let input = match targets.iter().all(|target| target.matrix.shape.ty.is_float()) {
            true => Input { values, groups: &[], width },
            false => self.quantize(cores, values, width),
        };
        multiply(cores, input, values.len() / width / targets[0].groups, targets);
        targets.iter().map(|target| target.matrix.bytes.len()).sum()
    }
}
