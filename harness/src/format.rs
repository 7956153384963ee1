//! Numbers for people, and text that stays text wherever it is put.

use crate::stats::Estimate;

/// The sizes that are written out. Beyond them, nobody can count the digits.
const PLAIN: std::ops::Range<f64> = 1e-7..1e12;

/// At least three digits, and no fraction where three are enough without one.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size > 0.0 && !PLAIN.contains(&size) => format!("{value:.2e}"),
        size if size > 0.0 && size < 1e-3 => fraction(value),
        size if size >= 99.95 || value.fract() == 0.0 => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        size if size >= 1.0 => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// Three digits after however many zeros, where the digits of a small figure matter.
pub fn fraction(value: f64) -> String {
    let rounded = format!("{value:.2e}");
    match rounded.split_once("e-").and_then(|(_, zeros)| zeros.parse::<usize>().ok()) {
        Some(zeros) if PLAIN.contains(&value.abs()) => format!("{value:.0$}", zeros + 2),
        _ => number(value),
    }
}

/// As in `1 arm` and `2 arms`.
pub fn count(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// A figure and its interval.
pub fn estimate(estimate: &Estimate, show: fn(f64) -> String) -> String {
    let interval = estimate.interval.map(|interval| format!(" [{}, {}]", show(interval.low), show(interval.high)));
    show(estimate.value) + &interval.unwrap_or_default()
}

pub fn percent(ratio: f64) -> String {
    format!("{:.1}%", 100.0 * ratio)
}

pub fn change(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

/// One line, with nothing that a terminal would act on or XML forbids.
pub fn plain(text: &str) -> String {
    text.trim().replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

pub fn xml(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A cell that no spreadsheet takes for a formula.
pub fn cell(text: &str) -> String {
    let text = plain(text);
    if text.starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// Text that makes no tag, link, emphasis, mention or new cell. Spans in backticks stay code.
pub fn markdown(text: &str) -> String {
    let text = plain(text);
    let has_spans =
        text.matches('`').count().is_multiple_of(2) && !text.contains("``") && !text.contains(['<', '\\', '[']);
    let characters: Vec<char> = text.chars().collect();
    let is_word = |at: Option<usize>| at.and_then(|at| characters.get(at)).is_some_and(|c| c.is_alphanumeric());
    let (mut out, mut in_span) = (String::new(), false);
    for (at, &c) in characters.iter().enumerate() {
        in_span ^= has_spans && c == '`';
        match c {
            '|' => out += "\\|",
            '`' if has_spans => out.push(c),
            _ if in_span => out.push(c),
            '<' | '>' | '&' => out += &xml(&c.to_string()),
            '@' => out += "@&#8203;",
            '_' if is_word(at.checked_sub(1)) && is_word(Some(at + 1)) => out.push(c),
            '(' | ':' if at > 0 && characters[at - 1] == ']' => out.extend(['\\', c]),
            '\\' | '`' | '*' | '_' | '~' | '#' | '!' | '$' => out.extend(['\\', c]),
            _ => out.push(c),
        }
    }
    out
}

/// One word for a POSIX shell, or on Windows for PowerShell.
pub fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=:/.%".contains(c) || c == std::path::MAIN_SEPARATOR) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', if cfg!(windows) { "''" } else { r"'\''" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(cell(" =SUM(A1)"), "'=SUM(A1)");
        assert_eq!(markdown("`q8_0` a|b\n*c* q4_0"), "`q8_0` a\\|b \\*c\\* q4_0");
        assert_eq!(markdown("`<b>` ![a](b)"), "\\`&lt;b&gt;\\` \\![a]\\(b)");
        assert_eq!(xml("<a b=\"\u{1}\">"), "&lt;a b=&quot; &quot;&gt;");
    }

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!(
            [22_000.4, 99.97, 12.34, 1.234, 0.5312, 64.0].map(number),
            ["22000", "100", "12.3", "1.23", "0.531", "64"]
        );
        assert_eq!(
            [3.53e-4, 9.997e-4, -1e-7, 2.5e9].map(number),
            ["0.000353", "0.00100", "-0.000000100", "2500000000"]
        );
        assert_eq!([0.004_334, 0.0, 1.234].map(fraction), ["0.00433", "0", "1.23"]);
        assert_eq!([8.18e-9, 1.429e49].map(fraction), ["8.18e-9", "1.43e49"]);
    }
}
