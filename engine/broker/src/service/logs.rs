//! Every partition's log, from any core of any node.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_access::Context;
use weirline_control::format1::Migration;
use weirline_core::{Core, Problem};
use weirline_partition::{Appended, Partitions};
use weirline_record::{Batch, Event, Offset, TenantId};

use super::schedule::ScheduleLog;
use super::{Chunk, Follower, Found, GroupId, GroupWatch, LogState, Request, Retry};
use crate::publish::{Claims, PublishFailure, Publisher};

#[derive(Clone, Copy)]
pub struct Logs<'a> {
    pub(crate) core: &'a Rc<Core>,
    pub(crate) partitions: &'a Partitions,
    pub(crate) publisher: &'a Publisher,
}

impl Logs<'_> {
    /// For a person to read.
    pub fn name_of(self, group: GroupId) -> String {
        self.core.leaders.name_of(group)
    }

    /// Whether this core has the leader's replica, as far as it knows.
    pub fn is_led_here(self, group: GroupId) -> bool {
        let address = self.core.address;
        self.core.leaders.leader_of(group) == Some(address.node)
            && self.core.view.state().address_of(group, address.node) == Some(address)
    }

    /// The core that last led `group`. Its node may since have died.
    pub fn leading_core(self, group: GroupId) -> Option<weirline_record::Address> {
        self.core.view.state().address_of(group, self.core.leaders.leader_of(group)?)
    }

    /// From now on it is given each partition whose leader or replicas may have changed.
    pub fn watch_leaders(self) -> Rc<GroupWatch> {
        self.core.leaders.watch()
    }

    pub fn has_live_replica(self, group: GroupId) -> bool {
        let is_live = |node| node == self.core.address.node || self.core.view.state().is_live(node);
        self.core.leaders.holders_of(group).iter().any(|holder| is_live(holder.node))
    }

    /// Reads the nearest replica, which may be a little behind.
    pub async fn read(self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        self.partitions.reader.read(group, from, max_bytes).await
    }

    /// Reads the leader's replica.
    pub async fn read_latest(self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        self.partitions.reader.read_latest(group, from, max_bytes).await
    }

    pub fn follow(self, group: GroupId, from: Offset) -> Follower {
        self.partitions.reader.follow(group, from)
    }

    /// The leader's end offset. For a moment that may be a deposed one's, which is too low.
    pub async fn end(self, group: GroupId) -> Result<Offset, Problem> {
        Ok(self.partitions.reader.bounds(group).await?.1)
    }

    /// The offsets that the leader keeps, with the same doubt.
    pub async fn kept(self, group: GroupId) -> Result<Range<Offset>, Problem> {
        self.partitions.reader.bounds(group).await.map(|(start, end)| start..end)
    }

    /// Each of a tenant's partitions whose leader answers within `patience`, for one request a core.
    pub async fn inventory(self, tenant: TenantId, patience: Duration) -> BTreeMap<GroupId, LogState> {
        weirline_partition::inventory(self.core, tenant, patience).await
    }

    /// An end that covers every acknowledged event. It costs a round among the replicas.
    pub async fn confirmed_end(self, group: GroupId) -> Result<Offset, Problem> {
        self.partitions.reader.latest_end(group).await
    }

    /// The earliest `most` events with this `correlationid`.
    pub async fn find_flow(self, group: GroupId, id: &str, most: usize, limit: Duration) -> Result<Found, Problem> {
        self.partitions.flows.find(group, id, most, limit).await
    }

    /// A schedule log that this core leads. Its events were published to `origin`.
    pub fn schedule_log(self, log: GroupId, origin: GroupId) -> Result<ScheduleLog, Problem> {
        ScheduleLog::open(self.partitions, log, origin)
    }

    /// Has `part` answer the requests of one type that reach this core.
    pub fn answer<P: 'static, R: Request, F>(self, part: &Rc<P>, handler: impl Fn(Rc<P>, R) -> F + 'static)
    where
        F: Future<Output = Result<R::Response, Problem>> + 'static,
    {
        self.core.peers.handle(part, handler);
    }

    /// Sends a request to the core that leads `group`, following it through elections. Also tells whether an attempt before
    /// the one that was answered may have taken effect.
    pub async fn ask_leader<R: Request>(self, group: GroupId, request: R) -> Result<(R::Response, bool), Problem> {
        let limit = self.core.settings.timing.request_timeout();
        self.core.leaders.call_noting_repeat(group, request, Retry::Always, limit).await
    }

    /// An encoded [`Piece`](super::piece::Piece) with the first part of `offsets`.
    pub async fn export(self, group: GroupId, offsets: Range<Offset>, rewrites: Option<u64>) -> Result<Bytes, Problem> {
        self.partitions.copier.export(group, offsets, rewrites).await
    }

    /// Stores an encoded piece of `group` on a majority, during a restore. It may be sent again.
    pub async fn import(self, group: GroupId, piece: Bytes) -> Result<(), Problem> {
        self.partitions.copier.import(group, piece).await
    }

    /// The same for a caller on the core that leads `group`, who need not wait for each write.
    pub async fn intake(self, group: GroupId) -> Result<super::Intake, Problem> {
        super::Intake::open(&self.partitions.replicas, group).await
    }

    /// Writes the cursors and dead letters of a backup of format 1, during its restore. It may be repeated.
    pub async fn migrate(self, migration: Migration, shared: GroupId) -> Result<(), Problem> {
        weirline_migration::copy(self.core, self.partitions, migration, shared).await
    }

    /// Appends a service's own events, once, whatever the retries. Nobody is checked or charged.
    pub async fn append(self, group: GroupId, batch: Batch) -> Result<Appended, Problem> {
        self.partitions.writer.append(group, batch).await
    }

    /// Publishes a request as the caller, unless its `id` is another's at the topic `replies`.
    pub async fn publish_request(
        self,
        context: &Context,
        topic: &str,
        request: Event,
        replies: &str,
    ) -> Result<(), PublishFailure> {
        self.publisher.publish_claiming(context, topic, request, Claims::of_request(replies)).await.map(drop)
    }
}
