//! Products with weights: `project.cu` for decode and `matmul.cu` for prompts.

use super::{Lowering, Rows};
use crate::driver::Address;
use crate::kernel::{Args, Launch, Source, Traffic, args};
use crate::layout::{QUANTIZED_SPAN_BYTES, View};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{MAX_WINDOW, Matrix, tile};

/// What becomes of a product, times a scale.
#[derive(Clone, Copy)]
pub enum Write {
    Set(f32),
    Add(f32),
}

impl Write {
    fn parts(self) -> (bool, f32) {
        match self {
            Self::Set(scale) => (false, scale),
            Self::Add(scale) => (true, scale),
        }
    }
}

/// `Matvec` in `matvec.cuh`.
#[derive(Clone, Copy)]
pub struct Matvec<'a> {
    pub matrix: &'a Matrix,
    pub depth: usize,
}

impl Matvec<'_> {
    pub const THREADS: usize = 32 * LANES;

    pub fn blocks(self) -> usize {
        let teams = LANES / self.matrix.tensor.columns().div_ceil(SPAN).min(LANES);
        self.matrix.rows.len().div_ceil(tile::ROWS * teams * self.depth)
    }

    pub fn shared_bytes(self, rows: usize) -> usize {
        let (span, chains) = if self.matrix.tensor.ty.is_float() { (4 * SPAN, 4) } else { (QUANTIZED_SPAN_BYTES, 1) };
        LANES * rows.min(MAX_WINDOW) * (span + 4 * chains * tile::ROWS * self.depth)
    }
}

/// The block of `matmul.cu`.
#[derive(Clone, Copy)]
pub struct MatmulBlock {
    warps: usize,
    pub tokens: usize,
}

impl MatmulBlock {
    const LARGE: Self = Self { warps: 8, tokens: 128 };
    pub const SMALL: Self = Self { warps: 4, tokens: 64 };

    /// The block for routed experts that have this many pairs each, on average.
    pub fn routed(pairs: usize) -> Self {
        if pairs < 48 { Self::SMALL } else { Self { warps: 4, tokens: 128 } }
    }

    fn across(self, product: &Matmul) -> usize {
        let tiles = product.matrix.rows.len().div_ceil(tile::ROWS);
        tiles.div_ceil(self.warps * if product.up.is_some() { 1 } else { 2 })
    }
}

/// A product of a prompt.
pub struct Matmul<'a> {
    pub input: View,
    pub matrix: &'a Matrix,
    /// If given, `matrix` is a gate, and the result is the SwiGLU of the two.
    pub up: Option<&'a Matrix>,
    pub out: View,
    pub write: Write,
}

/// The jobs of a product with routed experts.
pub struct Jobs {
    pub count: usize,
    /// `jobs`, `pairs` and `experts` of `matmul.cu`.
    pub args: Args,
}

impl Matmul<'_> {
    fn launch(&self, block: MatmulBlock, weights: [Address; 2], rows: usize, jobs: &Jobs) -> Launch {
        let (add, scale) = self.write.parts();
        let kernel = Source::Matmul
            .kernel()
            .with("COLUMNS", self.input.width)
            .with("OUTPUTS", self.out.width)
            .with("W0", self.matrix.tensor.ty)
            .with("W1", self.up.unwrap_or(self.matrix).tensor.ty)
            .with("Out", self.out.element)
            .with("WARPS", block.warps)
            .with("TOKENS", block.tokens)
            .with("GATED", self.up.is_some())
            .with("ADD", add);
        let args = args![self.input.address, self.out.address, weights[0], weights[1], rows, scale, &jobs.args];
        kernel.launch([block.across(self), jobs.count, 1], 32 * block.warps, args).with_shared(3 * block.tokens * 160)
    }

    fn weight_bytes(&self) -> usize {
        self.matrix.tiled_bytes() + self.up.map_or(0, Matrix::tiled_bytes)
    }

    /// Takes each job's rows through its expert, in which the matrices start at `offsets`.
    pub fn routed(
        &self,
        block: MatmulBlock,
        offsets: [usize; 2],
        pairs_per_row: usize,
        jobs: &Jobs,
        experts: usize,
    ) -> Launch {
        let mut launch = self.launch(block, offsets.map(|offset| Address::default() + offset), 0, jobs);
        launch.kernel = launch.kernel.with("PAIRS_PER_ROW", pairs_per_row);
        launch.moving(Traffic::Fixed(experts * self.weight_bytes()))
    }
}

impl Lowering<'_> {
    pub(super) fn project(&mut self, name: &'static str, input: View, parts: &[(&Matrix, View)], write: Write) {
        match self.rows {
            Rows::Decode(_) => self.matvec(name, input, parts, write),
            Rows::Chunk { .. } => {
                parts
                    .iter()
                    .for_each(|&(matrix, out)| self.matmul(name, &Matmul { input, matrix, up: None, out, write }));
            }
        }
    }

    fn matvec(&mut self, name: &'static str, input: View, parts: &[(&Matrix, View)], write: Write) {
        self.quantize(input);
        // Where two tiles a warp let all blocks be resident at once, all weights can be on their way early.
        let resident = 3 * self.target.gpu.sm_count;
        let shallow: usize = parts.iter().map(|&(matrix, _)| Matvec { matrix, depth: 1 }.blocks()).sum();
        let depth = if shallow > resident { 2 } else { 1 };
        let product = |matrix| Matvec { matrix, depth: if matrix.tensor.ty.is_float() { 1 } else { depth } };
        // Float weights are the slowest for their size, so their blocks start first.
        let mut parts = parts.to_vec();
        parts.sort_by_key(|(matrix, _)| !matrix.tensor.ty.is_float());

        let (rows, (add, scale)) = (self.count(), write.parts());
        let (mut each, mut args) = (String::new(), args![input, rows, scale]);
        let (mut blocks, mut shared, mut bytes) = (0, 0, 0);
        for (index, &(matrix, out)) in parts.iter().enumerate() {
            let product = product(matrix);
            each += &format!("X({index}, {}, {}, {}) ", matrix.tensor.ty, out.width, product.depth);
            args = args.and(self.target.layout.weights.matrix(matrix)).and(out.address);
            self.wrote(out, false);
            blocks += product.blocks();
            shared = shared.max(product.shared_bytes(rows));
            bytes += matrix.tiled_bytes();
        }
        let kernel = Source::Project.kernel().with("WIDTH", input.width).with("PARTS", parts.len());
        let kernel = kernel.with("EACH_PART(X)", each).with("ADD", add);
        // A few blocks of float weights can have an SM each, and hold all their weights in its registers.
        let roomy = blocks <= self.target.gpu.sm_count / 2 && parts[0].0.tensor.ty.is_float();
        let kernel = kernel.with("RESIDENT", if roomy { 1 } else { 3 });
        let launch = kernel.launch([blocks, rows.div_ceil(MAX_WINDOW), 1], Matvec::THREADS, args);
        self.push(launch.with_shared(shared).named(name).moving(Traffic::Fixed(bytes)));
    }

    pub(super) fn matmul(&mut self, name: &'static str, product: &Matmul) {
        let (rows, weights) = (self.count(), &self.target.layout.weights);
        let blocks = |block: MatmulBlock| block.across(product) * rows.div_ceil(block.tokens);
        let fills_card = blocks(MatmulBlock::LARGE) >= self.target.gpu.sm_count && rows > MatmulBlock::SMALL.tokens;
        let block = if fills_card { MatmulBlock::LARGE } else { MatmulBlock::SMALL };
        let null = Address::default();
        let jobs = Jobs { count: rows.div_ceil(block.tokens), args: args![null, null, null] };
        let addresses = [product.matrix, product.up.unwrap_or(product.matrix)].map(|matrix| weights.matrix(matrix));
        let launch = product.launch(block, addresses, rows, &jobs);
        self.push(launch.named(name).moving(Traffic::Fixed(product.weight_bytes())));
    }
}
