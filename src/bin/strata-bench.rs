//! The `strata-bench` program.

fn main() {}
