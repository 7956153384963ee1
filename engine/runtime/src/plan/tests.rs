//! Plans for machines that are described, not probed.
