//! Compiles every kernel for each supported architecture. It needs NVRTC but no GPU, so it runs only when asked:
//!
//! ```text
//! cargo test --release -p strata-cuda --test compile -- --ignored --nocapture
//! ```
//!
//! It prints each kernel's registers and spills. If `STRATA_CUBINS` names a folder, the cubins are left there.

use strata_gguf::{Gguf, Metadata, Tensor, TensorInfo, WeightType, Writer};
use strata_ops::kv::KvFormat;
use strata_ops::*;

const ARCHS: [u32; 4] = [80, 86, 90, 120];
const WIDTH: usize = 2048;

/// A tensor of zeros, in a file of its own that lasts as long as the mapping.
fn zeros(name: &str, shape: &[usize], ty: WeightType) -> Tensor {
    let (folder, info) = (tempfile::tempdir().unwrap(), TensorInfo::new(name, shape, ty));
    let mut writer =
        Writer::create(folder.path().join("zeros.gguf"), &Metadata::new(), std::slice::from_ref(&info)).unwrap();
    writer.write(&vec![0; info.bytes()]).unwrap();
    Gguf::open(writer.finish().unwrap()).unwrap().tensor(name).unwrap().clone()
}

fn matrix(name: &str, columns: usize, rows: usize, ty: WeightType) -> Matrix {
    zeros(name, &[columns, rows], ty).into()
}

fn vector(name: &str, len: usize) -> Tensor {
    zeros(name, &[len], WeightType::F32)
}

fn norm(len: usize) -> Norm {
    Norm { weight: vector(&format!("norm{len}"), len), eps: 1e-6 }
}

fn finish(mut program: Program, ops: Vec<Op>, head: Option<Head>, kv: KvFormat) -> (Program, Limits) {
    program.add_stage(Stage { layers: vec![ops], head, prompts: true });
    (program, Limits { sequences: 1, context: 1 << 18, kv, kv_pages: 1, chunk: 4096, span: 4096, decode_rows: 8 })
}

fn attend(program: &mut Program, out: Buffer) -> Op {
    let [q, k, v] = [8192, 512, 512].map(|width| program.local(width));
    let (cache, rope) = (program.add_cache(CacheSpec { heads: 2, width: 256 }), vec![1.0; 32]);
    let (rope, q_norm, k_norm) =
        (Rope { pairing: Pairing::Halves, frequencies: rope }, Some(norm(256)), Some(norm(256)));
    let op = Attend { q, k, v, out: Some(out), cache, heads: 16, gated: true, q_norm, k_norm, rope, scale: 1.0 };
    Op::Attend(Box::new(op))
}

/// Every operation, with the shapes and types of Qwen3.6-35B-A3B but for the number of experts and tokens.
fn every_operation() -> (Program, Limits) {
    use WeightType::*;
    let mut program = Program::default();
    let [x, y] = [WIDTH; 2].map(|width| program.stream(width));
    let [u, qkv, z, alpha, beta, out, gated] =
        [WIDTH, 8192, 4096, 32, 32, 4096, 4096].map(|width| program.local(width));
    let (state, ring) = (program.add_state(StateSpec { key_heads: 16, value_heads: 32 }), program.add_ring(WIDTH));
    let parts = [("qkv", qkv, Q8_0), ("z", z, Q8_0), ("alpha", alpha, F32), ("beta", beta, F32)];
    let parts = parts.map(|(name, out, ty)| (matrix(name, WIDTH, program[out].width, ty), out)).to_vec();
    let (conv, a, dt_bias) = (vector("conv", 4 * 8192), vector("a", 32), vector("dt", 32));
    let stack = |name, columns, rows, ty| Stack { tensor: zeros(name, &[columns, rows, 16], ty), rows: 0..rows };
    let experts = Experts {
        input: u,
        stream: x,
        scale: 1.0,
        router: matrix("router", WIDTH, 16, F32),
        used: 8,
        gate: stack("gates", WIDTH, 512, Q4_K),
        up: stack("ups", WIDTH, 512, Q4_K),
        down: stack("downs", 512, WIDTH, Q5_K),
        shared: Some(SharedExpert {
            gate: matrix("gate", WIDTH, 512, Q8_0),
            up: matrix("up", WIDTH, 512, Q8_0),
            down: matrix("down", 512, WIDTH, Q8_0),
            weight: Some(matrix("weight", WIDTH, 1, F32)),
        }),
    };
    let ops = vec![
        Op::Embed { table: zeros("table", &[WIDTH, 16], Q8_0), scale: 1.0, out: x },
        Op::Norm { input: x, norm: norm(WIDTH), out: u, column: 0 },
        Op::Project { input: u, parts },
        Op::DeltaRule(Box::new(DeltaRule { qkv, z, alpha, beta, out, state, conv, a, dt_bias, norm: norm(128) })),
        attend(&mut program, out),
        Op::Swiglu { gate: z, up: out, out: gated },
        Op::ProjectAdd { input: out, matrix: matrix("out", 4096, WIDTH, Q8_0), scale: 1.0, stream: x },
        Op::Previous { ring, batch: Some(x), out: y },
        Op::Keep { input: x, ring, last_only: false },
        Op::Experts(Box::new(experts)),
    ];
    let head = Head { input: x, norm: norm(WIDTH), matrix: matrix("head", WIDTH, 1024, Q6_K), scale: 1.0 };
    finish(program, ops, Some(head), KvFormat::Q8_0)
}

fn product(ty: WeightType) -> (Program, Limits) {
    let mut program = Program::default();
    let [input, out] = [WIDTH, 256].map(|width| program.local(width));
    finish(program, vec![Op::Project { input, parts: vec![(matrix("m", WIDTH, 256, ty), out)] }], None, KvFormat::F16)
}

fn attention(kv: KvFormat) -> (Program, Limits) {
    let mut program = Program::default();
    let out = program.local(4096);
    let op = attend(&mut program, out);
    finish(program, vec![op], None, kv)
}

/// Each architecture gets every source file. The weight types and KV formats, which hold nothing that depends on the
/// architecture, are shared out among them.
fn compile(arch: u32) {
    let turn = ARCHS.iter().position(|&known| known == arch).unwrap();
    let types = WeightType::ALL.iter().skip(turn).step_by(ARCHS.len()).map(|&ty| product(ty));
    let formats = KvFormat::ALL.into_iter().skip(turn).step_by(ARCHS.len()).map(attention);
    let programs: Vec<_> = std::iter::once(every_operation()).chain(types).chain(formats).collect();
    for (index, kernel) in strata_cuda::compile_all(&programs, arch).unwrap().iter().enumerate() {
        let number = |unit| kernel.log.split_once(unit).and_then(|(before, _)| before.split_whitespace().last());
        let (registers, spilled) = (number(" registers").unwrap_or("?"), number(" bytes spill stores").unwrap_or("?"));
        let values: Vec<_> = kernel.defines.lines().filter_map(|line| line.splitn(3, ' ').last()).collect();
        println!(
            "sm_{arch} {index} {}({}): {registers} registers, {spilled} bytes spilled",
            kernel.name,
            values.join(" ")
        );
        assert!(kernel.cubin.starts_with(b"\x7fELF") && !kernel.log.contains("warning"), "{}", kernel.log);
        if let Some(folder) = std::env::var_os("STRATA_CUBINS") {
            let name = format!("sm_{arch}-{index}-{}.cubin", kernel.name);
            std::fs::write(std::path::Path::new(&folder).join(name), &kernel.cubin).unwrap();
        }
    }
}

macro_rules! tests {
    ($($name:ident = $arch:literal),*) => {$(
        #[test]
        #[ignore = "needs NVRTC"]
        fn $name() {
            compile($arch);
        }
    )*};
}

tests!(sm_80 = 80, sm_86 = 86, sm_90 = 90, sm_120 = 120);
