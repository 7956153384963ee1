//! Records references from llama-server.

use super::reference::{self, Case, NEAR_TIE_SHARE, Recorded, Reference, Row};
use super::{Kind, Oracle};
use crate::console::say;
use crate::error::refuse;
use crate::executor::llama::{self, LlamaServer};
use crate::experiment::{Against, Arm, Experiment};
use crate::host::{files, hash, machine};
use crate::model::{self, Model};
use crate::version;
use crate::workload::Library;
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use strata_text::Token;

/// The tokens after each prompt, unless the manifest says. Under 300 positions in all, quantiles mean little.
pub const NEW_TOKENS: usize = 100;

/// Log-probabilities kept for each position.
const TOP: usize = 10;

/// The most prompts tried for one case.
const TRIES: usize = 200;

/// llama.cpp rotates a quantized cache unless told not to, and our q8_0 is not rotated.
const NO_ROTATION: (&str, &str) = ("LLAMA_ATTN_ROT_DISABLE", "1");

/// Records what the experiment's oracles ask for and the folder lacks; with `force`, all of it.
pub fn record(experiment: &Experiment, server: &Path, force: bool) -> Result<()> {
    let (program, build) = llama::locate(&server.to_string_lossy(), Path::new(""))?;
    let mut checks: Vec<_> = experiment.checks.iter().filter(|check| check.against == Against::Recording).collect();
    checks.sort_by_key(|check| experiment.oracles[check.oracle].kind != Kind::Reference);
    let mut wanted: Vec<(&Arm, &Oracle)> = Vec::new();
    for (arm, check) in checks.iter().filter_map(|check| Some((experiment.arm(&check.arm)?, check))) {
        let is_new = !wanted.iter().any(|(other, _)| (&other.model, other.kv()) == (&arm.model, arm.kv()));
        if is_new && ["f16", "f32", "q8_0"].contains(&arm.kv()) {
            wanted.push((arm, &experiment.oracles[check.oracle]));
        }
    }
    if wanted.is_empty() {
        refuse!("nothing to record: no reference or exact oracle covers an arm with f16, f32 or q8_0 KV");
    }
    let models = model::open_all(experiment, &wanted.iter().map(|(arm, _)| arm.name.clone()).collect::<Vec<_>>())?;
    let known = reference::References::read(&experiment.references)?;
    let log = tempfile::NamedTempFile::new()?;
    for (arm, oracle) in wanted {
        let (model, kv) = (&models[&arm.model], arm.kv());
        let name = arm.model.trim_end_matches(['/', '\\']).rsplit(['/', '\\']).next().unwrap_or_default();
        let file = match known.find(model, kv)? {
            Some((file, _)) if !force => {
                say!("{file} is there already; --force records it again");
                continue;
            }
            Some((file, _)) => file.clone(),
            None => format!("{}.{kv}.json", files::slug(name)),
        };
        let context = (oracle.prompt_tokens + oracle.new_tokens + 8).next_multiple_of(256);
        let flags = format!("-np 1 -fa on --ctx-checkpoints 0 --cache-ram 0 -ngl 0 -c {context} -ctk {kv} -ctv {kv}");
        let threads = arm.engine.get("threads").map(|threads| format!(" -t {threads}")).unwrap_or_default();
        let mut command = Command::new(&program);
        command.args((flags.clone() + &threads).split(' ')).env(NO_ROTATION.0, NO_ROTATION.1);
        let deadline = Instant::now() + Duration::from_secs_f64(experiment.schedule.time_limit_s);
        let server = LlamaServer::start(command, &model.paths[0], log.path(), deadline).context("llama-server")?;
        let margin = oracle.margin.unwrap_or(reference::margin(model.quantized, kv));
        let mut recorder =
            Recorder { server, model, oracle, margin, library: Library::new(&experiment.root), tried: 0 };
        let cases = (0..oracle.prompts).map(|index| recorder.case(index)).collect::<Result<_>>();
        let reference = Reference {
            format: version::REFERENCE.to_string(),
            model: if arm.model.starts_with("hf:") { arm.model.clone() } else { name.to_owned() },
            model_bytes: model.bytes,
            model_sha256: hash::of_files(&model.paths)?,
            kv: kv.to_owned(),
            cases: cases.with_context(|| format!("cannot record {file}"))?,
            recorded: Recorded {
                llama_server: build.version.clone(),
                command: format!("{}={} llama-server {flags}", NO_ROTATION.0, NO_ROTATION.1),
                machine: machine::Machine::describe().cpu,
                date: machine::now(),
                prompts_tried: recorder.tried,
            },
            margin,
        };
        let path = experiment.references.join(&file);
        files::write(&path, files::json(&reference)?)?;
        say!("recorded {}: {} of {} prompts", path.display(), oracle.prompts, recorder.tried);
    }
    Ok(())
}

struct Recorder<'a> {
    server: LlamaServer,
    model: &'a Model,
    oracle: &'a Oracle,
    margin: f64,
    library: Library,
    tried: usize,
}

impl Recorder<'_> {
    /// The first prompt whose continuation has few enough near ties. Our own engine has no say in the choice.
    fn case(&mut self, index: usize) -> Result<Case> {
        for attempt in 0..TRIES {
            self.tried += 1;
            let tokens = self.oracle.prompt(&mut self.library, self.model, index + attempt * self.oracle.prompts)?;
            let Some(decode) = self.rows(&tokens, None)? else { continue };
            if let Some(prompt) = self.rows(&tokens, Some(&decode))? {
                return Ok(Case { tokens, decode, prompt });
            }
        }
        bail!("{TRIES} prompts all had too many near ties at a margin of {}; ask for fewer `new_tokens`", self.margin)
    }

    /// The rows of the greedy continuation through the decode path or, given those, through the prompt path.
    fn rows(&self, prompt: &[Token], decoded: Option<&[Row]>) -> Result<Option<Vec<Row>>> {
        let (mut tokens, mut rows) = (prompt.to_vec(), Vec::new());
        for step in 0..self.oracle.new_tokens {
            let row = self.row(&tokens, decoded.is_none() && step > 0)?;
            tokens.push(decoded.map_or(&row, |rows| &rows[step]).best());
            rows.push(row);
            let ties = rows.iter().filter(|row| row.is_near_tie(self.margin)).count();
            if ties as f64 >= NEAR_TIE_SHARE * self.oracle.new_tokens as f64 {
                return Ok(None);
            }
        }
        Ok(Some(rows))
    }

    fn row(&self, tokens: &[Token], cached: bool) -> Result<Row> {
        // The server drops the row of a token that ends inside a character. The bias makes it pick a whole one, and
        // does not touch the probabilities that it reports.
        let whole = self.model.ordinary.iter().find(|&&token| self.model.tokenizer.token_bytes(token).is_ascii());
        let body = json!({
            "prompt": tokens, "n_predict": 1, "n_probs": TOP, "cache_prompt": cached, "temperature": 0,
            "logit_bias": [[whole, 1000]],
        });
        let reply = self.server.client.json("/completion", Some(&body))?;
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
}
