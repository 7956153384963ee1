//! `strata-bench`, driven as a user would. No test depends on how long anything takes.

#[cfg(unix)]
mod gate;
mod manifests;
mod oracles;
mod peers;
mod runs;
mod support;
