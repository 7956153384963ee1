//! Reads and checks the `tokenizer.ggml.*` keys.

use std::collections::BTreeSet;
use std::fmt::Display;

use strata_gguf::{Metadata, Result, Value};

use super::bpe::{self, Bpe};
use super::split::{Alphabet, Pre};
use super::spm::{self, Spm};
use super::strings::{Spellings, Strings};
use super::{Algorithm, Kind, Tokenizer};
use crate::Token;

/// Gemma 4 ends its calls by opening their result.
const GEMMA_RESULT: &str = "<|tool_response>";

/// Phi ends its reply with this. In Harmony it ends one of a reply's messages, and one of the next two ends the reply.
const MESSAGE_END: &str = "<|end|>";
const HARMONY_ENDS: [&str; 2] = ["<|return|>", "<|call|>"];

/// Files often name only one of their model's end tokens, so these end a generation wherever they exist.
const END_SPELLINGS: [&str; 22] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    MESSAGE_END,
    HARMONY_ENDS[0],
    HARMONY_ENDS[1],
    "[EOS]",
    "[EOT]",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    GEMMA_RESULT,
    "<｜end▁of▁sentence｜>",
    "[e~[",
    "<EOT>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|repo_name|>",
    "<|file_sep|>",
];

/// Markers that converters have been known to leave as ordinary tokens.
const CONTROL_SPELLINGS: [&str; 3] = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"];

impl Tokenizer {
    /// Loads the tokenizer that a GGUF file describes.
    #[doc(hidden)]
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let texts = metadata.strings("tokenizer.ggml.tokens")?;
        let count = texts.len();
        if count == 0 || Token::try_from(count).is_err() {
            return Err(metadata.error("tokenizer.ggml.tokens", format!("has {count} entries")));
        }
        let spellings = Spellings::new(&texts);
        if 2 * spellings.distinct() < count {
            let problem = format!("has {count} entries, but only {} that differ", spellings.distinct());
            return Err(metadata.error("tokenizer.ggml.tokens", problem));
        }
        let id = |name: &str| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            match metadata.optional_usize(&key)? {
                Some(token) if token >= count => {
                    Err(metadata.error(&key, format!("is {token}, but there are only {count} tokens")))
                }
                token => Ok(token.map(|token| token as Token)),
            }
        };
        let find = |spelling: &str| spellings.find(spelling.as_bytes());
        let (mut bos, mut eos) = (id("bos")?, id("eos")?);

        let (algorithm, usual_bos) = match model(metadata)? {
            model @ ("gpt2" | "gemma4") => {
                let name = match model {
                    "gpt2" => metadata.optional_string("tokenizer.ggml.pre")?.unwrap_or("default"),
                    _ => model,
                };
                let pre = Pre::named(name).ok_or_else(|| {
                    metadata.error(
                        "tokenizer.ggml.pre",
                        format!("is {}, a pre-tokenizer that is not supported", Value::from(name)),
                    )
                })?;
                let key = "tokenizer.ggml.metaspace.prepend_scheme";
                if let Some(scheme) = metadata.optional_string(key)?.filter(|&scheme| scheme != "never") {
                    let problem = format!("is {}, but only \"never\" is supported with BPE", Value::from(scheme));
                    return Err(metadata.error(key, problem));
                }
                let merges = metadata.strings("tokenizer.ggml.merges")?;
                let add_bos = pre.add_bos;
                let bpe = Bpe::new(pre, &merges, &spellings).map_err(|rank| {
                    metadata.error("tokenizer.ggml.merges", format!("has no pair of tokens at place {rank}"))
                })?;
                (Algorithm::Bpe(bpe), add_bos)
            }
            "llama" => {
                (bos, eos) = (bos.or(find("<s>")), eos.or(find("</s>")));
                let score = |score: f32| (!score.is_nan()).then_some(score);
                let spm = Spm {
                    scores: per_token(metadata, "tokenizer.ggml.scores", Metadata::optional_f32s, score, count, 0.0)?,
                    space_prefix: metadata.optional_bool("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
                    unknown: id("unknown")?.or(find("<unk>")),
                };
                (Algorithm::Spm(spm), true)
            }
            other => {
                let other = Value::from(other);
                let problem = format!("is {other}, but only \"gpt2\", \"gemma4\" and \"llama\" are supported");
                return Err(metadata.error("tokenizer.ggml.model", problem));
            }
        };

        let key = "tokenizer.ggml.token_type";
        let mut kinds = per_token(metadata, key, Metadata::optional_ints, Kind::from_gguf, count, Kind::Normal)?;
        if !kinds.contains(&Kind::Normal) {
            return Err(metadata.error(key, "marks no token as ordinary text"));
        }
        // In Gemma 4's vocabulary, `</s>` is the HTML tag.
        let is_end = |spelling: &&str| *spelling != "</s>" || find(GEMMA_RESULT).is_none();
        let mut ends: Vec<Token> = END_SPELLINGS.into_iter().filter(is_end).filter_map(find).collect();
        for token in ends.iter().copied().chain(CONTROL_SPELLINGS.into_iter().filter_map(find)) {
            kinds[token as usize] = Kind::Control;
        }
        ends.extend([eos, id("eot")?, id("eom")?].into_iter().flatten());
        if HARMONY_ENDS.into_iter().all(|spelling| find(spelling).is_some()) {
            ends.retain(|&token| Some(token) != find(MESSAGE_END));
        }
        ends.sort_unstable();
        ends.dedup();

        let alphabet = if let Algorithm::Bpe(bpe) = &algorithm { Some(bpe.alphabet()) } else { None };
        let mut pieces = Strings::default();
        let mut special_lengths = vec![Vec::new(); 256];
        for (text, kind) in texts.iter().zip(&kinds) {
            pieces.push(|bytes| match (kind, alphabet) {
                (Kind::Normal, Some(Alphabet::Bytes)) => bpe::unspell(text, bytes),
                (Kind::Normal, _) => spm::unspell(text, bytes),
                (Kind::Byte, _) => bytes.extend(spm::byte(text)),
                (Kind::Control | Kind::UserDefined, _) => bytes.extend_from_slice(text.as_bytes()),
                (Kind::Unused, _) => {}
            });
            if let (Kind::Control | Kind::UserDefined, Some(first)) = (kind, text.bytes().next()) {
                special_lengths[usize::from(first)].push(text.len());
            }
        }
        for lengths in &mut special_lengths {
            lengths.sort_unstable_by(|a, b| b.cmp(a));
            lengths.dedup();
        }
        let add_bos = metadata.optional_bool("tokenizer.ggml.add_bos_token")?.unwrap_or(usual_bos);
        // Some Gemma 4 files say that it needs none, and the model fails without it.
        let add_bos = add_bos || alphabet == Some(Alphabet::Characters);
        // As in llama.cpp, an id that names no token bans none.
        let suppressed = metadata.optional_ints("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        let known = suppressed.into_iter().filter(|token| (0..count as i64).contains(token));
        let suppressed = known.map(|token| token as Token).collect::<BTreeSet<_>>().into_iter().collect();
        Ok(Self { algorithm, spellings, pieces, kinds, special_lengths, bos, eos, ends, suppressed, add_bos })
    }
}

/// The kind of tokenizer. Ollama's files of Gemma 4 name it `llama`, which it is not.
fn model(metadata: &Metadata) -> Result<&str> {
    Ok(match (metadata.string("tokenizer.ggml.model")?, metadata.optional_string("general.architecture")?) {
        ("llama", Some("gemma4")) => "gemma4",
        (model, _) => model,
    })
}

impl Kind {
    fn from_gguf(code: i64) -> Option<Self> {
        Some(match code {
            1 => Self::Normal,
            2 | 3 => Self::Control,
            4 => Self::UserDefined,
            6 => Self::Byte,
            0 | 5 => Self::Unused,
            _ => return None,
        })
    }
}

/// An optional array with an entry for each token, all of which `convert` must accept.
fn per_token<Stored: Copy + Display, T: Clone>(
    metadata: &Metadata,
    key: &str,
    get: fn(&Metadata, &str) -> Result<Option<Vec<Stored>>>,
    convert: fn(Stored) -> Option<T>,
    count: usize,
    default: T,
) -> Result<Vec<T>> {
    let Some(values) = get(metadata, key)? else { return Ok(vec![default; count]) };
    if values.len() != count {
        return Err(metadata.error(key, format!("has {} entries for {count} tokens", values.len())));
    }
    let impossible = |token, value| metadata.error(key, format!("has the impossible value {value} for token {token}"));
    values
        .into_iter()
        .enumerate()
        .map(|(token, value)| convert(value).ok_or_else(|| impossible(token, value)))
        .collect()
}
