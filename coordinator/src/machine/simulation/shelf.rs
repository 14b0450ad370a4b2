//! The simulated jobs, their users and the coordinator's disk.

use std::sync::Arc;

use lockstep_common::{Data, Dataset, Job, Kernels, Recipe, Trainer};

use super::world::{Happening, World, millis};
use crate::chores::score;
use crate::machine::*;
use crate::storage::checkpoint;

pub struct Shelved {
    pub job: Arc<Job>,
    pub ticket: Ticket,
    /// Its checkpoints, the newest last.
    pub disk: Vec<Vec<u8>>,
    /// The history and the fingerprint, once it is done.
    pub result: Option<(Vec<Epoch>, String)>,
    /// All the simulated workers compute with it.
    pub trainer: Trainer,
}

pub fn job(recipe: &str, samples: usize) -> Arc<Job> {
    let data = Data { train: Dataset::synthetic(samples, 1), test: Dataset::synthetic(20, 2) };
    Arc::new(Job::new(Recipe::parse(recipe, &[]).unwrap(), data, None).unwrap())
}

impl Shelved {
    pub fn record(&self) -> Record {
        let outcome = self.result.clone().map(|(_, fingerprint)| Outcome::Done { fingerprint });
        Record::new(self.ticket.clone(), Progress { outcome, ..Progress::default() })
    }

    /// The newest whole checkpoint, or the job's beginning.
    pub fn newest(&self) -> Checkpoint {
        let stored =
            self.disk.iter().rev().find_map(|bytes| checkpoint::decode(&self.job, bytes).ok());
        stored.unwrap_or_else(|| Checkpoint { state: self.job.first_state(), history: [].into() })
    }
}

impl World {
    pub fn submit(&mut self, job: Arc<Job>, spread: Spread) {
        let settings = Settings { spread, ..Settings::default() };
        let ticket = Ticket { place: self.jobs.len(), ..Ticket::new(&job, settings) };
        let trainer = job.trainer(Kernels::vector());
        self.jobs.push(Shelved { job, ticket, disk: Vec::new(), result: None, trainer });
        self.wish(self.jobs.len() - 1, DesiredState::Run);
    }

    pub fn wish(&mut self, job: usize, wish: DesiredState) {
        self.jobs[job].ticket.desired = wish;
        self.tell(Event::Filed(self.jobs[job].record().into()));
    }

    pub fn perform(&mut self, run: RunId, chore: Chore) {
        let delay = self.up_to(millis(300));
        let coordinator = self.coordinator.as_mut().unwrap();
        let started = coordinator.started;
        if let Chore::Open(ticket) = &chore {
            let index = self.jobs.iter().position(|shelved| shelved.job.id == ticket.id).unwrap();
            assert!(coordinator.runs.values().all(|&open| open != index), "a job is open twice");
            coordinator.runs.insert(run, index);
        }
        let shelved = &mut self.jobs[coordinator.runs[&run]];
        match chore {
            Chore::Open(_) => {
                let opened = Event::Opened(run, Ok((shelved.job.clone(), shelved.newest())));
                coordinator.opened_at = coordinator.opened_at.max(self.now) + delay / 10;
                let time = coordinator.opened_at;
                self.at(time, Happening::Answer(started, opened));
            }
            Chore::Evaluate { parameters, with_train } => {
                coordinator.evaluated_at = coordinator.evaluated_at.max(self.now) + delay;
                let time = coordinator.evaluated_at;
                let scores = score(&shelved.job, Kernels::vector(), &parameters, with_train);
                self.at(time, Happening::Answer(started, Event::Evaluated(run, scores)));
            }
            Chore::Save(checkpoint) => {
                self.at(self.now + delay, Happening::Write(started, run, checkpoint))
            }
            Chore::Announce(Notice::Ended(Ending::Done { fingerprint, .. })) => {
                shelved.result = Some((shelved.newest().history.into(), fingerprint));
            }
            Chore::Announce(Notice::Ended(Ending::Failed(reason))) => panic!("{reason}"),
            Chore::Announce(_) => {}
            Chore::Close(_) => drop(coordinator.runs.remove(&run)),
        }
    }

    pub fn write(
        &mut self,
        run: RunId,
        checkpoint: &Checkpoint,
    ) -> Result<Option<String>, SaveError> {
        if self.now < self.disk_full_until {
            return Err(SaveError { reason: "the disk is full".to_owned(), is_permanent: false });
        }
        let Shelved { job, disk, .. } =
            &mut self.jobs[self.coordinator.as_ref().unwrap().runs[&run]];
        disk.push(checkpoint::encode(job, checkpoint));
        let is_end = checkpoint.state.step == job.plan.steps();
        Ok(is_end.then(|| job.model(&checkpoint.state).fingerprint()))
    }
}
