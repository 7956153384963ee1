//! The products of a few rows.

use super::shapes::{Groups, Write};
use super::{Lowering, Step};
use crate::Address;
use crate::kernel::args::{NormedProject, Project, ProjectPart, RmsNorm};
use crate::kernel::{Args, Constants, Launch, Traffic};
use crate::layout::{QUANTIZED_SPAN_BYTES, View};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{BatchKind, MAX_WINDOW, Matrix, tile};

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
    /// Has a router's product work out the norm that was launched just before it, where a kernel can, and says whether
    /// it did. The launch takes the norm's place, so that the norm is still complete when it is said to be.
    pub(super) fn after_norm(&mut self, input: View, parts: &[(&Matrix, View)]) -> bool {
        let (rows, weights) = (self.count(), &self.target.layout.weights);
        let products = || parts.iter().map(|&(matrix, _)| Matvec::whole(matrix, 1));
        let (blocks, product_bytes) =
            (products().map(Matvec::blocks).sum(), products().map(|it| it.shared_bytes(rows)).max());
        let shared = product_bytes.unwrap_or(0) + rows * input.row_bytes();
        // With fewer spans than warps, some would not reach the norm together with the others.
        let fits = rows <= MAX_WINDOW
            && shared + (2 << 10) <= self.target.gpu.shared_bytes
            && input.width.is_multiple_of(SPAN)
            && input.width >= LANES * SPAN;
        if !fits
            || self.frame.kind != BatchKind::Decode
            || parts.iter().any(|(matrix, _)| !matrix.tensor.ty.is_float())
            || std::env::var("XF").is_ok()
        {
            return false;
        }
        let [.., Step::Launch(launch), Step::Done(_)] = &mut self.steps[..] else { return false };
        let Args::RmsNorm(RmsNorm { input: stream, sum: None, added: None, normed: Some(norm) }) = &launch.args else {
            return false;
        };
        let is_whole =
            launch.grid[1] == 1 && launch.kernel.constants.iter().any(|it| it == ("WIDTH", &input.width.into()));
        if norm.out.values != input.address || !is_whole || norm.norm == Address::NULL {
            return false;
        }
        let args = NormedProject {
            stream: *stream,
            norm: norm.norm,
            normed: norm.out,
            eps: norm.eps,
            rows,
            product_bytes: product_bytes.unwrap_or(0),
            parts: parts
                .iter()
                .map(|(matrix, out)| ProjectPart { weights: weights.matrix(matrix), out: out.address })
                .collect(),
        };
        let each: Vec<_> =
            parts.iter().map(|(matrix, out)| vec![matrix.tensor.ty.into(), out.width.into(), 1.into()]).collect();
        let fused = Launch::new(
            args,
            Constants::new().with("WIDTH", input.width).with("PARTS", each),
            [blocks, 1, 1],
            Matvec::THREADS,
        );
        let bytes = parts.iter().map(|(matrix, _)| matrix.tiled_bytes()).sum();
        **launch = fused.with_shared(shared).named("norm_router").moving(Traffic::Fixed(bytes));
        true
    }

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
            each.push(vec![matrix.tensor.ty.into(), out.width.into(), product.depth.into()]);
            args.parts.push(ProjectPart { weights: weights.matrix(matrix), out: out.address });
            blocks += product.blocks();
            shared = shared.max(product.shared_bytes(rows));
            bytes += matrix.tiled_bytes();
        }
        // A few blocks of float weights can have a multiprocessor each, and hold all their weights in its registers.
        let roomy = groups.count * blocks <= self.target.gpu.cores / 2 && parts[0].0.tensor.ty.is_float();
        let constants = groups
            .constants()
            .with("WIDTH", input.width)
            .with("PARTS", each)
            .with("ADD", write.adds())
            .with_some("CAP", if let Write::Set { cap, .. } = write { cap } else { None })
            .with("RESIDENT", if roomy { 1 } else { 3 });
        let launch = Launch::new(args, constants, [blocks, rows.div_ceil(MAX_WINDOW), groups.count], Matvec::THREADS);
        self.push(launch.with_shared(shared).named(name).moving(Traffic::Fixed(bytes)));
    }
}
