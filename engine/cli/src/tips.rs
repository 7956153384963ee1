//! Tips for a command line that was written for another program.

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

/// llama.cpp's options, and what takes their place.
const FOREIGN: [(&[&str], &str); 9] = [
    (&["-c", "--ctx-size"], "the context is --max-context"),
    (&["-t"], "the number of threads is --threads"),
    (&["-np"], "the number of requests at once is --parallel"),
    (&["--n-predict"], "the most tokens to generate is -n in `strata run`, and max_tokens in a request"),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "the format of the KV cache is --kv"),
    (&["-hf", "--hf-repo"], "a model on Hugging Face is -m hf:owner/repo[:quant]"),
    (&["-fa", "--flash-attn", "--jinja"], "that is always on, so leave it out"),
    (
        &["-ngl", "--gpu-layers", "--n-gpu-layers"],
        "every layer runs on the GPU, and the experts that fit are kept there; see --device and --vram-budget-mib",
    ),
    (
        &["-ot", "--override-tensor", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"],
        "experts move between VRAM and RAM by their use; --expert-cache limits those in VRAM",
    ),
];

/// Adds a tip to the refusal of `arguments`, which start with the command, if one applies.
pub(crate) fn add(mut error: Error, arguments: &[String]) -> Error {
    if let Some(tip) = tip(&error, arguments) {
        if error.kind() != ErrorKind::UnknownArgument {
            // Clap reads `-ngl` as `-n gl` and `-hf` as `-h -f`, and shows tips only for what it does not know.
            return Error::raw(ErrorKind::UnknownArgument, format!("{tip}\n\nFor more information, try '--help'.\n"));
        }
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn tip(error: &Error, arguments: &[String]) -> Option<String> {
    let unknown = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let (command, unknown) = (arguments.first()?.as_str(), unknown.map(ToString::to_string));
    if let "import" | "inspect" = command {
        let flagged = matches!(unknown.as_deref(), Some("-m" | "--model"));
        return flagged.then(|| format!("the model takes no option here: strata {command} MODEL"));
    }
    let options = arguments.array_windows().filter(|[before, _]| before != "-p" && before != "--prompt");
    let foreign =
        options.map(|[_, argument]| argument).filter(|it| error.use_stderr() || *it == "-hf").find_map(|argument| {
            let name = argument.split('=').next()?;
            let (_, tip) = FOREIGN.iter().find(|(names, _)| names.contains(&name))?;
            Some(format!("{name} is an option of llama.cpp; here, {tip}"))
        });
    foreign.or(match (command, unknown.filter(|unknown| !unknown.starts_with('-'))) {
        ("run", Some(_)) => Some("give the model with -m, and the prompt in quotes with -p".into()),
        ("serve" | "--serve" | "plan", Some(_)) => Some("give the model with -m".into()),
        _ => None,
    })
}
