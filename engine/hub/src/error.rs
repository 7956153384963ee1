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
    /// A file cannot be written, as the disk is full or limits its size.
    #[error("cannot write {}: {cause}; {advice}", path.display())]
    NoRoom { path: PathBuf, cause: io::Error, advice: String },
    /// A GGUF file cannot be read or written.
    #[error(transparent)]
    Gguf(#[from] strata_gguf::Error),
}

impl Error {
    /// Whether the input is at fault, and not the machine or the network.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Input { .. } => true,
            Self::Download { .. } | Self::NoRoom { .. } => false,
            Self::Io { cause, .. } => {
                use io::ErrorKind::*;
                matches!(
                    cause.kind(),
                    NotFound | PermissionDenied | IsADirectory | NotADirectory | InvalidFilename | ReadOnlyFilesystem
                )
            }
            Self::Gguf(error) => error.is_bad_input(),
        }
    }

    pub(crate) fn input(subject: impl ToString, problem: impl ToString) -> Self {
        Self::Input { subject: subject.to_string(), problem: problem.to_string() }
    }

    /// Says what to do, if the error is for want of room.
    pub(crate) fn if_no_room(self, advice: impl ToString) -> Self {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match self {
            Self::Io { path, cause, .. } | Self::Gguf(strata_gguf::Error::Write { path, cause })
                if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
            {
                Self::NoRoom { path, cause, advice: advice.to_string() }
            }
            other => other,
        }
    }

    /// For `map_err`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}
