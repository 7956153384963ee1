//! The head.

use super::Lowering;
use super::shapes::{Groups, Write};
use crate::Address;
use crate::kernel::args::{Choose, Sift};
use crate::kernel::{Constants, Launch};
use crate::layout::{SUMMARIES, Sifting, View};
use strata_ops::Head;
use strata_ops::sift::{Sieve, TILE};

/// Sifts a row of logits. The sieve's lists are in their places.
pub fn sift(logits: Address, vocabulary: usize, places: Sifting, sieve: &Sieve) -> Launch {
    let ((above_token, above_logit), tiles) = (sieve.above.unwrap_or_default(), vocabulary.div_ceil(TILE));
    let args = Sift {
        logits,
        changes: places.changes,
        starts: (0..=tiles).map(|tile| sieve.changes_in(tile).start).collect(),
        mask: sieve.mask.map_or(Address::NULL, |_| places.mask),
        tiles: places.tiles,
        best: places.best,
        vocabulary,
        count: sieve.count,
        above_token: above_token as usize,
        above_logit,
        has_above: sieve.above.is_some(),
        inverse_temperature: sieve.draw.map_or(0.0, |draw| draw.temperature.recip().min(f32::MAX)),
        share: sieve.draw.map_or(0.0, |draw| draw.shares[1] as f32),
        probe: sieve.probe as usize,
    };
    Launch::new(args, Constants::new().with("TILES", tiles), [tiles, 1, 1], 256)
}

impl Lowering<'_> {
    /// What the head's product reads.
    pub(super) fn head_input(&self, head: &Head) -> View {
        View { width: self.view(head.input).width, ..self.target.layout.normed }
    }

    /// A head that has no norm.
    pub(super) fn bare_head(&mut self, head: &Head) {
        self.copy(self.count(), self.view(head.input), self.head_input(head));
        self.logits(head);
    }

    /// The product, and the best token of each row.
    pub(super) fn logits(&mut self, head: &Head) {
        let (layout, vocabulary, input) = (self.target.layout, head.matrix.rows.len(), self.head_input(head));
        let logits = View { address: layout.logits, width: vocabulary, ..self.view(head.input) };
        let write = Write::Set { scale: head.scale, cap: head.cap };
        self.products("head", input, &[(&head.matrix, logits)], Groups::whole(input), write);
        let args = Choose { logits: logits.address, summaries: layout.host.summaries, vocabulary };
        self.push(Launch::new(args, Constants::new(), [SUMMARIES, self.count(), 1], 512));
    }
}
