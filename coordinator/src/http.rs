//! The HTTP port: `/health` and `/status`.

use std::net::IpAddr;

use axum::extract::State;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use lockstep_proto::{Token, wire};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::driver::Handle;

type Refusal = (StatusCode, &'static str);

#[derive(Clone)]
struct Service {
    handle: Handle,
    token: watch::Receiver<Token>,
    is_status_open: bool,
}

pub(crate) fn serve(
    listener: TcpListener,
    handle: Handle,
    token: watch::Receiver<Token>,
    is_status_open: bool,
) {
    let router = Router::new()
        .route("/health", get(async || "ok\n"))
        .route("/status", get(status))
        .fallback(async || (StatusCode::NOT_FOUND, "there are /status and /health\n"))
        .with_state(Service { handle: handle.clone(), token, is_status_open });
    handle.spawn(axum::serve(listener, router).into_future());
}

async fn status(
    State(service): State<Service>,
    headers: HeaderMap,
) -> Result<Json<wire::Status>, Refusal> {
    service.authorize(&headers)?;
    let status = service.handle.status().await;
    status.map(Json).ok_or((StatusCode::SERVICE_UNAVAILABLE, "the coordinator is stopping\n"))
}

impl Service {
    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let value = |name| headers.get(name).map(|value| value.as_bytes());
        let host = value(header::HOST).unwrap_or_default();
        if value(header::ORIGIN).is_some_and(|origin| origin.strip_prefix(b"http://") != Some(host))
        {
            Err((StatusCode::FORBIDDEN, "a page of another origin may not read this\n"))
        } else if self.token.borrow().admits(value(header::AUTHORIZATION)) {
            Ok(())
        } else if !self.is_status_open {
            Err((StatusCode::UNAUTHORIZED, "send the header `Authorization: Bearer TOKEN`\n"))
        } else if !cannot_be_rebound(host) {
            Err((StatusCode::FORBIDDEN, "without the token, ask for localhost or an IP address\n"))
        } else {
            Ok(())
        }
    }
}

/// A web page can point a name of its own at this machine, and so make the status its own origin.
fn cannot_be_rebound(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
