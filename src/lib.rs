//! Strata runs mixture-of-experts language models on a GPU that is too small for them.
//!
//! This is the API of the `strata-runtime` crate. Depend on that crate to leave out the two programs. Start at
//! [`Engine`]. The other `strata-*` crates are internal, and change without notice.

pub use strata_runtime::*;
