//! One pass over a row of logits, which gives a sampler all that it needs, so that the row can stay on its device.
//!
//! A row is cut into tiles. A backend works out a [`Tile`] for each, as [`Sieve::tile`] does, and [`Sieve::merge`] joins
//! them.

use std::cmp::Ordering;

/// The tokens of a tile.
pub const TILE: usize = 4096;

/// A token and its logit.
pub type Scored = (u32, f32);

/// Puts the larger logit first, and the lower id on a tie.
pub fn rank(a: &Scored, b: &Scored) -> Ordering {
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// What is done to one token's logit, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    /// The token.
    pub token: u32,
    /// Is added.
    pub bias: f32,
    /// Divides a positive logit, and multiplies any other.
    pub divisor: f32,
    /// Is taken off.
    pub penalty: f32,
}

/// A draw from a softmax.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Divides the logits. It is positive.
    pub temperature: f32,
    /// Uniform in `0..1`. The first picks the tile, and the second the token in it.
    pub shares: [f64; 2],
}

/// Which tokens pass, with what logits, and what is wanted of them. None passes whose logit is `−∞`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sieve<'a> {
    /// By ascending token, with none twice.
    pub changes: &'a [Change],
    /// A bit for each token that may pass. Words that it lacks are 0.
    pub mask: Option<&'a [u32]>,
    /// Only those pass that [rank] before this.
    pub above: Option<Scored>,
    /// How many of the best are wanted.
    pub count: usize,
    /// With it, the tokens are weighed and one is drawn.
    pub draw: Option<Draw>,
    /// A token whose logit is wanted.
    pub probe: u32,
}

/// What a [`Sieve`] finds in one tile.
#[derive(Clone, Debug)]
pub struct Tile<B> {
    /// The best, in order.
    pub best: B,
    /// The largest logit, or the least finite number.
    pub largest: f32,
    /// `Σ exp(logit − largest)`, and the same at the draw's temperature.
    pub masses: [f32; 2],
    /// The token that is drawn if this tile is.
    pub drawn: Scored,
    /// The probe's logit, if it is in this tile.
    pub probed: f32,
}

/// What a [`Sieve`] finds in a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Sifted {
    /// The best, in order.
    pub best: Vec<Scored>,
    /// With a draw, `ln Σ exp(logit)`.
    pub log_mass: f64,
    /// With a draw, the token that was drawn, if any passed.
    pub drawn: Option<Scored>,
    /// The probe's logit.
    pub probed: f32,
}

impl Sieve<'_> {
    /// The changes of the tokens in a tile.
    pub fn changes_in(&self, tile: usize) -> std::ops::Range<usize> {
        let before = |tile: usize| self.changes.partition_point(|change| (change.token as usize) < tile * TILE);
        before(tile)..before(tile + 1)
    }

    /// Takes a whole row, on this thread.
    pub fn row(&self, logits: &[f32]) -> Sifted {
        self.merge((0..logits.len().div_ceil(TILE)).map(|index| self.tile(logits, index)).collect())
    }

    /// Takes one tile of a row.
    pub fn tile(&self, row: &[f32], index: usize) -> Tile<Vec<Scored>> {
        let (first, logits) = ((index * TILE) as u32, self.passing(row, index));
        let largest = logits.iter().fold(f32::MIN, |largest, &logit| if logit > largest { logit } else { largest });
        let probed = self.probe.checked_sub(first).and_then(|at| logits.get(at as usize)).copied().unwrap_or(0.0);
        let best = best(&logits, first, self.count);
        let mut tile = Tile { best, largest, masses: [0.0; 2], drawn: (first, 0.0), probed };
        if let Some(Draw { temperature, shares }) = self.draw {
            let weights = [1.0, temperature].map(|temperature| {
                logits.iter().map(|&logit| weight(logit, largest, temperature).into()).collect::<Vec<f64>>()
            });
            let at = draw(&weights[1], shares[1]);
            (tile.masses, tile.drawn) =
                (weights.map(|all| all.iter().sum::<f64>() as f32), (first + at as u32, logits[at]));
        }
        tile
    }

    /// A tile's logits after the changes, with `−∞` for those that do not pass.
    fn passing(&self, row: &[f32], index: usize) -> Vec<f32> {
        let (first, mut logits) = (index * TILE, row[index * TILE..row.len().min((index + 1) * TILE)].to_vec());
        for Change { token, bias, divisor, penalty } in &self.changes[self.changes_in(index)] {
            let logit = &mut logits[*token as usize - first];
            *logit += bias;
            *logit = if *logit > 0.0 { *logit / divisor } else { *logit * divisor } - penalty;
        }
        if self.mask.is_some() || self.above.is_some() {
            for (token, logit) in (first as u32..).zip(&mut logits) {
                let ranks = self.above.is_none_or(|above| rank(&(token, *logit), &above).is_lt());
                *logit =
                    if ranks && self.mask.is_none_or(|mask| allows(mask, token)) { *logit } else { f32::NEG_INFINITY };
            }
        }
        logits
    }

    /// Joins all the tiles of a row.
    pub fn merge<B: IntoIterator<Item = Scored>>(&self, tiles: Vec<Tile<B>>) -> Sifted {
        let largest = tiles.iter().map(|tile| tile.largest).fold(f32::MIN, f32::max);
        let mut sifted =
            Sifted { best: Vec::new(), log_mass: 0.0, drawn: None, probed: tiles[self.probe as usize / TILE].probed };
        if let Some(Draw { temperature, shares }) = self.draw {
            let [plain, tempered] = [(0, 1.0), (1, temperature)].map(|(kind, temperature)| {
                let factor =
                    |tile: &Tile<B>| ((f64::from(tile.largest) - f64::from(largest)) / f64::from(temperature)).exp();
                tiles.iter().map(|tile| f64::from(tile.masses[kind]) * factor(tile)).collect::<Vec<_>>()
            });
            sifted.log_mass = f64::from(largest) + plain.iter().sum::<f64>().ln();
            sifted.drawn = tempered.iter().any(|&mass| mass > 0.0).then(|| tiles[draw(&tempered, shares[0])].drawn);
        }
        let mut lists: Vec<_> = tiles.into_iter().map(|tile| tile.best.into_iter().peekable()).collect();
        let next = || {
            let heads = lists.iter_mut().enumerate().filter_map(|(index, list)| Some((*list.peek()?, index)));
            let (_, index) = heads.min_by(|a, b| rank(&a.0, &b.0))?;
            lists[index].next()
        };
        sifted.best = std::iter::from_fn(next).take(self.count).collect();
        sifted
    }
}

/// Whether a mask has a token's bit.
pub fn allows(mask: &[u32], token: u32) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// The `count` largest logits that are not `−∞`, in order. It looks at blocks, which vectorize.
fn best(logits: &[f32], first: u32, count: usize) -> Vec<Scored> {
    const BLOCK: usize = 32;
    let (count, mut kept, mut floor) = (count.min(logits.len()), Vec::new(), f32::MIN);
    for (block, first) in logits.chunks(BLOCK).zip((first..).step_by(BLOCK)).filter(|_| count > 0) {
        if block.iter().fold(false, |any, &logit| any | (logit >= floor)) {
            kept.extend((first..).zip(block.iter().copied()).filter(|&(_, logit)| logit >= floor));
            if kept.len() >= 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, rank).1.1.next_up();
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(rank);
    kept.truncate(count);
    kept
}

/// The weight of a logit where the largest weighs 1, to a part in a million; 0 below `e⁻⁸⁷`. It needs neither a call nor
/// FMA.
#[inline(always)]
pub fn weight(logit: f32, largest: f32, temperature: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    let x = (logit - largest) / temperature;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = x - whole * 0.693_359_4 + whole * 2.121_944_4e-4;
    let terms = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let power = terms.into_iter().fold(1.0 / 720.0, |sum: f32, term| sum * rest + term);
    if x < -87.0 { 0.0 } else { power * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// The weight in which `share` of the sum falls.
pub fn draw(weights: &[f64], share: f64) -> usize {
    let mut left = share * weights.iter().sum::<f64>();
    let found = weights.iter().position(|weight| {
        left -= weight;
        left < 0.0
    });
    found.or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_are_those_of_a_full_sort() {
        let mut rng = strata_gguf::Rng::new(1);
        let mut logits: Vec<f32> = (0..9000).map(|_| rng.below(200) as f32 - 100.0).collect();
        logits[7] = f32::NEG_INFINITY;
        let mut sorted: Vec<Scored> = (0..).zip(logits.iter().copied()).collect();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        for count in [0, 1, 2, 40, 999, usize::MAX] {
            assert_eq!(Sieve { count, ..Sieve::default() }.row(&logits).best, sorted[..count.min(8999)], "{count}");
        }
        assert_eq!(Sieve { count: 500, above: Some(sorted[70]), ..Sieve::default() }.row(&logits).best, sorted[..70]);
    }

    #[test]
    fn weights_are_accurate() {
        for x in (0..8700).map(|step| step as f32 / -100.0) {
            assert!((f64::from(weight(x, 0.0, 1.0)) / f64::from(x).exp() - 1.0).abs() < 1e-6, "{x}");
        }
        assert_eq!([0.0, -100.0, f32::NEG_INFINITY].map(|x| weight(x, 0.0, 1.0)), [1.0, 0.0, 0.0]);
    }
}
