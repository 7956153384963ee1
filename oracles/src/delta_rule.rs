//! The gated delta rule.

use crate::math::{add_scaled, dot, rms, sigmoid, silu, values};
use strata_ops::{DELTA_HEAD, DELTA_TAPS, DeltaRule, StateSpec};

/// What one layer remembers of one sequence.
#[derive(Clone)]
pub struct Memory {
    spec: StateSpec,
    /// The convolution's latest inputs, the oldest first.
    taps: Vec<Vec<f64>>,
    /// For each value head, `S[key][value]`.
    heads: Vec<Vec<f64>>,
}

impl Memory {
    /// The memory before position 0.
    pub fn new(spec: StateSpec) -> Self {
        let taps = vec![vec![0.0; spec.channels()]; DELTA_TAPS];
        Self { spec, taps, heads: vec![vec![0.0; DELTA_HEAD * DELTA_HEAD]; spec.value_heads] }
    }

    /// Takes in one row, and gives its result.
    pub fn step(&mut self, op: &DeltaRule, [qkv, z, alpha, beta]: [&[f64]; 4]) -> Vec<f64> {
        self.taps.remove(0);
        self.taps.push(qkv.to_vec());
        let [conv, a, dt_bias] = [&op.conv, &op.a, &op.dt_bias].map(values);
        let convolve = |channel| (0..DELTA_TAPS).map(|j| conv[DELTA_TAPS * channel + j] * self.taps[j][channel]).sum();
        let mixed: Vec<f64> = (0..qkv.len()).map(convolve).map(silu).collect();
        let head = |index: usize| &mixed[index * DELTA_HEAD..][..DELTA_HEAD];
        let unit = |x: &[f64]| -> Vec<f64> {
            let length = (dot(x, x) + f64::from(op.norm.eps)).sqrt();
            x.iter().map(|x| x / length).collect()
        };
        let key_heads = self.spec.key_heads;
        let mut out = Vec::new();
        for (n, state) in self.heads.iter_mut().enumerate() {
            let (q, k, v) = (unit(head(n % key_heads)), unit(head(key_heads + n % key_heads)), head(2 * key_heads + n));
            let decay = (a[n] * (alpha[n] + dt_bias[n]).exp().ln_1p()).exp();
            state.iter_mut().for_each(|value| *value *= decay);
            let delta: Vec<f64> =
                v.iter().zip(recall(state, &k)).map(|(v, old)| sigmoid(beta[n]) * (v - old)).collect();
            state.chunks_mut(DELTA_HEAD).zip(&k).for_each(|(row, &k)| add_scaled(row, k, &delta));
            let read: Vec<f64> = recall(state, &q).iter().map(|value| value / (DELTA_HEAD as f64).sqrt()).collect();
            out.extend(rms(&read, &op.norm).iter().zip(&z[n * DELTA_HEAD..]).map(|(value, &z)| value * silu(z)));
        }
        out
    }
}

/// `Sᵀ key`.
fn recall(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut sum = vec![0.0; DELTA_HEAD];
    state.chunks(DELTA_HEAD).zip(key).for_each(|(row, &key)| add_scaled(&mut sum, key, row));
    sum
}
