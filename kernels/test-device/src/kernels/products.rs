//! Products with weights.

use super::call::{Call, Value, rms};
use strata_cpu::{Isa, Row};
use strata_gguf::WeightType;
use strata_gpu::Address;
use strata_gpu::kernel::Constant;
use strata_gpu::kernel::args::{AddSlices, Matmul, NormedProject, Output, Project};
use strata_ops::{Activation, exact, tile};

/// One matrix of a launch, and where its results go.
struct Product {
    ty: WeightType,
    weights: Address,
    columns: usize,
    outputs: usize,
    out: Address,
}

impl Product {
    /// Multiplies by the CPU's kernel, which has the same bits. `rows` gives the input and the output row of each, for
    /// a group.
    fn run(&self, call: &Call, input: Output, rows: &[(usize, usize)], scale: f32) {
        let (groups, bytes) = (call.int("GROUP_COUNT"), |columns| tile::bytes(self.ty, columns, tile::ROWS));
        for group in 0..groups {
            let start = self.weights + group * bytes(call.int("GROUP_STEP"));
            let tile = |index: usize| call.memory.read(start + index * bytes(call.int("PITCH")), bytes(self.columns));
            let tiles: Vec<u8> = (0..self.outputs.div_ceil(tile::ROWS)).flat_map(tile).collect();
            for [from, to] in rows.iter().map(|&(from, to)| [from, to].map(|row| row * groups + group)) {
                let row = match self.ty.is_float() {
                    true => Row::Floats(&call.memory.row(input.values, from, self.columns)),
                    false => Row::Int8(&call.quantized(input, from, self.columns)),
                };
                let mut sums = strata_cpu::multiply(Isa::detect().expect("the CPU has kernels"), self.ty, &tiles, row);
                sums.truncate(self.outputs);
                write(call, self.out, to, scale, sums);
            }
        }
    }
}

fn write(call: &Call, out: Address, row: usize, scale: f32, sums: Vec<f32>) {
    let before = call.get::<bool>("ADD").then(|| call.memory.row(out, row, sums.len()));
    let cap = call.optional::<f32>("CAP");
    let result = |(at, &sum): (usize, &f32)| match (&before, cap) {
        (Some(before), _) => scale.mul_add(sum, before[at]),
        (None, Some(cap)) => cap * (scale * sum / cap).tanh(),
        (None, None) => scale * sum,
    };
    call.memory.set_row(out, row, &sums.iter().enumerate().map(result).collect::<Vec<_>>());
}

fn same_rows(count: usize) -> Vec<(usize, usize)> {
    (0..count).map(|row| (row, row)).collect()
}

pub fn project(call: &Call, args: &Project) {
    for (part, constants) in args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")) {
        let (ty, outputs) = (WeightType::of(&constants[0]), usize::of(&constants[1]));
        let product = Product { ty, weights: part.weights, columns: call.int("WIDTH"), outputs, out: part.out };
        product.run(call, args.input, &same_rows(args.rows), args.scale);
    }
}

pub fn normed_project(call: &Call, args: &NormedProject) {
    let (memory, width, isa) = (call.memory, call.int("WIDTH"), Isa::detect().expect("the CPU has kernels"));
    for row in 0..args.rows {
        let normed = rms(&memory.row(args.stream, row, width), memory.vector(args.norm, width), args.eps);
        call.store(args.normed, [row, width, 0], &normed);
        for (part, constants) in args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")) {
            let (ty, outputs) = (WeightType::of(&constants[0]), usize::of(&constants[1]));
            let tiles = memory.read(part.weights, tile::bytes(ty, width, outputs));
            memory.set_row(part.out, row, &strata_cpu::multiply(isa, ty, &tiles, Row::Floats(&normed))[..outputs]);
        }
    }
}

pub fn matmul(call: &Call, args: &Matmul) {
    let (types, columns) = (call.get::<Vec<Vec<Constant>>>("PARTS"), call.int("COLUMNS"));
    let run = |base: Address, rows: &[(usize, usize)]| {
        for matrix in &args.matrices {
            let (ty, weights) = (WeightType::of(&types[matrix.kind][0]), base + matrix.weights as usize);
            Product { ty, weights, columns, outputs: matrix.outputs, out: matrix.out }
                .run(call, args.input, rows, args.scale);
        }
    };
    let Some(pairs_per_row) = call.optional::<usize>("PAIRS_PER_ROW") else {
        return run(Address::NULL, &same_rows(args.rows));
    };
    for job in call.memory.read::<[u32; 4]>(args.jobs, call.launch.grid[1]).into_iter().filter(|job| job[2] > 0) {
        let [expert, first, count, _] = job.map(|word| word as usize);
        let (base, pairs) =
            (call.memory.get(args.experts + 8 * expert), call.memory.read::<u32>(args.pairs + 4 * first, count));
        if base != Address::NULL {
            run(
                base,
                &pairs.into_iter().map(|pair| (pair as usize / pairs_per_row, pair as usize)).collect::<Vec<_>>(),
            );
        }
    }
}

pub fn add_slices(call: &Call, args: &AddSlices) {
    let slices = call.int("SLICES");
    for (index, (part, constants)) in args.parts.iter().zip(call.get::<Vec<Vec<Constant>>>("PARTS")).enumerate() {
        let width = usize::of(&constants[0]);
        for row in 0..call.launch.grid[0] {
            let sums = (0..slices).map(|slice| call.memory.row(part.sums, row * slices + slice, width));
            let sums =
                sums.fold(vec![0.0; width], |sum, part| sum.iter().zip(part).map(|(sum, part)| sum + part).collect());
            call.memory.set_row(part.out, row, &sums);
            if let Some(out) = args.activated.filter(|_| call.int("ACTIVATED") == index) {
                let activate = |sum: &f32| exact::activate(Activation::Silu, call.get::<f32>("SCALE") * sum, 1.0);
                call.store(out, [row, width, 0], &sums.iter().map(activate).collect::<Vec<_>>());
            }
        }
    }
}
