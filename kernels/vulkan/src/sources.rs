//! The text of each kernel, from the files in `kernels/`.

use crate::card::Abilities;
use crate::driver::Dispatch;
use crate::passes::{Pass, has_bias, has_halves};
use std::collections::{BTreeMap, HashSet};
use std::mem::offset_of;
use std::sync::LazyLock;
use strata_gguf::{WeightType, codebooks};
use strata_gpu::kernel::{Constant, Kind, Launch, Member};
use strata_gpu::mailbox::{Answer, Report, Resolved};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "activate.comp",
    "activation.glsl",
    "add_slices.comp",
    "attend.comp",
    "attend_all.comp",
    "attend_all_prepare.comp",
    "attention.glsl",
    "attention_merge.comp",
    "attention_store.comp",
    "block_max.glsl",
    "choose.comp",
    "clamp.comp",
    "common.glsl",
    "convolution.comp",
    "delta.glsl",
    "delta_decode.comp",
    "delta_finish.comp",
    "delta_prepare.comp",
    "delta_walk.comp",
    "expert_down.comp",
    "expert_sum.glsl",
    "expert_up.comp",
    "fetch.comp",
    "flash.glsl",
    "flash_matrices.glsl",
    "flash_scalars.glsl",
    "heads.glsl",
    "jobs.glsl",
    "kv.glsl",
    "lanes.glsl",
    "layer_norm.comp",
    "mailbox.glsl",
    "mask.glsl",
    "matmul.comp",
    "matmul.glsl",
    "matmul_dots.glsl",
    "matmul_float.comp",
    "matmul_matrices.glsl",
    "matvec.glsl",
    "normed_project.comp",
    "parts.glsl",
    "pool.comp",
    "powers.glsl",
    "probe.comp",
    "project.comp",
    "prompt_jobs.comp",
    "prompt_route.comp",
    "quantized.glsl",
    "read_all.comp",
    "read_streams.comp",
    "recall.comp",
    "ring.comp",
    "rms_norm.comp",
    "route.comp",
    "router.glsl",
    "select.glsl",
    "select_best.comp",
    "select_queries.comp",
    "select_scores.comp",
    "sift.comp",
    "ticket.comp",
    "turns.glsl",
    "upload.comp",
    "weight_types.glsl",
    "window_copy.comp",
    "write_streams.comp",
];

/// The tables that weight types look up.
pub struct Codebooks {
    pub bytes: Vec<u8>,
    /// The first word of each.
    starts: Vec<(&'static str, usize)>,
}

pub static CODEBOOKS: LazyLock<Codebooks> = LazyLock::new(|| {
    let wide = |grid: &[u64]| grid.iter().flat_map(|entry| entry.to_le_bytes()).collect::<Vec<_>>();
    let narrow = |grid: &[u32]| grid.iter().flat_map(|entry| entry.to_le_bytes()).collect();
    let pairs =
        |codes: &[i8; 16]| (0..256).flat_map(|byte| [codes[byte % 16] as u8, 0, codes[byte / 16] as u8, 0]).collect();
    let tables = [
        ("IQ4_CODES", pairs(&codebooks::IQ4_NL_VALUES)),
        ("FP4_CODES", pairs(&codebooks::FP4_VALUES)),
        ("IQ1_GRID", wide(&codebooks::IQ1_GRID)),
        ("IQ2_XXS_GRID", wide(&codebooks::IQ2_XXS_GRID)),
        ("IQ2_XS_GRID", wide(&codebooks::IQ2_XS_GRID)),
        ("IQ2_S_GRID", wide(&codebooks::IQ2_S_GRID)),
        ("IQ3_XXS_GRID", narrow(&codebooks::IQ3_XXS_GRID)),
        ("IQ3_S_GRID", narrow(&codebooks::IQ3_S_GRID)),
    ];
    let mut all = Codebooks { bytes: Vec::new(), starts: Vec::new() };
    for (name, bytes) in tables {
        all.starts.push((name, all.bytes.len() / 4));
        all.bytes.extend::<Vec<u8>>(bytes);
    }
    all
});

/// The offsets in the mailbox's structs.
const OFFSETS: [(&str, usize); 7] = [
    ("REPORT_EXPERTS", offset_of!(Report, experts)),
    ("ANSWER_COUNT", offset_of!(Answer, ticket_and_count) + size_of::<u32>()),
    ("ANSWER_ORDERS", size_of::<Answer>()),
    ("RESOLVED_COPIES", offset_of!(Resolved, copies)),
    ("RESOLVED_CPU_EXPERTS", offset_of!(Resolved, cpu_experts)),
    ("RESOLVED_ORDERS", offset_of!(Resolved, orders)),
    ("RESOLVED_ON_CPU", offset_of!(Resolved, on_cpu)),
];

/// What a text is for.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub abilities: &'a Abilities,
    /// Whether an FMA rounds once.
    pub fused: bool,
}

/// Adds a file without its comments, and in their places those that it includes and that are not yet there.
fn expand(name: &str, seen: &mut HashSet<&str>, to: &mut String) {
    let &(name, text) = FILES.iter().find(|(own, _)| *own == name).expect("the file is listed");
    if !seen.insert(name) {
        return;
    }
    *to += &format!("#line 1 \"{name}\"\n");
    for (line, number) in text.lines().zip(1..) {
        match line.strip_prefix("#include ") {
            Some(included) => {
                expand(included.trim_matches('"'), seen, to);
                *to += &format!("#line {} \"{name}\"", number + 1);
            }
            None => *to += line.split_once("//").map_or(line, |(code, _)| code),
        }
        to.push('\n');
    }
}

fn spelled(value: &Constant) -> String {
    match value {
        Constant::Int(number) => number.to_string(),
        Constant::Flag(flag) => u8::from(*flag).to_string(),
        Constant::Float(bits) => format!("uintBitsToFloat({bits:#x}u)"),
        Constant::Weights(weights) => weights.ty.to_string(),
        Constant::Encoding(encoding) => format!("KV_{encoding:?}").to_uppercase(),
        Constant::Name(name) => (*name).into(),
        Constant::Parts(parts) => parts.len().to_string(),
    }
}

/// Whether the matrices of a type have an affine map.
fn affinity(value: &Constant) -> Option<String> {
    if let Constant::Weights(weights) = value { Some(weights.affine.to_string()) } else { None }
}

/// The body of a macro that gives item `i` of a list.
fn choice(items: &[String]) -> String {
    let (last, others) = items.split_last().expect("a list has items");
    format!(
        "({}{last})",
        others.iter().zip(0..).map(|(item, index)| format!("(i) == {index} ? {item} : ")).collect::<String>()
    )
}

/// Macros, by their names and parameters.
type Macros = BTreeMap<String, String>;

fn add_types(types: &[WeightType], macros: &mut Macros) {
    let (floats, quantized): (Vec<WeightType>, Vec<_>) = types.iter().partition(|ty| ty.is_float());
    // It is a constant wherever the types that it is asked of agree.
    let mut function = |name: &str, types: &[WeightType], value: &dyn Fn(WeightType) -> String| {
        let usual = value(types.first().copied().unwrap_or(WeightType::Q8_0));
        let others =
            types.iter().filter(|&&ty| value(ty) != usual).map(|&ty| format!("(type) == {ty} ? {} : ", value(ty)));
        macros.insert(format!("{name}(type)"), format!("({}{usual})", others.collect::<String>()));
    };
    function("IS_FLOAT", types, &|ty| ty.is_float().to_string());
    function("BLOCK_BYTES", types, &|ty| ty.block_bytes().to_string());
    function("BLOCK_GROUPS", &quantized, &|ty| (ty.block_len() / 32).to_string());
    function("HAS_BIAS", &quantized, &|ty| has_bias(ty).to_string());
    function("HAS_HALVES", &quantized, &|ty| has_halves(ty).to_string());
    let any = |has: fn(WeightType) -> bool| usize::from(types.iter().any(|&ty| has(ty)));
    let numbers = [
        ("FLOAT_TYPES", floats.len()),
        ("QUANTIZED_TYPES", quantized.len()),
        ("ANY_BIAS", any(has_bias)),
        ("ANY_HALVES", any(has_halves)),
    ];
    macros.extend(numbers.map(|(name, number)| (name.into(), number.to_string())));
    macros.extend(types.iter().map(|ty| (format!("USES_{ty}"), String::new())));
    macros
        .insert("EACH_QUANTIZED_TYPE(X)".into(), quantized.iter().map(|ty| format!("X({ty}, unpack_{ty}) ")).collect());
}

/// Declares the arguments where the dispatch puts them, so that a kernel cannot take them otherwise than they are laid out.
fn arguments(members: &[Member], bytes: usize, abilities: &Abilities) -> String {
    let fits = Dispatch::HEADER_BYTES + bytes <= abilities.push_bytes;
    let (mut fields, mut names) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for (index, Member { path, offset, kind }) in members.iter().enumerate() {
        let ty = match kind {
            Kind::Address | Kind::Wide => "uint64_t",
            Kind::Int => "int",
            Kind::Float => "float",
        };
        fields +=
            &format!("layout(offset = {}) {ty} m{index};\n", offset + if fits { Dispatch::HEADER_BYTES } else { 0 });
        let name = match path.split_once('[').and_then(|(before, rest)| Some((before, rest.split_once(']')?.1))) {
            Some((before, after)) => format!("arg{before}{after}(i)"),
            None => format!("arg{path}"),
        };
        names
            .entry(name.replace('.', "_"))
            .or_default()
            .push(format!("{}m{index}", if fits { "" } else { "arguments." }));
    }
    let mut text = String::new();
    if !fits {
        text = format!(
            "layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Arguments {{\n{fields}}};\n"
        );
        fields = "Arguments arguments;\n".into();
    }
    text += &format!("layout(push_constant) uniform Pushed {{\nivec2 first_block;\n{fields}}};\n");
    text + &names.iter().map(|(name, items)| format!("#define {name} {}\n", choice(items))).collect::<String>()
}

fn assemble(source: &str, mut macros: Macros, arguments: &str, Target { abilities, fused }: Target) -> String {
    let (mut body, mut seen) = (String::new(), HashSet::new());
    ["common.glsl", &format!("{source}.comp")].into_iter().for_each(|name| expand(name, &mut seen, &mut body));
    let mut extensions = vec![
        "GL_GOOGLE_cpp_style_line_directive",
        "GL_EXT_buffer_reference",
        "GL_EXT_control_flow_attributes",
        "GL_EXT_control_flow_attributes2",
        "GL_EXT_integer_dot_product",
        "GL_EXT_shader_8bit_storage",
        "GL_EXT_shader_16bit_storage",
        "GL_EXT_shader_explicit_arithmetic_types",
        "GL_EXT_spirv_intrinsics",
        "GL_KHR_shader_subgroup_arithmetic",
        "GL_KHR_shader_subgroup_shuffle",
    ];
    if macros.contains_key("MATRIX_M") {
        extensions.extend(["GL_KHR_cooperative_matrix", "GL_KHR_memory_scope_semantics"]);
    }
    let mut text = extensions
        .iter()
        .fold("#version 460\n".into(), |text: String, name| text + "#extension " + name + " : require\n");
    // SignedZeroInfNanPreserve and DenormPreserve, for f32.
    for (_, capability, mode) in
        [(abilities.keeps_nans, 4466, 4461), (abilities.keeps_subnormals, 4464, 4459)].iter().filter(|it| it.0)
    {
        text += &format!("spirv_execution_mode(capabilities = [{capability}], {mode}, 32);\n");
    }
    let own = [
        ("SUBGROUP", abilities.subgroup),
        ("FUSED", fused.into()),
        ("DOTS", abilities.dots.into()),
        ("UNROLLS", abilities.unrolls.into()),
    ];
    let numbers = own.iter().chain(&OFFSETS).chain(&CODEBOOKS.starts);
    macros.extend(numbers.map(|(name, number)| ((*name).into(), number.to_string())));
    // A constant that only another device's kernel takes must not make this one be built anew.
    let words: HashSet<_> = body.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect();
    macros.retain(|name, _| words.contains(name.split('(').next().unwrap_or(name)));
    if words.contains("IS_FLOAT") {
        macros.extend(WeightType::ALL.iter().map(|ty| (ty.to_string(), ty.id().to_string())));
    }
    text + &macros.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect::<String>()
        + arguments
        + &body
}

/// What to compile for one pass of a launch.
pub fn text(pass: &Pass, launch: &Launch, target: Target) -> String {
    let mut macros = Macros::new();
    for (name, value) in launch.kernel.constants.iter() {
        macros.insert(name.into(), spelled(value));
        macros.extend(affinity(value).map(|affine| (format!("{name}_AFFINE"), affine)));
        let Constant::Parts(parts) = value else { continue };
        let affine: Option<Vec<_>> = parts.iter().map(|part| affinity(&part[0])).collect();
        macros.extend(affine.map(|affine| (format!("{name}_AFFINE(i)"), choice(&affine))));
        for column in 0..parts[0].len() {
            macros.insert(
                format!("{name}_{column}(i)"),
                choice(&parts.iter().map(|part| spelled(&part[column])).collect::<Vec<_>>()),
            );
        }
    }
    macros.extend(pass.numbers.iter().map(|(name, number)| ((*name).into(), number.to_string())));
    add_types(&pass.types, &mut macros);
    let (mut members, mut bytes) = (launch.args.members(), launch.args.bytes().len());
    if pass.looks_up() {
        members.push(Member { path: ".codebooks".into(), offset: bytes, kind: Kind::Address });
        bytes += size_of::<u64>();
    }
    assemble(pass.source, macros, &arguments(&members, bytes, target.abilities), target)
}

/// That of `probe.comp`, whose one argument is an address.
pub fn probe_text(threads: usize, target: Target) -> String {
    let members = [Member { path: ".values".into(), offset: 0, kind: Kind::Address }];
    let macros = Macros::from([("THREADS".into(), threads.to_string())]);
    assemble("probe", macros, &arguments(&members, size_of::<u64>(), target.abilities), target)
}
