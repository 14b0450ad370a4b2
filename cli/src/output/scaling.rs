//! What `scale` has measured: as a table on the terminal, as JSON, as CSV and as a chart.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use itertools::{Itertools, chain};
use lockstep_formats::chart::{self, Kind, Panel, Series};
use lockstep_formats::write;
use lockstep_jobs::Epoch;
use lockstep_proto::{TIME_PARTS, wire::Usage};
use serde_json::{Value, json};

use super::files::NamedFile;
use super::terminal;

/// Its files, and how each of them starts.
pub const FILES: [(&str, &[u8]); 2] = [("scale.csv", b"size,steps,"), ("scale.svg", b"<svg")];

/// What the steps took on one cluster.
#[derive(Default)]
pub struct Measurement {
    /// The workers that were started. `usage` says how many of them computed.
    pub size: usize,
    pub seconds: f64,
    pub usage: Usage,
    pub fingerprint: String,
}

pub struct Scaling {
    steps: u64,
    /// From the smallest size up. The others are compared with the first.
    runs: Vec<Measurement>,
}

impl Measurement {
    pub fn add(&mut self, epoch: &Epoch) {
        let (sum, usage) = (&mut self.usage, epoch.usage.unwrap_or_default());
        self.seconds += epoch.train_seconds;
        sum.workers = sum.workers.max(usage.workers);
        sum.compute_seconds += usage.compute_seconds;
        sum.transfer_seconds += usage.transfer_seconds;
        sum.update_seconds += usage.update_seconds;
        sum.waiting_seconds += usage.waiting_seconds;
        sum.bytes_sent += usage.bytes_sent;
        sum.bytes_received += usage.bytes_received;
    }
}

impl Scaling {
    /// It is an error unless all the runs have one fingerprint.
    pub fn new(steps: u64, runs: Vec<Measurement>) -> Result<Self> {
        let describe =
            |run: &Measurement| format!("{} with {} worker(s)", run.fingerprint, run.size);
        ensure!(
            runs.iter().map(|run| &run.fingerprint).all_equal_value().is_ok(),
            "the fingerprints differ, which is a bug in Lockstep or a fault of this machine: {}",
            runs.iter().map(describe).join(", ")
        );
        Ok(Self { steps, runs })
    }

    pub fn fingerprint(&self) -> &str {
        &self.runs[0].fingerprint
    }

    pub fn table(&self) -> String {
        let header =
            chain!(["workers", "time", "speed-up", "ideal"], TIME_PARTS, ["sent", "received"]);
        let row = |run: &Measurement| {
            let seconds = |seconds: f64| format!("{seconds:.2} s");
            let ratios = [self.speed_up(run), self.ideal(run)].map(|ratio| format!("{ratio:.2}x"));
            let Usage { bytes_sent, bytes_received, .. } = run.usage;
            let bytes = [bytes_sent, bytes_received].map(|bytes| HumanBytes(bytes).to_string());
            let start = [run.size.to_string(), seconds(run.seconds)];
            chain!(start, ratios, run.usage.parts().map(seconds), bytes).collect_vec()
        };
        terminal::table(chain!(
            [header.map(str::to_uppercase).collect()],
            self.runs.iter().map(row)
        ))
    }

    /// A sentence for each limit that some sizes are past, since those cannot reach the ideal.
    pub fn limits(
        &self,
        threads: usize,
        cores: usize,
        shards: usize,
    ) -> impl Iterator<Item = String> {
        let from = |limit: usize, what: String| {
            let first = self.runs.iter().find(|run| run.size > limit)?;
            Some(format!("from {} worker(s) on, {what}", first.size))
        };
        chain!(
            from(cores / threads, format!("the threads outnumber this machine's {cores} core(s)")),
            from(shards, format!("some are idle, since the job has {shards} shard(s)")),
        )
    }

    /// An object for each size, with the CSV's columns.
    pub fn json(&self) -> impl Iterator<Item = Value> {
        self.runs.iter().map(|run| {
            let mut fields = json!(run.usage);
            self.figures(run).into_iter().for_each(|(name, figure)| fields[name] = figure);
            fields["fingerprint"] = self.fingerprint().into();
            fields
        })
    }

    pub fn files(&self) -> Result<[NamedFile; 2]> {
        let names = self.figures(&self.runs[0]).map(|(name, _)| name);
        let header = chain!(names, Usage::COLUMNS, ["fingerprint"]).collect_vec();
        let row = |run: &Measurement| {
            let figures = self.figures(run).map(|(_, figure)| figure.to_string());
            chain!(figures, run.usage.cells(), [run.fingerprint.clone()])
        };
        let csv = write::table(&header, self.runs.iter().map(row))?;
        Ok([(FILES[0].0, csv), (FILES[1].0, self.chart()?.into())])
    }

    fn figures(&self, run: &Measurement) -> [(&'static str, Value); 5] {
        [
            ("size", run.size.into()),
            ("steps", self.steps.into()),
            ("seconds", run.seconds.into()),
            ("speed_up", self.speed_up(run).into()),
            ("ideal_speed_up", self.ideal(run).into()),
        ]
    }

    fn chart(&self) -> Result<String> {
        let sizes = self.runs.iter().map(|run| run.size as u64);
        let line = |name: &str, value: fn(&Self, &Measurement) -> f64| Series {
            name: name.to_owned(),
            points: sizes.clone().zip(self.runs.iter().map(|run| value(self, run))).collect(),
        };
        let speed_ups = Panel {
            kind: Kind::LinesFromZero,
            x_label: "workers",
            y_label: "speed-up",
            ticks: Vec::new(),
            series: vec![line("measured", Self::speed_up), line("ideal", Self::ideal)],
        };
        let time_label = format!("seconds for {} step(s)", self.steps);
        let gib = |usage: &Usage| {
            [usage.bytes_sent, usage.bytes_received].map(|bytes| bytes as f64 / f64::from(1 << 30))
        };
        let times = self.bars(&time_label, TIME_PARTS, Usage::parts);
        chart::svg(&[speed_ups, times, self.bars("GiB moved", ["sent", "received"], gib)])
    }

    /// A bar for each size, made of the parts with these names.
    fn bars<'a, const N: usize>(
        &self,
        y_label: &'a str,
        names: [&str; N],
        parts: impl Fn(&Usage) -> [f64; N],
    ) -> Panel<'a> {
        let series = names.iter().enumerate().map(|(part, name)| Series {
            name: name.to_string(),
            points: (0..).zip(self.runs.iter().map(|run| parts(&run.usage)[part])).collect(),
        });
        let ticks = self.runs.iter().map(|run| run.size.to_string()).collect();
        Panel {
            kind: Kind::StackedBars,
            x_label: "workers",
            y_label,
            ticks,
            series: series.collect(),
        }
    }

    fn speed_up(&self, run: &Measurement) -> f64 {
        self.runs[0].seconds / run.seconds
    }

    fn ideal(&self, run: &Measurement) -> f64 {
        run.size as f64 / self.runs[0].size as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scaling(runs: &[(usize, f64, &str)]) -> Result<Scaling> {
        let run = |&(size, seconds, fingerprint): &(usize, f64, &str)| Measurement {
            size,
            seconds,
            fingerprint: fingerprint.into(),
            ..Measurement::default()
        };
        Scaling::new(10, runs.iter().map(run).collect())
    }

    #[test]
    fn different_fingerprints_are_an_error() {
        let error = scaling(&[(1, 1.0, "aa"), (2, 1.0, "bb")]).err().unwrap().to_string();
        assert!(error.contains("aa with 1 worker(s), bb with 2 worker(s)"), "{error}");
    }

    #[test]
    fn sizes_are_compared_with_the_smallest_and_with_the_cores_and_the_shards() {
        let scaling = scaling(&[(2, 6.0, "aa"), (4, 4.0, "aa"), (8, 5.0, "aa")]).unwrap();
        let row = scaling.json().nth(1).unwrap();
        assert_eq!([&row["speed_up"], &row["ideal_speed_up"]], [1.5, 2.0]);
        assert_eq!(scaling.limits(1, 8, 8).count(), 0);
        let limits = scaling.limits(2, 7, 4).collect_vec();
        assert!(limits[0].starts_with("from 4 worker(s) on, the threads"), "{limits:?}");
        assert!(limits[1].starts_with("from 8 worker(s) on, some are idle"), "{limits:?}");
    }
}
