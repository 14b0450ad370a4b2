//! A finished job's model over HTTP: its predictions, its mistakes and its first layer's weights.
//!
//! Images travel as base64 of their bytes, row by row, with a pixel's channels side by side.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, HttpBody};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use lockstep_common::{Dataset, Kernels, Model};
use lockstep_formats::{picture, write};
use lockstep_jobs::Selection;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::refusal::{Answer, Refusal};
use crate::api::service::JobService;

/// The largest body of `POST /predict`.
const PICTURE_BYTES: usize = 32 << 20;
/// A slower upload would hold memory that other clients are waiting for.
const PICTURE_TIMEOUT: Duration = Duration::from_secs(60);

/// How many of each the dashboard has room for.
const MAX_CONFUSION_CLASSES: usize = 64;
const MAX_MISTAKES: usize = 1000;
const MAX_UNITS: usize = 64;
/// The most that the images in one answer take together.
const IMAGE_BYTES: usize = 2 << 20;

#[derive(Clone)]
struct Models {
    jobs: Arc<JobService>,
    kernels: Kernels,
    /// It has one thread, so that viewers cannot take more than a core from training.
    pool: Arc<ThreadPool>,
    /// Held while a model is in memory, so that there is one at a time.
    model_lock: Arc<Mutex<()>>,
    /// A permit for each byte of the pictures that may be in memory together.
    picture_bytes: Arc<Semaphore>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PredictQuery {
    job: Option<String>,
}

pub(super) fn routes<S>(jobs: Arc<JobService>, kernels: Kernels) -> Result<Router<S>> {
    let pool = ThreadPoolBuilder::new().num_threads(1).build()?.into();
    let picture_bytes = Semaphore::new(2 * PICTURE_BYTES).into();
    Ok(Router::new()
        .route("/predict", post(predict))
        .route("/jobs/{id}/evaluation", get(evaluation))
        .route("/jobs/{id}/weights", get(weights))
        .with_state(Models { jobs, kernels, pool, model_lock: Arc::default(), picture_bytes }))
}

/// The body is a picture. Without `?job=`, the latest submission that has a model answers.
async fn predict(
    State(models): State<Models>,
    Query(PredictQuery { job }): Query<PredictQuery>,
    body: Body,
) -> Answer<Json<Value>> {
    let (body, room) = models.read_picture(body).await?;
    let status = models.jobs.handle.status().await?;
    let done = status.jobs.iter().find(|job| job.fingerprint.is_some());
    let latest_done = done.map(|job| job.sweeps.last().map_or(&job.id, |point| &point.sweep));
    let name = job.as_ref().or(latest_done).context("no job is done, so there is no model")?;
    let id = Selection::find(&status, name)?.best()?.id.clone();
    let kernels = models.kernels;
    let spare_bytes = models.jobs.handle.call(|cluster, _| cluster.spare_bytes()).await?;
    let answer = models.with_model(id.clone(), move |model| {
        picture::check_memory(&body, spare_bytes).context("cannot use the picture")?;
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

/// Evaluates the model on the job's test set.
async fn evaluation(State(models): State<Models>, Path(id): Path<String>) -> Answer<Json<Value>> {
    let data = models.jobs.record(&id).await?.ticket.data;
    let (state, kernels) = (models.jobs.state.clone(), models.kernels);
    let answer = models.with_model(id, move |model| {
        let test = &state.inputs.load(&data, None)?.data.test;
        let evaluation = model.evaluate(kernels, test)?;
        let rows = || evaluation.confusion().collect::<Vec<_>>();
        let mistake = |&[sample, label, predicted]: &[usize; 3]| {
            let image = BASE64_STANDARD.encode(test.image(sample));
            json!({"index": sample, "label": label, "predicted": predicted, "image": image})
        };
        let shown =
            evaluation.mistakes.iter().take(MAX_MISTAKES.min(IMAGE_BYTES / model.shape.pixels()));
        Ok(json!({
            "classes": model.classes,
            "shape": model.shape,
            "correct": evaluation.correct(),
            "total": evaluation.total(),
            "confusion": (model.classes.len() <= MAX_CONFUSION_CLASSES).then(rows),
            "mistakes": shown.map(mistake).collect::<Vec<_>>(),
        }))
    });
    Ok(Json(answer.await??))
}

/// The weights of the first layer's first units or filters, as images. In each, 128 stands for zero,
/// and 1 or 255 for the largest weight.
async fn weights(State(models): State<Models>, Path(id): Path<String>) -> Answer<Json<Value>> {
    let answer = models.with_model(id, |model| {
        let (shape, units) = model.first_weights();
        let images = units.iter().take(MAX_UNITS.min(IMAGE_BYTES / shape.pixels())).map(|unit| {
            let largest = unit.fold(f32::MIN_POSITIVE, |largest, weight| largest.max(weight.abs()));
            let bytes = unit.iter().map(|weight| (128.5 + 127.0 * (weight / largest)) as u8);
            BASE64_STANDARD.encode(bytes.collect::<Vec<_>>())
        });
        Ok(json!({"shape": shape, "units": units.len(), "images": images.collect::<Vec<_>>()}))
    });
    Ok(Json(answer.await??))
}

impl Models {
    /// The outer error says that there is no such model, and the inner one is that of `work`.
    async fn with_model(
        &self,
        id: String,
        work: impl FnOnce(Model) -> Result<Value> + Send + 'static,
    ) -> Result<Result<Value>> {
        let guard = self.model_lock.clone().lock_owned().await;
        let (mut file, pool) = (self.jobs.model(&id).await?, self.pool.clone());
        let load_and_work = move || {
            // The work goes on if the client hangs up, so it must hold the lock itself.
            let (_guard, mut bytes) = (guard, Vec::new());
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
