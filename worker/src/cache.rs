//! The shards that a worker holds, and the fetching of those that it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_common::{Dataset, Plan};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Client, Payload, describe};
use tokio::sync::Notify;

use crate::session::Reports;

pub(crate) struct Job {
    pub id: String,
    pub plan: Plan,
    shards_id: String,
}

pub(crate) type Shards = BTreeMap<u32, Arc<Dataset>>;

/// It outlives a connection, so a coordinator that restarts need not send the data again.
#[derive(Default)]
pub(crate) struct Cache {
    contents: Mutex<Contents>,
    changed: Notify,
}

#[derive(Default)]
struct Contents {
    job: Option<Arc<Job>>,
    /// Of the last `Hold` on this connection.
    version: Option<u64>,
    wanted: Vec<u32>,
    shards: Shards,
}

impl Contents {
    fn has_shards_of(&self, job: &Job) -> bool {
        self.job.as_ref().is_some_and(|held| held.shards_id == job.shards_id)
    }
}

impl Cache {
    pub fn hold(&self, hold: wire::Hold) -> Result<()> {
        let mut contents = self.lock();
        let Some(plan) = hold.plan else {
            *contents = Contents::default();
            return Ok(());
        };
        let job = match contents.job.clone().filter(|job| job.id == plan.job) {
            Some(job) => job,
            None => Arc::new(Job { plan: plan.check()?, id: plan.job, shards_id: plan.shards_id }),
        };
        if !contents.has_shards_of(&job) {
            contents.shards.clear();
        }
        ensure!(hold.shards.iter().all(|&shard| shard < job.plan.shards()), "no such shard");
        let wanted: BTreeSet<_> = hold.shards.iter().collect();
        contents.shards.retain(|shard, _| wanted.contains(shard));
        (contents.job, contents.version, contents.wanted) =
            (Some(job), Some(hold.version), hold.shards);
        self.changed.notify_one();
        Ok(())
    }

    pub fn job(&self, id: &str) -> Result<Arc<Job>> {
        self.lock().job.clone().filter(|job| job.id == id).context("an order names an unknown job")
    }

    /// The size of the largest tensor that the coordinator has reason to send.
    pub fn most_lines(&self) -> usize {
        self.lock().job.as_ref().map_or(0, |job| job.plan.state_lines())
    }

    pub fn shards(&self, numbers: impl Iterator<Item = u32>) -> Result<Shards> {
        let contents = self.lock();
        let get = |number| Some((number, contents.shards.get(&number)?.clone()));
        numbers.map(get).collect::<Option<_>>().context("an order names a shard that is not held")
    }

    pub fn forget_orders(&self) {
        self.lock().version = None;
    }

    /// Fetches what is wanted and reports what is held, for as long as the connection lasts.
    pub async fn keep_loading(&self, mut client: Client, reports: Reports) -> Result<Infallible> {
        loop {
            let Some((job, held, missing)) = self.survey() else {
                self.changed.notified().await;
                continue;
            };
            let sent = reports.send((report::Kind::Held(held), Payload::None)).await;
            sent.map_err(|_| anyhow!("the connection is closed"))?;
            let Some(shard) = missing else {
                self.changed.notified().await;
                continue;
            };
            let Some(data) = fetch(&mut client, &job, shard).await? else {
                // The job has just ended or been paused, so another Hold is on its way.
                self.changed.notified().await;
                continue;
            };
            let mut contents = self.lock();
            if contents.has_shards_of(&job) && contents.wanted.contains(&shard) {
                contents.shards.insert(shard, Arc::new(data));
            }
        }
    }

    /// The job, what is held of it, and the shard to fetch next. `None` before the first `Hold`.
    fn survey(&self) -> Option<(Arc<Job>, wire::Held, Option<u32>)> {
        let Contents { job, version, wanted, shards } = &*self.lock();
        let held = wire::Held { version: (*version)?, shards: shards.keys().copied().collect() };
        Some((job.clone()?, held, wanted.iter().copied().find(|shard| !shards.contains_key(shard))))
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("nothing panics while it holds the cache")
    }
}

/// `None` if the coordinator no longer has the job open.
async fn fetch(client: &mut Client, job: &Job, shard: u32) -> Result<Option<Dataset>> {
    let failed = |status| anyhow!("cannot fetch shard {shard}: {}", describe(&status));
    let expected = job.plan.shard_samples(shard);
    let request = wire::ShardRequest { job: job.id.clone(), shard };
    let mut stream = match client.fetch_shard(request).await {
        Err(status) if status.code() == tonic::Code::NotFound => return Ok(None),
        answer => answer.map_err(failed)?.into_inner(),
    };
    let mut data = Dataset::with_capacity(job.plan.shape, expected);
    while data.len() <= expected
        && let Some(samples) = stream.message().await.map_err(failed)?
    {
        data.extend_from_bytes(&samples.data)?;
    }
    ensure!(
        data.len() == expected && data.classes() <= job.plan.classes,
        "expected {expected} samples of {} classes in shard {shard}, found {} of {}",
        job.plan.classes,
        data.len(),
        data.classes()
    );
    Ok(Some(data))
}
