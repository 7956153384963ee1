//! How far each kind of arithmetic may stray, as a share of a row's root mean square.

use crate::{ARGUMENTS, Outcome};
use std::cell::RefCell;
use strata_oracles::{Bound, Errors};

/// Values that are only moved.
pub const EXACT: Bound = Bound { median: 0.0, worst: 0.0 };

/// Sums in f32.
pub const SINGLE: Bound = Bound { median: 1e-6, worst: 3e-5 };

/// Operands or results rounded to f16, whose steps are 2⁻¹¹ to 2⁻¹⁰ of a value.
pub const HALF: Bound = Bound { median: 6e-4, worst: 1e-2 };

/// Activations rounded to int8, which the interpreter rounds alike, save for one in 10⁴ that lies on an edge.
pub const SAME_INT8: Bound = Bound { median: SINGLE.median, worst: 2e-2 };

/// Activations rounded to int8, which the interpreter leaves whole. A step is about 2% of a typical value.
pub const INT8: Bound = Bound { median: 8e-3, worst: 6e-2 };

/// A bound for several roundings in a row, or for one that an exponential magnifies.
pub fn times(factor: f64, bound: Bound) -> Bound {
    Bound { median: factor * bound.median, worst: factor * bound.worst }
}

thread_local! {
    static LABEL: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs a test, whose name then heads the errors that it prints.
pub fn labelled(name: String, test: impl FnOnce() -> Outcome) -> Outcome {
    LABEL.set(name);
    test()
}

/// Ends a comparison.
pub fn judge(errors: &Errors) -> Outcome {
    if ARGUMENTS.nocapture {
        LABEL.with_borrow(|name| eprintln!("{name}: {errors}"));
    }
    Ok(errors.finish()?)
}
