//! One block of an image's encoder and its merger, at the real width.

use super::{embed, finish, matrix, vector};
use strata_gguf::WeightType::F16;
use strata_ops::kv::KvFormat;
use strata_ops::*;

pub fn encoder() -> (Program, Limits) {
    const WIDTH: usize = 1152;
    let mut program = Program::default();
    let [stream, places, out] = [WIDTH, 32, 16].map(|width| program.stream(width));
    let [normed, qkv, hidden] = [WIDTH, 3 * WIDTH, 4304].map(|width| program.local(width));
    let norm = LayerNorm { weight: vector("weight", WIDTH), bias: vector("bias", WIDTH), eps: 1e-6 };
    let positions = Some(Positions { stream: places, columns: vec![0; 36] });
    let rope = Rope { pairing: Pairing::Halves, offset: 0, frequencies: vec![1.0; 36], positions };
    let attend = AttendAll { qkv, bias: Some(vector("qkv", 3 * WIDTH)), heads: 16, rope, scale: 0.1, out: normed };
    let ops = vec![
        embed(&program, stream),
        Op::AddBias { buffer: stream, bias: vector("shift", WIDTH), activation: None },
        Op::LayerNorm { input: stream, norm, out: normed },
        Op::Feed { out: places },
        Op::Project { input: normed, parts: vec![(matrix("fused", WIDTH, 3 * WIDTH, F16), qkv)] },
        Op::AttendAll(Box::new(attend)),
        Op::Project { input: normed, parts: vec![(matrix("inward", WIDTH, 4304, F16), hidden)] },
        Op::AddBias { buffer: hidden, bias: vector("up", 4304), activation: Some(Activation::Gelu) },
        Op::ProjectAdd { input: hidden, matrix: matrix("down", 4304, WIDTH, F16), scale: 1.0, stream },
        Op::ProjectRuns { input: normed, matrix: matrix("merger", 4 * WIDTH, 64, F16), out },
    ];
    let (program, limits) = finish(program, ops, None, KvFormat::F16);
    (program, Limits { decode_rows: 0, ..limits })
}
