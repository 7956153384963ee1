//! What all requests share.

use std::sync::{Arc, OnceLock};

use strata_runtime::{Engine, Error};
use strata_text::{Chat, ChatTemplate, Message, Tokenizer};
use tokio::sync::{Semaphore, SetOnce};

use crate::Args;
use crate::error::{ApiError, Result};
use crate::grammar::Grammars;
use crate::metrics::Metrics;

pub struct Service {
    pub engine: Engine,
    pub template: Arc<ChatTemplate>,
    pub args: Args,
    pub name: String,
    pub metrics: Metrics,
    /// A request holds a permit from before its body is read until its reply ends, which bounds the memory of all.
    pub admission: Arc<Semaphore>,
    /// Set when a server that is stopping waits no longer for the requests under way.
    pub closed: SetOnce<()>,
    grammars: OnceLock<Result<Grammars>>,
}

impl Service {
    pub fn new(engine: Engine, args: Args, template: Option<&str>) -> strata_runtime::Result<Self> {
        let template = match template {
            None => Arc::clone(engine.chat_template()),
            Some(source) => {
                let template = ChatTemplate::new(source, engine.tokenizer());
                let trial = template.render(&Chat::from(vec![Message::user("Hello")]));
                trial.map_err(|error| Error::Refused(format!("--chat-template-file: {error}")))?;
                Arc::new(template)
            }
        };
        Ok(Self {
            name: args.alias.clone().unwrap_or_else(|| engine.name().to_owned()),
            admission: Arc::new(Semaphore::new(engine.plan().parallel + usize::from(args.max_queue))),
            metrics: Metrics::default(),
            closed: SetOnce::new(),
            grammars: OnceLock::new(),
            engine,
            template,
            args,
        })
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        self.engine.tokenizer()
    }

    /// Built on first use, as indexing the vocabulary would delay every start.
    pub fn grammars(&self) -> Result<&Grammars> {
        let grammars = self.grammars.get_or_init(|| Grammars::new(self.tokenizer(), self.template.syntax()));
        grammars.as_ref().map_err(ApiError::clone)
    }
}
