//! The GPU backend: all that does not depend on a driver.
//!
//! A [`Device`] has memory, queues and kernels, and decides nothing. This crate decides:
//!
//! | Module | What |
//! |---|---|
//! | `layout`, `arena`, `space` | where each byte lies, and how KV pages, expert slots and a prompt share VRAM |
//! | `fuse`, `lower` | which operations share a kernel, and the [launches](kernel::Launch) that they become |
//! | `tiers`, `mailbox` | how the expert store's orders are carried out, and what of RAM is pinned |
//! | `executor` | when launches are recorded, flushed and timed |
//! | `backend` | whether a decode step runs whole or cut, and how a prompt goes through the layers |
//!
//! It holds to three rules. No kernel runs or waits for long, so no watchdog ends one. A decode step changes nothing
//! that running it again would see. Nothing spins on a launch that the driver may not have sent.

mod address;
mod arena;
mod backend;
mod device;
mod executor;
mod footprint;
mod fuse;
pub mod kernel;
mod layout;
mod lower;
pub mod mailbox;
mod memory;
mod options;
mod parallel;
mod self_test;
mod space;
mod tiers;
mod upload;

pub use address::Address;
pub use backend::{Loaded, guest_bytes, load, open};
pub use device::{Allocation, Device, Gpu, Handle, Queue, Queued};
pub use footprint::{Footprint, footprint, saved_state_bytes};
pub use kernel::KernelCache;
pub use lower::launches;
pub use options::{Options, StepForm};
pub use parallel::in_parallel;
pub use self_test::self_test;
