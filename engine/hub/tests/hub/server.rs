//! Enough of Hugging Face's protocol to serve the repository `owner/repo`, with faults to order.

use crate::{hash, sha256};
use serde_json::json;
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use strata_hub::Hub;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to one request for a file.
pub enum Fault {
    CutAfter(usize),
    /// The same, but the connection stays open.
    #[cfg(unix)]
    StallAfter(usize),
    IgnoreRange,
    FlipLastByte,
    Status(u16),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub faults: VecDeque<Fault>,
    pub token: Option<&'static str>,
    pub is_down: bool,
    is_stalled: bool,
    /// The name and the first byte of each request for a file.
    pub fetched: Vec<(String, usize)>,
}

pub struct Server {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request: Vec<_> = lines.collect();
                let response = shared.lock().unwrap().answer(&request);
                let _ = stream.write_all(&response);
                stalled.extend(std::mem::take(&mut shared.lock().unwrap().is_stalled).then_some(stream));
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn hub(&self, dir: &Path) -> Hub {
        let mut hub = crate::hub(dir);
        (hub.endpoint, hub.offline) = (self.endpoint.clone(), false);
        hub
    }
}

fn response(status: u16, header: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} X\r\n{header}connection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

impl State {
    fn answer(&mut self, request: &[String]) -> Vec<u8> {
        let path = request[0].split(' ').nth(1).unwrap();
        let header = |start| request.iter().find_map(|line| line.strip_prefix(start));
        if self.is_down {
            Vec::new()
        } else if self.token != header("authorization: Bearer ") {
            response(401, "", b"")
        } else if path == "/api/models/owner/repo/revision/main" {
            response(200, "", json!({"sha": COMMIT}).to_string().as_bytes())
        } else if let Some(query) = path.strip_prefix(&format!("/api/models/owner/repo/tree/{COMMIT}?")) {
            self.list(query.strip_prefix("cursor=").map_or(0, |page| page.parse().unwrap()))
        } else if let Some(name) = path.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/")) {
            response(302, &format!("location: /content/{name}\r\n"), b"")
        } else if let Some(name) = path.strip_prefix("/content/") {
            // Like Hugging Face with its largest files, it wants a range with both ends.
            let ends = header("range: bytes=").and_then(|range| range.split_once('-'));
            match ends.map(|(first, last)| (first.parse(), last.parse::<usize>())) {
                Some((Ok(first), Ok(last))) => self.send(&name.replace("%20", " "), first..last + 1),
                _ => response(400, "", b""),
            }
        } else {
            response(404, "", b"")
        }
    }

    /// Two files a page.
    fn list(&self, page: usize) -> Vec<u8> {
        let entries = self.files.iter().skip(2 * page).take(2).map(|(path, bytes)| {
            let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            let oid = hash(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &object);
            let lfs = (!path.ends_with(".json")).then(|| json!({"oid": sha256(bytes), "size": bytes.len()}));
            json!({"type": "file", "path": path, "size": bytes.len(), "oid": oid, "lfs": lfs})
        });
        let next = format!("link: </tree?cursor={}>; rel=\"next\"\r\n", page + 1);
        let link = if 2 * page + 2 < self.files.len() { &next } else { "" };
        response(200, link, json!(entries.collect::<Vec<_>>()).to_string().as_bytes())
    }

    fn send(&mut self, name: &str, Range { start, end }: Range<usize>) -> Vec<u8> {
        self.fetched.push((name.into(), start));
        let bytes = &self.files[name];
        let range = format!("content-range: bytes {start}-{}/{}\r\n", end - 1, bytes.len());
        let mut reply = response(206, &range, &bytes[start..end]);
        let head = reply.len() - (end - start);
        match self.faults.pop_front() {
            Some(Fault::CutAfter(sent)) => reply.truncate(head + sent),
            #[cfg(unix)]
            Some(Fault::StallAfter(sent)) => {
                reply.truncate(head + sent);
                self.is_stalled = true;
            }
            Some(Fault::IgnoreRange) => reply = response(200, "", bytes),
            Some(Fault::FlipLastByte) => *reply.last_mut().unwrap() ^= 1,
            Some(Fault::Status(status)) => reply = response(status, "", b""),
            None => {}
        }
        reply
    }
}
