//! What `train` and `submit --wait` print while their jobs run, and when they have ended.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail};
use lockstep_jobs::{Epoch, Scores, Selection};
use lockstep_proto::{JobState, one_line, wire::JobStatus};
use serde_json::{Value, json};

use super::terminal::{self, PROGRESS};
use super::{status, sweep};

pub struct Report {
    json: bool,
    /// The jobs of a sweep whose end has been printed.
    ended: RefCell<HashSet<String>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, ended: RefCell::default() }
    }

    /// Prints `fields` as JSON, or else `text`.
    pub fn event(&self, event: &str, mut fields: Value, text: &str) -> Result<()> {
        fields["event"] = event.into();
        terminal::print(&if self.json { fields.to_string() } else { text.to_owned() })
    }

    pub fn epoch(&self, epoch: &Epoch, epochs: u64) -> Result<()> {
        self.event("epoch", json!(epoch), &terminal::epoch_line(epoch, epochs))
    }

    /// The scores that `--eval-every` asks for.
    pub fn evaluation(&self, step: u64, scores: &Scores) -> Result<()> {
        let mut fields = json!(scores);
        fields["step"] = step.into();
        self.event("eval", fields, &format!("step {step}  {}", terminal::accuracies(scores)))
    }

    /// Moves the bar, and prints a line for each job of a sweep that has ended since the last call.
    pub fn progress(&self, selection: &Selection) -> Result<()> {
        let jobs = &selection.jobs;
        PROGRESS.set_length(jobs.iter().map(|job| job.steps).sum());
        let steps = |job: &&JobStatus| if job.state().has_ended() { job.steps } else { job.step };
        PROGRESS.set_position(jobs.iter().map(steps).sum());
        let count = |state| jobs.iter().filter(|job| job.state() == state).count();
        let (done, running, total) = (count(JobState::Done), count(JobState::Running), jobs.len());
        // If no job runs, the first one that is held up says why.
        let held_up = jobs.iter().find(|job| running == 0 && !job.state().has_ended());
        PROGRESS.set_message(match held_up {
            Some(job) if job.reason.is_empty() => job.state.clone(),
            Some(job) => one_line(&job.reason),
            None if selection.is_sweep() => format!("{done} of {total} done, {running} running"),
            None => status::speed(jobs[0]).unwrap_or_default(),
        });

        let mut ended = self.ended.borrow_mut();
        for job in jobs.iter().filter(|job| selection.is_sweep() && job.state().has_ended()) {
            if ended.insert(job.id.clone()) {
                let result = match job.state() {
                    JobState::Done => accuracies(job),
                    _ => why_no_model(job),
                };
                let settings = selection.settings(job);
                let text = format!("{}/{total}  {}  {result}", ended.len(), settings.join(" "));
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
            bail!(why_no_model(selection.jobs[0]));
        }
        // The jobs' training time. This command's own would include waiting in the queue.
        let seconds: f64 = selection.jobs.iter().map(|job| job.train_seconds).sum();
        let best = selection.best()?;
        let mut fields = summary(best);
        fields["model"] = json!(model.map(Path::to_string_lossy));
        fields["seconds"] = seconds.into();
        let mut text = format!("done in {seconds:.1} s of training: ");
        if selection.is_sweep() {
            fields["sweep"] = selection.id.into();
            fields["settings"] = json!(selection.settings(best));
            text += &format!("the best is {}, with ", selection.settings(best).join(" "));
        }
        let fingerprint = best.fingerprint.as_deref().unwrap_or_default();
        text += &format!("{}, fingerprint {fingerprint}\n", accuracies(best));
        text += &match model {
            Some(model) => format!("model: {}", model.display()),
            None => format!("to copy the results: lockstep fetch {} --out DIR", selection.id),
        };
        self.event("done", fields, &text)
    }
}

fn accuracies(job: &JobStatus) -> String {
    let JobStatus { test_accuracy, validation_accuracy, .. } = *job;
    let test_accuracy = test_accuracy.unwrap_or_default();
    terminal::accuracies(&Scores { test_accuracy, validation_accuracy, train_accuracy: None })
}

fn summary(job: &JobStatus) -> Value {
    let JobStatus { id, state, reason, test_accuracy, validation_accuracy, fingerprint, .. } = job;
    json!({
        "job": id, "state": state, "reason": reason, "fingerprint": fingerprint,
        "test_accuracy": test_accuracy, "validation_accuracy": validation_accuracy,
    })
}

fn why_no_model(job: &JobStatus) -> String {
    let JobStatus { id, state, reason, .. } = job;
    if reason.is_empty() { format!("job {id} was {state}") } else { reason.clone() }
}
