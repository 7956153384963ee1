//! Gated feed-forward networks, each spread over all threads.
//!
//! One run of the pool holds both halves. The first tasks make groups of 32 hidden values and quantize them. The later
//! ones multiply tiles of `down`, as soon as their own network's hidden values are whole. A task's weights are as long
//! a run of memory as the threads allow, since a core takes microseconds to bring a stream up to speed.

use crate::Cores;
use crate::math::{activate, lines_mut};
use crate::memory::Parts;
use crate::pool::wait_until;
use crate::prefetch::{CACHE_LINE, Lookahead, prefetch_far};
use crate::product::{Group, Input, MAX_ROWS, Rows, Shape, Sums, Tiled, product, quantize, streams};
use crate::simd::{Floats, Simd, WIDTH, with_simd};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use strata_ops::Activation;
use strata_ops::exact::GROUP;

/// The most weights in a task, counted once for each row.
const TASK_BYTES: usize = 1 << 20;

/// The bytes of each stream that a waiting task asks for between two looks at what it waits for.
const WAITING_STEP: usize = 1024;

/// What all the networks of a run share.
#[derive(Clone, Copy)]
pub struct Form {
    /// Gate, up and down.
    pub shapes: [Shape; 3],
    pub activation: Activation,
}

/// One network, and the rows that take it.
pub struct Network<'a> {
    /// Gate, up and down, in tiles.
    pub weights: [&'a [u8]; 3],
    /// Pairs of an input row and an output row.
    pub rows: &'a [(usize, usize)],
}

/// As many rows of one network as a product takes.
#[repr(align(64))]
struct Unit {
    network: usize,
    /// Its place among the rows of all networks, which is also that of its hidden values.
    rows: Range<usize>,
    groups_made: AtomicUsize,
}

/// An even split among tasks of some units, which have `each` items.
struct Share {
    units: usize,
    each: usize,
    tasks: usize,
}

impl Share {
    /// A task's units, and its items of each.
    fn of(&self, task: usize) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let each = self.each;
        let [start, end] = [task, task + 1].map(|task| task * self.units * each / self.tasks);
        (start / each..end.div_ceil(each))
            .map(move |unit| (unit, start.saturating_sub(unit * each)..each.min(end - unit * each)))
    }
}

/// Counts a task's groups as made when dropped, so that a task that panics leaves none waiting.
struct Made<'a, I: Iterator<Item = (usize, Range<usize>)>>(I, &'a [Unit]);

impl<I: Iterator<Item = (usize, Range<usize>)>> Drop for Made<'_, I> {
    fn drop(&mut self) {
        for (unit, groups) in &mut self.0 {
            self.1[unit].groups_made.fetch_add(groups.len(), Release);
        }
    }
}

/// Scratch memory, which grows to the largest run and stays.
#[derive(Default)]
pub struct Ffn {
    units: Vec<Unit>,
    /// The rows of all networks. No two have the same output.
    rows: Vec<(usize, usize)>,
    values: Vec<f32>,
    groups: Vec<Group>,
    taken: Vec<bool>,
}

impl Ffn {
    /// The scratch of a run with this many rows in all.
    pub fn bytes(down: Shape, rows: usize) -> usize {
        let group = if down.ty.is_float() { size_of::<[f32; GROUP]>() } else { size_of::<Group>() };
        rows * (down.columns / GROUP * group + size_of::<(usize, usize)>())
    }

    /// Computes `down · activation(gate · x, up · x)` for each row of `count` networks.
    ///
    /// # Panics
    /// If a row is out of range, an output row is named twice, or `down` is not whole tiles of whole groups.
    pub fn run<'a>(
        &mut self,
        cores: &Cores,
        Form { shapes, activation }: Form,
        input: Input,
        count: usize,
        network: impl Fn(usize) -> Network<'a> + Sync,
        outputs: &mut [f32],
    ) {
        let down = shapes[2];
        // Tasks write whole groups and tiles, which would otherwise reach into another task's row.
        assert!(down.columns.is_multiple_of(GROUP) && down.rows.is_multiple_of(WIDTH), "{down:?} has a ragged edge");
        self.prepare(down, (0..count).map(|index| network(index).rows), outputs.len() / down.rows);
        let run = Run {
            cores,
            shapes,
            activation,
            input,
            rows: &self.rows,
            values: Parts::new(&mut self.values),
            groups: Parts::new(&mut self.groups),
            outputs: Parts::new(outputs),
        };
        let (units, groups, threads) = (&self.units, down.columns / GROUP, cores.pool.threads());
        let share = |each: usize, bytes: usize| {
            let tasks = (run.rows.len() * bytes).div_ceil(TASK_BYTES).next_multiple_of(threads);
            Share { units: units.len(), each, tasks: tasks.min(units.len() * each) }
        };
        let (hidden, tiles) = (share(groups, shapes[0].bytes() + shapes[1].bytes()), share(down.tiles(), down.bytes()));
        cores.pool.run(hidden.tasks + tiles.tasks, &|task| match task.checked_sub(hidden.tasks) {
            None => {
                let _made = Made(hidden.of(task), units);
                for (unit, groups) in hidden.of(task) {
                    // SAFETY: a share gives each group to one task, which counts it as made only when it ends.
                    unsafe { run.make_hidden(&units[unit], network(units[unit].network).weights, groups) };
                }
            }
            Some(task) => {
                for (unit, tiles) in tiles.of(task) {
                    // SAFETY: a share gives each tile to one task.
                    unsafe { run.project_down(&units[unit], network(units[unit].network).weights[2], tiles) };
                }
            }
        });
    }

    fn prepare<'a>(&mut self, down: Shape, networks: impl Iterator<Item = &'a [(usize, usize)]>, output_rows: usize) {
        self.units.clear();
        self.rows.clear();
        self.taken.clear();
        self.taken.resize(output_rows, false);
        for (network, pairs) in networks.enumerate() {
            for &(_, output) in pairs {
                assert!(!std::mem::replace(&mut self.taken[output], true), "output row {output} is named twice");
            }
            for pairs in pairs.chunks(MAX_ROWS) {
                let rows = self.rows.len()..self.rows.len() + pairs.len();
                self.units.push(Unit { network, rows, groups_made: AtomicUsize::new(0) });
                self.rows.extend_from_slice(pairs);
            }
        }
        let len = self.rows.len() * down.columns;
        if down.ty.is_float() {
            self.values.resize(self.values.len().max(len), 0.0);
        } else {
            self.groups.resize(self.groups.len().max(len / GROUP), Group::default());
        }
    }
}

struct Run<'a> {
    cores: &'a Cores,
    shapes: [Shape; 3],
    activation: Activation,
    input: Input<'a>,
    rows: &'a [(usize, usize)],
    values: Parts<'a, f32>,
    groups: Parts<'a, Group>,
    outputs: Parts<'a, f32>,
}

impl Run<'_> {
    /// # Safety
    /// Nothing else may use these groups of the unit's hidden values.
    unsafe fn make_hidden(&self, unit: &Unit, weights: [&[u8]; 3], groups: Range<usize>) {
        let matrices = [0, 1].map(|matrix| Tiled { shape: self.shapes[matrix], bytes: weights[matrix] });
        for matrix in matrices {
            Lookahead::of_this_processor().start(matrix.bytes_of(2 * groups.start..2 * groups.end));
        }
        for group in groups.clone() {
            // SAFETY: the caller has the group alone.
            unsafe { self.make_group(unit, matrices, group..groups.end) };
        }
    }

    /// Makes the first of a task's remaining groups.
    ///
    /// # Safety
    /// Nothing else may use that group of the unit's hidden values.
    unsafe fn make_group(&self, unit: &Unit, matrices: [Tiled; 2], groups: Range<usize>) {
        let (isa, down, group, rows) = (self.cores.isa, self.shapes[2], groups.start, &self.rows[unit.rows.clone()]);
        let half = |tile, sums| {
            let tiles = matrices.map(|matrix| matrix.first_of(tile..2 * groups.end));
            product(isa, &tiles, self.input, Rows::Listed(rows), sums).split_at(rows.len())
        };
        let mut sums = [Sums::new(), Sums::new()];
        let [low, high] = &mut sums;
        let ((gate_low, up_low), (gate_high, up_high)) = (half(2 * group, low), half(2 * group + 1, high));
        with_simd!(isa, |s| for row in 0..unit.rows.len() {
            let mut hidden = [0.0; GROUP];
            for ((gate, up), out) in [(gate_low, up_low), (gate_high, up_high)].into_iter().zip(lines_mut(&mut hidden))
            {
                activate(s, self.activation, s.load(&gate[row]), s.load(&up[row])).store(out);
            }
            let at = (unit.rows.start + row) * down.columns / GROUP + group;
            // SAFETY: the caller has this group of the unit's rows alone.
            unsafe {
                if down.ty.is_float() {
                    self.values.take(at * GROUP, GROUP).copy_from_slice(&hidden);
                } else {
                    quantize(s, &hidden, self.groups.take(at, 1));
                }
            }
        });
    }

    /// # Safety
    /// No other thread may have any of these tiles of the unit, and a group that is counted as made must stay as it is.
    unsafe fn project_down(&self, unit: &Unit, weights: &[u8], tiles: Range<usize>) {
        let down = Tiled { shape: self.shapes[2], bytes: weights };
        let (width, pairs) = (down.shape.columns, &self.rows[unit.rows.clone()]);
        // Tasks start in order, so those awaited are under way. Meanwhile the weights come.
        let ready = || unit.groups_made.load(Acquire) == width / GROUP;
        let streams = streams(tiles.clone()).map(|tiles| down.bytes_of(tiles));
        for offset in (0..streams[0].len()).step_by(WAITING_STEP).take_while(|_| !ready()) {
            for stream in streams {
                prefetch_far(stream.as_ptr().wrapping_add(offset), WAITING_STEP / CACHE_LINE);
            }
        }
        wait_until(ready);
        let (start, len) = (unit.rows.start * width, pairs.len() * width);
        // SAFETY: every task that writes the unit's hidden values has finished.
        let hidden = unsafe {
            if down.shape.ty.is_float() {
                Input { values: self.values.view(start, len), groups: &[], width }
            } else {
                Input { values: &[], groups: self.groups.view(start / GROUP, len / GROUP), width }
            }
        };
        down.products(self.cores.isa, tiles, hidden, Rows::Consecutive(0..pairs.len()), |tile, lines| {
            for (line, &(_, output)) in lines.iter().zip(pairs) {
                // SAFETY: no other unit has this output row, and the caller has this tile of the unit alone.
                unsafe { self.outputs.take(output * down.shape.rows + tile * WIDTH, WIDTH) }.copy_from_slice(line);
            }
        });
    }
}
