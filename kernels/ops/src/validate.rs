//! Checks that a program keeps the contracts of its operations, which backends then rely on.

use crate::{Access, Attend, AttentionMask, Buffer, CacheSpec, Cells, Decays, Error, HEAD_WIDTHS, HeadOrder, Holds};
use crate::{LayerNorm, Lifetime, Matrix, Op, Operand, Pairing, Program, ROTARY_KEY, Result, STREAMS, Stage};
use std::collections::HashSet;

type Check = std::result::Result<(), String>;

impl Program {
    /// Refuses a program in which an operation reads what nothing has written, writes one of its own inputs, or has a
    /// buffer of the wrong lifetime or width.
    pub fn validate(&self) -> Result<()> {
        if let Some(cache) = self.caches.iter().find(|cache| !HEAD_WIDTHS.contains(&cache.width)) {
            let width = cache.width;
            return Err(Error::Refused(format!("attention heads are {width} wide; the widths are {HEAD_WIDTHS:?}")));
        }
        self.stages.iter().enumerate().try_for_each(|(index, stage)| {
            self.check_stage(stage).map_err(|problem| Error::Refused(format!("in stage {index}, {problem}")))
        })
    }

    fn check_stage(&self, stage: &Stage) -> Check {
        let mut written = HashSet::new();
        for (index, layer) in stage.layers.iter().enumerate() {
            for op in layer {
                let checked = self.check_operands(&op.operands(), &mut written).and_then(|()| self.check_widths(op));
                checked.map_err(|problem| format!("`{}` of layer {index} {problem}", op.name()))?;
            }
            written.retain(|&buffer| self[buffer].lifetime == Lifetime::Stream);
        }
        let Some(head) = &stage.head else { return Ok(()) };
        let input = Operand { buffer: head.input, access: Access::Read, lifetime: Some(Lifetime::Stream) };
        let checked = self.check_operands(&[input], &mut written);
        checked
            .and_then(|()| self.is(head.input, head.matrix.tensor.columns()))
            .map_err(|problem| format!("the head {problem}"))
    }

    fn check_operands(&self, operands: &[Operand], written: &mut HashSet<Buffer>) -> Check {
        for &Operand { buffer, access, lifetime } in operands {
            let number = buffer.index();
            let spec =
                self.buffers.get(number).ok_or_else(|| format!("names buffer {number}, which is not declared"))?;
            if let Some(wanted) = lifetime.filter(|&wanted| wanted != spec.lifetime) {
                return Err(format!("needs buffer {number} to be {wanted:?}, but it is {:?}", spec.lifetime));
            }
            if access != Access::Write && !written.contains(&buffer) {
                return Err(format!("reads buffer {number}, which holds no result there"));
            }
            if access != Access::Read && operands.iter().filter(|other| other.buffer == buffer).count() > 1 {
                return Err(format!("writes buffer {number}, which it also has in another place"));
            }
        }
        for operand in operands {
            match operand.access {
                Access::Write => _ = written.insert(operand.buffer),
                Access::Consume => _ = written.remove(&operand.buffer),
                Access::Read | Access::Update => {}
            }
        }
        Ok(())
    }

    fn is(&self, buffer: Buffer, width: usize) -> Check {
        let (number, own) = (buffer.index(), self[buffer].width);
        if own == width { Ok(()) } else { Err(format!("needs buffer {number} to be {width} wide, but it is {own}")) }
    }

    fn are(&self, buffers: impl IntoIterator<Item = Buffer>, width: usize) -> Check {
        buffers.into_iter().try_for_each(|buffer| self.is(buffer, width))
    }

    fn maps(&self, matrix: &Matrix, input: Buffer, out: Buffer) -> Check {
        self.is(input, matrix.tensor.columns()).and(self.is(out, matrix.rows.len()))
    }

    fn check_decoupled(&self, op: &Attend) -> Check {
        let CacheSpec { heads, width, holds, cells } = self[op.cache];
        let Some(parts) = op.decoupled else {
            return if holds == Holds::Latent { Err("lacks its rotary parts".into()) } else { Ok(()) };
        };
        let turns = (op.rope.pairing, op.rope.offset, 2 * op.rope.frequencies.len());
        let is_latent = (holds, heads, cells) == (Holds::Latent, 1, Cells::Every) && width >= 2 * ROTARY_KEY;
        if !is_latent || turns != (Pairing::Adjacent, 0, ROTARY_KEY) || !matches!(op.mask, AttentionMask::All) {
            return Err("has rotary parts, but not the cache, the positions or the mask that they need".into());
        }
        let queries = self[parts.q].width.max(op.heads * ROTARY_KEY).next_multiple_of(32 * op.heads);
        self.is(parts.k, ROTARY_KEY).and(self.is(parts.q, queries))
    }

    fn check_widths(&self, op: &Op) -> Check {
        let width = |buffer: Buffer| self[buffer].width;
        let all_alike = || self.are(op.operands().iter().map(|it| it.buffer), width(op.writes()[0]));
        match op {
            Op::Feed { .. } | Op::Pool(_) | Op::Select(_) => Ok(()),
            Op::NormAdd { .. } | Op::Activate { .. } | Op::Clamp { .. } | Op::Convolve(_) => all_alike(),
            Op::LayerNorm { out, .. } => all_alike().and(self.is(*out, width(*out).min(LayerNorm::WIDEST))),
            Op::Embed { table, out, .. } => self.is(*out, width(*out).next_multiple_of(table.columns())),
            Op::Norm(op) => {
                let parts = if width(op.input) == op.width { 1 } else { op.parts };
                let least = op.parts * (op.column + op.width);
                self.is(op.input, parts * op.width).and(self.is(op.out, width(op.out).max(least)))
            }
            Op::Columns(op) => {
                let least = op.parts * op.column + width(op.out);
                self.is(op.input, width(op.input).max(least).next_multiple_of(32 * op.parts))?;
                self.is(op.out, width(op.out).next_multiple_of(32 * op.parts))
            }
            Op::ProjectGroups { matrix, .. } if matrix.affine.is_some() => {
                Err(format!("cannot apply the scale or the bias of `{}`", matrix.tensor.name))
            }
            Op::Project { input, parts } => parts.iter().try_for_each(|(matrix, out)| self.maps(matrix, *input, *out)),
            Op::ProjectAdd { input, matrix, stream, .. } => self.maps(matrix, *input, *stream),
            Op::ProjectGroups { input, matrix, groups, .. } => self.is(*input, groups * matrix.tensor.columns()),
            Op::Attend(op) => {
                let (cache, heads) = (self[op.cache], op.heads * self[op.cache].width);
                let values = (cache.holds == Holds::KeysAndValues).then_some(op.v);
                self.are([op.k].into_iter().chain(values), cache.heads * cache.width)?;
                self.check_decoupled(op)?;
                self.are(op.out.map(|_| op.q), heads * (1 + usize::from(op.gated))).and(self.are(op.out, heads))
            }
            Op::AttendAll(op) => self.are(op.qkv.into_iter().chain([op.out]), 2 * op.heads * op.rope.frequencies.len()),
            Op::DeltaRule(op) => {
                let (spec, beta, joined) = (self[op.state], op.beta(), op.order == HeadOrder::Joined);
                let mingled = op.order != HeadOrder::Tiled && beta.is_some();
                let apart = beta != Some(op.alpha) || spec.decays != Decays::ByHead;
                if (mingled && apart) || (joined && op.qkv != [op.z]) {
                    return Err(format!("has other buffers than the order {:?} needs", op.order));
                }
                if beta.is_none() != (spec.decays == Decays::ByHalf) {
                    return Err(format!("cannot update a state that decays {:?}", spec.decays));
                }
                self.is(op.alpha, if mingled { 2 } else { spec.decays.count() } * spec.value_heads)?;
                self.are(beta.filter(|_| !mingled), spec.value_heads)?;
                self.is(op.z, width(op.out) + usize::from(joined) * spec.channels())
            }
            Op::Experts(op) if op.shared.as_ref().is_some_and(|shared| shared.up.is_some() != op.up.is_some()) => {
                Err("has an up matrix in only one kind of expert".into())
            }
            Op::Experts(op) => {
                self.are(op.router.chosen, op.router.used)?;
                self.are([op.input, op.router.input, op.stream], op.gate.tensor.columns())
            }
            Op::ReadStreams(op) => self.is(op.input, STREAMS * width(op.out)),
            Op::WriteStreams(op) => self.is(op.streams, STREAMS * width(op.result)),
            Op::Recall(op) => self.are([op.keys, op.queries, op.out, op.streams], STREAMS * width(op.value)),
            Op::Keep { input, ring, .. } => self.is(*input, self[*ring].width),
            Op::Previous { ring, batch, out } => self.are(batch.iter().copied().chain([*out]), self[*ring].width),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Activation;

    /// What is wrong with some layers over a stream and three local buffers, of which the last is wider.
    fn problem(layers: impl Fn([Buffer; 4]) -> Vec<Vec<Op>>) -> String {
        let mut program = Program::default();
        let buffers = [program.stream(32), program.local(32), program.local(32), program.local(64)];
        program.add_stage(Stage { layers: layers(buffers), head: None, prompts: true });
        program.validate().err().map(|error| error.to_string()).unwrap_or_default()
    }

    fn activate(gate: Buffer, out: Buffer) -> Op {
        Op::Activate { activation: Activation::Silu, scale: 1.0, gate, up: None, out }
    }

    #[test]
    fn each_broken_contract_is_named() {
        let feed = |out| Op::Feed { out };
        assert_eq!(problem(|[_, a, b, _]| vec![vec![feed(a), activate(a, b)]]), "");
        assert_eq!(
            problem(|[_, a, b, _]| vec![vec![feed(a)], vec![activate(a, b)]]),
            "in stage 0, `activate` of layer 1 reads buffer 1, which holds no result there"
        );
        assert!(problem(|[_, a, ..]| vec![vec![feed(a), activate(a, a)]]).contains("also has in another place"));
        assert!(problem(|[stream, a, ..]| vec![vec![feed(a), activate(a, stream)]]).contains("to be Local"));
        assert!(problem(|[_, a, _, wide]| vec![vec![feed(a), activate(a, wide)]]).contains("to be 64 wide"));
        assert!(problem(|_| vec![vec![feed(Buffer(4))]]).contains("not declared"));
    }
}
