//! `strata inspect`.

use crate::output::print;
use anyhow::Result;
use std::collections::BTreeMap;
use std::fmt::Write;
use strata_gguf::Tensor;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a first shard, a safetensors folder, `hf:owner/repo[:quant]` or `synth:preset`
    model: String,
    /// List every tensor too
    #[arg(long)]
    tensors: bool,
}

const VALUE_WIDTH: usize = 70;

/// One line of a file's own text, which may hold anything.
fn printable(text: &str) -> String {
    let mut line: String = text.chars().take(VALUE_WIDTH).map(|c| if c.is_control() { ' ' } else { c }).collect();
    line.extend(text.chars().nth(VALUE_WIDTH).map(|_| '…'));
    line
}

pub(crate) fn inspect(args: &Args) -> Result<()> {
    let file = strata_hub::headers(&args.model)?;
    let mut out = String::new();
    for (key, value) in file.metadata().iter() {
        writeln!(out, "{:<48} {}", printable(key), printable(&value.to_string()))?;
    }
    if args.tensors {
        writeln!(out)?;
        for tensor in file.tensors() {
            writeln!(out, "{:<48} {:<8} {:?}", printable(&tensor.name), tensor.ty, tensor.shape)?;
        }
    }
    let mut types = BTreeMap::<_, Vec<&Tensor>>::new();
    file.tensors().iter().for_each(|tensor| types.entry(tensor.ty).or_default().push(tensor));
    let experts = file.tensors().iter().filter(|tensor| tensor.name.contains("_exps.")).collect();
    let sums = [("routed experts", experts), ("total", file.tensors().iter().collect())];
    writeln!(out, "\n{:<16}{:>8}{:>18}{:>12}{:>8}", "type", "tensors", "weights", "MiB", "bits")?;
    for (name, tensors) in types.into_iter().map(|(ty, tensors)| (ty.name(), tensors)).chain(sums) {
        let weights: usize = tensors.iter().map(|tensor| tensor.rows() * tensor.columns()).sum();
        let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum::<usize>() as f64;
        if weights > 0 {
            let (mib, bits) = (bytes / f64::from(1 << 20), 8.0 * bytes / weights as f64);
            writeln!(out, "{name:<16}{:>8}{weights:>18}{mib:>12.1}{bits:>8.2}", tensors.len())?;
        }
    }
    Ok(print(out)?)
}
