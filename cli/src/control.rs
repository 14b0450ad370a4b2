//! `lockstep pause`, `resume`, `cancel` and `remove`

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use lockstep_proto::wire::JobStatus;
use lockstep_proto::wire::control_request::Verb;

use crate::flags::Dial;
use crate::remote::Remote;
use crate::terminal;

#[derive(Args)]
pub struct Control {
    /// A job's or a sweep's id, its first four digits or more, or `latest`
    #[arg(required = true, value_name = "JOB_ID")]
    jobs: Vec<String>,

    #[command(flatten)]
    dial: Dial,
}

impl Control {
    pub async fn run(self, verb: Verb) -> Result<()> {
        let mut remote = Remote::new(&self.dial).await?;
        let status = remote.status().await?;
        let selections = self
            .jobs
            .iter()
            .map(|name| lockstep_jobs::Selection::find(&status, name))
            .collect::<Result<Vec<_>>>()?;
        let ids = selections.iter().map(|selection| selection.id.to_owned()).collect();
        let changed = remote.control(verb, ids).await?;

        let (after, mut seen) = (remote.status().await?, BTreeSet::new());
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
            if selection.is_sweep() && lockstep_jobs::Selection::find(&after, selection.id).is_err()
            {
                terminal::print(&format!("sweep {}: removed", selection.id))?;
            }
        }
        Ok(())
    }
}
