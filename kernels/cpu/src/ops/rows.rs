//! The operations that take each row as it stands. Those that read weights or state give their size.

use super::Pass;
use crate::math::{self, lines, lines_mut};
use crate::sequences::Sequences;
use crate::simd::with_simd;
use strata_ops::{Buffer, MAX_WINDOW, Norm, Ring};

pub fn norm(pass: &Pass, input: Buffer, norm: &Norm, out: Buffer, column: usize) -> usize {
    let (isa, weight, width) = (pass.cores.isa, pass.weights.vector(&norm.weight), pass.buffers.width(input));
    let input = &*pass.read(input);
    pass.cores.for_rows(&mut pass.write(out), pass.buffers.width(out), |row, out| {
        with_simd!(isa, |s| math::rms_norm(s, &input[row * width..][..width], weight, norm.eps, &mut out[column..]));
    });
    size_of_val(weight)
}

pub fn swiglu(pass: &Pass, gate: Buffer, up: Buffer, out: Buffer) {
    let (isa, width, gate, up) = (pass.cores.isa, pass.buffers.width(out), &*pass.read(gate), &*pass.read(up));
    pass.cores.for_rows(&mut pass.write(out), width, |row, out| {
        with_simd!(isa, |s| math::swiglu(s, lines(&gate[row * width..]), lines(&up[row * width..]), lines_mut(out)));
    });
}

pub fn keep(pass: &Pass, input: Buffer, ring: Ring, last_only: bool, sequences: &mut Sequences) -> usize {
    let (width, input) = (pass.buffers.width(input), pass.read(input));
    let mut bytes = 0;
    for piece in pass.pieces {
        let kept = if last_only { 1 } else { MAX_WINDOW }.saturating_sub(piece.after);
        for (row, values) in input[piece.values(width)].chunks(width).enumerate().rev().take(kept) {
            sequences.ring_row(piece.segment.slot, ring, piece.segment.position + row).copy_from_slice(values);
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
                (Some(position), _) => out.copy_from_slice(sequences.ring_row(piece.segment.slot, ring, position)),
            }
        }
    }
    pass.pieces.len() * width * size_of::<f32>()
}
