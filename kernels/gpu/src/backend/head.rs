//! Applies the head, and reads the best tokens.

use super::GpuBackend;
use crate::Address;
use crate::layout::{SUMMARIES, SUMMARY_BYTES};
use std::ops::Range;
use strata_ops::{Backend, BatchKind, Choice, Error, Result};

impl GpuBackend {
    pub(super) fn score(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        let (setup, last) = (self.setup.clone(), self.last()?);
        let head =
            setup.program[last.stage].head.as_ref().ok_or_else(|| Error::Refused("this stage has no head".into()))?;
        if rows.is_empty() || rows.end > last.rows || rows.len() > setup.limits.decode_rows {
            let (count, most) = (last.rows, setup.limits.decode_rows);
            return Err(Error::Refused(format!(
                "the head takes 1 to {most} of the batch's {count} rows, not {rows:?}"
            )));
        }
        if last.frame.kind == BatchKind::Prompt {
            for launch in setup.target().head(head, &last.frame, rows.clone()) {
                self.executor.launch(&launch, BatchKind::Prompt, 0)?;
            }
        } else if !setup.tiered {
            self.waiter.wait(&*self.executor.queue, (last.stage.index(), last.rows))?;
        }
        self.finish()?;
        self.last.iter_mut().for_each(|last| last.scored = rows.clone());
        let first =
            setup.layout.host.summaries + (rows.start - self.last()?.first_on_device()) * SUMMARIES * SUMMARY_BYTES;
        let words = self.host.slice::<u32>(first, rows.len() * SUMMARIES * SUMMARY_BYTES / 4);
        Ok(words.as_chunks().0.chunks(SUMMARIES).map(choice).collect())
    }

    /// Where the logits of a row lie that was scored, and how many they are.
    pub(super) fn logits_of(&self, row: usize) -> Result<(Address, usize)> {
        let (setup, last) = (&self.setup, self.last()?);
        let head = setup.program[last.stage].head.as_ref().filter(|_| last.scored.contains(&row));
        let vocabulary = head.ok_or_else(|| Error::Refused(format!("row {row} has no logits")))?.matrix.rows.len();
        Ok((setup.layout.logits + 4 * (row - last.first_on_device()) * vocabulary.next_multiple_of(16), vocabulary))
    }
}

/// Merges the summaries of `choose`: the largest logit, its token, and the mass.
fn choice(summaries: &[[u32; 4]]) -> Choice {
    let parts =
        || summaries.iter().map(|&[largest, token, mass, _]| (f32::from_bits(largest), token, f32::from_bits(mass)));
    let best = parts().reduce(|a, b| if b.0 > a.0 || (b.0 == a.0 && b.1 < a.1) { b } else { a });
    let (top, token, _) = best.expect("a row has summaries");
    Choice { token, probability: 1.0 / parts().map(|(largest, _, mass)| mass * (largest - top).exp()).sum::<f32>() }
}
