//! What goes around a sublayer: how it reads the residual, and how its result joins it.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::passes::Passes;
use crate::source::{EPSILONS, Source};
use strata_ops::{Activation, Blend, Buffer, Matrix, Norm, Op, ReadStreams, STREAMS, Sinkhorn, WriteStreams};

const MAX_SINKHORN_ROUNDS: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum Scheme {
    /// One stream. A sublayer reads it through a norm, and adds its result times `scale`.
    Plain { ffn_norm: &'static str, scale: f32 },
    /// Parallel streams, whose norms are read through gates of this rank.
    Gated { rank: usize },
    /// Parallel streams that mix with each other by a doubly stochastic matrix (Xie et al., 2025).
    Sinkhorn { rounds: usize, eps: f32 },
}

impl Scheme {
    pub(crate) const PLAIN: Self = Self::Plain { ffn_norm: "ffn_norm", scale: 1.0 };

    pub(crate) fn gated(source: &Source) -> Result<Self> {
        source.expect("hyper_connection.count", STREAMS)?;
        Ok(Self::Gated { rank: source.size("hyper_connection.low_rank")? })
    }

    pub(crate) fn sinkhorn(source: &Source) -> Result<Self> {
        source.expect("hyper_connection.count", STREAMS)?;
        let rounds = source.within("hyper_connection.sinkhorn_iterations", 1..=MAX_SINKHORN_ROUNDS)?;
        Ok(Self::Sinkhorn { rounds, eps: source.number("hyper_connection.epsilon", EPSILONS)? })
    }

    pub(crate) fn streams(self) -> usize {
        if matches!(self, Self::Plain { .. }) { 1 } else { STREAMS }
    }
}

/// Builds one block, of the trunk or for drafts.
pub(crate) type Body = fn(&mut Builder, Block, Residual) -> Result<()>;

pub(crate) type Sublayer = fn(&mut Builder, Block, Io) -> Result<()>;

/// A whole model with one residual stream and no MTP block. Its head reads the stream through `last_norm`.
pub(crate) fn plain_model(b: &mut Builder, source: &Source, last_norm: &str, body: Body) -> Result<Passes> {
    let residual = Residual::embed(b, Scheme::PLAIN, 1.0);
    residual.trunk(b, source, source.size("block_count")?, body)?;
    let head = b.head(source, Some(last_norm), residual.stream)?;
    Ok(b.finish(head))
}

#[derive(Clone, Copy)]
pub(crate) struct Residual {
    pub(crate) stream: Buffer,
    pub(crate) scheme: Scheme,
    /// Whether nothing reads the residual after this block, so that the block need only fill its caches.
    pub(crate) unread: bool,
}

impl Residual {
    /// Every stream starts as the token's embedding, times `scale`.
    pub(crate) fn embed(b: &mut Builder, scheme: Scheme, scale: f32) -> Self {
        let stream = b.stream("residual", scheme.streams() * b.width);
        b.push(Op::Embed { table: b.embedding.clone(), scale, replaceable: true, out: stream });
        Self { stream, scheme, unread: false }
    }

    /// The first `count` blocks, a layer each.
    pub(crate) fn trunk(
        self,
        b: &mut Builder,
        source: &Source,
        count: usize,
        body: impl Fn(&mut Builder, Block, Self) -> Result<()>,
    ) -> Result<()> {
        source.blocks(count).try_for_each(|block| body(b, block, self).map(|()| b.end_layer()))
    }

    /// A whole block: a sublayer that mixes positions, and then a feed-forward one.
    pub(crate) fn block(
        self,
        b: &mut Builder,
        block: Block,
        mixer: impl FnOnce(&mut Builder, Io) -> Result<()>,
        feed_forward: impl FnOnce(&mut Builder, Io) -> Result<()>,
    ) -> Result<()> {
        let (io, write) = self.enter(b, block, "attn")?;
        if self.unread {
            return mixer(b, Io { sink: Sink::Nowhere, ..io });
        }
        mixer(b, io)?;
        leave(b, write);
        let (io, write) = self.enter(b, block, "ffn")?;
        feed_forward(b, io)?;
        leave(b, write);
        Ok(())
    }

    /// A block that is one sublayer, with the norm of a mixer.
    pub(crate) fn single(self, b: &mut Builder, block: Block, sublayer: Sublayer) -> Result<()> {
        let (io, write) = self.enter(b, block, "attn")?;
        sublayer(b, block, io).map(|()| leave(b, write))
    }

    /// Reads the input of the sublayer on this `side`. Where its result is not simply added, an operation must follow.
    fn enter(self, b: &mut Builder, block: Block, side: &str) -> Result<(Io, Option<WriteStreams>)> {
        let (source, streams, name) = (block.source, self.stream, format!("hc_{side}"));
        match self.scheme {
            Scheme::Plain { ffn_norm, scale } => {
                let input = b.normed(block, if side == "ffn" { ffn_norm } else { "attn_norm" }, streams)?;
                Ok((Io { input, sink: Sink::Add(streams, scale) }, None))
            }
            Scheme::Gated { rank } => {
                let parts = [(&*format!("{name}_down"), rank), (&*format!("{name}_inject"), STREAMS)];
                let [down, inject] = block.matrices(&format!("{name}_down_inject"), STREAMS * b.width, parts)?;
                let (input, result, mixes) = (b.local(b.width), b.result(), b.stream("mixes", STREAMS));
                self.read_gated(b, source, &block.name(&name), down, Some((inject, mixes)), input)?;
                let scale = (STREAMS as f32).recip();
                let write = WriteStreams { result, streams, mixes, column: 0, scale, bias: None, sinkhorn: None };
                Ok((Io { input, sink: Sink::Set(result) }, Some(write)))
            }
            Scheme::Sinkhorn { rounds, eps } => {
                let (name, count) = (block.name(&name), (2 + STREAMS) * STREAMS);
                let [read, scale, mix] = source.scalars(&format!("{name}_scale.weight"))?;
                let (result, mixes) = (b.result(), b.stream("mixes", count));
                let blend = self.weigh(b, source, &name, mixes, read, eps)?;
                self.read(b, blend, result);
                let input = b.normed(block, &format!("{side}_norm"), result)?;
                let bias = Some(source.tensor(&format!("{name}_base.weight"), &[count])?);
                let sinkhorn = Some(Sinkhorn { scale: mix, rounds, eps });
                let write = WriteStreams { result, streams, mixes, column: STREAMS, scale, bias, sinkhorn };
                Ok((Io { input, sink: Sink::Set(result) }, Some(write)))
            }
        }
    }

    /// The one stream that a head reads. Parallel ones are merged by the tensors whose names start with `name`.
    pub(crate) fn merged(self, b: &mut Builder, source: &Source, name: &str) -> Result<Buffer> {
        match self.scheme {
            Scheme::Plain { .. } => Ok(self.stream),
            Scheme::Gated { rank } => {
                let (down, out) = (source.matrix(&format!("{name}_down.weight"), STREAMS * b.width, rank)?, b.result());
                self.read_gated(b, source, name, down, None, out)?;
                Ok(out)
            }
            Scheme::Sinkhorn { eps, .. } => {
                let ([scale], mixes) = (source.scalars(&format!("{name}_scale.weight"))?, b.stream("mixes", STREAMS));
                // An MTP block's layer follows, which writes the result stream.
                let (blend, out) = (self.weigh(b, source, name, mixes, scale, eps)?, b.stream("merged", b.width));
                Ok(self.read(b, blend, out))
            }
        }
    }

    /// Merges the streams into `out`. The product of `inject` comes with that of `down`.
    fn read_gated(
        self,
        b: &mut Builder,
        source: &Source,
        name: &str,
        down: Matrix,
        inject: Option<(Matrix, Buffer)>,
        out: Buffer,
    ) -> Result<()> {
        let (norm, rank) = (norm_of_each(b, source, &format!("{name}_norm.weight"))?, down.rows.len());
        let (input, gate, hidden) = (b.normalized(self.stream, norm, STREAMS), b.local(rank), b.local(rank));
        b.push(Op::Project { input, parts: [(down, gate)].into_iter().chain(inject).collect() });
        let scale = (STREAMS as f32).recip();
        b.push(Op::Activate { activation: Activation::Silu, scale, gate, up: None, out: hidden });
        let [gates] = b.project(hidden, [source.matrix(&format!("{name}_up.weight"), rank, STREAMS * b.width)?]);
        b.push(Op::ReadStreams(Box::new(ReadStreams { input, blend: Blend::Gated { gates }, out })));
        Ok(())
    }

    /// Makes the `mixes`, of which the first weigh the streams.
    fn weigh(self, b: &mut Builder, source: &Source, name: &str, mixes: Buffer, scale: f32, eps: f32) -> Result<Blend> {
        let (input, count) = (b.normalized(self.stream, b.norm_with(None), 1), b.program[mixes].width);
        let matrix = source.matrix(&format!("{name}_fn.weight"), STREAMS * b.width, count)?;
        b.push(Op::Project { input, parts: vec![(matrix, mixes)] });
        let bias = source.tensor(&format!("{name}_base.weight"), &[count])?;
        Ok(Blend::Weighted { mixes, scale, bias, eps })
    }

    /// Merges the streams into `out`.
    pub(crate) fn read(self, b: &mut Builder, blend: Blend, out: Buffer) -> Buffer {
        b.push(Op::ReadStreams(Box::new(ReadStreams { input: self.stream, blend, out })));
        out
    }
}

fn leave(b: &mut Builder, write: Option<WriteStreams>) {
    if let Some(write) = write {
        b.push(Op::WriteStreams(Box::new(write)));
    }
    b.end_sublayer();
}

/// A norm with other weights for each of the parallel streams.
pub(crate) fn norm_of_each(b: &Builder, source: &Source, name: &str) -> Result<Norm> {
    let flat = [STREAMS * b.width];
    Ok(b.norm_with(Some(source.reshaped(name, &[&flat, &[b.width, STREAMS]], &flat)?)))
}
