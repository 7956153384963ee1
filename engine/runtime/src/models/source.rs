//! A model's file, read with every key and shape checked.

use super::block::Block;
use crate::{Error, Result};
use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use strata_gguf::{Gguf, Metadata, Tensor, Value, WeightType};
use strata_ops::{Matrix, exact};

/// No size in a real model comes near this, and products of two such sizes cannot overflow.
pub(super) const MAX_SIZE: usize = 1 << 28;

// Each range reaches far beyond real models, and keeps what is computed from it finite.
pub(super) const EPSILONS: RangeInclusive<f32> = 1e-30..=0.1;
pub(super) const FACTORS: RangeInclusive<f32> = 1e-6..=1e6;

/// Keys that change the answers of the architectures that have them. Others, in llama.cpp too, do not read them.
const TELLING_KEYS: [&str; 9] = [
    "attention.sliding_window",
    "attention.scale",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "embedding_scale",
    "residual_scale",
];

/// Hands out keys and tensors, and remembers which were taken.
pub(super) struct Source<'a> {
    file: &'a Gguf,
    pub(super) architecture: &'a str,
    /// Goes before the names of the tensors that are handed out, as backends tell weights apart by name.
    label: &'static str,
    taken: RefCell<HashSet<String>>,
    read: RefCell<HashSet<String>>,
}

impl<'a> Source<'a> {
    pub(super) fn new(file: &'a Gguf) -> Result<Self> {
        let key = "general.architecture";
        let architecture = file.metadata().string(key)?;
        // Every message about the file prints it.
        if !(1..=64).contains(&architecture.len()) || architecture.contains(char::is_control) {
            return Err(file
                .metadata()
                .error(key, format!("is {}, which is no name", Value::from(architecture)))
                .into());
        }
        Ok(Self { file, architecture, label: "", taken: RefCell::default(), read: RefCell::default() })
    }

    /// A file beside the model's, whose tensors may have the same names and other values.
    pub(super) fn side(file: &'a Gguf) -> Result<Self> {
        Ok(Self { label: "mtp.", ..Self::new(file)? })
    }

    pub(super) fn block(&'a self, index: usize) -> Block<'a> {
        Block { source: self, index }
    }

    /// The first `count` blocks.
    pub(super) fn blocks(&'a self, count: usize) -> impl Iterator<Item = Block<'a>> {
        (0..count).map(|index| self.block(index))
    }

    pub(super) fn error(&self, problem: impl Display) -> Error {
        Error::Model(format!("{}: {problem}", self.file.paths()[0].display()))
    }

    /// The whole name of one of the architecture's own keys, which now counts as read.
    fn key(&self, key: &str) -> String {
        self.read.borrow_mut().insert(key.into());
        format!("{}.{key}", self.architecture)
    }

    /// An error about one of the architecture's own keys. `problem` continues its name.
    pub(super) fn key_error(&self, key: &str, problem: impl Display) -> Error {
        self.file.metadata().error(&self.key(key), problem.to_string()).into()
    }

    /// One of the architecture's own keys, of whatever kind.
    pub(super) fn value(&self, key: &str) -> Option<&'a Value> {
        self.file.metadata().get(&self.key(key))
    }

    /// Reads one of the architecture's own keys with a getter of [`Metadata`].
    pub(super) fn get<T>(&self, key: &str, get: fn(&'a Metadata, &str) -> strata_gguf::Result<T>) -> Result<T> {
        Ok(get(self.file.metadata(), &self.key(key))?)
    }

    /// Refuses the value of `key` unless it is `sound`; `rule` continues "but must be".
    pub(super) fn require(&self, key: &str, value: impl Display, sound: bool, rule: impl Display) -> Result<()> {
        if sound { Ok(()) } else { Err(self.key_error(key, format_args!("is {value}, but must be {rule}"))) }
    }

    /// The refusal of `key`, with its value as the file has it. Text and lists are cut short.
    pub(super) fn must_be(&self, key: &str, rule: impl Display) -> Error {
        let value = self.value(key).map_or("missing".into(), Value::to_string);
        self.key_error(key, format_args!("is {value}, but must be {rule}"))
    }

    /// As [`require`](Self::require), with the value as the file has it.
    pub(super) fn require_stored(&self, key: &str, sound: bool, rule: impl Display) -> Result<()> {
        if sound { Ok(()) } else { Err(self.must_be(key, rule)) }
    }

    pub(super) fn within(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let (size, least, most) = (self.get(key, Metadata::usize)?, range.start(), range.end());
        let rule = if least == most { least.to_string() } else { format!("from {least} to {most}") };
        self.require(key, size, range.contains(&size), rule)?;
        Ok(size)
    }

    /// Refuses any size but the one that is implemented, or that other keys imply.
    pub(super) fn expect(&self, key: &str, size: usize) -> Result<()> {
        self.within(key, size..=size).map(drop)
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1..=MAX_SIZE)
    }

    /// Converters write 0 for a size that does not apply.
    pub(super) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, Metadata::optional_usize)?.filter(|&size| size > 0).map(|_| self.size(key)).transpose()
    }

    /// Refuses a size that asks for `what`, which is not implemented.
    pub(super) fn without(&self, key: &str, what: &str) -> Result<()> {
        let size = self.optional_size(key)?.unwrap_or(0);
        self.require(key, size, size == 0, format_args!("0: {what} are not implemented"))
    }

    pub(super) fn number(&self, key: &str, range: RangeInclusive<f32>) -> Result<f32> {
        let (value, least, most) = (self.get(key, Metadata::f32)?, range.start(), range.end());
        self.require_stored(key, range.contains(&value), format_args!("from {least:?} to {most:?}"))?;
        Ok(value)
    }

    /// Converters write 0 for a number that does not apply.
    pub(super) fn optional_number(&self, key: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        self.get(key, Metadata::optional_f32)?
            .filter(|&value| value != 0.0)
            .map(|_| self.number(key, range))
            .transpose()
    }

    pub(super) fn peek(&self, name: &str) -> Option<&'a Tensor> {
        self.file.tensor(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    pub(super) fn has_block(&self, index: usize) -> bool {
        self.file.tensors().iter().any(|tensor| block_of(&tensor.name) == Some(index))
    }

    /// Takes a tensor of any type that has one of `shapes`, and gives it the first. Axes of size 1 do not count.
    fn take(&self, name: &str, shapes: &[&[usize]]) -> Result<Tensor> {
        let tensor = self.peek(name).ok_or_else(|| {
            self.error(format_args!("tensor `{name}` is missing; the file is no whole {} model", self.architecture))
        })?;
        let long = |size: &&usize| **size != 1;
        let (found, shape) = (&tensor.shape, shapes[0]);
        let fits = shapes.iter().any(|shape| shape.iter().filter(long).eq(found.iter().filter(long)));
        if !fits || !shape[0].is_multiple_of(tensor.ty.block_len()) {
            return Err(
                self.error(format_args!("tensor `{name}` has the shape {found:?}, but the keys imply {shape:?}"))
            );
        }
        self.taken.borrow_mut().insert(tensor.name.clone());
        let mut tensor = tensor.clone();
        (tensor.name, tensor.shape) = (format!("{}{name}", self.label), shape.to_vec());
        Ok(tensor)
    }

    /// Weights that have one of `shapes`, in the first of them.
    pub(super) fn reshaped(&self, name: &str, shapes: &[&[usize]]) -> Result<Tensor> {
        let tensor = self.take(name, shapes)?;
        if tensor.ty == WeightType::I32 {
            return Err(self.error(format_args!("tensor `{name}` holds integers, where weights belong")));
        }
        Ok(tensor)
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.reshaped(name, &[shape])
    }

    /// A table of ids.
    pub(super) fn ids(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.take(name, &[shape])?;
        if tensor.ty != WeightType::I32 {
            return Err(self.error(format_args!("tensor `{name}` is {}, but a table of ids must be I32", tensor.ty)));
        }
        Ok(tensor)
    }

    /// The values of a tensor that are constants of operations. A file of headers alone gives zeros.
    pub(super) fn scalars<const N: usize>(&self, name: &str) -> Result<[f32; N]> {
        let values = self.tensor(name, &[N])?.to_f32();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(self.error(format_args!("tensor `{name}` holds {values:?}, but must be finite")));
        }
        Ok(values.try_into().expect("the shape was checked"))
    }

    /// As [`reshaped`](Self::reshaped), for weights that products read.
    pub(super) fn weights(&self, name: &str, shapes: &[&[usize]]) -> Result<Tensor> {
        let tensor = self.reshaped(name, shapes)?;
        if !tensor.columns().is_multiple_of(exact::GROUP) {
            let (width, group) = (tensor.columns(), exact::GROUP);
            return Err(self.error(format_args!("tensor `{name}` is {width} wide; only multiples of {group} run")));
        }
        Ok(tensor)
    }

    pub(super) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        Ok(self.weights(name, &[&[columns, rows]])?.into())
    }

    /// Lets the tensors that `spare` names go unused.
    pub(super) fn skip(&self, spare: impl Fn(&str) -> bool) {
        let names = self.file.tensors().iter().map(|tensor| &tensor.name);
        self.taken.borrow_mut().extend(names.filter(|name| spare(name)).cloned());
    }

    /// The keys that are set, and that would matter to some architecture, but that this one has not read.
    pub(super) fn unread_keys(&self) -> Vec<String> {
        let unread = TELLING_KEYS.into_iter().filter(|&key| !self.read.borrow().contains(key));
        let is_set = |key: &&str| self.value(key).is_some_and(|value| value.as_f32() != Some(0.0));
        unread.filter(is_set).map(|key| self.key(key)).collect()
    }

    /// Refuses a file with a tensor that the forward pass would leave out, such as a bias.
    pub(super) fn finish(&self) -> Result<()> {
        // These calibrate 4-bit activations, and no product here has those.
        self.skip(|name| name.ends_with(".input_scale"));
        let taken = self.taken.borrow();
        match self.file.tensors().iter().find(|tensor| !taken.contains(tensor.name.as_str())) {
            None => Ok(()),
            Some(tensor) => Err(self.error(format_args!(
                "tensor `{}` has no place in the {} architecture as it is implemented, and leaving it out would change \
                 the answers",
                tensor.name, self.architecture
            ))),
        }
    }
}

/// The block that a tensor belongs to.
pub(super) fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
