//! A connection's first stream: route lookups and publishes.
//!
//! Batches reach the engine in the order in which they arrive. Each is read only as far as the core has memory for it, so
//! an overloaded core slows its producers through QUIC's own flow control.

use std::pin::pin;
use std::rc::Rc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use weirline_broker::{Action, BodySize};
use weirline_io::yield_if_needed;
use weirline_wire::{ClientFrame, Code, Failure, Header, ServerFrame, Window};

use crate::connection::Peer;
use crate::incoming::{Frames, out_of_place};
use crate::replies::Replies;
use crate::share::Share;
use crate::translate;

const RULE: &str = "the first stream carries lookups and publishes";

pub(crate) async fn serve(
    peer: &Peer,
    mut frames: Frames,
    replies: &Rc<Replies>,
    window: Window,
) -> Result<(), Failure> {
    let mut read_ahead = peer.server.receive_memory.share(peer.connection.least_round_trip());
    peer.connection.set_receive_window(read_ahead.bytes() as u32);
    let mut knows_growth = false;
    while let Some(header) = frames.header().await? {
        if matches!(header.kind, ClientFrame::PUBLISH | ClientFrame::SCHEDULE) {
            let batch_bytes = header.length.saturating_sub(ClientFrame::PUBLISH_FIELDS_BYTES);
            Header { length: batch_bytes, ..header }
                .within(peer.server.broker.limits().batch_bytes, "limits.batch_bytes")?;
            replies.until(|| replies.is_flowing() && replies.admits(window, batch_bytes)).await;
            publish(peer, &mut frames, header, &mut read_ahead, &mut knows_growth, replies).await?;
        } else {
            Box::pin(look_up(peer, &mut frames, header, replies)).await?;
        }
        yield_if_needed().await;
    }
    Ok(())
}

async fn look_up(peer: &Peer, frames: &mut Frames, header: Header, replies: &Replies) -> Result<(), Failure> {
    replies.until(|| replies.is_flowing()).await;
    let ClientFrame::Lookup { request, topic, consuming } = frames.control(header).await? else {
        return Err(out_of_place(header.kind, RULE));
    };
    let action = if consuming { Action::Consume } else { Action::Publish };
    let publisher = peer.server.broker.publisher();
    let route = match consuming && weirline_broker::delivery::is_pattern(&topic) {
        true => publisher.route_of_many(&peer.context, &topic).await,
        false => publisher.route(&peer.context, &topic, action).await,
    };
    replies.send(&match route {
        Ok(route) => ServerFrame::Route { request, route: translate::route(route) },
        Err(problem) => ServerFrame::Failed { request, failure: translate::failure(problem) },
    });
    Ok(())
}

async fn publish(
    peer: &Peer,
    frames: &mut Frames,
    header: Header,
    read_ahead: &mut Share<'_>,
    knows_growth: &mut bool,
    replies: &Rc<Replies>,
) -> Result<(), Failure> {
    let broker = &peer.server.broker;
    // Before any memory is taken, so that a tenant that waits for its quota keeps no other waiting.
    if let Either::Right(_) =
        select(pin!(broker.access().quotas.pace(&peer.context)), pin!(peer.connection.closed())).await
    {
        return Err(Failure::new(Code::Unavailable, "the connection ended while its batch waited for the quota"));
    }
    let (mut reservation, size) = (broker.publisher().memory(peer.context.payer()), BodySize::Exactly(header.length));
    let waiting = peer.server.receive_memory.waiting.enter();
    let mut covered = reservation.cover(1, size).await;
    drop(waiting);
    if read_ahead.note(header.length, Instant::now()) {
        peer.connection.set_receive_window(read_ahead.bytes() as u32);
    }
    let mut allowed = read_ahead.bytes();
    loop {
        // What has its memory may come in one go, however small the window is.
        if covered > allowed {
            peer.connection.widen_receive_window_once(read_ahead.bytes() as u32, (covered - allowed) as u32);
            allowed = covered;
        }
        if covered >= header.length {
            break;
        }
        frames.fill(header, covered).await?;
        covered = reservation.cover(covered + 1, size).await;
    }
    let ClientFrame::Publish { request, topic, partition, batch, may_schedule } = frames.publish(header).await? else {
        return Err(out_of_place(header.kind, RULE));
    };
    reservation.shrink_to(header.length);
    // A client that writes version 2 of the batch also reads what a growth adds to an answer.
    *knows_growth |= batch.first().is_some_and(|&version| version > 1);
    let (bytes, knows_growth) = (batch.len(), *knows_growth);
    let appended = broker.publisher().publish_or_schedule(&peer.context, (topic, partition), batch, may_schedule);
    let answer = appended.map(move |appended| {
        drop(reservation);
        match appended {
            Ok(mut appended) => {
                appended.grown_to.take_if(|_| !knows_growth);
                ServerFrame::Published { request, placement: translate::placement(appended) }
            }
            Err(problem) => ServerFrame::Failed { request, failure: translate::failure(problem) },
        }
    });
    replies.send_later(bytes, answer);
    Ok(())
}
