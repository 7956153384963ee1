//! Standard output, for what the program was asked for.

use std::fmt::Display;
use std::io::{self, Write};

#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output: {0}")]
pub(crate) struct Unwritable(io::Error);

impl Unwritable {
    /// Whether a reader such as `head` has all that it wanted.
    pub(crate) fn is_closed(&self) -> bool {
        self.0.kind() == io::ErrorKind::BrokenPipe
    }
}

/// Prints at once, and never panics.
pub(crate) fn print(text: impl Display) -> Result<(), Unwritable> {
    let mut out = io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(Unwritable)
}
