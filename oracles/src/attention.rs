//! Rotary positions and attention.

use crate::math::{add_scaled, dot, rms, sigmoid, softmax};
use crate::pages::{Codec, Page, Side, through_q8_0};
use std::sync::Arc;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Attend, Cache, CacheSpec, Norm, Pairing, Rope};

/// A query or key head, normed and turned to its position.
pub fn prepare(head: &[f64], norm: Option<&Norm>, rope: &Rope, position: usize) -> Vec<f64> {
    let mut head = norm.map_or_else(|| head.to_vec(), |norm| rms(head, norm));
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (i, j) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        let (sin, cos) = (position as f64 * frequency).sin_cos();
        (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
    }
    head
}

/// A key and a value, which may stand at several positions.
pub struct Cell {
    key: Vec<f64>,
    value: Vec<f64>,
    /// In rising order.
    positions: Vec<usize>,
}

/// Decodes the first `count` positions of a sequence.
pub fn cells(codec: &Codec, pages: &[Page], cache: Cache, count: usize) -> Vec<Cell> {
    let mut distinct: Vec<(&Page, Vec<usize>)> = Vec::new();
    for (index, page) in pages[..count.div_ceil(PAGE_CELLS)].iter().enumerate() {
        match distinct.iter_mut().find(|(seen, _)| Arc::ptr_eq(seen, page)) {
            Some((_, starts)) => starts.push(index * PAGE_CELLS),
            None => distinct.push((page, vec![index * PAGE_CELLS])),
        }
    }
    let mut cells = Vec::new();
    for (page, starts) in distinct {
        for cell in 0..PAGE_CELLS.min(count - starts[0]) {
            let [key, value] = [Side::Key, Side::Value].map(|side| codec.read(page, cache, side, cell));
            cells.push(Cell { key, value, positions: starts.iter().map(|start| start + cell).collect() });
        }
    }
    cells
}

/// The result of the row whose queries are `q`. With `q8_0` they are rounded as keys are.
pub fn attend(op: &Attend, spec: CacheSpec, cells: &[Cell], q: &[f64], position: usize, q8_0: bool) -> Vec<f64> {
    // A cell that stands at `n` visible positions weighs `n` times as much, so its score gains `ln n`.
    let gain = |cell: &Cell| (cell.positions.partition_point(|&at| at <= position) as f64).ln();
    let visible: Vec<_> = cells.iter().filter(|cell| cell.positions[0] <= position).map(|c| (c, gain(c))).collect();
    let mut out = Vec::new();
    for (n, head) in q.chunks(spec.width * (1 + usize::from(op.gated))).enumerate() {
        let (query, gate) = head.split_at(spec.width);
        let query = prepare(query, op.q_norm.as_ref(), &op.rope, position);
        let query = if q8_0 { through_q8_0(&query) } else { query };
        let start = n / (op.heads / spec.heads) * spec.width;
        let score =
            |(cell, gain): &(&Cell, f64)| f64::from(op.scale) * dot(&query, &cell.key[start..][..spec.width]) + gain;
        let mut sum = vec![0.0; spec.width];
        for ((cell, _), weight) in visible.iter().zip(softmax(&visible.iter().map(score).collect::<Vec<_>>())) {
            add_scaled(&mut sum, weight, &cell.value[start..][..spec.width]);
        }
        sum.iter_mut().zip(gate).for_each(|(value, &gate)| *value *= sigmoid(gate));
        out.extend(sum);
    }
    out
}
