//! An HTTP error, with its reason as text.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::runtime::handle::Stopping;

pub(super) struct Refusal(pub StatusCode, pub String);

pub(super) type Answer<T> = Result<T, Refusal>;

impl From<anyhow::Error> for Refusal {
    /// A well-formed request fails only because the page, the job or its results are missing.
    fn from(error: anyhow::Error) -> Self {
        let is_stopping = error.is::<Stopping>();
        let code =
            if is_stopping { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NOT_FOUND };
        Self(code, format!("{error:#}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}
