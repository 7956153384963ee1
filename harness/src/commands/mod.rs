//! A file for each of the larger commands. Each returns whether everything that it judged passed.

pub mod bisect;
pub mod calibrate;
pub mod compare;
pub mod destination;
pub mod gate;
pub mod history;
pub mod locate;
pub mod merge;
pub mod run;
pub mod tune;
pub mod verify;
