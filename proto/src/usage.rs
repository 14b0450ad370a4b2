//! The parts of a step's time and of an epoch's usage, by name, for tables and charts.

use crate::wire::{StepSeconds, Usage};

pub const TIME_PARTS: [&str; 4] = ["compute", "transfer", "update", "waiting"];

impl StepSeconds {
    /// In the order of [`TIME_PARTS`].
    pub fn parts(&self) -> [f64; 4] {
        [self.compute, self.transfer, self.update, self.waiting]
    }
}

impl Usage {
    /// The headings of [`Usage::cells`] in a CSV file.
    pub const COLUMNS: [&str; 7] = [
        "workers",
        "compute_seconds",
        "transfer_seconds",
        "update_seconds",
        "waiting_seconds",
        "bytes_sent",
        "bytes_received",
    ];

    /// In the order of [`TIME_PARTS`].
    pub fn parts(&self) -> [f64; 4] {
        [self.compute_seconds, self.transfer_seconds, self.update_seconds, self.waiting_seconds]
    }

    pub fn cells(&self) -> [String; 7] {
        let [compute, transfer, update, waiting] = self.parts().map(|part| part.to_string());
        let [sent, received] = [self.bytes_sent, self.bytes_received].map(|sum| sum.to_string());
        [self.workers.to_string(), compute, transfer, update, waiting, sent, received]
    }
}
