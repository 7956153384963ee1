//! What happens to a row between two sublayers, in one kernel.

use super::{Lowering, Rows};
use crate::fuse::{Between, NormAdd, Normed};
use crate::kernel::args::{AddedNorm, NormedOut, RmsNorm};
use crate::kernel::{Constants, Launch};
use strata_ops::Normalize;

impl Lowering<'_> {
    pub(super) fn between(&mut self, Between { experts, added, normed }: Between) {
        let first_input = experts.map(|op| op.stream).or(added.map(|op| op.input));
        let input = self.view(match normed {
            Some(Normed::Op(op)) => first_input.unwrap_or(op.input),
            Some(Normed::Head(head)) => first_input.unwrap_or(head.input),
            None => first_input.expect("a run has a step"),
        });
        let (sum, mut constants) = match experts.map(|op| self.experts(op)) {
            Some((sum, constants)) => (Some(sum), constants),
            None => (None, Constants::new()),
        };
        constants = constants.with_some("ADDED_WEIGHT", added.map(|op| op.norm.weight.is_some()));
        let own = added.map_or(1, |added| added.parts);
        let added = added.map(|NormAdd { norm, stream, scale, .. }| AddedNorm {
            norm: self.norm_weight(norm),
            stream: self.address(stream),
            eps: norm.eps,
            scale,
        });
        let end = match normed {
            Some(Normed::Op(&Normalize { ref norm, out, parts, column, width, .. })) => {
                Some((norm, self.view(out), parts, column, width))
            }
            Some(Normed::Head(head)) => head.norm.as_ref().map(|norm| (norm, self.head_input(head), 1, 0, input.width)),
            None => None,
        };
        let (parts, width) = end.map_or((own, input.width / own), |(_, _, parts, _, width)| (parts, width));
        let mut args = RmsNorm { input: input.address, sum, added, normed: None };
        if let Some((norm, out, _, column, _)) = end {
            let weights = norm.weight.as_ref().map_or(0, |weight| weight.columns() * weight.rows() / width);
            constants = constants.with("WEIGHTS", weights);
            args.normed = Some(NormedOut {
                norm: self.norm_weight(norm),
                out: out.output(),
                width: out.width,
                column,
                eps: norm.eps,
            });
            self.wrote(out, out.width == parts * width);
        }

        let name = match (&args.sum, &args.added, end) {
            (_, Some(_), _) => "norm_add",
            (Some(_), _, Some(_)) => "expert_sum_norm",
            (Some(_), _, None) => "expert_sum",
            (None, ..) => "norm",
        };
        let threads = (width / 4).next_multiple_of(32).min(if matches!(self.rows, Rows::Decode(_)) || width > 8192 {
            512
        } else {
            256
        });
        let constants = constants.with("WIDTH", width).with("THREADS", threads);
        let constants = constants.with("PARTS", parts).with("INPUTS", input.width / width);
        self.push(Launch::new(args, constants, [self.count(), parts, 1], threads).named(name));
        if let Some(Normed::Head(head)) = normed {
            self.logits(head);
        }
    }
}
