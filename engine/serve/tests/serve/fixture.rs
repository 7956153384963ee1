//! A running server, and a client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use strata_runtime::{Engine, Options};
use strata_serve::{Args, Server, Stopper};

pub const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const CONTEXT: usize = 8192;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// The model, and its encoder of images.
pub static FILES: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
    let hub = strata_hub::Hub::from_vars(|name| (name == "STRATA_CACHE").then(|| env!("CARGO_TARGET_TMPDIR").into()));
    ["synth:qwen35moe-small:q8_0", "synth:qwen35moe-small-mmproj"].map(|name| hub.resolve(name).unwrap())
});

/// For the tests that do not care who else is asking.
pub static SHARED: LazyLock<Fixture> = LazyLock::new(|| Fixture::start(4, |_| {}));

pub struct Fixture {
    pub address: SocketAddr,
    stop: Option<Stopper>,
    thread: Option<JoinHandle<strata_runtime::Result<()>>>,
    /// Holds a model that is this server's alone.
    pub folder: Option<tempfile::TempDir>,
}

pub struct Response {
    pub status: u16,
    /// In small letters.
    pub head: String,
    pub body: BufReader<TcpStream>,
}

pub fn engine(model: &Path, parallel: usize) -> Engine {
    let options = json!({
        "model": model, "mmproj": FILES[1], "image_max_tokens": 16,
        "device": "cpu", "threads": 1, "max_context": CONTEXT, "parallel": parallel,
    });
    Engine::open(&serde_json::from_value::<Options>(options).unwrap()).unwrap()
}

impl Fixture {
    pub fn start(parallel: usize, configure: impl FnOnce(&mut Args)) -> Self {
        Self::around(engine(&FILES[0], parallel), configure)
    }

    pub fn around(engine: Engine, configure: impl FnOnce(&mut Args)) -> Self {
        let mut args = Args::default();
        args.port = 0;
        args.chat_template_file = Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/serve/reasoning.jinja"));
        configure(&mut args);
        let server = Server::bind(&args).unwrap();
        let (address, stop) = (server.address(), server.stopper());
        let thread = std::thread::spawn(move || server.serve(engine));
        Self { address, stop: Some(stop), thread: Some(thread), folder: None }
    }

    pub fn drain(&mut self) {
        self.stop.take().iter().for_each(Stopper::stop);
    }

    /// HTTP/1.0, so that a streamed body is not cut into chunks.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let request = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    pub fn request(&self, line: &str, headers: &str, body: &str) -> Response {
        let (mut body, mut head) = (BufReader::new(self.send(line, headers, body)), String::new());
        while body.read_line(&mut head).unwrap() > 2 {}
        Response { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body }
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.request(&format!("POST {path}"), "", &body.to_string())
    }

    pub fn get(&self, path: &str) -> Response {
        self.request(&format!("GET {path}"), "", "")
    }

    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).json(200)
    }

    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        self.post(path, &with(body, json!({ "stream": true }))).events()
    }

    /// What the model would read for a request to one of the three routes of chats.
    #[track_caller]
    pub fn prompt(&self, route: &str, body: &Value) -> String {
        let path = format!("{}/apply-template", if route == CHAT { "" } else { route });
        self.ask(&path, body)["prompt"].as_str().unwrap().to_owned()
    }

    pub fn tokens(&self, text: &str) -> Vec<u64> {
        serde_json::from_value(self.ask("/tokenize", &json!({ "content": text }))["tokens"].take()).unwrap()
    }

    /// Request fields that make the model write these two single tokens by turns, as long as it may.
    pub fn alternating(&self, first: &str, second: &str) -> Value {
        let bias = [(first, 1000), (second, 900)].map(|(text, bias)| json!([self.tokens(text)[0], bias]));
        json!({ "logit_bias": bias, "repeat_last_n": 1, "presence_penalty": 200, "temperature": 0 })
    }

    pub fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").text();
        page.lines().find_map(|line| line.strip_prefix(&format!("strata_{name} "))).unwrap().parse().unwrap()
    }

    pub fn wait_for(&self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < PATIENCE, "{name} never became {value}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.drain();
        let ended = self.thread.take().map(JoinHandle::join);
        assert!(matches!(ended, Some(Ok(Ok(())))) || std::thread::panicking());
    }
}

impl Response {
    pub fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        let (found, text) = (self.status, self.text());
        assert_eq!(found, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The data of each event. `[DONE]` is a string.
    #[track_caller]
    pub fn events(self) -> Vec<Value> {
        let (status, text) = (self.status, self.text());
        assert_eq!(status, 200, "{text}");
        let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() }).collect()
    }
}

pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The strings at `pointer` in every event that has one, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

pub fn user(text: &str) -> Value {
    json!([{ "role": "user", "content": text }])
}

/// A greedy chat without reasoning, which most routes accept.
pub fn hello(max_tokens: usize) -> Value {
    json!({ "messages": user("hello"), "max_tokens": max_tokens, "temperature": 0, "enable_thinking": false })
}

/// A schema that only `{"unit": "c", "days": 3}` fits.
pub fn narrow_schema() -> Value {
    let properties = json!({ "unit": { "type": "string", "enum": ["c"] }, "days": { "type": "integer", "const": 3 } });
    json!({ "type": "object", "properties": properties, "required": ["unit", "days"], "additionalProperties": false })
}
