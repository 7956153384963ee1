//! The kernels that take each row by itself.

use super::call::{Call, rms};
use super::experts;
use strata_gpu::Address;
use strata_gpu::kernel::Element::{self, F32};
use strata_gpu::kernel::args::{Activate, Choose, Ring, RmsNorm, Upload};
use strata_ops::exact;

pub fn upload(call: &Call, args: &Upload) {
    let (element, values) = (call.get("Out"), call.memory.read::<f32>(args.from, args.count));
    let Some(copies) = call.optional("COPIES") else { return call.memory.set_values(element, args.to, 0, &values) };
    for (row, values) in values.chunks(call.int("WIDTH").next_multiple_of(16)).enumerate() {
        call.memory.set_row(element, args.to, row, &values[..call.int("WIDTH")].repeat(copies));
    }
}

pub fn activate(call: &Call, args: &Activate) {
    let (element, width): (Element, _) = (call.get("Local"), call.int("WIDTH"));
    for row in 0..call.launch.grid[1] {
        let mut values = call.memory.row(element, args.gate, row, width);
        if let Some(scale) = call.optional::<f32>("SCALE") {
            let up = if call.get("GATED") { call.memory.row(element, args.up, row, width) } else { vec![1.0; width] };
            let activation = call.activation();
            values.iter_mut().zip(up).for_each(|(gate, up)| *gate = exact::activate(activation, scale * *gate, up));
        }
        call.store(element, args.out, [row, width, 0], &values);
    }
}

pub fn rms_norm(call: &Call, args: &RmsNorm) {
    let (memory, width, parts, inputs) = (call.memory, call.int("WIDTH"), call.int("PARTS"), call.int("INPUTS"));
    args.sum.iter().for_each(|sum| experts::await_cpu(call, sum));
    for (row, part) in (0..call.launch.grid[0]).flat_map(|row| (0..parts).map(move |part| (row, part))) {
        let at = row * inputs + part % inputs;
        let mut x = memory.row(call.get("In"), args.input, at, width);
        if let Some(sum) = &args.sum {
            experts::add_results(call, sum, row, &mut x);
            memory.set_row(F32, args.input, at, &x);
        }
        if let Some(added) = &args.added {
            let (normed, before) =
                (rms(&x, memory.vector(added.norm, width), added.eps), memory.row(F32, added.stream, row, width));
            x = normed.iter().zip(before).map(|(normed, before)| added.scale * (before + normed)).collect();
            memory.set_row(F32, added.stream, row, &x);
        }
        if let Some(normed) = &args.normed {
            let weights =
                part.checked_rem(call.int("WEIGHTS")).map(|part| memory.read(normed.norm + 4 * part * width, width));
            let column = normed.column + part * (normed.width / parts);
            call.store(call.get("Out"), normed.out, [row, normed.width, column], &rms(&x, weights, normed.eps));
        }
    }
}

pub fn ring(call: &Call, args: &Ring) {
    let (memory, rows, stride) = (call.memory, call.int("RING_ROWS"), args.stride);
    for row in 0..call.launch.grid[0] {
        let (segment, position) = call.place(args.rows, row);
        let (index, ring) = (row - segment.first_row, args.ring + segment.slot * args.slot_bytes as usize);
        if call.get("KEEP") {
            if index + args.kept >= segment.rows {
                memory.set_row(F32, ring, position % rows, &memory.row(F32, args.from, row, stride));
            }
            continue;
        }
        let before = match position.checked_sub(1) {
            None => vec![0.0; stride],
            Some(before) if args.from == Address::NULL || (index == 0 && !args.has_earlier_chunk) => {
                memory.row(F32, ring, before % rows, stride)
            }
            Some(_) => memory.row(F32, Address(args.from.0 - 4 * stride as u64), row, stride),
        };
        memory.set_row(F32, args.to, row, &before);
    }
}

/// The first summary of a row covers all of it.
pub fn choose(call: &Call, args: &Choose) {
    let [summaries, rows, _] = call.launch.grid;
    for row in 0..rows {
        let logits = call.memory.row(F32, args.logits, row, args.vocabulary);
        let best = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        let mass: f32 = logits.iter().map(|logit| (logit - logits[best]).exp()).sum();
        let mut words = vec![[(-3e38f32).to_bits(), u32::MAX, 0, 0]; summaries];
        words[0] = [logits[best].to_bits(), best as u32, mass.to_bits(), 0];
        call.memory.write(args.summaries + 16 * row * summaries, &words);
    }
}
