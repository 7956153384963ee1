//! Judges the operations that choose. At a near tie either choice is right, and the results of the two are far apart.

use crate::experts::{Kept, best_among, best_groups, group_of, ranks, worths};
use crate::math::size;
use crate::{Interpreter, Rows};
use strata_ops::{Experts, Router};

/// How many times the interpreter's doubt a router's logit may be off, and what share of the largest it always may.
const MULTIPLE: f64 = 3.0;
const FLOOR: f64 = 1e-5;

/// What a sigmoid in f32 cannot tell apart.
const RANK_STEP: f64 = 2e-7;

/// The most near ties that are tried for one row.
const SWAPS: usize = 8;

pub fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, |largest, value| largest.max(value.abs()))
}

/// The experts of a row with one of them, or one of their groups, exchanged for one that may outrank it.
fn swaps(router: &Router, [logits, doubted]: [&[f64]; 2], kept: &Kept) -> Vec<Kept> {
    let doubt = largest(logits.iter().zip(doubted).map(|(logit, doubted)| logit - doubted));
    let slack = MULTIPLE * doubt + FLOOR * largest(logits.iter().copied());
    let [least, most] = [-slack, slack].map(|slack| ranks(router, logits.iter().map(|logit| logit + slack)));
    let ranks = ranks(router, logits.iter().copied());
    let groups = best_groups(router, &ranks);
    let mut swaps = exchanges(kept, [&least, &most], |rival| groups.contains(&group_of(router, rival)));
    if let Some([least, most]) = router.groups.map(|groups| [&least, &most].map(|ranks| worths(groups, ranks))) {
        let others = exchanges(&groups, [&least, &most], |_| true);
        swaps.extend(others.iter().map(|groups| best_among(router, &ranks, groups)));
    }
    if router.chosen.is_some() { Vec::new() } else { swaps }
}

/// `kept` with one of them exchanged for a rival, given the bounds on the worth of each.
fn exchanges(kept: &[usize], [least, most]: [&[f64]; 2], competes: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    let dropped = (0..most.len()).filter(|&rival| !kept.contains(&rival) && competes(rival));
    let pairs = dropped.flat_map(|rival| (0..kept.len()).map(move |place| (rival, place)));
    let near = pairs.filter(|&(rival, place)| most[rival] + RANK_STEP >= least[kept[place]]);
    near.take(SWAPS).map(|(rival, place)| [&kept[..place], &kept[place + 1..], &[rival]].concat()).collect()
}

/// Runs an [`Experts`] on both interpreters. Of the right choices, each row takes the one whose result is nearest to
/// the backend's. Returns those.
pub fn follow_router(op: &Experts, [expected, doubted]: [&mut Interpreter; 2], actual: &Rows) -> Vec<Kept> {
    let [logits, doubted_logits] = [&*expected, &*doubted].map(|it| it.router_logits(&op.router));
    let mut routes = Vec::new();
    for (row, kept) in expected.route(&op.router, &logits).into_iter().enumerate() {
        let swaps = swaps(&op.router, [&logits[row], &doubted_logits[row]], &kept);
        routes.extend(std::iter::once(kept).chain(swaps).map(|kept| (row, kept)));
    }
    let results = expected.mix(op, &logits, &routes);
    let tried: Vec<_> = routes.into_iter().zip(results).collect();
    let nearest = |tried: &[((usize, Kept), Vec<f64>)]| {
        let distance = |((row, _), result): &&((usize, Kept), Vec<f64>)| {
            result.iter().zip(&actual[*row]).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
        };
        let ((_, kept), result) =
            tried.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).expect("a row has a route");
        (kept.clone(), result.clone())
    };
    let (kept, results): (Vec<Kept>, Rows) = tried.chunk_by(|a, b| a.0.0 == b.0.0).map(nearest).unzip();
    expected.set(op.stream, results);
    doubted.experts(op, Some(&kept));
    kept
}

/// By how much the best cell that a row of a selection drops outscores the worst that it keeps, as a share of the
/// scores' root mean square. It is infinite if the row does not name enough cells, in ascending order.
pub fn selection_error(selection: &[f64], scores: &[f64]) -> f64 {
    let kept = &selection[..selection.len().min(scores.len())];
    let is_cell = |&cell: &f64| cell.fract() == 0.0 && (0.0..scores.len() as f64).contains(&cell);
    if !kept.iter().all(is_cell) || !kept.is_sorted_by(|a, b| a < b) {
        return f64::INFINITY;
    }
    let is_kept = |cell: &usize| kept.binary_search_by(|kept| kept.total_cmp(&(*cell as f64))).is_ok();
    let worst_kept = kept.iter().map(|&cell| scores[cell as usize]).fold(f64::INFINITY, f64::min);
    let excess =
        (0..scores.len()).filter(|cell| !is_kept(cell)).map(|cell| scores[cell] - worst_kept).fold(0.0, f64::max);
    if excess > 0.0 { excess / size(scores) } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_is_as_wrong_as_what_it_drops() {
        let scores = [2.0, -2.0, 2.0, 2.0];
        assert_eq!([[0.0, 2.0], [2.0, 3.0], [1.0, 2.0]].map(|row| selection_error(&row, &scores)), [0.0, 0.0, 2.0]);
        assert_eq!(selection_error(&[0.0, f64::NAN], &[1.0]), 0.0);
        for row in [[2.0, 0.0], [0.0, 0.0], [0.0, 4.0], [0.0, f64::NAN]] {
            assert_eq!(selection_error(&row, &scores), f64::INFINITY);
        }
    }
}
