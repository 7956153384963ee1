//! The checks and bookkeeping of batches that all backends share.

use crate::{Batch, BatchKind, Error, Limits, MAX_WINDOW, Op, Result, Segment, Stage};
use strata_gguf::Tensor;

impl Batch<'_> {
    /// Refuses a batch that a stage cannot take, or that breaks the rules of its kind or the limits.
    pub fn check(&self, stage: &Stage, limits: &Limits) -> Result<()> {
        self.check_segments(limits)?;
        if self.kind == BatchKind::Prompt && !stage.prompts {
            return Err(Error::Refused("this stage takes no prompt batches".into()));
        }
        if let Some((&token, vocabulary)) = self.tokens.iter().max().zip(stage.tables().map(Tensor::rows).min())
            && token as usize >= vocabulary
        {
            return Err(Error::Refused(format!("token {token} is beyond the vocabulary of {vocabulary}")));
        }
        if self.feed.is_none() && stage.ops().any(|op| matches!(op, Op::Feed { .. })) {
            return Err(Error::Refused("this stage needs a batch with a feed".into()));
        }
        if self.horizon().is_some() && (self.kind != BatchKind::Prompt || self.tokens.len() > limits.chunk) {
            return Err(Error::Refused(format!(
                "rows that see each other must be a prompt of at most {}",
                limits.chunk
            )));
        }
        Ok(())
    }

    /// If the rows [see each other](crate::Feed::is_mutual), the last position.
    pub fn horizon(&self) -> Option<usize> {
        let last = self.segments.last().filter(|_| self.feed.is_some_and(|feed| feed.is_mutual()))?;
        Some(last.position + last.rows - 1)
    }

    fn check_segments(&self, limits: &Limits) -> Result<()> {
        let (most_rows, most_in_segment) = match self.kind {
            BatchKind::Prompt => (limits.span, limits.span),
            BatchKind::Decode => (limits.decode_rows, MAX_WINDOW),
        };
        let rows = self.segments.iter().map(|segment| segment.rows).fold(0, usize::saturating_add);
        if rows != self.tokens.len() || !(1..=most_rows).contains(&rows) {
            let tokens = self.tokens.len();
            return Err(Error::Refused(format!("a batch has {rows} rows and {tokens} tokens; 1 to {most_rows} fit")));
        }
        for (index, segment) in self.segments.iter().enumerate() {
            let fits = segment.slot < limits.sequences
                && segment.rows <= most_in_segment
                && segment.tentative < segment.rows
                && segment.position.saturating_add(segment.rows) <= limits.context
                && self.segments[..index].iter().all(|other| other.slot != segment.slot)
                && (self.kind == BatchKind::Decode || (index == 0 && segment.tentative == 0));
            if !fits {
                return Err(Error::Refused(format!(
                    "{segment:?} does not fit a {:?} batch with {limits:?}",
                    self.kind
                )));
            }
        }
        Ok(())
    }

    /// Refuses a batch that is too long to be [traced](crate::Backend::trace).
    pub fn check_traceable(&self, limits: &Limits) -> Result<()> {
        let (rows, most) = (self.tokens.len(), limits.chunk);
        if self.kind == BatchKind::Prompt && rows > most {
            return Err(Error::Refused(format!("a traced prompt has {rows} rows, and a chunk holds {most}")));
        }
        Ok(())
    }
}

/// How far a sequence's recurrent states have come.
///
/// The states hold the firm rows alone. For each tentative row a backend logs the decay, the key and `δ`, and the
/// next segment first replays the accepted ones: the same arithmetic as before, so the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    firm: usize,
    tentative: usize,
}

impl Progress {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 8;

    /// Moves past a segment, and returns how many logged rows must be replayed before it.
    pub fn advance(&mut self, segment: &Segment) -> Result<usize> {
        let replay = self.replay(segment.position)?;
        *self = Self { firm: segment.position + segment.rows - segment.tentative, tentative: segment.tentative };
        Ok(replay)
    }

    fn replay(self, position: usize) -> Result<usize> {
        let reach = self.firm..=self.firm + self.tentative;
        match position {
            0 => Ok(0),
            _ if reach.contains(&position) => Ok(position - self.firm),
            _ => Err(Error::Refused(format!("a recurrent state at {reach:?} cannot continue at {position}"))),
        }
    }

    /// Its form in a saved state.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        ((self.firm * MAX_WINDOW + self.tentative) as u64).to_le_bytes()
    }

    /// The inverse of [`to_bytes`](Self::to_bytes). A sequence with recurrent states gives the position where it will
    /// continue, and is refused if it cannot.
    pub fn from_bytes(bytes: [u8; Self::BYTES], position: Option<usize>) -> Result<Self> {
        let packed = u64::from_le_bytes(bytes) as usize;
        let progress = Self { firm: packed / MAX_WINDOW, tentative: packed % MAX_WINDOW };
        position.map_or(Ok(0), |position| progress.replay(position)).map(|_| progress)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_continues_only_within_its_tentative_rows() {
        let segment = |position, rows, tentative| Segment { slot: 0, position, rows, tentative };
        let mut progress = Progress::default();
        assert_eq!(progress.advance(&segment(0, 10, 0)).unwrap(), 0);
        assert_eq!(progress.advance(&segment(10, 4, 3)).unwrap(), 0);
        assert_eq!(Progress::from_bytes(progress.to_bytes(), Some(12)).unwrap(), progress);
        assert!(Progress::from_bytes(progress.to_bytes(), Some(15)).is_err());
        assert!(progress.advance(&segment(10, 1, 0)).is_err());
        assert!(progress.advance(&segment(15, 1, 0)).is_err());
        assert_eq!(progress.advance(&segment(13, 1, 0)).unwrap(), 2);
        assert_eq!(progress.advance(&segment(0, 1, 0)).unwrap(), 0);
    }
}
