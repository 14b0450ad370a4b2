//! A worker's port, and its connections to the other workers of its team.
//!
//! It dials each peer, and each dials it. So a worker that cannot be reached still reaches others.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_proto::{Address, Identity, wire};
use tokio::net::{TcpListener, TcpStream, UdpSocket, lookup_host};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info};

use super::peer_link::{Parcel, PeerLink};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How many callers beyond the team's size may have yet to prove who they are. The oldest makes way
/// for a new one, so that silent callers cannot keep a peer out.
const MAX_STRANGERS: usize = 256;
const EVENTS_QUEUED: usize = 64;

pub struct Peers {
    identity: Identity,
    listener: TcpListener,
    version: u64,
    team: BTreeMap<u64, Peer>,
    /// Admits the team. `None` while that is empty.
    server_config: Option<Arc<ServerConfig>>,
    handshakes: JoinSet<Result<(PeerLink, Vec<u8>)>>,
    /// Those of the latest callers, the oldest first. They may have ended.
    latest_handshakes: VecDeque<AbortHandle>,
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
            latest_handshakes: VecDeque::new(),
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
            let config = self.identity.client_config(&contact.certificate).map(Arc::new);
            // A peer whose contact is unusable is only one that cannot be reached.
            let (Ok(config), Ok(address)) = (config, contact.address.parse()) else { continue };
            let reached = wire::Reached { version, peer, is_open: false };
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
                Some(caller) = self.handshakes.join_next() => match caller {
                    Ok(Ok((link, certificate))) => self.admit(link, &certificate),
                    Ok(Err(error)) => debug!("a caller is refused: {error:#}"),
                    Err(_) => debug!("a caller has made way for a newer one"),
                },
            }
        }
    }

    fn begin_handshake(&mut self, stream: TcpStream) {
        let Some(config) = self.server_config.clone() else { return };
        let latest = &mut self.latest_handshakes;
        latest.push_back(self.handshakes.spawn(PeerLink::accept(stream, config)));
        let excess = latest.len().saturating_sub(MAX_STRANGERS + self.team.len());
        latest.drain(..excess).for_each(|oldest| oldest.abort());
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

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::RootCertStore;

    use super::*;

    /// A worker's port, and two callers that are its team as peers 0 and 1.
    async fn team() -> (Peers, [Identity; 2]) {
        let (own, coordinator) = ("127.0.0.1:0".parse().unwrap(), "127.0.0.1:1".parse().unwrap());
        let mut peers = Peers::listen(own, &coordinator).await.unwrap().unwrap();
        let callers = [(); 2].map(|()| Identity::generate().unwrap());
        // Nothing can listen on port 0, so it dials them in vain.
        let contact = |caller: &Identity| wire::Contact {
            address: own.to_string(),
            certificate: caller.certificate_der().to_vec().into(),
        };
        let added = (0..).zip(callers.iter().map(contact)).collect();
        peers.change(wire::Peers { version: 1, added, removed: Vec::new() }).unwrap();
        (peers, callers)
    }

    fn config(peers: &Peers, caller: &Identity) -> ClientConfig {
        caller.client_config(peers.identity.certificate_der()).unwrap()
    }

    /// Serves the port meanwhile.
    async fn beside<T>(peers: &mut Peers, work: impl Future<Output = T>) -> T {
        tokio::select! {
            result = work => result,
            _ = peers.next() => panic!("no peer has sent anything or been reached"),
        }
    }

    async fn call(peers: &mut Peers, config: ClientConfig) -> Result<PeerLink> {
        beside(peers, PeerLink::dial(peers.listener.local_addr()?, config.into())).await
    }

    #[tokio::test]
    async fn only_the_team_is_admitted() {
        let (mut peers, [member, _]) = team().await;
        let (own, mut trusted) = (config(&peers, &member), RootCertStore::empty());
        trusted.add(peers.identity.certificate_der().into()).unwrap();
        let nameless = ClientConfig::builder_with_provider(own.crypto_provider().clone());
        let nameless = nameless.with_safe_default_protocol_versions().unwrap();
        for (stranger, alert) in [
            (nameless.with_root_certificates(trusted).with_no_client_auth(), "CertificateRequired"),
            (config(&peers, &Identity::generate().unwrap()), "UnknownCA"),
        ] {
            let refusal = call(&mut peers, stranger).await.err().unwrap().to_string();
            assert!(refusal.contains(alert), "{refusal}");
        }
        call(&mut peers, own).await.unwrap();
    }

    #[tokio::test]
    async fn a_port_that_is_not_the_peers_is_not_trusted() {
        let (mut peers, [member, other]) = team().await;
        let expects_other = member.client_config(other.certificate_der()).unwrap();
        let refusal = call(&mut peers, expects_other).await.err().unwrap().to_string();
        assert!(refusal.contains("invalid peer certificate"), "{refusal}");
    }

    #[tokio::test]
    async fn a_removed_peer_is_hung_up_on_and_refused() {
        let (mut peers, callers) = team().await;
        let [removed, kept] = callers.each_ref().map(|caller| config(&peers, caller));
        let link = call(&mut peers, removed.clone()).await.unwrap();
        peers.change(wire::Peers { version: 1, removed: vec![0], ..Default::default() }).unwrap();
        let (mut outgoing, incoming) = (mpsc::unbounded_channel(), mpsc::channel(1));
        assert!(link.carry(&mut outgoing.1, &incoming.0).await.is_err());
        assert!(call(&mut peers, removed).await.is_err());

        call(&mut peers, kept.clone()).await.unwrap();
        peers.change(wire::Peers { version: 2, ..Default::default() }).unwrap();
        assert!(call(&mut peers, kept).await.is_err());
    }

    #[tokio::test]
    async fn silent_callers_make_way_for_a_peer() {
        let (mut peers, [member, _]) = team().await;
        let (address, mut silent) = (peers.listener.local_addr().unwrap(), Vec::new());
        for _ in 0..MAX_STRANGERS + 50 {
            silent.push(beside(&mut peers, TcpStream::connect(address)).await.unwrap());
        }
        let member = config(&peers, &member);
        call(&mut peers, member).await.unwrap();
        assert!(peers.handshakes.len() <= MAX_STRANGERS + 2);
    }
}
