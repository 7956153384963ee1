//! The gated delta rule, and Mamba-2.

use crate::Rows;
use crate::math::{add_scaled, dot, rms, sigmoid, silu, softplus, values};
use crate::sequence::{Memory, Sequence, View};
use rayon::prelude::*;
use strata_ops::{DELTA_HEAD, DELTA_TAPS, Decay, Decays, DeltaRule, Gate, HeadOrder, StateSpec, Update};

impl Sequence {
    pub fn delta_rule(&mut self, op: &DeltaRule, view: &View) -> Rows {
        let copies = self.memories.entry(op.state).or_default();
        let mut memory = match view.segment.position {
            0 => Memory::new(view.program[op.state]),
            position => copies.remove(&position).expect("a segment starts where the last one left a state"),
        };
        copies.clear();
        let conv: Vec<f64> = op.conv.iter().flat_map(values).collect();
        let step = |position: usize| {
            let qkv: Vec<f64> = op.qkv.iter().flat_map(|&buffer| view.row(buffer, position)).copied().collect();
            let [z, alpha, beta] =
                [op.z, op.alpha, op.beta().unwrap_or(op.alpha)].map(|buffer| view.row(buffer, position).to_vec());
            let group = memory.spec.value_heads / memory.spec.key_heads;
            let are_apart = op.order == HeadOrder::Tiled || op.beta().is_none();
            let [beta, alpha] = if are_apart { [beta, alpha] } else { parted(&beta, [group; 2]) };
            let out = if op.order == HeadOrder::Joined {
                let [q, k, v, z] = parted(&z, [1, 1, group, group].map(|heads| heads * DELTA_HEAD));
                memory.step(op, &conv, [q, k, v].concat(), [&z, &alpha, &beta])
            } else {
                memory.step(op, &conv, qkv, [&z, &alpha, &beta])
            };
            if position + 1 + view.segment.tentative >= view.positions().end {
                copies.insert(position + 1, memory.clone());
            }
            out
        };
        view.positions().map(step).collect()
    }
}

/// Sorts a row in which parts of these sizes take turns.
fn parted<const N: usize>(mut row: &[f64], sizes: [usize; N]) -> [Vec<f64>; N] {
    let mut parts = sizes.map(|_| Vec::new());
    while !row.is_empty() {
        for (part, size) in parts.iter_mut().zip(sizes) {
            part.extend(row.split_off(..size).expect("a row is whole turns"));
        }
    }
    parts
}

impl Memory {
    /// The memory before position 0.
    fn new(spec: StateSpec) -> Self {
        let taps = vec![vec![0.0; spec.channels()]; DELTA_TAPS];
        Self { spec, taps, heads: vec![vec![0.0; DELTA_HEAD * DELTA_HEAD]; spec.value_heads] }
    }

    /// Takes in one row, and gives its result.
    fn step(&mut self, op: &DeltaRule, conv: &[f64], qkv: Vec<f64>, [z, alpha, beta]: [&[f64]; 3]) -> Vec<f64> {
        self.taps.remove(0);
        self.taps.push(qkv);
        let [a, dt_bias] = [&op.a, &op.dt_bias].map(values);
        let (biases, skip) = match &op.update {
            Update::Delta { .. } => (vec![0.0; self.spec.channels()], Vec::new()),
            Update::Mamba { conv_bias, skip } => (conv_bias.iter().flat_map(values).collect(), values(skip)),
        };
        let convolve = |channel| (0..DELTA_TAPS).map(move |j| (conv[DELTA_TAPS * channel + j], j));
        let convolve = |channel| convolve(channel).map(|(tap, j)| tap * self.taps[j][channel]).sum::<f64>();
        let mixed: Vec<f64> = (0..biases.len()).map(|channel| silu(convolve(channel) + biases[channel])).collect();
        let head = |index: usize| &mixed[index * DELTA_HEAD..][..DELTA_HEAD];
        let StateSpec { key_heads, value_heads, decays } = self.spec;
        let gate = if op.gate == Gate::Silu { silu } else { sigmoid };
        let step = |(n, state): (usize, &mut Vec<f64>)| -> Vec<f64> {
            let key = if op.order == HeadOrder::Tiled { n % key_heads } else { n * key_heads / value_heads };
            let (q, k, v) = (head(key), head(key_heads + key), head(2 * key_heads + n));
            let half = |value: usize| 2 * n + 2 * value / DELTA_HEAD;
            let decay = |index: usize| {
                let (a, x) = (a[if decays == Decays::ByHalf { index } else { n }], alpha[index] + dt_bias[index]);
                match op.decay {
                    Decay::Softplus => (a * softplus(x)).exp(),
                    Decay::Bounded { floor } => (f64::from(floor) * sigmoid(-a * x)).exp(),
                }
            };
            let factors: Vec<f64> = (n * decays.count()..(n + 1) * decays.count()).map(decay).collect();
            for (key, row) in state.chunks_mut(DELTA_HEAD).enumerate() {
                for (half, values) in row.chunks_mut(DELTA_HEAD / 2).enumerate() {
                    let factor = factors[if decays == Decays::ByKey { key } else { half % factors.len() }];
                    values.iter_mut().for_each(|value| *value *= factor);
                }
            }
            let learn = |state: &mut [f64], k: &[f64], delta: Vec<f64>| {
                state.chunks_mut(DELTA_HEAD).zip(k).for_each(|(row, &k)| add_scaled(row, k, &delta));
            };
            let y: Vec<f64> = if let Update::Delta { eps, norm, .. } = &op.update {
                let [q, k] = [q, k].map(|x| -> Vec<f64> {
                    let length = (dot(x, x) + f64::from(*eps)).sqrt();
                    x.iter().map(|x| x / length).collect()
                });
                let delta = v.iter().zip(recall(state, &k)).map(|(v, old)| sigmoid(beta[n]) * (v - old)).collect();
                learn(state, &k, delta);
                rms(&recall(state, &q).iter().map(|value| value / (DELTA_HEAD as f64).sqrt()).collect::<Vec<_>>(), norm)
            } else {
                learn(
                    state,
                    k,
                    (0..DELTA_HEAD).map(|at| softplus(alpha[half(at)] + dt_bias[half(at)]) * v[at]).collect(),
                );
                recall(state, q).iter().enumerate().map(|(at, read)| read + skip[half(at)] * v[at]).collect()
            };
            y.iter().zip(&z[n * DELTA_HEAD..]).map(|(value, &z)| value * gate(z)).collect()
        };
        self.heads.par_iter_mut().enumerate().with_min_len(4).map(step).collect::<Rows>().concat()
    }
}

/// `Sᵀ key`.
fn recall(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut sum = vec![0.0; DELTA_HEAD];
    state.chunks(DELTA_HEAD).zip(key).for_each(|(row, &key)| add_scaled(&mut sum, key, row));
    sum
}
