//! Making a connection to one core of another node, and saying why there is none.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use weirline_io::{TcpStream, TlsReader, TlsWriter, connect_tls, resolve, sleep, timeout};

use super::hello::Hello;
use super::{Lane, PeerSettings};

/// TCP doubles its wait after each unanswered packet. Starting another attempt this often, while the earlier ones
/// go on, finds a returning peer quickly and still gives a slow one the time it needs.
const ATTEMPT_EVERY: Duration = Duration::from_millis(500);
/// A closed port costs nothing to try, and is that of a node that is about to start.
const AFTER_CLOSED_PORT: Duration = Duration::from_millis(100);
/// For the socket, and again for the handshake.
const STEP_LIMIT: Duration = Duration::from_secs(5);

const NO_ANSWER: &str = "its TCP port does not answer: its host is down, or a firewall does not pass TCP to the peer \
                         ports (0.1.0 used UDP)";
const CLOSED_PORT: &str = "its TCP port is closed: it is not running, a firewall rejects TCP to the peer ports, or it \
                           runs 0.1.0, which used UDP and must be upgraded";

pub(super) type Connection = (TlsReader, TlsWriter);

pub(super) struct Dialler {
    local: IpAddr,
    peer: String,
    tls: Arc<rustls::ClientConfig>,
    pub hello: Hello,
    /// The last trouble that was logged, so that a peer that stays down is one line.
    trouble: RefCell<Option<String>>,
}

impl Dialler {
    pub(super) fn new(local: IpAddr, peer: &str, lane: Lane, settings: &PeerSettings) -> Dialler {
        // Links to one core under two names must not take each other's place.
        let sender = digest(&SHA256, &[&settings.identity[..], peer.as_bytes()].concat());
        let sender = u64::from_le_bytes(*sender.as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
        let hello = Hello { lane, sender, receipt_every: (settings.timeout / 4).min(ATTEMPT_EVERY) / 2 };
        Dialler { local, peer: peer.into(), tls: settings.client.clone(), hello, trouble: RefCell::default() }
    }

    pub(super) fn report(&self, cause: String) {
        if self.trouble.replace(Some(cause.clone())).as_ref() != Some(&cause) {
            tracing::info!(peer = self.peer, lane = ?self.hello.lane, ?cause, "no connection to a peer");
        }
    }

    pub(super) fn report_recovery(&self) {
        if self.trouble.take().is_some() {
            tracing::info!(peer = self.peer, lane = ?self.hello.lane, "connected to a peer again");
        }
    }

    /// Dials for as long as that `is_wanted`. Nothing has been said on the connection yet, so the attempts that lose
    /// cannot take its place at the other end.
    pub(super) async fn connect(&self, is_wanted: impl Fn() -> bool) -> Option<Connection> {
        let mut attempts = FuturesUnordered::new();
        for round in (0..).take_while(|_| is_wanted()) {
            attempts.push(self.attempt(round).boxed_local());
            let mut next_round = sleep(ATTEMPT_EVERY);
            while let Either::Left((Some(result), _)) = select(attempts.next(), &mut next_round).await {
                match result {
                    Ok(connection) => return Some(connection),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                        self.report(CLOSED_PORT.into());
                        if attempts.is_empty() {
                            next_round = sleep(AFTER_CLOSED_PORT);
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::HostUnreachable => self.report(NO_ANSWER.into()),
                    Err(error) => self.report(error.to_string()),
                }
            }
            next_round.await;
        }
        None
    }

    /// The name is looked up each time, and successive rounds go through its addresses.
    async fn attempt(&self, round: usize) -> io::Result<Connection> {
        let (local, failure) = (self.local, |cause: &str| Err(io::Error::other(cause.to_owned())));
        let (host, port) =
            split_host_port(&self.peer).ok_or_else(|| io::Error::other("its address is not host:port"))?;
        let found = timeout(STEP_LIMIT, resolve(host, port)).await;
        let mut addresses = found.ok_or_else(|| io::Error::other("its name was not resolved in time"))??;
        addresses.retain(|address| address.is_ipv4() == local.is_ipv4() || (local.is_ipv6() && local.is_unspecified()));
        let Some(index) = round.checked_rem(addresses.len()) else {
            return failure(&format!("it has no address that {local} can reach"));
        };
        let Some(socket) = timeout(STEP_LIMIT, TcpStream::connect_from(local, addresses[index])).await else {
            return failure(NO_ANSWER);
        };
        let handshake = timeout(STEP_LIMIT, connect_tls(socket?, self.tls.clone(), host)).await;
        handshake.unwrap_or_else(|| failure("it does not finish the TLS handshake"))
    }
}

/// The two halves of `host:port`, without the brackets of an IPv6 address.
pub(crate) fn split_host_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
    rustls::pki_types::ServerName::try_from(host).ok()?;
    Some((host, port.parse().ok()?))
}
