//! `strata setup` and `strata doctor`, with stubs for NVIDIA's driver, its NVRTC and pip.

#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Notes what it was asked, and installs the stub. The folder is its last argument.
const PYTHON: &str = r#"#!/bin/sh
[ "$3" = --version ] && exit
echo "$@" >> "$HOME/asked"
[ -e "$HOME/offline" ] && exit 1
for folder; do :; done
/bin/mkdir -p "$folder/nvidia/cuda_nvrtc/lib" && /bin/cp "$HOME/package.so" "$folder/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
"#;

struct Machine(tempfile::TempDir);

impl Machine {
    /// With a CUDA 12 driver, and on the loader's path an NVRTC that is too new for it and one that is too old.
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let stubs = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/setup/stubs.c");
        for (name, defines) in [
            ("libcuda.so", "-DMAJOR=12"),
            ("libnvrtc.so.13", "-DNVRTC -DMAJOR=13"),
            ("libnvrtc.so.12", "-DNVRTC -DMAJOR=11"),
            ("package.so", "-DNVRTC -DMAJOR=12"),
        ] {
            let mut compiler = Command::new("cc");
            compiler.args(["-shared", "-fPIC"]).args(defines.split(' ')).arg(&stubs).arg("-o").arg(machine.path(name));
            assert!(compiler.status().unwrap().success());
        }
        fs::write(machine.path("python3"), PYTHON).unwrap();
        fs::set_permissions(machine.path("python3"), fs::Permissions::from_mode(0o755)).unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The exit code, and all that was printed.
    fn strata(&self, arguments: &str) -> (i32, String) {
        let folders = ["HOME", "PATH", "LD_LIBRARY_PATH"].map(|name| (name, self.0.path()));
        let mut command = Command::new(env!("CARGO_BIN_EXE_strata"));
        let output = command.args(arguments.split(' ')).env_clear().envs(folders).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }
}

#[test]
fn setup_fetches_the_nvrtc_that_fits_and_the_doctor_still_runs_a_kernel() {
    let machine = Machine::new();
    let (_, before) = machine.strata("doctor");
    if before.contains("kernels   sm_86") {
        return eprintln!("skipped, as a toolkit of this machine serves the stub: {before}");
    }
    for part in ["version 13.9, too new for a CUDA 12.4 driver", "version 11.9, older than 12.2", "run `strata setup`"]
    {
        assert!(before.contains(part), "{before}");
    }

    fs::write(machine.path("offline"), "").unwrap();
    let (code, said) = machine.strata("setup");
    assert!(code == 1 && said.contains("pip could not fetch"), "{said}");
    assert_eq!(fs::read_dir(machine.path(".cache/strata/nvrtc")).unwrap().count(), 0);
    fs::remove_file(machine.path("offline")).unwrap();

    assert!(machine.strata("setup").1.contains("was fetched"));
    assert!(machine.strata("setup").1.contains("is there already"));
    let asked = fs::read_to_string(machine.path("asked")).unwrap();
    assert_eq!(asked.matches("install nvidia-cuda-nvrtc-cu12==").count(), 2, "{asked}");

    machine.strata("cache prune --older-than 0");
    assert!(machine.strata("cache list").1.contains(" nvrtc\n"));
    let (code, after) = machine.strata("doctor");
    assert!(after.contains("NVRTC 12.9") && after.contains("the GPU does not work") && code == 1, "{after}");
}
