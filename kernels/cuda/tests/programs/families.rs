//! The operations, other than attention, that Qwen3.6 lacks, at the shapes of the models that have them.

use super::{TOKENS, embed, finish, matrix, norm, tensor, vector};
use strata_gguf::WeightType::*;
use strata_ops::kv::KvFormat;
use strata_ops::*;

const WIDTH: usize = 2560;
const ALL: usize = STREAMS * WIDTH;

/// Flash-Next's way into and out of a sublayer, and its n-gram memory.
pub fn gated_streams() -> (Program, Limits) {
    let mut program = Program::default();
    let [streams, result, mixes] = [ALL, WIDTH, STREAMS].map(|width| program.stream(width));
    let [normed, down, low, gates, value, out] = [ALL, 320, 320, ALL, WIDTH, ALL].map(|width| program.local(width));
    let ring = program.add_ring(RingSpec { width: ALL, reach: 9 });
    let (taps, added) = (tensor("taps", &[4, ALL], F32), Convolved::Added { stream: streams });
    let parts = vec![(matrix("down", ALL, 320, Q8_0), down), (matrix("inject", ALL, STREAMS, Q8_0), mixes)];
    let write = WriteStreams { result, streams, mixes, column: 0, scale: 0.25, bias: None, sinkhorn: None };
    let table = tensor("table", &[WIDTH, TOKENS as usize], Q8_0);
    let ops = vec![
        embed(&program, result),
        Op::Embed { table, scale: 20.0, replaceable: false, out: streams },
        Op::Norm(Normalize { input: streams, norm: norm(ALL), out: normed, parts: STREAMS, column: 0, width: WIDTH }),
        Op::Project { input: normed, parts },
        Op::Activate { activation: Activation::Silu, scale: 0.25, gate: down, up: None, out: low },
        Op::Project { input: low, parts: vec![(matrix("up", 320, ALL, Q8_0), gates)] },
        Op::ReadStreams(Box::new(ReadStreams { input: normed, blend: Blend::Gated { gates }, out: value })),
        Op::WriteStreams(Box::new(write)),
        Op::Recall(Recall { keys: gates, queries: normed, value, out, streams }),
        Op::Convolve(Box::new(Convolve { input: out, times: None, taps, dilation: 3, ring, result: added })),
    ];
    finish(program, ops, None, KvFormat::F16)
}

/// GLM's delta rule.
pub fn decay_by_key() -> (Program, Limits) {
    const HEADS: usize = 64;
    let mut program = Program::default();
    let [input, beta, out] = [HEADS * DELTA_HEAD, HEADS, HEADS * DELTA_HEAD].map(|width| program.local(width));
    let op = DeltaRule {
        qkv: vec![input; 3],
        z: input,
        alpha: input,
        out,
        state: program.add_state(StateSpec { key_heads: HEADS, value_heads: HEADS, decays: Decays::ByKey }),
        conv: vec![vector("conv", DELTA_TAPS * HEADS * DELTA_HEAD); 3],
        a: vector("a", HEADS),
        dt_bias: vector("dt", HEADS * DELTA_HEAD),
        decay: Decay::Bounded { floor: -5.0 },
        update: Update::Delta { beta, eps: 1e-6, norm: norm(DELTA_HEAD) },
        gate: Gate::Sigmoid,
        order: HeadOrder::Tiled,
    };
    let ops = vec![embed(&program, input), embed(&program, beta), Op::DeltaRule(Box::new(op))];
    finish(program, ops, None, KvFormat::F16)
}

/// Nemotron's Mamba-2, and its experts, which have no up matrix. Here they have biases, as gpt-oss's do.
pub fn mamba() -> (Program, Limits) {
    let mut program = Program::default();
    let stream = program.stream(WIDTH);
    let [keys, values, alpha, out] = [8 * DELTA_HEAD, WIDTH, WIDTH / 64, WIDTH].map(|width| program.local(width));
    let channels = [8 * DELTA_HEAD, 8 * DELTA_HEAD, WIDTH];
    let op = DeltaRule {
        qkv: vec![keys, keys, values],
        z: values,
        alpha,
        out,
        state: program.add_state(StateSpec { key_heads: 8, value_heads: WIDTH / DELTA_HEAD, decays: Decays::ByHalf }),
        conv: channels.map(|width| vector("conv", DELTA_TAPS * width)).into(),
        a: vector("a", WIDTH / 64),
        dt_bias: vector("dt", WIDTH / 64),
        decay: Decay::Softplus,
        update: Update::Mamba {
            conv_bias: channels.map(|width| vector("conv_bias", width)).into(),
            skip: vector("d", WIDTH / 64),
        },
        gate: Gate::Silu,
        order: HeadOrder::Grouped,
    };
    let stack = |name, columns, rows| {
        let affine = Affine { scale: None, bias: Some(tensor("biases", &[rows, 16], F32)) };
        Stack { affine, ..tensor(name, &[columns, rows, 16], MXFP4).into() }
    };
    let (matrix, scoring) = (matrix("router", WIDTH, 16, F32), Scoring::Softmax { sharpness: 1.0 });
    let router = Router {
        input: out,
        matrix,
        scoring,
        used: 4,
        bias: None,
        chosen: None,
        groups: None,
        renormalized: false,
        scale: 1.0,
    };
    let (gate, down, activation) = (stack("ins", WIDTH, 1856), stack("outs", 1856, WIDTH), Activation::SquaredRelu);
    let experts = Experts {
        input: out,
        stream,
        overwrite: true,
        scale: 1.0,
        router,
        activation,
        gate,
        up: None,
        down,
        shared: None,
    };
    let mut ops = Vec::from([keys, values, alpha].map(|buffer| embed(&program, buffer)));
    ops.extend([Op::DeltaRule(Box::new(op)), Op::Experts(Box::new(experts))]);
    finish(program, ops, None, KvFormat::F16)
}

/// The branches of kernels that the other programs leave out, after DeepSeek, Gemma and LFM2.
pub fn variants() -> (Program, Limits) {
    let mut program = Program::default();
    let [streams, x, result, mixes] = [ALL, WIDTH, WIDTH, 24].map(|width| program.stream(width));
    let [u, out] = [WIDTH; 2].map(|width| program.local(width));
    let stack = |name, columns, rows| Stack::from(tensor(name, &[columns, rows, 16], Q8_0));
    let router = Router {
        input: u,
        matrix: matrix("router", WIDTH, 16, Q8_0),
        scoring: Scoring::RootSoftplus,
        used: 10,
        bias: Some(vector("bias", 16)),
        chosen: None,
        scale: 1.5,
        groups: Some(ExpertGroups { count: 4, used: 3 }),
        renormalized: false,
    };
    let experts = Experts {
        input: u,
        stream: result,
        overwrite: true,
        scale: 1.0,
        router,
        activation: Activation::ClampedSilu { limit: 10.0 },
        gate: stack("gates", WIDTH, 640),
        up: Some(stack("ups", WIDTH, 640)),
        down: stack("downs", 640, WIDTH),
        shared: None,
    };
    let (bias, sinkhorn) = (vector("mix_bias", 24), Some(Sinkhorn { scale: 1.0, rounds: 20, eps: 1e-6 }));
    let blend = Blend::Weighted { mixes, scale: 1.0, bias: bias.clone(), eps: 1e-6 };
    let write = WriteStreams { result, streams, mixes, column: 4, scale: 1.0, bias: Some(bias), sinkhorn };
    let (ring, taps) = (program.add_ring(RingSpec { width: WIDTH, reach: 2 }), tensor("taps", &[3, WIDTH], F32));
    let gated = Convolved::Gated { gate: u, out };
    let ops = vec![
        embed(&program, streams),
        embed(&program, result),
        Op::Embed { table: tensor("mixes", &[24, TOKENS as usize], F32), scale: 1.0, replaceable: false, out: mixes },
        Op::ReadStreams(Box::new(ReadStreams { input: streams, blend, out: x })),
        Op::NormAdd { input: result, norm: norm(WIDTH), stream: x, scale: 0.5 },
        Op::Norm(Normalize { input: x, norm: norm(WIDTH), out: u, parts: 1, column: 0, width: WIDTH }),
        Op::Convolve(Box::new(Convolve { input: u, times: Some(u), taps, dilation: 1, ring, result: gated })),
        Op::Activate { activation: Activation::Gelu, scale: 1.0, gate: u, up: Some(u), out },
        Op::Experts(Box::new(experts)),
        Op::WriteStreams(Box::new(write)),
    ];
    let head = Head { input: x, norm: None, matrix: matrix("head", WIDTH, 64, Q8_0), scale: 1.0, cap: Some(30.0) };
    finish(program, ops, Some(head), KvFormat::F16)
}
