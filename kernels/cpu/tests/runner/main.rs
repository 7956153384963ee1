//! The expert runner, against the contract of [`strata_ops::exact`] written out one value at a time.

mod seeded;

use half::f16;
use strata_cpu::{ExpertJob, ExpertRunner, Isa};
use strata_gguf::WeightType::{F16, Q8_0};
use strata_gguf::{Rng, Tensor};
use strata_ops::Activation;
use strata_ops::exact::{self, GROUP, LANES, SPAN};

/// More than one span for each lane, and a short one at the end.
const WIDTH: usize = LANES * SPAN + SPAN + GROUP;

/// The product of a Q8_0 or F16 matrix.
fn product(matrix: &Tensor, x: &[f32]) -> Vec<f32> {
    let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    let row = |row: &[u8]| {
        let mut lanes = [[0f32; 4]; LANES];
        for (group, (x, block)) in x.as_chunks().0.iter().zip(row.chunks(matrix.ty.row_bytes(GROUP))).enumerate() {
            let chains = &mut lanes[group * GROUP / SPAN % LANES];
            if matrix.ty == Q8_0 {
                let mut codes = [0; GROUP];
                let x_scale = exact::quantize(x, &mut codes);
                let dot: i32 = block[2..].iter().zip(codes).map(|(&w, x)| i32::from(w as i8) * i32::from(x)).sum();
                chains[0] = (half(block) * dot as f32).mul_add(x_scale, chains[0]);
            } else {
                (0..GROUP).for_each(|k| chains[k % 16 / 4] = half(&block[2 * k..]).mul_add(x[k], chains[k % 16 / 4]));
            }
        }
        lanes.iter().map(|[a, b, c, d]| (a + b) + (c + d)).sum::<f32>()
    };
    matrix.data().chunks(matrix.ty.row_bytes(x.len())).map(row).collect()
}

#[test]
fn experts_have_the_bits_of_the_contract_and_other_rows_are_left_alone() {
    let mut rng = Rng::new(1);
    let inputs: Vec<_> = (0..3 * WIDTH).map(|_| rng.normal()).collect();
    // One row, a few, and more than one product takes. Output row 1 is nobody's.
    let many: Vec<_> = (5..140).map(|output| (output % 3, output)).collect();
    let rows: [&[_]; 4] = [&[(2, 0)], &[], &[(1, 4), (2, 2), (0, 3)], &many];
    let clamped = Activation::ClampedSilu { limit: 1.0 };
    for (types, activation) in
        [([Q8_0; 3], Activation::Silu), ([F16, Q8_0, F16], Activation::Gelu), ([Q8_0, Q8_0, F16], clamped)]
    {
        let (layer, weights) = seeded::expert(types, WIDTH, 96);
        let [gate, up, down] = [0, 1, 2].map(|part| &layer.stacks[part].tensor);
        let ffn = |x| {
            let hidden = product(gate, x)
                .into_iter()
                .zip(product(up, x))
                .map(|(gate, up)| exact::activate(activation, gate, up));
            product(down, &hidden.collect::<Vec<_>>())
        };
        let results: Vec<_> = inputs.chunks(WIDTH).map(ffn).collect();
        let mut expected = vec![vec![7.0; WIDTH]; 140];
        rows.concat().into_iter().for_each(|(input, output)| expected[output].clone_from(&results[input]));
        for isa in Isa::available() {
            for threads in [1, 5] {
                let mut outputs = vec![7.0; expected.len() * WIDTH];
                let jobs = rows.map(|rows| ExpertJob { weights: &weights, rows });
                ExpertRunner::new(threads, isa).run(&layer, activation, &inputs, &jobs, &mut outputs);
                assert!(outputs == expected.concat(), "{types:?} on {threads} threads of {isa}");
            }
        }
    }
}

#[test]
#[should_panic = "output row 0 is named twice"]
fn two_jobs_cannot_write_one_row() {
    let (layer, weights) = seeded::expert([Q8_0; 3], GROUP, GROUP);
    let job = ExpertJob { weights: &weights, rows: &[(0, 0)] };
    ExpertRunner::new(2, Isa::Portable).run(&layer, Activation::Silu, &[0.0; GROUP], &[job, job], &mut [0.0; GROUP]);
}

#[test]
#[should_panic = "has a ragged edge"]
fn a_tile_cannot_reach_into_the_next_row() {
    let (mut layer, weights) = seeded::expert([Q8_0; 3], GROUP, GROUP);
    layer.stacks[2].rows = 0..24;
    let job = ExpertJob { weights: &weights, rows: &[(0, 0), (0, 1)] };
    ExpertRunner::new(2, Isa::Portable).run(&layer, Activation::Silu, &[0.0; GROUP], &[job], &mut [0.0; 3 * 24]);
}
