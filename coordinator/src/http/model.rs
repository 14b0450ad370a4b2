//! What a finished job's model sees, gets wrong, and makes of a picture.
//!
//! Images travel as base64 of their bytes, row by row, with a pixel's channels side by side.

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use lockstep_common::{Dataset, Model};
use lockstep_formats::{picture, write};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Refusal, Service};
use crate::storage::MODEL;

/// A page has no room for more.
const MATRIX_CLASSES: usize = 64;
const MISTAKES: usize = 1000;
const UNITS: usize = 64;
/// For the pixels of one answer.
const IMAGE_BYTES: usize = 2 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    job: Option<String>,
}

/// The body is a picture. Without `?job=`, the latest submission that has a model answers.
pub(super) async fn predict(
    State(service): State<Service>,
    Query(Choice { job }): Query<Choice>,
    body: Bytes,
) -> Answer<Json<Value>> {
    let status = service.desk.handle.status().await?;
    let latest_done = status.jobs.iter().find(|job| job.fingerprint.is_some());
    let latest_done =
        latest_done.map(|job| job.sweeps.last().map_or(&job.id, |point| &point.sweep));
    let name = job.as_ref().or(latest_done).context("no job is done, so there is no model")?;
    let id = status.select(name)?.best()?.id.clone();
    let kernels = service.kernels;
    let answer = service.with_model(id.clone(), move |model| {
        let pixels = picture::prepare_bytes(&body, &model).context("cannot use the picture")?;
        let image = Dataset::unlabelled(model.shape, pixels)?;
        let prediction = model.predict(kernels, &image)?.swap_remove(0);
        Ok(json!({
            "job": id,
            "label": write::label(&model.classes[prediction.class]),
            "probabilities": prediction.probabilities,
            "classes": model.classes,
            "shape": model.shape,
            "image": BASE64_STANDARD.encode(image.images()),
        }))
    });
    answer.await?.map(Json).map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("{error:#}")))
}

/// On the job's test set.
pub(super) async fn evaluation(
    State(service): State<Service>,
    Path(id): Path<String>,
) -> Answer<Json<Value>> {
    let data = service.desk.record(id.clone()).await?.ticket.data;
    let (state, kernels) = (service.desk.state.clone(), service.kernels);
    let answer = service.with_model(id, move |model| {
        let test = &state.inputs.load(&data, None)?.data.test;
        let evaluation = model.evaluate(kernels, test)?;
        let rows = || evaluation.confusion().collect::<Vec<_>>();
        let mistake = |&[sample, label, predicted]: &[usize; 3]| {
            let image = BASE64_STANDARD.encode(test.image(sample));
            json!({"index": sample, "label": label, "predicted": predicted, "image": image})
        };
        let shown = evaluation.mistakes.iter().take(MISTAKES.min(fitting(&model)));
        Ok(json!({
            "classes": model.classes,
            "shape": model.shape,
            "correct": evaluation.correct(),
            "total": evaluation.total(),
            "confusion": (model.classes.len() <= MATRIX_CLASSES).then(rows),
            "mistakes": shown.map(mistake).collect::<Vec<_>>(),
        }))
    });
    Ok(Json(answer.await??))
}

/// The first layer's first units. Each is scaled so that 128 is zero, and 1 or 255 its largest weight.
pub(super) async fn weights(
    State(service): State<Service>,
    Path(id): Path<String>,
) -> Answer<Json<Value>> {
    let answer = service.with_model(id, |model| {
        let (weights, _) = model.layers()[0];
        let images = weights.outer_iter().take(UNITS.min(fitting(&model))).map(|unit| {
            let largest = unit.fold(f32::MIN_POSITIVE, |largest, weight| largest.max(weight.abs()));
            let bytes = unit.iter().map(|weight| (128.5 + 127.0 * (weight / largest)) as u8);
            BASE64_STANDARD.encode(bytes.collect::<Vec<_>>())
        });
        Ok(json!({"shape": model.shape, "units": weights.nrows(), "images": images.collect::<Vec<_>>()}))
    });
    Ok(Json(answer.await??))
}

impl Service {
    /// The outer error says that there is no such model.
    async fn with_model(
        &self,
        id: String,
        work: impl FnOnce(Model) -> Result<Value> + Send + 'static,
    ) -> Result<Result<Value>> {
        let (path, pool) = (self.desk.result_path(id, MODEL).await?, self.pool.clone());
        let load_and_work = move || pool.install(|| Model::load(&path).map(work));
        tokio::task::spawn_blocking(load_and_work).await?
    }
}

fn fitting(model: &Model) -> usize {
    IMAGE_BYTES / model.shape.pixels()
}
