//! The blocks of products with weights. None of their shapes changes a bit.

use super::{Job, Pass, WIDEST_SUBGROUP};
use strata_gguf::WeightType;
use strata_gpu::kernel::Constant;
use strata_gpu::kernel::args::{Matmul, Project};
use strata_ops::exact::{GROUP, LANES, SPAN};
use strata_ops::{MAX_WINDOW, tile};

/// The most threads of a norm, which are also those of the products that work one out.
pub const NORM_THREADS: usize = 256;

/// The threads of a decode product: usually, where its tiles are few and wide, and of the experts' two.
const MATVEC_THREADS: usize = 256;
const WIDE_THREADS: usize = 512;
const UP_THREADS: usize = 256;
const DOWN_THREADS: usize = 128;

/// Up to this many tiles leave a large card's cores idle.
const FEW_TILES: usize = 256;

/// The groups of float weights that a thread loads at once, alone and in a launch with quantized weights.
const FLOAT_GROUPS: usize = 4;
const MIXED_FLOAT_GROUPS: usize = 2;

/// The outputs of a block of a prompt's product, and the most groups in one of its stages.
const BLOCK_OUTPUTS: usize = 128;
const STAGE: usize = 4;

/// The outputs and the rows of a subgroup with cooperative matrices.
const OWN_OUTPUTS: usize = 32;
const OWN_ROWS: usize = 32;

/// Neighbouring blocks that share their weights.
const BAND: usize = 8;

/// The outputs and the rows of a block with float weights.
const FLOAT_OUTPUTS: usize = 64;
const FLOAT_ROWS: usize = 32;

pub fn has_bias(ty: WeightType) -> bool {
    use WeightType::*;
    matches!(ty, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K)
}

/// Whether each half of a group has a scale of its own.
pub fn has_halves(ty: WeightType) -> bool {
    use WeightType::*;
    matches!(ty, Q2_K | Q3_K | Q6_K | IQ2_XS | IQ2_S | IQ1_M | NVFP4)
}

/// How many scales and biases a group has, in a kernel for some types.
fn terms(types: &[WeightType]) -> usize {
    [has_bias, has_halves].map(|has| 1 + usize::from(types.iter().any(|&ty| has(ty)))).iter().product()
}

fn weight_type(constant: &Constant) -> Option<WeightType> {
    if let Constant::Weights(weights) = *constant { Some(weights.ty) } else { None }
}

impl<'a> Job<'a> {
    fn parts(self) -> &'a [Vec<Constant>] {
        if let Some(Constant::Parts(parts)) = self.constant("PARTS") { parts } else { &[] }
    }

    /// Those that its constants name, each once.
    fn types(self) -> Vec<WeightType> {
        let constants =
            self.launch.kernel.constants.iter().map(|(_, value)| value).chain(self.parts().iter().flatten());
        let mut types: Vec<_> = constants.filter_map(weight_type).collect();
        types.sort_by_key(|ty| ty.id());
        types.dedup();
        types
    }

    /// A kernel of `matvec.glsl`, with as many of `threads` as shared memory has room for. Unless its `tiles` are given,
    /// a block has as many as one round can take. `grid` is told how many that is.
    fn matvec(
        self,
        columns: usize,
        mut threads: usize,
        tiles: Option<usize>,
        grid: impl FnOnce(usize) -> [usize; 3],
    ) -> Pass {
        let (types, spans) = (self.types(), columns.div_ceil(SPAN));
        let tiles_of = |threads: usize| tiles.unwrap_or((threads / 32 / spans.next_power_of_two()).max(1));
        let lane_bytes = 4 * MAX_WINDOW * tile::ROWS * spans.min(LANES);
        while tiles_of(threads) * lane_bytes + threads * (16 * terms(&types) + 4) > self.card.shared_bytes {
            threads /= 2;
        }
        let (tiles, all_float) = (tiles_of(threads), types.iter().all(|ty| ty.is_float()));
        let float_groups = if all_float { FLOAT_GROUPS } else { MIXED_FLOAT_GROUPS };
        let numbers = [("TILES", tiles), ("LANES", spans.min(LANES)), ("FLOAT_GROUPS", float_groups)];
        Pass { types, ..self.pass(threads, grid(tiles)) }.with(numbers)
    }

    /// The blocks of all parts, with this many tiles in each.
    fn part_blocks(self, tiles: usize) -> usize {
        let blocks =
            |part: &Vec<_>| if let Constant::Int(outputs) = part[1] { outputs.div_ceil(tiles * tile::ROWS) } else { 0 };
        self.parts().iter().map(blocks).sum()
    }

    pub(super) fn project(self, args: &Project) -> Pass {
        let (columns, groups) = (self.number("WIDTH"), self.number("GROUP_COUNT"));
        let threads = if columns > LANES * SPAN && groups * self.part_blocks(1) <= FEW_TILES {
            WIDE_THREADS
        } else {
            MATVEC_THREADS
        };
        self.matvec(columns, threads, None, |tiles| [self.part_blocks(tiles), args.rows.div_ceil(MAX_WINDOW), groups])
    }

    pub(super) fn normed_project(self) -> Pass {
        self.matvec(self.number("WIDTH"), NORM_THREADS, Some(1), |tiles| [self.part_blocks(tiles), 1, 1])
    }

    fn hidden(self) -> usize {
        self.number("HIDDEN").max(self.number("SHARED_HIDDEN"))
    }

    pub(super) fn expert_up(self) -> Pass {
        let matrices = 1 + usize::from(self.constant("UP").is_some());
        let (columns, tiles) = (self.number("WIDTH"), matrices * GROUP / tile::ROWS);
        let threads = UP_THREADS.min(32 * tiles * columns.div_ceil(SPAN).next_power_of_two());
        self.matvec(columns, threads, Some(tiles), |_| [self.hidden() / GROUP, self.launch.grid[1], 1])
    }

    pub(super) fn expert_down(self) -> Pass {
        self.matvec(self.hidden(), DOWN_THREADS, None, |tiles| {
            [self.number("WIDTH").div_ceil(tiles * tile::ROWS), self.launch.grid[1], 1]
        })
    }

    /// The rows of a block. A job fixes them. Otherwise, the launch's own tell whether large blocks would fill the card.
    fn block_rows(self, routed: bool) -> usize {
        let is_roomy =
            self.card.byte_matrices.is_some() && self.card.subgroup <= 32 && self.card.shared_bytes >= 48 << 10;
        match self.number("ROWS") {
            rows if routed => rows,
            ..64 => 32,
            _ if is_roomy => 128,
            _ => 64,
        }
    }

    /// A pass for each type.
    pub(super) fn matmul(self, args: &Matmul) -> Vec<Pass> {
        let routed = self.constant("PAIRS_PER_ROW").is_some();
        let pass = |(kind, ty): (usize, WeightType)| {
            let rows = self.block_rows(routed);
            let (pass, outputs, rows) =
                if ty.is_float() { float_block(rows, routed) } else { self.quantized_block(ty, rows) };
            let own = args.matrices.iter().filter(|matrix| matrix.kind == kind);
            let across: usize = own.map(|matrix| matrix.outputs.div_ceil(outputs)).sum();
            let (band, down) = if routed { (1, self.launch.grid[1]) } else { (BAND, args.rows.div_ceil(BAND * rows)) };
            let numbers = [
                ("TYPE", ty.id() as usize),
                ("KIND", kind),
                ("BLOCK_OUTPUTS", outputs),
                ("BLOCK_ROWS", rows),
                ("BAND", band),
            ];
            Pass { types: vec![ty], grid: [band * across, down, self.number("GROUP_COUNT")], ..pass }.with(numbers)
        };
        let mut passes: Vec<_> =
            self.parts().iter().filter_map(|part| weight_type(&part[0])).enumerate().map(pass).collect();
        // Float weights are the slowest for their size, so they start first.
        passes.sort_by_key(|pass| !pass.types[0].is_float());
        passes
    }

    /// A pass of `matmul.comp`, with the outputs and the rows of its blocks.
    fn quantized_block(self, ty: WeightType, rows: usize) -> (Pass, usize, usize) {
        let (matrices, outputs) = (self.card.byte_matrices, BLOCK_OUTPUTS);
        let own_rows = OWN_ROWS.min(rows);
        let threads = match matrices {
            Some(_) => outputs / OWN_OUTPUTS * (rows / own_rows) * self.card.subgroup,
            None => outputs * rows / 32,
        };
        let chunks = if has_halves(ty) && matrices.is_some_and(|[.., k]| k == GROUP) { 3 } else { 2 };
        let bytes = |stage: usize| {
            let floats = (outputs + rows) * terms(&[ty]) + rows;
            16 * (outputs * ((chunks * stage) | 1) + rows * (2 * stage + 1)) + 4 * (stage * floats + rows)
        };
        let mut stages = std::iter::successors(Some(STAGE), |stage| Some(stage / 2));
        let stage = stages.find(|&stage| stage == 1 || bytes(stage) <= self.card.shared_bytes).unwrap_or(1);
        let numbers = [("STAGE", stage), ("OWN_OUTPUTS", OWN_OUTPUTS), ("OWN_ROWS", own_rows)];
        (Pass::new("matmul", threads, [0; 3]).with(numbers).with_matrices(matrices), outputs, rows)
    }
}

/// The same for `matmul_float.comp`. Such products mostly have few outputs, and so take few rows to a block.
fn float_block(rows: usize, routed: bool) -> (Pass, usize, usize) {
    let (outputs, rows) = (FLOAT_OUTPUTS, if routed { rows } else { FLOAT_ROWS });
    (Pass::new("matmul_float", WIDEST_SUBGROUP.max(outputs * rows / 16), [0; 3]), outputs, rows)
}
