//! The HTTP port's routes: the dashboard, the status, metrics, models and predictions.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::connect_info::Connected;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::{IncomingStream, Listener};
use axum::{Json, Router};
use lockstep_common::Kernels;
use lockstep_jobs::Curve;
use lockstep_proto::{Token, wire};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::access::{self, Access};
use super::refusal::Answer;
use super::{metrics, models};
use crate::api::connections::{Caller, Connection, LimitedListener};
use crate::api::service::JobService;

/// The share of the process's file descriptors for callers with the token. Each may also have a
/// file open.
const TRUSTED_SIXTEENTHS: usize = 1;

/// The page loads nothing from elsewhere, and runs no script but its own files.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'";

#[derive(rust_embed::Embed)]
#[folder = "dashboard"]
struct Dashboard;

type Jobs = State<Arc<JobService>>;

#[derive(Deserialize)]
struct EpochsQuery {
    #[serde(default)]
    after: u64,
}

pub(crate) fn serve(
    listener: TcpListener,
    jobs: Arc<JobService>,
    kernels: Kernels,
    token: watch::Receiver<Token>,
    is_status_public: bool,
) -> Result<()> {
    let access =
        |is_public| from_fn_with_state(Access { token: token.clone(), is_public }, access::check);
    let status_routes = Router::new()
        .route("/status", get(status))
        .route("/metrics", get(metrics))
        .route("/jobs/{id}/epochs", get(epochs))
        .route("/jobs/{id}/curve", get(curve))
        .route_layer(access(is_status_public));
    let result_routes = models::routes(jobs.clone(), kernels)?
        .route("/signed-in", get(async || StatusCode::NO_CONTENT))
        .route("/jobs/{id}/files/{name}", get(file))
        .route_layer(access(false));
    let router = status_routes
        .merge(result_routes)
        .route("/health", get(async || "ok\n"))
        .fallback(dashboard)
        .layer(map_response(add_security_headers))
        .with_state(jobs.clone());
    let listener = LimitedListener::new(listener, TRUSTED_SIXTEENTHS)?;
    let service = router.into_make_service_with_connect_info::<Caller>();
    jobs.handle.spawn(axum::serve(listener, service).into_future());
    Ok(())
}

async fn status(State(jobs): Jobs) -> Answer<Json<wire::Status>> {
    Ok(Json(jobs.handle.status().await?))
}

async fn metrics(State(jobs): Jobs) -> Answer<impl IntoResponse> {
    let text = metrics::render(&jobs.handle.status().await?)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn epochs(
    State(jobs): Jobs,
    Path(id): Path<String>,
    Query(query): Query<EpochsQuery>,
) -> Answer<Json<Vec<wire::Epoch>>> {
    Ok(Json(jobs.epochs(id, query.after).await?))
}

async fn curve(State(jobs): Jobs, Path(id): Path<String>) -> Answer<Json<Curve>> {
    Ok(Json(jobs.curve(id).await?))
}

async fn file(
    State(jobs): Jobs,
    Path((id, name)): Path<(String, String)>,
) -> Answer<impl IntoResponse> {
    let body = Body::from_stream(jobs.result(&id, name).await?);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body))
}

async fn dashboard(uri: Uri) -> Answer<impl IntoResponse> {
    let name = uri.path().strip_prefix('/').filter(|name| !name.is_empty()).unwrap_or("index.html");
    let file = Dashboard::get(name).context("there is no such page; the dashboard is at /")?;
    let content_type = format!("{}; charset=utf-8", file.metadata.mimetype());
    Ok(([(header::CONTENT_TYPE, content_type)], file.data))
}

async fn add_security_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

impl Listener for LimitedListener {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        (LimitedListener::accept(self).await, ())
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Connected<IncomingStream<'_, LimitedListener>> for Caller {
    fn connect_info(stream: IncomingStream<LimitedListener>) -> Self {
        stream.io().caller.clone()
    }
}
