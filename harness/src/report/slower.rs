//! Where a gate's regression comes from, by the profiles of both sides.

use super::Report;
use super::document::Block;
use super::sections::section;
use crate::assess::Change;
use crate::evidence::{Operation, Profile};
use crate::format::{change, number};
use crate::metric::MIB;
use std::collections::BTreeSet;

const MOST_NAMED: usize = 8;

/// The share of its phase's time that an operation must add, if its calls and bytes have not risen.
const LEAST_SHARE: f64 = 0.005;

pub fn blocks(report: &Report) -> Vec<Block> {
    let regressed =
        report.assessment.comparisons.iter().filter(|it| report.is_gate() && it.change == Change::Regressed);
    let mut blocks = Vec::new();
    for (arm, against) in regressed.map(|it| (&it.arm, &it.against)).collect::<BTreeSet<_>>() {
        let profile = |arm: &str| report.run_of(arm)?.profiles.get(arm);
        let Some((head, base)) = profile(arm).zip(profile(against)) else { continue };
        let names = ["phase", "operation", "base ms", "head ms", "change", "calls", "MiB"];
        blocks.extend(match rows(head, base) {
            rows if rows.is_empty() => {
                vec![Block::Text(format!("No operation of `{arm}` slowed, so look between them."))]
            }
            rows => section(&format!("Operations that slowed in `{arm}`"), &names, &[], rows.into_iter()),
        });
    }
    blocks
}

/// The operations that take more, the one that adds most to its phase first.
fn rows(head: &Profile, base: &Profile) -> Vec<Vec<String>> {
    let mut slower = Vec::new();
    for now in &head.operations {
        let then = base.row_of(now).cloned().unwrap_or(Operation { calls: 0, seconds: 0.0, bytes: 0, ..now.clone() });
        let phase: f64 = base.operations.iter().filter(|it| it.phase == now.phase).map(|it| it.seconds).sum();
        let share = (now.seconds - then.seconds) / phase;
        if share >= LEAST_SHARE || now.calls > then.calls || now.bytes > then.bytes {
            slower.push((share, then, now));
        }
    }
    slower.sort_by(|a, b| b.0.total_cmp(&a.0));
    let both =
        |then: f64, now: f64| if then == now { String::new() } else { format!("{} to {}", number(then), number(now)) };
    let row = |(_, then, now): &(f64, Operation, &Operation)| {
        vec![
            now.phase.clone(),
            now.name.clone(),
            number(1e3 * then.seconds),
            number(1e3 * now.seconds),
            if then.calls > 0 { change(now.seconds / then.seconds) } else { "new".to_owned() },
            both(then.calls as f64, now.calls as f64),
            both(then.bytes as f64 / MIB, now.bytes as f64 / MIB),
        ]
    };
    slower.iter().take(MOST_NAMED).map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(rows: &[(&str, f64)]) -> Profile {
        let row = |&(name, seconds): &(&str, f64)| Operation {
            phase: "decode".into(),
            name: name.into(),
            calls: 1,
            seconds,
            bytes: 0,
        };
        Profile { operations: rows.iter().map(row).collect(), ..Profile::default() }
    }

    #[test]
    fn the_operation_that_adds_most_time_comes_first() {
        let base = profile(&[("norm", 0.1), ("experts", 5.0), ("head", 4.0), ("embed", 0.01)]);
        let head = profile(&[("norm", 0.2), ("experts", 6.0), ("head", 3.0), ("embed", 0.02), ("copy", 0.5)]);
        let named: Vec<_> = rows(&head, &base).iter().map(|row| format!("{} {}", row[1], row[4])).collect();
        assert_eq!(named, ["experts +20.0%", "copy new", "norm +100.0%"]);
    }
}
