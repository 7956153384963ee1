//! The corners of [`Simd`] in which processors differ, and which ordinary inputs to a kernel do not reach.

use super::*;
use crate::Isa;
use std::array::from_fn;

const EDGES: Line = [
    f32::NAN,
    f32::NEG_INFINITY,
    f32::MIN,
    -2.5,
    -1.5,
    -0.5,
    -1e-40,
    -0.0,
    0.0,
    1e-40,
    0.5,
    1.5,
    2.5,
    126.5,
    f32::MAX,
    f32::INFINITY,
];

/// Evaluates a vector of floats on every instruction set, and compares its bits with those of a line.
macro_rules! assert_lanes {
    (|$s:ident| $vector:expr, $expected:expr) => {
        for isa in Isa::available() {
            let (mut line, expected): (Line, Line) = ([0.0; WIDTH], $expected);
            with_simd!(isa.verify().unwrap(), |$s| $vector.store(&mut line));
            assert!(line.map(f32::to_bits) == expected.map(f32::to_bits), "{line:?} is not {expected:?}, on {isa}");
        }
    };
}

#[test]
fn a_comparison_with_a_nan_or_between_zeros_is_false() {
    for other in EDGES {
        assert_lanes!(|s| s.load(&EDGES).max(s.splat(other)), EDGES.map(|x| if x > other { x } else { other }));
        assert_lanes!(|s| s.load(&EDGES).min(s.splat(other)), EDGES.map(|x| if x < other { x } else { other }));
        assert_lanes!(
            |s| s.splat(1.0).unless_below(s.load(&EDGES), s.splat(other)),
            EDGES.map(|x| if x < other { 0.0 } else { 1.0 })
        );
    }
}

#[test]
fn a_tie_rounds_to_even() {
    let ties: Line = from_fn(|lane| lane as f32 - 7.5);
    assert_lanes!(|s| s.load(&ties).round().to_floats(), ties.map(|tie| tie.round_ties_even() + 0.0));
}

#[test]
fn every_half_widens_exactly() {
    let halves: Vec<_> = (0..=u16::MAX).map(half::f16::from_bits).filter(|half| !half.is_nan()).collect();
    for halves in halves.windows(WIDTH) {
        let bytes = from_fn(|at| halves[at / 2].to_le_bytes()[at % 2]);
        let expected = from_fn(|lane| halves[lane].to_f32_const());
        assert_lanes!(|s| s.load_halves(&bytes), expected);
        assert_lanes!(|s| s.load_shorts(&bytes).cast_halves(), expected);
    }
}

#[test]
fn sums_follow_their_order() {
    let mut rng = strata_gguf::Rng::new(1);
    for _ in 0..100 {
        let lines: [Line; 4] = from_fn(|_| from_fn(|_| rng.normal()));
        let expected = Floats::sums(lines.each_ref().map(|line| Portable.load(line)));
        for isa in Isa::available() {
            let [a, b, c, d] = &lines;
            let sums =
                with_simd!(isa.verify().unwrap(), |s| Floats::sums([s.load(a), s.load(b), s.load(c), s.load(d)]));
            assert_eq!(sums, expected, "{isa}");
        }
    }
}
