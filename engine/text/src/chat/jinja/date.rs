//! The `strftime_now` function.

use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::{Error, State};

pub(super) fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    state.consume_fuel(format.len() as u64)?;
    Ok(today(format))
}

pub(in crate::chat) fn today(format: &str) -> String {
    strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
}

/// Formats a Unix time in UTC, with the directives that templates use.
fn strftime(format: &str, seconds: u64) -> String {
    const MONTHS: &str = "January February March April May June July August September October November December";
    const DAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
    let (mut year, mut month, mut day) = (1970u64, 0, seconds / 86_400);
    let weekday = DAYS[(day % 7) as usize];
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < length {
            break;
        }
        (year, month, day) = (year + u64::from(month == 11), (month + 1) % 12, day - length);
    }
    let name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let two = |number: u64| format!("{number:02}");
    [
        ("%Y", year.to_string()),
        ("%m", two(month as u64 + 1)),
        ("%d", two(day + 1)),
        ("%-d", (day + 1).to_string()),
        ("%B", name.to_owned()),
        ("%b", name[..3].to_owned()),
        ("%A", weekday.to_owned()),
        ("%H", two(seconds / 3600 % 24)),
        ("%M", two(seconds / 60 % 60)),
        ("%S", two(seconds % 60)),
    ]
    .iter()
    .fold(format.to_owned(), |text, (directive, value)| text.replace(directive, value))
}

#[test]
fn dates_follow_the_calendar() {
    assert_eq!(strftime("%A %d %b %Y %H:%M:%S", 1_709_210_096), "Thursday 29 Feb 2024 12:34:56");
    assert_eq!(strftime("%B %-d, %Y-%m", 1_735_689_600), "January 1, 2025-01");
}
