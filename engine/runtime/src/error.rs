//! What can go wrong.

/// The result of the engine's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be loaded, or a request cannot be answered. The texts are for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option or a request has a value that is refused.
    #[error("{0}")]
    Refused(String),
    /// The model is missing, damaged, or of a kind that is not supported.
    #[error("{0}")]
    Model(String),
    /// The model does not fit the memory that the options allow. The text names what would.
    #[error("{0}")]
    DoesNotFit(String),
    /// The prompt is longer than the context.
    #[error("the prompt has {prompt} tokens, but the context holds {context}; shorten it, or raise --max-context")]
    ContextOverflow {
        /// Tokens in the prompt.
        prompt: usize,
        /// Tokens in the context.
        context: usize,
    },
    /// The device, a disk, the network or a request's constraint failed, or the logits are not finite.
    #[error("{0}")]
    Failed(String),
    /// The engine can answer no more requests; see [`Engine::health`](crate::Engine::health).
    #[error("the engine has stopped: {0}")]
    Stopped(String),
}

impl Error {
    /// Whether the caller's input is at fault, and not the run. The programs then exit with code 2.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::Failed(_) | Self::Stopped(_))
    }

    fn of_model(cause: impl ToString, bad_input: bool) -> Self {
        if bad_input { Self::Model(cause.to_string()) } else { Self::Failed(cause.to_string()) }
    }
}

#[doc(hidden)]
impl From<strata_gguf::Error> for Error {
    fn from(error: strata_gguf::Error) -> Self {
        Self::of_model(&error, error.is_bad_input())
    }
}

#[doc(hidden)]
impl From<strata_hub::Error> for Error {
    fn from(error: strata_hub::Error) -> Self {
        Self::of_model(&error, error.is_bad_input())
    }
}

#[doc(hidden)]
impl From<strata_models::Error> for Error {
    fn from(error: strata_models::Error) -> Self {
        match error {
            strata_models::Error::File(text) => Self::Model(text),
            strata_models::Error::Refused(text) => Self::Refused(text),
        }
    }
}

/// A chat that its template refuses is the caller's fault.
impl From<strata_text::TextError> for Error {
    fn from(error: strata_text::TextError) -> Self {
        Self::Refused(error.to_string())
    }
}

#[doc(hidden)]
impl From<strata_ops::Error> for Error {
    fn from(error: strata_ops::Error) -> Self {
        match error {
            strata_ops::Error::Refused(text) => Self::Refused(text),
            error => Self::Failed(error.to_string()),
        }
    }
}

/// Returns [`Error::Refused`] with a formatted text.
macro_rules! refuse {
    ($($text:tt)*) => {
        return Err($crate::Error::Refused(format!($($text)*)))
    };
}

pub(crate) use refuse;
