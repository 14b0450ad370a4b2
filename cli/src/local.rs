//! A coordinator in this process, for given jobs and for workers on this machine.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_coordinator::{
    Credentials, Handle, Inputs, JobFolder, Jobs, Listeners, News, Notice, Options, Ticket,
};
use lockstep_proto::{Address, Token, wire};
use tokio::sync::mpsc::Receiver;

pub struct Local {
    pub address: Address,
    pub token: Token,
    pub handle: Handle,
    news: Receiver<News>,
    unended: usize,
}

pub enum Ending<T> {
    /// Every job has ended, and this is how.
    Over(wire::Status),
    Interrupted(T),
}

impl Local {
    /// It listens on a free port of the loopback, with credentials that are never stored.
    pub async fn start(
        inputs: Inputs,
        jobs: Vec<(Ticket, JobFolder)>,
        kernels: Kernels,
        shared_memory: Option<PathBuf>,
    ) -> Result<Self> {
        let listeners = Listeners::bind((Ipv4Addr::LOCALHOST, 0).into(), None).await?;
        let address = listeners.grpc_address()?.to_string().parse().map_err(anyhow::Error::msg)?;
        let credentials = Credentials::generate()?;
        let (token, unended) = (credentials.token().clone(), jobs.len());
        let options =
            Options { kernels, listeners, open_status: false, credentials, shared_memory };
        let (handle, news) =
            lockstep_coordinator::start(Jobs::Given(inputs, jobs), options).await?;
        Ok(Self { address, token, handle, news, unended })
    }

    /// Passes each notice to `listen` until the jobs have ended, `listen` fails or `interruption`
    /// completes. Then it stops the coordinator, which saves every job.
    pub async fn follow<T>(
        mut self,
        mut listen: impl FnMut(&Ticket, &Notice) -> Result<()>,
        interruption: impl Future<Output = Result<T>>,
    ) -> Result<Ending<T>> {
        let (mut interruption, mut ending) = (pin!(interruption), None);
        // The coordinator may be waiting for its news to be read, so no question may hold that up.
        let mut last_status = pin!(self.handle.status());
        loop {
            let reason_to_stop = tokio::select! {
                news = self.news.recv() => {
                    let Some((ticket, notice)) = news else { break };
                    let has_ended = matches!(notice, Notice::Done { .. } | Notice::Failed(_));
                    self.unended -= usize::from(has_ended);
                    listen(&ticket, &notice).err().map(Err)
                }
                status = &mut last_status, if self.unended == 0 && ending.is_none() => {
                    Some(status.map(Ending::Over))
                }
                reason = &mut interruption, if self.unended > 0 && ending.is_none() => {
                    Some(reason.map(Ending::Interrupted))
                }
            };
            if ending.is_none() && reason_to_stop.is_some() {
                ending = reason_to_stop;
                self.handle.stop();
            }
        }
        ending.context("the coordinator has stopped by itself")?
    }
}
