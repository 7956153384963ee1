//! The header of one file: keys, then the tensor table. Nothing in it is trusted.

use crate::cursor::{Cursor, put_text};
use crate::tensor::MAX_DIMENSIONS;
use crate::{Metadata, TensorInfo, Value, WeightType};
use std::collections::HashSet;

const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 21;

// Far above any real file, and low enough that a damaged count cannot exhaust memory.
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 17;

pub(crate) struct Header {
    pub(crate) entries: Vec<(String, Value)>,
    /// Each tensor with its offset from the start of the file.
    pub(crate) tensors: Vec<(TensorInfo, usize)>,
}

/// Reads the header from the start of a file of `len` bytes, and checks that every tensor lies inside the file.
pub(crate) fn decode(file: &[u8], len: usize) -> Result<Header, String> {
    if !file.starts_with(MAGIC) {
        return Err(describe_other_file(file));
    }
    let mut cursor = Cursor::at(file, MAGIC.len());
    match cursor.u32()? {
        // Version 3 only added big-endian files.
        2 | VERSION => {}
        other if other.swap_bytes() == VERSION => return Err("big-endian GGUF files are not supported".into()),
        other => return Err(format!("GGUF version {other} is not supported; versions 2 and 3 are")),
    }
    let (tensor_count, key_count) = (cursor.u64()?, cursor.u64()?);
    if tensor_count > MAX_TENSORS || key_count > MAX_KEYS {
        return Err(format!("the header is damaged: it claims {tensor_count} tensors and {key_count} keys"));
    }

    let (mut entries, mut keys) = (Vec::new(), HashSet::new());
    for _ in 0..key_count {
        let key = cursor.name()?;
        if !keys.insert(key) {
            return Err(format!("metadata key `{key}` appears twice"));
        }
        let value = Value::decode(&mut cursor).map_err(|problem| format!("{problem} (at key `{key}`)"))?;
        entries.push((key.to_owned(), value));
    }
    let alignment = alignment(entries.iter().find(|(key, _)| key == "general.alignment").map(|(_, value)| value))?;

    let table = (0..tensor_count).map(|_| decode_tensor(&mut cursor)).collect::<Result<Vec<_>, _>>()?;
    let tensors = locate(table, cursor.position.next_multiple_of(alignment), alignment, len)?;
    Ok(Header { entries, tensors })
}

fn decode_tensor(cursor: &mut Cursor) -> Result<(TensorInfo, u64), String> {
    let name = cursor.name()?;
    let dimensions = cursor.u32()? as usize;
    if dimensions > MAX_DIMENSIONS {
        return Err(format!("tensor `{name}` has {dimensions} dimensions; the most is {MAX_DIMENSIONS}"));
    }
    let mut shape = vec![1; dimensions.max(1)];
    for size in &mut shape[..dimensions] {
        *size = cursor.u64()?.try_into().map_err(|_| format!("tensor `{name}` is too large for this machine"))?;
    }
    let ty = WeightType::from_id(cursor.u32()?).map_err(|problem| format!("tensor `{name}` has {problem}"))?;
    let info = TensorInfo::new(name, shape, ty);
    info.check()?;
    Ok((info, cursor.u64()?))
}

/// Turns offsets within the data section into offsets within the file.
fn locate(
    table: Vec<(TensorInfo, u64)>,
    data_start: usize,
    alignment: usize,
    file_len: usize,
) -> Result<Vec<(TensorInfo, usize)>, String> {
    let mut by_offset: Vec<_> = table.iter().collect();
    by_offset.sort_by_key(|(_, offset)| *offset);
    let mut end = 0;
    for (info, offset) in by_offset {
        let start = data_start as u128 + u128::from(*offset);
        if !offset.is_multiple_of(alignment as u64) {
            return Err(format!("tensor `{}` has offset {offset}, which is not a multiple of {alignment}", info.name));
        }
        if start < end {
            return Err(format!("tensor `{}` at offset {offset} overlaps the tensor before it", info.name));
        }
        end = start + info.bytes() as u128;
    }
    if end > file_len as u128 {
        return Err(format!(
            "the file is cut short: it has {file_len} bytes, its tensors need {end}; download it again"
        ));
    }
    Ok(table.into_iter().map(|(info, offset)| (info, data_start + offset as usize)).collect())
}

/// A header padded to the start of the data, each tensor's offset in the file, and the file's length.
pub(crate) fn encode(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<(Vec<u8>, Vec<u64>, u64), String> {
    let alignment = alignment(metadata.get("general.alignment"))?;
    let mut out = MAGIC.to_vec();
    out.extend(VERSION.to_le_bytes());
    out.extend((tensors.len() as u64).to_le_bytes());
    out.extend((metadata.iter().len() as u64).to_le_bytes());
    for (key, value) in metadata.iter() {
        put_text(&mut out, key);
        value.encode(&mut out);
    }
    let (mut offsets, mut next) = (Vec::new(), 0u64);
    for info in tensors {
        info.check()?;
        put_text(&mut out, &info.name);
        out.extend((info.shape.len() as u32).to_le_bytes());
        out.extend(info.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
        out.extend(info.ty.id().to_le_bytes());
        out.extend(next.to_le_bytes());
        offsets.push(next);
        next += info.bytes().next_multiple_of(alignment) as u64;
    }
    out.resize(out.len().next_multiple_of(alignment), 0);
    let start = out.len() as u64;
    Ok((out, offsets.into_iter().map(|offset| start + offset).collect(), start + next))
}

fn alignment(value: Option<&Value>) -> Result<usize, String> {
    let Some(value) = value else { return Ok(DEFAULT_ALIGNMENT) };
    let bytes = value.as_int().and_then(|bytes| usize::try_from(bytes).ok());
    bytes
        .filter(|bytes| bytes.is_power_of_two() && (8..=MAX_ALIGNMENT).contains(bytes))
        .ok_or_else(|| format!("general.alignment is {value}, but must be a power of two from 8 to {MAX_ALIGNMENT}"))
}

/// Names the things that failed downloads leave behind.
fn describe_other_file(file: &[u8]) -> String {
    let start = String::from_utf8_lossy(&file[..file.len().min(512)]).to_lowercase();
    let start = start.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let problem = if file.is_empty() {
        "the file is empty; download it again"
    } else if MAGIC.starts_with(file) {
        "the file is cut short inside its header; download it again"
    } else if start.starts_with("version https://git-lfs") {
        "this is a Git LFS pointer, not the model; run `git lfs pull`, or download the file itself"
    } else if start.starts_with('<') && ["<!doctype", "<html", "<head", "<body"].iter().any(|tag| start.contains(tag)) {
        "this is an HTML page, not a model; download the file itself (on Hugging Face, /resolve/ in place of /blob/)"
    } else if file.get(4..10) == Some(b"\0\0\0\0{\"") {
        "this is a safetensors file, not GGUF; give the folder that holds it and its config.json"
    } else if start.starts_with("{\"") || start.starts_with("<?xml") {
        "this is JSON or XML text, perhaps a server's error, not a model; read it, and download the file again"
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| file.starts_with(*magic)) {
        "this is the GGML format that came before GGUF; find a GGUF of the model"
    } else if file.starts_with(b"PK\x03\x04") {
        "this is a ZIP archive or a PyTorch checkpoint, not GGUF; find a GGUF or safetensors form of the model"
    } else if file.iter().take(512).all(|&byte| byte == 0) {
        "the file starts with zeros, as an unfinished download does; download it again"
    } else {
        return format!("this is not a GGUF file: it starts with \"{}\"", file[..file.len().min(8)].escape_ascii());
    };
    problem.into()
}
