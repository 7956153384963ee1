//! `lfm2moe`: short gated convolutions, with attention in a few blocks.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::Attention;
use crate::parts::residual::{Residual, plain_model};
use crate::parts::{MAX_TAPS, feed_forward};
use crate::passes::Passes;
use crate::source::Source;
use strata_ops::{Activation, Convolve, Convolved, Op, Pairing, RingSpec, Scoring};

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    plain_model(b, source, "token_embd_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| match block.count("attention.head_count_kv")? {
        0 => convolution(b, block, io),
        _ => Attention::read(b, block, Pairing::Halves)?.with_norms(b, block)?.sublayer(b, block, io),
    };
    residual.block(b, block, mixer, |b, io| network(b, block, io))
}

fn convolution(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let (width, count) = (b.width, block.source.within("shortconv.l_cache", 2..=MAX_TAPS)?);
    let whole = block.matrix("shortconv.in_proj", width, 3 * width)?;
    let thirds = [0, 1, 2].map(|third| whole.with_rows(third * width..(third + 1) * width));
    let [times, gate, input] = b.project(io.input, thirds);
    let (taps, out) = (block.tensor("shortconv.conv", &[count, width])?, b.local(width));
    let (ring, result) =
        (b.ring(block, "convolution", RingSpec { width, reach: count - 1 }), Convolved::Gated { gate, out });
    b.push(Op::Convolve(Box::new(Convolve { input, times: Some(times), taps, dilation: 1, ring, result })));
    b.output(block, "shortconv.out_proj", out, io.sink)
}

fn network(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    if feed_forward::is_leading_dense(block)? {
        return feed_forward::dense(b, block, io, Activation::Silu);
    }
    let router = feed_forward::biased_router(b, block, io.input, Scoring::Sigmoid)?;
    feed_forward::routed(b, block, io, router, Activation::Silu, None)
}
