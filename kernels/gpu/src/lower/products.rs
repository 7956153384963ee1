//! Products with weights: whole, in slices and in groups.

use super::Lowering;
use super::matmul::Matmul;
use super::shapes::{Groups, Write};
use crate::Address;
use crate::kernel::args::{AddSlices, SlicePart};
use crate::kernel::{Constants, Launch};
use crate::layout::scratch::{FEW_OUTPUTS, SLICE, slice_sums, spans_apart};
use crate::layout::{View, is_sliced};
use strata_ops::{Activation, BatchKind, Buffer, Columns, Matrix, tile};

impl Lowering<'_> {
    pub(super) fn project(&mut self, name: &'static str, input: View, parts: &[(&Matrix, View)], write: Write) {
        self.quantize(input);
        self.products(name, input, parts, Groups::whole(input), write);
    }

    /// The views have the widths of one group. The input has its int8 form.
    pub(super) fn products(
        &mut self,
        name: &'static str,
        input: View,
        parts: &[(&Matrix, View)],
        groups: Groups,
        write: Write,
    ) {
        parts.iter().for_each(|&(_, out)| self.wrote(out, false));
        let product = Matmul { input, parts, groups, write };
        // Both have the same bits.
        if self.frame.kind == BatchKind::Decode || product.is_small(self.count(), self.target.gpu.cores) {
            self.matvec(name, input, parts, groups, write);
        } else {
            self.matmul(name, &product);
        }
    }

    /// `Op::Project`.
    pub(super) fn project_parts(&mut self, input: Buffer, parts: &[(Matrix, Buffer)]) {
        if is_sliced(parts) {
            return self.project_slices(input, parts, None);
        }
        let parts: Vec<_> = parts.iter().map(|(matrix, out)| (matrix, self.view(*out))).collect();
        self.project("project", self.view(input), &parts, Write::PLAIN);
    }

    /// The same in slices. One part may go on through an activation, with a scale, into a buffer.
    pub(super) fn project_slices(
        &mut self,
        input: Buffer,
        parts: &[(Matrix, Buffer)],
        activated: Option<(usize, Activation, f32, Buffer)>,
    ) {
        const THREADS: usize = FEW_OUTPUTS / 4;
        let (input, sums) = (self.view(input), slice_sums(&mut self.scratch(), parts, self.count()));
        self.quantize(input);
        let slices = Groups { count: input.width / SLICE, pitch: input.width, step: SLICE };
        let sliced: Vec<_> = parts.iter().map(|(matrix, _)| matrix).zip(sums.iter().copied()).collect();
        self.products("project_slices", View { width: SLICE, ..input }, &sliced, slices, Write::PLAIN);

        let outs: Vec<_> = parts.iter().map(|&(_, out)| self.view(out)).collect();
        outs.iter().for_each(|&out| self.wrote(out, false));
        let each: Vec<_> = outs.iter().map(|out| vec![out.width.into()]).collect();
        let mut constants = Constants::new().with("SLICES", slices.count).with("THREADS", THREADS).with("PARTS", each);
        let activated = activated.map(|(part, activation, scale, out)| {
            let own = std::mem::take(&mut constants).with_activation(activation).with("SCALE", scale);
            constants = own.with("ACTIVATED", part);
            self.wrote(self.view(out), true);
            self.view(out).output()
        });
        let parts =
            sums.iter().zip(&outs).map(|(sums, out)| SlicePart { sums: sums.address, out: out.address }).collect();
        self.push(Launch::new(AddSlices { parts, activated }, constants, [self.count(), outs.len(), 1], THREADS));
    }

    /// If `before` is given, that has yet to make the input.
    pub(super) fn project_groups(
        &mut self,
        input: View,
        before: Option<Columns>,
        matrix: &Matrix,
        count: usize,
        out: View,
    ) {
        let (columns, outputs, rows) = (matrix.tensor.columns(), out.width / count, self.count() * count);
        let group = match before {
            Some(op) => {
                let spans = spans_apart(&mut self.scratch(), matrix, columns, rows).unwrap_or(input.spans);
                let spans = if matrix.tensor.ty.is_float() { Address::NULL } else { spans };
                self.columns(op, Some(spans));
                View { width: columns, spans, ..input }
            }
            None => self.regrouped(input, matrix, rows),
        };
        let step = if matrix.rows.len() == outputs { 0 } else { outputs / tile::ROWS * columns };
        let (groups, part) = (Groups { count, pitch: columns, step }, (matrix, View { width: outputs, ..out }));
        self.products("project_groups", group, &[part], groups, Write::PLAIN);
    }

    /// A buffer as rows of the matrix's width, with their int8 form.
    fn regrouped(&mut self, input: View, matrix: &Matrix, rows: usize) -> View {
        let view = View { width: matrix.tensor.columns(), ..input };
        let Some(spans) = spans_apart(&mut self.scratch(), matrix, view.width, rows) else {
            self.quantize(input);
            return view;
        };
        self.copy(rows, view, View { address: Address::NULL, spans, ..view });
        View { spans, ..view }
    }
}
