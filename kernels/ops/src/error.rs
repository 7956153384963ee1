//! What can go wrong in a backend.

/// Why a backend could not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model, the options or the batch ask for something that the backend refuses.
    #[error("{0}")]
    Refused(String),
    /// Memory ran out.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Device(String),
    /// A file could not be read or written.
    #[error("{what}: {source}")]
    Io {
        /// What was being done, and to which file.
        what: String,
        /// The system's reason.
        source: std::io::Error,
    },
}

/// The result of a backend's call.
pub type Result<T> = std::result::Result<T, Error>;
