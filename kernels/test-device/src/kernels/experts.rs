//! The experts of a decode batch, by the CPU's kernel, and the sum of their results.

use super::call::Call;
use std::mem::offset_of;
use strata_cpu::{ExpertJob, ExpertRunner};
use strata_gguf::{Tensor, TensorInfo, WeightType};
use strata_gpu::Address;
use strata_gpu::kernel::Args;
use strata_gpu::kernel::args::{ExpertDown, ExpertSum};
use strata_gpu::mailbox::{Answer, Resolved};
use strata_ops::experts::ExpertLayer;
use strata_ops::{Activation, MAX_WINDOW, Stack, exact};

/// `first` is the launch of the first product.
pub fn compute(call: &Call, down: &ExpertDown, first: &Call, runner: &mut ExpertRunner) {
    let Args::ExpertUp(up) = &first.launch.args else { unreachable!("it is the first product") };
    let (memory, width) = (call.memory, call.int("WIDTH"));
    let mut network = |prefix: &str, starts: [Address; 3], row: usize, out: Address| {
        let (name, mut weights, mut offsets) = (|name| format!("{prefix}{name}"), Vec::new(), [0; 3]);
        let hidden = call.int(&name("HIDDEN"));
        let parts = [(first, "GATE", width, hidden), (first, "UP", width, hidden), (call, "DOWN", hidden, width)];
        let stacks = parts.map(|(call, part, columns, rows)| {
            Stack::from(Tensor::from(TensorInfo::new(part, [columns, rows], call.get::<WeightType>(&name(part)))))
        });
        for (part, stack) in stacks.iter().enumerate() {
            offsets[part] = weights.len();
            weights.extend(memory.read::<u8>(starts[part], stack.matrix(0).tiled_bytes()));
        }
        let (layer, mut result) =
            (ExpertLayer { stacks: stacks.into(), offsets: offsets.into(), bytes: weights.len() }, vec![0.0; width]);
        let (input, job) = (memory.row(up.input.values, row, width), ExpertJob { weights: &weights, rows: &[(0, 0)] });
        runner.run(&layer, Activation::Silu, &input, &[job], &mut result);
        memory.write(out, &result);
    };
    for row in 0..down.shared_rows {
        network(
            "SHARED_",
            [up.shared_weights[0], up.shared_weights[1], down.shared_weights],
            row,
            down.shared.out + 4 * row * width,
        );
    }
    let jobs = memory.read::<Address>(down.jobs, call.launch.grid[1] - down.shared_rows.div_ceil(MAX_WINDOW));
    for (pair, expert) in jobs.into_iter().enumerate().filter(|&(_, expert)| expert != Address::NULL) {
        let starts = [0, first.int("UP_OFFSET"), call.int("DOWN_OFFSET")].map(|offset| expert + offset);
        network("", starts, pair / first.int("USED"), down.routed.out + 4 * pair * width);
    }
}

fn cpu_has_any(call: &Call, sum: &ExpertSum) -> bool {
    call.get("TIERED") && call.memory.get::<u32>(sum.resolved + offset_of!(Resolved, cpu_experts)) != 0
}

pub fn await_cpu(call: &Call, sum: &ExpertSum) {
    if sum.ticket != 0 && cpu_has_any(call, sum) {
        call.await_host(
            [sum.answer, sum.resolved],
            &call.memory.atomics::<Answer>(sum.answer).computed.0,
            sum.ticket,
            || (),
        );
    }
}

/// Adds a row's results to `x`.
pub fn add_results(call: &Call, sum: &ExpertSum, row: usize, x: &mut [f32]) {
    let (memory, used, width) = (call.memory, call.int("USED"), x.len());
    let routed = (row * used..(row + 1) * used).map(|pair| {
        let on_cpu =
            cpu_has_any(call, sum) && memory.get::<u8>(sum.resolved + offset_of!(Resolved, on_cpu) + pair) != 0;
        (
            memory.get(sum.weights + 4 * pair),
            memory.row(if on_cpu { sum.host_results } else { sum.routed }, pair, width),
        )
    });
    let shared = (call.int("SHARED") > 0).then(|| {
        let weight =
            if call.int("SHARED") == 2 { exact::sigmoid(memory.row(sum.shared_logits, row, 1)[0]) } else { 1.0 };
        (weight, memory.row(sum.shared, row, width))
    });
    let (results, overwrite): (Vec<(f32, Vec<f32>)>, bool) = (routed.chain(shared).collect(), call.get("OVERWRITE"));
    for (column, x) in x.iter_mut().enumerate() {
        let total = results.iter().fold(0.0, |total, (weight, result)| weight.mul_add(result[column], total));
        *x = sum.scale.mul_add(total, if overwrite { 0.0 } else { *x });
    }
}
