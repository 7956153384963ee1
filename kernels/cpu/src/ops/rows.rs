//! The operations that take each row as it stands. Those that read weights or state give their size.

use super::Pass;
use crate::math::{self, Rms, line_or, lines, lines_mut, moments, rms_factor, rms_norm};
use crate::sequences::Sequences;
use crate::simd::{Floats, Simd, with_simd};
use strata_ops::{Activation, Buffer, Columns, LayerNorm, MAX_WINDOW, Norm, Normalize, Result, Ring};

pub fn feed(pass: &Pass, out: Buffer) -> Result<usize> {
    let feed = pass.feed.expect("the batch was admitted");
    feed.fill(out, pass.rows.clone(), pass.buffers.width(out), &mut pass.write(out))?;
    Ok(0)
}

pub fn norm(pass: &Pass, op: &Normalize) -> usize {
    let Normalize { parts, column, width, .. } = *op;
    let (isa, norm, input) = (pass.cores.isa, pass.weights.norm(&op.norm), &*pass.read(op.input));
    let (input_width, out_width) = (pass.buffers.width(op.input), pass.buffers.width(op.out));
    pass.cores.for_rows(&mut pass.write(op.out), out_width, |row, out| {
        let input = &input[row * input_width..][..input_width];
        with_simd!(isa, |s| for (part, out) in out.chunks_mut(out_width / parts).enumerate() {
            let norm = Rms { weight: norm.weight.map(|weight| &weight[part * width % weight.len()..]), ..norm };
            rms_norm(s, &input[part * width % input_width..][..width], norm, &mut out[column..]);
        });
    });
    norm.weight.map_or(0, size_of_val)
}

pub fn norm_add(pass: &Pass, input: Buffer, norm: &Norm, stream: Buffer, scale: f32) -> usize {
    let (isa, norm) = (pass.cores.isa, pass.weights.norm(norm));
    let (width, input) = (norm.weight.map_or(pass.buffers.width(input), <[f32]>::len), &*pass.read(input));
    pass.cores.for_rows(&mut pass.write(stream), width, |row, stream| {
        let input = &input[row * width..][..width];
        with_simd!(isa, |s| {
            let factor = s.splat(rms_factor(s, input, norm.eps));
            for (at, (line, stream)) in lines(input).iter().zip(lines_mut(stream)).enumerate() {
                let sum = (s.load(line) * factor).mul_add(line_or(s, norm.weight, at, 1.0), s.load(stream));
                (sum * s.splat(scale)).store(stream);
            }
        });
    });
    norm.weight.map_or(0, size_of_val)
}

pub fn columns(pass: &Pass, op: &Columns) {
    let ([pitch, width], input) = ([op.input, op.out].map(|it| pass.buffers.width(it) / op.parts), pass.read(op.input));
    for (out, input) in pass.write(op.out).chunks_mut(width).zip(input.chunks(pitch)) {
        out.copy_from_slice(&input[op.column..][..width]);
    }
}

pub fn activate(pass: &Pass, activation: Activation, scale: f32, gate: Buffer, up: Option<Buffer>, out: Buffer) {
    let (isa, width, gate) = (pass.cores.isa, pass.buffers.width(out), &*pass.read(gate));
    let up = up.map(|up| pass.read(up));
    let up = up.as_deref();
    pass.cores.for_rows(&mut pass.write(out), width, |row, out| {
        let (gate, up) = (&gate[row * width..], up.map(|up| &up[row * width..]));
        with_simd!(isa, |s| for (at, (gate, out)) in lines(gate).iter().zip(lines_mut(out)).enumerate() {
            math::activate(s, activation, s.load(gate) * s.splat(scale), line_or(s, up, at, 1.0)).store(out);
        });
    });
}

pub fn keep(pass: &Pass, input: Buffer, ring: Ring, last_only: bool, sequences: &mut Sequences) -> usize {
    let (width, input) = (pass.buffers.width(input), pass.read(input));
    let mut bytes = 0;
    for piece in pass.pieces {
        let kept = if last_only { 1 } else { MAX_WINDOW }.saturating_sub(piece.after);
        for (row, values) in input[piece.values(width)].chunks(width).enumerate().rev().take(kept) {
            sequences.ring(piece.segment.slot, ring).row_mut(piece.segment.position + row).copy_from_slice(values);
            bytes += size_of_val(values);
        }
    }
    bytes
}

pub fn previous(pass: &Pass, ring: Ring, batch: Option<Buffer>, out: Buffer, sequences: &mut Sequences) -> usize {
    let (width, mut out) = (pass.buffers.width(out), pass.write(out));
    let batch = batch.map(|batch| pass.buffers.read(batch, 0..pass.rows.end));
    for piece in pass.pieces {
        for (row, out) in out[piece.values(width)].chunks_mut(width).enumerate() {
            match ((piece.segment.position + row).checked_sub(1), &batch) {
                (None, _) => out.fill(0.0),
                (_, Some(batch)) if piece.before + row > 0 => {
                    out.copy_from_slice(&batch[(pass.rows.start + piece.first + row - 1) * width..][..width]);
                }
                (Some(position), _) => out.copy_from_slice(sequences.ring(piece.segment.slot, ring).row(position)),
            }
        }
    }
    pass.pieces.len() * width * size_of::<f32>()
}

pub fn layer_norm(pass: &Pass, input: Buffer, norm: &LayerNorm, out: Buffer) {
    let [weight, bias] = [&norm.weight, &norm.bias].map(|tensor| lines(pass.weights.vector(tensor)));
    let (isa, width, stream) = (pass.cores.isa, pass.buffers.width(out), &*pass.read(input));
    pass.cores.for_rows(&mut pass.write(out), width, |row, out| {
        let input = &stream[row * width..][..width];
        with_simd!(isa, |s| {
            let (mean, factor) = moments(s, input, norm.eps);
            for (at, (line, out)) in lines(input).iter().zip(lines_mut(out)).enumerate() {
                let standard = (s.load(line) - s.splat(mean)) * s.splat(factor);
                standard.mul_add(s.load(&weight[at]), s.load(&bias[at])).store(out);
            }
        });
    });
}

pub fn clamp(pass: &Pass, input: Buffer, [least, most]: [f32; 2], out: Buffer) {
    let (width, input) = (pass.buffers.width(out), &*pass.read(input));
    pass.cores.for_rows(&mut pass.write(out), width, |row, out| {
        out.iter_mut().zip(&input[row * width..]).for_each(|(out, value)| *out = value.clamp(least, most));
    });
}
