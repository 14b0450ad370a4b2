//! What `train` and `submit --wait` print while their jobs run, and when they have ended.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail};
use lockstep_jobs::Selection;
use lockstep_jobs::{Epoch, Scores};
use lockstep_proto::wire::JobStatus;
use serde_json::{Value, json};

use crate::terminal::{self, PROGRESS};
use crate::{status, sweep};

pub struct Report {
    json: bool,
    /// The jobs of a sweep whose end has been printed.
    ended: RefCell<HashSet<String>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, ended: RefCell::default() }
    }

    pub fn event(&self, event: &str, mut fields: Value, text: &str) -> Result<()> {
        fields["event"] = event.into();
        terminal::print(&if self.json { fields.to_string() } else { text.to_owned() })
    }

    pub fn epoch(&self, epoch: &Epoch, epochs: u64) -> Result<()> {
        self.event("epoch", json!(epoch), &terminal::epoch_line(epoch, epochs))
    }

    pub fn point(&self, step: u64, scores: &Scores) -> Result<()> {
        let mut fields = json!(scores);
        fields["step"] = step.into();
        self.event("eval", fields, &format!("step {step}  {}", terminal::accuracies(scores)))
    }

    /// Moves the bar, and prints a line for each job of a sweep that has ended since the last call.
    pub fn progress(&self, selection: &Selection) -> Result<()> {
        let jobs = &selection.jobs;
        PROGRESS.set_length(jobs.iter().map(|job| job.steps).sum());
        PROGRESS.set_position(
            jobs.iter().map(|job| if job.state().has_ended() { job.steps } else { job.step }).sum(),
        );
        let count = |state| jobs.iter().filter(|job| job.state == state).count();
        let hindrance =
            jobs.iter().find(|job| !job.state().has_ended()).filter(|_| count("running") == 0);
        PROGRESS.set_message(match hindrance {
            Some(job) if job.reason.is_empty() => job.state.clone(),
            Some(job) => terminal::one_line(&job.reason),
            None if selection.is_sweep() => {
                format!("{} of {} done, {} running", count("done"), jobs.len(), count("running"))
            }
            None => status::pace(jobs[0]).unwrap_or_default(),
        });

        for job in jobs.iter().filter(|job| selection.is_sweep() && job.state().has_ended()) {
            if self.ended.borrow_mut().insert(job.id.clone()) {
                let result = match &*job.state {
                    "done" => terminal::accuracies(&scores(job)),
                    _ => ending(job),
                };
                let settings = selection.settings(job);
                let text = format!(
                    "{}/{}  {}  {result}",
                    self.ended.borrow().len(),
                    jobs.len(),
                    settings.join(" ")
                );
                let mut fields = summary(job);
                fields["settings"] = json!(settings);
                self.event("job", fields, &text)?;
            }
        }
        Ok(())
    }

    /// The result, once all the jobs have ended. It is an error if none has a model. `model` is
    /// where the best one lies, if it is on this machine.
    pub fn end(&self, selection: &Selection, model: Option<&Path>) -> Result<()> {
        self.progress(selection)?;
        if selection.is_sweep() && !self.json {
            terminal::print(&format!("\n{}\n", sweep::table(selection)))?;
        } else if !selection.is_sweep() && selection.best().is_err() {
            bail!(ending(selection.jobs[0]));
        }
        // Not this command's own time, which may have been spent in a queue, or on a finished job.
        let seconds: f64 = selection.jobs.iter().map(|job| job.train_seconds).sum();
        let best = selection.best()?;
        let mut fields = summary(best);
        (fields["model"], fields["seconds"]) =
            (json!(model.map(Path::to_string_lossy)), seconds.into());
        let mut text = format!("done in {seconds:.1} s of training: ");
        if selection.is_sweep() {
            (fields["sweep"], fields["settings"]) =
                (selection.id.into(), json!(selection.settings(best)));
            text += &format!("the best is {}, with ", selection.settings(best).join(" "));
        }
        let fingerprint = best.fingerprint.as_deref().unwrap_or_default();
        text += &format!("{}, fingerprint {fingerprint}\n", terminal::accuracies(&scores(best)));
        text += &match model {
            Some(model) => format!("model: {}", model.display()),
            None => format!("to copy the results: lockstep fetch {} --out DIR", selection.id),
        };
        self.event("done", fields, &text)
    }
}

fn scores(job: &JobStatus) -> Scores {
    let JobStatus { test_accuracy, validation_accuracy, .. } = *job;
    Scores {
        test_accuracy: test_accuracy.unwrap_or_default(),
        validation_accuracy,
        train_accuracy: None,
    }
}

fn summary(job: &JobStatus) -> Value {
    let JobStatus { id, state, reason, test_accuracy, validation_accuracy, fingerprint, .. } = job;
    json!({
        "job": id, "state": state, "reason": reason, "fingerprint": fingerprint,
        "test_accuracy": test_accuracy, "validation_accuracy": validation_accuracy,
    })
}

/// Why a job has no model.
fn ending(job: &JobStatus) -> String {
    if job.reason.is_empty() {
        format!("job {} was {}", job.id, job.state)
    } else {
        job.reason.clone()
    }
}
