//! Messages on standard error.

use std::fmt;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// The message alone, after `error:` or `warning:` where that applies.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => writer.write_str("error: ")?,
            Level::WARN => writer.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Logs at the level that `STRATA_LOG` names, or at `info`. Errors are always shown.
pub(crate) fn start() {
    let named = std::env::var("STRATA_LOG").ok().filter(|name| !name.is_empty());
    let level = named.as_ref().map_or(Some(Level::INFO), |name| name.parse().ok());
    // Reporting a failed write would panic, and a server must outlive the reader of its log.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_max_level(level.unwrap_or(Level::INFO))
        .with_writer(std::io::stderr)
        .event_format(Plain)
        .init();
    if let (Some(name), None) = (named, level) {
        tracing::warn!("STRATA_LOG={name} is not error, warn or info, so the level is info");
    }
}
