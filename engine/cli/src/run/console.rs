//! Waiting for an answer or for a line of input, unless a signal comes first.

use crate::output::print;
use crate::signals::{self, Signal};
use anyhow::Result;
use std::io::{self, BufReader, Stdin};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use strata_runtime::text::TextStream;
use strata_runtime::{Engine, Error, Event, Request, Summary, Token};
use strata_system::TextLines;

/// Text is printed this often. Waking for every token would take a core from the kernels.
const PRINT_INTERVAL: Duration = Duration::from_millis(30);

/// The lines of standard input.
pub(super) struct Input(Arc<Mutex<TextLines<BufReader<Stdin>>>>);

impl Input {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(TextLines::new(BufReader::new(io::stdin())))))
    }
}

#[derive(Clone)]
pub(super) struct Console(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The signal that the program is acting on. Another ends it at once.
    signal: Option<Signal>,
    /// Ends the wait that is under way.
    wake: Option<Box<dyn FnOnce() + Send>>,
}

impl Console {
    /// Takes over Ctrl-C and SIGTERM.
    pub(super) fn open() -> Result<Self> {
        let console = Self(Arc::default());
        let watched = console.clone();
        signals::watch(move |signal| {
            let mut state = watched.state();
            if state.signal.replace(signal).is_some() {
                std::process::exit(signal.exit_code().into());
            }
            state.wake.take().into_iter().for_each(|wake| wake());
        })?;
        Ok(console)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if a signal has come.
    pub(super) fn check(&self) -> Result<(), Signal> {
        self.state().signal.map_or(Ok(()), Err)
    }

    /// Forgets a Ctrl-C, which was meant for one answer alone.
    pub(super) fn forget_interrupt(&self) {
        self.state().signal.take_if(|signal| *signal == Signal::Interrupt);
    }

    /// Runs `wait`, and has a signal call `wake` meanwhile.
    fn wait<T>(&self, wake: impl FnOnce() + Send + 'static, wait: impl FnOnce() -> T) -> T {
        match &mut *self.state() {
            State { signal: Some(_), .. } => wake(),
            state => state.wake = Some(Box::new(wake)),
        }
        let result = wait();
        self.state().wake = None;
        result
    }

    /// The next of some lines, or `None` at their end. A signal is an error.
    pub(super) fn read_line(&self, input: &Input) -> Result<Option<String>> {
        let (sender, lines) = mpsc::channel();
        let (waker, input) = (sender.clone(), Arc::clone(&input.0));
        let read = move || sender.send(input.lock().unwrap_or_else(PoisonError::into_inner).next()).ok();
        std::thread::Builder::new().spawn(read)?;
        let line = self.wait(move || drop(waker.send(None)), || lines.recv())?;
        self.check()?;
        Ok(line.transpose().map_err(|cause| Error::Refused(format!("cannot read standard input: {cause}")))?)
    }

    /// Waits for the answer, and if it is `shown` prints it as it comes. A signal cuts it short.
    pub(super) fn answer(&self, engine: &Engine, request: Request, shown: bool) -> Result<(Vec<Token>, Summary)> {
        let ((sender, batches), mut held) = (mpsc::channel(), Vec::new());
        let ticket = engine.submit(request, move |event| {
            let wakes = shown || matches!(event, Event::Done(_) | Event::Failed(_));
            held.push(event);
            let sent = !wakes || sender.send(std::mem::take(&mut held)).is_ok();
            if sent { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        let (mut stream, mut tokens) = (TextStream::new(engine.tokenizer(), &[]), Vec::new());
        let receive = || {
            while let Ok(first) = batches.recv() {
                let (known, mut outcome) = (tokens.len(), None);
                for event in std::iter::once(first).chain(batches.try_iter()).flatten() {
                    match event {
                        Event::Token(token) => tokens.push(token.id),
                        Event::Done(summary) => outcome = Some(Ok(summary)),
                        Event::Failed(error) => outcome = Some(Err(error)),
                        _ => {}
                    }
                }
                if shown {
                    let text: String = tokens[known..].iter().map(|&token| stream.push(token)).collect();
                    let ends_line = outcome.as_ref().is_some_and(|outcome| outcome.is_ok() || !tokens.is_empty());
                    print(if ends_line { text + &stream.finish() + "\n" } else { text })?;
                }
                match outcome {
                    Some(outcome) => return Ok((tokens, outcome?)),
                    None => std::thread::sleep(PRINT_INTERVAL),
                }
            }
            anyhow::bail!("the engine stopped before the answer ended")
        };
        self.wait(move || drop(ticket), receive)
    }
}
