//! A node's ports. All are taken before any core starts, so a clash is one clear error and port 0 becomes a real one.

use std::net::{SocketAddr, TcpListener, UdpSocket};

use weirline_broker::Advertised;
use weirline_io::{bind_tcp, bind_tcp_range, bind_udp_range};

use crate::NodeError;
use crate::config::Config;
use crate::peer::signpost;

/// One core's share.
pub(crate) struct Sockets {
    pub http: TcpListener,
    pub quic: UdpSocket,
    pub kafka: Option<TcpListener>,
    pub peer: Option<TcpListener>,
}

/// The sockets of each core, and what others are told about them.
pub(crate) fn bind(config: &Config, certificate_sha256: String) -> Result<(Vec<Sockets>, Advertised), NodeError> {
    let cores = config.cpus.len();
    let (http, quic) = (bind_tcp(config.http_address, cores)?, bind_udp_range(config.quic_address, cores)?);
    let peer = config.peer_address.map(|first| bind_tcp_range(first, cores)).transpose()?.unwrap_or_default();
    let kafka = config.kafka_address.map(|first| bind_tcp_range(first, cores)).transpose()?.unwrap_or_default();
    let told = |bound: std::io::Result<SocketAddr>| {
        bound.map(|address| config.advertised(address)).map_err(NodeError::system("learn a socket's address"))
    };
    let advertised = Advertised {
        http: told(http[0].local_addr())?,
        https: config.tls.is_some(),
        quic: told(quic[0].local_addr())?,
        peer: peer.first().map(|socket| told(socket.local_addr())).transpose()?.unwrap_or_default(),
        kafka: kafka.first().map(|socket| told(socket.local_addr())).transpose()?,
        certificate_sha256,
    };
    peer.first().and_then(|socket| socket.local_addr().ok()).into_iter().for_each(signpost::start);
    let (mut kafka, mut peer) = (kafka.into_iter(), peer.into_iter());
    let sockets =
        http.into_iter().zip(quic).map(|(http, quic)| Sockets { http, quic, kafka: kafka.next(), peer: peer.next() });
    Ok((sockets.collect(), advertised))
}
