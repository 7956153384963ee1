//! Gated feed-forward networks, each spread over all threads.
//!
//! One run of the pool holds both halves. The first tasks each make 32 hidden values and quantize them. The later ones
//! each multiply a few tiles of `down`, as soon as their own network's hidden values are whole.

use crate::Cores;
use crate::math::{lines_mut, swiglu};
use crate::memory::{Parts, prefetch};
use crate::pool::wait_until;
use crate::product::{Group, Input, MAX_ROWS, Rows, STREAMS, Shape, Sums, Tiled, product, quantize};
use crate::simd::{WIDTH, with_simd};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use strata_ops::exact::GROUP;

/// The weights of `down` in one task: about those of a task of the first half, at usual shapes.
const TASK_BYTES: usize = 32 << 10;

/// Cache lines that a task asks for before it waits for its hidden values.
const EARLY_LINES: usize = 32;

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
    rows: Range<usize>,
    first_hidden: usize,
    groups_made: AtomicUsize,
}

/// Counts a group as made when dropped, so that a task that panics leaves none waiting.
struct Made<'a>(&'a AtomicUsize);

impl Drop for Made<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Release);
    }
}

/// Scratch memory, which grows to the largest run and stays.
#[derive(Default)]
pub struct Ffn {
    units: Vec<Unit>,
    values: Vec<f32>,
    groups: Vec<Group>,
    taken: Vec<bool>,
}

impl Ffn {
    /// The scratch of a run with this many rows in all.
    pub fn bytes(down: Shape, rows: usize) -> usize {
        rows * down.columns / GROUP * if down.ty.is_float() { size_of::<[f32; GROUP]>() } else { size_of::<Group>() }
    }

    /// Computes `down · (silu(gate · x) ∘ (up · x))` for each row of `count` networks of one shape.
    ///
    /// # Panics
    /// If a row is out of range, or an output row is named twice.
    pub fn run<'a>(
        &mut self,
        cores: &Cores,
        shapes: [Shape; 3],
        input: Input,
        count: usize,
        network: impl Fn(usize) -> Network<'a> + Sync,
        outputs: &mut [f32],
    ) {
        let down = shapes[2];
        self.prepare(down, (0..count).map(|index| network(index).rows), outputs.len() / down.rows);
        let run = Run {
            cores,
            shapes,
            input,
            values: Parts::new(&mut self.values),
            groups: Parts::new(&mut self.groups),
            outputs: Parts::new(outputs),
        };
        let (units, groups) = (&self.units, down.columns / GROUP);
        let tiles = (TASK_BYTES / down.tile_bytes()).max(1).next_multiple_of(STREAMS);
        let pieces = down.tiles().div_ceil(tiles);
        cores.pool.run(units.len() * (groups + pieces), &|task| match task.checked_sub(units.len() * groups) {
            None => {
                let unit = &units[task / groups];
                run.make_hidden(unit, network(unit.network), task % groups);
            }
            Some(task) => {
                let (unit, first) = (&units[task / pieces], task % pieces * tiles);
                run.project_down(unit, network(unit.network), first..down.tiles().min(first + tiles));
            }
        });
    }

    fn prepare<'a>(&mut self, down: Shape, networks: impl Iterator<Item = &'a [(usize, usize)]>, output_rows: usize) {
        self.units.clear();
        self.taken.clear();
        self.taken.resize(output_rows, false);
        let mut first_hidden = 0;
        for (network, pairs) in networks.enumerate() {
            for &(_, output) in pairs {
                assert!(!std::mem::replace(&mut self.taken[output], true), "output row {output} is named twice");
            }
            for first in (0..pairs.len()).step_by(MAX_ROWS) {
                let rows = first..pairs.len().min(first + MAX_ROWS);
                self.units.push(Unit { network, rows: rows.clone(), first_hidden, groups_made: AtomicUsize::new(0) });
                first_hidden += rows.len();
            }
        }
        let len = first_hidden * down.columns;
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
    input: Input<'a>,
    values: Parts<'a, f32>,
    groups: Parts<'a, Group>,
    outputs: Parts<'a, f32>,
}

impl Run<'_> {
    fn make_hidden(&self, unit: &Unit, network: Network, group: usize) {
        let _made = Made(&unit.groups_made);
        let (isa, down) = (self.cores.isa, self.shapes[2]);
        let (rows, mut sums) = (&network.rows[unit.rows.clone()], [Sums::new(), Sums::new()]);
        let matrices = [0, 1].map(|matrix| Tiled { shape: self.shapes[matrix], bytes: network.weights[matrix] });
        let half = |tile, sums| {
            product(isa, &matrices.map(|matrix| matrix.tile(tile)), self.input, Rows::Listed(rows), sums)
                .split_at(rows.len())
        };
        let [low, high] = &mut sums;
        let ((gate_low, up_low), (gate_high, up_high)) = (half(2 * group, low), half(2 * group + 1, high));
        with_simd!(isa, |s| for row in 0..unit.rows.len() {
            let mut hidden = [0.0; GROUP];
            swiglu(s, &[gate_low[row], gate_high[row]], &[up_low[row], up_high[row]], lines_mut(&mut hidden));
            let at = (unit.first_hidden + row) * down.columns / GROUP + group;
            // SAFETY: this group of the unit's rows is this task's alone, and nothing reads it until it is made.
            unsafe {
                if down.ty.is_float() {
                    self.values.take(at * GROUP, GROUP).copy_from_slice(&hidden);
                } else {
                    quantize(s, &hidden, self.groups.take(at, 1));
                }
            }
        });
    }

    fn project_down(&self, unit: &Unit, network: Network, tiles: Range<usize>) {
        let down = Tiled { shape: self.shapes[2], bytes: network.weights[2] };
        let (width, pairs) = (down.shape.columns, &network.rows[unit.rows.clone()]);
        prefetch(down.tile(tiles.start).bytes.as_ptr(), EARLY_LINES);
        // Tasks start in order, so those awaited are under way.
        wait_until(|| unit.groups_made.load(Acquire) == width / GROUP);
        let (start, len) = (unit.first_hidden * width, pairs.len() * width);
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
                // SAFETY: no other unit has this output row, and no other task of the unit has this tile.
                unsafe { self.outputs.take(output * down.shape.rows + tile * WIDTH, WIDTH) }.copy_from_slice(line);
            }
        });
    }
}
