//! Feed-forward networks, each spread over all threads.
//!
//! One run of the pool holds both halves. The first tasks make groups of 32 hidden values and quantize them. The later
//! ones multiply tiles of `down`, as soon as their own network's hidden values are whole. Each half is one [`Deal`].

use crate::Cores;
use crate::deal::{Deal, Turn};
use crate::forecast::Starts;
use crate::math::{activate, lines_mut};
use crate::memory::Parts;
use crate::pool::wait_until;
use crate::prefetch::{Expected, Lookahead};
use crate::product::{Group, Input, MAX_ROWS, Rows, STREAMS, Shape, Streams, Sums, Tiled, product, quantize};
use crate::simd::{Floats, Simd, WIDTH, with_simd};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use strata_ops::Activation;
use strata_ops::exact::GROUP;

/// What all the networks of a run share.
#[derive(Clone, Copy)]
pub struct Form<'a> {
    pub shapes: Matrices<Shape>,
    pub activation: Activation,
    /// What the threads expect afterwards.
    pub then: &'a Starts,
}

/// Something of each matrix of a network.
#[derive(Clone, Copy)]
pub struct Matrices<T> {
    gate: T,
    up: Option<T>,
    down: T,
}

/// From gate, up if there is one, and down.
impl<T> FromIterator<T> for Matrices<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut all = all.into_iter();
        match [all.next(), all.next(), all.next()] {
            [Some(gate), Some(down), None] => Self { gate, up: None, down },
            [Some(gate), up, Some(down)] => Self { gate, up, down },
            _ => panic!("a network has at least two matrices"),
        }
    }
}

/// One network, and the rows that take it.
pub struct Network<'a> {
    /// In tiles.
    pub weights: Matrices<&'a [u8]>,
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

/// Raises a flag if its task panics, so that none is left waiting for that task's groups.
struct Alarm<'a>(&'a AtomicBool);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(true, Release);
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
    /// Of the groups of hidden values, and of the steps of `down`.
    deals: [Deal; 2],
}

impl Ffn {
    /// The scratch of a run with this many rows in all.
    pub fn bytes(down: Shape, rows: usize) -> usize {
        let group = if down.ty.is_float() { size_of::<[f32; GROUP]>() } else { size_of::<Group>() };
        rows * (down.columns / GROUP * group + size_of::<(usize, usize)>())
    }

    /// What each thread reads first in a run of one network. Nothing, if some threads have no share.
    pub fn first_streams(Matrices { gate, up, down }: Matrices<Tiled>, threads: usize) -> Vec<Expected> {
        let mut hidden = Deal::default();
        hidden.reset(down.shape.columns / GROUP, 0, threads);
        let expected = |Turn { items: groups, .. }| {
            let stream =
                |matrix: Option<_>| matrix.map_or(&[][..], |it: Tiled| it.bytes_of(2 * groups.start..2 * groups.end));
            Expected::new([Some(gate), up].map(stream))
        };
        hidden.first_turns(threads).map(expected).collect()
    }

    /// Computes `down · activation(gate · x, up · x)` for each row of `count` networks.
    ///
    /// # Panics
    /// If a row is out of range, an output row is named twice, or `down` is not whole tiles of whole groups.
    pub fn run<'a>(
        &mut self,
        cores: &Cores,
        Form { shapes, activation, then }: Form,
        input: Input,
        count: usize,
        network: impl Fn(usize) -> Network<'a> + Sync,
        outputs: &mut [f32],
    ) {
        let down = shapes.down;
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
            streams: Streams::new(0..down.tiles(), STREAMS),
            failed: AtomicBool::new(false),
        };
        let (units, groups, [hidden, steps]) = (&self.units, down.columns / GROUP, &mut self.deals);
        let work = |tiles: usize, shape: Shape| tiles * shape.tile_bytes() * run.rows.len() / units.len().max(1);
        let threads = cores.pool.threads();
        hidden.reset(units.len() * groups, work(4, shapes.gate), threads);
        steps.reset(units.len() * run.streams.steps, work(STREAMS, down), threads);
        cores.pool.run_on_threads(
            hidden.hands() + steps.hands(),
            &|task, thread| match task.checked_sub(hidden.hands()) {
                None => {
                    let (_alarm, mut turns) =
                        (Alarm(&run.failed), hidden.turns(hidden.hand_of(task, thread, threads)).peekable());
                    while let Some(index) = turns.peek().map(|turn| turn.items.start / groups) {
                        let (unit, own) = (&units[index], index * groups..(index + 1) * groups);
                        let (weights, mut made) = (network(unit.network).weights, 0);
                        while let Some(turn) = turns.next_if(|turn| own.contains(&turn.items.start)) {
                            // SAFETY: a deal gives each group to one task.
                            unsafe { run.make_group(unit, weights, turn.within(own.clone())) };
                            made += 1;
                        }
                        unit.groups_made.fetch_add(made, Release);
                    }
                }
                Some(hand) => {
                    let (each, mut turns) = (run.streams.steps, steps.turns(hand).peekable());
                    while let Some(index) = turns.peek().map(|turn| turn.items.start / each) {
                        let (unit, own) = (&units[index], index * each..(index + 1) * each);
                        let weights = network(unit.network).weights.down;
                        while let Some(turn) = turns.next_if(|turn| own.contains(&turn.items.start)) {
                            // SAFETY: a deal gives each step to one task.
                            unsafe { run.project_down(unit, weights, turn.within(own.clone())) };
                        }
                    }
                    then.expect(thread);
                }
            },
        );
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
    shapes: Matrices<Shape>,
    activation: Activation,
    input: Input<'a>,
    rows: &'a [(usize, usize)],
    values: Parts<'a, f32>,
    groups: Parts<'a, Group>,
    outputs: Parts<'a, f32>,
    /// The tiles of `down`.
    streams: Streams,
    failed: AtomicBool,
}

impl Run<'_> {
    /// Makes a turn's group of the unit's hidden values.
    ///
    /// # Safety
    /// Nothing else may use that group.
    unsafe fn make_group(&self, unit: &Unit, weights: Matrices<&[u8]>, Turn { items: groups, starts_run }: Turn) {
        let gate = Tiled { shape: self.shapes.gate, bytes: weights.gate };
        let up = self.shapes.up.zip(weights.up).map(|(shape, bytes)| Tiled { shape, bytes });
        if starts_run {
            for matrix in [gate].into_iter().chain(up) {
                Lookahead::of_this_processor().start(matrix.bytes_of(2 * groups.start..2 * groups.end));
            }
        }
        let (isa, down, group, rows) = (self.cores.isa, self.shapes.down, groups.start, &self.rows[unit.rows.clone()]);
        let half = |tile, sums| {
            let tiles = [gate.first_of(tile..2 * groups.end), up.unwrap_or(gate).first_of(tile..2 * groups.end)];
            let tiles = &tiles[..1 + usize::from(up.is_some())];
            product(isa, tiles, self.input, Rows::Listed(rows), sums).split_at(rows.len())
        };
        let mut sums = [Sums::new(), Sums::new()];
        let [low, high] = &mut sums;
        let halves = [half(2 * group, low), half(2 * group + 1, high)];
        with_simd!(isa, |s| for row in 0..unit.rows.len() {
            let mut hidden = [0.0; GROUP];
            for ((gate, up), out) in halves.into_iter().zip(lines_mut(&mut hidden)) {
                let up = up.get(row).unwrap_or(&[1.0; WIDTH]);
                activate(s, self.activation, s.load(&gate[row]), s.load(up)).store(out);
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

    /// Whether a unit's hidden values are whole, which they are unless a task has failed. Tasks start in order, so those
    /// awaited are under way. Meanwhile the turn's weights come.
    #[inline(always)]
    fn await_hidden(&self, unit: &Unit, down: Tiled, turn: &Turn) -> bool {
        let ready = || unit.groups_made.load(Acquire) == down.shape.columns / GROUP;
        if ready() {
            return true;
        }
        Expected::new(self.streams.of(turn).map(|tiles| down.bytes_of(tiles))).set();
        wait_until(|| ready() || self.failed.load(Acquire));
        ready()
    }

    /// # Safety
    /// No other thread may have this step of the unit, and a group that is counted as made must stay as it is.
    unsafe fn project_down(&self, unit: &Unit, weights: &[u8], turn: Turn) {
        let down = Tiled { shape: self.shapes.down, bytes: weights };
        let (width, pairs) = (down.shape.columns, &self.rows[unit.rows.clone()]);
        if !self.await_hidden(unit, down, &turn) {
            return;
        }
        let (start, len) = (unit.rows.start * width, pairs.len() * width);
        // SAFETY: every task that writes the unit's hidden values has finished.
        let hidden = unsafe {
            if down.shape.ty.is_float() {
                Input { values: self.values.view(start, len), groups: &[], width }
            } else {
                Input { values: &[], groups: self.groups.view(start / GROUP, len / GROUP), width }
            }
        };
        down.step(self.cores.isa, &self.streams, &turn, (hidden, Rows::Consecutive(0..pairs.len())), |tile, lines| {
            for (line, &(_, output)) in lines.iter().zip(pairs) {
                // SAFETY: no other unit has this output row, and the caller has this tile of the unit alone.
                unsafe { self.outputs.take(output * down.shape.rows + tile * WIDTH, WIDTH) }.copy_from_slice(line);
            }
        });
    }
}
