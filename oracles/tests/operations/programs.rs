//! Small programs that have every operation between them, joined as models join them.

use crate::attend::{self, Sees};
use crate::experts::{self, Routing, Shared};
use crate::model::Model;
use crate::sketch::Sketch;
use crate::streams::{MIXES, SINKHORN};
use crate::weights::{TOKENS, WEIGHTLESS};
use crate::{convolve, delta_rule, pool, select};
use strata_gguf::WeightType::{self, F32};
use strata_ops::Lifetime::{Local, Stream};
use strata_ops::*;

pub const WIDTH: usize = 256;

/// The last token, which no pass has by itself. Its embedding is all NaNs.
pub const NAN_TOKEN: u32 = TOKENS as u32;

#[derive(Clone, Copy)]
pub struct Options {
    /// Of most matrices, and of the experts' last.
    pub types: [WeightType; 2],
    /// Whether routers and selections leave anything out. A choice on an edge may go another way in f64.
    pub choosy: bool,
}

pub type Build = fn(Options) -> Model;

pub const ALL: [(&str, Build); 4] =
    [("hybrid", hybrid), ("streams", streams), ("windows", windows), ("latents", latents)];

/// A sketch with a residual stream, or several side by side.
struct Net {
    sketch: Sketch,
    options: Options,
    ty: WeightType,
    stream: Buffer,
}

impl Net {
    fn new(options: Options, streams: usize) -> Self {
        let mut sketch = Sketch::new();
        let value =
            |index: usize, rng: &mut strata_gguf::Rng| if index / WIDTH < TOKENS { rng.normal() } else { f32::NAN };
        let (table, stream) =
            (sketch.weights.values(&[WIDTH, TOKENS + 1], value), sketch.program.stream(streams * WIDTH));
        sketch.push(Op::Embed { table, scale: 1.0, replaceable: false, out: stream });
        Self { sketch, options, ty: options.types[0], stream }
    }

    /// Norms a buffer, from which operands are then projected.
    fn enter(&mut self, input: Buffer) -> Buffer {
        let normed = self.sketch.normed(input, 1);
        self.sketch.source = Some((normed, self.ty));
        normed
    }

    fn project_add(&mut self, input: Buffer, stream: Buffer) {
        let matrix = self.sketch.weights.matrix([self.sketch.program[input].width, WIDTH], self.ty);
        self.sketch.push(Op::ProjectAdd { input, matrix, scale: 0.8, stream });
    }

    /// A new stream with a sublayer's result.
    fn result(&mut self, input: Buffer) -> Buffer {
        self.sketch.project(input, self.ty, WIDTH, Stream)
    }

    /// Gives the stream that gets the experts' result.
    fn experts(&mut self, shape: experts::Shape, input: Buffer) -> Buffer {
        let [ty, other] = self.options.types;
        let used = if self.options.choosy { shape.used } else { shape.count };
        let shared = if ty.is_float() { Shared::Absent } else { shape.shared };
        let stream = if shape.overwrite { self.sketch.program.stream(WIDTH) } else { self.stream };
        experts::Shape { width: WIDTH, used, types: [ty, ty, other], shared, ..shape }.push(
            &mut self.sketch,
            input,
            stream,
        );
        stream
    }

    fn sparse_attention(&mut self, index: select::Shape, attention: attend::Shape) -> Buffer {
        let kept = if self.options.choosy { index.kept } else { 40 };
        let selection = select::Shape { kept, ..index }.push(&mut self.sketch);
        attention.push(&mut self.sketch, Some(selection))
    }

    fn feed_forward(&mut self, activation: Activation) -> Buffer {
        let (gate, up, out) =
            (self.sketch.operand(WIDTH), Some(self.sketch.operand(WIDTH)), self.sketch.program.local(WIDTH));
        self.sketch.push(Op::Activate { activation, scale: 1.0, gate, up, out });
        out
    }

    fn norm_add(&mut self, input: Buffer, scale: f32) {
        self.sketch.push(Op::NormAdd { input, norm: self.sketch.weights.norm(WIDTH), stream: self.stream, scale });
    }

    fn read_streams(&mut self, input: Buffer, blend: Blend, lifetime: Lifetime) -> Buffer {
        let out = self.sketch.buffer(WIDTH, lifetime);
        self.sketch.push(Op::ReadStreams(Box::new(ReadStreams { input, blend, out })));
        out
    }

    /// Merges the streams through low-rank gates, and gives the mixes too.
    fn gated_read(&mut self, lifetime: Lifetime) -> (Buffer, Buffer) {
        let (sketch, ty) = (&mut self.sketch, self.ty);
        let normed = sketch.normed(self.stream, STREAMS);
        let (gate, mixes) = (sketch.project(normed, ty, WIDTH, Local), sketch.project(normed, F32, STREAMS, Stream));
        let out = sketch.program.local(WIDTH);
        sketch.push(Op::Activate { activation: Activation::Silu, scale: 0.25, gate, up: None, out });
        let gates = sketch.project(out, ty, STREAMS * WIDTH, Local);
        (self.read_streams(normed, Blend::Gated { gates }, lifetime), mixes)
    }

    /// A sublayer between parallel streams, which it reads through gates.
    fn gated(&mut self, sublayer: &dyn Fn(&mut Self, Buffer) -> Buffer) {
        let (input, mixes) = self.gated_read(Local);
        self.sketch.source = Some((input, self.ty));
        let (result, streams) = (sublayer(self, input), self.stream);
        let op = WriteStreams { result, streams, mixes, column: 0, scale: 0.25, bias: None, sinkhorn: None };
        self.sketch.push(Op::WriteStreams(Box::new(op)));
    }

    /// A layer between parallel streams, which it mixes by a Sinkhorn matrix.
    fn mixed(&mut self, sublayer: &dyn Fn(&mut Self, Buffer) -> Buffer) {
        let (sketch, streams, width) = (&mut self.sketch, self.stream, STREAMS * WIDTH);
        let out = sketch.program.local(width);
        sketch.push(Op::Norm(Normalize { input: streams, norm: WEIGHTLESS, out, parts: 1, column: 0, width }));
        let (mixes, bias) = (sketch.project(out, F32, MIXES, Stream), sketch.weights.normal(&[MIXES], 1.0));
        let merged =
            self.read_streams(streams, Blend::Weighted { mixes, scale: 0.6, bias: bias.clone(), eps: 1e-6 }, Stream);
        let input = self.enter(merged);
        let (result, bias, sinkhorn) = (sublayer(self, input), Some(bias), Some(SINKHORN));
        let op = WriteStreams { result, streams, mixes, column: STREAMS, scale: 0.25, bias, sinkhorn };
        self.sketch.push(Op::WriteStreams(Box::new(op)));
        self.sketch.next_layer();
    }

    fn finish(self, input: Buffer, normed: bool, cap: Option<f32>) -> Model {
        let weights = &self.sketch.weights;
        let (norm, matrix) = (normed.then(|| weights.norm(WIDTH)), weights.matrix([WIDTH, 1003], self.ty));
        self.sketch.finish(&[input], Some(Head { input, norm, matrix, scale: 1.0, cap }))
    }
}

/// Two delta-rule layers around an attention layer, each with experts, and then a dense layer that reads the row before.
pub fn hybrid(options: Options) -> Model {
    let mut net = Net::new(options, 1);
    let stream = net.stream;
    for shared in [Shared::Weighed, Shared::Absent, Shared::Weighed] {
        net.enter(stream);
        let out = match shared {
            Shared::Weighed => delta_rule::SMALL.push(&mut net.sketch),
            _ => attend::SMALL.push(&mut net.sketch, None),
        };
        net.project_add(out, stream);
        let input = net.enter(stream);
        net.experts(experts::Shape { shared, ..experts::SMALL }, input);
        net.sketch.next_layer();
    }

    let sketch = &mut net.sketch;
    let ring = sketch.program.add_ring(RingSpec { width: WIDTH, reach: 1 });
    let (before, joined) = (sketch.program.stream(WIDTH), sketch.program.local(2 * WIDTH));
    sketch.push(Op::Previous { ring, batch: Some(stream), out: before });
    sketch.push(Op::Keep { input: stream, ring, last_only: false });
    for (input, column) in [(stream, 0), (before, WIDTH)] {
        let norm = sketch.weights.norm(WIDTH);
        sketch.push(Op::Norm(Normalize { input, norm, out: joined, parts: 1, column, width: WIDTH }));
    }
    let last = net.result(joined);
    net.enter(last);
    let hidden = net.feed_forward(Activation::Silu);
    net.project_add(hidden, last);
    net.finish(last, true, None)
}

/// Gated streams around a delta rule, rows from a feed, attention over blocks, and experts.
pub fn streams(options: Options) -> Model {
    let mut net = Net::new(options, STREAMS);
    net.gated(&|net, _| {
        let out = delta_rule::SIGMOID.push(&mut net.sketch);
        net.result(out)
    });

    let (sketch, streams) = (&mut net.sketch, net.stream);
    sketch.next_layer();
    sketch.source = Some((sketch.feed(WIDTH, Local, |rng, _| (0..WIDTH).map(|_| rng.normal()).collect()), net.ty));
    let (keys, value, out) =
        (sketch.operand(STREAMS * WIDTH), sketch.operand(WIDTH), sketch.program.local(STREAMS * WIDTH));
    let [keys, queries] = [keys, streams].map(|input| sketch.normed(input, STREAMS));
    sketch.push(Op::Recall(Recall { keys, queries, value, out, streams }));
    let input = sketch.normed(out, STREAMS);
    convolve::DILATED.push(sketch, input, Convolved::Added { stream: streams });
    net.gated(&|net, _| {
        let out = net.sparse_attention(select::PLAIN, attend::BLOCKS);
        net.result(out)
    });
    net.gated(&|net, input| net.experts(experts::Shape { overwrite: true, ..experts::SMALL }, input));

    net.sketch.next_layer();
    let (last, _) = net.gated_read(Stream);
    net.finish(last, false, None)
}

/// A short convolution and a window, each with experts. It has no recurrent state and no pages.
fn windows(options: Options) -> Model {
    let mut net = Net::new(options, 1);
    let stream = net.stream;
    net.enter(stream);
    let out = convolve::SHORT.push_gated(&mut net.sketch, WIDTH);
    net.project_add(out, stream);
    let input = net.enter(stream);
    net.experts(experts::SIGMOID, input);

    net.sketch.next_layer();
    net.enter(stream);
    let out = attend::WINDOW.push(&mut net.sketch, None);
    let result = net.result(out);
    net.norm_add(result, 1.0);
    let input = net.enter(stream);
    let (hidden, result) = (net.feed_forward(Activation::Gelu), net.experts(experts::GELU, input));
    net.project_add(hidden, result);
    net.norm_add(result, 0.7);
    net.finish(stream, true, Some(3.0))
}

/// Mixed streams around every kind of attention whose keys are its values, a decay by key, and experts.
fn latents(options: Options) -> Model {
    let mut net = Net::new(options, STREAMS);
    let grouped = |net: &mut Net, input: Buffer| {
        let (groups, out) = (net.sketch.program[input].width / WIDTH, net.sketch.program.local(WIDTH));
        let matrix = net.sketch.weights.matrix([WIDTH, WIDTH], net.ty);
        net.sketch.push(Op::ProjectGroups { input, matrix, groups, out });
        net.result(out)
    };
    let pooled = attend::Shape { heads: 4, ..attend::POOLED };
    net.mixed(&|net, _| {
        let out = net.sparse_attention(select::WEIGHTED, pooled);
        grouped(net, out)
    });
    net.mixed(&|net, input| net.experts(experts::Shape { routing: Routing::Chosen, ..experts::CLAMPED }, input));
    net.mixed(&|net, _| {
        let sees = Sees::Pooled { pool: pool::Shape { group: 64, ..pool::LARGEST }, kept: None };
        let out = attend::Shape { sees, ..pooled }.push(&mut net.sketch, None);
        grouped(net, out)
    });
    net.mixed(&|net, _| {
        let out = delta_rule::BY_KEY.push(&mut net.sketch);
        net.result(out)
    });
    net.mixed(&|net, _| {
        let out = net.sparse_attention(select::UNTURNED, attend::LATENT);
        net.result(out)
    });
    let last = net.read_streams(net.stream, Blend::Mean, Stream);
    net.finish(last, true, None)
}
