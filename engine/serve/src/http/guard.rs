//! Who may ask: the API key, and which web pages.

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_REQUEST_HEADERS, AUTHORIZATION, ORIGIN, VARY,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Shared, refuse};
use crate::error::ApiError;

pub async fn guard(State(service): State<Shared>, request: Request, next: Next) -> Response {
    let response = match request.headers().get(ORIGIN).cloned() {
        None => keyed(&service, request, next).await,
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
    let public = ["/health", "/v1/health"].contains(&request.uri().path());
    if public || service.args.api_key.as_ref().is_none_or(|key| carries(request.headers(), key)) {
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
