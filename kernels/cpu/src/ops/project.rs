//! Products of whole matrices that share an input.

use crate::Cores;
use crate::math::add_scaled;
use crate::memory::{Parts, Region};
use crate::product::{Group, Input, MAX_ROWS, Rows, STREAMS, Tiled, quantize};
use crate::simd::{Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::exact::GROUP;
use strata_ops::{Op, Program, Result};

/// Tasks for each thread. More even out the end of a run, and fewer keep the streams of weights long.
const TASKS_A_THREAD: usize = 16;

/// The least and the most weights in a task, where tiles allow.
const TASK_BYTES: (usize, usize) = (16 << 10, 256 << 10);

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

    /// # Safety
    /// No other thread may have any of these tiles with any of these rows.
    unsafe fn compute(&self, cores: &Cores, tiles: Range<usize>, input: Input, rows: Range<usize>) {
        let width = self.matrix.shape.rows;
        let mut take = |tile: usize, lines: &[Line]| {
            let (column, len) = (tile * WIDTH, WIDTH.min(width - tile * WIDTH));
            with_simd!(cores.isa, |s| for (row, line) in rows.clone().zip(lines) {
                // SAFETY: the caller has this tile of this row alone.
                write(s, self.write, line, unsafe { self.out.take(row * width + column, len) });
            });
        };
        if self.groups == 1 {
            return self.matrix.products(cores.isa, tiles, input, Rows::Consecutive(rows.clone()), &mut take);
        }
        let each = self.matrix.shape.tiles() / self.groups;
        for group in tiles.start / each..tiles.end.div_ceil(each) {
            let listed: Vec<_> = rows.clone().map(|row| (row * self.groups + group, row)).collect();
            let tiles = tiles.start.max(group * each)..tiles.end.min((group + 1) * each);
            self.matrix.products(cores.isa, tiles, input, Rows::Listed(&listed), &mut take);
        }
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
    let task_bytes = (work / (TASKS_A_THREAD * cores.pool.threads())).clamp(TASK_BYTES.0, TASK_BYTES.1);
    let tiles_in_task = |target: &Target| (task_bytes / target.matrix.shape.tile_bytes() / STREAMS * STREAMS).max(1);
    let tasks_of = |target: &Target| target.matrix.shape.tiles().div_ceil(tiles_in_task(target));
    let tasks: usize = targets.iter().map(tasks_of).sum();
    // All threads work on one block of rows at a time, which stays in their caches while the weights stream past.
    cores.pool.run(blocks * tasks, &|task| {
        let (first_row, mut task) = (task / tasks * block_rows, task % tasks);
        for target in targets {
            if let Some(later) = task.checked_sub(tasks_of(target)) {
                task = later;
                continue;
            }
            let first = task * tiles_in_task(target);
            let tiles = first..target.matrix.shape.tiles().min(first + tiles_in_task(target));
            // SAFETY: this call has the targets alone, and its tasks differ in their target, tiles or rows.
            return unsafe { target.compute(cores, tiles, input, first_row..rows.min(first_row + block_rows)) };
        }
    });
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
