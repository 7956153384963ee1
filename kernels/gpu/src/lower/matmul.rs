//! The products of a prompt. The shape of a block changes no bit, so it may depend on the number of rows.

use super::Lowering;
use super::shapes::{Groups, Write};
use crate::Address;
use crate::kernel::args::{self, MatmulPart, MatmulParts};
use crate::kernel::{Constant, Constants, Launch, Traffic};
use crate::layout::View;
use crate::layout::scratch::Mixture;
use strata_gguf::WeightType;
use strata_ops::{Activation, Matrix, tile};

/// A block of the kernels' `Matmul`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MatmulBlock {
    warps: usize,
    pub tokens: usize,
}

impl MatmulBlock {
    const LARGE: Self = Self { warps: 8, tokens: 128 };
    const SMALL: Self = Self { warps: 4, tokens: Mixture::JOB_PAIRS };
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
#[derive(Clone, Copy, Default)]
pub struct Jobs {
    pub count: usize,
    pub jobs: Address,
    pub pairs: Address,
    /// The layer's table of experts.
    pub experts: Address,
}

impl Matmul<'_> {
    /// The matrices of a warp's two tiles.
    fn matrices(&self) -> [&Matrix; 2] {
        [self.matrix, self.up.map_or(self.matrix, |(up, _)| up)]
    }

    fn is_float(&self) -> bool {
        self.matrix.tensor.ty.is_float()
    }

    fn constants(&self, block: MatmulBlock) -> Constants {
        let constants = self.groups.constants().with("COLUMNS", self.input.width).with("WARPS", block.warps);
        let constants = constants.with("GATED", self.up.is_some()).with("ADD", self.write.adds());
        constants.with_activation(self.up.map_or(Activation::Silu, |(_, activation)| activation))
    }

    /// The arguments of the template `Matmul`.
    fn template(&self, block: MatmulBlock) -> Vec<Constant> {
        let [first, second] = self.matrices().map(|matrix| matrix.tensor.ty.into());
        vec![first, second, self.out.element.into(), self.out.width.into(), block.tokens.into()]
    }

    /// `weights` are addresses, or with jobs offsets in an expert.
    fn launch(
        &self,
        block: MatmulBlock,
        weights: [u64; 2],
        rows: usize,
        jobs: Jobs,
        pairs_per_row: Option<usize>,
    ) -> Launch {
        let constants = self.constants(block).with("PARTS", vec![self.template(block)]);
        let (input, out, scale) = (self.input.address, self.out.address, self.write.scale());
        let Jobs { count, jobs, pairs, experts } = jobs;
        let args = args::Matmul { input, out, weights, rows, scale, jobs, pairs, experts };
        let grid = [block.across(self), count, self.groups.count];
        Launch::new(args, constants.with_some("PAIRS_PER_ROW", pairs_per_row), grid, 32 * block.warps)
            .with_shared(block.shared_bytes())
    }

    /// Its multiply-adds for one row of the input.
    pub fn work(&self) -> usize {
        self.groups.count * self.input.width * self.out.width * (1 + usize::from(self.up.is_some()))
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
        jobs: Jobs,
        experts: usize,
    ) -> Launch {
        let launch = self.launch(block, offsets.map(|offset| offset as u64), 0, jobs, Some(pairs_per_row));
        launch.moving(Traffic::Fixed(experts * self.weight_bytes()))
    }
}

impl Lowering<'_> {
    /// Products that differ only in their matrices and outputs. Those that fill the card get a launch each, and the
    /// rest share one.
    pub(super) fn matmuls(&mut self, name: &'static str, mut products: Vec<Matmul>) {
        use MatmulBlock as Block;
        let (rows, gpu, layout) = (self.count(), self.target.gpu, self.target.layout);
        let weights = |product: &Matmul| product.matrices().map(|matrix| layout.weights.matrix(matrix));
        let blocks = |block: Block, product: &Matmul| block.count(product, rows) * product.groups.count;
        let fills_card = |product: &Matmul| {
            blocks(Block::LARGE, product) >= gpu.cores && rows > Block::SMALL.tokens && Block::SMALL.across(product) > 1
        };
        for product in products.iter().filter(|product| fills_card(product)) {
            let jobs = Jobs { count: rows.div_ceil(Block::LARGE.tokens), ..Jobs::default() };
            let launch = product.launch(Block::LARGE, weights(product).map(|address| address.0), rows, jobs, None);
            let launch = launch.taking(gpu.time_to_multiply(rows * product.work()));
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
            if thin <= resident * gpu.cores { Block::THIN } else { Block::SMALL }
        };
        let (mut each, mut parts) = (Vec::new(), Vec::new());
        for (product, block) in products.iter().flat_map(|product| [(product, Block::THIN), (product, Block::SMALL)]) {
            let blocks =
                if !fills_card(product) && block == block_of(product) { block.count(product, rows) } else { 0 };
            each.push(product.template(block));
            parts.push(MatmulPart { out: product.out.address, weights: weights(product), blocks });
        }
        let grid = [parts.iter().map(|part| part.blocks).sum(), 1, first.groups.count];
        let args = MatmulParts { input: first.input.address, rows, scale: first.write.scale(), parts };
        let constants = first.constants(Block::SMALL).with("RESIDENT", resident).with("PARTS", each);
        let launch = Launch::new(args, constants, grid, 32 * Block::SMALL.warps);
        let traffic = Traffic::Fixed(rest().map(Matmul::weight_bytes).sum());
        self.push(launch.with_shared(Block::SMALL.shared_bytes()).named(name).moving(traffic));
    }
}
