//! The child's side: one engine, driven through its public API by commands on standard input.

use super::protocol::{Command, Reply, Score, Scored, VERSION};
use super::sketch::Sketches;
use super::{Counters, Generation, Request, heap};
use crate::error::Stop;
use crate::evidence::{Build, Operation, Profile};
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::Instant;
use strata_runtime::{Engine, Event, Finish, Options, Token};

impl From<strata_runtime::Error> for Stop {
    fn from(error: strata_runtime::Error) -> Self {
        if error.is_bad_input() { Self::Refused(error.to_string()) } else { Self::failed(error) }
    }
}

fn send(reply: &Reply) {
    let line = serde_json::to_string(reply).expect("replies are plain data") + "\n";
    if std::io::stdout().write_all(line.as_bytes()).is_err() {
        // The harness has gone, and nobody is left to tell.
        std::process::exit(1);
    }
}

/// Answers commands until the input ends.
pub fn serve(build: Build) {
    send(&Reply::Hello { version: VERSION, build, takes_load: true });
    let mut engine = None;
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let command = serde_json::from_str(&line).map_err(|error| Stop::failed(format!("unknown command: {error}")));
        send(&command.and_then(|command| answer(&mut engine, command)).unwrap_or_else(Reply::Stopped));
    }
}

fn answer(engine: &mut Option<Engine>, command: Command) -> Result<Reply, Stop> {
    match (command, engine.as_ref()) {
        (Command::Load { options }, _) => {
            let options: Options = serde_json::from_value(options.into()).map_err(|error| {
                Stop::Refused(error.to_string().split(", expected one of").next().unwrap_or_default().to_owned())
            })?;
            let plan = engine.insert(Engine::open(&options)?).plan();
            Ok(Reply::Loaded { plan: serde_json::to_value(plan).map_err(Stop::failed)? })
        }
        (_, None) => Err(Stop::failed("no model is loaded")),
        (Command::Generate { requests, stream }, Some(engine)) => {
            heap::counting(|| generate(engine, requests, stream)).map(Reply::Generated)
        }
        (Command::Counters, Some(engine)) => Ok(Reply::Counters(counters(engine))),
        (Command::Score(request), Some(engine)) => score(engine, &request).map(Reply::Scored),
        (Command::Profile(on), Some(engine)) => profile(engine, on).map(Reply::Profile),
        (Command::Inspect(question), Some(engine)) => question.answer(engine).map(Reply::Inspected),
    }
}

fn generate(engine: &Engine, requests: Vec<Request>, stream: bool) -> Result<Vec<Generation>, Stop> {
    let (sender, finished) = mpsc::channel();
    let mut replies = vec![Generation::default(); requests.len()];
    let mut tickets = Vec::new();
    let start = Instant::now();
    for (index, request) in requests.into_iter().enumerate() {
        let due = request.wait_until_due(start);
        let mut asked = strata_runtime::Request::new(request.tokens, request.new_tokens);
        (asked.ignore_eos, asked.cache_prompt) = (true, request.reuse);
        (asked.boundaries, asked.digests) = (request.boundaries, request.digests);
        asked.sampling = request.sampling.map(Into::into).unwrap_or_default();
        let (sender, mut reply) = (sender.clone(), Generation::default());
        // No other thread is woken for a token unless it is streamed: that would take a core from the engine.
        tickets.push(engine.submit(asked, move |event| {
            match event {
                Event::Token(token) => {
                    reply.arrivals.push(due.elapsed().as_secs_f64());
                    reply.tokens.push(token.id);
                    reply.digests.extend(token.digest);
                    if stream {
                        send(&Reply::Token(index));
                    }
                }
                Event::Done(summary) => drop(sender.send(Ok((index, std::mem::take(&mut reply), summary)))),
                Event::Failed(error) => drop(sender.send(Err(error))),
                _ => {}
            }
            ControlFlow::Continue(())
        })?);
    }
    drop(sender);
    for _ in &tickets {
        let (index, reply, summary) = finished.recv().map_err(|_| Stop::failed("the engine dropped a request"))??;
        let (prompt_tokens, generated) = (summary.prompt_tokens, summary.generated_tokens);
        if summary.finish == Finish::Context {
            let context = engine.plan().max_context;
            return Err(Stop::Refused(format!(
                "the context of {context} is full after {prompt_tokens} + {generated} tokens; raise max_context"
            )));
        }
        let (cached_tokens, drafted, accepted) = (summary.cached_tokens, summary.drafted, summary.accepted);
        let queued = Some(summary.queue_seconds);
        replies[index] = Generation { queued, prompt_tokens, cached_tokens, generated, drafted, accepted, ..reply };
    }
    Ok(replies)
}

fn counters(engine: &Engine) -> Counters {
    let experts = engine.stats().experts;
    Counters {
        lookups: experts.lookups as f64,
        hits: experts.hits as f64,
        replacements: experts.replacements as f64,
        cpu_seconds: experts.cpu_time.as_secs_f64(),
        bus_bytes: experts.bus_bytes as f64,
        disk_bytes: experts.disk_bytes as f64,
        disk_seconds: experts.disk_time.as_secs_f64(),
        vram_slots: experts.vram_slots as f64,
        ram_slots: experts.ram_slots as f64,
        heap: Some(heap::totals()),
    }
}

fn profile(engine: &Engine, on: bool) -> Result<Profile, Stop> {
    let operation = |time: strata_runtime::OpTime| Operation {
        phase: time.phase.to_string(),
        name: time.name,
        calls: time.calls,
        seconds: time.time.as_secs_f64(),
        bytes: time.bytes,
    };
    let operations = engine.profile(on)?.into_iter().map(operation).collect();
    let bytes_per_s = if on { 0.0 } else { engine.measure_bandwidth()? };
    Ok(Profile { operations, bytes_per_s, ..Profile::default() })
}

fn score(engine: &Engine, request: &Score) -> Result<Vec<Scored>, Stop> {
    let mut sketches = Sketches::open(request.save.as_deref(), request.against.as_deref())?;
    let mut position = |ids: &[Token], logits: &[f32]| -> anyhow::Result<Scored> {
        anyhow::ensure!(logits.iter().all(|logit| logit.is_finite()), "the logits are not finite");
        let ours = log_softmax(logits);
        let wanted = |&id: &Token| ours.get(id as usize).copied().ok_or_else(|| anyhow::anyhow!("no token {id}"));
        let logprobs = ids.iter().map(wanted).collect::<Result<_, _>>()?;
        Ok(Scored { best: best(logits), logprobs, against: sketches.next(&ours)? })
    };
    let mut positions = Vec::new();
    engine.logits(&request.tokens, request.prompt, request.first, |at, logits| {
        let ids = request.ids.get(at - request.first).map_or(&[][..], Vec::as_slice);
        positions.push(position(ids, logits).map_err(|error| Stop::failed(format!("at position {at}: {error}"))));
    })?;
    positions.into_iter().collect()
}

fn best(logits: &[f32]) -> Token {
    (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best }) as Token
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let most = f64::from(logits[best(logits) as usize]);
    let total = most + logits.iter().map(|&logit| (f64::from(logit) - most).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}
