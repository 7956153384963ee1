//! The head.

use super::Lowering;
use super::shapes::{Groups, Write};
use crate::kernel::args::Choose;
use crate::kernel::{Constants, Launch};
use crate::layout::{SUMMARIES, View};
use strata_ops::Head;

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
