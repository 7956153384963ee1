//! Products that are cut into groups, each with blocks of its own.

use super::Lowering;
use super::pending::{Pending, Work};
use super::products::Write;
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Source};
use crate::layout::{Bump, Element, QUANTIZED_SPAN_BYTES, View};
use strata_ops::exact::{LANES, SPAN};
use strata_ops::{BatchKind, Matrix, tile};

/// The columns of a slice: one span for each warp of a decode block.
const SLICE: usize = LANES * SPAN;

/// The most outputs of products that are cut into slices.
const FEW_OUTPUTS: usize = 512;

/// The macros of `groups.cuh`.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pitch: usize,
    step: usize,
}

impl Groups {
    /// A product that is not cut.
    pub fn whole(input: View) -> Self {
        Self { count: 1, pitch: input.width, step: 0 }
    }

    pub fn specialise(self, kernel: Kernel) -> Kernel {
        kernel.with("GROUP_COUNT", self.count).with("PITCH", self.pitch).with("GROUP_STEP", self.step)
    }
}

/// If some products with one input are so few and wide that they would leave most SMs idle, room for the sums of their
/// slices. The choice depends on their shape alone, since it changes the order of the sums.
pub fn slice_sums<'a>(
    bump: &mut Bump,
    matrices: impl Iterator<Item = &'a Matrix> + Clone,
    rows: usize,
) -> Option<Vec<View>> {
    let columns = matrices.clone().next()?.tensor.columns();
    let outputs = matrices.map(|matrix| matrix.rows.len());
    let sliced = columns >= 4 * SLICE && columns.is_multiple_of(SLICE) && outputs.clone().sum::<usize>() <= FEW_OUTPUTS;
    sliced.then(|| outputs.map(|width| View::take(bump, rows * columns / SLICE, width, Element::F32)).collect())
}

/// If groups do not start with a span of the int8 form, room for a form in which they do.
pub fn group_spans(bump: &mut Bump, matrix: &Matrix, kind: BatchKind, group_rows: usize) -> Option<Address> {
    let columns = matrix.tensor.columns();
    let apart = kind == BatchKind::Decode && !columns.is_multiple_of(SPAN);
    apart.then(|| bump.take(group_rows * columns.div_ceil(SPAN) * QUANTIZED_SPAN_BYTES))
}

impl Lowering<'_> {
    /// `Op::Project`.
    pub(super) fn project_parts(&mut self, input: View, parts: &[(&Matrix, View)]) {
        let matrices = parts.iter().map(|&(matrix, _)| matrix);
        let Some(sums) = slice_sums(&mut self.scratch(), matrices.clone(), self.count()) else {
            return self.project("project", input, parts, Write::PLAIN);
        };
        self.quantize(input);
        let slices = Groups { count: input.width / SLICE, pitch: input.width, step: SLICE };
        let sliced: Vec<_> = matrices.zip(sums.iter().copied()).collect();
        self.products("project_slices", View { width: SLICE, ..input }, &sliced, slices, Write::PLAIN);

        let results: Vec<_> = parts.iter().map(|&(_, out)| out).collect();
        let (mut each, mut args) = (String::new(), Args::default());
        for (index, (sums, &out)) in sums.iter().zip(&results).enumerate() {
            each += &format!("X({index}, {}, {}) ", out.element, out.width);
            args = args.and(sums.address).and(out.address);
            self.wrote(out, false);
        }
        let kernel = Source::AddSlices.kernel().with("SLICES", slices.count).with("EACH_PART(X)", each);
        self.pending = Some(Pending { work: Work::Slices, results, kernel, args });
    }

    pub(super) fn add_slices(&mut self, results: &[View], kernel: Kernel, args: Args) {
        let kernel = kernel.with("PARTS", results.len()).with("THREADS", FEW_OUTPUTS / 4);
        self.push(kernel.launch([self.count(), results.len(), 1], FEW_OUTPUTS / 4, args));
    }

    pub(super) fn project_groups(&mut self, input: View, matrix: &Matrix, count: usize, out: View) {
        let (columns, outputs, rows) = (matrix.tensor.columns(), out.width / count, self.count() * count);
        let mut group = View { width: columns, ..input };
        if let Some(spans) = group_spans(&mut self.scratch(), matrix, self.frame.kind, rows) {
            group.spans = spans;
            self.copy(rows, group, group);
        } else {
            self.quantize(input);
        }
        let step = if matrix.rows.len() == outputs { 0 } else { outputs / tile::ROWS * columns };
        let (groups, part) = (Groups { count, pitch: columns, step }, (matrix, View { width: outputs, ..out }));
        self.products("project_groups", group, &[part], groups, Write::PLAIN);
    }
}
