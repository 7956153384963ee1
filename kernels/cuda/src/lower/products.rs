//! Products with weights, and `project.cu`, which does those of a decode batch.

use super::groups::Groups;
use super::matmul::Matmul;
use super::{Lowering, Rows};
use crate::kernel::{Source, Traffic, args};
use crate::layout::{QUANTIZED_SPAN_BYTES, View};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{MAX_WINDOW, Matrix, tile};

/// What becomes of a product, times a scale.
#[derive(Clone, Copy)]
pub enum Write {
    /// Only decode has the scale and the cap.
    Set {
        scale: f32,
        cap: Option<f32>,
    },
    Add(f32),
}

impl Write {
    pub const PLAIN: Self = Self::Set { scale: 1.0, cap: None };

    /// Whether it adds, and the scale.
    pub fn parts(self) -> (bool, f32) {
        match self {
            Self::Set { scale, .. } => (false, scale),
            Self::Add(scale) => (true, scale),
        }
    }
}

/// `Matvec` in `matvec.cuh`.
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
    pub(super) fn project(&mut self, name: &'static str, input: View, parts: &[(&Matrix, View)], write: Write) {
        self.quantize(input);
        self.products(name, input, parts, Groups::whole(input), write);
    }

    /// The views have the widths of one group. In a decode batch, the input has its int8 form.
    pub(super) fn products(
        &mut self,
        name: &'static str,
        input: View,
        parts: &[(&Matrix, View)],
        groups: Groups,
        write: Write,
    ) {
        match self.rows {
            Rows::Decode(_) => self.matvec(name, input, parts, groups, write),
            Rows::Chunk { .. } => {
                let product = |&(matrix, out)| Matmul { input, matrix, up: None, groups, out, write };
                self.matmuls(name, parts.iter().map(product).collect());
            }
        }
    }

    fn matvec(&mut self, name: &'static str, input: View, parts: &[(&Matrix, View)], groups: Groups, write: Write) {
        let product = |matrix, out: View, depth| Matvec { matrix, columns: input.width, outputs: out.width, depth };
        // Where two tiles a warp let all blocks be resident at once, all weights can be on their way early.
        let resident = 3 * self.target.gpu.sm_count;
        let shallow: usize = parts.iter().map(|&(matrix, out)| product(matrix, out, 1).blocks()).sum();
        let depth = if groups.count * shallow > resident { 2 } else { 1 };
        // Float weights are the slowest for their size, so their blocks start first.
        let mut parts = parts.to_vec();
        parts.sort_by_key(|(matrix, _)| !matrix.tensor.ty.is_float());

        let (rows, (add, scale)) = (self.count(), write.parts());
        let (mut each, mut args) = (String::new(), args![input, rows, scale]);
        let (mut blocks, mut shared, mut bytes) = (0, 0, 0);
        for (index, &(matrix, out)) in parts.iter().enumerate() {
            let product = product(matrix, out, if matrix.tensor.ty.is_float() { 1 } else { depth });
            each += &format!("X({index}, {}, {}, {}) ", matrix.tensor.ty, out.width, product.depth);
            args = args.and(self.target.layout.weights.matrix(matrix)).and(out.address);
            self.wrote(out, false);
            blocks += product.blocks();
            shared = shared.max(product.shared_bytes(rows));
            bytes += matrix.tiled_bytes();
        }
        let kernel = Source::Project.kernel().with("WIDTH", input.width).with("PARTS", parts.len());
        let mut kernel = groups.specialise(kernel.with("EACH_PART(X)", each).with("ADD", add));
        if let Write::Set { cap: Some(cap), .. } = write {
            kernel = kernel.with_float("CAP", cap);
        }
        // A few blocks of float weights can have an SM each, and hold all their weights in its registers.
        let roomy = groups.count * blocks <= self.target.gpu.sm_count / 2 && parts[0].0.tensor.ty.is_float();
        let kernel = kernel.with("RESIDENT", if roomy { 1 } else { 3 });
        let launch = kernel.launch([blocks, rows.div_ceil(MAX_WINDOW), groups.count], Matvec::THREADS, args);
        self.push(launch.with_shared(shared).named(name).moving(Traffic::Fixed(bytes)));
    }
}
