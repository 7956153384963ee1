//! The products of a prompt. The shape of a block changes no bit, so it may depend on the number of rows.

use super::Lowering;
use super::shapes::{Groups, Write};
use crate::Address;
use crate::kernel::args::{self, MatmulMatrix};
use crate::kernel::{Constant, Launch, MatrixType, Traffic};
use crate::layout::View;
use crate::layout::scratch::Mixture;
use strata_gguf::WeightType;
use strata_ops::exact::{GROUP, SPAN};
use strata_ops::{Matrix, tile};

/// How many times slower a product with float weights is than one on the tensor cores, at most.
const FLOATS: usize = 8;

/// The warps of a block.
const WARPS: usize = 4;

/// A block of the kernel.
#[derive(Clone, Copy)]
pub struct Block {
    /// Of the input.
    pub rows: usize,
    /// How many a multiprocessor has the registers for, with quantized weights.
    resident: usize,
    /// How many times it takes two tiles for each warp, with quantized weights.
    repeats: usize,
}

/// A block whose product has fewer spans than this repeats it for further tiles, so as to start less often.
const BLOCK_SPANS: usize = 8;

/// How many blocks share some rows of a product.
fn across((matrix, out): &(&Matrix, View), repeats: usize) -> usize {
    out.width.div_ceil(2 * tile::ROWS * if matrix.tensor.ty.is_float() { 1 } else { WARPS * repeats })
}

impl Block {
    const LARGE: Self = Self { rows: 64, resident: 2, repeats: 1 };
    const SMALL: Self = Self { rows: Mixture::JOB_PAIRS, resident: 3, repeats: 1 };

    /// The block for routed experts that have this many pairs each, on average.
    pub fn routed(pairs: usize) -> Self {
        if pairs < 3 * Self::LARGE.rows { Self::SMALL } else { Self::LARGE }
    }

    /// The two stages of `matmul_float.cuh` or `matmul_int8.cuh`.
    fn shared_bytes(self, ty: WeightType) -> usize {
        let floats = match ty {
            WeightType::Q2_K => 3,
            WeightType::Q4_1 | WeightType::Q5_1 | WeightType::Q4_K | WeightType::Q5_K => 2,
            _ => 1,
        };
        let quantized = self.rows * SPAN + 4 * floats * SPAN / GROUP * (self.rows + 4);
        2 * if ty.is_float() { self.rows * 4 * 64 } else { quantized }
    }
}

/// Products of a prompt with one input. The views have the widths of one group.
pub struct Matmul<'a> {
    pub input: View,
    pub parts: &'a [(&'a Matrix, View)],
    pub groups: Groups,
    pub write: Write,
}

/// The jobs of products with routed experts.
#[derive(Clone, Copy, Default)]
pub struct Jobs {
    pub count: usize,
    pub jobs: Address,
    pub pairs: Address,
    /// The layer's table of experts.
    pub experts: Address,
}

impl Matmul<'_> {
    /// `weights` are addresses, or with jobs offsets in an expert.
    fn launch(&self, block: Block, weights: &[u64], rows: usize, routed: Option<(Jobs, usize)>) -> Launch {
        // Float weights are the slowest for their size, so their blocks start first.
        let mut parts: Vec<_> = self.parts.iter().zip(weights).collect();
        parts.sort_by_key(|((matrix, _), _)| !matrix.tensor.ty.is_float());
        let (mut types, mut matrices) = (Vec::new(), Vec::new());
        for (part @ (matrix, out), &weights) in parts {
            let known = types.iter().position(|&ty| ty == MatrixType::from(*matrix));
            let kind = known.unwrap_or(types.len());
            types.extend(known.is_none().then_some(MatrixType::from(*matrix)));
            let (outputs, across) = (out.width, across(part, block.repeats));
            matrices.push(MatmulMatrix { out: out.address, weights, outputs, kind, across });
        }
        let constants = (self.groups.constants().with("COLUMNS", self.input.width).with("ADD", self.write.adds()))
            .with("ROWS", block.rows)
            .with("RESIDENT", if self.is_float() { 3 } else { block.resident })
            .with("REPEATS", self.most_repeats() > 1)
            .with("MATRICES", matrices.len())
            .with("PARTS", types.iter().map(|&ty| vec![Constant::Weights(ty)]).collect::<Vec<_>>())
            .with_some("PAIRS_PER_ROW", routed.map(|(_, pairs_per_row)| pairs_per_row));
        let Jobs { count, jobs, pairs, experts } = routed.map(|(jobs, _)| jobs).unwrap_or_default();
        let grid = [self.blocks(block, rows), count.max(1), self.groups.count];
        let (input, scale) = (self.input.output(), self.write.scale());
        let args = args::Matmul { input, rows, scale, jobs, pairs, experts, matrices };
        let shared = types.iter().map(|weights| block.shared_bytes(weights.ty)).max().unwrap_or(0);
        Launch::new(args, constants, grid, 32 * WARPS).with_shared(shared)
    }

    fn most_repeats(&self) -> usize {
        (BLOCK_SPANS / self.input.width.div_ceil(SPAN)).clamp(1, 4)
    }

    /// The block with as many repeats as leave each core plenty of blocks.
    pub fn repeating(&self, block: Block, rows: usize, cores: usize) -> Block {
        let mut blocks = (2..=self.most_repeats()).rev().map(|repeats| Block { repeats, ..block });
        blocks.find(|&block| self.blocks(block, rows) * self.groups.count >= 8 * cores).unwrap_or(block)
    }

    fn is_float(&self) -> bool {
        self.parts.iter().all(|(matrix, _)| matrix.tensor.ty.is_float())
    }

    /// Whether it has so few rows that decode's kernel, which shares a row's columns among warps, is the faster.
    pub fn is_small(&self, rows: usize, cores: usize) -> bool {
        let leaves_cores_idle = self.is_float() && self.blocks(Block::SMALL, rows) * self.groups.count < 2 * cores;
        self.input.width.is_multiple_of(GROUP) && (rows <= Block::SMALL.rows || leaves_cores_idle)
    }

    /// How many one group takes.
    fn blocks(&self, block: Block, rows: usize) -> usize {
        self.parts.iter().map(|part| across(part, block.repeats)).sum::<usize>() * rows.div_ceil(block.rows)
    }

    /// Its multiply-adds for one row of the input, as the tensor cores would count them.
    pub fn work(&self) -> usize {
        let outputs =
            |(matrix, out): &(&Matrix, View)| out.width * if matrix.tensor.ty.is_float() { FLOATS } else { 1 };
        self.groups.count * self.input.width * self.parts.iter().map(outputs).sum::<usize>()
    }

    fn weight_bytes(&self) -> usize {
        self.parts.iter().map(|(matrix, _)| matrix.tiled_bytes()).sum()
    }

    /// Takes each job's rows through its expert, in which the matrices start at `offsets`.
    pub fn routed(&self, block: Block, offsets: &[usize], pairs_per_row: usize, jobs: Jobs, experts: usize) -> Launch {
        let offsets: Vec<_> = offsets.iter().map(|&offset| offset as u64).collect();
        let launch = self.launch(block, &offsets, 1, Some((jobs, pairs_per_row)));
        launch.moving(Traffic::Fixed(experts * self.weight_bytes()))
    }
}

impl Lowering<'_> {
    /// It takes the largest blocks that fill the card.
    pub(super) fn matmul(&mut self, name: &'static str, product: &Matmul) {
        let (rows, gpu, layout) = (self.count(), self.target.gpu, self.target.layout);
        let fills = 8 * product.blocks(Block::LARGE, rows) * product.groups.count >= 7 * gpu.cores;
        let block = if fills && rows > Block::SMALL.rows { Block::LARGE } else { Block::SMALL };
        let weights: Vec<_> = product.parts.iter().map(|(matrix, _)| layout.weights.matrix(matrix).0).collect();
        let time = gpu.time_to_multiply(rows * product.work());
        let launch = product.launch(product.repeating(block, rows, gpu.cores), &weights, rows, None).taking(time);
        self.push(launch.named(name).moving(Traffic::Fixed(product.weight_bytes())));
    }
}
