//! Ctrl-C and SIGTERM. On Windows, Ctrl-Break and the closing of the console stand for SIGTERM.

use std::io;
use std::task::{Context, Poll};

/// A request from outside to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Signal {
    #[error("interrupted")]
    Interrupt,
    #[error("terminated")]
    Terminate,
}

impl Signal {
    /// The code that shells give a process that it ended.
    pub(crate) fn exit_code(self) -> u8 {
        match self {
            Self::Interrupt => 130,
            Self::Terminate => 143,
        }
    }
}

/// From now on a signal does not end the process, and is given to `handle` on another thread.
pub(crate) fn watch(mut handle: impl FnMut(Signal) + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut next = runtime.block_on(async { listen() })?;
    let watch = move || {
        loop {
            handle(runtime.block_on(std::future::poll_fn(&mut next)));
        }
    };
    std::thread::Builder::new().name("strata-signals".into()).spawn(watch).map(drop)
}

#[cfg(unix)]
fn listen() -> io::Result<impl FnMut(&mut Context) -> Poll<Signal>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(move |context: &mut Context| match terminate.poll_recv(context) {
        Poll::Ready(_) => Poll::Ready(Signal::Terminate),
        Poll::Pending => interrupt.poll_recv(context).map(|_| Signal::Interrupt),
    })
}

#[cfg(windows)]
fn listen() -> io::Result<impl FnMut(&mut Context) -> Poll<Signal>> {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
    let (mut interrupt, mut stop, mut close) = (ctrl_c()?, ctrl_break()?, ctrl_close()?);
    Ok(move |context: &mut Context| {
        if stop.poll_recv(context).is_ready() || close.poll_recv(context).is_ready() {
            return Poll::Ready(Signal::Terminate);
        }
        interrupt.poll_recv(context).map(|_| Signal::Interrupt)
    })
}
