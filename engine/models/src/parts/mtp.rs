//! The MTP block. It reads a token and the trunk's state for the position before, and predicts the next token.

use super::residual::{Body, Residual, Scheme, norm_of_each};
use crate::Result;
use crate::block::Block;
use crate::builder::Builder;
use crate::passes::{Passes, WithMtp};
use crate::source::{Source, block_of};
use strata_ops::{Buffer, Head, Normalize, Op, RingSpec};

pub(crate) fn is_in(block: Block) -> bool {
    block.has("nextn.eh_proj")
}

/// The blocks of the main pass: all but the MTP blocks, which come last.
pub(crate) fn trunk_blocks(source: &Source) -> Result<usize> {
    let all = source.size("block_count")?;
    let mtp = source.optional_size("nextn_predict_layers")?.unwrap_or(usize::from(is_in(source.block(all - 1))));
    source.require("nextn_predict_layers", mtp, mtp < all, format_args!("less than the {all} blocks"))?;
    let first = all - mtp;
    if is_in(source.block(first)) && !source.has_block(0) {
        return Err(source.error("this file holds an MTP block alone; give it with --mtp, and the model with -m"));
    }
    // A file may announce an MTP block and leave it out, but must not pass off a block of the trunk as one.
    let sound = mtp == 0 || is_in(source.block(first)) || !source.has_block(first);
    source.require("nextn_predict_layers", mtp, sound, format_args!("less: block {first} is no MTP block"))?;
    source.skip(|name| block_of(name).is_some_and(|block| (first..all).contains(&block)));
    Ok(first)
}

/// The block that follows a trunk of `index` blocks, if one is wanted and there.
pub(crate) fn find<'a>(source: &'a Source, mtp: WithMtp<&'a Source>, index: usize) -> Option<Block<'a>> {
    match mtp {
        WithMtp::No => None,
        WithMtp::Own => Some(source.block(index)).filter(|&block| is_in(block)),
        WithMtp::From(side) => {
            // A side file repeats the model's embedding and head, or is a whole model.
            side.skip(|name| block_of(name) != Some(index));
            Some(side.block(index))
        }
    }
}

/// A whole model with one residual stream, and its MTP block if it has one.
pub(crate) fn plain_model(
    b: &mut Builder,
    source: &Source,
    mtp: WithMtp<&Source>,
    ffn_norm: &'static str,
    body: Body,
) -> Result<Passes> {
    let (blocks, scheme) = (trunk_blocks(source)?, Scheme::Plain { ffn_norm, scale: 1.0 });
    let residual = Residual::embed(b, scheme, 1.0);
    residual.trunk(b, source, blocks, body)?;
    let head = b.head(source, Some("output_norm"), residual.stream)?;
    match find(source, mtp, blocks) {
        Some(block) => Mtp { block, scheme, body }.passes(b, residual, head),
        None => Ok(b.finish(head)),
    }
}

/// An MTP block, and how its architecture builds it.
pub(crate) struct Mtp<'a> {
    pub(crate) block: Block<'a>,
    /// A plain block takes what the trunk's head reads, after its norm. Parallel streams take the trunk's own.
    pub(crate) scheme: Scheme,
    pub(crate) body: Body,
}

impl Mtp<'_> {
    /// Ends the main pass with a layer that keeps the trunk's state in a ring and fills the block's caches for every
    /// row. Then adds the pass that drafts one token, which leaves its own state in the ring for a further draft.
    pub(crate) fn passes(self, b: &mut Builder, trunk: Residual, head: Head) -> Result<Passes> {
        let Self { block, scheme, body } = self;
        let width = scheme.streams() * b.width;
        let (ring, stream) = (b.program.add_ring(RingSpec { width, reach: 1 }), b.stream("draft", width));
        let residual = Residual { stream, scheme, unread: false };

        let blocks = b.ended_layers();
        b.end_layer();
        let state = self.state(b, trunk, &head);
        b.push(Op::Previous { ring, batch: Some(state), out: stream });
        b.push(Op::Keep { input: state, ring, last_only: false });
        self.join(b, stream)?;
        body(b, block, Residual { unread: true, ..residual })?;
        let main = b.end_stage(head.clone(), true);

        b.push(Op::Previous { ring, batch: None, out: stream });
        self.join(b, stream)?;
        body(b, block, residual)?;
        let name = "nextn.shared_head_norm";
        let own_norm = (head.norm.is_some() && block.has(name)).then(|| b.norm(block, name, b.width)).transpose()?;
        let name = "nextn.shared_head_head";
        let own_head = block.has(name).then(|| block.matrix(name, b.width, b.embedding.rows()));
        // Sinkhorn streams are merged by tensors of the trunk's names, of which a side file has its own.
        let merger = if let Scheme::Gated { .. } = scheme { block.name("nextn.hc_head") } else { "output_hc".into() };
        let head = Head {
            input: residual.merged(b, block.source, &merger)?,
            norm: own_norm.or(head.norm),
            matrix: own_head.transpose()?.unwrap_or(head.matrix),
            ..head
        };
        let state = self.state(b, residual, &head);
        b.push(Op::Keep { input: state, ring, last_only: true });
        Ok(Passes { main, blocks, draft: Some(b.end_stage(head, false)) })
    }

    /// What a pass that ends in `residual` and `head` hands to the next position.
    fn state(&self, b: &mut Builder, residual: Residual, head: &Head) -> Buffer {
        match (self.scheme, head.norm.clone()) {
            (Scheme::Plain { .. }, Some(norm)) => {
                let out = b.stream("state", b.width);
                b.normalize(head.input, norm, 1, out)
            }
            _ => residual.stream,
        }
    }

    /// Replaces each stream by a projection of itself and the token's embedding.
    fn join(&self, b: &mut Builder, stream: Buffer) -> Result<()> {
        let (block, parts, width) = (self.block, self.scheme.streams(), b.width);
        let matrix = block.matrix("nextn.eh_proj", 2 * width, width)?;
        let (name, shape) = (block.weight("nextn.embed_tokens"), [width, b.embedding.rows()]);
        let table = if block.source.has(&name) { block.source.weights(&name, &shape)? } else { b.embedding.clone() };
        let of_state = match self.scheme {
            Scheme::Gated { .. } => norm_of_each(b, block.source, &block.weight("nextn.hnorm"))?,
            _ => b.norm(block, "nextn.hnorm", width)?,
        };
        let (of_token, joined) = (b.norm(block, "nextn.enorm", width)?, b.local(2 * parts * width));
        let half = |norm, column| Op::Norm(Normalize { input: stream, norm, out: joined, parts, column, width });
        b.push(half(of_state, width));
        b.push(Op::Embed { table, scale: 1.0, replaceable: true, out: stream });
        b.push(half(of_token, 0));
        b.push(match parts {
            1 => Op::Project { input: joined, parts: vec![(matrix, stream)] },
            groups => Op::ProjectGroups { input: joined, matrix, groups, out: stream },
        });
        b.end_sublayer();
        Ok(())
    }
}
