//! The sublayers that architectures share, and what goes around them. Each reads its own keys and tensors.

pub(crate) mod attention;
pub(crate) mod delta_net;
pub(crate) mod feed_forward;
pub(crate) mod mtp;
pub(crate) mod ngrams;
pub(crate) mod residual;
pub(crate) mod rope;
pub(crate) mod sparse;

/// The most taps that a convolution may have.
pub(crate) const MAX_TAPS: usize = 8;
