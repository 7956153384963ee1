//! The truth oracle.

use super::{Finding, Observer, Oracle};
use crate::error::Stop;
use serde::{Deserialize, Serialize};
use strata_text::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Judged {}

impl Observer<'_> {
    pub(super) fn truth(&mut self, _: &Oracle, _: Vec<Vec<Token>>) -> Result<Finding, Stop> {
        Err(Stop::Refused("this build cannot compute the truth".to_owned()))
    }
}

pub fn judge(judged: &Judged) -> (bool, String) {
    match *judged {}
}
