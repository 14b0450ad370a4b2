//! `lockstep pause`, `resume`, `cancel` and `remove`: steer a coordinator's jobs.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use lockstep_jobs::Selection;
use lockstep_proto::wire::{JobStatus, control_request::Verb};

use crate::flags::Connection;
use crate::output::terminal;

#[derive(Args)]
pub struct Control {
    /// A job's or a sweep's id, its first four digits or more, or `latest`
    #[arg(required = true, value_name = "JOB_ID")]
    jobs: Vec<String>,

    #[command(flatten)]
    connection: Connection,
}

impl Control {
    pub async fn run(self, verb: Verb) -> Result<()> {
        let mut client = self.connection.client().await?;
        let status = client.status().await?;
        let selections: Vec<_> =
            self.jobs.iter().map(|name| Selection::find(&status, name)).try_collect()?;
        let ids = selections.iter().map(|selection| selection.id.to_owned()).collect();
        let changed = client.control(verb, ids).await?;

        let (after, mut seen) = (client.status().await?, BTreeSet::new());
        for selection in &selections {
            for JobStatus { id, .. } in selection.jobs.iter().filter(|job| seen.insert(&job.id)) {
                let job = after.jobs.iter().find(|job| job.id == *id);
                let remark = match job {
                    _ if changed.contains(id) => "",
                    Some(job) if verb == Verb::Remove && job.state().has_ended() => {
                        ", kept for another submission"
                    }
                    _ => ", as it was",
                };
                let state = job.map_or("removed", |job| &job.state);
                terminal::print(&format!("job {id}: {state}{remark}"))?;
            }
            if selection.is_sweep() && Selection::find(&after, selection.id).is_err() {
                terminal::print(&format!("sweep {}: removed", selection.id))?;
            }
        }
        Ok(())
    }
}
