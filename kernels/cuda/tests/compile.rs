//! Compiles every kernel for each supported architecture. It needs NVRTC but no GPU, so it runs only when asked:
//!
//! ```text
//! cargo test --release -p strata-cuda --test compile -- --ignored --nocapture
//! ```
//!
//! It prints each kernel's registers and spills. If `STRATA_CUBINS` names a folder, the cubins are left there.

mod programs;

use programs::encoder::encoder;
use programs::families::{decay_by_key, gated_streams, mamba, variants};
use programs::masks::Layer;
use programs::{attention, every_operation, product};
use std::collections::HashSet;
use strata_gguf::WeightType;
use strata_gpu::kernel::{Args, Source};
use strata_ops::kv::KvFormat;
use strata_ops::{Limits, Program};
use strum::VariantArray;

const ARCHS: [u32; 4] = [80, 86, 90, 120];

/// Each architecture gets Qwen3.6's kernels, and the oldest gets every source file. The weight types, KV formats and
/// variants, which hold nothing that depends on the architecture, are shared out among them.
fn compile(arch: u32) {
    let turn = ARCHS.iter().position(|&known| known == arch).unwrap();
    let types = WeightType::ALL.iter().skip(turn).step_by(ARCHS.len()).map(|&ty| product(ty, 256));
    let formats = KvFormat::ALL.into_iter().skip(turn).step_by(ARCHS.len()).map(attention);
    let layer = |layer: Layer| layer.program(KvFormat::ALL[turn]);
    let [deepseek, gemma_window, gemma_global, flash_next, glm, latent] = Layer::ALL;
    let own = match arch {
        80 => vec![gated_streams(), decay_by_key(), layer(deepseek), encoder()],
        86 => vec![layer(gemma_global), layer(glm), layer(latent)],
        90 => vec![variants(), layer(gemma_window), mamba()],
        _ => vec![layer(flash_next)],
    };
    let programs: Vec<_> = std::iter::once(every_operation()).chain(types).chain(formats).chain(own).collect();
    programs::remove_files();
    let (gpu, mut seen) = (strata_cuda::describe(arch), HashSet::new());
    let of_program = |(program, limits): &(Program, Limits)| {
        [false, true].map(|tiered| strata_gpu::launches(program, limits, &gpu, tiered, true))
    };
    let mut launches: Vec<_> = programs.iter().flat_map(of_program).flatten().collect();
    launches.retain(|launch| seen.insert(launch.kernel.clone()));
    let unused = Source::VARIANTS.iter().find(|&&source| seen.iter().all(|kernel| kernel.source != source));
    assert!(arch != strata_cuda::OLDEST_ARCH || unused.is_none(), "no program launches {unused:?}");
    for (index, kernel) in strata_cuda::compile_all(&launches, arch).unwrap().iter().enumerate() {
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

#[test]
#[ignore = "needs NVRTC"]
fn arguments_that_a_kernel_does_not_take_are_refused() {
    let (program, limits) = product(WeightType::Q8_0, 256);
    programs::remove_files();
    let launches = strata_gpu::launches(&program, &limits, &strata_cuda::describe(90), false, false);
    let mut launch = launches.into_iter().find(|launch| launch.kernel.source == Source::Project).unwrap();
    let Args::Project(args) = &mut launch.args else { unreachable!("the source is that of its arguments") };
    args.parts.clear();
    let error = strata_cuda::compile_all(&[launch.clone()], 90).unwrap_err().to_string();
    assert!(error.contains("the launcher has a shorter Args"), "{error}");
}
