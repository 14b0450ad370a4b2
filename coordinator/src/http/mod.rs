//! The HTTP port: the dashboard, the status, metrics and predictions, and who may have which.

mod metrics;
mod model;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use axum::extract::connect_info::{ConnectInfo, Connected};
use axum::extract::{Path, Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::{IncomingStream, Listener};
use axum::{Json, Router};
use lockstep_common::Kernels;
use lockstep_proto::{Token, wire};
use rayon::ThreadPool;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore, watch};

use crate::connections::{Caller, Connection, LimitedListener};
use crate::desk::Desk;
use crate::driver::Stopping;

/// Of the process's descriptors. Each connection may also have a file open.
const TRUSTED_SIXTEENTHS: usize = 1;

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
    /// Held while a model is in memory, so that there is one at a time.
    model_turn: Arc<Mutex<()>>,
    /// A permit for each byte of the pictures that may be in memory together.
    picture_bytes: Arc<Semaphore>,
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
        .route("/predict", post(model::predict))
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
        .with_state(Service {
            desk,
            kernels,
            pool: pool.build()?.into(),
            model_turn: Arc::default(),
            picture_bytes: Semaphore::new(2 * model::PICTURE_BYTES).into(),
        });
    let listener = LimitedListener::new(listener, TRUSTED_SIXTEENTHS)?;
    let service = router.into_make_service_with_connect_info::<Caller>();
    handle.spawn(axum::serve(listener, service).into_future());
    Ok(())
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
        stream.io().caller()
    }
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
) -> Answer<impl IntoResponse> {
    let body = Body::from_stream(service.desk.result(id, name).await?);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body))
}

async fn admit(
    State(door): State<Door>,
    ConnectInfo(caller): ConnectInfo<Caller>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let given = request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
    caller.has_asked(door.token.borrow().admits_viewer(given));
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
