//! Guesses at the next tokens, which one pass of the model verifies together.

mod cost;
mod lookup;
mod pacer;

pub(crate) use self::cost::Step;
pub(crate) use self::lookup::Lookup;
pub(crate) use self::pacer::Pacer;
