//! What a finished job's model sees, gets wrong, and makes of a picture.
//!
//! Images travel as base64 of their bytes, row by row, with a pixel's channels side by side.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use lockstep_common::{Dataset, Model};
use lockstep_formats::{picture, write};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::{Answer, Refusal, Service};

/// Of the body of `POST /predict`.
pub(super) const PICTURE_BYTES: usize = 32 << 20;
/// A slower client would keep the others from their turn.
const PICTURE_TIMEOUT: Duration = Duration::from_secs(60);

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
    body: Body,
) -> Answer<Json<Value>> {
    let (body, room) = service.read_picture(body).await?;
    let status = service.desk.handle.status().await?;
    let latest_done = status.jobs.iter().find(|job| job.fingerprint.is_some());
    let latest_done =
        latest_done.map(|job| job.sweeps.last().map_or(&job.id, |point| &point.sweep));
    let name = job.as_ref().or(latest_done).context("no job is done, so there is no model")?;
    let id = lockstep_jobs::Selection::find(&status, name)?.best()?.id.clone();
    let kernels = service.kernels;
    let answer = service.with_model(id.clone(), move |model| {
        let pixels = picture::prepare_bytes(&body, &model).context("cannot use the picture")?;
        drop((body, room));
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
        let (_, weights) = &model.tensors()[0];
        let images = weights.outer_iter().take(UNITS.min(fitting(&model))).map(|unit| {
            let largest = unit.fold(f32::MIN_POSITIVE, |largest, weight| largest.max(weight.abs()));
            let bytes = unit.iter().map(|weight| (128.5 + 127.0 * (weight / largest)) as u8);
            BASE64_STANDARD.encode(bytes.collect::<Vec<_>>())
        });
        Ok(json!({"shape": model.shape, "units": weights.shape()[0], "images": images.collect::<Vec<_>>()}))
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
        let turn = self.model_turn.clone().lock_owned().await;
        let (mut file, pool) = (self.desk.model(id).await?, self.pool.clone());
        let load_and_work = move || {
            // The work goes on if the client hangs up, so it must keep the turn itself.
            let (_turn, mut bytes) = (turn, Vec::new());
            file.read_to_end(&mut bytes)?;
            let model = Model::decode(&bytes)?;
            drop(bytes);
            Ok(pool.install(|| work(model)))
        };
        tokio::task::spawn_blocking(load_and_work).await?
    }

    /// Waits for room in memory before it reads a byte. The permit stands for that room.
    async fn read_picture(&self, body: Body) -> Answer<(Bytes, OwnedSemaphorePermit)> {
        let too_large = || {
            let reason = format!("the picture is past the limit of {PICTURE_BYTES} bytes");
            Refusal(StatusCode::PAYLOAD_TOO_LARGE, reason)
        };
        let length = body.size_hint().upper().unwrap_or(PICTURE_BYTES as u64);
        if length > PICTURE_BYTES as u64 {
            return Err(too_large());
        }
        let room = self.picture_bytes.clone().acquire_many_owned(length as u32).await;
        let reading = axum::body::to_bytes(body, PICTURE_BYTES);
        match tokio::time::timeout(PICTURE_TIMEOUT, reading).await {
            Ok(Ok(bytes)) => Ok((bytes, room.expect("the semaphore is never closed"))),
            // Or the connection has broken, and then nobody reads the answer.
            Ok(Err(_)) => Err(too_large()),
            Err(_) => {
                Err(Refusal(StatusCode::REQUEST_TIMEOUT, "the picture came too slowly".into()))
            }
        }
    }
}

fn fitting(model: &Model) -> usize {
    IMAGE_BYTES / model.shape.pixels()
}
