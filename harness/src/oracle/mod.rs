//! Oracles: checks that an arm's answers are right, whatever its speed.
//!
//! [`observe`] questions a loaded engine and keeps numbers. [`judge`] turns those into verdicts without any engine, so
//! that a report can be verified later.

mod advice;
mod judge;
mod observe;
pub mod quality;
pub mod record;
mod recorded;
pub mod reference;
pub mod task;
pub mod truth;

pub use advice::locate_commands;
pub use judge::{Outcome, judge, same_outputs};
pub use observe::Observer;

use crate::experiment::{Kind, Oracle};
use crate::model::Model;
use crate::workload::Library;
use strata_text::Token;

impl Oracle {
    /// Its prompt number `index`. Except for quality, the lengths rise to `prompt_tokens`, and so end at several places
    /// in a tile.
    pub fn prompt(&self, library: &mut Library, model: &Model, index: usize) -> anyhow::Result<Vec<Token>> {
        let steps = if self.kind == Kind::Quality { self.prompts } else { index % self.prompts + 1 };
        let mut script =
            library.script(model, &self.workload((self.prompt_tokens * steps).div_ceil(self.prompts)), index)?;
        Ok(script.streams.swap_remove(0).turns.swap_remove(0).tokens)
    }
}
