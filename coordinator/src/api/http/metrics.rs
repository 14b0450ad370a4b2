//! The status in Prometheus's text format.

use anyhow::Result;
use lockstep_proto::wire::{self, JobStatus};
use lockstep_proto::{JobState, TIME_PARTS, WorkerState};
use prometheus::{Counter, CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use strum::VariantArray;

/// A metric's name, its help text, and its value for a job.
type JobMetric = (&'static str, &'static str, fn(&JobStatus) -> Option<f64>);

const JOB_METRICS: [JobMetric; 7] = [
    ("job_steps_done", "The steps that the job has taken.", |job| Some(job.step as f64)),
    ("job_steps_planned", "The job's length in steps.", |job| Some(job.steps as f64)),
    ("job_loss", "The training loss of the last epoch.", |job| job.loss),
    ("job_test_accuracy_ratio", "After the last epoch.", |job| job.test_accuracy),
    ("job_validation_accuracy_ratio", "After the last epoch.", |job| job.validation_accuracy),
    ("job_samples_per_second", "While the job runs.", |job| job.samples_per_second),
    ("job_remaining_seconds", "At the present pace.", |job| job.seconds_left),
];

pub(super) fn render(status: &wire::Status) -> Result<String> {
    let registry = Registry::new();
    let options = |name: &str, help: &str| Opts::new(name, help).namespace("lockstep");
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(options(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };

    let jobs = gauge("jobs", "The jobs in each state.", &["state"])?;
    for &state in JobState::VARIANTS {
        let count = status.jobs.iter().filter(|job| job.state() == state).count();
        jobs.with_label_values(&[state.to_string()]).set(count as f64);
    }
    // Prometheus keeps the label `job` for itself.
    for (name, help, value_of) in JOB_METRICS {
        let metric = gauge(name, help, &["job_id", "name"])?;
        for (job, value) in status.jobs.iter().filter_map(|job| Some((job, value_of(job)?))) {
            metric.with_label_values(&[&job.id, &job.name]).set(value);
        }
    }
    let parts =
        gauge("job_step_seconds", "Where a step's time goes.", &["job_id", "name", "part"])?;
    for (job, step) in status.jobs.iter().filter_map(|job| Some((job, job.step_seconds?))) {
        for (part, seconds) in TIME_PARTS.into_iter().zip(step.parts()) {
            parts.with_label_values(&[&job.id, &job.name, part]).set(seconds);
        }
    }

    let workers = gauge("workers", "The workers in each state.", &["state"])?;
    for &state in WorkerState::VARIANTS {
        let count =
            status.workers.iter().filter(|worker| worker.state.parse() == Ok(state)).count();
        workers.with_label_values(&[state.to_string()]).set(count as f64);
    }
    let shards = gauge("worker_shards", "The shards that the worker computes.", &["worker"])?;
    let samples = options("worker_samples_total", "The samples computed since the worker joined.");
    let samples = CounterVec::new(samples, &["worker"])?;
    registry.register(Box::new(samples.clone()))?;
    // Workers of one name are added up.
    for worker in &status.workers {
        shards.with_label_values(&[&worker.name]).add(worker.shards.len() as f64);
        samples.with_label_values(&[&worker.name]).inc_by(worker.samples as f64);
    }
    let deciding = options("deciding_seconds_total", "The processor time of all decisions.");
    let deciding = Counter::with_opts(deciding)?;
    deciding.inc_by(status.deciding_seconds);
    registry.register(Box::new(deciding))?;
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
