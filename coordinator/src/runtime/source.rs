//! Where a coordinator's jobs come from, and how one is opened.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use lockstep_common::Job;
use lockstep_jobs::{Inputs, MemoryNeeds, Ticket, check_fits};

use crate::record::Checkpoint;
use crate::store::job::JobFolder;
use crate::store::state::StateFolder;

/// A job that has crashed the coordinator this often is opened again only when a user asks.
const MAX_CRASHES: u32 = 2;

pub enum JobSource {
    Stored(Arc<StateFolder>),
    /// The inputs that all the jobs share, and each one's folder by its id.
    Given(Box<Inputs>, HashMap<String, Arc<JobFolder>>),
}

#[derive(Clone)]
pub struct OpenJob {
    pub job: Arc<Job>,
    pub folder: Arc<JobFolder>,
    /// Kept so that other jobs on the same data can share it.
    _inputs: Box<Inputs>,
}

impl JobSource {
    pub fn open(&self, ticket: &Ticket, memory_bytes: u64) -> Result<(OpenJob, Checkpoint)> {
        ensure!(
            ticket.crashes < MAX_CRASHES,
            "the coordinator has crashed twice with this job open, probably for lack of memory; \
             `lockstep resume` tries it again"
        );
        let check = |needs: MemoryNeeds| {
            check_fits(needs.at_coordinator(1), memory_bytes, "at the coordinator")
        };
        check(ticket.memory)?;
        self.restore_ticket(ticket)?;
        let (inputs, folder) = match self {
            Self::Stored(state) => (state.load_inputs(ticket)?, state.open_job(ticket)?.into()),
            Self::Given(inputs, folders) => (Inputs::clone(inputs), folders[&ticket.id].clone()),
        };
        let job = Arc::new(ticket.job(&inputs)?);
        // A ticket that was migrated from version 1 does not know its needs.
        check(MemoryNeeds::of(&job, ticket.settings.spread))?;
        let checkpoint = folder.resume(&job)?;
        Ok((OpenJob { job, folder, _inputs: inputs.into() }, checkpoint))
    }

    /// To be called before each write to a job's folder, in case that has been deleted.
    pub fn restore_ticket(&self, ticket: &Ticket) -> Result<()> {
        match self {
            Self::Stored(state) => state.restore_ticket(ticket),
            Self::Given(..) => Ok(()),
        }
    }
}
