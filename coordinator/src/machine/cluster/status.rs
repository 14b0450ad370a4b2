//! What every job and every worker is doing, and why.

use std::cmp::Reverse;
use std::collections::HashMap;

use lockstep_proto::wire;

use super::{Cluster, Seat};
use crate::machine::{Machine, Record, Submission, Time, WorkerId};

impl Cluster {
    pub fn status(&self, now: Time) -> wire::Status {
        let mut records: Vec<_> = self.records().collect();
        records.sort_by_key(|Record { ticket, .. }| (Reverse(ticket.submission), ticket.place));
        let workers = self.seats.iter().map(|(&id, seat)| self.worker_status(id, seat));
        let event = |(time, event): &(Time, wire::WorkerEvent)| wire::WorkerEvent {
            seconds_ago: (now - *time).as_secs_f64(),
            ..event.clone()
        };
        let mut points = self.sweep_points();
        let job = |record: &Record| {
            let sweeps = points.remove(&*record.ticket.id).unwrap_or_default();
            let mut status = wire::JobStatus { sweeps, ..self.job_status(record) };
            if let Some(error) =
                self.check_workers_fit(&record.ticket).err().filter(|_| record.is_due())
            {
                status.reason = error.to_string();
            }
            status
        };
        let has_jobs =
            |submission: &&Submission| submission.job_ids().any(|id| self.record(id).is_some());
        let latest = self.submissions.iter().rfind(has_jobs);
        wire::Status {
            latest: latest.map(|latest| latest.id.clone()).unwrap_or_default(),
            jobs: records.into_iter().map(job).collect(),
            workers: workers.chain(self.departed.iter().cloned()).collect(),
            events: self.events.iter().map(event).collect(),
        }
    }

    /// Each job's places in sweeps, the latest last.
    fn sweep_points(&self) -> HashMap<&str, Vec<wire::SweepPoint>> {
        let mut points = HashMap::<_, Vec<_>>::new();
        for sweep in self.submissions.iter().filter(|submission| submission.is_sweep()) {
            let is_partial =
                sweep.is_partial || sweep.job_ids().any(|id| self.record(id).is_none());
            for (member, place) in sweep.jobs.iter().zip(0..) {
                let (sweep, settings) = (sweep.id.clone(), member.settings.clone());
                let point = wire::SweepPoint { sweep, settings, place, is_partial };
                points.entry(&*member.job).or_default().push(point);
            }
        }
        points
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
                    false if self.machines.values().any(Machine::is_hiring) => {
                        "no job fits its memory, or the coordinator's has no room for another worker"
                    }
                    false => "there is no job to run",
                };
                self.free[&id].status("idle", reason.to_owned(), Vec::new())
            }
        }
    }
}
