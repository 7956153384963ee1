//! What can go wrong.

/// The result of reading a model.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be built. Its input is always at fault.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is damaged, or of a kind that is not supported.
    #[error("{0}")]
    File(String),
    /// The model cannot do what was asked of it.
    #[error("{0}")]
    Refused(String),
}

impl From<strata_gguf::Error> for Error {
    fn from(error: strata_gguf::Error) -> Self {
        Self::File(error.to_string())
    }
}
