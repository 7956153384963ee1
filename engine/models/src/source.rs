//! What an architecture takes its keys and tensors from: a file, with every key and shape checked, or an outline.

use crate::{Error, Result};
use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use strata_gguf::{Gguf, Metadata, Tensor, TensorInfo, Value, WeightType};
use strata_ops::{Affine, Matrix, exact};

/// No size in a real model comes near this, and products of two such sizes cannot overflow.
pub(crate) const MAX_SIZE: usize = 1 << 28;

// Each range reaches far beyond real models, and keeps what is computed from it finite.
pub(crate) const EPSILONS: RangeInclusive<f32> = 1e-30..=0.1;
pub(crate) const FACTORS: RangeInclusive<f32> = 1e-6..=1e6;

const ROTATED: &str = "prism.hadamard.version";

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

/// What keys do not say about a file that is yet to be written. Both functions take a tensor's name.
#[derive(Clone, Copy)]
pub struct Choices<'a> {
    /// Whether the file has a tensor that its architecture can do without, such as a head of its own.
    pub has: &'a dyn Fn(&str) -> bool,
    /// The rows of a table that no key counts, such as the embedding.
    pub rows: &'a dyn Fn(&str) -> Option<usize>,
}

/// A tensor that an architecture asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    /// Its name in the file.
    pub name: String,
    /// Its shape, as converters write it.
    pub shape: Vec<usize>,
}

enum Tensors<'a> {
    File(&'a Gguf),
    /// Every tensor that is asked for is granted with no bytes, and noted.
    Outline(Choices<'a>, RefCell<Vec<Described>>),
}

/// Hands out keys and tensors, and remembers which were taken.
pub(crate) struct Source<'a> {
    metadata: &'a Metadata,
    tensors: Tensors<'a>,
    pub(crate) architecture: &'a str,
    /// The factor of YaRN that the user asks for, whatever the keys say.
    pub(crate) rope_scale: Option<f32>,
    /// Goes before the names of the tensors that are handed out, as backends tell weights apart by name.
    label: &'static str,
    taken: RefCell<HashSet<String>>,
    read: RefCell<HashSet<String>>,
}

impl<'a> Source<'a> {
    pub(crate) fn new(file: &'a Gguf) -> Result<Self> {
        Self::of(file.metadata(), Tensors::File(file))
    }

    /// A file beside the model's, whose tensors may have the same names and other values.
    pub(crate) fn side(file: &'a Gguf) -> Result<Self> {
        Ok(Self { label: "mtp.", ..Self::new(file)? })
    }

    pub(crate) fn with_rope_scale(self, rope_scale: Option<f32>) -> Self {
        Self { rope_scale, ..self }
    }

    pub(crate) fn outline(metadata: &'a Metadata, choices: Choices<'a>) -> Result<Self> {
        Self::of(metadata, Tensors::Outline(choices, RefCell::default()))
    }

    fn of(metadata: &'a Metadata, tensors: Tensors<'a>) -> Result<Self> {
        let key = "general.architecture";
        let architecture = metadata.string(key)?;
        // Every message about the file prints it.
        if !(1..=64).contains(&architecture.len()) || architecture.contains(char::is_control) {
            return Err(metadata.error(key, format!("is {}, which is no name", Value::from(architecture))).into());
        }
        // Such weights have the usual names, shapes and types, and mean something else.
        if metadata.get(ROTATED).is_some() {
            return Err(metadata.error(ROTATED, "says that the weights are rotated, which is not implemented").into());
        }
        Ok(Self {
            metadata,
            tensors,
            architecture,
            rope_scale: None,
            label: "",
            taken: RefCell::default(),
            read: RefCell::default(),
        })
    }

    /// The tensors that an outline was asked for.
    pub(crate) fn described(self) -> Vec<Described> {
        match self.tensors {
            Tensors::File(_) => Vec::new(),
            Tensors::Outline(_, described) => described.into_inner(),
        }
    }

    fn file(&self) -> Option<&'a Gguf> {
        if let Tensors::File(file) = self.tensors { Some(file) } else { None }
    }

    fn stored_names(&self) -> impl Iterator<Item = &'a str> {
        self.file().into_iter().flat_map(Gguf::tensors).map(|tensor| &*tensor.name)
    }

    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error::File(match self.file() {
            Some(file) => format!("{}: {problem}", file.paths()[0].display()),
            None => problem.to_string(),
        })
    }

    /// Refuses a file that is not `sound`. An outline is never refused, as it is not run.
    pub(crate) fn check(&self, sound: bool, error: impl FnOnce() -> Error) -> Result<()> {
        if sound || self.file().is_none() { Ok(()) } else { Err(error()) }
    }

    /// The whole name of one of the architecture's own keys, which now counts as read.
    fn key(&self, key: &str) -> String {
        self.read.borrow_mut().insert(key.into());
        format!("{}.{key}", self.architecture)
    }

    /// An error about one of the architecture's own keys. `problem` continues its name.
    pub(crate) fn key_error(&self, key: &str, problem: impl Display) -> Error {
        self.metadata.error(&self.key(key), problem.to_string()).into()
    }

    /// One of the architecture's own keys, of whatever kind.
    pub(crate) fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&self.key(key))
    }

    /// The usual name of a key, or the `other` one if the file has only that.
    pub(crate) fn either_key<'k>(&self, usual: &'k str, other: &'k str) -> &'k str {
        if self.value(usual).is_none() && self.value(other).is_some() { other } else { usual }
    }

    /// Reads one of the architecture's own keys with a getter of [`Metadata`].
    pub(crate) fn get<T>(&self, key: &str, get: fn(&'a Metadata, &str) -> strata_gguf::Result<T>) -> Result<T> {
        Ok(get(self.metadata, &self.key(key))?)
    }

    /// Refuses the value of `key` unless it is `sound`; `rule` continues "but must be".
    pub(crate) fn require(&self, key: &str, value: impl Display, sound: bool, rule: impl Display) -> Result<()> {
        self.check(sound, || self.key_error(key, format_args!("is {value}, but must be {rule}")))
    }

    /// The refusal of `key`, with its value as the file has it. Text and lists are cut short.
    pub(crate) fn must_be(&self, key: &str, rule: impl Display) -> Error {
        let value = self.value(key).map_or("missing".into(), Value::to_string);
        self.key_error(key, format_args!("is {value}, but must be {rule}"))
    }

    /// As [`require`](Self::require), with the value as the file has it.
    pub(crate) fn require_stored(&self, key: &str, sound: bool, rule: impl Display) -> Result<()> {
        self.check(sound, || self.must_be(key, rule))
    }

    pub(crate) fn within(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let (size, least, most) = (self.get(key, Metadata::usize)?, range.start(), range.end());
        let rule = if least == most { least.to_string() } else { format!("from {least} to {most}") };
        self.require(key, size, range.contains(&size), rule)?;
        Ok(size)
    }

    /// Refuses any size but the one that is implemented, or that other keys imply.
    pub(crate) fn expect(&self, key: &str, size: usize) -> Result<usize> {
        self.within(key, size..=size)
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1..=MAX_SIZE)
    }

    /// Converters write 0 for a size that does not apply.
    pub(crate) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, Metadata::optional_usize)?.filter(|&size| size > 0).map(|_| self.size(key)).transpose()
    }

    /// Refuses a size that asks for `what`, which is not implemented.
    pub(crate) fn without(&self, key: &str, what: &str) -> Result<()> {
        let size = self.optional_size(key)?.unwrap_or(0);
        self.require(key, size, size == 0, format_args!("0: {what} are not implemented"))
    }

    pub(crate) fn number(&self, key: &str, range: RangeInclusive<f32>) -> Result<f32> {
        let (value, least, most) = (self.get(key, Metadata::f32)?, range.start(), range.end());
        self.require_stored(key, range.contains(&value), format_args!("from {least:?} to {most:?}"))?;
        Ok(value)
    }

    /// Converters write 0 for a number that does not apply.
    pub(crate) fn optional_number(&self, key: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        self.get(key, Metadata::optional_f32)?
            .filter(|&value| value != 0.0)
            .map(|_| self.number(key, range))
            .transpose()
    }

    /// The rows of a table that no key counts.
    pub(crate) fn rows(&self, name: &str) -> Option<usize> {
        match &self.tensors {
            Tensors::File(file) => file.tensor(name).map(Tensor::rows),
            Tensors::Outline(choices, _) => (choices.rows)(name),
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        match &self.tensors {
            Tensors::File(file) => file.tensor(name).is_some(),
            Tensors::Outline(choices, _) => (choices.has)(name),
        }
    }

    /// The usual name of a tensor, or the `other` one if the file has that.
    pub(crate) fn either(&self, usual: String, other: String) -> String {
        if self.file().is_some_and(|file| file.tensor(&other).is_some()) { other } else { usual }
    }

    pub(crate) fn has_block(&self, index: usize) -> bool {
        self.file().is_none() || self.stored_names().any(|name| block_of(name) == Some(index))
    }

    /// Takes a tensor of any type, and gives it `shape`. It is stored in one of the `forms`, of which converters write
    /// the first. Axes of size 1 do not count.
    fn take(&self, name: &str, forms: &[&[usize]], shape: &[usize]) -> Result<Tensor> {
        let is_new = self.taken.borrow_mut().insert(name.into());
        let file = match &self.tensors {
            Tensors::File(file) => file,
            Tensors::Outline(_, described) => {
                let axes = forms[0].iter().rposition(|&size| size != 1).map_or(1, |last| last + 1);
                described
                    .borrow_mut()
                    .extend(is_new.then(|| Described { name: name.into(), shape: forms[0][..axes].into() }));
                return Ok(TensorInfo::new(name, shape, WeightType::F32).into());
            }
        };
        let tensor = file.tensor(name).ok_or_else(|| {
            self.error(format_args!("tensor `{name}` is missing; the file is no whole {} model", self.architecture))
        })?;
        let (long, found) = (|size: &&usize| **size != 1, &tensor.shape);
        let fits = forms.iter().any(|form| form.iter().filter(long).eq(found.iter().filter(long)));
        if !fits || !shape[0].is_multiple_of(tensor.ty.block_len()) {
            return Err(
                self.error(format_args!("tensor `{name}` has the shape {found:?}, but the keys imply {shape:?}"))
            );
        }
        let mut tensor = tensor.clone();
        (tensor.name, tensor.shape) = (format!("{}{name}", self.label), shape.to_vec());
        Ok(tensor)
    }

    /// Weights that are stored in one of the `forms`, in `shape`.
    pub(crate) fn reshaped(&self, name: &str, forms: &[&[usize]], shape: &[usize]) -> Result<Tensor> {
        let tensor = self.take(name, forms, shape)?;
        let error = || self.error(format_args!("tensor `{name}` holds integers, where weights belong"));
        self.check(tensor.ty != WeightType::I32, error)?;
        Ok(tensor)
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.reshaped(name, &[shape], shape)
    }

    /// A table of ids.
    pub(crate) fn ids(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.take(name, &[shape], shape)?;
        let error = || self.error(format_args!("tensor `{name}` is {}, but a table of ids must be I32", tensor.ty));
        self.check(tensor.ty == WeightType::I32, error)?;
        Ok(tensor)
    }

    /// The values of a tensor that are constants of operations. A file of headers alone gives zeros.
    pub(crate) fn scalars<const N: usize>(&self, name: &str) -> Result<[f32; N]> {
        let values = self.tensor(name, &[N])?.to_f32();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(self.error(format_args!("tensor `{name}` holds {values:?}, but must be finite")));
        }
        Ok(values.try_into().expect("the shape was checked"))
    }

    /// As [`reshaped`](Self::reshaped), for weights that products read.
    pub(crate) fn reshaped_weights(&self, name: &str, forms: &[&[usize]], shape: &[usize]) -> Result<Tensor> {
        let (tensor, width, group) = (self.reshaped(name, forms, shape)?, shape[0], exact::GROUP);
        let error = || self.error(format_args!("tensor `{name}` is {width} wide; only multiples of {group} run"));
        self.check(width.is_multiple_of(group), error)?;
        Ok(tensor)
    }

    /// Weights that products read.
    pub(crate) fn weights(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.reshaped_weights(name, &[shape], shape)
    }

    pub(crate) fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        Ok(Matrix { affine: self.affine(name, &[rows])?, ..self.weights(name, &[columns, rows])?.into() })
    }

    /// The tensor beside some weights that has `suffix` in place of theirs, if there is one.
    pub(crate) fn beside(&self, weights: &str, suffix: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let name = format!("{}.{suffix}", weights.trim_end_matches(".weight"));
        let Some(tensor) = self.has(&name).then(|| self.tensor(&name, shape)).transpose()? else { return Ok(None) };
        let error = || self.error(format_args!("tensor `{name}` is {}, but must hold floats", tensor.ty));
        self.check(tensor.ty.is_float(), error)?;
        Ok(Some(tensor))
    }

    /// The scale and the bias of weights with these rows, and then experts if they have any.
    pub(crate) fn affine(&self, weights: &str, rows: &[usize]) -> Result<Affine> {
        let scale = self.beside(weights, "scale", &[rows[1..].iter().product()])?;
        Ok(Affine { scale, bias: self.beside(weights, "bias", rows)? })
    }

    /// Lets the tensors that `spare` names go unused.
    pub(crate) fn skip(&self, spare: impl Fn(&str) -> bool) {
        self.taken.borrow_mut().extend(self.stored_names().filter(|name| spare(name)).map(String::from));
    }

    /// Lets the tensors whose names start like one of these go unused.
    pub(crate) fn skip_starting(&self, starts: &[&str]) {
        self.skip(|name| starts.iter().any(|start| name.starts_with(start)));
    }

    /// The keys that are set, and that would matter to some architecture, but that this one has not read.
    pub(crate) fn unread_keys(&self) -> Vec<String> {
        let unread = TELLING_KEYS.into_iter().filter(|&key| !self.read.borrow().contains(key));
        let is_set = |key: &&str| self.value(key).is_some_and(|value| value.as_f32() != Some(0.0));
        unread.filter(is_set).map(|key| self.key(key)).collect()
    }

    /// Refuses a file with a tensor that the forward pass would leave out, such as a norm of its own.
    pub(crate) fn finish(&self) -> Result<()> {
        // These calibrate 4-bit activations, and no product here has those.
        self.skip(|name| name.ends_with(".input_scale"));
        let taken = self.taken.borrow();
        match self.stored_names().find(|&name| !taken.contains(name)) {
            None => Ok(()),
            Some(name) => Err(self.error(format_args!(
                "tensor `{name}` has no place in the {} architecture as it is implemented, and leaving it out would \
                 change the answers",
                self.architecture
            ))),
        }
    }
}

/// The block that a tensor belongs to.
pub fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
