//! Who may read what over HTTP.

use std::net::IpAddr;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use lockstep_proto::Token;
use tokio::sync::watch;

use super::refusal::{Answer, Refusal};
use crate::api::connections::Caller;

/// The rule for a group of routes.
#[derive(Clone)]
pub(super) struct Access {
    pub token: watch::Receiver<Token>,
    /// Whether they can be read without the token.
    pub is_public: bool,
}

pub(super) async fn check(
    State(access): State<Access>,
    ConnectInfo(caller): ConnectInfo<Caller>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let [host, origin, authorization] = [header::HOST, header::ORIGIN, header::AUTHORIZATION]
        .map(|name| request.headers().get(name).map(HeaderValue::as_bytes));
    let has_token = access.token.borrow().admits_viewer(authorization);
    caller.record_request(has_token);
    let host = host.unwrap_or_default();
    let is_own = |origin: &[u8]| {
        origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://")) == Some(host)
    };
    let (code, reason) = if !origin.is_none_or(is_own) {
        (StatusCode::FORBIDDEN, "a page of another origin may not read this")
    } else if !has_token && !access.is_public {
        (StatusCode::UNAUTHORIZED, "send the header `Authorization: Bearer TOKEN`")
    } else if !has_token && !is_localhost_or_address(host) {
        // DNS rebinding: a page could point its own name at this machine, and so share its origin.
        (StatusCode::FORBIDDEN, "without the token, ask for localhost or an IP address")
    } else {
        return Ok(next.run(request).await);
    };
    Err(Refusal(code, reason.to_owned()))
}

fn is_localhost_or_address(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
