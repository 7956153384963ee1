//! The kernels that take each row by itself.

use super::call::{Call, rms};
use super::experts;
use strata_gpu::Address;
use strata_gpu::kernel::args::{Activate, Choose, Ring, RmsNorm, Sift, Upload};
use strata_ops::sift::{Change, Draw, Sieve, TILE, Tile};
use strata_ops::{Activation, exact};

pub fn upload(call: &Call, args: &Upload) {
    let values = call.memory.read::<f32>(args.from, args.count);
    if let Some((places, width)) = args.places.zip(call.optional("SCATTERED")) {
        let places = call.memory.read::<u32>(places, args.count / width);
        return values
            .chunks(width)
            .zip(places)
            .for_each(|(row, place)| call.memory.set_row(args.to, place as usize, row));
    }
    let Some(copies) = call.optional("COPIES") else { return call.memory.write(args.to, &values) };
    for (row, values) in values.chunks(call.int("WIDTH").next_multiple_of(16)).enumerate() {
        call.memory.set_row(args.to, row, &values[..call.int("WIDTH")].repeat(copies));
    }
}

pub fn activate(call: &Call, args: &Activate) {
    let width = call.int("WIDTH");
    for row in 0..call.launch.grid[0] {
        let mut values = call.memory.read::<f32>(args.gate + 4 * row * call.int("PITCH"), width);
        if let Some(scale) = call.optional::<f32>("SCALE") {
            let up = if call.get("GATED") { call.memory.row(args.up, row, width) } else { vec![1.0; width] };
            values
                .iter_mut()
                .zip(up)
                .for_each(|(gate, up)| *gate = exact::activate(Activation::Silu, scale * *gate, up));
        }
        call.store(args.out, [row, width, 0], &values);
    }
}

pub fn rms_norm(call: &Call, args: &RmsNorm) {
    let (memory, width, parts, inputs) = (call.memory, call.int("WIDTH"), call.int("PARTS"), call.int("INPUTS"));
    args.sum.iter().for_each(|sum| experts::await_cpu(call, sum));
    for (row, part) in (0..call.launch.grid[0]).flat_map(|row| (0..parts).map(move |part| (row, part))) {
        let at = row * inputs + part % inputs;
        let mut x = memory.row(args.input, at, width);
        if let Some(sum) = &args.sum {
            experts::add_results(call, sum, row, &mut x);
            memory.set_row(args.input, at, &x);
        }
        if let Some(added) = &args.added {
            let (normed, before) =
                (rms(&x, memory.vector(added.norm, width), added.eps), memory.row(added.stream, row, width));
            x = normed.iter().zip(before).map(|(normed, before)| added.scale * (before + normed)).collect();
            memory.set_row(added.stream, row, &x);
        }
        if let Some(normed) = &args.normed {
            let weights =
                part.checked_rem(call.int("WEIGHTS")).map(|part| memory.read(normed.norm + 4 * part * width, width));
            let column = normed.column + part * (normed.width / parts);
            call.store(normed.out, [row, normed.width, column], &rms(&x, weights, normed.eps));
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
                memory.set_row(ring, position % rows, &memory.row(args.from, row, stride));
            }
            continue;
        }
        let before = match position.checked_sub(1) {
            None => vec![0.0; stride],
            Some(before) if args.from == Address::NULL || (index == 0 && !args.has_earlier_chunk) => {
                memory.row(ring, before % rows, stride)
            }
            Some(_) => memory.row(Address(args.from.0 - 4 * stride as u64), row, stride),
        };
        memory.set_row(args.to, row, &before);
    }
}

/// The first summary of a row covers all of it.
pub fn choose(call: &Call, args: &Choose) {
    let [summaries, rows, _] = call.launch.grid;
    for row in 0..rows {
        let logits = call.memory.row(args.logits, row, args.vocabulary);
        let best = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        let mass: f32 = logits.iter().map(|logit| (logit - logits[best]).exp()).sum();
        let mut words = vec![[(-3e38f32).to_bits(), u32::MAX, 0, 0]; summaries];
        words[0] = [logits[best].to_bits(), best as u32, mass.to_bits(), 0];
        call.memory.write(args.summaries + 16 * row * summaries, &words);
    }
}

pub fn sift(call: &Call, args: &Sift) {
    let (memory, tiles) = (call.memory, call.launch.grid[0]);
    let count = args.starts[tiles];
    let change = |index: usize| {
        let [_, bias, divisor, penalty] = memory.get(args.changes + 16 * index);
        Change { token: memory.get(args.changes + 16 * index), bias, divisor, penalty }
    };
    let (changes, logits): (Vec<_>, _) = ((0..count).map(change).collect(), memory.read(args.logits, args.vocabulary));
    let mask = (args.mask != Address::NULL).then(|| memory.read(args.mask, tiles * TILE / 32));
    let draw = Draw { temperature: args.inverse_temperature.recip(), shares: [0.0, args.share.into()] };
    let sieve = Sieve {
        changes: &changes,
        mask: mask.as_deref(),
        above: args.has_above.then_some((args.above_token as u32, args.above_logit)),
        count: args.count,
        draw: (args.inverse_temperature > 0.0).then_some(draw),
        probe: args.probe as u32,
    };
    for index in 0..tiles {
        let Tile { mut best, largest, masses: [plain, tempered], drawn, probed } = sieve.tile(&logits, index);
        best.resize(args.count, (0, f32::NEG_INFINITY));
        let best: Vec<_> = best.into_iter().map(|(token, logit)| [token, logit.to_bits()]).collect();
        memory.write(args.best + 8 * index * args.count, &best);
        memory.write(args.tiles + 24 * index, &[largest, plain, tempered, probed, f32::from_bits(drawn.0), drawn.1]);
    }
}
