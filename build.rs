//! Stamps the programs with the commit that they are built from, if they are built in a checkout, and sizes their stack.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    const SOURCES: [&str; 10] =
        ["build.rs", "Cargo.toml", "Cargo.lock", "engine", "gguf", "harness", "kernels", "oracles", "src", "system"];
    let history = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|path| Path::new(path).exists());
    for path in SOURCES.into_iter().chain(history.as_deref()) {
        println!("cargo::rerun-if-changed={path}");
    }
    // MSVC gives the main thread 1 MiB of stack, less than any thread that the tests run on. Linux gives it 8.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "msvc") {
        println!("cargo::rustc-link-arg-bins=/STACK:{}", 8 << 20);
    }
    // Sources that were unpacked inside some other repository must not take its commit.
    if let (true, Some(commit)) = (Path::new(".git").exists(), git(&["rev-parse", "HEAD"])) {
        let changes = git(&[&["status", "--porcelain", "--"][..], &SOURCES].concat()).unwrap_or_default();
        println!("cargo::rustc-env=STRATA_COMMIT={commit}{}", if changes.is_empty() { "" } else { "-dirty" });
    }
}
