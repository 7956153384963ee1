//! Products with weights.

use super::call::{Call, Value, dot};
use strata_gguf::{WeightType, dequantize};
use strata_gpu::Address;
use strata_gpu::kernel::Constant;
use strata_gpu::kernel::Element::{self, F16, F32};
use strata_gpu::kernel::args::{AddSlices, Matmul, MatmulParts, Project};
use strata_ops::{exact, tile};

/// The rows of one group of a matrix in tiles.
fn matrix(call: &Call, ty: WeightType, start: Address, group: usize, [columns, rows]: [usize; 2]) -> Vec<Vec<f32>> {
    let (start, row_bytes) = (start + group * tile::ROWS * ty.row_bytes(call.int("GROUP_STEP")), ty.row_bytes(columns));
    let sizes = tile::elements(ty).iter().flat_map(|&(size, count)| std::iter::repeat_n(size, count)).cycle();
    let mut all = Vec::new();
    for index in 0..rows.div_ceil(tile::ROWS) {
        let bytes = call
            .memory
            .read::<u8>(start + index * tile::ROWS * ty.row_bytes(call.int("PITCH")), tile::ROWS * row_bytes);
        for row in 0..tile::ROWS.min(rows - all.len()) {
            let (mut stored, mut values, mut sizes) =
                (Vec::with_capacity(row_bytes), vec![0.0; columns], sizes.clone());
            while let Some(size) = sizes.next().filter(|_| stored.len() < row_bytes) {
                stored.extend_from_slice(&bytes[tile::ROWS * stored.len() + row * size..][..size]);
            }
            dequantize(ty, &stored, &mut values);
            all.push(values);
        }
    }
    all
}

fn multiply(matrix: &[Vec<f32>], x: &[f32]) -> Vec<f32> {
    matrix.iter().map(|weights| dot(weights, x)).collect()
}

fn write(call: &Call, element: Element, out: Address, row: usize, scale: f32, mut sums: Vec<f32>) {
    sums.iter_mut().for_each(|sum| *sum *= scale);
    if call.get("ADD") {
        let before = call.memory.row(element, out, row, sums.len());
        sums.iter_mut().zip(before).for_each(|(sum, before)| *sum += before);
    }
    if let Some(cap) = call.optional::<f32>("CAP") {
        sums.iter_mut().for_each(|sum| *sum = cap * (*sum / cap).tanh());
    }
    call.memory.set_row(element, out, row, &sums);
}

pub fn project(call: &Call, args: &Project) {
    let (width, groups) = (call.int("WIDTH"), call.int("GROUP_COUNT"));
    for (part, constants) in args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")) {
        let (ty, outputs) = (WeightType::of(&constants[0]), usize::of(&constants[1]));
        for group in 0..groups {
            let weights = matrix(call, ty, part.weights, group, [width, outputs]);
            for row in (0..args.rows).map(|row| row * groups + group) {
                let x = if ty.is_float() {
                    call.memory.row(F32, args.input.values, row, width)
                } else {
                    call.quantized(args.input, row, width)
                };
                write(call, F32, part.out, row, args.scale, multiply(&weights, &x));
            }
        }
    }
}

/// One product of a prompt. `rows` gives the input and the output row of each, for a group.
fn prompt_product(
    call: &Call,
    constants: &[Constant],
    [input, out]: [Address; 2],
    (weights, scale): ([Address; 2], f32),
    rows: &[(usize, usize)],
) {
    let (shape, groups) = ([call.int("COLUMNS"), usize::of(&constants[3])], call.int("GROUP_COUNT"));
    for group in 0..groups {
        let side = |side: usize| matrix(call, WeightType::of(&constants[side]), weights[side], group, shape);
        let (first, up, activation) = (side(0), call.get::<bool>("GATED").then(|| side(1)), call.activation());
        for &(from, to) in rows {
            let x = call.memory.row(F16, input, from * groups + group, shape[0]);
            let mut sums = multiply(&first, &x);
            if let Some(up) = &up {
                sums.iter_mut()
                    .zip(multiply(up, &x))
                    .for_each(|(gate, up)| *gate = exact::activate(activation, *gate, up));
            }
            write(call, Element::of(&constants[2]), out, to * groups + group, scale, sums);
        }
    }
}

fn same_rows(count: usize) -> Vec<(usize, usize)> {
    (0..count).map(|row| (row, row)).collect()
}

pub fn matmul(call: &Call, args: &Matmul) {
    let (constants, buffers) = (&call.get::<Vec<Vec<Constant>>>("PARTS")[0], [args.input, args.out]);
    let Some(pairs_per_row) = call.optional::<usize>("PAIRS_PER_ROW") else {
        return prompt_product(
            call,
            constants,
            buffers,
            (args.weights.map(Address), args.scale),
            &same_rows(args.rows),
        );
    };
    for job in call.memory.read::<[u32; 4]>(args.jobs, call.launch.grid[1]).into_iter().filter(|job| job[2] > 0) {
        let [expert, first, count, _] = job.map(|word| word as usize);
        let (base, pairs) = (
            call.memory.get::<Address>(args.experts + 8 * expert),
            call.memory.read::<u32>(args.pairs + 4 * first, count),
        );
        let rows: Vec<_> = pairs.into_iter().map(|pair| (pair as usize / pairs_per_row, pair as usize)).collect();
        prompt_product(
            call,
            constants,
            buffers,
            (args.weights.map(|offset| base + offset as usize), args.scale),
            &rows,
        );
    }
}

pub fn matmul_parts(call: &Call, args: &MatmulParts) {
    for (part, constants) in
        args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")).filter(|(part, _)| part.blocks > 0)
    {
        prompt_product(call, &constants, [args.input, part.out], (part.weights, args.scale), &same_rows(args.rows));
    }
}

pub fn add_slices(call: &Call, args: &AddSlices) {
    let slices = call.int("SLICES");
    for (index, (part, constants)) in args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")).enumerate() {
        let width = usize::of(&constants[1]);
        for row in 0..call.launch.grid[0] {
            let sums = (0..slices).map(|slice| call.memory.row(F32, part.sums, row * slices + slice, width));
            let sums =
                sums.fold(vec![0.0; width], |sum, part| sum.iter().zip(part).map(|(sum, part)| sum + part).collect());
            call.memory.set_row(Element::of(&constants[0]), part.out, row, &sums);
            if let Some(out) = args.activated.filter(|_| call.int("ACTIVATED") == index) {
                let activate = |sum: &f32| exact::activate(call.activation(), call.get::<f32>("SCALE") * sum, 1.0);
                call.store(call.get("Local"), out, [row, width, 0], &sums.iter().map(activate).collect::<Vec<_>>());
            }
        }
    }
}
