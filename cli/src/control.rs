//! `lockstep pause`, `resume`, `cancel` and `remove`

use anyhow::Result;
use clap::Args;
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
        let mut ids = Vec::new();
        for name in &self.jobs {
            ids.extend(status.select(name)?.jobs.iter().map(|job| job.id.clone()));
        }
        let mut seen = std::collections::BTreeSet::new();
        ids.retain(|id| seen.insert(id.clone()));

        let changed = remote.control(verb, ids.clone()).await?;
        let status = remote.status().await?;
        for id in ids {
            let state = status.jobs.iter().find(|job| job.id == id).map(|job| &*job.state);
            let remark = if changed.contains(&id) { "" } else { ", as it was" };
            terminal::print(&format!("job {id}: {}{remark}", state.unwrap_or("removed")))?;
        }
        Ok(())
    }
}
