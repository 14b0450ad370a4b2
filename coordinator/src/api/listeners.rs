//! The ports that a coordinator listens on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;

pub struct Listeners {
    pub(crate) grpc: TcpListener,
    pub(crate) http: Option<TcpListener>,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Self> {
        let bind = async |address, protocol| {
            let listener = bind_address(address).await;
            listener.with_context(|| format!("cannot listen for {protocol} on {address}"))
        };
        let grpc = bind(grpc, "gRPC").await?;
        let http = match http {
            Some(address) => Some(bind(address, "HTTP").await?),
            None => None,
        };
        Ok(Self { grpc, http })
    }

    pub fn grpc_address(&self) -> Result<SocketAddr> {
        Ok(self.grpc.local_addr()?)
    }

    pub fn http_address(&self) -> Result<Option<SocketAddr>> {
        Ok(self.http.as_ref().map(TcpListener::local_addr).transpose()?)
    }
}

/// `[::]` means every address of the host, whichever of IPv6 and IPv4 it has.
async fn bind_address(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        bind_everywhere(TcpSocket::new_v6(), address.port()).await
    } else {
        TcpListener::bind(address).await
    }
}

async fn bind_everywhere(ipv6: io::Result<TcpSocket>, port: u16) -> io::Result<TcpListener> {
    // A kernel without IPv6 refuses to make the socket.
    let Ok(socket) = ipv6 else { return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await };
    // Whether it takes IPv4 too is otherwise a setting of the host.
    SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn every_address_is_both_families_or_the_one_that_there_is() {
        let has_ipv6 = TcpListener::bind("[::1]:0").await.is_ok();
        let ipv6_only = TcpSocket::new_v6().inspect(|socket| {
            SockRef::from(socket).set_only_v6(true).unwrap();
        });
        for (listener, takes_ipv6) in [
            (bind_address("[::]:0".parse().unwrap()).await, has_ipv6),
            (bind_everywhere(ipv6_only, 0).await, has_ipv6),
            (bind_everywhere(Err(io::ErrorKind::Unsupported.into()), 0).await, false),
        ] {
            let listener = listener.unwrap();
            let port = listener.local_addr().unwrap().port();
            assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
            assert!(!takes_ipv6 || TcpStream::connect((Ipv6Addr::LOCALHOST, port)).is_ok());
        }
    }
}
