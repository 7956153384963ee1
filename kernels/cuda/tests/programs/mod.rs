//! Programs of a real model's shapes, for compiling and timing the kernels.

pub mod encoder;
pub mod families;
pub mod masks;

use std::sync::Mutex;
use strata_gguf::{Gguf, Metadata, Tensor, TensorInfo, WeightType, Writer, random_blocks};
use strata_ops::kv::KvFormat;
use strata_ops::*;
use tempfile::TempDir;

/// The size of the vocabulary.
pub const TOKENS: u32 = 64;
const WIDTH: usize = 2048;

static FOLDERS: Mutex<Vec<TempDir>> = Mutex::new(Vec::new());

/// Removes the files of the programs made so far. A backend can no longer load them, but their kernels can be compiled.
pub fn remove_files() {
    FOLDERS.lock().unwrap().clear();
}

/// A seeded tensor, in a file of its own.
fn tensor(name: &str, shape: &[usize], ty: WeightType) -> Tensor {
    let (folder, info) = (tempfile::tempdir().unwrap(), TensorInfo::new(name, shape, ty));
    let mut writer =
        Writer::create(folder.path().join("tensor.gguf"), &Metadata::new(), std::slice::from_ref(&info)).unwrap();
    let mut bytes = vec![0; info.bytes()];
    random_blocks(ty, 1, 0.05, &mut bytes);
    writer.write(&bytes).unwrap();
    let file = Gguf::open(writer.finish().unwrap()).unwrap();
    FOLDERS.lock().unwrap().push(folder);
    file.tensor(name).unwrap().clone()
}

fn matrix(name: &str, columns: usize, rows: usize, ty: WeightType) -> Matrix {
    tensor(name, &[columns, rows], ty).into()
}

fn vector(name: &str, len: usize) -> Tensor {
    tensor(name, &[len], WeightType::F32)
}

fn norm(len: usize) -> Norm {
    Norm { weight: Some(vector(&format!("norm{len}"), len)), eps: 1e-6 }
}

fn finish(mut program: Program, ops: Vec<Op>, head: Option<Head>, kv: KvFormat) -> (Program, Limits) {
    program.add_stage(Stage { layers: vec![ops], head, prompts: true });
    program.validate().unwrap();
    (program, Limits { sequences: 1, context: 1 << 18, kv, kv_pages: 1 << 12, chunk: 4096, span: 4096, decode_rows: 8 })
}

fn embed(program: &Program, out: Buffer) -> Op {
    let width = program[out].width;
    let ty = if width.is_multiple_of(32) { WeightType::Q8_0 } else { WeightType::F32 };
    Op::Embed { table: tensor("table", &[width, TOKENS as usize], ty), scale: 20.0, replaceable: false, out }
}

fn attend(program: &mut Program, out: Buffer) -> Vec<Op> {
    let [q, k, v] = [8192, 512, 512].map(|width| program.local(width));
    let (cache, rope) = (program.add_cache(CacheSpec::full(2, 256)), vec![1.0; 32]);
    let (rope, q_norm, k_norm) = (
        Rope { pairing: Pairing::Halves, offset: 0, frequencies: rope, positions: None },
        Some(norm(256)),
        Some(norm(256)),
    );
    let op = Attend {
        decoupled: None,
        q,
        k,
        v,
        out: Some(out),
        cache,
        mask: AttentionMask::All,
        heads: 16,
        gated: true,
        q_norm,
        k_norm,
        v_norm: None,
        rope,
        scale: 1.0,
        sinks: None,
    };
    vec![embed(program, q), embed(program, k), embed(program, v), Op::Attend(Box::new(op))]
}

/// Every operation, with the shapes and types of Qwen3.6-35B-A3B but for the number of experts and tokens.
pub fn every_operation() -> (Program, Limits) {
    use WeightType::*;
    let mut program = Program::default();
    let [x, y] = [WIDTH; 2].map(|width| program.stream(width));
    let [u, qkv, z, alpha, beta, out, gated] =
        [WIDTH, 8192, 4096, 32, 32, 4096, 4096].map(|width| program.local(width));
    let (state, ring) = (
        program.add_state(StateSpec { key_heads: 16, value_heads: 32, decays: Decays::ByHead }),
        program.add_ring(RingSpec { width: WIDTH, reach: 0 }),
    );
    let parts = [("qkv", qkv, Q8_0), ("z", z, Q8_0), ("alpha", alpha, F32), ("beta", beta, F32)];
    let parts = parts.map(|(name, out, ty)| (matrix(name, WIDTH, program[out].width, ty), out)).to_vec();
    let (conv, a, dt_bias) = (vector("conv", 4 * 8192), vector("a", 32), vector("dt", 32));
    let stack = |name, columns, rows, ty| Stack::from(tensor(name, &[columns, rows, 16], ty));
    let experts = Experts {
        input: u,
        stream: x,
        scale: 1.0,
        overwrite: false,
        router: Router {
            input: u,
            matrix: matrix("router", WIDTH, 16, F32),
            scoring: Scoring::Softmax { sharpness: 1.0 },
            used: 8,
            bias: None,
            chosen: None,
            scale: 1.0,
            groups: None,
            renormalized: true,
        },
        activation: Activation::Silu,
        gate: stack("gates", WIDTH, 512, Q4_K),
        up: Some(stack("ups", WIDTH, 512, Q4_K)),
        down: stack("downs", 512, WIDTH, Q5_K),
        shared: Some(SharedExpert {
            gate: matrix("gate", WIDTH, 512, Q8_0),
            up: Some(matrix("up", WIDTH, 512, Q8_0)),
            down: matrix("down", 512, WIDTH, Q8_0),
            weight: Some(matrix("weight", WIDTH, 1, F32)),
        }),
    };
    let ops = vec![
        embed(&program, x),
        Op::Norm(Normalize { input: x, norm: norm(WIDTH), out: u, parts: 1, column: 0, width: WIDTH }),
        Op::Project { input: u, parts },
        Op::DeltaRule(Box::new(DeltaRule {
            qkv: vec![qkv],
            z,
            alpha,
            out,
            state,
            conv: vec![conv],
            a,
            dt_bias,
            decay: Decay::Softplus,
            update: Update::Delta { beta, eps: 1e-6, norm: norm(128) },
            gate: Gate::Silu,
            order: HeadOrder::Tiled,
        })),
        Op::Activate { activation: Activation::Silu, scale: 1.0, gate: z, up: Some(out), out: gated },
        Op::ProjectAdd { input: out, matrix: matrix("out", 4096, WIDTH, Q8_0), scale: 1.0, stream: x },
        Op::Previous { ring, batch: Some(x), out: y },
        Op::Keep { input: x, ring, last_only: false },
        Op::Norm(Normalize { input: x, norm: norm(WIDTH), out: u, parts: 1, column: 0, width: WIDTH }),
        Op::Experts(Box::new(experts)),
    ];
    let ops = [ops, attend(&mut program, out)].concat();
    let head =
        Head { input: x, norm: Some(norm(WIDTH)), matrix: matrix("head", WIDTH, 1024, Q6_K), scale: 1.0, cap: None };
    finish(program, ops, Some(head), KvFormat::Q8_0)
}

/// One matrix of a type.
pub fn product(ty: WeightType, rows: usize) -> (Program, Limits) {
    let mut program = Program::default();
    let [input, out] = [WIDTH, rows].map(|width| program.local(width));
    let ops = vec![embed(&program, input), Op::Project { input, parts: vec![(matrix("m", WIDTH, rows, ty), out)] }];
    finish(program, ops, None, KvFormat::F16)
}

/// One layer of attention.
pub fn attention(kv: KvFormat) -> (Program, Limits) {
    let mut program = Program::default();
    let out = program.local(4096);
    let ops = attend(&mut program, out);
    finish(program, ops, None, kv)
}
