//! Pauses, resumes, cancels and removes jobs and sweeps.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use lockstep_jobs::{DesiredState, Submission, Ticket};
use lockstep_proto::JobState::{Cancelled, Done, Failed, Paused, Waiting};
use lockstep_proto::wire::control_request::Verb;
use tracing::info;

use super::service::JobService;
use crate::messages::Event;
use crate::scheduler::queue::JobQueue;
use crate::store::state::StateFolder;

/// How long a caller waits for a job's last checkpoint.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(20);
const CLOSING_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Each id is a job's or a sweep's. Returns the jobs that the verb has applied to.
pub(super) async fn control(
    service: &JobService,
    verb: Verb,
    ids: Vec<String>,
) -> Result<Vec<String>> {
    let _changing = service.changing.lock().await;
    let (tickets, submissions) = service.tickets_and_submissions().await?;
    let is_named = |one: &Submission| one.is_sweep() && ids.contains(&one.id);
    let (sweeps, others): (Vec<_>, Vec<_>) = submissions.into_iter().partition(is_named);
    let exists = |id: &&str| tickets.iter().any(|ticket| ticket.id == *id);
    // Removing a sweep leaves the jobs that other submissions have too.
    let is_kept = |id: &str| verb == Verb::Remove && others.iter().any(|other| other.has_job(id));
    let members = sweeps.iter().flat_map(Submission::job_ids).filter(exists);
    let named_jobs = ids.iter().filter(|id| sweeps.iter().all(|sweep| sweep.id != **id));
    let jobs = members.filter(|id| !is_kept(id)).chain(named_jobs.map(String::as_str));
    let jobs: Vec<String> = jobs.unique().map(str::to_owned).collect();

    let (mut changed, mut refusals) = (Vec::new(), Vec::new());
    for id in jobs {
        match control_job(service, verb, &id).await? {
            None => changed.push(id),
            Some(reason) => refusals.push((id, reason)),
        }
    }
    let is_removable = |sweep: &Submission| {
        verb == Verb::Remove && !refusals.iter().any(|(id, _)| sweep.has_job(id))
    };
    let removable: Vec<_> = sweeps.into_iter().filter(is_removable).collect();
    let refusal = refusals.pop().map_or("no job is named".to_owned(), |(_, reason)| reason);
    ensure!(!changed.is_empty() || !removable.is_empty(), refusal);
    match verb {
        Verb::Pause | Verb::Cancel => drop(wait_until_closed(service, &changed).await?),
        Verb::Remove => remove_submissions(service, removable).await?,
        _ => {}
    }
    Ok(changed)
}

/// Returns why the verb does not apply to the job, if it does not.
async fn control_job(service: &JobService, verb: Verb, id: &str) -> Result<Option<String>> {
    let record = service.record(id).await?;
    let desired = match (verb, record.state()) {
        (Verb::Pause, Waiting | Paused) => Some(DesiredState::Pause),
        (Verb::Cancel, Waiting | Paused | Cancelled) => Some(DesiredState::Cancel),
        (Verb::Resume, Waiting | Paused | Cancelled | Failed) => Some(DesiredState::Run),
        (Verb::Remove, Done | Failed | Cancelled) => None,
        (Verb::Remove, _) => return Ok(Some(format!("job {id} has not ended; cancel it first"))),
        (_, state) => return Ok(Some(format!("job {id} has ended: its state is {state}"))),
    };
    let ticket = record.ticket;
    if let Some(desired) = desired {
        let update = move |state: &StateFolder| state.update_job(Ticket { desired, ..ticket });
        service.change(|state| Ok(Event::TicketChanged(update(state)?.into()))).await?;
    } else {
        let is_closed = wait_until_closed(service, std::slice::from_ref(&ticket.id)).await?;
        ensure!(is_closed, "job {id} is still being saved; try again");
        let id = ticket.id;
        service.change(|state| state.remove_job(&id).map(|()| Event::JobRemoved(id))).await?;
    }
    info!("job {id}: a user has asked to {} it", verb.as_str_name().to_lowercase());
    Ok(None)
}

/// Removes these, and also the submissions that have no job left and the inputs that no job uses.
async fn remove_submissions(service: &JobService, named: Vec<Submission>) -> Result<()> {
    let (tickets, mut empty) = service.tickets_and_submissions().await?;
    empty.retain(|submission| !tickets.iter().any(|ticket| submission.has_job(&ticket.id)));
    for Submission { id, .. } in named.into_iter().chain(empty) {
        let event = Event::SubmissionRemoved(id.clone());
        service.change(move |state| state.remove_submission(&id).map(|()| event)).await?;
    }
    service.on_disk(StateFolder::remove_unused_inputs).await
}

/// Returns false if the time has run out.
async fn wait_until_closed(service: &JobService, ids: &[String]) -> Result<bool> {
    let began = Instant::now();
    while began.elapsed() < CLOSING_TIMEOUT {
        let ids = ids.to_vec();
        let are_closed = move |queue: &JobQueue| ids.iter().all(|id| queue.run_of(id).is_none());
        if service.handle.call(move |cluster, _| are_closed(cluster.queue())).await? {
            return Ok(true);
        }
        tokio::time::sleep(CLOSING_POLL_INTERVAL).await;
    }
    Ok(false)
}
