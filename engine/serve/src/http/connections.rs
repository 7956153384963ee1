//! Accepts connections, and closes those that would hold the server up: silent ones, and those that stop reading.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use futures_util::future::{Either, select};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep, sleep, timeout};

/// A connection that has been silent for this long gives way to a new one, or to a server that is stopping.
const SILENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// How long a request's head may take to come, counted from the reply before.
    pub head: Duration,
    /// How long a client may take no byte of a reply.
    pub write: Duration,
}

impl Limits {
    /// For a server that admits this many requests. Many systems give a process 1,024 files.
    pub fn new(requests: usize) -> Self {
        Self { connections: (requests + 64).max(768), head: Duration::from_secs(30), write: Duration::from_secs(20) }
    }
}

/// While this lives, its connection is at work, and is not closed for its silence.
pub type Work = Arc<()>;

/// What a connection is doing. Each of its requests has this among its extensions.
pub struct Activity {
    work: Work,
    last_byte: Mutex<Instant>,
    is_writing: AtomicBool,
}

impl Activity {
    pub fn work(&self) -> Work {
        Arc::clone(&self.work)
    }

    fn touch(&self) {
        *self.last_byte.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    /// For how long it has been idle, if that is long enough to close it.
    fn silence(&self) -> Option<Duration> {
        let is_idle = Arc::strong_count(&self.work) == 1 && !self.is_writing.load(Relaxed);
        let silence = self.last_byte.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
        (is_idle && silence >= SILENCE).then_some(silence)
    }
}

/// Serves until `draining` is set, and then until the requests under way are answered.
pub async fn serve(listener: TcpListener, router: Router, limits: Limits, draining: Arc<SetOnce<()>>) {
    let mut open: Vec<(JoinHandle<()>, Arc<Activity>)> = Vec::new();
    while let Either::Right((accepted, _)) = select(pin!(draining.wait()), pin!(listener.accept())).await {
        // A failure means that the process is out of files, or that the client has gone already.
        let mut lacks_room = accepted.is_err();
        if let Ok((stream, _)) = accepted {
            let last_byte = Mutex::new(Instant::now());
            let activity = Arc::new(Activity { work: Work::default(), last_byte, is_writing: AtomicBool::new(false) });
            let socket = Socket { stream, activity: Arc::clone(&activity), patience: limits.write, stalled: None };
            open.push((tokio::spawn(answer(socket, router.clone(), limits, Arc::clone(&draining))), activity));
        }
        open.retain(|(task, _)| !task.is_finished());
        while !draining.initialized() && (std::mem::take(&mut lacks_room) || open.len() >= limits.connections) {
            let silent = open.iter().enumerate().filter_map(|(at, (_, activity))| Some((activity.silence()?, at)));
            match silent.max() {
                Some((_, at)) => open.swap_remove(at).0.abort(),
                None => sleep(SILENCE / 8).await,
            }
            tokio::task::yield_now().await;
            open.retain(|(task, _)| !task.is_finished());
        }
    }
    drop(listener);
    for (mut task, activity) in open {
        while activity.silence().is_none() && timeout(SILENCE, &mut task).await.is_err() {}
        task.abort();
    }
}

async fn answer(socket: Socket, router: Router, limits: Limits, draining: Arc<SetOnce<()>>) {
    // Without this, a token may wait for the acknowledgement of the one before.
    socket.stream.set_nodelay(true).ok();
    let (activity, router) = (Arc::clone(&socket.activity), TowerToHyperService::new(router));
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(Arc::clone(&activity));
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(limits.head);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    if let Either::Right(_) = select(connection.as_mut(), pin!(draining.wait())).await {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}

/// A stream that notes its activity, and fails once it has taken nothing for too long.
struct Socket {
    stream: TcpStream,
    activity: Arc<Activity>,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer).map_ok(|()| self.activity.touch())
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let (written, patience) = (Pin::new(&mut self.stream).poll_write_vectored(context, parts), self.patience);
        self.activity.is_writing.store(written.is_pending(), Relaxed);
        if written.is_ready() {
            self.stalled = None;
            self.activity.touch();
            return written;
        }
        self.stalled.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context).map(|()| {
            tracing::info!("closing a connection whose client has read nothing for {} s", patience.as_secs());
            Err(io::ErrorKind::TimedOut.into())
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::sync::mpsc;

    use axum::body::Body;
    use axum::routing::get;

    use super::*;

    const NEVER: Duration = Duration::from_secs(3600);

    /// Runs `client` beside a server whose `/endless` streams for ever, and then stops the server. The receiver hears
    /// when such a stream is dropped.
    fn beside_a_server<T>(limits: Limits, client: impl FnOnce(&dyn Fn(&str) -> TcpStream, mpsc::Receiver<()>) -> T) {
        let (listener, (sender, dropped)) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let (address, draining) = (listener.local_addr().unwrap(), Arc::new(SetOnce::new()));
        let (sender, stop) = (Arc::new(Mutex::new(Some(sender))), Arc::clone(&draining));
        let endless = async move || {
            let held = sender.lock().unwrap().take();
            Body::from_stream(futures_util::stream::repeat_with(move || {
                let _held = &held;
                io::Result::Ok(vec![0; 1 << 16])
            }))
        };
        let router = Router::new().route("/", get(async || "fine")).route("/endless", get(endless));
        let server = std::thread::spawn(move || {
            listener.set_nonblocking(true).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { serve(TcpListener::from_std(listener).unwrap(), router, limits, draining).await });
        });
        let connect = |text: &str| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream
                .set_read_timeout(Some(Duration::from_secs(120)))
                .and_then(|()| stream.write_all(text.as_bytes()))
                .unwrap();
            stream
        };
        let _still_open = client(&connect, dropped);
        stop.set(()).unwrap();
        server.join().unwrap();
    }

    #[test]
    fn a_client_that_stops_reading_loses_its_stream() {
        beside_a_server(
            Limits { connections: 9, head: NEVER, write: Duration::from_millis(50) },
            |connect, dropped| {
                let stream = connect("GET /endless HTTP/1.0\r\n\r\n");
                assert_eq!(dropped.recv_timeout(Duration::from_secs(120)), Err(mpsc::RecvTimeoutError::Disconnected));
                stream
            },
        );
    }

    #[test]
    fn silent_connections_give_way_to_a_request_and_to_a_stop() {
        beside_a_server(Limits { connections: 8, head: NEVER, write: NEVER }, |connect, _| {
            let silent: Vec<_> = ["", "GET / HTTP/1.1\r\nHo"].repeat(10).into_iter().map(connect).collect();
            assert!(io::read_to_string(connect("GET / HTTP/1.0\r\n\r\n")).unwrap().ends_with("fine"));
            silent
        });
    }

    #[test]
    fn half_a_head_is_waited_for_only_so_long() {
        beside_a_server(Limits { connections: 9, head: Duration::from_millis(50), write: NEVER }, |connect, _| {
            connect("GET / HTTP/1.1\r\nHo").read_to_end(&mut Vec::new()).unwrap();
        });
    }
}
