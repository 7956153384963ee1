//! Requests to Hugging Face, or to a mirror of it.

use super::Address;
use crate::names::{is_hash, is_name_char};
use crate::{Error, Hub, Result};
use serde_json::Value;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a whole file before it sends the first byte.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LISTING_PAGES: usize = 100;

/// The content of a file.
pub(super) struct Blob {
    /// SHA-256 for a file in Git LFS, and Git's own SHA-1 for the rest.
    pub(super) hash: String,
    pub(super) size: u64,
}

impl Blob {
    pub(super) fn has_size_of(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| found.len() == self.size)
    }
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub) -> Self {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the provider that has it is slow to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let is_local =
            hub.endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.host(), Some("localhost" | "127.0.0.1")));
        let config = Agent::config_builder()
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .tls_config(tls.build())
            .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files redirect to a content network, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(STALL_TIMEOUT));
        Self {
            agent: config.build().new_agent(),
            endpoint: hub.endpoint.trim_end_matches('/'),
            token: hub.token.as_deref(),
        }
    }

    /// The commit that a revision stands for, and its files.
    pub(super) fn list(&self, address: Address) -> Result<(String, Vec<(String, Blob)>)> {
        if !self.endpoint.starts_with("https://") && !self.endpoint.starts_with("http://") {
            return Err(Error::input(
                "HF_ENDPOINT",
                format!("`{}` must start with https:// or http://", self.endpoint),
            ));
        }
        let api = format!("{}/api/models/{}", self.endpoint, address.id);
        let url = format!("{api}/revision/{}", escape(address.revision));
        let (info, _) = self.json(&url)?;
        let commit = info["sha"].as_str().filter(|commit| is_hash(commit, 40));
        let commit = commit.ok_or_else(|| failure(&url, "the reply names no commit"))?;

        let (mut url, mut files) = (format!("{api}/tree/{commit}?recursive=true"), Vec::new());
        for _ in 0..MAX_LISTING_PAGES {
            let (page, next) = self.json(&url)?;
            for entry in page.as_array().into_iter().flatten().filter(|entry| entry["type"] == "file") {
                // A gated repository shows its files to everyone, but not their hashes.
                if entry["lfs"]["oid"].as_str().is_some_and(|hash| hash.starts_with('*')) {
                    return Err(self.refusal(&url, 403));
                }
                files.push(file(entry).ok_or_else(|| failure(&url, format!("the entry {entry} is not sound")))?);
            }
            match next {
                // Only the query is taken, since a mirror passes on links to the site that it copies.
                Some(query) => url = format!("{api}/tree/{commit}?{query}"),
                None => return Ok((commit.into(), files)),
            }
        }
        Err(failure(&url, "the list of files does not end"))
    }

    pub(super) fn file_url(&self, address: Address, commit: &str, path: &str) -> String {
        let path: Vec<_> = path.split('/').map(escape).collect();
        format!("{}/{}/resolve/{commit}/{}", self.endpoint, address.id, path.join("/"))
    }

    /// Asks for some bytes of a file. The server may send them all instead.
    pub(super) fn range(&self, url: &str, bytes: Range<u64>) -> Result<Response<Body>> {
        self.get(url, Some(bytes), None)
    }

    fn get(&self, url: &str, bytes: Option<Range<u64>>, timeout: Option<Duration>) -> Result<Response<Body>> {
        let mut request = self.agent.get(url).config().timeout_global(timeout).build();
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(bytes) = bytes.filter(|bytes| !bytes.is_empty()) {
            request = request.header("range", format!("bytes={}-{}", bytes.start, bytes.end - 1));
        }
        let response =
            request.call().map_err(|cause| failure(url, format!("{cause}; check the network and HF_ENDPOINT")))?;
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            status @ (401 | 403 | 404) => Err(self.refusal(url, status)),
            _ => Err(failure(url, format!("the server answered {}; try again later", response.status()))),
        }
    }

    /// A reply, and the query of its next page.
    fn json(&self, url: &str) -> Result<(Value, Option<String>)> {
        let mut response = self.get(url, None, Some(LISTING_TIMEOUT))?;
        let links = response.headers().get("link").and_then(|links| links.to_str().ok()).unwrap_or("");
        let next = links.split(',').find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
        let bytes = response.body_mut().read_to_vec().map_err(|cause| failure(url, cause))?;
        let not_json = |_| failure(url, "the reply is not JSON; is a login page or a proxy in the way?");
        Ok((serde_json::from_slice(&bytes).map_err(not_json)?, next))
    }

    /// The server does not tell a private repository from one that does not exist.
    fn refusal(&self, url: &str, status: u16) -> Error {
        let advice = match self.token {
            Some(_) => "check that HF_TOKEN is valid and that its account has accepted the model's terms",
            None => "if the model is private or gated, set HF_TOKEN",
        };
        Error::input(url, format!("not found, or not allowed (HTTP {status}); check the name, and {advice}"))
    }
}

/// An entry of a listing. Its path and its hash become names on disk, so they are checked.
fn file(entry: &Value) -> Option<(String, Blob)> {
    let is_plain = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['\\', '\0']);
    let path = entry["path"]
        .as_str()
        .filter(|path| path.split('/').all(is_plain) && !(cfg!(windows) && path.contains(':')))?;
    let (content, digits) = if entry["lfs"].is_object() { (&entry["lfs"], 64) } else { (entry, 40) };
    let hash = content["oid"].as_str().filter(|hash| is_hash(hash, digits))?;
    Some((path.into(), Blob { hash: hash.to_lowercase(), size: content["size"].as_u64()? }))
}

fn escape(text: &str) -> String {
    text.bytes()
        .map(|byte| if is_name_char(byte.into()) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

pub(super) fn failure(url: &str, problem: impl ToString) -> Error {
    Error::Download { url: url.into(), problem: problem.to_string() }
}
