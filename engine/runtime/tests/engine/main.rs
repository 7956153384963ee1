//! The engine through its public API.
//!
//! `STRATA_TEST_DEVICE=cuda` runs these on a GPU, where `--include-ignored` adds those that need one. The binary needs
//! nothing else, so it can be carried to another machine.

mod blocks;
mod drafts;
mod families;
mod family_files;
mod files;
mod images;
mod invariance;
mod one_answer;
mod published;
mod requests;
mod reuse;
mod stages;
mod support;
