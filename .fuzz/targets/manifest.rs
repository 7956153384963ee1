//! A manifest gives an experiment, or is refused as bad input.
//!
//! An input is a manifest. After each zero byte comes an argument: of `--only` if it starts with `?`, else of `--set`.

#![no_main]

use libfuzzer_sys::fuzz_target;
use std::fs;

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let stock = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests")).unwrap();
    let small = [
        "model = 'm'\n\0repeats=3\0kv=q8_0,f16\0prompt_tokens=512,4K\0env.A=1\0?kv=f16",
        "model = 'm'\n[[arm]]\nname = 'a'\n[[arm]]\nexpert_cache = '25%'\n\0max_context=8K\0?a",
        "model = 'm'\n[engine]\ndevice = 'cuda:1,vulkan:0,cpu'\nlayers = '1,2,3'\nstage_vram_mib = [7168, 512, 0]\n\0request_rate=0.5",
    ];
    stock.filter_map(|file| fs::read(file.unwrap().path()).ok()).chain(small.map(Vec::from))
}

fuzz_target!(init: strata_fuzz::seed("manifest", seeds()), |input: &[u8]| {
    let mut parts = input.split(|&byte| byte == 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, parts.next().unwrap()).unwrap();
    let (mut set, mut only) = (Vec::new(), Vec::new());
    for argument in parts.map(String::from_utf8_lossy) {
        match argument.strip_prefix('?') {
            Some(filter) => only.push(filter.to_owned()),
            None => set.push(argument.into_owned()),
        }
    }
    strata_harness::fuzzing::load_manifest(file.path(), set, only, input.len() % 2 == 1);
});
