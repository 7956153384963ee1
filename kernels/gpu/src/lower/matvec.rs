//! The products of a few rows.

use super::Lowering;
use super::shapes::{Groups, Write};
use crate::kernel::args::{Project, ProjectPart};
use crate::kernel::{Launch, Traffic};
use crate::layout::{QUANTIZED_SPAN_BYTES, View};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{MAX_WINDOW, Matrix, tile};

/// The kernels' `Matvec`.
#[derive(Clone, Copy)]
pub struct Matvec<'a> {
    pub matrix: &'a Matrix,
    /// The matrix's own size, or that of one of its groups.
    pub columns: usize,
    pub outputs: usize,
    pub depth: usize,
}

impl<'a> Matvec<'a> {
    pub const THREADS: usize = 32 * LANES;

    pub fn whole(matrix: &'a Matrix, depth: usize) -> Self {
        Self { matrix, columns: matrix.tensor.columns(), outputs: matrix.rows.len(), depth }
    }

    pub fn blocks(self) -> usize {
        let teams = LANES / self.columns.div_ceil(SPAN).min(LANES);
        self.outputs.div_ceil(tile::ROWS * teams * self.depth)
    }

    pub fn shared_bytes(self, rows: usize) -> usize {
        let (span, chains) = if self.matrix.tensor.ty.is_float() { (4 * SPAN, 4) } else { (QUANTIZED_SPAN_BYTES, 1) };
        LANES * rows.min(MAX_WINDOW) * (span + 4 * chains * tile::ROWS * self.depth)
    }
}

impl Lowering<'_> {
    pub(super) fn matvec(
        &mut self,
        name: &'static str,
        input: View,
        parts: &[(&Matrix, View)],
        groups: Groups,
        write: Write,
    ) {
        let product = |matrix, out: View, depth| Matvec { matrix, columns: input.width, outputs: out.width, depth };
        // Where two tiles a warp let all blocks be resident at once, all weights can be on their way early.
        let resident = 3 * self.target.gpu.cores;
        let shallow: usize = parts.iter().map(|&(matrix, out)| product(matrix, out, 1).blocks()).sum();
        let depth = if groups.count * shallow > resident { 2 } else { 1 };
        // Float weights are the slowest for their size, so their blocks start first.
        let mut parts = parts.to_vec();
        parts.sort_by_key(|(matrix, _)| !matrix.tensor.ty.is_float());

        let (rows, weights) = (self.count(), &self.target.layout.weights);
        let (mut each, mut args) =
            (Vec::new(), Project { input: input.output(), rows, scale: write.scale(), parts: Vec::new() });
        let (mut blocks, mut shared, mut bytes) = (0, 0, 0);
        for &(matrix, out) in &parts {
            let product = product(matrix, out, if matrix.tensor.ty.is_float() { 1 } else { depth });
            each.push(vec![matrix.into(), out.width.into(), product.depth.into()]);
            args.parts.push(ProjectPart { weights: weights.matrix(matrix), out: out.address });
            blocks += product.blocks();
            shared = shared.max(product.shared_bytes(rows));
            bytes += matrix.tiled_bytes();
        }
        // A few blocks of float weights can have a multiprocessor each, and hold all their weights in its registers.
        let (cores, has_floats) = (self.target.gpu.cores, parts[0].0.tensor.ty.is_float());
        let roomy = groups.count * blocks <= cores / 2 && has_floats;
        // If two blocks for each can hold all the weights in their registers, none is left to load once the input is there.
        let with_pairs = shared + LANES * rows.min(MAX_WINDOW) * QUANTIZED_SPAN_BYTES;
        let paired = !has_floats
            && input.width.div_ceil(LANES * SPAN) == 2
            && groups.count * shallow * rows.div_ceil(MAX_WINDOW) <= 2 * cores
            && 2 * with_pairs <= self.target.gpu.shared_bytes;
        let constants = groups
            .constants()
            .with("WIDTH", input.width)
            .with("PARTS", each)
            .with("ADD", write.adds())
            .with_some("CAP", if let Write::Set { cap, .. } = write { cap } else { None })
            .with("PAIRED", paired)
            .with("RESIDENT", if roomy { 1 } else { 3 - usize::from(paired) });
        let launch = Launch::new(args, constants, [blocks, rows.div_ceil(MAX_WINDOW), groups.count], Matvec::THREADS);
        self.push(
            launch.with_shared(if paired { with_pairs } else { shared }).named(name).moving(Traffic::Fixed(bytes)),
        );
    }
}
