//! A job as the simulated coordinator's disk has it.

use std::sync::Arc;

use lockstep_common::{Data, Dataset, Job, Recipe};
use lockstep_coordinator::core::{Checkpoint, Progress, Record, decode_checkpoint};
use lockstep_jobs::Ticket;

pub struct StoredJob {
    pub job: Arc<Job>,
    pub ticket: Ticket,
    /// The newest last.
    pub checkpoints: Vec<Vec<u8>>,
    /// Once it is done or has failed.
    pub result: Option<Progress>,
}

pub fn job(recipe: &str, samples: usize) -> Arc<Job> {
    let data = Data { train: Dataset::synthetic(samples, 1), test: Dataset::synthetic(20, 2) };
    Arc::new(Job::new(Recipe::parse(recipe, &[]).unwrap(), data, None).unwrap())
}

impl StoredJob {
    pub fn record(&self) -> Record {
        Record::new(self.ticket.clone(), self.result.clone().unwrap_or_default())
    }

    /// The newest whole checkpoint, or the job's beginning.
    pub fn newest(&self) -> Checkpoint {
        let mut stored = self.checkpoints.iter().rev();
        let whole = stored.find_map(|bytes| decode_checkpoint(&self.job, bytes).ok());
        whole.unwrap_or_else(|| Checkpoint::first(&self.job))
    }
}
