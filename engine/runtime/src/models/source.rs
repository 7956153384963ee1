//! A model's file, read with every key and shape checked.

use crate::{Error, Result};
use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use strata_gguf::{Gguf, Metadata, Tensor, WeightType};
use strata_ops::{Matrix, Stack, exact};

/// No size in a real model comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;

/// Hands out keys and tensors, and remembers which tensors were taken.
pub(super) struct Source<'a> {
    file: &'a Gguf,
    pub(super) architecture: &'a str,
    taken: RefCell<HashSet<String>>,
}

impl<'a> Source<'a> {
    pub(super) fn new(file: &'a Gguf) -> Result<Self> {
        Ok(Self { file, architecture: file.metadata().string("general.architecture")?, taken: RefCell::default() })
    }

    pub(super) fn error(&self, problem: impl Display) -> Error {
        Error::Model(format!("{}: {problem}", self.file.paths()[0].display()))
    }

    /// Reads one of the architecture's own keys with a getter of [`Metadata`].
    pub(super) fn get<T>(&self, key: &str, get: fn(&'a Metadata, &str) -> strata_gguf::Result<T>) -> Result<T> {
        Ok(get(self.file.metadata(), &format!("{}.{key}", self.architecture))?)
    }

    /// Refuses the value of `key` unless it is `sound`; `rule` continues "but must be".
    pub(super) fn require(&self, key: &str, value: impl Display, sound: bool, rule: impl Display) -> Result<()> {
        if sound {
            return Ok(());
        }
        let key = format!("{}.{key}", self.architecture);
        Err(self.file.metadata().error(&key, format!("is {value}, but must be {rule}")).into())
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        let size = self.get(key, Metadata::usize)?;
        self.require(key, size, (1..=MAX_SIZE).contains(&size), format_args!("from 1 to {MAX_SIZE}"))?;
        Ok(size)
    }

    /// Converters write 0 for a size that does not apply.
    pub(super) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, Metadata::optional_usize)?.filter(|&size| size > 0).map(|_| self.size(key)).transpose()
    }

    pub(super) fn positive(&self, key: &str) -> Result<f32> {
        let value = self.get(key, Metadata::f32)?;
        self.require(key, value, value > 0.0, "positive")?;
        Ok(value)
    }

    /// Converters write 0 for a factor that does not apply.
    pub(super) fn optional_positive(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, Metadata::optional_f32)?.filter(|&value| value != 0.0).map(|_| self.positive(key)).transpose()
    }

    pub(super) fn peek(&self, name: &str) -> Option<&'a Tensor> {
        self.file.tensor(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.peek(name).ok_or_else(|| {
            self.error(format_args!("tensor `{name}` is missing; the file is no whole {} model", self.architecture))
        })?;
        let size = |shape: &[usize], axis| shape.get(axis).copied().unwrap_or(1);
        if (0..shape.len().max(tensor.shape.len())).any(|axis| size(shape, axis) != size(&tensor.shape, axis)) {
            let found = &tensor.shape;
            return Err(
                self.error(format_args!("tensor `{name}` has the shape {found:?}, but the keys imply {shape:?}"))
            );
        }
        if tensor.ty == WeightType::I32 {
            return Err(self.error(format_args!("tensor `{name}` holds integers, where weights belong")));
        }
        self.taken.borrow_mut().insert(tensor.name.clone());
        let mut tensor = tensor.clone();
        tensor.shape = shape.to_vec();
        Ok(tensor)
    }

    fn weights(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.tensor(name, shape)?;
        if !shape[0].is_multiple_of(exact::GROUP) {
            let (width, group) = (shape[0], exact::GROUP);
            return Err(self.error(format_args!("tensor `{name}` is {width} wide; only multiples of {group} run")));
        }
        Ok(tensor)
    }

    pub(super) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        Ok(self.weights(name, &[columns, rows])?.into())
    }

    /// Matrices of one block that share their input: each from its own tensor, or in order from the `merged` one.
    pub(super) fn matrices<const N: usize>(
        &self,
        block: usize,
        merged: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        Ok(self.cut(block, merged, &[columns], parts)?.map(|Stack { tensor, rows }| Matrix { tensor, rows }))
    }

    /// As [`matrices`](Self::matrices), for tensors whose shape is `around` with the rows put second.
    pub(super) fn cut<const N: usize>(
        &self,
        block: usize,
        merged: &str,
        around: &[usize],
        parts: [(&str, usize); N],
    ) -> Result<[Stack; N]> {
        let read = |name, rows| self.weights(&weight(block, name), &[&around[..1], &[rows], &around[1..]].concat());
        let mut stacks = Vec::new();
        if self.has(&weight(block, merged)) {
            let tensor = read(merged, parts.iter().map(|part| part.1).sum())?;
            for (_, rows) in parts {
                let first = stacks.last().map_or(0, |before: &Stack| before.rows.end);
                stacks.push(Stack { tensor: tensor.clone(), rows: first..first + rows });
            }
        } else {
            for (name, rows) in parts {
                stacks.push(Stack { tensor: read(name, rows)?, rows: 0..rows });
            }
        }
        Ok(stacks.try_into().expect("one stack for each part"))
    }

    pub(super) fn stack(&self, name: &str, shape: [usize; 3]) -> Result<Stack> {
        Ok(Stack { tensor: self.weights(name, &shape)?, rows: 0..shape[1] })
    }

    /// Lets the tensors that `spare` names go unused.
    pub(super) fn skip(&self, spare: impl Fn(&str) -> bool) {
        let names = self.file.tensors().iter().map(|tensor| &tensor.name);
        self.taken.borrow_mut().extend(names.filter(|name| spare(name)).cloned());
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

/// The name of a block's weight.
pub(super) fn weight(block: usize, name: &str) -> String {
    format!("blk.{block}.{name}.weight")
}

/// The block that a tensor belongs to.
pub(super) fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
