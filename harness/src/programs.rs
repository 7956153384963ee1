//! The programs of an experiment: where they are, and how each is brought up for an arm.

use crate::error::{BadInput, Stop};
use crate::evidence::{Build, Setup};
use crate::executor::Executor;
use crate::executor::http::OpenAi;
use crate::executor::llama::{self, LlamaServer};
use crate::executor::worker_client::Worker;
use crate::experiment::{Arm, Experiment, Program};
use crate::host::{files, hash};
use crate::model::Model;
use crate::table::{Table, is_path};
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// Programs by `head`, `base` or a peer's name.
#[derive(Default)]
pub struct Programs {
    paths: BTreeMap<String, PathBuf>,
    pub builds: BTreeMap<String, Build>,
}

/// An arm's options as the engine takes them, with every path absolute.
pub fn options(experiment: &Experiment, arm: &Arm, model: &Model) -> Table {
    let mut options = arm.engine.clone();
    for (key, value) in &mut options {
        if let Some(path) = value.as_str().filter(|text| is_path(key, text)) {
            *value = files::resolve(&experiment.root, path).display().to_string().into();
        }
    }
    options.insert("model".to_owned(), model.paths[0].display().to_string().into());
    options
}

impl Programs {
    /// Adds a build of `strata-bench`, after asking it what it is.
    pub fn add_build(&mut self, name: &str, path: &Path) -> Result<()> {
        let (path, log) = (std::path::absolute(path)?, tempfile::NamedTempFile::new()?);
        let worker = Worker::start(Command::new(&path), log.path(), Instant::now() + Duration::from_secs(60));
        let worker =
            worker.map_err(|why| BadInput(format!("{} is not a usable strata-bench: {why}", path.display())))?;
        let sha256 = Some(hash::of_files(std::slice::from_ref(&path))?);
        self.builds.insert(name.to_owned(), Build { sha256, ..worker.build });
        self.paths.insert(name.to_owned(), path);
        Ok(())
    }

    /// Adds the servers that some arms need. `llama_server` takes the place of any that the manifest names.
    pub fn add_peers(&mut self, experiment: &Experiment, arms: &[String], llama_server: Option<&Path>) -> Result<()> {
        for peer in experiment.peers.iter().filter(|peer| peer.url.is_none()) {
            let runs = |arm: &Arm| arm.program == Program::Peer(peer.name.clone());
            if experiment.named(arms).any(runs) {
                let (path, build) = match llama_server {
                    Some(path) => llama::locate(&path.to_string_lossy(), Path::new(""))?,
                    None => llama::locate(peer.server.as_deref().unwrap_or("llama-server"), &experiment.root)?,
                };
                self.paths.insert(peer.name.clone(), path);
                self.builds.insert(peer.name.clone(), build);
            }
        }
        Ok(())
    }

    pub fn start<'a>(
        &self,
        experiment: &Experiment,
        arm: &Arm,
        model: &'a Model,
        log: &Path,
        deadline: Instant,
    ) -> Result<(Box<dyn Executor + 'a>, Setup), Stop> {
        let command = |name: &str| {
            let mut command = Command::new(&self.paths[name]);
            command.envs(&arm.env);
            command
        };
        let setup = |device: &str, resolved| Setup { setup: arm.setup, device: device.to_owned(), resolved };
        let peer = experiment.peers.iter().find(|peer| arm.program == Program::Peer(peer.name.clone()));
        let Some(peer) = peer else {
            let build = if arm.program == Program::Base { "base" } else { "head" };
            let mut worker = Worker::start(command(build), log, deadline)?;
            worker.client_clock = !experiment.peers.is_empty()
                && experiment.arms.iter().any(|arm| matches!(arm.program, Program::Peer(_)));
            let plan = worker.load(options(experiment, arm, model))?;
            return Ok((Box::new(worker), setup(plan["device"].as_str().unwrap_or_default(), plan.clone())));
        };
        if let Some(url) = &peer.url {
            return Ok((Box::new(OpenAi::new(peer, url, &model.tokenizer, deadline)?), setup("peer", Value::Null)));
        }
        let (mut command, flags) = (command(&peer.name), llama::flags(peer, arm)?);
        command.args(&flags);
        let server = LlamaServer::start(command, &model.paths[0], log, deadline)?;
        let slots = flags.windows(2).rfind(|pair| matches!(&*pair[0], "-np" | "--parallel"));
        let parallel = slots.and_then(|pair| pair[1].parse::<usize>().ok());
        Ok((Box::new(server), setup("peer", json!({ "flags": flags.join(" "), "parallel": parallel }))))
    }
}
