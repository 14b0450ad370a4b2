//! A job's epochs as a table and as a picture.

use std::collections::VecDeque;

use anyhow::Result;
use itertools::chain;
use lockstep_formats::chart::{self, Kind, Panel, Series};
use lockstep_formats::write;
use lockstep_jobs::Epoch;
use lockstep_proto::wire::Usage;

pub(super) fn csv(history: &VecDeque<Epoch>) -> Result<Vec<u8>> {
    let header = [
        "epoch",
        "step",
        "samples",
        "loss",
        "validation_accuracy",
        "test_accuracy",
        "train_seconds",
    ];
    // A job that release 0.2 finished keeps the very file that it had.
    let has_usage = history.iter().any(|epoch| epoch.usage.is_some());
    let header = [&header[..], if has_usage { &Usage::COLUMNS } else { &[] }].concat();
    let row = |Epoch { epoch, step, samples, loss, scores, train_seconds, usage, .. }: &Epoch| {
        let cells = [
            epoch.to_string(),
            step.to_string(),
            samples.to_string(),
            loss.to_string(),
            scores.validation_accuracy.map(|share| share.to_string()).unwrap_or_default(),
            scores.test_accuracy.to_string(),
            train_seconds.to_string(),
        ];
        chain!(cells, usage.as_ref().map(Usage::cells).unwrap_or_default()).take(header.len())
    };
    write::table(&header, history.iter().map(row))
}

pub(super) fn svg(history: &VecDeque<Epoch>) -> Result<String> {
    let series = |name: &str, value: fn(&Epoch) -> Option<f64>| Series {
        name: name.to_owned(),
        points: history.iter().filter_map(|epoch| Some((epoch.epoch, value(epoch)?))).collect(),
    };
    let panel = |y_label, series| Panel {
        kind: Kind::Lines,
        x_label: "epoch",
        y_label,
        ticks: Vec::new(),
        series,
    };
    let accuracies = vec![
        series("test", |epoch| Some(100.0 * epoch.scores.test_accuracy)),
        series("validation", |epoch| Some(100.0 * epoch.scores.validation_accuracy?)),
    ];
    let loss = vec![series("", |epoch| Some(epoch.loss))];
    chart::svg(&[panel("training loss", loss), panel("accuracy (%)", accuracies)])
}
