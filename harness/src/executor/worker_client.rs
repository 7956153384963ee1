//! The harness's side of a worker.

use super::child::Child;
use super::inspect::Inspect;
use super::protocol::{Command, Reply, Score, Scored, VERSION};
use super::{Counters, Executor, Generation, Request, out_of_time};
use crate::error::Stop;
use crate::evidence::{Build, Profile};
use crate::table::Table;
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// A running `strata-bench worker`.
pub struct Worker {
    child: Child,
    commands: Sender<String>,
    replies: Receiver<(Instant, String)>,
    deadline: Instant,
    pub build: Build,
    takes_load: bool,
    /// Whether tokens are timed as they reach this process, like a peer's, and not as they leave the engine.
    pub client_clock: bool,
}

/// Sends a command, and takes apart the reply that it must have.
macro_rules! ask {
    ($worker:expr, $command:expr, $reply:pat => $value:expr) => {{
        $worker.send(&$command);
        match $worker.receive()?.1 {
            $reply => Ok($value),
            _ => Err(out_of_turn()),
        }
    }};
}

fn out_of_turn() -> Stop {
    Stop::failed("the worker answered out of turn")
}

impl Worker {
    /// Starts `program`, which is a build of `strata-bench`.
    pub fn start(mut program: std::process::Command, log: &Path, deadline: Instant) -> Result<Self, Stop> {
        let mut child = Child::spawn(program.arg("worker"), log, true)?;
        let (mut input, output) = child.pipes().expect("the pipes were asked for");
        // Each pipe has a thread, so that a stuck worker holds the harness no longer than the deadline.
        let (commands, unsent) = mpsc::channel::<String>();
        std::thread::spawn(move || unsent.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        let (sender, replies) = mpsc::channel();
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.try_for_each(|line| sender.send((Instant::now(), line))));
        let build = Build::default();
        let mut worker = Self { child, commands, replies, deadline, build, takes_load: false, client_clock: false };
        match worker.receive()?.1 {
            Reply::Hello { version: VERSION, build, takes_load } => {
                (worker.build, worker.takes_load) = (build, takes_load)
            }
            Reply::Hello { version, .. } => {
                return Err(Stop::failed(format!("its protocol is {version}, not {VERSION}")));
            }
            _ => return Err(out_of_turn()),
        }
        Ok(worker)
    }

    /// Loads a model, and returns the plan.
    pub fn load(&mut self, options: Table) -> Result<serde_json::Value, Stop> {
        ask!(self, Command::Load { options }, Reply::Loaded { plan } => plan)
    }

    pub fn score(&mut self, score: Score) -> Result<Vec<Scored>, Stop> {
        ask!(self, Command::Score(score), Reply::Scored(positions) => positions)
    }

    pub fn profile(&mut self, on: bool) -> Result<Profile, Stop> {
        ask!(self, Command::Profile(on), Reply::Profile(profile) => profile)
    }

    pub fn inspect<T: DeserializeOwned>(&mut self, question: Inspect) -> Result<T, Stop> {
        let answer = ask!(self, Command::Inspect(question), Reply::Inspected(answer) => answer)?;
        serde_json::from_value(answer).map_err(Stop::failed)
    }

    /// Lets the engine shut down in its own way, which saves an expert profile.
    pub fn close(&mut self) {
        self.commands = mpsc::channel().0;
        self.child.death(self.deadline.saturating_duration_since(Instant::now()));
    }

    fn send(&self, command: &Command) {
        // If the worker has gone, the next `receive` says why.
        self.commands.send(serde_json::to_string(command).expect("commands are plain data") + "\n").ok();
    }

    fn receive(&mut self) -> Result<(Instant, Reply), Stop> {
        let (time, line) = match self.replies.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => return Err(out_of_time()),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(self
                    .child
                    .death(Duration::from_secs(30))
                    .unwrap_or(Stop::failed("the worker fell silent")));
            }
        };
        match serde_json::from_str(&line) {
            Ok(Reply::Stopped(stop)) => Err(stop),
            Ok(reply) => Ok((time, reply)),
            Err(error) => Err(Stop::failed(format!("the worker said `{line:.100}`: {error}"))),
        }
    }
}

impl Executor for Worker {
    fn generate(&mut self, requests: &[Request]) -> Result<Vec<Generation>, Stop> {
        if !self.takes_load && requests.iter().any(|request| request.delay > 0.0 || request.sampling.is_some()) {
            return Err(Stop::Refused("this build knows neither `request_rate` nor the keys of sampling".to_owned()));
        }
        let start = Instant::now();
        self.send(&Command::Generate { requests: requests.to_vec(), stream: self.client_clock });
        let mut arrivals = vec![Vec::new(); requests.len()];
        loop {
            match self.receive()? {
                (time, Reply::Token(index)) if index < arrivals.len() => {
                    arrivals[index].push((time - start).as_secs_f64() - requests[index].delay)
                }
                (_, Reply::Generated(mut replies)) if replies.len() == requests.len() => {
                    if self.client_clock {
                        replies.iter_mut().zip(arrivals).for_each(|(reply, arrivals)| reply.arrivals = arrivals);
                    }
                    return Ok(replies);
                }
                _ => return Err(out_of_turn()),
            }
        }
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    fn counters(&mut self) -> Result<Option<Counters>, Stop> {
        ask!(self, Command::Counters, Reply::Counters(counters) => Some(counters))
    }

    fn as_worker(&mut self) -> Option<&mut Worker> {
        Some(self)
    }

    fn child(&self) -> Option<&Child> {
        Some(&self.child)
    }
}
