//! One connection: the hello, then its first stream for lookups and publishes, and a further one for each consumer.
//!
//! Nothing reaches the engine, and no limit is raised, before the hello has been admitted.

use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use weirline_broker::{ClientCertificate, Connected, Context, Credentials};
use weirline_io::timeout;
use weirline_transport::{Connection, RecvStream, SendStream};
use weirline_wire::{ClientFrame, Code, Failure, HELLO_BYTES, LINK_FRAME, ServerFrame, Welcome, Window};

use crate::incoming::{Frames, out_of_place};
use crate::replies::Replies;
use crate::server::{Counted, Server, shutting_down};
use crate::{consume, link, publish, translate};

/// A close's reason must fit in one packet.
const REASON_BYTES: usize = 1000;

/// An admitted connection.
pub(crate) struct Peer {
    pub server: Rc<Server>,
    pub connection: Connection,
    pub context: Context,
}

pub(crate) async fn run(server: Rc<Server>, connection: Connection, handshake: Counted) {
    let deadline = Instant::now() + Duration::from_millis(server.settings.hello_timeout_ms);
    let left = || deadline.saturating_duration_since(Instant::now());
    let Some(Ok(())) = timeout(left(), connection.established()).await else { return };
    let late = || Failure::new(Code::TooSlow, "the hello did not arrive in time (quic.hello_timeout_ms)");
    let (send, receive) = match timeout(left(), connection.accept_stream()).await {
        Some(Ok(stream)) => stream,
        Some(Err(_)) => return,
        None => return close(&connection, &late()),
    };
    let mut frames = Frames::new(receive, &server.settings);
    let replies = Rc::<Replies>::default();
    // There may be thousands of these tasks, so what one needs only for a while is boxed.
    let hello =
        timeout(left(), Box::pin(hello(&server, &connection, &mut frames))).await.unwrap_or_else(|| Err(late()));
    let (context, _connected) = match hello {
        Ok(admitted) => admitted,
        Err(failure) => {
            let _ = replies.deliver(send, pin!(async { Err(failure.clone()) })).await;
            return close(&connection, &failure);
        }
    };
    let _counted = server.connections.enter();
    drop(handshake);

    let settings = &server.settings;
    connection.set_stream_limit(settings.consumers_per_connection + 1);
    let window = Window { batches: settings.window_batches, bytes: settings.window_bytes };
    replies.send(&ServerFrame::Welcome(Welcome { limits: *server.broker.limits(), window }));
    let peer = Peer { server: server.clone(), connection, context };
    let first = async {
        // What it pins goes as soon as it ends, with the memory and the stream that it holds.
        let work = pin!(async {
            let withdrawn =
                pin!(server.broker.access().withdrawn(&peer.context).map(|problem| Err(translate::failure(problem))));
            let ended = server
                .shutdown
                .until(select(withdrawn, pin!(publish::serve(&peer, frames, &replies, window))))
                .await
                .map(|ended| ended.factor_first().0);
            ended.unwrap_or_else(|| Err(shutting_down()))
        });
        replies.deliver(send, work).await
    };
    let failure = match select(pin!(first), pin!(consumers(&peer))).await {
        Either::Left((Err(failure), _)) if failure.code != Code::ShuttingDown => failure,
        Either::Left((_, consumers)) => {
            consumers.await;
            shutting_down()
        }
        Either::Right(((), first)) => first.await.err().unwrap_or_else(shutting_down),
    };
    close(&peer.connection, &failure);
}

async fn hello(
    server: &Server,
    connection: &Connection,
    frames: &mut Frames,
) -> Result<(Context, Option<Connected>), Failure> {
    let rule = "a connection must start with a hello";
    let header = frames.header().await?.ok_or_else(|| Failure::new(Code::BadFrame, rule))?;
    if header.kind != ClientFrame::HELLO {
        return Err(out_of_place(header.kind, rule));
    }
    let ClientFrame::Hello { token, tenant } = frames.frame(header.within(HELLO_BYTES, "a hello")?).await? else {
        return Err(out_of_place(header.kind, rule));
    };
    let certificate =
        connection.peer_certificates().and_then(|chain| ClientCertificate::verified_by_tls(chain.first()?));
    let credentials = Credentials {
        token: token.as_deref(),
        certificate: certificate.as_ref(),
        tenant: tenant.as_deref(),
        address: Some(connection.remote_address()),
        operation: "quic",
        ..Credentials::default()
    };
    let mut context = server.broker.access().admit_when_known(credentials).await.map_err(translate::failure)?;
    if let Some(tenant) = tenant {
        context = server.broker.access().enter_tenant(context, &tenant, None).await.map_err(translate::failure)?;
    }
    let connected = server.broker.access().quotas.connect(&context).await.map_err(translate::failure)?;
    let limit = server.settings.connections;
    if server.connections.get() >= limit {
        return Err(Failure::new(Code::Unavailable, format!("this core has {limit} connections (quic.connections)")));
    }
    Ok((context, connected))
}

/// Serves every later stream, until the connection ends or, at a shutdown, until they have drained.
async fn consumers(peer: &Peer) {
    let mut streams = FuturesUnordered::new();
    let mut accept = pin!(peer.server.shutdown.until(peer.connection.accept_stream()));
    loop {
        let any_ended = async {
            if streams.next().await.is_none() {
                std::future::pending::<()>().await;
            }
        };
        let accepted = match select(accept.as_mut(), pin!(any_ended)).await {
            Either::Left((accepted, _)) => accepted,
            Either::Right(_) => continue,
        };
        let Some(Ok((send, receive))) = accepted else { break };
        streams.push(Box::pin(later_stream(peer, send, receive)));
        accept.set(peer.server.shutdown.until(peer.connection.accept_stream()));
    }
    while streams.next().await.is_some() {}
}

/// Its first frame says whether it is a consumer's, or another cluster's link's.
async fn later_stream(peer: &Peer, send: SendStream, receive: RecvStream) {
    let Server { settings, shutdown, links, send_memory, .. } = &*peer.server;
    let (mut frames, limit) = (Frames::new(receive, settings), Duration::from_millis(settings.hello_timeout_ms));
    let deadline = Instant::now() + limit;
    let first = shutdown.until(timeout(limit, frames.header())).await;
    if !matches!(first, Some(Some(Ok(Some(header)))) if header.kind == LINK_FRAME) {
        return consume::serve(peer, send, frames, deadline).await;
    }
    let channel = link::accepted(&peer.connection, send, frames, send_memory);
    if let Some(Err(problem)) = shutdown.until(Box::pin(links.answer(&peer.context, channel))).await {
        close(&peer.connection, &translate::failure(problem));
    }
}

fn close(connection: &Connection, failure: &Failure) {
    if connection.close_reason().is_none() {
        tracing::debug!(client = %connection.remote_address(), cause = ?failure.detail, "closing a QUIC connection");
        let reason = &failure.detail[..failure.detail.floor_char_boundary(REASON_BYTES)];
        connection.close(failure.code.number().into(), reason.as_bytes());
    }
}
