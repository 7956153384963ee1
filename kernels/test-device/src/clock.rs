//! How long kernels take on a card that is a fifth as fast as an H100.

use std::time::Duration;
use strata_gpu::kernel::args::Segment;
use strata_gpu::kernel::{Args, Constant, Launch};

/// After this long, a watchdog ends a submission.
pub const WATCHDOG: Duration = Duration::from_secs(2);

/// Multiply-adds a second, from what an H100 reaches with q8_0 and f16 cells.
const DENSE: f64 = 130e12 / 5.0;
const GATHERED: f64 = 100e12 / 5.0;

/// The time of a launch, where that can be long.
pub fn time(launch: &Launch) -> Duration {
    let int = |wanted| match launch.kernel.constants.iter().find(|&(name, _)| name == wanted) {
        Some((_, &Constant::Int(number))) => number,
        _ => 0,
    };
    let attention = |rows: usize, cells: usize| (2 * rows * cells * int("HEADS") * int("HEAD")) as f64;
    let end = |segment: Segment| segment.position + segment.rows;
    Duration::from_secs_f64(match &launch.args {
        Args::AttentionPrompt(args) => attention(args.segment.rows, end(args.segment)) / DENSE,
        Args::AttentionGather(args) if int("WINDOW") + int("BLOCK") == 0 => {
            attention(args.rows.chunk.rows, end(args.rows.chunk)) / GATHERED
        }
        Args::AttendAll(args) => attention(128 * launch.grid[0], args.rows) / DENSE,
        _ => 0.0,
    })
}
