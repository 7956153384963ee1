//! How likely each expert is to be used next.
//!
//! An expert's rate of use is averaged over several spans: a short one follows the last few tokens, a longer one the
//! topic, and the longest the model's lasting favourites. Its heat is their weighted sum.

use crate::layout::{Key, Layout};

const SCALES: usize = 4;

/// The share of each average that one step replaces.
const RATES: [f32; SCALES] = [1.0 / 3.0, 1.0 / 16.0, 1.0 / 128.0, 1.0 / 2048.0];

/// The weight of each average in the heat.
const WEIGHTS: [f32; SCALES] = [0.15, 0.45, 0.2, 0.2];

/// The most decode steps that one batch of a prompt counts for.
const PROMPT_STEPS: f32 = 64.0;

/// Keeps idle averages clear of subnormal numbers, which are slow.
const FLOOR: f32 = 1e-20;

pub(crate) struct Heat {
    averages: Vec<[f32; SCALES]>,
    per_layer: usize,
    /// The first expert of the layer that ages next.
    ageing: usize,
}

impl Heat {
    pub(crate) fn new(layout: &Layout) -> Self {
        Self { averages: vec![[0.0; SCALES]; layout.total()], per_layer: layout.per_layer, ageing: 0 }
    }

    pub(crate) fn of(&self, key: Key) -> f32 {
        self.averages[key.index()].iter().zip(WEIGHTS).map(|(average, weight)| average * weight).sum()
    }

    /// Puts the hottest first, and keeps the order of equals.
    pub(crate) fn sort(&self, keys: &mut [Key]) {
        // The bits of positive floats are in the order of their values.
        keys.sort_by_cached_key(|&key| std::cmp::Reverse(self.of(key).to_bits()));
    }

    /// Records one layer of a decode step. Layers age in turn, so that one which is not run still cools.
    pub(crate) fn touch(&mut self, used: &[Key]) {
        for averages in &mut self.averages[self.ageing..][..self.per_layer] {
            *averages = std::array::from_fn(|scale| averages[scale] * (1.0 - RATES[scale]) + FLOOR);
        }
        self.ageing = (self.ageing + self.per_layer) % self.averages.len();
        for key in used {
            let averages = &mut self.averages[key.index()];
            *averages = std::array::from_fn(|scale| averages[scale] + RATES[scale]);
        }
    }

    /// Records that `counts[i]` of a prompt's `rows` took expert `i` of a layer.
    pub(crate) fn blend(&mut self, layer: usize, counts: &[u32], rows: f32) {
        let kept = RATES.map(|rate| (1.0 - rate).powf(rows.min(PROMPT_STEPS)));
        for (averages, &count) in self.averages[layer * self.per_layer..].iter_mut().zip(counts) {
            let rate = count as f32 / rows;
            *averages = std::array::from_fn(|scale| averages[scale] * kept[scale] + rate * (1.0 - kept[scale]) + FLOOR);
        }
    }

    /// The longest average of every expert, which is what a profile keeps.
    pub(crate) fn lasting(&self) -> Vec<f32> {
        self.averages.iter().map(|averages| averages[SCALES - 1]).collect()
    }

    pub(crate) fn restore(&mut self, lasting: &[f32]) {
        self.averages = lasting.iter().map(|&rate| [rate; SCALES]).collect();
    }
}
