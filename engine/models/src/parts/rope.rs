//! Rotary positions, from a file's keys.

use crate::source::{FACTORS, Source};
use crate::{Error, Result};
use std::f64::consts::TAU;
use std::ops::RangeInclusive;
use strata_gguf::{Metadata, Tensor};
use strata_ops::{Norm, Pairing, Rope};

const SCALING: &str = "rope.scaling.type";
pub(crate) const LINEAR_SCALING: [&str; 2] = ["none", "linear"];
pub(crate) const ANY_SCALING: [&str; 3] = ["none", "linear", "yarn"];
pub(crate) const SECTIONS: &str = "rope.dimension_sections";
pub(crate) const DIVISORS: &str = "rope_freqs.weight";
pub(crate) const BASES: RangeInclusive<f32> = 2.0..=1e12;

/// Positions that turn nothing.
pub(crate) const NONE: Rope = Rope { pairing: Pairing::Adjacent, offset: 0, frequencies: Vec::new(), positions: None };

/// How many pairs turn in a head, of whose values `key` counts those that do.
pub(crate) fn pairs(source: &Source, key: &str, head: usize) -> Result<usize> {
    let turned = if source.value(key).is_some() { source.size(key)? } else { head };
    source.require(
        key,
        turned,
        turned <= head && turned.is_multiple_of(2),
        format_args!("even, and at most {head}"),
    )?;
    Ok(turned / 2)
}

pub(crate) fn base(source: &Source, key: &str) -> Result<f64> {
    Ok(if source.value(key).is_some() { source.number(key, BASES)?.into() } else { 1e4 })
}

/// The frequencies with no scaling.
pub(crate) fn plain(base: f64, pairs: usize) -> Vec<f64> {
    (0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)).collect()
}

/// How many pairs turn by each of the three axes of an image's positions. All three are the same for text.
pub(crate) fn sections(source: &Source) -> Result<Option<[usize; 3]>> {
    match source.get(SECTIONS, Metadata::optional_ints)?.as_deref() {
        None => Ok(None),
        // A fourth section would not turn at all.
        Some(&[time @ 0..=256, row @ 0..=256, column @ 0..=256, ref rest @ ..]) if matches!(rest, [] | [0]) => {
            Ok(Some([time, row, column].map(|pairs| pairs as usize)))
        }
        Some(_) => Err(source.must_be(SECTIONS, "three counts of pairs, and then 0")),
    }
}

/// The factor of an architecture that has no scaling but the linear one.
pub(crate) fn linear_stretch(source: &Source) -> Result<f64> {
    Ok(scaling(source, &LINEAR_SCALING)?.1)
}

/// Refuses a tensor of [`DIVISORS`] that would give an angle with no value.
pub(crate) fn check_divisors(divisors: &Tensor) -> Result<()> {
    match divisors.to_f32().into_iter().find(|divisor| !(*FACTORS.start()..).contains(divisor)) {
        None => Ok(()),
        Some(divisor) => Err(Error::File(format!(
            "{}: tensor `{DIVISORS}` holds {divisor:?}, but must be positive",
            divisors.location().0.display()
        ))),
    }
}

/// The model's usual positions: scaled in one of the `known` ways, and divided by `rope_freqs` if it has them.
///
/// If YaRN is among those, the scores need its [`gain`].
pub(crate) fn read(source: &Source, pairing: Pairing, head: usize, known: &[&str]) -> Result<Rope> {
    let pairs = pairs(source, "rope.dimension_count", head)?;
    sections(source)?;
    let base = base(source, "rope.freq_base")?;
    let scaled = match scaling(source, known)? {
        ("yarn", _) => with_yarn(source, base, pairs)?,
        (_, stretch) => plain(base, pairs).iter().map(|plain| plain / stretch).collect(),
    };
    let divisors = if source.has(DIVISORS) { source.tensor(DIVISORS, &[pairs])?.to_f32() } else { vec![1.0; pairs] };
    let frequencies = scaled.iter().zip(divisors).map(|(scaled, divisor)| scaled / f64::from(divisor)).collect();
    Ok(Rope { pairing, offset: 0, frequencies, positions: None })
}

/// YaRN lengthens the values that turn, in queries and keys alike. This is both factors in one, if the model has them.
pub(crate) fn gain(source: &Source) -> Result<Option<f32>> {
    let (kind, stretch) = scaling(source, &ANY_SCALING)?;
    Ok((kind == "yarn" && stretch >= 1.0).then(|| (1.0 + 0.1 * stretch.ln()).powi(2) as f32))
}

/// What DeepSeek-V2's relatives multiply all scores by, in place of the [`gain`].
pub(crate) fn score_gain(source: &Source) -> Result<f32> {
    let ((kind, stretch), key) = (scaling(source, &ANY_SCALING)?, "rope.scaling.yarn_log_multiplier");
    let multiplier = source.optional_number(key, FACTORS)?;
    let sound = stretch == 1.0 || (kind == "yarn" && stretch > 1.0 && multiplier.is_some());
    source.require_stored(key, sound, "given: this architecture is stretched only by YaRN, and only with that key")?;
    Ok((1.0 + f64::from(multiplier.unwrap_or(0.0)) * stretch.ln()).powi(2) as f32)
}

/// A norm of queries that also applies the [`gain`].
pub(crate) fn with_gain(source: &Source, rope: &Rope, norm: Norm) -> Result<Norm> {
    let (Some(gain), Some(weight)) = (gain(source)?, &norm.weight) else { return Ok(norm) };
    let mut values = weight.to_f32();
    values.iter_mut().skip(rope.offset).take(2 * rope.frequencies.len()).for_each(|value| *value *= gain);
    Ok(Norm { weight: Some(Tensor::vector(&weight.name, &values)), ..norm })
}

/// The frequencies of a model that may be scaled by YaRN (Peng et al., 2023), and that leaves out its gain.
///
/// Pairs that turn often within the original context keep their frequency, and slow ones are stretched in full.
pub(crate) fn with_yarn(source: &Source, base: f64, pairs: usize) -> Result<Vec<f64>> {
    let (kind, stretch) = scaling(source, &ANY_SCALING)?;
    let original = trained_context(source)? as f64;
    let pair_with = |key, turns| -> Result<f64> {
        let turns = f64::from(source.optional_number(key, FACTORS)?.unwrap_or(turns));
        Ok(pairs as f64 * (original / (turns * TAU)).ln() / base.ln())
    };
    let (fast, slow) =
        (pair_with("rope.scaling.yarn_beta_fast", 32.0)?, pair_with("rope.scaling.yarn_beta_slow", 1.0)?);
    let is_whole = source.get("rope.scaling.yarn_truncate", Metadata::optional_bool)?.unwrap_or(true);
    let (fast, slow) = if is_whole { (fast.floor(), slow.ceil()) } else { (fast, slow) };
    let (fast, slow) = (fast.max(0.0), slow.min((2 * pairs - 1) as f64));
    let stretched = |pair: usize| match kind {
        "yarn" => ((pair as f64 - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0),
        _ => 1.0,
    };
    let scaled = |(pair, plain): (usize, f64)| plain * (1.0 - stretched(pair) + stretched(pair) / stretch);
    Ok(plain(base, pairs).into_iter().enumerate().map(scaled).collect())
}

/// The context that the model has with no scaling.
pub(crate) fn trained_context(source: &Source) -> Result<usize> {
    source.optional_size("rope.scaling.original_context_length")?.map_or_else(|| source.size("context_length"), Ok)
}

/// Which of the `known` kinds of scaling the file has, and its factor.
fn scaling<'a>(source: &Source<'a>, known: &[&str]) -> Result<(&'a str, f64)> {
    let kind = source.get(SCALING, Metadata::optional_string)?.unwrap_or("linear");
    let rule = format!("{}: no other scaling is implemented for this architecture", known.join(" or "));
    source.require_stored(SCALING, known.contains(&kind), rule)?;
    let gain = source.optional_number("rope.scaling.attn_factor", FACTORS)?.unwrap_or(1.0);
    source.require("rope.scaling.attn_factor", gain, gain == 1.0, "1: no other factor is implemented")?;
    let factor = source
        .optional_number("rope.scaling.factor", FACTORS)?
        .or(source.optional_number("rope.scale_linear", FACTORS)?);
    match source.rope_scale {
        None => Ok((kind, factor.filter(|_| kind != "none").unwrap_or(1.0).into())),
        Some(scale) if known.contains(&"yarn") => Ok(("yarn", scale.into())),
        Some(_) => Err(Error::Refused(format!(
            "--rope-scale cannot be used: the {} architecture has no YaRN here; llama, granitemoe, gpt-oss, DeepSeek's and the Qwen families do",
            source.architecture
        ))),
    }
}
