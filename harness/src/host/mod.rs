//! The machine: its files, processes, memory and GPU.

pub mod files;
pub mod hash;

pub mod machine;
pub mod monitor;
pub mod privacy;
