//! The server's life: listen, serve, drain.

use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use strata_runtime::{Engine, Error, Result};
use tokio::sync::{SetOnce, mpsc};

use crate::http::connections::{self, Limits};
use crate::service::Service;
use crate::{Args, http};

/// Threads that parse, render and tokenize. Few, so that a burst of requests leaves the cores to the model.
const PREPARING_THREADS: usize = 2;
/// Compiling a schema recurses through its references.
const PREPARING_STACK_BYTES: usize = 64 << 20;
/// How often the engine is asked whether it still works.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// How long cancelled requests have to say so, as a client may have stopped reading.
const FAREWELL: Duration = Duration::from_secs(1);

/// A bound port. Binding comes before the model is loaded, so that a port in use is reported at once.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    args: Args,
    template: Option<String>,
    stopper: Stopper,
    stops: mpsc::UnboundedReceiver<()>,
}

/// Stops a [`Server`].
#[derive(Clone, Debug)]
pub struct Stopper(mpsc::UnboundedSender<()>);

impl Stopper {
    /// The first call lets the requests under way finish, and the second cancels them.
    pub fn stop(&self) {
        let _ = self.0.send(());
    }
}

impl Server {
    /// Checks the arguments and starts to listen.
    pub fn bind(args: &Args) -> Result<Self> {
        if args.api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic())) {
            return Err(Error::Refused("--api-key must be printable ASCII without spaces, and not empty".into()));
        }
        if let Some(origin) = args.cors_origin.iter().find(|it| !it.contains("://") && *it != "*") {
            return Err(Error::Refused(format!("--cors-origin is {origin:?}, but must be like http://localhost:3000")));
        }
        let template = args.chat_template_file.as_ref().map(|path| {
            strata_system::read_text(strata_system::expand_home(path))
                .map_err(|cause| Error::Refused(format!("cannot read the chat template {}: {cause}", path.display())))
        });
        let template = template.transpose()?;
        let Args { host, port, .. } = args;
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), *port)).map_err(|cause| {
            Error::Refused(format!("cannot listen on {host} port {port}: {cause}; choose another --host or --port"))
        })?;
        let address = listener.local_addr().map_err(failed)?;
        if let Some(warning) = exposure(address, args) {
            tracing::warn!("{warning}");
        }
        let (stopper, stops) = mpsc::unbounded_channel();
        Ok(Self { listener, address, args: args.clone(), template, stopper: Stopper(stopper), stops })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A handle that stops it from any thread.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves on this thread until it is [stopped](Stopper::stop). If the engine stops for good, that is the error.
    pub fn serve(mut self, engine: Engine) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(PREPARING_THREADS)
            .thread_stack_size(PREPARING_STACK_BYTES)
            .build()
            .map_err(failed)?;
        let patience = Duration::from_secs(self.args.drain_seconds.into());
        let service = Arc::new(Service::new(engine, self.args, self.address, self.template.as_deref())?);
        let served = runtime.block_on(async {
            self.listener.set_nonblocking(true)?;
            let (listener, draining) = (tokio::net::TcpListener::from_std(self.listener)?, Arc::new(SetOnce::new()));
            let limits = Limits::new(service.admission.available_permits());
            let mut serving = pin!(connections::serve(listener, http::router(&service), limits, Arc::clone(&draining)));
            tracing::info!("serving {} at http://{}", service.name, self.address);
            let stopped = async {
                while tokio::time::timeout(HEALTH_INTERVAL, self.stops.recv()).await.is_err()
                    && service.engine.health().is_ok()
                {}
            };
            select(&mut serving, pin!(stopped)).await;
            draining.set(()).ok();
            tracing::info!("stopping: the requests under way have {} s to finish", patience.as_secs());
            if let Either::Right(_) =
                select(&mut serving, pin!(tokio::time::timeout(patience, self.stops.recv()))).await
            {
                tracing::warn!("cancelling the requests that are left");
                service.closed.set(()).ok();
                tokio::time::timeout(FAREWELL, serving).await.ok();
            }
            Ok(())
        });
        // The connections hold the engine, which must be dropped to save its parked conversations.
        drop(runtime);
        served.map_err(failed).and(service.engine.health())
    }
}

fn failed(cause: std::io::Error) -> Error {
    Error::Failed(format!("the server failed: {cause}"))
}

fn exposure(address: SocketAddr, args: &Args) -> Option<String> {
    (!address.ip().to_canonical().is_loopback() && args.api_key.is_none())
        .then(|| format!("anyone who can reach {address} can use this model; set --api-key"))
}

#[test]
fn only_an_open_address_without_a_key_earns_a_warning() {
    let warns = |address: &str, key: Option<&str>| {
        exposure(address.parse().unwrap(), &Args { api_key: key.map(str::to_owned), ..Args::default() }).is_some()
    };
    assert!(warns("0.0.0.0:80", None) && warns("[::]:80", None));
    assert!(!warns("0.0.0.0:80", Some("key")) && !warns("127.0.0.1:80", None) && !warns("[::1]:80", None));
}
