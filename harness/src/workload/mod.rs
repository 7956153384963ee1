//! Making a workload's prompts, and measuring them.

mod measure;
pub mod requests;
mod script;

pub use measure::{Sizes, measure};
pub use script::{Library, Script};
