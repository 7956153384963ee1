//! Pools groups of positions into the cells of a cache.

use super::Lowering;
use crate::layout::Bump;
use strata_ops::{BatchKind, Limits, Pool, Program};

pub fn scratch(_: &mut Bump, _: &Pool, _: &Program, _: &Limits, _: BatchKind, _rows: usize) {}

impl Lowering<'_> {
    pub(super) fn pool(&mut self, _: &Pool) {}
}
