//! The store against small model files, with a device made of plain bytes.

mod device;
mod host;
mod model;
mod orders;
mod profile;
mod simulation;
