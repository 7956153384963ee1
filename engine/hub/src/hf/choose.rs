//! Picking one model among the GGUF files of a repository.

/// What is taken when no label is given.
const USUAL_LABELS: [&str; 3] = ["q4_k_m", "q4_k_xl", "q8_0"];

/// How the names of draft models and of calibration data start.
const SIDE_FILES: [&str; 5] = ["mtp-", "dflash-", "dspark-", "eagle3-", "imatrix"];

/// The parts of `<prefix>-00002-of-00005.gguf`: the prefix, 2 and 5.
fn split_shard(path: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (prefix, number) = rest.rsplit_once('-').filter(|(_, number)| number.len() == 5 && count.len() == 5)?;
    Some((prefix, number.parse().ok()?, count.parse().ok().filter(|&count| count > 0)?))
}

/// The files that are a model or its first shard. Vision encoders, draft blocks and calibration data are not.
pub(crate) fn model_files<'a>(paths: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        let is_side_file = name.contains("mmproj") || SIDE_FILES.iter().any(|start| name.starts_with(start));
        name.ends_with(".gguf") && !is_side_file && split_shard(path).is_none_or(|(_, number, _)| number == 1)
    };
    paths.filter(is_model).collect()
}

/// Every file of the model that starts with `first`.
pub(super) fn shards(first: &str) -> Vec<String> {
    match split_shard(first) {
        Some((prefix, _, count)) => {
            (1..=count).map(|number| format!("{prefix}-{number:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![first.into()],
    }
}

/// The one model whose name ends in `label`, in either case.
pub(super) fn by_label<'a>(models: &[&'a str], label: Option<&str>) -> Option<&'a str> {
    let Some(label) = label.map(stem) else {
        return if let [only] = models {
            Some(only)
        } else {
            USUAL_LABELS.iter().find_map(|label| ending_in(models, label))
        };
    };
    // Publishers name their Q4_K files by the mix, of which M is the usual one.
    ending_in(models, &label).or_else(|| ending_in(models, &format!("{label}_m")))
}

/// The encoder of images whose name ends in `label`. Without one, the only encoder or that of 16 bits.
pub(super) fn mmproj<'a>(paths: impl Iterator<Item = &'a str>, label: &str) -> Result<&'a str, String> {
    let files: Vec<_> =
        paths.filter(|path| path.to_lowercase().contains("mmproj") && path.ends_with(".gguf")).collect();
    let found = match (label, &files[..]) {
        (_, []) => return Err("this holds no mmproj file".into()),
        ("", [only]) => Some(*only),
        ("", _) => ending_in(&files, "f16").or_else(|| ending_in(&files, "bf16")),
        _ => ending_in(&files, &stem(label)),
    };
    found.ok_or_else(|| format!("add `:` and the end of one of these names: {}", files.join(", ")))
}

fn stem(path: &str) -> String {
    split_shard(path).map_or(path, |(prefix, ..)| prefix).to_lowercase().trim_end_matches(".gguf").into()
}

fn ending_in<'a>(models: &[&'a str], label: &str) -> Option<&'a str> {
    let starts = models.iter().filter_map(|model| Some((*model, stem(model).strip_suffix(label)?.to_owned())));
    let mut found: Vec<_> = starts.filter(|(_, start)| !start.ends_with(char::is_alphanumeric)).collect();
    if found.len() > 1 {
        // Unsloth's `UD-Q4_K_M` answers to `Q4_K_M` only where there is no plain one.
        found.retain(|(_, start)| !start.ends_with("-ud-"));
    }
    if let [(only, _)] = found[..] { Some(only) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_picks_one_model() {
        let files = [
            "BF16/M-BF16-00001-of-00002.gguf",
            "BF16/M-BF16-00002-of-00002.gguf",
            "M-Q4_K_M.gguf",
            "M-UD-Q4_K_M.gguf",
            "M-UD-Q4_K_XL.gguf",
            "A.q8_0.gguf",
            "B.q8_0.gguf",
            "mmproj-F16.gguf",
            "README.md",
        ];
        let models = model_files(files.into_iter());
        for (label, expected) in [
            (None, Some(2)),
            (Some("bf16"), Some(0)),
            (Some("Q4_K"), Some(2)),
            (Some("ud-q4_k_m"), Some(3)),
            (Some("Q4_K_XL"), Some(4)),
            (Some("B.q8_0.gguf"), Some(6)),
            (Some("q8_0"), None),
            (Some("f16"), None),
        ] {
            assert_eq!(by_label(&models, label), expected.map(|index| files[index]), "{label:?}");
        }
        let encoders = || files.into_iter().chain(["mmproj-BF16.gguf"]);
        assert_eq!(mmproj(encoders(), ""), Ok("mmproj-F16.gguf"));
        assert_eq!(mmproj(encoders(), "BF16"), Ok("mmproj-BF16.gguf"));
        assert!(mmproj(encoders(), "q8_0").is_err());
        assert_eq!(crate::mmproj("hf:a/b@c:bf16"), "hf:a/b@c:mmproj:bf16");
        assert_eq!(shards(files[0]), files[..2]);
    }

    #[test]
    fn a_draft_is_never_taken_for_the_model() {
        for draft in ["mtp-M-Q8_0.gguf", "dflash-M-Q8_0.gguf", "drafts/DSpark-M-Q8_0.gguf", "eagle3-M-Q8_0.gguf"] {
            for model in ["M-Q8_0.gguf", "M-MXFP4.gguf"] {
                assert_eq!(by_label(&model_files([draft, model].into_iter()), None), Some(model), "{draft}");
            }
        }
    }
}
