//! A pass over a decode step, which has each router work out the norm before it.

use super::Step;
use crate::kernel::args::{NormedProject, Project, RmsNorm};
use crate::kernel::{Args, Constant, Constants, Launch};
use crate::{Address, Gpu};
use strata_ops::MAX_WINDOW;
use strata_ops::exact::{LANES, SPAN};

/// What the kernel declares of shared memory, at most.
const DECLARED_BYTES: usize = 2 << 10;

/// The joined launch takes the norm's place, so that the norm is still complete when it is said to be.
pub(super) fn join_norms(steps: &mut Vec<Step>, gpu: &Gpu) {
    let mut at = 0;
    while at < steps.len() {
        if let [Step::Launch(norm), Step::Done(_), Step::Launch(router), ..] = &mut steps[at..]
            && let Some(both) = joined(norm, router, gpu)
        {
            **norm = both;
            steps.remove(at + 2);
        }
        at += 1;
    }
}

fn joined(norm: &Launch, router: &Launch, gpu: &Gpu) -> Option<Launch> {
    let (
        &Args::RmsNorm(RmsNorm { input: stream, sum: None, added: None, normed: Some(ref normed) }),
        &Args::Project(Project { input, rows, ref parts, .. }),
    ) = (&norm.args, &router.args)
    else {
        return None;
    };
    let (width, each) = (normed.width, router.kernel.constants.get("PARTS")?);
    let is_whole = norm.grid[1] == 1 && norm.kernel.constants.get("WIDTH") == Some(&width.into());
    // Blocks that share a row cannot also write it.
    let is_apart = stream != normed.out.values;
    let is_float = |part: &Vec<_>| matches!(part[0], Constant::Weights(weights) if weights.ty.is_float());
    let feeds = router.name == "router"
        && normed.out.values == input.values
        && matches!(each, Constant::Parts(each) if each.iter().all(is_float));
    // A router has few blocks, so its rows are shared out over the cores that it leaves idle.
    let (across, product_bytes) = (router.grid[0], router.shared_bytes);
    let own_rows = rows.div_ceil((gpu.cores / across).max(1));
    let shared = product_bytes + own_rows * width * size_of::<f32>();
    // With fewer spans than warps, some would not reach the norm together with the others.
    let fits = rows <= MAX_WINDOW
        && shared + DECLARED_BYTES <= gpu.shared_bytes
        && width.is_multiple_of(SPAN)
        && width >= LANES * SPAN;
    (is_whole && is_apart && normed.norm != Address::NULL && feeds && fits).then(|| {
        let (norm, eps, parts) = (normed.norm, normed.eps, parts.clone());
        let args = NormedProject { stream, norm, normed: normed.out, eps, rows, product_bytes, parts };
        let constants = Constants::new().with("WIDTH", width).with("PARTS", each.clone());
        let launch = Launch::new(args, constants, [across, rows.div_ceil(own_rows), 1], router.threads);
        launch.with_shared(shared).named("norm_router").moving(router.traffic)
    })
}
