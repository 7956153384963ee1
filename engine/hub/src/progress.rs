//! Progress on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on standard error that counts bytes. It is hidden off a terminal, where the log line stands for it.
pub(crate) fn bytes(task: String, total: u64) -> ProgressBar {
    tracing::info!("{task} ({})", indicatif::HumanBytes(total));
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(total).with_style(style).with_message(task).with_finish(ProgressFinish::AndClear)
}
