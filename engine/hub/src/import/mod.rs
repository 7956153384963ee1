//! Making a GGUF file from a Hugging Face checkpoint, or from another GGUF file.

mod checkpoint;
mod config;
mod json;
mod tensors;
mod tokenizer;

pub(crate) use checkpoint::{INDEX_FILE, weight_files};

use crate::blueprint::{Blueprint, Fill, fitting_type, set_file_type};
use crate::part::{Part, Role, stem};
use crate::{Error, Hub, Result, names};
use checkpoint::Checkpoint;
use config::Config;
use std::path::Path;
use strata_gguf::WeightType::{self, *};
use strata_gguf::{Gguf, Metadata, TensorInfo, dequantize, quantize};
use strata_models::Choices;
use strata_system::MappedFile;

/// Part of every cached file's name. Raise it whenever the bytes of an import change.
const VERSION: u32 = 1;
const DEFAULT_QUANT: WeightType = Q8_0;

/// The files beside the weights that an import reads.
pub(crate) const SIDE_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
];

/// Imports the checkpoint in `folder`.
pub(crate) fn folder(folder: &Path, title: &str, quant: Option<WeightType>, out: &Path) -> Result<()> {
    let quant = check_quant(quant.unwrap_or(DEFAULT_QUANT))?;
    let (config, text_keys) = describe(folder)?;
    let checkpoint = Checkpoint::open(folder)?;
    let tied = config.tied && !checkpoint.has("lm_head.weight");
    let mut metadata = config.metadata(title, config.delta_net.is_some() && checkpoint.has("mtp.fc.weight"));
    let has = |name: &str| match stem(name) {
        "output" => !tied,
        "rope_freqs" => config.rope_divisors.is_some(),
        other => other == "nextn.shared_head_norm",
    };
    let outline = strata_models::outline(&metadata, Choices { has: &has, rows: &|_| Some(config.vocabulary) });
    let outline = outline.map_err(|error| Error::input(folder.join("config.json").display(), error))?;
    let mut parts: Vec<_> = outline.into_iter().map(|tensor| Part::new(tensor, config.has_experts)).collect();
    parts.sort_by_key(tensors::place);

    set_file_type(&mut metadata, quant);
    for (key, value) in text_keys.iter() {
        metadata.set(key, value.clone());
    }
    let mut tensors = Vec::new();
    for part in parts {
        let is_sensitive = matches!(part.role, Role::Head | Role::DraftIn) || tied && part.role == Role::Embedding;
        let ty = if part.role.is_matrix() { matrix_type(quant, part.shape[0], is_sensitive) } else { F32 };
        let info = TensorInfo::new(&part.name, part.shape.clone(), ty);
        let fill = match config.rope_divisors.clone().filter(|_| part.role == Role::RopeDivisors) {
            Some(divisors) => {
                converted(folder, &info, move |_, values| values.copy_from_slice(&divisors[..values.len()]))
            }
            None => converted(folder, &info, tensors::reader(&checkpoint, &config, &part)?),
        };
        tensors.push((info, fill));
    }
    checkpoint.check_all_taken()?;
    Blueprint { metadata, tensors }.write(out, checkpoint.files())
}

/// Reads all but the weights, so that a model which cannot be imported is refused before they are downloaded.
pub(crate) fn check_side_files(folder: &Path) -> Result<()> {
    describe(folder).map(drop)
}

fn describe(folder: &Path) -> Result<(Config, Metadata)> {
    let config = Config::read(folder)?;
    let text_keys = tokenizer::read(folder, config.vocabulary)?;
    Ok((config, text_keys))
}

/// Copies a GGUF model into one file, converting its matrices if `quant` is given.
pub(crate) fn gguf(model: &Gguf, quant: Option<WeightType>, out: &Path) -> Result<()> {
    const KEPT: [&str; 9] =
        ["norm", "conv", "ffn_gate_inp", "ssm_alpha", "ssm_beta", "rope_freqs", "indexer", "_ape", "_fn."];
    let mut metadata = model.metadata().clone();
    if let Some(quant) = quant {
        set_file_type(&mut metadata, check_quant(quant)?);
    }
    let head = if model.tensor("output.weight").is_some() { "output.weight" } else { "token_embd.weight" };
    let tensors = model.tensors().iter().map(|tensor| {
        let (mut info, name) = (tensor.info(), &tensor.name);
        let is_weights = tensor.ty != I32 && name.ends_with(".weight");
        let is_matrix = is_weights && tensor.rows() > 1 && !KEPT.iter().any(|kept| name.contains(kept));
        if let Some(quant) = quant.filter(|_| is_matrix) {
            info.ty = matrix_type(quant, tensor.columns(), name == head || name.contains("eh_proj"));
        }
        let row_bytes = tensor.ty.row_bytes(tensor.columns());
        let rows_from = move |first: usize| &tensor.data()[first * row_bytes..];
        let fill: Fill = if info.ty == tensor.ty {
            Box::new(move |rows, bytes| {
                bytes.copy_from_slice(&rows_from(rows.start)[..bytes.len()]);
                Ok(())
            })
        } else {
            let read = move |row, values: &mut [f32]| dequantize(tensor.ty, &rows_from(row)[..row_bytes], values);
            converted(tensor.location().0, &info, read)
        };
        (info, fill)
    });
    Blueprint { metadata, tensors: tensors.collect() }.write(out, model.files())
}

/// Stores each row that `read` gives in the type of `info`.
fn converted<'a>(origin: &'a Path, info: &TensorInfo, read: impl Fn(usize, &mut [f32]) + Sync + 'a) -> Fill<'a> {
    const F16_MAX: f32 = 65504.0;
    let (name, columns, ty) = (info.name.clone(), info.shape[0], info.ty);
    // Block scales are f16 too.
    let limit = if matches!(ty, F32 | BF16) { f32::MAX } else { F16_MAX };
    Box::new(move |rows, bytes| {
        let mut values = vec![0.0; columns];
        for (row, bytes) in rows.zip(bytes.chunks_exact_mut(ty.row_bytes(columns))) {
            read(row, &mut values);
            if let Some(value) = values.iter().find(|value| !(-limit..=limit).contains(*value)) {
                let problem =
                    format!("row {row} of `{name}` holds {value}, which is no weight for {ty}; is it damaged?");
                return Err(Error::input(origin.display(), problem));
            }
            quantize(ty, &values, bytes);
        }
        Ok(())
    })
}

/// The type of a matrix with rows of `columns` values: `quant` if its blocks fit, or else one that is no coarser.
///
/// The errors of a head go straight into the logits, so a sensitive matrix keeps at least six bits.
fn matrix_type(quant: WeightType, columns: usize, is_sensitive: bool) -> WeightType {
    let wanted = if is_sensitive && quant.row_bytes(256) < Q6_K.row_bytes(256) { Q6_K } else { quant };
    fitting_type(wanted, columns)
}

fn check_quant(quant: WeightType) -> Result<WeightType> {
    if quant.can_quantize() {
        return Ok(quant);
    }
    let known = WeightType::ALL.iter().filter(|ty| ty.can_quantize()).map(|ty| ty.name().to_lowercase());
    let known = known.collect::<Vec<_>>().join(", ");
    Err(Error::input(quant, format!("this type can be read but not written; use a published GGUF, or one of {known}")))
}

/// The type that the `:quant` of `model` names for an import.
pub(crate) fn parse_quant(model: &str, label: Option<&str>) -> Result<Option<WeightType>> {
    label.map(|label| check_quant(label.parse().map_err(|error| Error::input(model, error))?)).transpose()
}

/// The name in the cache of an import. `state` is a commit or a [`fingerprint`].
pub(crate) fn cache_name(title: &str, state: &str, quant: Option<WeightType>) -> String {
    let title: String = title.chars().take(120).map(|c| if names::is_name_char(c) { c } else { '-' }).collect();
    format!("{title}-{state:.12}-{}-v{VERSION}", quant.unwrap_or(DEFAULT_QUANT).name().to_lowercase())
}

/// Whether a name in the cache is that of an import from this repository.
pub(crate) fn is_import_of(name: &str, id: &str) -> bool {
    let rest = name.strip_prefix(&format!("{}-", id.replace('/', "-"))).unwrap_or_default();
    matches!(rest.split('-').collect::<Vec<_>>()[..], [commit, _quant, _version] if names::is_hash(commit, 12))
}

pub(crate) fn folder_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    folder.file_name().unwrap_or("model".as_ref()).to_string_lossy().into()
}

/// Changes when the bytes of a file that an import reads do.
pub(crate) fn fingerprint(hub: &Hub, folder: &Path) -> Result<String> {
    let mut state = String::new();
    for name in names::file_names(folder)? {
        let path = folder.join(&name);
        if (name.ends_with(".safetensors") || SIDE_FILES.contains(&name.as_str())) && path.is_file() {
            state += &format!("{name} {} ", hub.digest(&MappedFile::open(&path).map_err(Error::io("read", &path))?)?);
        }
    }
    Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(state.as_bytes())))
}
