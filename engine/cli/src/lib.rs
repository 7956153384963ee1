//! The strata program.
