//! The HTTP port: the dashboard, the status, metrics and predictions, and who may have which.

mod metrics;
mod model;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{DefaultBodyLimit, Path, Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use lockstep_common::Kernels;
use lockstep_proto::{Token, wire};
use rayon::ThreadPool;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::desk::Desk;
use crate::driver::Stopping;

/// Of the body of `POST /predict`.
const PICTURE_BYTES: usize = 32 << 20;

/// The page loads nothing from elsewhere, and runs no script but its own files.
const POLICY: &str = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'";

macro_rules! dashboard {
    ($($path:literal: $kind:literal => $file:literal),* $(,)?) => {
        [$(($path, $kind, include_str!(concat!("../../dashboard/", $file)))),*]
    };
}

const DASHBOARD: &[(&str, &str, &str)] = &dashboard![
    "/": "text/html; charset=utf-8" => "index.html",
    "/icon.svg": "image/svg+xml" => "icon.svg",
    "/style.css": "text/css" => "style.css",
    "/main.js": "text/javascript" => "main.js",
    "/api.js": "text/javascript" => "api.js",
    "/chart.js": "text/javascript" => "chart.js",
    "/cluster.js": "text/javascript" => "cluster.js",
    "/job.js": "text/javascript" => "job.js",
    "/model.js": "text/javascript" => "model.js",
    "/pad.js": "text/javascript" => "pad.js",
    "/view.js": "text/javascript" => "view.js",
];

#[derive(Clone)]
struct Service {
    desk: Arc<Desk>,
    kernels: Kernels,
    /// One thread, so that lookers-on cannot take more than a core from training.
    pool: Arc<ThreadPool>,
}

#[derive(Clone)]
struct Door {
    token: watch::Receiver<Token>,
    is_open: bool,
}

struct Refusal(StatusCode, String);

type Answer<T> = Result<T, Refusal>;

pub(crate) fn serve(
    listener: TcpListener,
    desk: Arc<Desk>,
    kernels: Kernels,
    token: watch::Receiver<Token>,
    is_status_open: bool,
) -> Result<()> {
    let door = |is_open| from_fn_with_state(Door { token: token.clone(), is_open }, admit);
    let figures = Router::new()
        .route("/status", get(status))
        .route("/metrics", get(metrics::metrics))
        .route("/jobs/{id}/epochs", get(epochs))
        .route_layer(door(is_status_open));
    let models = Router::new()
        .route("/signed-in", get(async || StatusCode::NO_CONTENT))
        .route("/predict", post(model::predict).layer(DefaultBodyLimit::max(PICTURE_BYTES)))
        .route("/jobs/{id}/evaluation", get(model::evaluation))
        .route("/jobs/{id}/weights", get(model::weights))
        .route("/jobs/{id}/files/{name}", get(file))
        .route_layer(door(false));
    let mut router = figures.merge(models).route("/health", get(async || "ok\n"));
    for &(path, kind, text) in DASHBOARD {
        router = router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)));
    }
    let (handle, pool) = (desk.handle.clone(), rayon::ThreadPoolBuilder::new().num_threads(1));
    let router = router
        .fallback(async || {
            (StatusCode::NOT_FOUND, "there is no such page; the dashboard is at /\n")
        })
        .layer(map_response(harden))
        .with_state(Service { desk, kernels, pool: pool.build()?.into() });
    handle.spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn status(State(service): State<Service>) -> Answer<Json<wire::Status>> {
    Ok(Json(service.desk.handle.status().await?))
}

#[derive(Deserialize)]
struct After {
    #[serde(default)]
    after: u64,
}

async fn epochs(
    State(service): State<Service>,
    Path(id): Path<String>,
    Query(After { after }): Query<After>,
) -> Answer<Json<Vec<wire::Epoch>>> {
    Ok(Json(service.desk.epochs(id, after).await?))
}

async fn file(
    State(service): State<Service>,
    Path((id, name)): Path<(String, String)>,
) -> Answer<Vec<u8>> {
    Ok(service.desk.result(id, name).await?)
}

async fn admit(State(door): State<Door>, request: Request, next: Next) -> Answer<Response> {
    door.check(request.headers())?;
    Ok(next.run(request).await)
}

impl Door {
    fn check(&self, headers: &HeaderMap) -> Answer<()> {
        let value = |name| headers.get(name).map(HeaderValue::as_bytes);
        let host = value(header::HOST).unwrap_or_default();
        let is_own = |origin: &[u8]| {
            origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://")) == Some(host)
        };
        let (code, reason) = if !value(header::ORIGIN).is_none_or(is_own) {
            (StatusCode::FORBIDDEN, "a page of another origin may not read this")
        } else if self.token.borrow().admits_viewer(value(header::AUTHORIZATION)) {
            return Ok(());
        } else if !self.is_open {
            (StatusCode::UNAUTHORIZED, "send the header `Authorization: Bearer TOKEN`")
        } else if !cannot_be_rebound(host) {
            (StatusCode::FORBIDDEN, "without the token, ask for localhost or an IP address")
        } else {
            return Ok(());
        };
        Err(Refusal(code, reason.to_owned()))
    }
}

/// A web page can point a name of its own at this machine, and so make the status its own origin.
fn cannot_be_rebound(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}

async fn harden(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

impl From<anyhow::Error> for Refusal {
    /// What a valid request can lack is the job, or its results.
    fn from(error: anyhow::Error) -> Self {
        let is_passing = error.is::<Stopping>();
        let code = if is_passing { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND };
        Self(code, format!("{error:#}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}
