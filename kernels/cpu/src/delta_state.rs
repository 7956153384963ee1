//! How a delta rule's state lies in a sequence's memory.

use crate::simd::WIDTH;
use strata_ops::*;

/// The positions that a convolution remembers: its taps before a window, and the window.
pub const HISTORY: usize = DELTA_TAPS - 1 + MAX_WINDOW;

/// A value head's strips, and then its log.
pub fn head_len(spec: &StateSpec) -> usize {
    DELTA_HEAD * DELTA_HEAD + (MAX_WINDOW - 1) * log_row(spec.decays.count())
}

/// The values in one sequence's state: the value heads, and then the history of each head of channels.
pub fn state_len(spec: &StateSpec) -> usize {
    spec.value_heads * head_len(spec) + spec.channels() * HISTORY
}

/// A logged row is its key, its `δ`, and lines that start with its decays.
pub const fn log_row(decays: usize) -> usize {
    2 * DELTA_HEAD + decays.next_multiple_of(WIDTH)
}
