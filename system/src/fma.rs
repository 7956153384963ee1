//! `fmaf` for MinGW, whose own rounds more than once.
//!
//! `f32::mul_add` calls the C library wherever the compiler may not assume the instruction. Every kernel and device
//! must give the same bits, so a MinGW build links this one in its place.

/// `x * y + z`, rounded once.
#[cfg_attr(all(windows, target_env = "gnu"), unsafe(no_mangle))]
extern "C" fn fmaf(x: f32, y: f32, z: f32) -> f32 {
    // The product is exact in f64, and `lost` is exactly what the sum rounds away.
    let (product, term) = (f64::from(x) * f64::from(y), f64::from(z));
    let sum = product + term;
    let taken = sum - product;
    let lost = (product - (sum - taken)) + (term - taken);
    if lost == 0.0 || !sum.is_finite() {
        return sum as f32;
    }
    // Of the two numbers around the true sum, the odd one is never a tie between two f32.
    let toward_zero = sum.to_bits() - u64::from((lost < 0.0) != (sum < 0.0));
    f64::from_bits(toward_zero | 1) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;

    /// Ours, and whichever this toolchain has linked.
    fn both([x, y, z]: [f32; 3]) -> [u32; 2] {
        [fmaf(x, y, z), black_box(x).mul_add(y, z)].map(f32::to_bits)
    }

    #[test]
    fn a_sum_next_to_a_tie_is_rounded_once() {
        // The product is a little less than half of the term's last place, so the term stays as it is.
        let [more, less] = [1.0 + f32::EPSILON, 1.0 - f32::EPSILON];
        for (scale, term) in [(2f32.powi(-12), more), (2f32.powi(-75), f32::from_bits(0x40_0001))] {
            for sign in [1.0, -1.0] {
                assert_eq!(both([sign * more * scale, less * scale, term]), [term.to_bits(); 2], "{sign} {scale:e}");
            }
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_bits_are_those_of_the_instruction() {
        #[target_feature(enable = "fma")]
        fn instruction([x, y, z]: [f32; 3]) -> f32 {
            x.mul_add(y, z)
        }
        if !is_x86_feature_detected!("fma") {
            return eprintln!("skipped: this CPU has no FMA");
        }
        let mut state = 1u64;
        let mut draw = |kept: u32, set: u32| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            f32::from_bits((state >> 32) as u32 & kept | set)
        };
        // Any numbers; like sizes, which cancel; short factors, whose products are ties; zeros and infinities.
        for (factor, one, term) in [
            (!0, 0, !0),
            (0x80ff_ffff, 0x3f00_0000, 0xbfff_ffff),
            (0x807f_f800, 0x3f80_0000, 0x9fff_ffff),
            (0xff80_0000, 0, 0x8000_0000),
        ] {
            for _ in 0..250_000 {
                let operands = [draw(factor, one), draw(factor, one), draw(term, 0)];
                // SAFETY: the CPU has the feature.
                let wanted = unsafe { instruction(operands) };
                let is_right = |bits| bits == wanted.to_bits() || wanted.is_nan() && f32::from_bits(bits).is_nan();
                assert!(both(operands).into_iter().all(is_right), "{operands:?}");
            }
        }
    }
}
