//! The sublayers that architectures share, and what goes around them. Each reads its own keys and tensors.

pub(super) mod attention;
pub(super) mod delta_net;
pub(super) mod feed_forward;
pub(super) mod mtp;
pub(super) mod ngrams;
pub(super) mod residual;
pub(super) mod rope;
pub(super) mod sparse;

/// The most taps that a convolution may have.
pub(super) const MAX_TAPS: usize = 8;
