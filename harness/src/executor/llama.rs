//! A llama-server that the harness starts and stops.

use super::child::Child;
use super::http::{Client, count};
use super::{Executor, Generation, Request, out_of_time};
use crate::error::{BadInput, Stop};
use crate::evidence::Build;
use crate::experiment::{Arm, Peer};
use crate::host::{files, hash};
use crate::table::{is_on_cpu, shown};
use anyhow::Result;
use serde_json::{Value, json};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub struct LlamaServer {
    child: Child,
    pub client: Client,
}

/// Finds the program, by its path or else on `PATH`, and asks for its version.
pub fn locate(typed: &str, root: &Path) -> Result<(PathBuf, Build)> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places =
        [files::resolve(root, typed)].into_iter().chain(std::env::split_paths(&path).map(|dir| dir.join(typed)));
    let missing = || BadInput(format!("cannot find `{typed}`; give its path with --llama-server"));
    let program = std::path::absolute(places.find(|place| place.is_file()).ok_or_else(missing)?)?;
    let output = Command::new(&program).arg("--version").output();
    let output = output.map_err(|error| BadInput(format!("cannot run {}: {error}", program.display())))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let version = text.lines().find_map(|line| line.strip_prefix("version: ")).unwrap_or("unknown").to_owned();
    let sha256 = Some(hash::of_files(std::slice::from_ref(&program))?);
    Ok((program, Build { version, sha256, ..Build::default() }))
}

/// The flags that mean what the arm's options mean, then the peer's own. An option with no such flag is refused.
pub fn flags(peer: &Peer, arm: &Arm) -> Result<Vec<String>, Stop> {
    let mut words = String::new();
    if peer.map {
        let on_cpu = arm.engine.get("device").and_then(Value::as_str).is_some_and(is_on_cpu);
        let parallel = arm.engine.get("parallel").and_then(Value::as_u64).unwrap_or(1);
        words = format!("-fa on -np {parallel} {}", if on_cpu { "-ngl 0 --device none" } else { "-ngl 99" });
        for (key, value) in &arm.engine {
            words += &match (key.as_str(), shown(value).as_str()) {
                (_, "auto" | "false") | ("device" | "parallel" | "no_draft" | "kv_whole", _) => continue,
                ("kv", kv @ ("f16" | "f32" | "q8_0" | "q4_0")) => format!(" -ctk {kv} -ctv {kv}"),
                ("threads", threads) => format!(" -t {threads} -tb {threads}"),
                ("max_context", _) => format!(" -c {}", value.as_u64().unwrap_or_default() * parallel),
                ("prefill", rows) => format!(" -b {rows} -ub {rows}"),
                (key, value) => {
                    return Err(Stop::Refused(format!(
                        "llama-server has no flag for {key} = {value}; give the peer `map = false` and its own `flags`"
                    )));
                }
            };
        }
    }
    Ok(words.split_whitespace().map(str::to_owned).chain(peer.flags.iter().cloned()).collect())
}

impl LlamaServer {
    /// Starts it on a free port of the loopback address, and waits until it is ready.
    pub fn start(mut command: Command, model: &Path, log: &Path, deadline: Instant) -> Result<Self, Stop> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = free.map_err(Stop::failed)?.port();
        command.arg("-m").arg(model).args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        let mut child = Child::spawn(&mut command, log, false)?;
        let client = Client::new(&format!("http://127.0.0.1:{port}"), None, deadline);
        loop {
            if let Some(death) = child.death(Duration::from_millis(20)) {
                return Err(death);
            } else if client.json("/health", None).is_ok() {
                return Ok(Self { child, client });
            } else if Instant::now() >= deadline {
                return Err(out_of_time());
            }
        }
    }
}

fn reply(events: Vec<(f64, Value)>) -> Result<Generation, Stop> {
    let mut reply = Generation::default();
    for (seconds, event) in &events {
        // A token that ends inside a character has no event of its own, so the running count decides.
        let so_far = count(event, "/tokens_predicted").unwrap_or(0).min(1 << 24);
        reply.arrivals.resize(so_far.max(reply.arrivals.len()), *seconds);
        if event["stop"] != true {
            let tokens = event["tokens"].as_array().into_iter().flatten();
            reply.tokens.extend(tokens.filter_map(|token| token.as_u64()).map(|token| token as u32));
        }
    }
    let Some((_, end)) = events.last().filter(|(_, event)| event["stop"] == true) else {
        return Err(Stop::failed("llama-server's stream was cut short"));
    };
    let timing = |name: &str| count(&end["timings"], name).unwrap_or(0);
    let reading = end["timings"]["prompt_ms"].as_f64().zip(reply.arrivals.first());
    Ok(Generation {
        queued: reading.map(|(ms, first)| (first - ms / 1e3).max(0.0)),
        prompt_tokens: timing("/prompt_n") + timing("/cache_n"),
        cached_tokens: timing("/cache_n"),
        generated: reply.arrivals.len(),
        drafted: timing("/draft_n"),
        accepted: timing("/draft_n_accepted"),
        ..reply
    })
}

impl Executor for LlamaServer {
    fn generate(&mut self, requests: &[Request]) -> Result<Vec<Generation>, Stop> {
        let body = |request: &Request| {
            json!({
                "prompt": request.tokens, "n_predict": request.new_tokens, "cache_prompt": request.reuse,
                "temperature": 0, "top_k": 1, "ignore_eos": true, "stream": true, "return_tokens": true,
            })
        };
        let streams = self.client.streams("/completion", requests, body);
        streams
            .map_err(|stop| self.child.death(Duration::from_millis(200)).unwrap_or(stop))?
            .into_iter()
            .map(reply)
            .collect()
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.client.deadline = deadline;
    }

    fn child(&self) -> Option<&Child> {
        Some(&self.child)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_become_flags_or_are_refused() {
        let arm = |engine: Value| Arm { engine: engine.as_object().unwrap().clone(), ..Arm::default() };
        let peer = Peer { flags: vec!["-bs".to_owned()], ..Peer::default() };
        let mapped = flags(&peer, &arm(json!({ "device": "cpu", "kv": "q8_0", "max_context": 512, "parallel": 2 })));
        assert_eq!(mapped.unwrap().join(" "), "-fa on -np 2 -ngl 0 --device none -ctk q8_0 -ctv q8_0 -c 1024 -bs");
        let unlike = arm(json!({ "kv": "k8v4" }));
        assert!(matches!(flags(&peer, &unlike), Err(Stop::Refused(why)) if why.contains("k8v4")));
        assert_eq!(flags(&Peer { map: false, ..peer }, &unlike).unwrap(), ["-bs"]);
    }
}
