//! Who may ask: the API key, and which web pages.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_REQUEST_HEADERS, AUTHORIZATION, HOST, ORIGIN, VARY, VIA,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Shared, refuse};
use crate::error::ApiError;
use crate::service::Service;

/// Nobody on the internet can answer for a name under one of these, or for one without a dot.
const PRIVATE_DOMAINS: [&str; 5] = [".localhost", ".internal", ".local", ".home.arpa", ".lan"];
const FORWARDING: [&str; 4] = ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];

pub async fn guard(State(service): State<Shared>, request: Request, next: Next) -> Response {
    let response = match request.headers().get(ORIGIN).cloned() {
        None => match rebound_name(&service, &request) {
            Some(name) => {
                let message = format!(
                    "a web page may have pointed the name {name:?} at this server; allow it with --allow-host, or set \
                     --api-key"
                );
                refuse(ApiError::new(StatusCode::FORBIDDEN, message), request)
            }
            None => keyed(&service, request, next).await,
        },
        // Leaving out the CORS headers is not enough: a page could still make the model work, unseen.
        Some(origin) if !service.args.cors_origin.iter().any(|allowed| allows(allowed, &origin)) => {
            let message = format!("requests from the origin {origin:?} are refused; allow it with --cors-origin");
            refuse(ApiError::new(StatusCode::FORBIDDEN, message), request)
        }
        Some(origin) => {
            let mut response = match *request.method() {
                Method::OPTIONS => preflight(request.headers()),
                _ => keyed(&service, request, next).await,
            };
            response.headers_mut().extend([(ACCESS_CONTROL_ALLOW_ORIGIN, origin), (VARY, ORIGIN.into())]);
            response
        }
    };
    service.metrics.responded(response.status());
    response
}

/// The request's host, if a page that was loaded under that name could be asking. Such a page is of the same origin, so
/// its GET has no `Origin`.
fn rebound_name(service: &Service, request: &Request) -> Option<String> {
    let headers = request.headers();
    let host = String::from_utf8_lossy(headers.get(HOST).filter(|_| service.trusts_loopback)?.as_bytes());
    let name = host_name(&host);
    let is_private = !name.contains('.')
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain));
    let mut given = service.args.allow_host.iter().chain(&service.args.cors_origin).chain([&service.args.host]);
    let is_allowed = given.any(|given| host_name(given) == name) || service.args.allow_host.iter().any(|it| it == "*");
    // A page cannot send `Via`. It can send the other headers of a proxy, but not a POST without its `Origin`.
    let is_forwarded = FORWARDING.iter().any(|&name| headers.contains_key(name));
    let is_proxied =
        headers.contains_key(VIA) || is_forwarded && (request.method() == Method::POST || is_public(request));
    (!is_private && !is_allowed && !is_proxied).then_some(name)
}

/// The name in a `Host` or an origin.
fn host_name(text: &str) -> String {
    let host = text.split_once("://").map_or(text, |(_, rest)| rest).trim_end_matches('/');
    let name = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name);
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn is_public(request: &Request) -> bool {
    ["/health", "/v1/health"].contains(&request.uri().path())
}

fn allows(allowed: &str, origin: &HeaderValue) -> bool {
    allowed == "*" || allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes())
}

fn preflight(headers: &HeaderMap) -> Response {
    let mut response = (StatusCode::NO_CONTENT, [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response();
    if let Some(names) = headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

async fn keyed(service: &Shared, request: Request, next: Next) -> Response {
    if is_public(&request) || service.args.api_key.as_ref().is_none_or(|key| carries(request.headers(), key)) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    refuse(ApiError::new(StatusCode::UNAUTHORIZED, message), request)
}

fn carries(headers: &HeaderMap, key: &str) -> bool {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given.trim());
    [bearer, text("x-api-key")].into_iter().flatten().any(|given| same(given, key))
}

/// Takes the same time wherever the two differ.
fn same(given: &str, key: &str) -> bool {
    let difference = given.bytes().zip(key.bytes()).fold(0, |bits, (a, b)| std::hint::black_box(bits | (a ^ b)));
    given.len() == key.len() && difference == 0
}
