//! What every job and every worker is doing, and why.

use std::cmp::Reverse;

use lockstep_proto::wire;

use super::{Cluster, Seat};
use crate::machine::{Record, Time, WorkerId};

impl Cluster {
    pub fn status(&self, now: Time) -> wire::Status {
        let mut records: Vec<_> = self.records().collect();
        records.sort_by_key(|Record { ticket, .. }| (Reverse(ticket.submission), ticket.place));
        let workers = self.seats.iter().map(|(&id, seat)| self.worker_status(id, seat));
        let event = |(time, event): &(Time, wire::WorkerEvent)| wire::WorkerEvent {
            seconds_ago: (now - *time).as_secs_f64(),
            ..event.clone()
        };
        wire::Status {
            latest: records
                .first()
                .map(|first| first.ticket.submitted_as.clone())
                .unwrap_or_default(),
            jobs: records.into_iter().map(|record| self.job_status(record)).collect(),
            workers: workers.chain(self.departed.iter().cloned()).collect(),
            events: self.events.iter().map(event).collect(),
        }
    }

    fn job_status(&self, record: &Record) -> wire::JobStatus {
        match self.machine_of(&record.ticket.id) {
            Some(machine) if record.is_due() => machine.job_status(&record.ticket),
            Some(machine) => {
                let last_epoch = machine.ledger.last_epoch().cloned();
                Record { step: machine.step(), last_epoch, ..record.clone() }.status()
            }
            None => record.status(),
        }
    }

    fn worker_status(&self, id: WorkerId, seat: &Seat) -> wire::WorkerStatus {
        match seat.run.map(|run| &self.machines[&run]) {
            Some(machine) => wire::WorkerStatus {
                job: machine.job.id.clone(),
                ..machine.worker_status(id, &machine.workers[&id])
            },
            None => {
                let reason = match self.is_opening() {
                    true => "a job is being read from the disk",
                    false => "there is no job to run",
                };
                self.free[&id].status("idle", reason.to_owned(), Vec::new())
            }
        }
    }
}
