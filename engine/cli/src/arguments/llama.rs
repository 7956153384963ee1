//! llama-server's options: those that mean one of ours, those that ask for what is done anyway, and the rest.

use super::{Given, find};
use clap::Command;
use std::ffi::OsString;

/// Names, and our option for them.
const SAME: [(&str, &str); 11] = [
    ("-c --ctx-size", "max-context"),
    ("-t", "threads"),
    ("-np", "parallel"),
    ("-s", "seed"),
    ("-mm", "mmproj"),
    ("-rea", "reasoning"),
    ("-cram --cache-ram", "park-mib"),
    ("--spec-draft-n-max", "mtp"),
    ("--spec-draft-p-min --draft-p-min", "spec-min-p"),
    ("-hf -hfr --hf-repo", "model"),
    ("-ngl --gpu-layers --n-gpu-layers", "device"),
];

/// Names of options that say what is done anyway if they have one of these values.
const ANYWAY: [(&str, &str); 5] = [
    ("-fa --flash-attn", "on auto true 1"),
    ("-fit --fit", "on"),
    ("--reasoning-format", "auto deepseek"),
    ("--spec-type", "draft-mtp"),
    ("-lm --load-mode", "auto"),
];

/// Switches that do.
const SWITCHES: &str = "--jinja -cb --cont-batching --metrics --no-webui --no-ui --no-context-shift --cache-prompt \
                        --no-warmup --no-slots --kv-offload -kvo --reasoning-preserve --prefill-assistant";

const KEYS: &str = "-ctk --cache-type-k";
const VALUES: &str = "-ctv --cache-type-v";

/// The types of keys and values, and our format for them.
const KV: [[&str; 3]; 5] = [
    ["f16", "f16", "f16"],
    ["q8_0", "q8_0", "q8_0"],
    ["q8_0", "q4_0", "k8v4"],
    ["q4_0", "q4_0", "q4_0"],
    ["f32", "f32", "f32"],
];

/// What to use in place of the others. A name that ends in `*` stands for all that start so.
const OTHERS: [(&str, &str); 28] = [
    (
        "-ngl --gpu-layers --n-gpu-layers",
        "every layer runs on the GPU, with the experts that fit; limit VRAM with --vram-budget-mib",
    ),
    (
        "-ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn --moe-cache-mib",
        "experts move between VRAM and RAM by their use; leave it out, or limit those in VRAM with --expert-cache",
    ),
    ("--moe-cache-cpu-share", "use --cpu-share"),
    ("-b --batch-size -ub --ubatch-size", "the batch fits the memory; leave it out, or set it with --prefill"),
    ("-tb --threads-batch", "--threads counts for prompts too"),
    ("-fa --flash-attn --no-jinja -nocb --no-cont-batching", "that is always on; leave it out"),
    (
        "-fit --fit -fitt --fit-target -fitc --fit-ctx",
        "the plan always fits the card; use --vram-reserve-mib or --max-context",
    ),
    ("-nkvo --no-kv-offload", "use --kv-resident"),
    (
        "-sm --split-mode -ts --tensor-split -mg --main-gpu --rpc",
        "name the GPUs, as in --device cuda:0,cuda:1; they share the model by layers, as the plan or --layers says",
    ),
    ("-dev --list-devices", "use --device, as in cuda:0,cuda:1; `strata doctor` shows what there is"),
    (
        "--mlock --mmap --no-mmap -lm --load-mode -lzm --lazy-mode",
        "weights are read into a budget of RAM; set it with --ram-gb",
    ),
    ("-hff --hf-file -mu --model-url", "use -m hf:owner/repo:quant, where the quant may be the end of a file's name"),
    ("-hft --hf-token", "set HF_TOKEN"),
    ("--offline", "set HF_HUB_OFFLINE=1"),
    ("-cl --cache-list", "use `strata cache list`"),
    ("-v --verbose -lv --verbosity --log-*", "the log goes to standard error; set STRATA_LOG to error, warn or info"),
    (
        "-md --model-draft -ngld -hfd --draft* --spec-*",
        "drafts come from the model's MTP block or the prompt; see --mtp and --spec",
    ),
    ("--rope-* --yarn-*", "use --rope-scale alone, which means YaRN over the context that the model was trained for"),
    ("--chat-template", "use --chat-template-file"),
    ("--reasoning-format --skip-chat-parsing", "reasoning and calls always come apart from the answer; leave it out"),
    ("--no-reasoning-preserve", "use --chat-template-kwargs '{\"preserve_reasoning\": false}'"),
    ("--slot-save-path", "use --park-dir"),
    (
        "--cache-reuse -ctxcp --ctx-checkpoints --swa-* -kvu --kv-unified -sps --keep",
        "prefixes are always reused; leave it out, or see --park-mib",
    ),
    ("--cors-origins", "use --cors-origin, once for each"),
    ("--api-key-file", "use --api-key or STRATA_API_KEY"),
    ("--ssl-*", "there is no TLS; put a proxy in front"),
    ("--grammar* -j -jf --json-schema* -l --logit-bias --ignore-eos --samplers -r", "give it in each request"),
    (
        "--dry-* --xtc-* --mirostat* --dynatemp-* --adaptive-* --typical* --top-n*",
        "there is no such sampler; use --temp, --top-k, --top-p, --min-p and the penalties",
    ),
];

/// Options that nothing takes the place of, and that are no slips for one of ours.
const LACKING: &str = "--lora* --control-vector* --embedding* --rerank* --pooling --context-shift \
                       --numa --prio* --poll* --cpu-mask* --cpu-range* --cpu-strict* --timeout --threads-http --slots \
                       --props --path --models-* --override-kv --mmproj-* --no-mmproj* --image-min-tokens";

fn names(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known.strip_suffix('*').map_or(known == name, |start| name.starts_with(start)))
}

fn look_up<'a>(table: &[(&str, &'a str)], name: &str) -> Option<&'a str> {
    table.iter().find(|(list, _)| names(list, name)).map(|(_, meaning)| *meaning)
}

fn advice(name: &str) -> Option<&'static str> {
    look_up(&OTHERS, name)
}

/// Our option for one of [`SAME`], or none if the value leaves the choice to the program.
fn same(long: &str, value: &str) -> Result<Option<Given>, ()> {
    Ok(match (long, value) {
        ("max-context", "0") | ("threads" | "parallel" | "park-mib" | "seed", "-1") => None,
        ("model", _) => Some(Given::new(long, format!("hf:{value}"))),
        ("device", "0") => Some(Given::new(long, "cpu")),
        ("device", "all" | "auto" | "-1") => None,
        ("device", _) => value.parse::<u32>().ok().filter(|&layers| layers >= 99).map(|_| None).ok_or(())?,
        _ => Some(Given::new(long, value)),
    })
}

/// The options that were given, and the words that are left for clap to judge. The error has every option that is
/// refused.
pub(super) fn translate(command: &Command, typed: &[OsString]) -> Result<(Vec<Given>, Vec<OsString>), String> {
    let (mut given, mut rest, mut refused, mut unknown) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut words, mut kv) = (typed.iter().peekable(), [None, None]);
    let is_value =
        |word: &&OsString| word.to_str().is_none_or(|word| !word.starts_with('-') || word.parse::<f64>().is_ok());
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        let (name, joined) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let name = &*name.replace('_', "-");
        if let Some(arg) = find(command, name) {
            let takes = arg.get_action().takes_values() && joined.is_none();
            let next = words.next_if(|word| takes && (arg.is_allow_hyphen_values_set() || is_value(word)));
            let value = joined.map(OsString::from).or(next.cloned());
            given.push(Given { long: arg.get_long().unwrap_or_default().to_owned(), value });
            continue;
        }
        // Clap also takes a short option with its number joined to it, as `-n5`.
        let is_joined = name.get(2..).is_some_and(|number| number.parse::<f64>().is_ok());
        if !name.starts_with('-') || ["-h", "--help", "--"].contains(&name) || is_joined {
            rest.push(word.clone());
            continue;
        }
        if names(SWITCHES, name) {
            continue;
        }
        let next = words.next_if(|word| joined.is_none() && is_value(word));
        let value = joined.map(String::from).or(next.map(|value| value.to_string_lossy().into()));
        let shown = [name].into_iter().chain(value.as_deref()).collect::<Vec<_>>().join(" ");
        let mut refuse = |advice: &str| refused.push(format!("{shown}: {advice}"));
        match (look_up(&SAME, name), look_up(&ANYWAY, name), value.as_deref()) {
            (Some(long), ..) if find(command, &format!("--{long}")).is_none() => {
                refuse("this command has no use for it")
            }
            (Some(long), _, Some(value)) => match same(long, value) {
                Ok(option) => given.extend(option),
                Err(()) => refuse(advice(name).unwrap_or_default()),
            },
            (Some(_), _, None) => refuse("it needs a value"),
            (_, Some(values), value) if value.is_none_or(|value| names(values, value)) => {}
            _ if names(KEYS, name) || names(VALUES, name) => kv[usize::from(names(VALUES, name))] = value.clone(),
            _ => match advice(name) {
                Some(advice) => refuse(advice),
                None => unknown.push((word, shown)),
            },
        }
    }
    if kv != [None, None] {
        let [keys, values] = kv.map(|ty| ty.map_or("f16".into(), |ty| ty.to_lowercase()));
        match KV.iter().find(|[k, v, _]| *k == keys && *v == values) {
            Some([.., format]) => given.push(Given::new("kv", format)),
            None => refused.push(format!(
                "-ctk {keys} -ctv {values}: give both as f16, q8_0, q4_0 or f32, or keys as q8_0 and values as q4_0; see --kv"
            )),
        }
    }
    // Clap suggests what a lone long option was meant to be. It would read `-ngld` as `-n gld`.
    if let ([(word, shown)], true) = (&unknown[..], refused.is_empty())
        && shown.starts_with("--")
        && !names(LACKING, shown.split(' ').next().unwrap_or_default())
    {
        return Ok((given, [(*word).clone()].into_iter().chain(rest).collect()));
    }
    refused.extend(unknown.iter().map(|(_, shown)| format!("{shown}: there is nothing like it; leave it out")));
    match refused.is_empty() {
        true => Ok((given, rest)),
        false => Err(format!("Strata does not take these options:\n  {}", refused.join("\n  "))),
    }
}
