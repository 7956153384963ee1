//! What can go wrong in finding a model.

use std::io;
use std::path::{Path, PathBuf};

/// The result of finding or making a model.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be found or made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The request, or a file that it names, cannot be used.
    #[error("{subject}: {problem}")]
    Input { subject: String, problem: String },
    /// A download failed. Asking again resumes it.
    #[error("cannot download {url}: {problem}")]
    Download { url: String, problem: String },
    /// The system refused an operation on a file.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// A GGUF file cannot be read or written.
    #[error(transparent)]
    Gguf(#[from] strata_gguf::Error),
}

impl Error {
    /// Whether the input is at fault, and not the machine or the network.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Input { .. } => true,
            Self::Download { .. } => false,
            Self::Io { cause, .. } => {
                use io::ErrorKind::*;
                matches!(cause.kind(), NotFound | PermissionDenied | IsADirectory | NotADirectory | InvalidFilename)
            }
            Self::Gguf(error) => error.is_bad_input(),
        }
    }

    pub(crate) fn input(subject: impl ToString, problem: impl ToString) -> Self {
        Self::Input { subject: subject.to_string(), problem: problem.to_string() }
    }

    /// For `map_err`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}
