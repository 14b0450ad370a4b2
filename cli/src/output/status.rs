//! Lays out a cluster's status, so that it fits the terminal.

use std::iter::{repeat, zip};
use std::time::Duration;

use console::{measure_text_width, truncate_str};
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use itertools::{Itertools, chain};
use lockstep_jobs::Scores;
use lockstep_proto::wire::{self, JobStatus, StepSeconds, WorkerStatus};
use lockstep_proto::{JobState, TIME_PARTS, one_line};

use super::terminal::{self, percent};

/// How many are listed without `--all`. Running jobs do not count.
const JOBS_LISTED: usize = 10;
const EVENTS_LISTED: usize = 5;

/// The columns that are dropped on a narrow terminal, the least useful first.
const OPTIONAL_COLUMNS: [&str; 5] = ["THREADS", "TRANSPORT", "SAMPLES", "FINGERPRINT", "SAMPLES/S"];

/// Where the status is shown.
#[derive(Clone, Copy)]
pub struct Screen {
    pub rows: usize,
    pub columns: usize,
}

/// A heading and items, of which the last ones are left out if the screen is too short.
struct List {
    heading: Vec<String>,
    /// The lines of each item.
    items: Vec<Vec<String>>,
    shown: usize,
    /// What the items are called in "and 5 more worker(s)".
    noun: &'static str,
}

/// How fast a running job goes.
pub fn speed(job: &JobStatus) -> Option<String> {
    let left = Duration::try_from_secs_f64(job.seconds_left?).ok()?;
    let rate = HumanCount(job.samples_per_second? as u64);
    Some(format!("{rate} samples/s, {} left", HumanDuration(left)))
}

pub fn render(status: &wire::Status, all: bool, screen: Screen) -> String {
    let mut lists = lists(status, all, screen.columns);
    let lines = |lists: &[List]| {
        let sections = lists.iter().map(List::lines).filter(|lines| !lines.is_empty());
        sections.collect_vec().join(&String::new())
    };
    while lines(&lists).len() > screen.rows {
        let reducible = lists.iter_mut().filter(|list| list.shown > 1);
        let Some(longest) = reducible.max_by_key(|list| list.lines().len()) else { break };
        longest.shown = screen.rows.min(longest.shown - 1);
    }
    let lines = lines(&lists).into_iter().take(screen.rows);
    lines.map(|line| truncate_str(&line, screen.columns, "…").into_owned()).join("\n")
}

/// The running jobs, the other jobs, the workers, the warnings and the events.
fn lists(status: &wire::Status, all: bool, columns: usize) -> [List; 5] {
    let (running, others): (Vec<_>, Vec<_>) =
        status.jobs.iter().partition(|job| job.state() == JobState::Running);
    let running = running.into_iter().map(|job| job_lines(job, columns)).collect();
    let running = List::new(Vec::new(), running, "running");

    let header = ["JOB", "NAME", "STATE", "EPOCH", "VALIDATION", "TEST", "FINGERPRINT"];
    let remark = |job: &JobStatus| {
        [job.reason.clone(), inputs(job)].iter().filter(|part| !part.is_empty()).join("; ")
    };
    let rows = others.iter().map(|job| (job_row(job), remark(job)));
    let mut jobs = List::table(header, rows.collect(), columns, "job(s), which --all lists");
    if status.jobs.is_empty() {
        jobs.heading = vec!["no jobs; `lockstep submit quick` starts one".to_owned()];
    }

    let header =
        ["WORKER", "STATE", "JOB", "SHARDS", "SAMPLES", "SAMPLES/S", "THREADS", "TRANSPORT"];
    let rows = status.workers.iter().map(|worker| (worker_row(worker), worker.reason.clone()));
    let mut workers = List::table(header, rows.collect(), columns, "worker(s)");
    if status.workers.is_empty() {
        workers.heading = vec!["no workers".to_owned()];
    }

    let warning = |text: &String| wrap("", &format!("warning: {text}"), columns);
    let warnings = status.warnings.iter().map(warning).collect();
    let warnings = List::new(Vec::new(), warnings, "warning(s)");

    let event = |event: &wire::WorkerEvent| {
        let age = Duration::try_from_secs_f64(event.seconds_ago).unwrap_or_default();
        wrap("", &format!("{} ago  {event}", HumanDuration(age)), columns)
    };
    let events = status.events.iter().rev().take(if all { usize::MAX } else { EVENTS_LISTED });
    let events = List::new(Vec::new(), events.map(event).collect(), "event(s)");
    jobs.shown = jobs.shown.min(if all { usize::MAX } else { JOBS_LISTED });
    [running, jobs, workers, warnings, events]
}

impl List {
    fn new(heading: Vec<String>, items: Vec<Vec<String>>, noun: &'static str) -> Self {
        Self { heading, shown: items.len(), items, noun }
    }

    /// Each row comes with a remark, which follows it on the same line if there is room.
    fn table<const N: usize>(
        header: [&str; N],
        rows: Vec<([String; N], String)>,
        columns: usize,
        noun: &'static str,
    ) -> Self {
        let lines_without = |count: usize| {
            let is_kept = header.map(|name| !OPTIONAL_COLUMNS[..count].contains(&name));
            let kept = |row| zip(row, is_kept).filter_map(|(cell, keep)| keep.then_some(cell));
            let rows = rows.iter().map(|(cells, _)| cells.clone());
            let table = terminal::table(chain!([header.map(String::from)], rows).map(kept));
            table.lines().map(str::to_owned).collect_vec()
        };
        let width = |lines: &[String]| lines.iter().map(|line| measure_text_width(line)).max();
        let fits = |&count: &usize| width(&lines_without(count)) <= Some(columns);
        let dropped = (0..OPTIONAL_COLUMNS.len()).find(fits).unwrap_or(OPTIONAL_COLUMNS.len());
        let mut lines = lines_without(dropped);
        let width = width(&lines).unwrap_or(0);
        let item = |(line, (_, remark)): (String, &(_, String))| {
            let padded = console::pad_str(&line, width, console::Alignment::Left, None);
            let joined = format!("{padded}  {}", one_line(remark)).trim_end().to_owned();
            match remark.is_empty() || measure_text_width(&joined) <= columns {
                true => vec![joined],
                false => [vec![line], wrap("  ", remark, columns)].concat(),
            }
        };
        let items: Vec<_> = lines.split_off(1).into_iter().zip(&rows).map(item).collect();
        Self::new(if items.is_empty() { Vec::new() } else { lines }, items, noun)
    }

    fn lines(&self) -> Vec<String> {
        let more = self.items.len() - self.shown;
        let more = (more > 0).then(|| format!("and {more} more {}", self.noun));
        chain!(self.heading.clone(), self.items[..self.shown].concat(), more).collect()
    }
}

/// Breaks between words. The first line starts with `indent`, and the others are indented too.
fn wrap(indent: &str, text: &str, columns: usize) -> Vec<String> {
    let options = textwrap::Options::new(columns).initial_indent(indent).subsequent_indent("  ");
    textwrap::wrap(&one_line(text), options).into_iter().map(Into::into).collect()
}

/// Its recipe's name, and what sets it apart in its latest sweep.
fn title(job: &JobStatus) -> String {
    let settings = job.sweeps.last().into_iter().flat_map(|point| &point.settings);
    settings.fold(job.name.clone(), |title, setting| format!("{title} {setting}"))
}

/// Such as `mnist (70,000 samples, 52.34 MiB), with epochs=6 seed=1`.
fn inputs(job: &JobStatus) -> String {
    let wire::DataSummary { name: mut text, samples, bytes } = job.data.clone().unwrap_or_default();
    if let Some((samples, bytes)) = samples.zip(bytes) {
        text += &format!(" ({} samples, {})", HumanCount(samples), HumanBytes(bytes));
    }
    if !job.changes.is_empty() {
        text += &format!(", with {}", job.changes.join(" "));
    }
    text
}

fn job_row(job: &JobStatus) -> [String; 7] {
    [
        job.id.clone(),
        title(job),
        job.state.clone(),
        format!("{}/{}", if job.step == 0 { 0 } else { job.epoch }, job.epochs),
        job.validation_accuracy.map(percent).unwrap_or_default(),
        job.test_accuracy.map(percent).unwrap_or_default(),
        job.fingerprint.clone().unwrap_or_default(),
    ]
}

fn job_lines(job: &JobStatus, columns: usize) -> Vec<String> {
    let JobStatus { id, state, reason, epoch, epochs, step, steps, .. } = job;
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let join = |parts: &[Option<String>]| parts.iter().flatten().join(", ");
    let step_parts = |step: StepSeconds| {
        let parts = zip(TIME_PARTS, step.parts());
        let mut parts = parts.map(|(name, seconds)| format!("{name} {:.2} ms", seconds * 1e3));
        format!("a step: {}", parts.join(", "))
    };
    let curve_end = |point: wire::CurvePoint| {
        let wire::CurvePoint { step, train_accuracy, validation_accuracy, test_accuracy } = point;
        let scores =
            Scores { train_accuracy: Some(train_accuracy), validation_accuracy, test_accuracy };
        format!("at step {step}: {}", terminal::accuracies(&scores))
    };
    let lines = [
        format!("job {id} ({}): {state}{reason}", title(job)),
        inputs(job),
        join(&[Some(format!("epoch {epoch} of {epochs}, step {step} of {steps}")), speed(job)]),
        join(&[
            job.loss.map(|loss| format!("loss {loss:.4}")),
            job.validation_accuracy.map(|share| format!("validation {}", percent(share))),
            job.test_accuracy.map(|share| format!("test accuracy {}", percent(share))),
        ]),
        job.curve_end.map(curve_end).unwrap_or_default(),
        job.step_seconds.map(step_parts).unwrap_or_default(),
    ];
    let indents = chain!([""], repeat("  "));
    let lines = lines.iter().filter(|line| !line.is_empty()).zip(indents);
    lines.flat_map(|(line, indent)| wrap(indent, line, columns)).collect()
}

fn worker_row(worker: &WorkerStatus) -> [String; 8] {
    let runs = worker.shards.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let rate = worker.samples_per_second.map(|rate| HumanCount(rate as u64).to_string());
    [
        worker.name.clone(),
        if worker.is_adder { format!("{}, adder", worker.state) } else { worker.state.clone() },
        worker.job.clone(),
        runs.collect_vec().join(","),
        HumanCount(worker.samples).to_string(),
        rate.unwrap_or_default(),
        worker.threads.to_string(),
        worker.transport.clone(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_cluster_fits_80_by_24_with_every_part_and_no_word_broken() {
        let reason = "more than 2 worker(s) would not make a step faster";
        let job = |number: usize| JobStatus {
            id: format!("{number:012}"),
            name: "accurate learning_rate=0.002".to_owned(),
            state: if number < 3 { JobState::Running } else { JobState::Done }.to_string(),
            fingerprint: Some("0123456789abcdef".to_owned()),
            step_seconds: Some(StepSeconds {
                compute: 0.1,
                transfer: 0.1,
                update: 0.1,
                waiting: 0.1,
            }),
            ..JobStatus::default()
        };
        let worker = WorkerStatus {
            name: "0123456789ab-12345".to_owned(),
            state: "idle".to_owned(),
            job: "0123456789ab".to_owned(),
            transport: "shared-memory".to_owned(),
            reason: reason.to_owned(),
            ..WorkerStatus::default()
        };
        let event = wire::WorkerEvent { kind: "joined".to_owned(), ..Default::default() };
        let status = wire::Status {
            jobs: (0..30).map(job).collect(),
            workers: vec![worker; 20],
            events: vec![event; 9],
            ..Default::default()
        };
        let text = render(&status, false, Screen { rows: 23, columns: 80 });
        assert!(text.lines().count() <= 23 && text.lines().all(|line| line.chars().count() <= 80));
        for part in ["job 000000000000", "000000000003", reason, "joined", "more worker(s)"] {
            assert!(text.contains(part) && !text.contains('…'), "{part} in\n{text}");
        }
        let whole = render(&status, true, Screen { rows: usize::MAX, columns: usize::MAX });
        assert_eq!(
            [whole.matches("shared-memory").count(), whole.matches("done").count()],
            [20, 27]
        );
    }
}
