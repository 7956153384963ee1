//! What can go wrong with a file.

use std::path::{Path, PathBuf};

/// The result of reading or writing a file.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a file cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The system would not open or map the file.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    /// The system would not create or fill the file.
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: std::io::Error },
    /// The file is damaged, inconsistent, or not GGUF at all.
    #[error("{}: {problem}", path.display())]
    Invalid { path: PathBuf, problem: String },
    /// A metadata key is missing or holds the wrong kind of value.
    #[error("{origin}: metadata key `{key}` {problem}")]
    Key { origin: String, key: String, problem: String },
}

impl Error {
    /// Whether the input is at fault, and not the machine.
    pub fn is_bad_input(&self) -> bool {
        use std::io::ErrorKind::*;
        match self {
            Self::Read { cause, .. } | Self::Write { cause, .. } => matches!(
                cause.kind(),
                NotFound
                    | AlreadyExists
                    | PermissionDenied
                    | IsADirectory
                    | NotADirectory
                    | InvalidFilename
                    | ReadOnlyFilesystem
            ),
            Self::Invalid { .. } | Self::Key { .. } => true,
        }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid { path: path.into(), problem: problem.into() }
    }
}
