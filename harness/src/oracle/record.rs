//! Records references from llama.cpp: its answers on a file, and its truth on the same weights expanded to F32.

use super::reference::References;
use crate::console::say;
use crate::error::refuse;
use crate::executor::child::Child;
use crate::executor::llama::{self, LlamaServer};
use crate::experiment::{Against, Arm, Experiment, Kind, Oracle};
use crate::host::{files, hash, machine};
use crate::model::{self, Model};
use crate::progress::Progress;
use crate::version;
use crate::workload::Library;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use strata_gguf::{Gguf, Tensor, TensorInfo, WeightType, Writer};
use strata_oracles::recording::{Case, Recorded, Reference, Row};
use strata_text::Token;

/// The tokens after each prompt, unless the manifest says. Under 300 positions in all, quantiles mean little.
pub const NEW_TOKENS: usize = 100;

/// The log-probabilities asked for at each position. They must reach the few that the other run likes best.
const ASKED: usize = 64;

/// llama.cpp rotates a quantized cache unless told not to, and our q8_0 is not rotated.
const NO_ROTATION: (&str, &str) = ("LLAMA_ATTN_ROT_DISABLE", "1");

/// Flash attention rounds to f16, whatever the cache holds.
const NO_ROUNDING: &str = "-fa off -ctk f32 -ctv f32";

const EXPAND: &str = "--allow-requantize --pure --output-tensor-type f32 --token-embedding-type f32";

/// One reference to record.
struct Wanted<'a> {
    arm: &'a Arm,
    oracle: &'a Oracle,
    model: &'a Model,
    file: String,
}

/// The name of an arm's model, without the folder.
fn short_name(arm: &Arm) -> &str {
    arm.model.trim_end_matches(['/', '\\']).rsplit(['/', '\\']).next().unwrap_or_default()
}

/// Records what the experiment's oracles ask for and the folder lacks; with `force`, all of it.
pub fn record(experiment: &Experiment, server: &Path, force: bool) -> Result<()> {
    let (program, build) = llama::locate(&server.to_string_lossy(), Path::new(""))?;
    let mut checks: Vec<_> = experiment.checks.iter().filter(|check| check.against == Against::Recording).collect();
    checks.sort_by_key(|check| experiment.oracles[check.oracle].kind != Kind::Reference);
    let mut asked: Vec<(&Arm, &Oracle)> = Vec::new();
    for (arm, check) in checks.iter().filter_map(|check| Some((experiment.arm(&check.arm)?, check))) {
        let is_new = !asked.iter().any(|(other, _)| (&other.model, other.kv()) == (&arm.model, arm.kv()));
        if is_new && !arm.is_stretched() && ["f16", "f32", "q8_0"].contains(&arm.kv()) {
            asked.push((arm, &experiment.oracles[check.oracle]));
        }
    }
    if asked.is_empty() {
        refuse!("nothing to record: no reference or exact oracle covers an arm with f16, f32 or q8_0 KV");
    }
    asked.sort_by_key(|(arm, _)| &arm.model);
    let models = model::open_all(experiment, &asked.iter().map(|(arm, _)| arm.name.clone()).collect::<Vec<_>>())?;
    let (known, mut wanted) = (References::read(&experiment.references)?, Vec::new());
    for (arm, oracle) in asked {
        let model = &models[&arm.model];
        let file = match known.find(model, arm.kv())? {
            Some((file, _)) if !force => {
                say!("{file} is there already; --force records it again");
                continue;
            }
            Some((file, _)) => file.clone(),
            None => format!("{}.{}.json", files::slug(short_name(arm)), arm.kv()),
        };
        wanted.push(Wanted { arm, oracle, model, file });
    }
    let (log, progress) = (tempfile::NamedTempFile::new()?, Progress::new());
    progress.expect(wanted.iter().map(|it| 2 * it.oracle.prompts * it.oracle.new_tokens).sum());
    let recorder = Recorder { experiment, program, version: build.version, log: log.path(), progress };
    for alike in wanted.chunk_by(|a, b| a.arm.model == b.arm.model) {
        // The expanded weights may be far larger than a temporary folder in RAM.
        std::fs::create_dir_all(files::cache())?;
        let folder = tempfile::Builder::new().prefix("expanded-").tempdir_in(files::cache())?;
        let expanded = recorder.expand(&alike[0], folder.path())?;
        for wanted in alike {
            let reference =
                recorder.record(wanted, &expanded).with_context(|| format!("cannot record {}", wanted.file))?;
            let path = experiment.references.join(&wanted.file);
            files::write(&path, files::json(&reference)?)?;
            recorder.progress.suspend(|| say!("recorded {}", path.display()));
        }
    }
    Ok(())
}

struct Recorder<'a> {
    experiment: &'a Experiment,
    program: PathBuf,
    version: String,
    log: &'a Path,
    progress: Progress,
}

impl Recorder<'_> {
    /// The model with every weight in F32. llama.cpp expands them itself, so that the truth owes nothing to our code.
    fn expand(&self, Wanted { arm, model, .. }: &Wanted, folder: &Path) -> Result<PathBuf> {
        if Gguf::open(&model.paths[0])?.tensors().iter().all(is_expanded) {
            return Ok(model.paths[0].clone());
        }
        let name = format!("llama-quantize{}", std::env::consts::EXE_SUFFIX);
        let (quantize, expanded) = (self.program.with_file_name(name), folder.join("f32.gguf"));
        if !quantize.is_file() {
            refuse!("recording {} needs {}, to expand its weights to F32", arm.model, quantize.display());
        }
        let mut command = Command::new(quantize);
        command.args(EXPAND.split(' ')).arg(&model.paths[0]).arg(&expanded).arg("F32");
        let mut child = Child::spawn(&mut command, self.log, false)?;
        let end = loop {
            let written = expanded.metadata().map_or(0, |it| it.len() >> 20);
            self.progress.step(0, &format!("{}: expanding to F32, {written} MiB", short_name(arm)));
            if let Some(end) = child.death(Duration::from_millis(200)) {
                break end;
            }
        };
        ensure!(child.succeeded(), "llama-quantize could not write {}: {end}", expanded.display());
        expand_rest(expanded)
    }

    /// A server on this file, and the command that a reference names for it.
    fn start(&self, wanted: &Wanted, path: &Path, more: &str) -> Result<(LlamaServer, String)> {
        self.progress.step(0, &format!("{}: loading", wanted.file));
        let context = (wanted.oracle.prompt_tokens + wanted.oracle.new_tokens + 8).next_multiple_of(256);
        let flags = format!("-np 1 --ctx-checkpoints 0 --cache-ram 0 -ngl 0 -c {context} {more}");
        let threads = wanted.arm.engine.get("threads").map(|threads| format!(" -t {threads}")).unwrap_or_default();
        let mut command = Command::new(&self.program);
        command.args((flags.clone() + &threads).split(' ')).env(NO_ROTATION.0, NO_ROTATION.1);
        let deadline = Instant::now() + Duration::from_secs_f64(self.experiment.schedule.time_limit_s);
        let server = LlamaServer::start(command, path, self.log, deadline).context("llama-server")?;
        Ok((server, format!("{}={} llama-server {flags}", NO_ROTATION.0, NO_ROTATION.1)))
    }

    fn record(&self, wanted: &Wanted, expanded: &Path) -> Result<Reference> {
        let (Wanted { arm, oracle, model, .. }, kv) = (wanted, wanted.arm.kv());
        let mut library = Library::new(&self.experiment.root);
        let prompts: Vec<_> =
            (0..oracle.prompts).map(|at| oracle.prompt(&mut library, model, at)).collect::<Result<_>>()?;

        let (server, command) = self.start(wanted, &model.paths[0], &format!("-fa on -ctk {kv} -ctv {kv}"))?;
        let rounded = prompts.iter().map(|prompt| self.rows(wanted, &server, prompt, None));
        let rounded: Vec<Vec<Row>> = rounded.collect::<Result<_>>()?;
        drop(server);

        let (server, truth_command) = self.start(wanted, expanded, NO_ROUNDING)?;
        let case = |(prompt, rounded): (Vec<Token>, Vec<Row>)| {
            let truth = self.rows(wanted, &server, &prompt, Some(&rounded))?;
            Case::new(prompt, &rounded, &truth)
                .context("llama.cpp's answers on this file are nothing like those on its F32 form")
        };
        let (llama_server, machine) = (self.version.clone(), machine::Machine::describe().cpu);
        let mut reference = Reference {
            format: version::REFERENCE.to_string(),
            model: if arm.model.starts_with("hf:") { arm.model.clone() } else { short_name(arm).to_owned() },
            model_bytes: model.bytes,
            model_sha256: hash::of_files(&model.paths)?,
            kv: kv.to_owned(),
            cases: prompts.into_iter().zip(rounded).map(case).collect::<Result<_>>()?,
            recorded: Recorded { llama_server, command, truth_command, machine, date: machine::now() },
            margin: 0.0,
        };
        reference.margin = oracle.margin.unwrap_or(reference.measured_margin());
        Ok(reference)
    }

    /// The rows of a prompt's greedy continuation, or of the one that some other rows took.
    fn rows(&self, wanted: &Wanted, server: &LlamaServer, prompt: &[Token], taken: Option<&[Row]>) -> Result<Vec<Row>> {
        let (mut tokens, mut rows) = (prompt.to_vec(), Vec::new());
        let doing = format!("{}: {}", wanted.file, if taken.is_some() { "the truth" } else { "llama.cpp's answers" });
        for step in 0..wanted.oracle.new_tokens {
            let row = row(server, wanted.model, &tokens, step > 0)?;
            tokens.push(taken.map_or(&row, |rows| &rows[step]).best());
            rows.push(row);
            self.progress.step(1, &doing);
        }
        Ok(rows)
    }
}

fn is_expanded(tensor: &Tensor) -> bool {
    matches!(tensor.ty, WeightType::F32 | WeightType::I32)
}

/// llama-quantize copies the tensors that it would never quantize, in whatever type they have. With one of them
/// quantized, llama.cpp would still round that product's input.
fn expand_rest(path: PathBuf) -> Result<PathBuf> {
    let file = Gguf::open(&path)?;
    if file.tensors().iter().all(is_expanded) {
        return Ok(path);
    }
    let info = |it: &Tensor| TensorInfo { ty: if is_expanded(it) { it.ty } else { WeightType::F32 }, ..it.info() };
    let infos = Vec::from_iter(file.tensors().iter().map(info));
    let mut writer = Writer::create(path.with_file_name("all-f32.gguf"), file.metadata(), &infos)?;
    for tensor in file.tensors() {
        match is_expanded(tensor) {
            true => writer.write(tensor.data())?,
            false => writer.write(&Vec::from_iter(tensor.to_f32().into_iter().flat_map(f32::to_le_bytes)))?,
        }
    }
    Ok(writer.finish()?)
}

fn row(server: &LlamaServer, model: &Model, tokens: &[Token], cached: bool) -> Result<Row> {
    // The server drops the row of a token that ends inside a character. The bias makes it pick a whole one, and
    // does not touch the probabilities that it reports.
    let whole = model.ordinary.iter().find(|&&token| model.tokenizer.token_bytes(token).is_ascii());
    let body = json!({
        "prompt": tokens, "n_predict": 1, "n_probs": ASKED, "cache_prompt": cached, "temperature": 0,
        "logit_bias": [[whole, 1000]],
    });
    let reply = server.client.json("/completion", Some(&body))?;
    let (read, expected) = (&reply["timings"]["prompt_n"], if cached { 1 } else { tokens.len() });
    ensure!(*read == expected, "llama-server read {read} tokens where {expected} were new");
    let entries = reply["completion_probabilities"][0]["top_logprobs"].as_array().into_iter().flatten();
    let entry = |entry: &serde_json::Value| {
        Some((entry["id"].as_u64()? as Token, ((entry["logprob"].as_f64()? * 1e4).round() / 1e4) as f32))
    };
    // Below this a probability has left the range of f32, and its logarithm means nothing.
    let row: Vec<_> = entries.filter_map(entry).filter(|entry| entry.1 > -80.0).collect();
    ensure!(row.len() >= 2, "llama-server gave fewer than two usable probabilities");
    Ok(Row(row))
}
