//! A file for each architecture, and the table that finds it by name.

mod deepseek2;
mod deepseek4;
mod gemma4;
mod glm4moe;
mod glm5_next;
mod gpt_oss;
mod granite;
mod lfm2moe;
mod llama;
mod minimax_m2;
mod nemotron_h;
mod qwen3;
mod qwen35;
mod qwen4exp;

use crate::Result;
use crate::builder::Builder;
use crate::passes::{Passes, WithMtp};
use crate::source::Source;

type Build = fn(&mut Builder, &Source, WithMtp<&Source>) -> Result<Passes>;

const ARCHITECTURES: [(&str, Build); 17] = [
    ("qwen35moe", qwen35::build),
    ("qwen35", qwen35::build),
    ("qwen4exp", qwen4exp::build),
    ("lfm2moe", |b, source, _| lfm2moe::build(b, source)),
    ("gemma4", |b, source, _| gemma4::build(b, source)),
    ("deepseek4", deepseek4::build),
    ("glm5-next", glm5_next::build),
    ("qwen3next", qwen35::build_next),
    ("qwen3moe", |b, source, _| qwen3::build(b, source)),
    ("qwen3", |b, source, _| qwen3::build(b, source)),
    ("glm4moe", glm4moe::build),
    ("minimax-m2", |b, source, _| minimax_m2::build(b, source)),
    ("gpt-oss", |b, source, _| gpt_oss::build(b, source)),
    ("deepseek2", deepseek2::build),
    ("nemotron_h_moe", |b, source, _| nemotron_h::build(b, source)),
    ("granitemoe", |b, source, _| granite::build(b, source)),
    ("llama", |b, source, _| llama::build(b, source)),
];

/// Runs the architecture that `source` names.
pub(crate) fn build(source: &Source, mtp: WithMtp<&Source>) -> Result<(Builder, Passes)> {
    let architecture = usual_name(source);
    let Some((_, build)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(source
            .error(format_args!("the architecture `{architecture}` is not supported; the known ones are {known}")));
    };
    if let WithMtp::From(side) = mtp
        && usual_name(side) != architecture
    {
        let (ours, theirs) = (source.architecture, side.architecture);
        return Err(side.error(format_args!("this is a {theirs} file, so it has no MTP block for a {ours} model")));
    }
    let mut builder = Builder::new(source)?;
    if let WithMtp::From(side) = mtp {
        let (key, width) = ("embedding_length", builder.width);
        let rule = format_args!("the model's {width}; give the MTP file that came with the model");
        side.require_stored(key, side.size(key)? == width, rule)?;
    }
    let passes = build(&mut builder, source, mtp)?;
    Ok((builder, passes))
}

fn usual_name<'a>(source: &Source<'a>) -> &'a str {
    if source.architecture == "glm5next" { "glm5-next" } else { source.architecture }
}
