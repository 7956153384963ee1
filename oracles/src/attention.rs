//! Rotary positions and attention.

use crate::Rows;
use crate::math::{add_scaled, dot, maybe_rms, sigmoid, softmax, values};
use crate::pages::{Page, Side, through_q8_0};
use crate::sequence::{Cell, Sequence, View};
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::Arc;
use strata_ops::{Attend, AttentionMask, Buffer, Cache, Cells, Holds, Norm, Pairing, ROTARY_KEY, Rope};

fn turn(head: &mut [f64], rope: &Rope, positions: &[f64]) {
    let head = &mut head[rope.offset..];
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (i, j) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        let (sin, cos) = (positions[pair] * frequency).sin_cos();
        (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
    }
}

/// A query or key head, normed and turned to the position of each pair.
pub fn prepare(head: &[f64], norm: &Option<Norm>, rope: &Rope, positions: &[f64]) -> Vec<f64> {
    let mut head = maybe_rms(head, norm);
    turn(&mut head, rope, positions);
    head
}

impl Cell {
    fn new(view: &View, key: Vec<f64>, value: Vec<f64>) -> Self {
        Self { key: view.rounding.in_attention(key), value: view.rounding.in_attention(value) }
    }
}

/// The cells of a cache that end within or before a segment. Clones of a page share theirs.
pub struct Decoded {
    pub distinct: Vec<Cell>,
    /// Where each cell is in `distinct`.
    pub places: Vec<usize>,
}

impl Decoded {
    pub fn new(view: &View, pages: &[Page], cache: Cache) -> Self {
        let spec = view.program[cache];
        let (mut distinct, mut firsts) = (Vec::new(), HashMap::new());
        let place = |cell| {
            let (page, place) = spec.locate(cell);
            let first = firsts.entry(Arc::as_ptr(&pages[page])).or_insert_with(|| {
                distinct.extend((0..spec.page_cells()).map(|cell| {
                    let read = |side| view.codec.read(&pages[page], cache, side, cell);
                    let [mut key, value] = Side::BOTH.map(read);
                    if spec.holds == Holds::Latent {
                        key.extend(read(Side::Rotary));
                    }
                    Cell::new(view, key, value)
                }));
                distinct.len() - spec.page_cells()
            });
            *first + place
        };
        let places = (0..view.positions().end / spec.group()).map(place).collect();
        Self { distinct, places }
    }

    /// The distinct cells among these, each with the number of times that it comes.
    fn counted(&self, cells: impl IntoIterator<Item = usize>) -> Vec<(&Cell, f64)> {
        let mut counts = vec![0.0; self.distinct.len()];
        cells.into_iter().for_each(|cell| counts[self.places[cell]] += 1.0);
        self.distinct.iter().zip(counts).filter(|&(_, count)| count > 0.0).collect()
    }
}

impl Sequence {
    /// Stores the segment's cells, and gives its results if there are any.
    pub fn attend(&mut self, op: &Attend, view: &View) -> Rows {
        view.positions().for_each(|position| self.store(op, view, position));
        if op.out.is_none() {
            return Vec::new();
        }
        let spec = view.program[op.cache];
        let decode = |cache| Decoded::new(view, self.readable(), cache);
        let own = (spec.cells == Cells::Every).then(|| decode(op.cache));
        let pooled = if let AttentionMask::WithPooled { cache, .. } = op.mask { Some(decode(cache)) } else { None };
        let attend = |position: usize| {
            let selected = |selection: Buffer, groups: usize| {
                view.row(selection, position).iter().take(groups).map(|&group| group as usize)
            };
            let mut seen = match (&own, spec.cells, op.mask) {
                (Some(own), _, AttentionMask::Blocks { selection, size }) => {
                    let whole = (position + 1) / size;
                    let blocks = selected(selection, whole).flat_map(|block| block * size..(block + 1) * size);
                    own.counted(blocks.chain(whole * size..=position))
                }
                (Some(own), ..) => own.counted(0..=position),
                (_, Cells::Window(size), _) => {
                    let last = view.horizon.filter(|_| pooled.is_none()).unwrap_or(position);
                    ((position + 1).saturating_sub(size)..=last)
                        .rev()
                        .map(|at| (&self.windows[&(op.cache, at)], 1.0))
                        .collect()
                }
                _ => panic!("attention stores a cell for each position"),
            };
            if let (Some(pooled), AttentionMask::WithPooled { cache, selection }) = (&pooled, op.mask) {
                let whole = (position + 1) / view.program[cache].group();
                seen.extend(match selection {
                    Some(selection) => pooled.counted(selected(selection, whole)),
                    None => pooled.counted(0..whole),
                });
            }
            weigh(op, view, &seen, position)
        };
        view.positions().into_par_iter().map(attend).collect()
    }

    fn store(&mut self, op: &Attend, view: &View, position: usize) {
        let (spec, codec) = (view.program[op.cache], view.codec);
        let heads = |buffer| view.row(buffer, position).chunks(spec.width);
        let positions = view.rotary(&op.rope, position, position);
        if let Some(parts) = op.decoupled {
            let key = prepare(view.row(parts.k, position), &None, &op.rope, &positions);
            codec.write(self.page_mut(codec, position), op.cache, Side::Rotary, position, &key);
        }
        let row = |side| -> Vec<f64> {
            match (side, spec.holds) {
                (Side::Value, Holds::KeysAndValues) => heads(op.v).flat_map(|v| maybe_rms(v, &op.v_norm)).collect(),
                (_, Holds::Latent) => maybe_rms(view.row(op.k, position), &op.k_norm),
                _ => heads(op.k).flat_map(|k| prepare(k, &op.k_norm, &op.rope, &positions)).collect(),
            }
        };
        if let Cells::Window(_) = spec.cells {
            let [key, value] = Side::BOTH.map(|side| codec.round(op.cache, side, &row(side)));
            self.windows.insert((op.cache, position), Cell::new(view, key, value));
        } else {
            for side in Side::BOTH {
                codec.write(self.page_mut(codec, position), op.cache, side, position, &row(side));
            }
        }
    }
}

/// The result of one row, given the cells that it sees and how often it sees each.
fn weigh(op: &Attend, view: &View, seen: &[(&Cell, f64)], position: usize) -> Vec<f64> {
    let (spec, sinks, rounding) = (view.program[op.cache], op.sinks.as_ref().map(values), view.rounding);
    // A cell that is seen `n` times weighs `n` times as much, so its score gains `ln n`.
    let gains: Vec<f64> = seen.iter().map(|(_, count)| count.ln()).collect();
    let mut out = Vec::new();
    for (n, head) in view.row(op.q, position).chunks(spec.width * (1 + usize::from(op.gated))).enumerate() {
        let (query, gate) = head.split_at(spec.width);
        let turned = |head, norm| prepare(head, norm, &op.rope, &view.rotary(&op.rope, position, position));
        let (query, rotary) = match op.decoupled.map(|parts| view.row(parts.q, position)) {
            Some(all) => (
                maybe_rms(query, &op.q_norm),
                turned(&all[(n + 1) * all.len() / op.heads - ROTARY_KEY..][..ROTARY_KEY], &None),
            ),
            None => (turned(query, &op.q_norm), Vec::new()),
        };
        let query = if rounding.backend.q8_0_queries { through_q8_0(&query, rounding.doubt) } else { query };
        let query = rounding.in_attention([query, rotary].concat());
        let start = n / (op.heads / spec.heads) * spec.width;
        let products = seen.iter().map(|(cell, _)| dot(&query, &cell.key[start..][..query.len()]));
        let scores = products.zip(&gains).map(|(product, gain)| f64::from(op.scale) * product + gain);
        let scores: Vec<f64> = scores.chain(sinks.as_ref().map(|sinks| sinks[n])).collect();
        let mut sum = vec![0.0; spec.width];
        for ((cell, _), weight) in seen.iter().zip(rounding.in_attention(softmax(&scores))) {
            add_scaled(&mut sum, weight, &cell.value[start..][..spec.width]);
        }
        if spec.holds == Holds::Keys {
            turn(&mut sum, &op.rope, &vec![-(position as f64); op.rope.frequencies.len()]);
        }
        sum.iter_mut().zip(gate).for_each(|(value, &gate)| *value *= sigmoid(gate));
        out.extend(sum);
    }
    out
}
