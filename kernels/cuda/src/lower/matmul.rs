//! The products of a prompt. The shape of a block changes no bit, so it may depend on the number of rows.

use super::Lowering;
use super::groups::Groups;
use super::products::Write;
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, Source, Traffic, args};
use crate::layout::View;
use strata_gguf::WeightType;
use strata_ops::{Activation, Matrix, tile};

/// A block of `Matmul` in `matmul.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MatmulBlock {
    warps: usize,
    pub tokens: usize,
}

impl MatmulBlock {
    const LARGE: Self = Self { warps: 8, tokens: 128 };
    pub const SMALL: Self = Self { warps: 4, tokens: 64 };
    /// It has twice the stages of a small one, and so the same shared memory.
    const THIN: Self = Self { warps: 4, tokens: 32 };

    /// The block for routed experts that have this many pairs each, on average.
    pub fn routed(pairs: usize) -> Self {
        if pairs < 48 { Self::SMALL } else { Self { warps: 4, tokens: 128 } }
    }

    fn across(self, product: &Matmul) -> usize {
        let tiles = product.out.width.div_ceil(tile::ROWS);
        tiles.div_ceil(self.warps * if product.up.is_some() || self == Self::THIN { 1 } else { 2 })
    }

    /// How many blocks one group of a product takes.
    fn count(self, product: &Matmul, rows: usize) -> usize {
        self.across(product) * rows.div_ceil(self.tokens)
    }

    fn shared_bytes(self) -> usize {
        3 * self.tokens * 160
    }
}

/// A product of a prompt.
pub struct Matmul<'a> {
    pub input: View,
    pub matrix: &'a Matrix,
    /// If given, `matrix` is a gate, and the result joins the two.
    pub up: Option<(&'a Matrix, Activation)>,
    pub groups: Groups,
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
    /// The matrices of a warp's two tiles.
    fn matrices(&self) -> [&Matrix; 2] {
        [self.matrix, self.up.map_or(self.matrix, |(up, _)| up)]
    }

    fn is_float(&self) -> bool {
        self.matrix.tensor.ty.is_float()
    }

    /// A kernel with the macros of `matmul.cuh`.
    fn kernel(&self, source: Source, block: MatmulBlock) -> Kernel {
        let kernel = source.kernel().with("COLUMNS", self.input.width).with("WARPS", block.warps);
        let kernel = kernel.with("GATED", self.up.is_some()).with("ADD", self.write.parts().0);
        self.groups.specialise(kernel.with_activation(self.up.map_or(Activation::Silu, |(_, activation)| activation)))
    }

    /// The arguments of the template `Matmul`.
    fn template(&self, block: MatmulBlock) -> String {
        let [first, second] = self.matrices().map(|matrix| matrix.tensor.ty);
        format!("{first}, {second}, {}, {}, {}", self.out.element, self.out.width, block.tokens)
    }

    fn launch(&self, block: MatmulBlock, weights: [Address; 2], rows: usize, jobs: &Jobs) -> Launch {
        let kernel = self.kernel(Source::Matmul, block).with("PRODUCT", self.template(block));
        let scale = self.write.parts().1;
        let args = args![self.input.address, self.out.address, weights[0], weights[1], rows, scale, &jobs.args];
        let grid = [block.across(self), jobs.count, self.groups.count];
        kernel.launch(grid, 32 * block.warps, args).with_shared(block.shared_bytes())
    }

    fn weight_bytes(&self) -> usize {
        self.matrix.tiled_bytes() + self.up.map_or(0, |(up, _)| up.tiled_bytes())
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
    /// Products that differ only in their matrices and outputs. Those that fill the card get a launch each, and the
    /// rest share one.
    pub(super) fn matmuls(&mut self, name: &'static str, mut products: Vec<Matmul>) {
        use MatmulBlock as Block;
        let (rows, sm_count, layout) = (self.count(), self.target.gpu.sm_count, self.target.layout);
        let weights = |product: &Matmul| product.matrices().map(|matrix| layout.weights.matrix(matrix));
        let blocks = |block: Block, product: &Matmul| block.count(product, rows) * product.groups.count;
        let fills_card = |product: &Matmul| {
            blocks(Block::LARGE, product) >= sm_count && rows > Block::SMALL.tokens && Block::SMALL.across(product) > 1
        };
        for product in products.iter().filter(|product| fills_card(product)) {
            let null = Address::default();
            let jobs = Jobs { count: rows.div_ceil(Block::LARGE.tokens), args: args![null, null, null] };
            let launch = product.launch(Block::LARGE, weights(product), rows, &jobs);
            self.push(launch.named(name).moving(Traffic::Fixed(product.weight_bytes())));
        }

        // Float weights are the slowest for their size, so their blocks start first, and are thin or not by themselves.
        products.sort_by_key(|product| !product.is_float());
        let rest = || products.iter().filter(|product| !fills_card(product));
        let Some(first) = rest().next() else { return };
        // These types need more registers than three blocks leave each other.
        let largest = products.iter().max_by_key(|product| product.weight_bytes()).unwrap_or(first);
        let resident = if matches!(largest.matrix.tensor.ty, WeightType::F32 | WeightType::Q5_K) { 2 } else { 3 };
        // Thin blocks read more in all, which pays as long as they are all resident at once.
        let block_of = |product: &Matmul| {
            let alike = rest().filter(|other| other.is_float() == product.is_float());
            let thin: usize = alike.map(|other| blocks(Block::THIN, other)).sum();
            if thin <= resident * sm_count { Block::THIN } else { Block::SMALL }
        };
        let (mut each, mut args, mut total) =
            (String::new(), args![first.input.address, rows, first.write.parts().1], 0);
        let parts = products.iter().flat_map(|product| [(product, Block::THIN), (product, Block::SMALL)]);
        for (index, (product, block)) in parts.enumerate() {
            let count = if !fills_card(product) && block == block_of(product) { block.count(product, rows) } else { 0 };
            each += &format!("X({index}, {}) ", product.template(block));
            args = args![&args, product.out.address, weights(product)[0], weights(product)[1], count];
            total += count;
        }
        let kernel = first
            .kernel(Source::MatmulParts, Block::SMALL)
            .with("RESIDENT", resident)
            .with("PARTS", 2 * products.len());
        let launch =
            kernel.with("EACH_PART(X)", each).launch([total, 1, first.groups.count], 32 * Block::SMALL.warps, args);
        let traffic = Traffic::Fixed(rest().map(Matmul::weight_bytes).sum());
        self.push(launch.with_shared(Block::SMALL.shared_bytes()).named(name).moving(traffic));
    }
}
