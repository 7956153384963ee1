//! How likely each expert is to be used next.
//!
//! An expert's rate of use is averaged over several spans: a short one follows the last few tokens, a longer one the
//! topic, and the longest the model's lasting favourites. Its heat is their weighted sum.

use crate::layout::{Key, Layout};

const SCALES: usize = 4;

/// The share of each average that one step replaces.
const RATES: [f32; SCALES] = [1.0 / 3.0, 1.0 / 12.0, 1.0 / 128.0, 1.0 / 2048.0];

/// The weight of each average in the heat. They add up to 1.
const WEIGHTS: [f32; SCALES] = [0.1, 0.6, 0.1, 0.2];

/// The most decode steps that one batch of a prompt counts for.
const PROMPT_STEPS: f32 = 64.0;

/// Keeps idle averages clear of subnormal numbers, which are slow.
const FLOOR: f32 = 1e-20;

pub(crate) struct Heat {
    averages: [Vec<f32>; SCALES],
    /// The weighted sums, kept apart so that a search for a victim reads little memory.
    heats: Vec<f32>,
    per_layer: usize,
    /// The first expert of the layer that ages next.
    ageing: usize,
}

impl Heat {
    /// Starts every average of each expert at its rate.
    pub(crate) fn new(layout: &Layout, rates: Vec<f32>) -> Self {
        Self { averages: std::array::from_fn(|_| rates.clone()), heats: rates, per_layer: layout.per_layer, ageing: 0 }
    }

    pub(crate) fn of(&self, key: Key) -> f32 {
        self.heats[key.index()]
    }

    /// A number in the order of the heat, as the bits of positive floats are.
    pub(crate) fn rank(&self, key: Key) -> u32 {
        self.of(key).to_bits()
    }

    /// Puts the hottest first, and keeps the order of equals.
    pub(crate) fn sort(&self, keys: &mut [Key]) {
        keys.sort_by_key(|&key| std::cmp::Reverse(self.rank(key)));
    }

    /// Gives new averages, by scale and place in the layer, to the layer that starts at expert `first`.
    fn update(&mut self, first: usize, new: impl Fn(usize, usize, f32) -> f32) {
        let heats = &mut self.heats[first..][..self.per_layer];
        heats.fill(0.0);
        for (scale, averages) in self.averages.iter_mut().enumerate() {
            for (index, (average, heat)) in averages[first..].iter_mut().zip(&mut *heats).enumerate() {
                *average = new(scale, index, *average) + FLOOR;
                *heat += WEIGHTS[scale] * *average;
            }
        }
    }

    /// Records one layer of a decode step. Layers age in turn, so that one which is not run still cools.
    pub(crate) fn touch(&mut self, used: &[Key]) {
        self.update(self.ageing, |scale, _, average| average * (1.0 - RATES[scale]));
        self.ageing = (self.ageing + self.per_layer) % self.heats.len();
        for key in used {
            for (scale, averages) in self.averages.iter_mut().enumerate() {
                averages[key.index()] += RATES[scale];
                self.heats[key.index()] += WEIGHTS[scale] * RATES[scale];
            }
        }
    }

    /// Records that `counts[i]` of a prompt's `rows` took expert `i` of a layer.
    pub(crate) fn blend(&mut self, layer: usize, counts: &[u32], rows: f32) {
        let kept = RATES.map(|rate| (1.0 - rate).powf(rows.min(PROMPT_STEPS)));
        self.update(layer * self.per_layer, |scale, index, average| {
            average * kept[scale] + counts[index] as f32 / rows * (1.0 - kept[scale])
        });
    }

    /// The longest average of every expert, which is what a profile keeps.
    pub(crate) fn lasting(&self) -> &[f32] {
        &self.averages[SCALES - 1]
    }
}
