//! The `strftime_now` function.

use jiff::Timestamp;
use jiff::fmt::strtime::{BrokenDownTime, Config};
use minijinja::{Error, State};

pub(super) fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    // A directive may ask for padding.
    state.consume_fuel(64 * format.len() as u64)?;
    Ok(today(format))
}

pub(in crate::chat) fn today(format: &str) -> String {
    strftime(format, Timestamp::now())
}

/// Formats a time in UTC. What is no directive stays as it is, as in Python.
fn strftime(format: &str, time: Timestamp) -> String {
    let time = BrokenDownTime::from(time);
    time.to_string_with_config(&Config::new().lenient(true), format).unwrap_or_default()
}

#[test]
fn dates_follow_the_calendar() {
    let at = |format, seconds| strftime(format, Timestamp::from_second(seconds).unwrap());
    assert_eq!(at("%A %d %b %Y %H:%M:%S", 1_709_210_096), "Thursday 29 Feb 2024 12:34:56");
    assert_eq!(at("%B %-d, %Y-%m, %a %y 100%", 1_735_689_600), "January 1, 2025-01, Wed 25 100%");
}
