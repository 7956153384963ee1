//! The engine's handle, and the start of its thread.

use crate::conversations::Disk;
use crate::devices::{self, Found};
use crate::error::refuse;
use crate::files::Files;
use crate::images::{Images, Placer};
use crate::ngram_table::NgramTable;
use crate::plan::{Layout, MIB, Machine};
use crate::scheduler::{Job, Scheduler, Shared, Task};
use crate::{
    Completion, Error, Event, OpTime, Options, Picture, Plan, Request, Result, Sampling, Stats, Token, backend,
};
use std::fmt::{self, Debug, Formatter};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use strata_ops::kv::PAGE_CELLS;
use strata_text::{ChatTemplate, Tokenizer};

const DEFAULT_PARK_DISK_MIB: usize = 16384;

/// A loaded model. Any thread may submit requests; one thread of the engine's own answers them, in batches.
///
/// Dropping it cancels what is unfinished, saves the expert profile and the conversations where the options name
/// places for them, and frees the memory.
pub struct Engine {
    plan: Plan,
    path: PathBuf,
    name: String,
    vocabulary: usize,
    sampling: Sampling,
    tokenizer: Arc<Tokenizer>,
    chat_template: Arc<ChatTemplate>,
    placer: Option<Placer>,
    shared: Arc<Shared>,
    // The sender is dropped first, which ends the thread that the next field waits for.
    jobs: Sender<Job>,
    worker: Worker,
}

impl Debug for Engine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("path", &self.path).field("plan", &self.plan).finish_non_exhaustive()
    }
}

struct Worker(Option<JoinHandle<()>>);

impl Drop for Worker {
    fn drop(&mut self) {
        // A sink may own the last reference to its engine.
        if let Some(worker) = self.0.take().filter(|worker| worker.thread().id() != thread::current().id()) {
            let _ = worker.join();
        }
    }
}

/// A submitted request. Dropping it cancels the request, whether it is queued, reading or decoding.
#[must_use = "dropping a ticket cancels its request"]
#[derive(Debug)]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn stopped<Cause>(_: Cause) -> Error {
    Error::Stopped("its thread has ended".into())
}

impl Engine {
    /// Finds the model, plans and loads it. The plan, its notes and its warnings are logged through `tracing`.
    pub fn open(options: &Options) -> Result<Self> {
        options.check()?;
        Self::open_on(options, devices::find(options.device))
    }

    pub(crate) fn open_on(options: &Options, gpu: Found) -> Result<Self> {
        let machine = Machine::with(&gpu);
        machine.require(options.device)?;
        // What cannot run is refused before a download that may take hours.
        if !Path::new(&options.model).exists() {
            Layout::new(&Files::outline(options)?, options, &machine)?;
        }
        let files = Files::open(options)?;
        let model = files.model(options)?;
        let layout = Layout::new(&model, options, &machine)?;
        model.check_contents()?;
        let (plan, vocabulary) = (layout.plan.clone(), model.vocabulary);
        let (tokenizer, chat_template) = files.text(vocabulary)?;
        let disk = options.park_dir.as_deref().map(|folder| {
            // Parked files are named by this, so it must come out the same in every release.
            let (outline, contents) = files.identity()?;
            let stretched = options.rope_scale.map(|scale| format!(" {scale}")).unwrap_or_default();
            let identity = format!("{outline} {} {} {}{stretched}", plan.arithmetic(), plan.kv, plan.mtp);
            let limit = options.park_disk_mib.unwrap_or(DEFAULT_PARK_DISK_MIB) * MIB;
            Disk::open(
                &strata_system::expand_home(folder),
                (&identity, contents),
                limit,
                plan.kv_bytes_per_token * PAGE_CELLS,
            )
        });
        let disk = disk.transpose()?;
        plan.log();

        let table = model.ngrams.as_ref().map(|ngrams| NgramTable::open(ngrams, options.ple_io.unwrap_or_default()));
        let table = table.transpose()?;
        let tokenizer = Arc::new(tokenizer);
        let filler = model.ngrams.as_ref().map(|ngrams| ngrams.image);
        let placer = model.vision.clone().map(|vision| Placer::new(vision, tokenizer.clone(), filler));

        let ((jobs, inbox), (report, loaded)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::new(Shared::new(files.all()));
        let (options, published, ends) = (options.clone(), shared.clone(), tokenizer.end_tokens().to_vec());
        let work = move || match backend::open(&model, &layout, &options, &gpu) {
            Ok(backend) => {
                let scheduler = Scheduler::new(backend, model, table, layout, ends, disk, published);
                let _ = report.send(Ok(()));
                scheduler.run(&inbox);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let worker = thread::Builder::new().name("strata-engine".into()).spawn(work);
        let worker = worker.map_err(|cause| Error::Failed(format!("cannot start the engine's thread: {cause}")))?;
        let worker = Worker(Some(worker));
        let loaded = loaded.recv().map_err(stopped)?;
        shared.check_files().and(loaded)?;
        let (name, path) = (files.name(), files.model.paths()[0].clone());
        let sampling = Sampling::of_model(files.model.metadata());
        let chat_template = Arc::new(chat_template);
        Ok(Self { plan, path, name, vocabulary, sampling, tokenizer, chat_template, placer, shared, jobs, worker })
    }

    /// The plan that it was loaded with.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The model's GGUF file, or its first shard. After a download or an import, it lies in the cache.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The model's name: the one in its metadata, or else its file's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The length of a row of logits. Every token is below it.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// The model's chat template.
    pub fn chat_template(&self) -> &Arc<ChatTemplate> {
        &self.chat_template
    }

    /// The sampling that the model's file recommends, with llama.cpp's defaults where it is silent.
    pub fn default_sampling(&self) -> Sampling {
        self.sampling.clone()
    }

    /// What it is doing. This never waits for a step.
    pub fn stats(&self) -> Stats {
        self.shared.stats().clone()
    }

    /// Whether it can answer requests. After [`Error::Stopped`], as when its model's file was overwritten, it never
    /// will again: drop it, and open another. A device that has failed may need a new process. This never waits
    /// for a step.
    pub fn health(&self) -> Result<()> {
        match self.shared.fault.get() {
            Some(fault) => Err(fault.clone()),
            None if self.worker.0.as_ref().is_some_and(JoinHandle::is_finished) => Err(stopped(())),
            None => Ok(()),
        }
    }

    /// The length of a prompt with its images. It checks their sizes, and decodes none.
    pub fn count_tokens(&self, tokens: &[Token], images: &[Picture]) -> Result<usize> {
        images
            .iter()
            .zip(0..)
            .try_fold(tokens.len(), |sum, (image, at)| Ok(sum + self.placer()?.tokens(&image.file, at)?))
    }

    fn placer(&self) -> Result<&Placer> {
        let none = || Error::Refused("the prompt has an image, but the model was loaded without --mmproj".into());
        self.placer.as_ref().ok_or_else(none)
    }

    /// Checks a request and queues it. `sink` gets its events on the engine's thread, so it must not block or wait for
    /// the engine. `Break` cancels the request, and `Done` still follows.
    pub fn submit(
        &self,
        mut request: Request,
        sink: impl FnMut(Event) -> ControlFlow<()> + Send + 'static,
    ) -> Result<Ticket> {
        self.health()?;
        let images = match request.pictures.is_empty() {
            true => Images::default(),
            false => self.placer()?.place(&mut request, self.plan.max_context)?,
        };
        self.check_tokens(&request.tokens)?;
        request.sampling.check(self.vocabulary)?;
        let bans = self.tokenizer.suppressed_tokens().iter().map(|&token| (token, f32::NEG_INFINITY));
        request.sampling.logit_bias.extend(bans);
        let cancelled = Arc::new(AtomicBool::new(false));
        let task = Task::new(request, images, Box::new(sink), cancelled.clone());
        self.shared.stats().queued += 1;
        self.jobs.send(Job::Request(Box::new(task))).map_err(stopped)?;
        Ok(Ticket(cancelled))
    }

    /// Answers a request, and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Completion> {
        let (sender, answer) = mpsc::channel();
        let mut tokens = Vec::new();
        // The caller sleeps until the end, as waking it would take a core from the kernels.
        let _ticket = self.submit(request, move |event| {
            match event {
                Event::Progress { .. } => {}
                Event::Token(token) => tokens.push(token),
                Event::Done(summary) => {
                    drop(sender.send(Ok(Completion { tokens: std::mem::take(&mut tokens), summary })))
                }
                Event::Failed(error) => drop(sender.send(Err(error))),
            }
            ControlFlow::Continue(())
        })?;
        answer.recv().map_err(stopped)?
    }

    /// Gives `each` the position and the logits of every token from `first` on, in order. The first `prompt` tokens
    /// take the prompt kernels, and the rest the decode kernels. It reuses nothing and has the engine to itself, so
    /// `each` must not wait for the engine.
    pub fn logits(
        &self,
        tokens: &[Token],
        prompt: usize,
        first: usize,
        mut each: impl FnMut(usize, &[f32]),
    ) -> Result<()> {
        self.check_tokens(tokens)?;
        let (sender, rows) = mpsc::sync_channel(8);
        let (prompt, tokens) = (prompt.min(tokens.len()), tokens.to_vec());
        let result = self.call(move |scheduler| {
            scheduler.logits(&tokens, prompt, first, |position, logits| match sender.send((position, logits)) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            })
        })?;
        rows.into_iter().for_each(|(position, logits)| each(position, &logits));
        result.recv().map_err(stopped)?
    }

    /// Lends the backend to an oracle, on the engine's thread, when no request is active.
    #[doc(hidden)]
    pub fn inspect<T: Send + 'static>(
        &self,
        tokens: Vec<Token>,
        work: impl FnOnce(strata_ops::Inspection) -> strata_ops::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.check_tokens(&tokens)?;
        self.call(move |scheduler| scheduler.inspect(&tokens, work))?.recv().map_err(stopped)?
    }

    /// Turns the timing of kernels on or off, and returns what was timed since the last call. Timing slows a step.
    pub fn profile(&self, on: bool) -> Result<Vec<OpTime>> {
        self.call(move |scheduler| scheduler.profile(on))?.recv().map_err(stopped)?
    }

    /// Measures how many bytes a second the device reads from its own memory.
    pub fn measure_bandwidth(&self) -> Result<f64> {
        self.call(|scheduler| Ok(scheduler.backend.measure_bandwidth()?))?.recv().map_err(stopped)?
    }

    /// Queues work for the engine's thread, which does it when no request is active.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Scheduler) -> Result<T> + Send + 'static,
    ) -> Result<Receiver<Result<T>>> {
        self.health()?;
        let (sender, result) = mpsc::channel();
        let call = move |scheduler: &mut Scheduler| {
            let _ = sender.send(work(scheduler).map_err(|error| scheduler.diagnose(error)));
        };
        self.jobs.send(Job::Call(Box::new(call))).map_err(stopped)?;
        Ok(result)
    }

    fn check_tokens(&self, tokens: &[Token]) -> Result<()> {
        if tokens.is_empty() {
            refuse!("the prompt is empty; give at least one token");
        }
        if tokens.len() > self.plan.max_context {
            return Err(Error::ContextOverflow { prompt: tokens.len(), context: self.plan.max_context });
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            refuse!("the prompt has token {token}, but the vocabulary has {} tokens", self.vocabulary);
        }
        Ok(())
    }
}
