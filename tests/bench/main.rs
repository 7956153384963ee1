//! `strata-bench`, driven as a user would. No test depends on how long anything takes.

#[cfg(unix)]
mod bisect;
#[cfg(windows)]
#[path = "../console/mod.rs"]
mod console;
#[cfg(windows)]
mod ctrl_c;
mod folders;
mod formats;
#[cfg(unix)]
mod gate;
mod history;
#[cfg(target_os = "linux")]
mod interruptions;
mod load;
mod manifests;
mod oracles;
mod paths;
mod peers;
mod quality;
mod runs;
mod stages;
mod support;
mod tasks;
mod truth;
mod tune;
mod verdicts;
