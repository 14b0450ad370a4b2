//! A worker's port, and its connections to the other workers of its team.
//!
//! It dials each peer, and each dials it. So a worker that cannot be reached still reaches others.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_proto::{Address, Identity, wire};
use tokio::net::{TcpListener, TcpStream, UdpSocket, lookup_host};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info};

use super::peer_link::{Parcel, PeerLink};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// Callers that have yet to prove who they are. A further one is hung up on, and a peer tries again.
const MAX_HANDSHAKES: usize = 256;
const EVENTS_QUEUED: usize = 64;

pub struct Peers {
    identity: Identity,
    listener: TcpListener,
    version: u64,
    team: BTreeMap<u64, Peer>,
    /// Admits the team. `None` while that is empty.
    server_config: Option<Arc<ServerConfig>>,
    handshakes: JoinSet<Result<(PeerLink, Vec<u8>)>>,
    parcels: (mpsc::Sender<Parcel>, mpsc::Receiver<Parcel>),
    changes: (mpsc::Sender<wire::Reached>, mpsc::Receiver<wire::Reached>),
}

pub enum PeerEvent {
    Parcel(Parcel),
    Reached(wire::Reached),
}

struct Peer {
    contact: wire::Contact,
    dialled: Sender,
    accepted: Option<Sender>,
}

/// The task that serves a connection. Its queue needs no bound: it holds only slices of a round's
/// tensors, and the next round waits for them or replaces the connection.
struct Sender {
    queue: mpsc::UnboundedSender<Parcel>,
    _task: AbortOnDropHandle<()>,
}

impl Peers {
    /// `None` if the coordinator is on this host and `wanted` names no address. Without one, it
    /// listens on the address from which this host reaches the coordinator.
    pub async fn listen(wanted: SocketAddr, coordinator: &Address) -> Result<Option<Self>> {
        let mut address = wanted;
        if wanted.ip().is_unspecified() {
            let Some(ip) = own_address_if_remote(coordinator).await? else { return Ok(None) };
            address.set_ip(ip);
        }
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        info!("the other workers of its team can reach it at {}", listener.local_addr()?);
        Ok(Some(Self {
            identity: Identity::generate()?,
            listener,
            version: 0,
            team: BTreeMap::new(),
            server_config: None,
            handshakes: JoinSet::new(),
            parcels: mpsc::channel(EVENTS_QUEUED),
            changes: mpsc::channel(EVENTS_QUEUED),
        }))
    }

    pub fn contact(&self) -> Result<wire::Contact> {
        let certificate = self.identity.certificate_der().to_vec().into();
        Ok(wire::Contact { address: self.listener.local_addr()?.to_string(), certificate })
    }

    /// Dials the peers that are added, and hangs up on those that are removed.
    pub fn change(&mut self, wire::Peers { version, added, removed }: wire::Peers) -> Result<()> {
        let is_new_version = std::mem::replace(&mut self.version, version) != version;
        self.team.retain(|peer, _| !is_new_version && !removed.contains(peer));
        for (peer, contact) in added {
            let config = self.identity.client_config(&contact.certificate)?.into();
            let (address, reached) =
                (contact.address.parse()?, wire::Reached { version, peer, is_open: false });
            let (parcels, changes) = (self.parcels.0.clone(), self.changes.0.clone());
            let dialled = Sender::spawn(|queue| {
                keep_dialling(address, config, queue, parcels, reached, changes)
            });
            self.team.insert(peer, Peer { contact, dialled, accepted: None });
        }
        let certificates = self.team.values().map(|peer| &peer.contact.certificate[..]);
        let config = (!self.team.is_empty()).then(|| self.identity.server_config(certificates));
        self.server_config = config.transpose()?.map(Arc::new);
        Ok(())
    }

    /// Sums go to an adder on the connection that this worker dialled, and parameters come back.
    pub fn send(&self, peer: u64, parcel: Parcel) {
        let Some(Peer { dialled, accepted, .. }) = self.team.get(&peer) else { return };
        let sender = if parcel.0.node.is_some() { Some(dialled) } else { accepted.as_ref() };
        // If the connection has closed, the coordinator hears of it and starts the round again.
        let _ = sender.map(|sender| sender.queue.send(parcel));
    }

    /// Callers are admitted only while this is being awaited. It may be cancelled.
    pub async fn next(&mut self) -> PeerEvent {
        loop {
            tokio::select! {
                Some(parcel) = self.parcels.1.recv() => return PeerEvent::Parcel(parcel),
                Some(reached) = self.changes.1.recv() => return PeerEvent::Reached(reached),
                Ok((stream, _)) = self.listener.accept() => self.begin_handshake(stream),
                Some(Ok(caller)) = self.handshakes.join_next() => match caller {
                    Ok((link, certificate)) => self.admit(link, &certificate),
                    Err(error) => debug!("a caller is refused: {error:#}"),
                },
            }
        }
    }

    fn begin_handshake(&mut self, stream: TcpStream) {
        let has_room = self.handshakes.len() < MAX_HANDSHAKES;
        if let Some(config) = self.server_config.clone().filter(|_| has_room) {
            self.handshakes.spawn(PeerLink::accept(stream, config));
        }
    }

    /// The caller may have left the team since its handshake began.
    fn admit(&mut self, mut link: PeerLink, certificate: &[u8]) {
        let caller = self.team.values_mut().find(|peer| peer.contact.certificate == certificate);
        let (Some(peer), parcels) = (caller, self.parcels.0.clone()) else { return };
        peer.accepted = Some(Sender::spawn(|mut queue| async move {
            if link.admit().await.is_ok() {
                // It is the caller that reports a failure, and dials again.
                let _ = link.carry(&mut queue, &parcels).await;
            }
        }));
    }
}

impl Sender {
    fn spawn<Task: Future<Output = ()> + Send + 'static>(
        serve: impl FnOnce(mpsc::UnboundedReceiver<Parcel>) -> Task,
    ) -> Self {
        let (queue, receiver) = mpsc::unbounded_channel();
        Self { queue, _task: AbortOnDropHandle::new(tokio::spawn(serve(receiver))) }
    }
}

async fn keep_dialling(
    address: SocketAddr,
    config: Arc<ClientConfig>,
    mut queue: mpsc::UnboundedReceiver<Parcel>,
    parcels: mpsc::Sender<Parcel>,
    reached: wire::Reached,
    changes: mpsc::Sender<wire::Reached>,
) {
    let mut delay = FIRST_RETRY_DELAY;
    loop {
        let connection = async {
            let link = PeerLink::dial(address, config.clone()).await?;
            delay = FIRST_RETRY_DELAY;
            changes.send(wire::Reached { is_open: true, ..reached }).await?;
            let result = link.carry(&mut queue, &parcels).await;
            changes.send(wire::Reached { is_open: false, ..reached }).await?;
            result
        };
        if let Err(error) = connection.await {
            debug!("no connection to the worker at {address}: {error:#}");
        }
        while queue.try_recv().is_ok() {}
        tokio::time::sleep(delay).await;
        delay = MAX_RETRY_DELAY.min(2 * delay);
    }
}

/// Connecting a UDP socket sends nothing, but makes the system choose its address.
async fn own_address_if_remote(coordinator: &Address) -> Result<Option<IpAddr>> {
    for remote in lookup_host(coordinator.to_string()).await? {
        let any = if remote.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            IpAddr::V6(Ipv6Addr::UNSPECIFIED)
        };
        if let Ok(socket) = UdpSocket::bind((any, 0)).await
            && socket.connect(remote).await.is_ok()
        {
            let own = socket.local_addr()?.ip();
            return Ok((own != remote.ip() && !own.to_canonical().is_loopback()).then_some(own));
        }
    }
    Ok(None)
}
