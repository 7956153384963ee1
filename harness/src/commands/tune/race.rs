//! The search: successive halving over single changes, and over the combination of those that gain.
//!
//! Each round times the defaults and every entrant that is left on the same fresh prompts.

use crate::stats;
use crate::table::{Table, shown};
use anyhow::Result;

/// A smaller share of the time is not worth leaving the defaults for.
pub const LEAST_GAIN: f64 = 0.02;

/// The share of the trials that the first round leaves to the later ones.
const LATER_SHARE: f64 = 0.35;

/// The trials that the second round leaves: one of the combination, and one of the defaults.
const FOR_THE_COMBINATION: f64 = 2.0;

/// The most entrants of the second round.
const SECOND_ROUND: usize = 6;

/// Where a race is run. An inner error says why one setting is out.
pub trait Track {
    /// The seconds that the defaults with these changes take for a round's prompts.
    fn time(&mut self, changes: &Table, round: usize) -> Result<Result<f64, String>>;

    /// How many more of those the time limit allows.
    fn trials_left(&self) -> f64;

    /// Whether the changes keep enough quality, and the evidence if they can lose any.
    fn vet(&mut self, changes: &Table) -> Result<Result<Option<String>, String>>;
}

#[derive(Default)]
pub struct Entrant {
    pub changes: Table,
    dimension: usize,
    /// Its time over the defaults', in each round that it ran.
    pub ratios: Vec<f64>,
    pub dropped: Option<String>,
    pub remark: Option<String>,
}

pub fn name(changes: &Table) -> String {
    changes.iter().map(|(key, value)| format!("{key}={}", shown(value))).collect::<Vec<_>>().join(" ")
}

impl Entrant {
    pub fn name(&self) -> String {
        name(&self.changes)
    }

    pub fn ratio(&self) -> Option<f64> {
        stats::mean(self.ratios.iter().map(|ratio| ratio.ln())).map(f64::exp)
    }
}

fn running(entrants: &mut [Entrant]) -> impl Iterator<Item = &mut Entrant> {
    entrants.iter_mut().filter(|entrant| entrant.dropped.is_none())
}

/// Every entrant, the best first. All but the winner are dropped, and there may be no winner.
pub fn run(dimensions: Vec<Vec<Table>>, track: &mut impl Track) -> Result<Vec<Entrant>> {
    // If time runs short, each dimension should have had a try.
    let mut entrants = Vec::new();
    for place in 0..dimensions.iter().map(Vec::len).max().unwrap_or(0) {
        let changes = dimensions.iter().enumerate().filter_map(|(dimension, all)| Some((dimension, all.get(place)?)));
        entrants.extend(changes.map(|(dimension, it)| Entrant {
            changes: it.clone(),
            dimension,
            ..Entrant::default()
        }));
    }
    for round in 0.. {
        let count = running(&mut entrants).count();
        if count == 0 || round > 1 && count == 1 || round > 0 && track.trials_left() < 2.0 {
            break;
        }
        if round != 1 || track.trials_left() >= FOR_THE_COMBINATION + 2.0 {
            time(&mut entrants, track, round)?;
        }
        keep(&mut entrants, [SECOND_ROUND, count].get(round).copied().unwrap_or(count / 2));
        if round == 0 {
            for entrant in running(&mut entrants) {
                match track.vet(&entrant.changes)? {
                    Ok(remark) => entrant.remark = remark,
                    Err(why) => entrant.dropped = Some(why),
                }
            }
        } else if round == 1 {
            let combined = combination(&mut entrants);
            keep(&mut entrants, 2);
            entrants.splice(..0, combined);
        }
    }
    keep(&mut entrants, 1);
    Ok(entrants)
}

/// Times the defaults, and then entrants for as long as that leaves time for the later rounds.
fn time(entrants: &mut [Entrant], track: &mut impl Track, round: usize) -> Result<()> {
    let defaults = track.time(&Table::new(), round)?.map_err(|why| anyhow::anyhow!("the defaults failed: {why}"))?;
    let spared = match round {
        0 => LATER_SHARE * (track.trials_left() - 2.0).max(0.0),
        1 => FOR_THE_COMBINATION,
        _ => 0.0,
    };
    // Until something gains, the later rounds have nothing to time.
    let mut gains = round > 0;
    for entrant in running(entrants) {
        if track.trials_left() >= 1.0 + if gains { spared } else { 0.0 } {
            match track.time(&entrant.changes, round)? {
                Ok(seconds) => entrant.ratios.push(seconds / defaults),
                Err(why) => entrant.dropped = Some(why),
            }
            gains |= entrant.ratio().is_some_and(|ratio| ratio <= 1.0 - LEAST_GAIN);
        }
    }
    Ok(())
}

/// Ranks the entrants, and drops all but the best few that gain.
fn keep(entrants: &mut [Entrant], most: usize) {
    let ratio = |entrant: &Entrant| entrant.ratio().unwrap_or(f64::INFINITY);
    entrants.sort_by(|a, b| a.dropped.is_some().cmp(&b.dropped.is_some()).then(ratio(a).total_cmp(&ratio(b))));
    for (place, entrant) in running(entrants).enumerate() {
        let why = match entrant.ratio() {
            None => "no time was left to try it",
            Some(ratio) if ratio > 1.0 - LEAST_GAIN => "no gain",
            Some(_) if place >= most => "outrun",
            Some(_) => continue,
        };
        entrant.dropped = Some(why.to_owned());
    }
}

/// The best change of each dimension together, if several gain. The entrants are in order.
fn combination(entrants: &mut [Entrant]) -> Option<Entrant> {
    let (mut combined, mut taken) = (Entrant::default(), std::collections::HashSet::new());
    for entrant in running(entrants).filter(|entrant| taken.insert(entrant.dimension)) {
        combined.changes.extend(entrant.changes.clone());
        combined.remark = combined.remark.or(entrant.remark.clone());
    }
    (taken.len() > 1).then_some(combined)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change is to a factor on the time. One of `lossy` fails its vetting.
    struct Factors {
        trials: f64,
    }

    impl Track for Factors {
        fn time(&mut self, changes: &Table, round: usize) -> Result<Result<f64, String>> {
            self.trials -= 1.0;
            // Each round's prompts take another time.
            Ok(Ok((1 + round) as f64 * changes.values().filter_map(|value| value.as_f64()).product::<f64>()))
        }

        fn trials_left(&self) -> f64 {
            self.trials
        }

        fn vet(&mut self, changes: &Table) -> Result<Result<Option<String>, String>> {
            Ok(if changes.contains_key("lossy") { Err("it loses".to_owned()) } else { Ok(None) })
        }
    }

    fn race(dimensions: &[(&str, &[f64])], trials: f64) -> (Vec<Entrant>, Option<String>) {
        let changes = |(key, factors): &(&str, &[f64])| {
            factors.iter().map(|&factor| Table::from_iter([((*key).to_owned(), factor.into())])).collect()
        };
        let mut track = Factors { trials };
        let entrants = run(dimensions.iter().map(changes).collect(), &mut track).unwrap();
        assert!(track.trials >= 0.0 && entrants[1..].iter().all(|entrant| entrant.dropped.is_some()));
        let winner = entrants[0].dropped.is_none().then(|| entrants[0].name());
        (entrants, winner)
    }

    const FIELD: [(&str, &[f64]); 4] =
        [("a", &[1.3, 0.8, 0.9]), ("b", &[0.95, 2.0]), ("c", &[0.99]), ("lossy", &[0.5])];

    #[test]
    fn gains_are_combined_and_losers_run_once() {
        let (entrants, winner) = race(&FIELD, 100.0);
        assert_eq!(winner.as_deref(), Some("a=0.8 b=0.95"));
        assert!(entrants.iter().all(|entrant| entrant.ratio() < Some(0.98) || entrant.ratios.len() == 1));
    }

    #[test]
    fn the_time_limit_holds_and_no_untried_or_lossy_setting_wins() {
        for trials in 1..20 {
            let (entrants, winner) = race(&FIELD, trials.into());
            assert!(winner.is_none_or(|name| !name.contains("lossy") && !entrants[0].ratios.is_empty()));
        }
    }

    #[test]
    fn while_nothing_gains_all_the_time_goes_to_the_first_round() {
        assert_eq!(race(&[("a", &[1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 0.5])], 9.0).1.as_deref(), Some("a=0.5"));
    }

    #[test]
    fn nothing_wins_without_a_gain() {
        assert_eq!(race(&[("a", &[1.0, 1.2]), ("b", &[0.99])], 100.0).1, None);
    }
}
