//! Routes, and what happens to every request before and after its protocol.

mod body;
pub mod connections;
mod guard;
mod reply;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use self::connections::{Activity, Work};
use crate::api::{anthropic, chat, completions, llama, models, responses};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::protocol::Reader;
use crate::running::Running;
use crate::service::{Service, WITH_FILES};

type Shared = Arc<Service>;

/// A request's place among those that are admitted.
type Permit = (OwnedSemaphorePermit, Option<Work>);

pub fn router(service: &Shared) -> Router {
    // People give clients a base URL with or without `/v1`.
    let both = |router: Router<Shared>, (path, route): (&str, MethodRouter<Shared>)| {
        router.route(path, route.clone()).route(&format!("/v1{path}"), route)
    };
    [
        ("/chat/completions", generate(chat::read)),
        ("/responses", generate(responses::read)),
        ("/models", describe(models::list)),
        ("/health", get(health)),
    ]
    .into_iter()
    .fold(Router::new(), both)
    .route("/v1/models/{*name}", describe(models::one))
    .route("/v1/completions", generate(completions::read))
    .route("/v1/messages", generate(anthropic::read))
    .route("/v1/messages/count_tokens", compute(anthropic::count_tokens))
    .route("/completion", generate(llama::read))
    .route("/completions", generate(llama::read))
    .route("/tokenize", compute(llama::tokenize))
    .route("/detokenize", compute(llama::detokenize))
    .route("/tokenizer_info", describe(llama::tokenizer_info))
    .route("/apply-template", compute(|body, service| llama::apply_template(chat::read, body, service)))
    .route(
        "/v1/responses/apply-template",
        compute(|body, service| llama::apply_template(responses::read, body, service)),
    )
    .route(
        "/v1/messages/apply-template",
        compute(|body, service| llama::apply_template(anthropic::read, body, service)),
    )
    .route("/props", describe(llama::props))
    .route("/metrics", get(metrics))
    .route("/", describe(|service| json!({ "server": "strata", "model": service.name, "openai_base_url": "/v1" })))
    .fallback(async |request| unrouted(StatusCode::NOT_FOUND, request))
    .method_not_allowed_fallback(async |request| unrouted(StatusCode::METHOD_NOT_ALLOWED, request))
    .layer(from_fn_with_state(Arc::clone(service), guard::guard))
    .with_state(Arc::clone(service))
}

/// A route that runs the model.
fn generate(read: Reader) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let dialect = Dialect::of_path(request.uri().path());
        let started = prepare(&service, request, move |body, service| {
            let (job, writer) = read(body, service)?;
            Ok((job.stream, Running::start(job, service)?, writer))
        });
        match started.await {
            Ok(((stream, running, writer), permit)) => {
                let reply = reply::Reply::new(service, running, writer, permit);
                if stream { reply.streamed() } else { reply.whole().await.unwrap_or_else(|it| refusal(&it, dialect)) }
            }
            Err(error) => refusal(&error, dialect),
        }
    })
}

/// A route that turns its body into JSON text.
fn compute(answer: fn(&Field, &Service) -> Result<String>) -> MethodRouter<Shared> {
    post(async move |State(service): State<Shared>, request: Request| {
        let dialect = Dialect::of_path(request.uri().path());
        prepare(&service, request, answer)
            .await
            .map_or_else(|it| refusal(&it, dialect), |(text, _)| json_response(text))
    })
}

fn describe(answer: fn(&Service) -> Value) -> MethodRouter<Shared> {
    get(async move |State(service): State<Shared>| json_response(answer(&service).to_string()))
}

async fn health(State(service): State<Shared>) -> Response {
    match service.engine.health() {
        Ok(()) => json_response(json!({ "status": "ok" }).to_string()),
        Err(error) => refusal(&error.into(), Dialect::Llama),
    }
}

async fn metrics(State(service): State<Shared>) -> Response {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], service.metrics.render(&service.engine)).into_response()
}

/// Reads a request's body, admits it, and gives it to `work` on another thread, so that streams never stall.
async fn prepare<T: Send + 'static>(
    service: &Shared,
    request: Request,
    work: impl FnOnce(&Field, &Service) -> Result<T> + Send + 'static,
) -> Result<(T, Permit)> {
    let activity = request.extensions().get::<Arc<Activity>>().cloned();
    let limit = usize::from(service.args.max_body_mib) << 20;
    let is_chat = ["/chat/", "/responses", "/messages"].iter().any(|part| request.uri().path().contains(part));
    let bytes = body::read(request.into_body(), limit * if is_chat { WITH_FILES } else { 1 }, &service.intake).await?;
    let Ok(place) = Arc::clone(&service.admission).try_acquire_owned() else {
        let message = format!("the queue of {} requests is full; retry, or raise --max-queue", service.args.max_queue);
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    };
    let permit = (place, activity.map(|activity| activity.work()));
    let service = Arc::clone(service);
    let task =
        tokio::task::spawn_blocking(move || Ok((work(&Field::root(&body::parse(&bytes, limit)?), &service)?, permit)));
    task.await.map_err(|error| ApiError::internal(format!("the request could not be prepared: {error}")))?
}

fn unrouted(status: StatusCode, request: Request) -> Response {
    refuse(ApiError::new(status, format!("there is no route {} {}", request.method(), request.uri().path())), request)
}

/// Refuses a request whose body was not read.
fn refuse(error: ApiError, request: Request) -> Response {
    let response = refusal(&error, Dialect::of_path(request.uri().path()));
    body::discard(request.into_body());
    response
}

fn refusal(error: &ApiError, dialect: Dialect) -> Response {
    let (status, message) = (error.status.as_u16(), &error.message);
    if error.status.is_server_error() {
        tracing::warn!("answered {status}: {message:?}");
    } else {
        tracing::info!("answered {status}: {message:?}");
    }
    let mut response = (error.status, json_response(error.body(dialect).to_string())).into_response();
    if error.status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

fn json_response(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}
