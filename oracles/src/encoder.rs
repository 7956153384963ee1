//! The attention of an image's encoder, in which a row may depend on later ones.

use crate::Rows;
use crate::attention::prepare;
use crate::math::{add_scaled, dot, maybe_rms, softmax};
use strata_ops::{AttendAll, Rope};

/// A head, with each section turned as a head of its own.
fn turned(op: &AttendAll, head: &[f64], positions: &[f64]) -> Vec<f64> {
    let pairs = head.len() / op.sections / 2;
    let sections = head.chunks(2 * pairs).zip(op.rope.frequencies.chunks(pairs)).zip(positions.chunks(pairs));
    let turn = |((section, frequencies), at): ((_, &[f64]), _)| {
        prepare(section, &None, &Rope { frequencies: frequencies.into(), ..op.rope.clone() }, at)
    };
    sections.flat_map(turn).collect()
}

/// `positions` has a row's position for each pair.
pub fn attend_all(op: &AttendAll, qkv: [&Rows; 3], positions: &Rows) -> Rows {
    let (width, run) = (qkv[0][0].len() / op.heads, op.run.unwrap_or(positions.len()));
    let mut results = vec![Vec::new(); positions.len()];
    for head in 0..op.heads {
        let [queries, keys, values] = [0, 1, 2].map(|part| -> Rows {
            let norm = op.norms.as_ref().map(|norms| norms[part].clone());
            let normed = qkv[part].iter().map(|row| maybe_rms(&row[head * width..][..width], &norm));
            normed.zip(positions).map(|(head, at)| if part < 2 { turned(op, &head, at) } else { head }).collect()
        });
        for (row, (query, result)) in queries.iter().zip(&mut results).enumerate() {
            let [keys, values] = [&keys, &values].map(|all| all.chunks(run).nth(row / run).expect("it is in a run"));
            let scores: Vec<f64> = keys.iter().map(|key| f64::from(op.scale) * dot(query, key)).collect();
            let mut sum = vec![0.0; width];
            softmax(&scores).into_iter().zip(values).for_each(|(weight, value)| add_scaled(&mut sum, weight, value));
            result.extend(sum);
        }
    }
    results
}
