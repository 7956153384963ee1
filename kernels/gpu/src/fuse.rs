//! Finds the runs of operations that one kernel does in passing, which saves a launch for each.
//!
//! An operation joins the run before it if it reads what that wrote, and a kernel has the steps of both.

use crate::layout::is_sliced;
use strata_ops::{Activation, Buffer, Columns, Experts, Head, Matrix, Norm, Normalize, Op, Program, WriteStreams};

/// `Op::NormAdd`.
#[derive(Clone, Copy, Debug)]
pub struct NormAdd<'a> {
    pub input: Buffer,
    pub norm: &'a Norm,
    pub stream: Buffer,
    pub scale: f32,
    /// How many norms a row has.
    pub parts: usize,
}

/// A norm that ends a run.
#[derive(Clone, Copy, Debug)]
pub enum Normed<'a> {
    Op(&'a Normalize),
    /// That of the head, whose product follows.
    Head(&'a Head),
}

/// What happens to a row between two sublayers. It has at least one of the steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Between<'a> {
    /// Their sum is the first step.
    pub experts: Option<&'a Experts>,
    pub added: Option<NormAdd<'a>>,
    pub normed: Option<Normed<'a>>,
}

/// Operations that are lowered together.
#[derive(Clone, Copy, Debug)]
pub enum Run<'a> {
    Alone(&'a Op),
    /// A head without a norm.
    Head(&'a Head),
    Between(Between<'a>),
    /// Experts, whose sum joins parallel streams.
    IntoStreams(&'a Experts, &'a WriteStreams),
    /// A product in slices, one of whose sums is activated.
    Activated {
        input: Buffer,
        parts: &'a [(Matrix, Buffer)],
        part: usize,
        activation: Activation,
        scale: f32,
        out: Buffer,
    },
    /// A product in groups, and the copy of the columns that it reads.
    Narrowed {
        columns: Columns,
        matrix: &'a Matrix,
        out: Buffer,
    },
}

impl<'a> Run<'a> {
    fn of(op: &'a Op, program: &Program) -> Self {
        let none = Between::default();
        match op {
            Op::Experts(op) => Self::Between(Between { experts: Some(op), ..none }),
            &Op::NormAdd { input, ref norm, stream, scale } => {
                let parts = norm.weight.as_ref().map_or(1, |weight| program[stream].width / weight.columns());
                Self::Between(Between { added: Some(NormAdd { input, norm, stream, scale, parts }), ..none })
            }
            Op::Norm(op) => Self::Between(Between { normed: Some(Normed::Op(op)), ..none }),
            op => Self::Alone(op),
        }
    }

    /// Both as one run, where `next` reads `through` from this one.
    fn join(self, next: Self, through: Buffer) -> Option<Self> {
        Some(match (self, next) {
            (
                Self::Between(before @ Between { normed: None, .. }),
                Self::Between(Between { experts: None, added, normed }),
            ) => {
                let fits = match (added, normed) {
                    // Blocks that share a row cannot also write it.
                    _ if before.added.iter().chain(&added).any(|added| added.parts > 1) => false,
                    (Some(added), _) => before.added.is_none() && added.input == through,
                    (_, Some(Normed::Op(op))) => op.parts == 1,
                    _ => true,
                };
                fits.then_some(Self::Between(Between { added: before.added.or(added), normed, ..before }))?
            }
            (
                Self::Between(Between { experts: Some(experts), added: None, normed: None }),
                Self::Alone(Op::WriteStreams(op)),
            ) if op.result == through => Self::IntoStreams(experts, op),
            (
                Self::Alone(Op::Project { input, parts }),
                Self::Alone(&Op::Activate { activation, scale, up: None, out, .. }),
            ) if is_sliced(parts) => {
                let part = parts.iter().position(|&(_, sums)| sums == through)?;
                Self::Activated { input: *input, parts, part, activation, scale, out }
            }
            (Self::Alone(&Op::Columns(columns)), Self::Alone(&Op::ProjectGroups { ref matrix, groups, out, .. }))
                if groups == columns.parts =>
            {
                Self::Narrowed { columns, matrix, out }
            }
            _ => return None,
        })
    }
}

/// The runs of some operations and a head, each with how many of the operations are complete after it.
pub fn fuse<'a>(
    program: &Program,
    ops: impl IntoIterator<Item = &'a Op>,
    head: Option<&'a Head>,
) -> Vec<(Run<'a>, usize)> {
    let ops = ops.into_iter().map(|op| (Run::of(op, program), op.reads(), op.writes(), 1));
    let head = head.map(|head| {
        let normed = Between { normed: Some(Normed::Head(head)), ..Between::default() };
        (if head.norm.is_some() { Run::Between(normed) } else { Run::Head(head) }, vec![head.input], Vec::new(), 0)
    });
    // What the last operation wrote, and what its whole run did.
    let (mut runs, mut last, mut written, mut done) = (Vec::<(Run, usize)>::new(), Vec::new(), Vec::new(), 0);
    for (run, reads, writes, count) in ops.chain(head) {
        done += count;
        // A result that is overwritten within the run would never be there to be traced.
        let keeps_results = !writes.iter().any(|buffer| written.contains(buffer));
        let through = reads.into_iter().find(|buffer| keeps_results && last.contains(buffer));
        let joined = runs.last().zip(through).and_then(|((before, _), through)| before.join(run, through));
        match joined {
            Some(_) => _ = runs.pop(),
            None => written.clear(),
        }
        runs.push((joined.unwrap_or(run), done));
        written.extend(writes.iter().copied());
        last = writes;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_norm_joins_the_addition_whose_row_it_reads() {
        let mut program = Program::default();
        let ([result, stream], out) = ([64; 2].map(|width| program.stream(width)), program.local(64));
        let weightless = || Norm { weight: None, eps: 1e-6 };
        let add = Op::NormAdd { input: result, norm: weightless(), stream, scale: 1.0 };
        let norm =
            |input, parts| Op::Norm(Normalize { input, norm: weightless(), out, parts, column: 0, width: 64 / parts });
        let ends = |ops: &[Op]| fuse(&program, ops, None).iter().map(|&(_, done)| done).collect::<Vec<_>>();
        assert_eq!(ends(&[add.clone(), norm(stream, 1), norm(stream, 1)]), [2, 3]);
        assert_eq!(ends(&[add.clone(), norm(result, 1)]), [1, 2]);
        assert_eq!(ends(&[add.clone(), norm(stream, 2)]), [1, 2]);
        assert_eq!(ends(&[add.clone(), add]), [1, 2]);
    }
}
