//! What each operation reads and writes.

use super::Op;
use crate::Lifetime::{Local, Stream};
use crate::{AttentionMask, Blend, Buffer, Convolved, Lifetime};

/// What an operation does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It leaves the buffer as it is.
    Read,
    /// It leaves a result there, whatever the buffer held.
    Write,
    /// It reads the buffer, and leaves a result there.
    Update,
    /// It reads the buffer, which then holds anything.
    Consume,
}

/// One buffer of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The buffer.
    pub buffer: Buffer,
    /// What is done with it.
    pub access: Access,
    /// The lifetime that it must have, unless any will do.
    pub lifetime: Option<Lifetime>,
}

#[derive(Default)]
struct List(Vec<Operand>);

impl List {
    fn with(
        mut self,
        access: Access,
        lifetime: impl Into<Option<Lifetime>>,
        buffers: impl IntoIterator<Item = Buffer>,
    ) -> Self {
        let lifetime = lifetime.into();
        self.0.extend(buffers.into_iter().map(|buffer| Operand { buffer, access, lifetime }));
        self
    }
}

impl Op {
    /// Every buffer that it touches.
    pub fn operands(&self) -> Vec<Operand> {
        use Access::*;
        const ANY: Option<Lifetime> = None;
        let positions = self.rope().and_then(|rope| Some(rope.positions.as_ref()?.stream));
        let list = List::default().with(Read, Stream, positions);
        let list = match self {
            Self::Embed { out, .. } | Self::Feed { out } => list.with(Write, ANY, [*out]),
            Self::Norm(op) => list.with(Read, ANY, [op.input]).with(Write, ANY, [op.out]),
            Self::Columns(op) => list.with(Read, ANY, [op.input]).with(Write, Local, [op.out]),
            Self::NormAdd { input, stream, .. } => list.with(Read, ANY, [*input]).with(Update, Stream, [*stream]),
            Self::LayerNorm { input, out, .. } => list.with(Read, Stream, [*input]).with(Write, Local, [*out]),
            Self::Project { input, parts } => {
                list.with(Read, Local, [*input]).with(Write, ANY, parts.iter().map(|&(_, out)| out))
            }
            Self::ProjectAdd { input, stream, .. } => list.with(Read, Local, [*input]).with(Update, Stream, [*stream]),
            Self::ProjectGroups { input, out, .. } => list.with(Read, Local, [*input]).with(Write, ANY, [*out]),
            Self::Clamp { input, out, .. } => list.with(Read, Local, [*input]).with(Write, Local, [*out]),
            Self::Activate { gate, up, out, .. } => {
                list.with(Read, Local, [*gate]).with(Read, Local, *up).with(Write, Local, [*out])
            }
            Self::Attend(op) => {
                let selection = match op.mask {
                    AttentionMask::All => None,
                    AttentionMask::Blocks { selection, .. } => Some(selection),
                    AttentionMask::WithPooled { selection, .. } => selection,
                };
                let list = list.with(Read, ANY, [op.k, op.v]).with(Read, Local, op.decoupled.map(|parts| parts.k));
                let queries = [op.q].into_iter().chain(op.decoupled.map(|parts| parts.q));
                let list = list.with(Read, Local, queries.filter(|_| op.out.is_some()));
                list.with(Read, Stream, op.out.and(selection)).with(Write, Local, op.out)
            }
            Self::AttendAll(op) => list.with(Consume, Local, op.qkv).with(Write, Local, [op.out]),
            Self::Pool(op) => {
                list.with(Read, Local, [op.values]).with(Read, Local, op.scores.iter().map(|it| it.scores))
            }
            Self::Select(op) => {
                list.with(Read, Local, [op.q]).with(Read, Local, op.weights).with(Write, Stream, [op.out])
            }
            Self::DeltaRule(op) => list
                .with(Read, Local, op.qkv.iter().copied().chain([op.z, op.alpha]).chain(op.beta()))
                .with(Write, Local, [op.out]),
            Self::Convolve(op) => {
                let list = list.with(Read, Local, [op.input]).with(Read, Local, op.times);
                match op.result {
                    Convolved::Gated { gate, out } => list.with(Read, Local, [gate]).with(Write, Local, [out]),
                    Convolved::Added { stream } => list.with(Update, Stream, [stream]),
                }
            }
            Self::Experts(op) => {
                let list = list.with(Read, Local, [op.input, op.router.input]).with(Read, Stream, op.router.chosen);
                list.with(if op.overwrite { Write } else { Update }, Stream, [op.stream])
            }
            Self::ReadStreams(op) => {
                let list = list.with(Read, ANY, [op.input]).with(Write, ANY, [op.out]);
                match op.blend {
                    Blend::Mean => list,
                    Blend::Gated { gates } => list.with(Read, Local, [gates]),
                    Blend::Weighted { mixes, .. } => list.with(Read, Stream, [mixes]),
                }
            }
            Self::WriteStreams(op) => list.with(Read, Stream, [op.result, op.mixes]).with(Update, Stream, [op.streams]),
            Self::Recall(op) => {
                let list = list.with(Read, Local, [op.keys, op.queries, op.value]);
                list.with(Write, Local, [op.out]).with(Update, Stream, [op.streams])
            }
            Self::Keep { input, .. } => list.with(Read, Stream, [*input]),
            Self::Previous { batch, out, .. } => list.with(Read, Stream, *batch).with(Write, Stream, [*out]),
        };
        list.0
    }

    /// The buffers whose contents it depends on.
    pub fn reads(&self) -> Vec<Buffer> {
        self.operands().iter().filter(|it| it.access != Access::Write).map(|it| it.buffer).collect()
    }

    /// The buffers that hold its results.
    pub fn writes(&self) -> Vec<Buffer> {
        let operands = self.operands();
        operands.iter().filter(|it| matches!(it.access, Access::Write | Access::Update)).map(|it| it.buffer).collect()
    }
}
