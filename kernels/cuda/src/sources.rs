//! The text of each kernel, from the files in `kernels/`.

use std::sync::LazyLock;
use strata_gguf::codebooks;
use strata_gpu::kernel::{Constant, Kind, Launch, MatrixType, Member, Source};
use strata_gpu::mailbox::PATIENCE;

macro_rules! sources {
    ($($variant:ident = $name:literal,)*) => {
        fn file(source: Source) -> &'static str {
            match source { $(Source::$variant => include_str!(concat!("../kernels/", $name, ".cu")),)* }
        }
    };
}

sources! {
    Activate = "activate",
    AddSlices = "add_slices",
    AttendAll = "attend_all",
    AttendAllPrepare = "attend_all_prepare",
    AttentionDecode = "attention_decode",
    AttentionGather = "attention_gather",
    AttentionMerge = "attention_merge",
    AttentionPrompt = "attention_prompt",
    AttentionStore = "attention_store",
    Choose = "choose",
    Clamp = "clamp",
    Convolution = "convolution",
    DeltaDecode = "delta_decode",
    DeltaFinish = "delta_finish",
    DeltaPrepare = "delta_prepare",
    DeltaWalk = "delta_walk",
    ExpertDown = "expert_down",
    ExpertUp = "expert_up",
    Fetch = "fetch",
    LayerNorm = "layer_norm",
    Matmul = "matmul",
    NormedProject = "normed_project",
    Pool = "pool",
    Project = "project",
    PromptJobs = "prompt_jobs",
    PromptRoute = "prompt_route",
    ReadAll = "read_all",
    ReadStreams = "read_streams",
    Recall = "recall",
    Ring = "ring",
    RmsNorm = "rms_norm",
    Route = "route",
    SelectBest = "select_best",
    SelectQueries = "select_queries",
    SelectScores = "select_scores",
    Sift = "sift",
    Stamp = "stamp",
    Upload = "upload",
    WindowCopy = "window_copy",
    WriteStreams = "write_streams",
}

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// Every header, by name.
pub static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let files = headers!(
        "activation.cuh",
        "attention.cuh",
        "attention_block.cuh",
        "attention_warpgroups.cuh",
        "attention_warps.cuh",
        "common.cuh",
        "delta.cuh",
        "expert_sum.cuh",
        "flash.cuh",
        "groups.cuh",
        "heads.cuh",
        "kv.cuh",
        "mailbox.cuh",
        "matmul.cuh",
        "matmul_float.cuh",
        "matmul_int8.cuh",
        "matvec.cuh",
        "order.cuh",
        "ptx.cuh",
        "quantized.cuh",
        "router.cuh",
        "routing.cuh",
        "select.cuh",
        "mask.cuh",
        "tile.cuh",
        "warpgroup.cuh",
        "weight_types.cuh"
    );
    files.into_iter().chain([("codebooks.cuh", &*codebook_header().leak())]).collect()
});

/// The grids of the IQ types, as arrays of words.
fn codebook_header() -> String {
    let halves = |grid: &[u64]| grid.iter().flat_map(|&entry| [entry as u32, (entry >> 32) as u32]).collect();
    let grids: [(&str, Vec<u32>); 6] = [
        ("IQ1_GRID", halves(&codebooks::IQ1_GRID)),
        ("IQ2_XXS_GRID", halves(&codebooks::IQ2_XXS_GRID)),
        ("IQ2_XS_GRID", halves(&codebooks::IQ2_XS_GRID)),
        ("IQ2_S_GRID", halves(&codebooks::IQ2_S_GRID)),
        ("IQ3_XXS_GRID", codebooks::IQ3_XXS_GRID.to_vec()),
        ("IQ3_S_GRID", codebooks::IQ3_S_GRID.to_vec()),
    ];
    let array = |(name, words): (&str, Vec<u32>)| {
        let words: Vec<_> = words.iter().map(|word| format!("{word}u")).collect();
        format!("static __device__ const unsigned {name}[] = {{{}}};\n", words.join(","))
    };
    grids.map(array).concat()
}

fn spelled(value: &Constant) -> String {
    match value {
        Constant::Int(number) => number.to_string(),
        Constant::Flag(flag) => flag.to_string(),
        Constant::Float(bits) => format!("float_of({bits:#x}u)"),
        Constant::Weights(MatrixType { ty, affine: false }) => ty.to_string(),
        Constant::Weights(MatrixType { ty, affine: true }) => format!("Affine<{ty}>"),
        Constant::Encoding(encoding) => format!("Kv{encoding:?}"),
        Constant::Name(name) => (*name).into(),
        Constant::Parts(parts) => {
            let call = |(index, part): (usize, &Vec<_>)| {
                format!("X({index}, {}) ", part.iter().map(spelled).collect::<Vec<_>>().join(", "))
            };
            format!("{}\n#define EACH_PART(X) {}", parts.len(), parts.iter().enumerate().map(call).collect::<String>())
        }
    }
}

/// A launch's constants, as macros.
pub fn defines(launch: &Launch) -> String {
    launch.kernel.constants.iter().map(|(name, value)| format!("#define {name} {}\n", spelled(value))).collect()
}

/// What to compile for a launch. It compiles only if the kernel's `Args` is laid out as the launch's are.
pub fn text(launch: &Launch) -> String {
    let check = |Member { path, offset, kind }| {
        let kind = [Kind::Address, Kind::Wide, Kind::Int, Kind::Float].iter().position(|&known| known == kind);
        format!("CHECK_MEMBER({path}, {offset}, {})\n", 1 + kind.expect("every kind is listed"))
    };
    let (source, checks) = (launch.kernel.source, launch.args.members().into_iter().map(check).collect::<String>());
    format!(
        "{}#define PATIENCE {}ull\n#line 1 \"{}.cu\"\n{}{checks}static_assert(sizeof(Args) == {}, \"the launcher has a shorter Args\");\n",
        defines(launch),
        PATIENCE.as_nanos(),
        <&str>::from(source),
        file(source),
        launch.args.bytes().len()
    )
}
