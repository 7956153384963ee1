//! Where each routed expert lives: VRAM, RAM or disk.
//!
//! A [`Store`] owns the RAM tier, reads the disk tier from the model's own files, and keeps the books of the VRAM
//! tier. It makes no call to a device: it gives orders, which a backend carries out.
//!
//! A backend without a device needs only [`Store::acquire`]. One with a device pins [`Store::ring_memory`] and [`Store::slot_pieces`], uploads
//! [`Store::vram_contents`], keeps a table from expert to slot, and then calls:
//!
//! | When | Call |
//! |---|---|
//! | a layer of a decode batch is routed | [`Store::resolve_misses`] |
//! | between decode steps | [`Store::promotions`], later [`Store::promoted`] |
//! | VRAM is needed or returned | [`Store::resize_vram`] |
//! | a layer of a prompt needs its experts | [`Store::vram_slot`], [`Store::stream`], [`Store::next_wave`], [`Store::release`] |
//! | a layer of a prompt is routed | [`Store::note_prompt`] |
//!
//! The store takes its orders for done. So before a call of `resolve_misses` that has a miss, and before `promotions`,
//! `resize_vram` or the first `stream` of a prompt, the device must have carried out all earlier orders, and every
//! earlier report must have been answered. Only promotions may stay under way.

mod acquire;
mod heat;
mod layout;
mod memory;
mod misses;
mod places;
mod profile;
mod promote;
mod readers;
mod resize;
mod source;
mod split;
mod store;
mod stream;
mod tier;
mod underway;

pub use misses::{Action, Miss};
pub use profile::ProfileFile;
pub use promote::Promotion;
pub use resize::Change;
pub use split::Split;
pub use store::{Store, StoreOptions, overhead_bytes};
pub use stream::Staged;
