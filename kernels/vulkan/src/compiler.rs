//! Compiles GLSL to SPIR-V.

use glslang::{CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};
use strata_gpu::KernelCache;
use strata_ops::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

/// The SPIR-V of a text, from the cache if it is there.
pub fn compile(name: &str, text: &str, cache: KernelCache) -> Result<Vec<u32>> {
    let build = || match to_spirv(text) {
        Ok(words) => Ok(words.into_iter().flat_map(u32::to_le_bytes).collect()),
        Err(why) => Err(Error::Device(format!("compiling {name} for Vulkan: {why}"))),
    };
    let bytes = cache.get_or_build(&format!("{name}-{:032x}.spv", xxh3_128(text.as_bytes())), build)?;
    Ok(without_contraction(&bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect::<Vec<_>>()))
}

fn to_spirv(text: &str) -> std::result::Result<Vec<u32>, String> {
    let compiler = glslang::Compiler::acquire().ok_or("glslang did not start")?;
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_3, spirv_version: SpirvVersion::SPIRV1_6 };
    let (source, options) = (ShaderSource::from(text), CompilerOptions { target, ..CompilerOptions::default() });
    let input = ShaderInput::new::<(&str, Option<&str>)>(&source, ShaderStage::Compute, &options, None, None);
    input.and_then(|input| compiler.create_shader(input)?.compile()).map_err(|error| error.to_string())
}

/// Forbids the driver to fuse, split or reorder any operation on floats. GLSL's `precise` says that only of the
/// expressions that reach one variable, within one function.
fn without_contraction(words: &[u32]) -> Vec<u32> {
    const HEADER: usize = 5;
    const EXTENDED: u32 = 12;
    const FMA: u32 = 50;
    const DECORATE: u32 = 71;
    const NO_CONTRACTION: u32 = 42;
    // A sum, a difference, a product, a quotient, and a vector times a number.
    const ARITHMETIC: [u32; 5] = [129, 131, 133, 136, 142];
    let (mut at, mut first_decoration, mut added) = (HEADER, None, Vec::new());
    while let Some(&word) = words.get(at) {
        let code = word & 0xffff;
        if ARITHMETIC.contains(&code) || (code == EXTENDED && words[at + 4] == FMA) {
            added.extend([3 << 16 | DECORATE, words[at + 2], NO_CONTRACTION]);
        }
        first_decoration = first_decoration.or((code == DECORATE).then_some(at));
        at += (word >> 16) as usize;
    }
    let (before, after) = words.split_at(first_decoration.expect("every kernel has push constants"));
    [before, &added, after].concat()
}
