//! A client for JSON and event streams, and with it the peer that speaks OpenAI's completions protocol.

use super::{Executor, Generation, Request, out_of_time};
use crate::error::Stop;
use crate::experiment::Peer;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::time::Instant;
use strata_text::{Encode, Tokenizer};
use ureq::tls::{RootCerts, TlsConfig};

pub struct Client {
    agent: ureq::Agent,
    base: String,
    key: Option<String>,
    pub deadline: Instant,
}

impl Client {
    pub fn new(base: &str, key: Option<String>, deadline: Instant) -> Self {
        #[allow(deprecated, reason = "the provider with post-quantum key exchange is slow to build")]
        let crypto = std::sync::Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
        // A proxy's delay would be timed as the peer's, and an idle connection may have been closed.
        let config = ureq::Agent::config_builder().proxy(None).max_idle_connections(0).http_status_as_error(false);
        let agent = config.max_redirects(0).tls_config(tls.build()).build().into();
        Self { agent, base: base.trim_end_matches('/').to_owned(), key, deadline }
    }

    fn stop(&self, error: impl std::fmt::Display) -> Stop {
        if Instant::now() >= self.deadline { out_of_time() } else { Stop::failed(format!("{}: {error}", self.base)) }
    }

    fn send(&self, path: &str, body: Option<&Value>) -> Result<ureq::Body, Stop> {
        let mut request = ureq::http::Request::builder().uri(format!("{}{path}", self.base));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let request =
            request.method(if body.is_some() { "POST" } else { "GET" }).header("content-type", "application/json");
        let request = request.body(body.map(Value::to_string).unwrap_or_default()).map_err(|error| self.stop(error))?;
        let limit = Some(self.deadline.saturating_duration_since(Instant::now()));
        let request = self.agent.configure_request(request).timeout_global(limit).build();
        let (head, mut body) = self.agent.run(request).map_err(|error| self.stop(error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let message = format!("{path} answered {}: {:.300}", head.status, body.read_to_string().unwrap_or_default());
        Err(if head.status == 400 { Stop::Refused(message) } else { self.stop(message) })
    }

    /// A GET, or a POST of `body`.
    pub fn json(&self, path: &str, body: Option<&Value>) -> Result<Value, Stop> {
        serde_json::from_reader(BufReader::new(self.send(path, body)?.into_reader())).map_err(|error| self.stop(error))
    }

    /// Posts each request when it is due. For each it returns the events, with the seconds since then.
    pub fn streams(
        &self,
        path: &str,
        requests: &[Request],
        body: impl Fn(&Request) -> Value,
    ) -> Result<Vec<Vec<(f64, Value)>>, Stop> {
        let with_sampling = |request: &Request| {
            let mut body = body(request);
            for (key, value) in json!(request.sampling).as_object().into_iter().flatten() {
                body[key] = value.clone();
            }
            body
        };
        let bodies: Vec<_> = requests.iter().map(with_sampling).collect();
        let start = Instant::now();
        if requests.last().is_some_and(|last| last.delay > (self.deadline - start).as_secs_f64()) {
            return Err(out_of_time());
        }
        let stream = |body, due: Instant| {
            let mut events = Vec::new();
            for line in BufReader::new(self.send(path, Some(body))?.into_reader()).lines() {
                let (line, seconds) = (line.map_err(|error| self.stop(error))?, due.elapsed().as_secs_f64());
                let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|data| *data != "[DONE]") else {
                    continue;
                };
                let event: Value = serde_json::from_str(data).map_err(|error| self.stop(error))?;
                if let Some(error) = event.get("error") {
                    return Err(self.stop(error));
                }
                events.push((seconds, event));
            }
            Ok(events)
        };
        std::thread::scope(|scope| {
            let post = |(request, body): (&Request, _)| {
                let due = request.wait_until_due(start);
                scope.spawn(move || stream(body, due))
            };
            let threads: Vec<_> = requests.iter().zip(&bodies).map(post).collect();
            threads.into_iter().map(|thread| thread.join().expect("a client does not panic")).collect()
        })
    }
}

/// The count at a JSON pointer.
pub fn count(event: &Value, pointer: &str) -> Option<usize> {
    event.pointer(pointer)?.as_u64().map(|count| count as usize)
}

/// A server that somebody else runs. It gets prompts as text, since not every server takes ids.
pub struct OpenAi<'a> {
    client: Client,
    model: String,
    tokenizer: &'a Tokenizer,
}

impl<'a> OpenAi<'a> {
    pub fn new(peer: &Peer, url: &str, tokenizer: &'a Tokenizer, deadline: Instant) -> Result<Self, Stop> {
        let key = |name| std::env::var(name).map_err(|_| Stop::Refused(format!("the variable {name} is not set")));
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let client = Client::new(url, peer.api_key_env.as_ref().map(key).transpose()?, deadline);
        let model = match &peer.model {
            Some(model) => model.clone(),
            None => client.json("/v1/models", None)?["data"][0]["id"].as_str().unwrap_or_default().to_owned(),
        };
        Ok(Self { client, model, tokenizer })
    }

    fn reply(&self, events: Vec<(f64, Value)>) -> Result<Generation, Stop> {
        let (mut reply, mut text) = (Generation::default(), String::new());
        for (seconds, event) in &events {
            if let Some(piece) = event["choices"][0]["text"].as_str().filter(|piece| !piece.is_empty()) {
                reply.arrivals.push(*seconds);
                text += piece;
            }
            reply.prompt_tokens = count(event, "/usage/prompt_tokens").unwrap_or(reply.prompt_tokens);
            reply.generated = count(event, "/usage/completion_tokens").unwrap_or(reply.generated);
            reply.cached_tokens =
                count(event, "/usage/prompt_tokens_details/cached_tokens").unwrap_or(reply.cached_tokens);
        }
        if reply.generated == 0 || reply.arrivals.is_empty() {
            return Err(self.client.stop("the stream had no text or no `usage`, so its tokens cannot be counted"));
        }
        Ok(Generation { tokens: self.tokenizer.encode_with(&text, Encode::TEXT), ..reply })
    }
}

impl Executor for OpenAi<'_> {
    fn generate(&mut self, requests: &[Request]) -> Result<Vec<Generation>, Stop> {
        let body = |request: &Request| {
            let own = request.tokens.strip_prefix(&self.tokenizer.encode("")[..]).unwrap_or(&request.tokens);
            json!({
                "model": self.model, "prompt": self.tokenizer.decode(own), "max_tokens": request.new_tokens,
                "temperature": 0, "stream": true, "stream_options": { "include_usage": true },
                "ignore_eos": true, "cache_prompt": request.reuse,
            })
        };
        let streams = self.client.streams("/v1/completions", requests, body)?;
        streams.into_iter().map(|events| self.reply(events)).collect()
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.client.deadline = deadline;
    }
}
