//! How far the stages of an engine work at once.

use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;

/// The fewest rows of a prompt that are worth a batch of their own: on a GPU with every expert, and on one that fetches
/// most of the missing ones again for each batch.
const RESIDENT_ROWS: usize = 1024;
const STREAMING_ROWS: usize = 8192;

/// Each stage gets at most this many batches of a turn, beyond which there is little to gain.
const BATCHES_A_STAGE: usize = 4;

/// A request can be cancelled only between turns, so a turn reads no more rows for the sake of that.
const TURN_ROWS: usize = 32768;

/// Smaller batches cost time, and gain it back only if no stage takes more than this share of all.
const BALANCED: f64 = 2.0 / 3.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Overlap {
    /// The batches of a prompt that may be under way.
    pub(crate) depth: usize,
    /// The groups into which the requests that decode are parted, each a step of its own.
    pub(crate) groups: usize,
    span: usize,
    least_rows: usize,
}

impl Overlap {
    /// For stages that take these times for a token. Those that `share_a_card` gain nothing from smaller batches.
    pub(super) fn new(seconds: &[f64], span: usize, streams: bool, share_a_card: bool) -> Self {
        let (depth, all) = (seconds.len(), seconds.iter().sum::<f64>());
        let gains = !share_a_card && seconds.iter().all(|&own| own <= BALANCED * all);
        let least_rows = match gains {
            true => span.min(if streams { STREAMING_ROWS } else { RESIDENT_ROWS }),
            false => span,
        };
        Self { depth, groups: if gains { depth } else { 1 }, span, least_rows }
    }

    /// The most rows of a prompt in one turn.
    pub(crate) fn turn_rows(self) -> usize {
        let batches = (TURN_ROWS / self.span).clamp(self.depth, BATCHES_A_STAGE * self.depth);
        self.span * if self.depth > 1 { batches } else { 1 }
    }

    /// The batches of a turn's rows.
    pub(crate) fn batches(self, rows: Range<usize>) -> Vec<Range<usize>> {
        let count =
            (rows.len() / self.least_rows).min(BATCHES_A_STAGE * self.depth).max(rows.len().div_ceil(self.span));
        let size = rows.len().div_ceil(count).next_multiple_of(PAGE_CELLS);
        rows.clone().step_by(size).map(|start| start..rows.end.min(start + size)).collect()
    }
}

#[test]
fn a_prompt_is_cut_only_where_stages_gain_by_it() {
    let sizes = |seconds: &[f64], streams, rows| {
        let overlap = Overlap::new(seconds, if streams { 16384 } else { 4096 }, streams, false);
        overlap.batches(7..7 + overlap.turn_rows().min(rows)).iter().map(Range::len).collect::<Vec<_>>()
    };
    assert_eq!(sizes(&[1.0], false, 9000), [4096]);
    assert_eq!(sizes(&[1.0, 1.0], false, 4096), [1024; 4]);
    assert_eq!(sizes(&[1.0, 1.0], false, 1 << 20), [4096; 8]);
    assert_eq!(sizes(&[1.0, 9.0], false, 8192), [4096; 2]);
    assert_eq!(sizes(&[1.0, 1.0], true, 9000), [9000]);
    assert_eq!(sizes(&[1.0, 1.0], true, 1 << 20), [8192; 4]);
}
