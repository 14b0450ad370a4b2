//! A sweep's results: as a table on the terminal, as CSV and as a plot.

use anyhow::Result;
use itertools::{Itertools, chain};
use lockstep::grid::split_setting;
use lockstep_formats::chart::{self, Kind, Panel, Series};
use lockstep_formats::write;
use lockstep_jobs::Selection;
use lockstep_proto::{JobState, wire::JobStatus};

use super::files::NamedFile;
use super::terminal::{self, percent};

/// The files of a sweep itself, and how each of them starts.
pub const FILES: [(&str, &[u8]); 2] = [("sweep.csv", b"rank,job,"), ("sweep.svg", b"<svg")];

/// The best job first.
pub fn table(sweep: &Selection) -> String {
    let header = chain!(["JOB"], keys(sweep), ["VALIDATION", "TEST", "FINGERPRINT"]);
    let row = |job: &JobStatus| {
        let scores = [job.validation_accuracy, job.test_accuracy]
            .map(|share| if_done(job, share).map(percent).unwrap_or_default());
        let last = job.fingerprint.clone().unwrap_or_else(|| job.state.clone());
        chain!([job.id.clone()], values(sweep, job), scores, [last]).collect_vec()
    };
    let header = header.map(String::from).collect();
    terminal::table(chain!([header], sweep.ranked().into_iter().map(row)))
}

pub fn files(sweep: &Selection) -> Result<[NamedFile; 2]> {
    let columns = ["state", "validation_accuracy", "test_accuracy", "loss", "fingerprint"];
    let header = chain!(["rank", "job"], keys(sweep), columns).collect_vec();
    let row = |(job, rank): (&JobStatus, u32)| {
        let cell = |value| if_done(job, value).as_ref().map(f64::to_string).unwrap_or_default();
        let start = [cell(Some(rank.into())), job.id.clone()];
        let figures = [job.validation_accuracy, job.test_accuracy, job.loss].map(cell);
        let fingerprint = job.fingerprint.clone().unwrap_or_default();
        chain!(start, values(sweep, job), [job.state.clone()], figures, [fingerprint])
    };
    let csv = write::table(&header, sweep.ranked().into_iter().zip(1..).map(row))?;
    let panels = keys(sweep).enumerate().map(|(axis, key)| panel(sweep, axis, key)).collect_vec();
    Ok([(FILES[0].0, csv), (FILES[1].0, chart::svg(&panels)?.into())])
}

/// Accuracy against one setting, with a line for each combination of the others.
fn panel<'a>(sweep: &Selection, axis: usize, key: &'a str) -> Panel<'a> {
    let value = |job| values(sweep, job).swap_remove(axis);
    let mut ticks = sweep.jobs.iter().copied().map(value).unique().collect_vec();
    // Numbers are sorted, and words stay in the order in which they were given.
    if ticks.iter().all(|tick| tick.parse::<f64>().is_ok()) {
        let number = |tick: &String| tick.parse().unwrap_or(0.0);
        ticks.sort_by(|a, b| f64::total_cmp(&number(a), &number(b)));
    }
    let mut series = Vec::<Series>::new();
    for (tick, x) in ticks.iter().zip(0..) {
        for job in sweep.jobs.iter().filter(|job| value(job) == *tick) {
            let mut others = sweep.settings(job).to_vec();
            others.remove(axis);
            let name = others.join(" ");
            let point = if_done(job, job.validation_accuracy).map(|share| (x, 100.0 * share));
            match series.iter_mut().find(|line| line.name == name) {
                Some(line) => line.points.extend(point),
                None => series.push(Series { name, points: Vec::from_iter(point) }),
            }
        }
    }
    Panel { kind: Kind::Lines, x_label: key, y_label: "validation accuracy (%)", ticks, series }
}

/// The figures of a job that is not done are left out, since they cannot be compared.
fn if_done(job: &JobStatus, figure: Option<f64>) -> Option<f64> {
    figure.filter(|_| job.state() == JobState::Done)
}

fn keys<'a>(sweep: &Selection<'a>) -> impl Iterator<Item = &'a str> {
    sweep.settings(sweep.jobs[0]).iter().map(|text| split_setting(text).unwrap_or_default().0)
}

fn values<'a>(sweep: &Selection<'a>, job: &'a JobStatus) -> Vec<String> {
    let settings = sweep.settings(job).iter();
    settings.map(|text| split_setting(text).unwrap_or_default().1.to_owned()).collect()
}
