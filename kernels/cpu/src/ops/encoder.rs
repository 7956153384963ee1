//! The operations of a picture's encoder that take each row by itself.

use super::Pass;
use crate::math::{activate, add_scaled, lines, lines_mut, moments};
use crate::simd::{Floats, Simd, with_simd};
use strata_gguf::Tensor;
use strata_ops::{Activation, Buffer, Standardize};

pub fn standardize(pass: &Pass, op: &Standardize) {
    add_bias(pass, op.stream, &op.shift, None);
    let [weight, bias] = [&op.norm.weight, &op.norm.bias].map(|tensor| lines(pass.weights.vector(tensor)));
    let (isa, width, stream) = (pass.cores.isa, pass.buffers.width(op.out), &*pass.read(op.stream));
    pass.cores.for_rows(&mut pass.write(op.out), width, |row, out| {
        let input = &stream[row * width..][..width];
        with_simd!(isa, |s| {
            let (mean, factor) = moments(s, input, op.norm.eps);
            for (at, (line, out)) in lines(input).iter().zip(lines_mut(out)).enumerate() {
                let standard = (s.load(line) - s.splat(mean)) * s.splat(factor);
                standard.mul_add(s.load(&weight[at]), s.load(&bias[at])).store(out);
            }
        });
    });
}

pub fn add_bias(pass: &Pass, buffer: Buffer, bias: &Tensor, activation: Option<Activation>) {
    let (isa, bias) = (pass.cores.isa, pass.weights.vector(bias));
    pass.cores.for_rows(&mut pass.write(buffer), bias.len(), |_, values| {
        with_simd!(isa, |s| {
            add_scaled(s, values, 1.0, bias);
            if let Some(activation) = activation {
                for line in lines_mut(values) {
                    activate(s, activation, s.load(line), s.splat(1.0)).store(line);
                }
            }
        });
    });
}
