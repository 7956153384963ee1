//! `strata-bench`, driven as a user would. No test depends on how long anything takes.

#[cfg(windows)]
#[path = "../console/mod.rs"]
mod console;
#[cfg(windows)]
mod ctrl_c;
mod folders;
mod formats;
#[cfg(unix)]
mod gate;
#[cfg(target_os = "linux")]
mod interruptions;
mod manifests;
mod oracles;
mod paths;
mod peers;
mod quality;
mod runs;
mod support;
mod truth;
mod verdicts;
