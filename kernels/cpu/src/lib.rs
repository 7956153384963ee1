//! The CPU backend, and the experts that live in RAM and on disk.
