//! Dense attention over pages of f16.

use super::call::{Call, dot, rms};
use std::f64::consts::TAU;
use strata_gpu::Address;
use strata_gpu::kernel::args::{
    AttentionDecode, AttentionMerge, AttentionPrompt, AttentionStore, Results, Segment, Storage,
};
use strata_ops::exact;
use strata_ops::kv::PAGE_CELLS;

/// Where a KV head's key, at side 0, or its value lies for a position.
fn cell(call: &Call, storage: Storage, slot: usize, position: usize, [side, head]: [usize; 2]) -> Address {
    let Storage::Pages(pages) = storage else { panic!("the test device has no windows") };
    let page: Address = call.memory.get(pages.table + 8 * (slot * pages.per_slot + position / PAGE_CELLS));
    page + pages.offsets[side] + 2 * (head * PAGE_CELLS + position % PAGE_CELLS) * call.int("HEAD")
}

fn turn(call: &Call, args: &AttentionStore, row: usize, position: usize, head: &mut [f32]) {
    let (pairs, offset, width) = (call.int("PAIRS"), call.int("ROPE_OFFSET"), call.int("POSITIONS"));
    for pair in 0..pairs {
        let table = |index: usize| call.memory.get::<u64>(args.turns + 8 * index);
        let fed = || call.memory.row(args.positions, row, width)[table(pairs + pair) as usize] as usize;
        let turns = table(pair).wrapping_mul(if width > 0 { fed() } else { position } as u64);
        let (sine, cosine) = ((turns as f64 / 2f64.powi(64) * TAU) as f32).sin_cos();
        let [a, b] =
            if call.get("ADJACENT") { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] }.map(|at| offset + at);
        (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
    }
}

pub fn store(call: &Call, args: &AttentionStore) {
    let (memory, width, heads, kv_heads) = (call.memory, call.int("HEAD"), call.int("HEADS"), call.int("KV_HEADS"));
    let read = |from, index: usize, (weights, eps, bare): (Address, f32, &str)| {
        let x = memory.row(from, index, width);
        if weights != Address::NULL || call.get(bare) { rms(&x, memory.vector(weights, width), eps) } else { x }
    };
    for row in 0..call.launch.grid[0] {
        let (segment, position) = call.place(args.rows, row);
        for head in 0..kv_heads {
            let mut key = read(args.k, row * kv_heads + head, (args.k_norm, args.k_eps, "BARE_K_NORM"));
            turn(call, args, row, position, &mut key);
            let value = read(args.v, row * kv_heads + head, (args.v_norm, args.v_eps, "V_NORM"));
            for (side, values) in [key, value].iter().enumerate() {
                memory.set_half_row(cell(call, args.pages, segment.slot, position, [side, head]), 0, values);
            }
        }
        for index in (row * heads..(row + 1) * heads).filter(|_| args.queries != Address::NULL) {
            let mut query = read(
                args.q,
                index * (1 + usize::from(call.get::<bool>("GATED"))),
                (args.q_norm, args.q_eps, "BARE_Q_NORM"),
            );
            turn(call, args, row, position, &mut query);
            memory.set_half_row(args.queries, index, &query);
        }
    }
}

/// Gives `take` the result of each head of each row, with its place among all heads.
fn attend(call: &Call, pages: Storage, segment: Segment, queries: Address, scale: f32, take: impl Fn(usize, Vec<f32>)) {
    let (width, heads, kv_heads) = (call.int("HEAD"), call.int("HEADS"), call.int("KV_HEADS"));
    for kv_head in 0..kv_heads {
        let read =
            |side, position| call.memory.half_row(cell(call, pages, segment.slot, position, [side, kv_head]), 0, width);
        let cells: Vec<_> =
            (0..segment.position + segment.rows).map(|position| [0, 1].map(|side| read(side, position))).collect();
        for (row, head) in (0..segment.rows).flat_map(|row| (0..heads / kv_heads).map(move |head| (row, head))) {
            let index = (segment.first_row + row) * heads + kv_head * (heads / kv_heads) + head;
            let (query, seen) = (call.memory.half_row(queries, index, width), &cells[..=segment.position + row]);
            let scores: Vec<_> = seen.iter().map(|[key, _]| scale * dot(&query, key)).collect();
            let (top, mut mass, mut sums) = (scores.iter().copied().fold(f32::MIN, f32::max), 0.0, vec![0.0; width]);
            for (weight, [_, value]) in scores.iter().map(|score| (score - top).exp2()).zip(seen) {
                mass += weight;
                sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            }
            take(index, sums.iter().map(|sum| sum / mass).collect());
        }
    }
}

fn finish(call: &Call, results: Results, index: usize, mut result: Vec<f32>) {
    assert!(results.sinks == Address::NULL, "the test device has no sinks");
    let (width, heads) = (call.int("HEAD"), call.int("HEADS"));
    if call.get("GATED") {
        let gates = call.memory.row(results.q, 2 * index + 1, width);
        result.iter_mut().zip(gates).for_each(|(value, gate)| *value *= exact::sigmoid(gate));
    }
    call.store(results.out, [index / heads, heads * width, index % heads * width], &result);
}

pub fn decode(call: &Call, args: &AttentionDecode) {
    for segment in (0..call.launch.grid[2]).map(|index| call.segment(args.batch, index)) {
        attend(call, args.pages, segment, args.queries, args.scale, |index, result| {
            call.memory.set_row(args.partials.all, index, &result)
        });
    }
}

pub fn merge(call: &Call, args: &AttentionMerge) {
    for index in 0..call.launch.grid[1] * call.int("HEADS") {
        finish(call, args.results, index, call.memory.row(args.partials.all, index, call.int("HEAD")));
    }
}

pub fn prompt(call: &Call, args: &AttentionPrompt) {
    attend(call, args.pages, args.segment, args.queries, args.scale, |index, result| {
        finish(call, args.results, index, result)
    });
}
