//! Where each routed expert lives: VRAM, RAM or disk.
