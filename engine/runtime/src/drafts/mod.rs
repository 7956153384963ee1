//! Guesses at the next tokens, which one pass of the model verifies together.

mod lookup;
mod pacer;

pub(crate) use self::lookup::Lookup;
pub(crate) use self::pacer::Pacer;
