//! Naive f64 operations, comparison rules and recorded references.
