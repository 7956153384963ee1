//! A job on its way through the engine: a request for each of its choices.
//!
//! A choice is submitted once the one before has read its prompt, whose start it can then reuse, and only as many are
//! under way as the engine answers at once. So other clients take turns with a long list of prompts.

use std::collections::HashMap;
use std::sync::Arc;

use strata_runtime::Ticket;
use strata_text::Prompt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::answer::{Answer, Step};
use crate::error::Result;
use crate::grammar::Refusal;
use crate::job::Job;
use crate::service::Service;
use crate::sink::{Sink, Update};

/// Dropping it cancels the work.
pub struct Running {
    work: Arc<Work>,
    /// It holds at most a context of tokens for each choice, so a client that reads slowly never holds up the batch.
    updates: UnboundedReceiver<(usize, Update)>,
    /// The choices that are under way.
    answers: HashMap<usize, Answer>,
    tickets: HashMap<usize, Ticket>,
    submitted: usize,
}

struct Work {
    job: Job,
    prompts: Vec<Prompt>,
    /// The length of each prompt, with its images.
    lengths: Vec<usize>,
    updates: UnboundedSender<(usize, Update)>,
}

impl Work {
    fn submit(&self, choice: usize, service: &Service) -> Result<Ticket> {
        let refusal = Refusal::default();
        let (request, parser) = self.job.request(choice, &self.prompts, &refusal, service)?;
        let mut sink = Sink::new(&self.job, service, parser, refusal, (choice, self.updates.clone()));
        Ok(service.engine.submit(request, move |event| sink.take(event))?)
    }
}

impl Running {
    /// Submits the first choice, so that what is wrong with the job is a refusal and not a reply that fails.
    /// Tokenizing and compiling a grammar can take a while, so it runs off the server's thread.
    pub fn start(job: Job, service: &Service) -> Result<Self> {
        let (prompts, lengths) = job.checked_prompts(service)?;
        let (sender, updates) = unbounded_channel();
        let work = Arc::new(Work { job, prompts, lengths, updates: sender });
        let tickets = HashMap::from([(0, work.submit(0, service)?)]);
        let mut running = Self { work, updates, answers: HashMap::new(), tickets, submitted: 0 };
        running.open_answer();
        Ok(running)
    }

    fn open_answer(&mut self) {
        let prompt_tokens = self.work.lengths[self.submitted / self.work.job.samples];
        self.answers.insert(self.submitted, Answer::new(self.submitted, prompt_tokens));
        self.submitted += 1;
    }

    fn submit_next(&mut self, service: &Arc<Service>) {
        let (choice, has_room) = (self.submitted, self.answers.len() < service.engine.plan().parallel);
        let is_reading = self.answers.get(&(choice - 1)).is_some_and(|answer| answer.tokens.is_empty());
        if choice < self.work.job.choices() && has_room && !is_reading {
            self.open_answer();
            let (work, service) = (Arc::clone(&self.work), Arc::clone(service));
            tokio::task::spawn_blocking(move || {
                let update = work.submit(choice, &service).map_or_else(Update::Failed, Update::Submitted);
                work.updates.send((choice, update)).ok();
            });
        }
    }

    /// Waits until a choice has changed. Dropping the future loses nothing.
    pub async fn advance(&mut self, service: &Arc<Service>) -> Result<(usize, Step)> {
        loop {
            self.submit_next(service);
            let (choice, update) = self.updates.recv().await.expect("the work has a sender");
            let Some(answer) = self.answers.get_mut(&choice) else { continue };
            let step = match update {
                Update::Submitted(ticket) => {
                    self.tickets.insert(choice, ticket);
                    continue;
                }
                Update::Failed(error) => return Err(error),
                Update::Progress { cached, scores } => {
                    (answer.cached_tokens, answer.scores) = (cached, scores);
                    Step::default()
                }
                Update::Token(token, deltas) => answer.extend(token, deltas),
                Update::Done(outcome, deltas) => answer.end(outcome, deltas),
            };
            return Ok((choice, step));
        }
    }

    pub fn answer(&self, choice: usize) -> &Answer {
        &self.answers[&choice]
    }

    /// Takes a choice that has ended, which makes room for another.
    pub fn take(&mut self, choice: usize) -> Answer {
        self.tickets.remove(&choice);
        self.answers.remove(&choice).expect("a choice ends once")
    }

    pub fn is_over(&self) -> bool {
        self.answers.is_empty() && self.submitted == self.work.job.choices()
    }
}
