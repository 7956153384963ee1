//! The positions in a prompt at which checkpoints are saved.
//!
//! A checkpoint costs a copy of the state, and one more batch unless a batch ends there anyway. So they are kept as far
//! apart as the tokens that could be read in that time. Only the end of the last message may be closer, since the next
//! turn starts there and the batch after it is tiny.

use super::Start;
use strata_ops::kv::PAGE_CELLS;

/// The positions at which to save the state while a prompt of `length` is read in batches of `span`, ascending.
pub(crate) fn checkpoint_positions(
    start: &Start,
    length: usize,
    boundaries: &[usize],
    span: usize,
    spacing: usize,
) -> Vec<usize> {
    let mut positions: Vec<usize> = Vec::new();
    let mut add = |position: usize, spacing: usize| {
        let position = position.min(length - 1);
        let apart = positions.iter().chain([&start.last_checkpoint]).all(|other| other.abs_diff(position) >= spacing);
        if position >= start.position && apart {
            positions.push(position);
        }
    };
    let mut boundaries = boundaries.to_vec();
    boundaries.sort_unstable();
    // Where this prompt parted from an earlier one, the next is likely to part too.
    add(start.shared, spacing);
    if let Some(&last) = boundaries.last() {
        add(last, spacing.min(PAGE_CELLS.max(length.saturating_sub(last))));
    }
    // The message before the last stays in an edit, and the first is often shared.
    // Without them, the next prompt may differ from this one in its last few tokens.
    let (before, near_the_end) = (boundaries.iter().nth_back(1), (length - 1) / PAGE_CELLS * PAGE_CELLS);
    before.into_iter().chain([&near_the_end]).chain(boundaries.first()).for_each(|&position| add(position, spacing));
    // An edit is read from about twice its distance from the end.
    let mut distance = span.max(spacing);
    while distance < length {
        add(start.position + (length - distance).saturating_sub(start.position) / span * span, spacing);
        distance *= 2;
    }
    positions.sort_unstable();
    positions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_are_few_and_thicken_toward_the_end() {
        let fresh = Start { slot: 0, position: 0, prompt: 0, shared: 0, last_checkpoint: 0 };
        assert_eq!(checkpoint_positions(&fresh, 4096, &[], 4096, 64), [4032]);
        assert_eq!(checkpoint_positions(&fresh, 64, &[10, usize::MAX], 4096, 64), [0; 0]);
        assert_eq!(checkpoint_positions(&fresh, 1000, &[200, 300, 500, 990], 4096, 64), [200, 500, 990]);
        assert_eq!(checkpoint_positions(&fresh, 65536, &[], 4096, 64), [32768, 49152, 57344, 61440, 65472]);
        let turn = Start { slot: 0, position: 16384, prompt: 0, shared: 16400, last_checkpoint: 16384 };
        assert_eq!(checkpoint_positions(&turn, 16600, &[100, 16590], 32768, 1024), [16590]);
        assert_eq!(checkpoint_positions(&turn, 16600, &[], 32768, 1024), [0; 0]);
    }
}
