//! The stream of a link between clusters, at both ends. Each frame is one message of the service, which alone reads them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, select_ok};
use futures_util::{FutureExt, TryFutureExt};
use weirline_broker::delivery::is_private_address;
use weirline_io::{QuicSettings, bind_udp, resolve, sleep};
use weirline_services::links::{ANSWER_BYTES, Channel, Endpoint, REQUEST_BYTES, Receiver, Remote, Sender};
use weirline_transport::{Connection, ConnectionError, Mtu, RecvStream, SendStream};
use weirline_wire::{CONTROL_BYTES, ClientFrame, FrameReader, Header, LINK_FRAME, Outbox, ServerFrame};

use crate::incoming::{Frames, out_of_place};
use crate::share::{Pool, Share};

/// A name's addresses are tried this far apart, and so many at most.
const STAGGER: Duration = Duration::from_millis(250);
const MOST_ADDRESSES: usize = 4;

struct Outgoing<'a> {
    stream: SendStream,
    connection: Connection,
    /// At the source, its part of the memory for what is on its way.
    share: Option<Share<'a>>,
}

impl Sender for Outgoing<'_> {
    fn send(&mut self, mut parts: Vec<Bytes>) -> LocalBoxFuture<'_, Result<(), String>> {
        let length = parts.iter().map(Bytes::len).sum();
        if let Some(share) = &mut self.share
            && share.note(length, Instant::now())
        {
            self.connection.set_send_window(share.bytes() as u32);
        }
        parts.insert(0, Bytes::copy_from_slice(&Header { kind: LINK_FRAME, length }.encode()));
        Box::pin(async move { self.stream.write(&mut parts).await.map_err(|error| lost(&self.connection, error)) })
    }
}

impl Receiver for Frames {
    fn receive(&mut self) -> LocalBoxFuture<'_, Result<Bytes, String>> {
        let message = async {
            match self.header().await? {
                Some(header) if header.kind == LINK_FRAME => {
                    self.body(header.within(REQUEST_BYTES, "a link's request")?).await
                }
                other => Err(out_of_place(other.map_or(0, |it| it.kind), "a link's stream carries only its messages")),
            }
        };
        message.map_err(|failure| failure.detail).boxed_local()
    }
}

/// The source's end.
pub(crate) fn accepted<'a>(
    connection: &Connection,
    stream: SendStream,
    frames: Frames,
    memory: &'a Pool,
) -> Channel<'a> {
    let share = memory.share(connection.least_round_trip());
    connection.set_send_window(share.bytes() as u32);
    let sender = Outgoing { stream, connection: connection.clone(), share: Some(share) };
    Channel { sender: Box::new(sender), receiver: Box::new(frames) }
}

struct Answers {
    reader: FrameReader<RecvStream>,
    connection: Connection,
    /// The stream of the hello, which stays open so that the source watches the token.
    _first: Option<(SendStream, Box<Answers>)>,
}

impl Answers {
    async fn open(connection: &Connection) -> Result<(SendStream, Answers), String> {
        let (send, receive) = connection.open_stream().await.map_err(|error| lost(connection, error))?;
        Ok((send, Answers { reader: FrameReader::new(receive), connection: connection.clone(), _first: None }))
    }

    /// The body of the next frame, if that is of the kind that `is_wanted`.
    async fn next(&mut self, limit: usize, is_wanted: impl Fn(u8) -> bool) -> Result<(u8, Bytes), String> {
        let header = self.reader.header().await.map_err(|error| lost(&self.connection, error))?;
        let header = header.ok_or_else(|| lost(&self.connection, "it ended the stream"))?;
        let header = header.within(limit, "a link's answer").map_err(|error| error.to_string())?;
        let body = self.reader.body(header).await.map_err(|error| lost(&self.connection, error))?;
        if is_wanted(header.kind) {
            return Ok((header.kind, body));
        }
        Err(match ServerFrame::decode(header.kind, body) {
            Ok(ServerFrame::Failed { failure, .. }) => format!("the source refuses: {}", failure.detail),
            _ => format!("the source has sent a frame of kind {}, which is out of place", header.kind),
        })
    }
}

impl Receiver for Answers {
    fn receive(&mut self) -> LocalBoxFuture<'_, Result<Bytes, String>> {
        self.next(ANSWER_BYTES, |kind| kind == LINK_FRAME).map_ok(|(_, body)| body).boxed_local()
    }
}

/// Prefers the reason that the other end gave when it closed the connection.
fn lost(connection: &Connection, error: impl std::fmt::Display) -> String {
    match connection.close_reason() {
        Some(ConnectionError::ApplicationClosed(close)) if !close.reason.is_empty() => {
            format!("the source has closed the connection: {}", String::from_utf8_lossy(&close.reason))
        }
        Some(reason) => format!("the connection to the source was lost: {reason}"),
        None => format!("the connection to the source was lost: {error}"),
    }
}

/// Opens a link's channel to one core of its source, on a socket of its own.
///
/// The rule on private addresses judges the very addresses that are dialled, since the source names them.
pub async fn dial_source(
    mtu: u16,
    remote: &Remote,
    to: &Endpoint,
    allow_private: bool,
) -> Result<Channel<'static>, String> {
    let place =
        to.address.rsplit_once(':').and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse().ok()?)));
    let (host, port) = place.ok_or("the source names a node whose address is not host:port")?;
    let mut addresses = resolve(host, port).await.map_err(|error| format!("cannot resolve {host}: {error}"))?;
    addresses.retain(|address| allow_private || !is_private_address(address.ip()));
    if addresses.is_empty() {
        let cause = "the source's nodes are at private, loopback or link-local addresses, and webhooks.allow_private_targets is off";
        return Err(cause.to_owned());
    }
    let attempts = addresses.into_iter().take(MOST_ADDRESSES).zip(0u32..).map(|(address, turn)| {
        Box::pin(async move {
            sleep(STAGGER * turn).await;
            shake_hands(mtu, address, host, &to.pin).await
        })
    });
    let (connection, _) =
        select_ok(attempts).await.map_err(|cause| format!("cannot connect to {} over QUIC: {cause}", to.address))?;

    let ((mut first, mut greeting), mut outbox) = (Answers::open(&connection).await?, Outbox::default());
    ClientFrame::Hello { token: remote.token.clone(), tenant: remote.tenant.clone() }.encode(&mut outbox);
    first.write(&mut outbox.take()).await.map_err(|error| lost(&connection, error))?;
    greeting.next(CONTROL_BYTES, |kind| kind == ServerFrame::WELCOME).await?;
    let (stream, answers) = Answers::open(&connection).await?;
    let receiver = Answers { _first: Some((first, Box::new(greeting))), ..answers };
    Ok(Channel { sender: Box::new(Outgoing { stream, connection, share: None }), receiver: Box::new(receiver) })
}

async fn shake_hands(mtu: u16, address: SocketAddr, host: &str, pin: &str) -> Result<Connection, String> {
    let settings = QuicSettings { mtu: Mtu(mtu).towards(address).0, ..QuicSettings::default() };
    let builder = rustls::ClientConfig::builder_with_provider(weirline_wire::crypto_provider());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).expect("the provider has TLS 1.3");
    let mut tls =
        builder.dangerous().with_custom_certificate_verifier(weirline_wire::pinned(pin)).with_no_client_auth();
    tls.alpn_protocols = vec![crate::ALPN.to_vec()];
    let any = if address.is_ipv4() {
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    };
    let socket = bind_udp(any).map_err(|error| error.to_string())?;
    let started =
        settings.endpoint(socket, None).and_then(|own| own.connect(settings.client_config(tls)?, address, host));
    let connection = started.map_err(|error| error.to_string())?;
    connection.established().await.map_err(|error| error.to_string())?;
    Ok(connection)
}
