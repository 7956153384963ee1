//! Git, and builds of the revisions of the repository that the command runs in. Its checkout is left alone.

use crate::console::note;
use crate::error::BadInput;
use crate::host::files;
use crate::interrupt;
use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

pub fn git<A: AsRef<OsStr>>(arguments: &[A]) -> Result<String> {
    let output = Command::new("git").args(arguments).output().context("cannot run git")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The full hash of a revision.
pub fn commit(typed: &str) -> Result<String> {
    git(&["rev-parse", "--verify", "--end-of-options", &format!("{typed}^{{commit}}")])
}

/// The program itself, or the revision's.
pub fn program(typed: &str) -> Result<PathBuf> {
    let path = files::resolve(Path::new(""), typed);
    if path.is_file() {
        return Ok(path);
    }
    let unknown =
        |error| BadInput(format!("`{typed}` is neither a program nor a revision of this repository: {error:#}"));
    built(&commit(typed).map_err(unknown)?)?.ok_or_else(|| {
        BadInput(format!("cannot build {typed}: cargo failed; give a built strata-bench instead")).into()
    })
}

/// The program of a commit, unless cargo fails on it. It is built once, and kept under `target/gate`.
pub fn built(commit: &str) -> Result<Option<PathBuf>> {
    let home = Path::new(&git(&["rev-parse", "--show-toplevel"])?).join("target/gate");
    let name = format!("strata-bench{}", std::env::consts::EXE_SUFFIX);
    let kept = home.join(commit).join(&name);
    std::fs::create_dir_all(home.join(commit))?;
    let lock = std::fs::File::create(home.join("lock"))?;
    lock.lock().ok();
    if !kept.exists() {
        note!("Building {commit:.12} in {}", home.display());
        if !build(commit, &home).with_context(|| format!("cannot build {commit:.12}"))? {
            return Ok(None);
        }
        std::fs::rename(home.join("target/release").join(&name), &kept)?;
    }
    Ok(Some(kept))
}

fn build(commit: &str, home: &Path) -> Result<bool> {
    let tree = home.join("tree").display().to_string();
    let remove = || git(&["worktree", "remove", "--force", &tree]);
    // One may be left from a build that was killed.
    remove().ok();
    git(&["worktree", "add", "--force", "--detach", &tree, commit])?;
    if !home.join("target").exists() {
        for part in [".fingerprint", "build", "deps"] {
            // Whatever is not copied is built.
            copy_dependencies(&home.with_file_name("release").join(part), &home.join("target/release").join(part)).ok();
        }
    }
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--locked", "--bin", "strata-bench", "--target-dir"]).arg(home.join("target"));
    strata_system::tie_to_parent(&mut cargo);
    let status = cargo.current_dir(&tree).status();
    remove()?;
    // Ctrl-C ends cargo too, and that is not the commit's fault.
    drop(interrupt::postpone());
    Ok(status.context("cannot run cargo")?.success())
}

/// Lends the base what cargo has built of other people's crates, which is most of a cold build. Cargo judges the
/// copies by their times, so those are kept. Our own crates are left out, since it could take the head's for fresh.
fn copy_dependencies(from: &Path, to: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(to)?;
    for entry in std::fs::read_dir(from)? {
        let entry = entry?;
        let (metadata, copy) = (entry.metadata()?, to.join(entry.file_name()));
        if entry.file_name().to_string_lossy().contains("strata") {
            continue;
        } else if metadata.is_dir() {
            copy_dependencies(&entry.path(), &copy)?;
        } else {
            std::fs::copy(entry.path(), &copy)?;
            std::fs::File::options().write(true).open(&copy)?.set_modified(metadata.modified()?)?;
        }
    }
    Ok(())
}
