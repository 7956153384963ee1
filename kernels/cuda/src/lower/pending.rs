//! Work that waits for the next operation, whose kernel may do it in passing and so save a launch.

use super::{Lowering, Step};
use crate::kernel::{Args, Kernel};
use crate::layout::View;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// The addition of experts' results to a stream: `expert_sum.cuh`.
    ExpertSum,
    /// The steps of `rms_norm.cu` but the last.
    NormAdd,
    /// `add_slices.cu`.
    Slices,
}

/// The first macros and arguments of a kernel.
pub struct Pending {
    pub work: Work,
    /// The buffers that it will write last.
    pub results: Vec<View>,
    pub kernel: Kernel,
    pub args: Args,
}

impl Pending {
    /// The place of a buffer among the results.
    pub fn place_of(&self, view: View) -> Option<usize> {
        self.results.iter().position(|result| result.address == view.address)
    }
}

impl Lowering<'_> {
    /// Takes over the pending work if it is of one of these kinds and makes `input`. Other work is launched.
    pub(super) fn take_pending(&mut self, kinds: &[Work], input: View) -> Option<Pending> {
        let taken = self.pending.take_if(|pending| kinds.contains(&pending.work) && pending.place_of(input).is_some());
        self.launch_pending();
        taken
    }

    pub(super) fn launch_pending(&mut self) {
        let Some(Pending { work, results, kernel, args }) = self.pending.take() else { return };
        match work {
            Work::ExpertSum => self.launch_norm("expert_sum", results[0], results[0].width, 1, kernel, args),
            Work::NormAdd => self.launch_norm("norm_add", results[0], results[0].width, 1, kernel, args),
            Work::Slices => self.add_slices(&results, kernel, args),
        }
        self.steps.push(Step::Done(self.lowered));
    }
}
