//! Where NVRTC may be.

use std::path::{Path, PathBuf};

const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };

/// The folder in which `strata setup` has a folder of packages for each version.
pub fn own_folder() -> PathBuf {
    strata_system::cache_folder().join("nvrtc")
}

pub fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

fn in_folders(folders: impl IntoIterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
    folders.into_iter().flat_map(|folder| NAMES.map(|name| folder.join(name))).filter(|path| path.is_file())
}

/// The libraries in a folder of Python packages.
pub fn in_packages(packages: &Path) -> Vec<PathBuf> {
    let within = ["cu13/lib", "cuda_nvrtc/lib", "cu13/bin/x86_64", "cuda_nvrtc/bin"];
    in_folders(within.map(|folder| packages.join("nvidia").join(folder))).collect()
}

/// In order: what `strata setup` fetched, the names for the loader to find, and what the toolkit, conda and pip have.
pub fn candidates() -> Vec<PathBuf> {
    let own = children(&own_folder(), "nvidia").into_iter().flat_map(|packages| in_packages(&packages));
    own.chain(NAMES.map(PathBuf::from)).chain(installed(|name| std::env::var_os(name).map(PathBuf::from))).collect()
}

fn installed(variable: impl Fn(&str) -> Option<PathBuf>) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(&variable);
    let user = variable("HOME").map(|home| home.join(".local"));
    // Under Windows, those of `pip install --user`, and Python's own.
    let pythons = [("APPDATA", "Python"), ("LOCALAPPDATA", "Programs/Python")].into_iter();
    let pythons =
        pythons.filter_map(|(name, within)| variable(name).map(|root| children(&root.join(within), "Python3")));
    let system = ["/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from);
    let mut paths = Vec::new();
    for root in named.chain(user).chain(pythons.flatten()).chain(system) {
        paths.extend(in_folders(["lib64", "lib", "bin", "bin/x64", "Library/bin"].map(|folder| root.join(folder))));
        for python in children(&root.join("lib"), "python3").into_iter().chain([root.join("Lib"), root]) {
            paths.extend(["site-packages", "dist-packages"].iter().flat_map(|name| in_packages(&python.join(name))));
        }
    }
    paths
}

#[test]
fn the_folders_of_pip_are_searched_on_both_systems() {
    let home = tempfile::tempdir().unwrap();
    let packages = [
        ".local/lib/python3.11/site-packages/nvidia/cu13/lib",
        "Python/Python312/site-packages/nvidia/cu13/bin/x86_64",
        "Programs/Python/Python313/Lib/site-packages/nvidia/cuda_nvrtc/bin",
    ];
    let libraries = packages.map(|folder| home.path().join(folder).join(NAMES[0]));
    for library in &libraries {
        std::fs::create_dir_all(library.parent().unwrap()).and_then(|()| std::fs::write(library, "")).unwrap();
    }
    let found = installed(|name| ["HOME", "APPDATA", "LOCALAPPDATA"].contains(&name).then(|| home.path().into()));
    assert_eq!(found[..3], libraries);
}
