//! A consumer's stream: runs go out as credit allows, and settlements come back.
//!
//! Deliveries are fetched only when the last have been taken by QUIC, so a stalled consumer costs one fetch and its
//! share of the send memory. However the stream ends, the engine's consumer is dropped, which hands its deliveries on.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::select;
use weirline_broker::Problem;
use weirline_broker::delivery::{AttachRequest, Consumer, Deliveries, Mode, Reach, Run};
use weirline_io::{timeout, yield_if_needed};
use weirline_record::{Events, PartitionId};
use weirline_transport::SendStream;
use weirline_wire::{ClientFrame, Code, Failure, Gap, Reads, ServerFrame, Settlement, TopicPartition, Window};

use crate::connection::Peer;
use crate::incoming::{Frames, out_of_place};
use crate::replies::Replies;
use crate::server::shutting_down;
use crate::translate;

const FETCH_BYTES: usize = 1 << 20;
const FETCH_EVENTS: u64 = 16_384;
/// The settlements that one stream may have unconfirmed.
const SETTLE_WINDOW: Window = Window { batches: 256, bytes: 1 << 20 };
/// At a shutdown, how long a consumer has to settle what it holds.
const SETTLE_GRACE: Duration = Duration::from_secs(1);

struct Stream<'a> {
    peer: &'a Peer,
    consumer: Consumer,
    reads: Reads,
    replies: &'a Rc<Replies>,
    credit_events: Cell<u64>,
    /// Below zero after an event that was larger than the rest of the credit.
    credit_bytes: Cell<i64>,
    /// Delivered here and not settled here.
    open_events: Cell<u64>,
    /// Its end is then no evidence against what it has open.
    has_left: Cell<bool>,
}

pub(crate) async fn serve(peer: &Peer, send: SendStream, mut frames: Frames, deadline: Instant) {
    let replies = Rc::<Replies>::default();
    let work = async {
        let attached = peer.server.shutdown.until(attach(peer, &mut frames, deadline)).await;
        let (consumer, reads) = attached.ok_or_else(shutting_down)??;
        replies.send(&ServerFrame::Attached { shared: consumer.mode() == Mode::LoadBalance });
        let (credit_events, credit_bytes, open_events, has_left) = Default::default();
        let stream =
            Stream { peer, consumer, reads, replies: &replies, credit_events, credit_bytes, open_events, has_left };
        select(pin!(stream.read(&mut frames)), pin!(stream.deliver_then_drain())).await.factor_first().0
    };
    if let Err(failure) = replies.deliver(send, pin!(work)).await {
        tracing::debug!(client = %peer.connection.remote_address(), cause = ?failure.detail, "a consumer has ended");
    }
}

async fn attach(peer: &Peer, frames: &mut Frames, deadline: Instant) -> Result<(Consumer, Reads), Failure> {
    let rule = "a consumer's stream must start with an attach";
    let first = async {
        let header = frames.header().await?.ok_or_else(|| Failure::new(Code::BadFrame, rule))?;
        match frames.control(header).await? {
            ClientFrame::Attach(attach) => Ok(attach),
            _ => Err(out_of_place(header.kind, rule)),
        }
    };
    let late = || Failure::new(Code::TooSlow, "the attach did not arrive in time (quic.hello_timeout_ms)");
    let limit = deadline.saturating_duration_since(Instant::now());
    let attach = timeout(limit, first).await.ok_or_else(late)??;
    let reach = match attach.reach {
        weirline_wire::Reach::OneNode => Reach::OneNode,
        weirline_wire::Reach::EveryNode => Reach::EveryNode,
        weirline_wire::Reach::EveryCore => Reach::EveryCore,
    };
    let request = AttachRequest { subscriber: attach.subscriber, reach, prefetch: None };
    let attached =
        peer.server.broker.consumers().attach(&peer.context, &attach.topic, &attach.subscription, request).await;
    Ok((attached.map_err(translate::failure)?, attach.reads))
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if self.has_left.get() || self.peer.server.shutdown.is_triggered() {
            self.consumer.dismiss();
        }
    }
}

impl Stream<'_> {
    async fn read(&self, frames: &mut Frames) -> Result<(), Failure> {
        while let Some(header) = frames.header().await? {
            match frames.control(header).await? {
                ClientFrame::Leave => self.has_left.set(true),
                ClientFrame::Credit { events: 0, bytes: 0 } => self.consumer.hunger(),
                ClientFrame::Credit { events, bytes } => {
                    self.credit_events.update(|credit| credit.saturating_add(events.into()));
                    self.credit_bytes.update(|credit| credit.saturating_add(bytes.into()));
                    self.replies.changed();
                }
                ClientFrame::Settle { request, settlement, ranges } => {
                    let replies = self.replies;
                    replies.until(|| !replies.is_clogged() && replies.admits(SETTLE_WINDOW, header.length)).await;
                    if settlement != Settlement::Extend {
                        let settled = ranges.iter().map(|range| u64::from(range.count)).sum();
                        self.open_events.update(|open| open.saturating_sub(settled));
                    }
                    let ranges = ranges.into_iter().map(translate::range_in).collect();
                    let settled = self.consumer.settle(ranges, translate::settlement(settlement));
                    // A client of version 1 knows no such field.
                    let may_gather = self.reads.batch_version >= 2 && !self.consumer.is_paced_by_acks();
                    replies.send_later(header.length, async move {
                        match settled.await {
                            Ok(statuses) => {
                                ServerFrame::Settled { request, statuses: translate::statuses(statuses), may_gather }
                            }
                            Err(problem) => ServerFrame::Failed { request, failure: translate::failure(problem) },
                        }
                    });
                }
                _ => return Err(out_of_place(header.kind, "a consumer's stream carries credit and settlements")),
            }
            yield_if_needed().await;
        }
        Ok(())
    }

    async fn deliver_then_drain(&self) -> Result<(), Failure> {
        if let Some(failure) = self.peer.server.shutdown.until(self.deliver()).await {
            return Err(failure);
        }
        timeout(SETTLE_GRACE, self.replies.until(|| self.open_events.get() == 0)).await;
        Err(shutting_down())
    }

    async fn deliver(&self) -> Failure {
        // The cursor that the last `Source` frame was for.
        let mut named = None;
        let mut share = self.peer.server.send_memory.share(self.peer.connection.least_round_trip());
        loop {
            let least = u64::from(self.reads.least_credit.max(1));
            let has_credit =
                || !self.has_left.get() && self.credit_events.get() >= least && self.credit_bytes.get() > 0;
            self.replies.until(|| has_credit() && self.replies.is_flowing()).await;
            let max_events = self.credit_events.get().min(FETCH_EVENTS) as u32;
            let max_bytes = self.credit_bytes.get().min(FETCH_BYTES.min(share.bytes()) as i64) as usize;
            let deliveries = match self.fetch(max_events, max_bytes).await {
                Ok(deliveries) => deliveries,
                Err(problem) => return translate::failure(problem),
            };
            if share.note(deliveries.runs.iter().map(|run| run.events.1).sum(), Instant::now()) {
                self.peer.connection.set_send_window(share.bytes() as u32);
            }
            let mut name_source = |number: PartitionId| {
                if let Some(source) = deliveries.source(number).filter(|_| named.replace(number) != Some(number)) {
                    let (topic, partition) = (source.topic.to_string(), source.partition);
                    self.replies.send(&ServerFrame::Source(TopicPartition { topic, partition }));
                }
            };
            for gap in &deliveries.gaps {
                name_source(gap.partition);
                self.replies.send(&ServerFrame::Gap(Gap {
                    partition: deliveries.place(gap.partition).1,
                    from: gap.from,
                    to: gap.to,
                }));
            }
            for &Run { range, events: (ref frame, bytes), .. } in &deliveries.runs {
                name_source(range.cursor.partition);
                let count = u64::from(range.count);
                self.credit_events.update(|credit| credit.saturating_sub(count));
                self.credit_bytes.update(|credit| credit - bytes as i64);
                self.open_events.update(|open| open + count);
                self.replies.send(frame);
            }
            yield_if_needed().await;
        }
    }

    /// Each run as its frame, with the bytes of credit that it takes.
    async fn fetch(&self, max_events: u32, max_bytes: usize) -> Result<Deliveries<(ServerFrame, usize)>, Problem> {
        let plain = |range, events: Events| {
            let events = events.flattened();
            let bytes = events.size();
            (ServerFrame::Run { range: translate::range_out(range), events }, bytes)
        };
        if self.reads.batch_version < 2 {
            let deliveries = self.consumer.next(max_events, max_bytes).await?;
            return deliveries.try_map(|range, events| Ok(plain(range, events)));
        }
        self.consumer.next_blocks(max_events, max_bytes).await?.try_map(|range, events| match events.whole() {
            Some(block) => {
                Ok((ServerFrame::Block { range: translate::range_out(range), block: block.clone() }, events.size()))
            }
            None => Ok(plain(range, events.open()?)),
        })
    }
}
