//! Picks the cells that sparse attention sees.

use super::Lowering;
use crate::layout::Bump;
use strata_ops::{BatchKind, Limits, Program, Select};

pub fn scratch(_: &mut Bump, _: &Select, _: &Program, _: &Limits, _: BatchKind, _rows: usize) {}

impl Lowering<'_> {
    pub(super) fn select(&mut self, _: &Select) {}
}
