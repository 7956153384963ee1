//! The two ways in which work stops short.

use serde::{Deserialize, Serialize};

/// A mistake in what the user gave: exit code 2. Every other error is exit code 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Returns [`BadInput`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::BadInput(format!($($message)*)).into())
    };
}
pub(crate) use refuse;

/// Why one arm ended early. The other arms go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// The program declined the options or the request.
    #[error("{0}")]
    Refused(String),
    /// The program broke, died or ran out of time.
    #[error("{0}")]
    Failed(String),
}

impl Stop {
    pub fn failed(error: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}
