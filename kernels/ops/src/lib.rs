//! The operations that models are made of, and the contract of a backend.
