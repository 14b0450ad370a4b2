//! One encrypted connection between two workers, each of which has checked the other's certificate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use lockstep_common::{Line, Tensor};
use lockstep_proto::{MESSAGE_BYTES, SERVER_NAME, read_lines, wire};
use prost::Message;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

pub type Parcel = (wire::Part, Tensor);

pub struct PeerLink(Framed<TlsStream<TcpStream>, LengthDelimitedCodec>);

impl PeerLink {
    /// Returns once the peer has admitted this worker.
    pub async fn dial(address: SocketAddr, config: Arc<ClientConfig>) -> Result<Self> {
        let dialling = async {
            let stream = TcpStream::connect(address).await?;
            let stream =
                TlsConnector::from(config).connect(SERVER_NAME.try_into()?, stream).await?;
            let mut link = Self::new(stream.into())?;
            link.0.next().await.context("it has closed the connection")??;
            Ok(link)
        };
        timeout(HANDSHAKE_TIMEOUT, dialling).await?
    }

    /// Returns the caller's certificate too.
    pub async fn accept(stream: TcpStream, config: Arc<ServerConfig>) -> Result<(Self, Vec<u8>)> {
        let stream = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await??;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.context("it has no certificate")?.to_vec();
        Ok((Self::new(stream.into())?, certificate))
    }

    /// Tells the caller that it may use the link.
    pub async fn admit(&mut self) -> Result<()> {
        Ok(self.0.send(Bytes::new()).await?)
    }

    /// Carries parts both ways, until the connection fails.
    pub async fn carry(
        self,
        outgoing: &mut mpsc::UnboundedReceiver<Parcel>,
        incoming: &mpsc::Sender<Parcel>,
    ) -> Result<()> {
        let (sink, mut frames) = self.0.split();
        let encode = |(part, values): Parcel| {
            let delivery = wire::Delivery { part: Some(part), data: Bytes::from_owner(values) };
            Ok(Bytes::from(delivery.encode_to_vec()))
        };
        let sending = futures::stream::poll_fn(|context| outgoing.poll_recv(context)).map(encode);
        let receiving = async {
            while let Some(frame) = frames.next().await {
                let wire::Delivery { part, data } = Message::decode(frame?.freeze())?;
                ensure!(data.len().is_multiple_of(Line::BYTES), "a part ends inside a line");
                let values = Vec::from_iter(read_lines(&data)).into();
                incoming.send((part.context("a delivery names no part")?, values)).await?;
            }
            bail!("it has closed the connection")
        };
        tokio::select! {
            result = sending.forward(sink) => Ok(result?),
            result = receiving => result,
        }
    }

    fn new(stream: TlsStream<TcpStream>) -> Result<Self> {
        stream.get_ref().0.set_nodelay(true)?;
        Ok(Self(LengthDelimitedCodec::builder().max_frame_length(MESSAGE_BYTES).new_framed(stream)))
    }
}
