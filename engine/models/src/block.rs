//! One block of a file: its tensors, and its values of the keys that may differ between blocks.

use crate::Result;
use crate::source::{MAX_SIZE, Source};
use strata_gguf::{Tensor, Value};
use strata_ops::{Matrix, Stack};

#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub(crate) source: &'a Source<'a>,
    pub(crate) index: usize,
}

impl<'a> Source<'a> {
    pub(crate) fn block(&'a self, index: usize) -> Block<'a> {
        Block { source: self, index }
    }

    /// The first `count` blocks.
    pub(crate) fn blocks(&'a self, count: usize) -> impl Iterator<Item = Block<'a>> {
        (0..count).map(|index| self.block(index))
    }
}

impl Block<'_> {
    /// The block's entry of a list, or the one value that serves every block.
    fn entry<T>(&self, key: &str, kind: &str, convert: fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.source.value(key) else { return Ok(None) };
        let entry = match value.as_array() {
            Some(list) => list.iter().nth(self.index).and_then(|entry| convert(&entry)),
            None => convert(value),
        };
        let problem = format_args!("is {value}, but must give {kind} for block {}", self.index);
        entry.map(Some).ok_or_else(|| self.source.key_error(key, problem))
    }

    /// A size that may be 0.
    pub(crate) fn optional_count(&self, key: &str) -> Result<Option<usize>> {
        let kind = format!("a whole number up to {MAX_SIZE}");
        self.entry(key, &kind, |value| value.as_int()?.try_into().ok().filter(|&count| count <= MAX_SIZE))
    }

    pub(crate) fn count(&self, key: &str) -> Result<usize> {
        self.optional_count(key)?.ok_or_else(|| self.source.key_error(key, "is missing"))
    }

    /// Converters write 0 for a size that does not apply.
    pub(crate) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.optional_count(key)?.filter(|&size| size > 0))
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        let size = self.count(key)?;
        self.source.require(key, size, size > 0, "positive")?;
        Ok(size)
    }

    pub(crate) fn optional_number(&self, key: &str) -> Result<Option<f32>> {
        self.entry(key, "a finite number", |value| value.as_f32().filter(|number| number.is_finite()))
    }

    pub(crate) fn optional_flag(&self, key: &str) -> Result<Option<bool>> {
        self.entry(key, "a boolean", |value| value.as_bool().or(value.as_int().map(|number| number != 0)))
    }

    /// The whole name of one of its tensors.
    pub(crate) fn name(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }

    /// As [`name`](Self::name), with the usual suffix, which the methods below add too.
    pub(crate) fn weight(&self, name: &str) -> String {
        self.name(name) + ".weight"
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.source.has(&self.weight(name))
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.source.tensor(&self.weight(name), shape)
    }

    /// A vector with another suffix, which `name` includes.
    pub(crate) fn vector(&self, name: &str, width: usize) -> Result<Tensor> {
        self.source.tensor(&self.name(name), &[width])
    }

    pub(crate) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        self.source.matrix(&self.weight(name), columns, rows)
    }

    /// One matrix for each group, all in a row.
    pub(crate) fn grouped(&self, name: &str, [columns, rows, groups]: [usize; 3]) -> Result<Matrix> {
        let flat = [columns, rows * groups];
        Ok(self.source.reshaped_weights(&self.weight(name), &[&[columns, rows, groups], &flat], &flat)?.into())
    }

    /// `shape` has the columns, the rows and, unless it is one matrix, the experts.
    pub(crate) fn stack(&self, name: &str, shape: &[usize]) -> Result<Stack> {
        let tensor = self.source.weights(&self.weight(name), shape)?;
        Ok(Stack { affine: self.source.affine(&self.weight(name), &shape[1..])?, ..tensor.into() })
    }

    /// Matrices that share their input: each from its own tensor, or in order from the `merged` one.
    pub(crate) fn matrices<const N: usize>(
        &self,
        merged: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        Ok(self.cut(merged, &[columns], parts)?.map(|stack| stack.matrix(0)))
    }

    /// As [`matrices`](Self::matrices), for tensors whose shape is `around` with the rows put second.
    pub(crate) fn cut<const N: usize>(
        &self,
        merged: &str,
        around: &[usize],
        parts: [(&str, usize); N],
    ) -> Result<[Stack; N]> {
        let shape = |rows| [&around[..1], &[rows], &around[1..]].concat();
        let mut stacks = Vec::new();
        if self.has(merged) {
            let whole = self.stack(merged, &shape(parts.iter().map(|part| part.1).sum()))?;
            for (_, rows) in parts {
                let first = stacks.last().map_or(0, |before: &Stack| before.rows.end);
                stacks.push(Stack { rows: first..first + rows, ..whole.clone() });
            }
        } else {
            for (name, rows) in parts {
                stacks.push(self.stack(name, &shape(rows))?);
            }
        }
        Ok(stacks.try_into().expect("one stack for each part"))
    }

    /// Lets its tensors whose names start like this go unused.
    pub(crate) fn skip(&self, start: &str) {
        self.source.skip_starting(&[&self.name(start)]);
    }
}
