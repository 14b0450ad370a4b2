//! `lockstep scale`: times the same steps of a job on local clusters of several sizes.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Args;
use lockstep::client::JobRequest;
use lockstep::local::{self, ClusterSize, LocalCoordinator, Outcome};
use lockstep_common::{Job, Plan, Recipe, limits};
use lockstep_coordinator::{JobFolder, Notice};
use lockstep_jobs::{Inputs, Settings, Spread, Submission, Ticket};
use serde_json::json;

use crate::flags::{self, ComputeFlags, JobDefinition};
use crate::output::files::{Content, Force, Outputs};
use crate::output::scaling::{self, Measurement, Scaling};
use crate::output::{report::Report, results, terminal};
use crate::{local_workers::LocalWorkers, signals::StopSignals};

/// Samples times parameters, of which one core gets through this many in a few seconds.
const STRETCH_WORK: u64 = 200_000_000_000;
/// Moving and updating the parameters in a round costs about as much as this many samples.
const ROUND_COST_IN_SAMPLES: usize = 200;
/// Even the smallest round waits for a round trip, so this many take seconds too.
const MAX_ROUNDS: u64 = 10_000;
const MIN_ROUNDS: u64 = 3;

/// Time a short stretch of a job with several numbers of local workers
#[derive(Args)]
#[command(after_help = "RECIPE defaults to `quick`. Starting the workers and loading their data \
    are not timed.\n\nExamples:\n  lockstep scale accurate --workers 1,2,4,8\n  \
    lockstep scale accurate --set batch_size=2000 --out runs/large-batch")]
pub struct Scale {
    #[command(flatten)]
    job: JobDefinition,

    /// The sizes to time [default: 1, 2, 4 and so on, as far as there are cores and shards]
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', value_parser = flags::count(limits::WORKERS))]
    workers: Vec<usize>,

    /// For each worker
    #[arg(long, value_name = "T", default_value_t = 1, value_parser = flags::count(limits::THREADS))]
    threads: usize,

    /// The steps to time at each size [default: a few seconds' worth, or the whole job if that is less]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU32>,

    /// The folder for scale.csv and scale.svg [default: runs/RECIPE-JOB_ID-scale]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Print a line of JSON for each size, and one at the end
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: ComputeFlags,
}

impl Scale {
    pub async fn run(self) -> Result<ExitCode> {
        let (JobRequest { submission, inputs, .. }, paths) =
            self.job.load("quick", &[], None).await?;
        let whole = Submission::new(&submission, &inputs)?.1.remove(0);
        let job = self.stretch(whole.job(&inputs)?)?;
        let clusters = self.sizes(&job.plan).into_iter().map(|size| self.cluster(&job, size));
        let clusters = clusters.collect::<Result<Vec<_>>>()?;

        let default_folder = || results::default_folder(&whole.name, &format!("{}-scale", job.id));
        let out = self.out.clone().unwrap_or_else(default_folder);
        let outputs = Outputs::new(self.force.force, paths);
        for (name, start) in scaling::FILES {
            // No two runs have the same times. The default folder keeps earlier ones in subfolders.
            let content =
                if self.out.is_some() { Content::Unknown } else { Content::StartsWith(start) };
            outputs.check(&out.join(name), content)?;
        }

        let (steps, network) = (job.plan.steps(), job.plan.network.to_string());
        terminal::note(&format!(
            "timing {steps} step(s) of {} ({network}), with {} thread(s) a worker",
            whole.name, self.threads
        ));
        let (mut signals, mut measurements) = (StopSignals::catch()?, Vec::new());
        for (ticket, size) in clusters {
            match self.measure(ticket, &size, &inputs, &mut signals).await? {
                Ok(measurement) => {
                    terminal::note(&format!(
                        "{} worker(s): {:.2} s",
                        size.workers, measurement.seconds
                    ));
                    measurements.push(measurement);
                }
                Err(code) => return Ok(code),
            }
        }

        let scaling = Scaling::new(steps, measurements)?;
        let (report, fingerprint) = (Report::new(self.json), scaling.fingerprint());
        for row in scaling.json().filter(|_| self.json) {
            report.event("size", row, "")?;
        }
        let text = format!("{}\n\nfingerprint {fingerprint} at every size", scaling.table());
        report.event(
            "done",
            json!({"job": job.id, "steps": steps, "fingerprint": fingerprint}),
            &text,
        )?;
        let (cores, shards) = (local::cores(), job.plan.shards() as usize);
        scaling.limits(self.threads, cores, shards).for_each(|remark| terminal::note(&remark));
        let files = scaling.files()?;
        outputs.write_all_keeping_old(&out, &files)?;
        terminal::note(&results::listing(&files, &out));
        Ok(ExitCode::SUCCESS)
    }

    /// The job, cut short. Its length follows from the job and not from this machine's speed, so
    /// that the fingerprint is the same everywhere.
    fn stretch(&self, whole: Job) -> Result<Job> {
        let steps =
            self.steps.map_or_else(|| default_steps(&whole.plan), |steps| steps.get().into());
        let (data, start) = whole.inputs();
        Job::new(Recipe { epochs: None, steps: Some(steps), ..whole.plan.recipe }, data, start)
    }

    fn sizes(&self, plan: &Plan) -> BTreeSet<usize> {
        if !self.workers.is_empty() {
            return self.workers.iter().copied().collect();
        }
        let largest = (local::cores() / self.threads).min(plan.shards() as usize).max(2);
        (0..=largest.ilog2()).map(|power| 1 << power).collect()
    }

    /// It is an error if the cluster does not fit the memory.
    fn cluster(&self, job: &Job, workers: usize) -> Result<(Ticket, ClusterSize)> {
        let spread = Spread::UpTo(NonZeroU32::try_from(workers as u32)?);
        // The job's clock starts only once `min_workers` have joined and loaded their shards.
        let ticket =
            Ticket::new(job, Settings { spread, min_workers: workers, ..Settings::default() });
        let (tickets, memory) = (std::slice::from_ref(&ticket), self.compute.memory_bytes());
        let size =
            ClusterSize::choose(&job.plan, tickets, Some(workers), Some(self.threads), memory)?;
        Ok((ticket, size))
    }

    /// Trains the job on a new cluster. If a signal stops that, it returns the code to exit with.
    async fn measure(
        &self,
        ticket: Ticket,
        size: &ClusterSize,
        inputs: &Inputs,
        signals: &mut StopSignals,
    ) -> Result<Result<Measurement, ExitCode>> {
        let scratch = tempfile::tempdir().context("cannot create a temporary folder")?;
        let (submission, folder) =
            (Submission::of_one(&ticket), JobFolder::open(scratch.path(), &ticket, false)?);
        let (kernels, shared) = (self.compute.kernels(), self.compute.shared_memory());
        let (jobs, memory) = (vec![(ticket, folder)], size.coordinator_bytes);
        let local =
            LocalCoordinator::start(inputs.clone(), submission, jobs, kernels, memory, shared)
                .await?;
        // With a cache, each worker would go on to load the others' shards during the timed steps.
        let mut workers = LocalWorkers::start(&local, size, &self.compute, &["--cache-mib=0"])?;

        let mut measurement = Measurement { size: size.workers, ..Measurement::default() };
        let on_notice = |_: &Ticket, notice: &Notice| {
            if let Notice::Epoch(epoch) = notice {
                measurement.add(epoch);
            }
            Ok(())
        };
        let interruption = async {
            tokio::select! {
                code = signals.next() => Ok(ExitCode::from(code)),
                Some(exit) = workers.next_exit() => bail!("a worker has ended ({})", exit?),
            }
        };
        let outcome = local.follow(on_notice, interruption).await;
        workers.end().await;
        let job = match outcome? {
            Outcome::Ended(mut status) => status.jobs.remove(0),
            Outcome::Interrupted(code) => return Ok(Err(code)),
        };
        Ok(Ok(Measurement { fingerprint: job.fingerprint.context(job.reason)?, ..measurement }))
    }
}

fn default_steps(plan: &Plan) -> u64 {
    let samples = plan.most_round_samples() + ROUND_COST_IN_SAMPLES;
    let rounds = STRETCH_WORK / (samples as u64 * plan.network.work());
    plan.steps().min(rounds.clamp(MIN_ROUNDS, MAX_ROUNDS) * plan.round(0).end)
}
