//! What all requests share.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use strata_runtime::{Engine, Error};
use strata_text::{ChatTemplate, Tokenizer};
use tokio::sync::{Semaphore, SetOnce};

use crate::Args;
use crate::error::{ApiError, Result};
use crate::grammar::Grammars;
use crate::metrics::Metrics;

/// With its inline files, a chat may be this many times the limit. An agent cannot take back a PDF that it has read.
pub const WITH_FILES: usize = 8;

pub struct Service {
    pub engine: Engine,
    pub template: Arc<ChatTemplate>,
    pub args: Args,
    pub name: String,
    pub metrics: Metrics,
    /// Only this machine can reach it, and that is all that guards it.
    pub trusts_loopback: bool,
    /// A request holds a permit from when its body has come until its reply ends, which bounds the memory of all.
    pub admission: Arc<Semaphore>,
    /// The bytes that the bodies which are still coming may take, so that a slow one holds nobody's place.
    pub intake: Semaphore,
    /// Set when a server that is stopping waits no longer for the requests under way.
    pub closed: SetOnce<()>,
    grammars: OnceLock<Result<Grammars>>,
}

impl Service {
    pub fn new(
        engine: Engine,
        args: Args,
        address: SocketAddr,
        template: Option<&str>,
    ) -> strata_runtime::Result<Self> {
        let template = match template {
            None => Arc::clone(engine.chat_template()),
            Some(text) => ChatTemplate::from_file(text, engine.tokenizer())
                .map_err(|error| Error::Refused(format!("--chat-template-file: {error}")))?
                .into(),
        };
        let places = engine.plan().parallel + usize::from(args.max_queue);
        Ok(Self {
            name: args.alias.clone().unwrap_or_else(|| engine.name().to_owned()),
            trusts_loopback: address.ip().to_canonical().is_loopback() && args.api_key.is_none(),
            admission: Arc::new(Semaphore::new(places)),
            intake: Semaphore::new((places + WITH_FILES) * (usize::from(args.max_body_mib) << 20)),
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
