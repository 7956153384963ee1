//! One block of an image's encoder, at the real width.

use super::{embed, finish, matrix, vector};
use strata_gguf::WeightType::F16;
use strata_ops::kv::KvFormat;
use strata_ops::*;

pub fn encoder() -> (Program, Limits) {
    const WIDTH: usize = 1152;
    let mut program = Program::default();
    let [stream, places] = [WIDTH, 32].map(|width| program.stream(width));
    let [normed, q, k, v] = [WIDTH; 4].map(|width| program.local(width));
    let [hidden, clamped] = [4304; 2].map(|width| program.local(width));
    let norm = LayerNorm { weight: vector("weight", WIDTH), bias: vector("bias", WIDTH), eps: 1e-6 };
    let positions = Some(Positions { stream: places, columns: vec![0; 36] });
    let rope = Rope { pairing: Pairing::Halves, offset: 0, frequencies: vec![1.0; 36], positions };
    let norms = Some(["q", "k", "v"].map(|name| Norm { weight: Some(vector(name, 72)), eps: 1e-6 }));
    let attend =
        AttendAll { qkv: [q, k, v], norms, heads: 16, rope, sections: 2, run: Some(4), scale: 0.1, out: normed };
    let parts = [("to_q", q), ("to_k", k), ("to_v", v)].map(|(name, out)| (matrix(name, WIDTH, WIDTH, F16), out));
    let ops = vec![
        embed(&program, stream),
        Op::LayerNorm { input: stream, norm, out: normed },
        Op::Feed { out: places },
        Op::Project { input: normed, parts: parts.into() },
        Op::AttendAll(Box::new(attend)),
        Op::Project { input: normed, parts: vec![(matrix("inward", WIDTH, 4304, F16), hidden)] },
        Op::Clamp { input: hidden, least: -1.0, most: 1.0, out: clamped },
        Op::ProjectAdd { input: clamped, matrix: matrix("down", 4304, WIDTH, F16), scale: 1.0, stream },
    ];
    let (program, limits) = finish(program, ops, None, KvFormat::F16);
    (program, Limits { decode_rows: 0, ..limits })
}
