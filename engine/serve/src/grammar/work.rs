//! The bound on the work that the schemas of one grammar may cause.

/// The parts of one request's schemas, with the copies that `allOf` and its like make of them.
pub(super) const MAX_WORK: u64 = 1_000_000;

/// What is left for the schemas of one grammar.
#[derive(Debug)]
pub(super) struct Work {
    left: u64,
}

impl Default for Work {
    fn default() -> Self {
        Self { left: MAX_WORK }
    }
}

impl Work {
    pub fn spend(&mut self, amount: u64) -> Result<(), String> {
        let complex = "it is too large, or its `allOf`, `anyOf`, `oneOf` and `$ref` combine in too many ways";
        self.left = self.left.checked_sub(amount).ok_or(complex)?;
        Ok(())
    }
}
