//! The dispatcher: which event goes to which consumer, and what its settlement changes.
//!
//! One [`Dispatcher`] serves the cursors that a node holds for one subscriber. It does no I/O and reads no clock.
//! Its caller gives it inputs and the time, and asks what to do:
//!
//! - [`Dispatcher::poll_read`], answered by [`Dispatcher::take_page`];
//! - [`Dispatcher::take_writes`], answered by [`Dispatcher::written`]. A settlement may be confirmed only when the
//!   first write taken after it is durable;
//! - [`Dispatcher::poll_burial`], whose steps [`Burial`] describes;
//! - [`Dispatcher::deadline`], answered by [`Dispatcher::tick`].
//!
//! Every answer carries the epoch that it was asked in, and is dropped if the cursor has moved on since.

mod burial;
mod evidence;
mod holders;
mod index;
mod keys;
mod order;
mod pace;
mod policy;
mod scan;
mod spans;
mod supply;
mod track;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::sync::Arc;
use std::time::Duration;

pub use burial::Burial;
use evidence::Evidence;
pub use evidence::{Elsewhere, Witnesses};
use holders::{Holder, Scene};
use index::{Index, Summary};
pub use order::Order;
use order::Turn;
pub use pace::Pace;
pub use policy::{Now, Policy};
use rustc_hash::FxHashMap;
use spans::Span;
use supply::Source;
use track::{Retry, Rules, Track};
use weirline_meta::delivery::{Cursor, CursorId, CursorWrite, Lane, SubscriberKey, Suspicion};
use weirline_record::{Epoch, Offset, PartitionId};
pub use window::{Page, Piece};

use super::{DeliveryRange, SettleStatus, Settlement};

/// How much one read asks for.
const READ_AHEAD_BYTES: usize = 1 << 20;
const READ_AGAIN_BYTES: usize = 256 << 10;
/// No read starts while a dispatcher holds, or is about to hold, this much payload.
const BUFFER_BYTES: usize = 16 << 20;
/// The most unsettled ranges, or keyed events of an ordered subscription, shared out among the partitions. A partition
/// at its share delivers nothing new until some are settled.
const BACKLOG: usize = 1 << 18;
const LEAST_BACKLOG: usize = 256;

/// One stream or pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConsumerId(pub u64);

type TrackId = (PartitionId, Lane);

/// A request for the events of a lane from one position on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    pub cursor: CursorId,
    pub lane: Lane,
    pub epoch: Epoch,
    pub from: u64,
    pub max_bytes: usize,
    /// Whether `from` is known to have been written, so that a page that ends before it is no answer.
    pub exists: bool,
    source: Source,
}

pub struct Dispatcher {
    key: SubscriberKey,
    partitions: u32,
    policy: Policy,
    random: fastrand::Rng,
    tracks: BTreeMap<TrackId, (Track, Summary)>,
    index: Index,
    /// The attached consumers, and the pulls that have deliveries open.
    holders: FxHashMap<ConsumerId, Holder>,
    evidence: Evidence,
    held: u64,
    /// Whether a consumer has asked for events since the last rest. Nothing is read otherwise.
    wanted: bool,
    /// The reads under way that are expected back soon.
    prompt_reads: BTreeSet<Read>,
    burying: bool,
    last_filled: Option<TrackId>,
    last_read: Option<TrackId>,
    last_buried: Option<TrackId>,
}

impl Dispatcher {
    /// `partitions` is the topic's number of them; `seed` drives the jitter.
    pub fn new(key: SubscriberKey, partitions: u32, policy: Policy, seed: u64) -> Dispatcher {
        Dispatcher {
            key,
            partitions: partitions.max(1),
            policy,
            random: fastrand::Rng::with_seed(seed),
            tracks: BTreeMap::new(),
            index: Index::default(),
            holders: FxHashMap::default(),
            evidence: Evidence::default(),
            held: 0,
            wanted: false,
            prompt_reads: BTreeSet::new(),
            burying: false,
            last_filled: None,
            last_read: None,
            last_buried: None,
        }
    }

    /// A change of `ordered` must come with a new epoch for every cursor.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    /// Tells it the subscriber's successes, as the metadata has them.
    pub fn set_successes(&mut self, successes: u64) {
        self.evidence.successes = successes;
    }

    pub fn set_elsewhere(&mut self, elsewhere: Elsewhere) {
        self.evidence.elsewhere = elsewhere;
    }

    /// Says that this node holds `cursor`. In a new epoch all is forgotten but what the cursor records.
    pub fn hold(&mut self, partition: PartitionId, cursor: &Cursor, now: Now) {
        if self.epoch(partition) != Some(cursor.epoch) {
            self.release(partition);
            self.held += 1;
            let failures = cursor.log.failures.iter().chain(cursor.replay.failures.iter());
            let turns = failures.filter_map(|(_, failure)| Some(failure.suspicion?.turn));
            self.evidence.last_turn = turns.fold(self.evidence.last_turn, u64::max);
        }
        let paused = self.tracks.get(&(partition, Lane::Log)).is_some_and(|(track, _)| track.paused);
        let replayed = cursor.next_generation > 1;
        for lane in [Lane::Log].into_iter().chain(replayed.then_some(Lane::Replay)) {
            let id = CursorId { key: self.key, partition };
            let recover = || (Track::recover(id, lane, cursor, now), Summary::default());
            self.tracks.entry((partition, lane)).or_insert_with(recover);
            self.update((partition, lane), |track, _| {
                if lane == Lane::Replay {
                    (track.end, track.paused) = (Some(cursor.next_generation), paused);
                }
            });
        }
    }

    /// Says that this node does not hold the partition's cursor. It must not be held again in the same epoch unless it
    /// was quiet.
    pub fn release(&mut self, partition: PartitionId) {
        for lane in [Lane::Log, Lane::Replay] {
            // Its consumers get their room back.
            self.update((partition, lane), |track, _| track.spans.remove(0..u64::MAX));
            if let Some((_, summary)) = self.tracks.remove(&(partition, lane)) {
                self.index.replace((partition, lane), summary, Summary::default());
                self.held -= u64::from(lane == Lane::Log);
                self.prompt_reads.retain(|read| read.cursor.partition != partition);
            }
        }
    }

    /// The epoch in which the partition's cursor is held, if it is.
    pub fn epoch(&self, partition: PartitionId) -> Option<Epoch> {
        self.tracks.get(&(partition, Lane::Log)).map(|(track, _)| track.epoch)
    }

    /// The partitions whose cursors are held.
    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.tracks.keys().filter(|(_, lane)| *lane == Lane::Log).map(|&(partition, _)| partition)
    }

    /// Stops or resumes deliveries from one partition. Those that are open can still be settled.
    pub fn pause(&mut self, partition: PartitionId, paused: bool) {
        for lane in [Lane::Log, Lane::Replay] {
            self.update((partition, lane), |track, _| track.paused = paused);
        }
    }

    /// Says that the partition's log now reaches `end`.
    pub fn grown(&mut self, partition: PartitionId, end: Offset) {
        self.update((partition, Lane::Log), |track, _| track.end = track.end.max(Some(end.0)));
    }

    /// Says that retention has dropped the partition's events below `floor`.
    pub fn trimmed(&mut self, partition: PartitionId, floor: Offset, now: Now) {
        self.update((partition, Lane::Log), |track, _| track.trim(floor.0, now));
    }

    /// The partitions with events that have been looked at and are not settled. One may be named twice.
    pub fn unsettled(&self) -> impl Iterator<Item = PartitionId> {
        self.index.unsettled.iter().map(|&(partition, _)| partition)
    }

    /// Makes `consumer` a stream, until it leaves. Any other is one pull.
    pub fn attach(&mut self, consumer: ConsumerId, pace: Pace) {
        self.holders.entry(consumer).or_insert_with(|| Holder::attached(pace));
    }

    /// Says that a stream has taken up all that it was sent, and asks for more.
    pub fn hunger(&mut self, consumer: ConsumerId) {
        self.holders.get_mut(&consumer).into_iter().for_each(Holder::hunger);
    }

    /// Whether a delivery has timed out at this stream, which has settled nothing since. Others are served first.
    pub fn has_lapsed(&self, consumer: ConsumerId) -> bool {
        self.holders.get(&consumer).is_some_and(Holder::has_lapsed)
    }

    /// Adds to `order` what can go out now: a suspect if it is one's turn, and else from the partitions in turn.
    pub fn fill(&mut self, order: &mut Order, now: Now) {
        (self.wanted, order.retry_at) = (true, None);
        self.tick(now);
        // Each node takes its share of the limit, so that together they keep it.
        let limit = (self.policy.max_in_flight * self.held / u64::from(self.partitions)).max(1);
        while self.index.open < limit && !order.is_full() {
            let (id, suspicion) = match self.next_suspect(order.consumer) {
                Some((id, suspicion, true)) => (id, Some(suspicion)),
                Some((.., false)) => break,
                None => match next_after(&self.index.fillable, self.last_filled) {
                    Some(id) => (id, None),
                    None => break,
                },
            };
            if !self.fill_from(id, suspicion, limit - self.index.open, order, now) {
                break;
            }
        }
    }

    /// The suspect that `consumer` is to get before anything else, and whether it is at hand. One that has been tried
    /// waits for the others until its failure could prove something.
    fn next_suspect(&self, consumer: ConsumerId) -> Option<(TrackId, Suspicion, bool)> {
        let &(_, id) = self.index.suspects.first()?;
        let (suspicion, is_at_hand) = self.tracks[&id].0.next_suspect(self.policy.ordered)?;
        let is_unproven = self.holders.get(&consumer).is_some_and(Holder::is_unproven);
        let could_prove = !is_unproven && self.evidence.has_success_since(&suspicion);
        let may_go_again = !self.evidence.elsewhere.goes_first && (could_prove || self.index.pending.is_empty());
        (!suspicion.tried || may_go_again).then_some((id, suspicion, is_at_hand))
    }

    /// Gives one track its turn, and says whether the consumer had room.
    fn fill_from(
        &mut self,
        id: TrackId,
        suspicion: Option<Suspicion>,
        slots: u64,
        order: &mut Order,
        now: Now,
    ) -> bool {
        let (backlog_limit, consumer) = (self.backlog_limit(), order.consumer);
        let holder = self.holders.entry(consumer).or_default();
        let room = holder.room(suspicion.as_ref(), self.policy.ack_timeout, now.monotonic);
        if room.events == 0 {
            order.retry_at = room.grows_at;
            if holder.is_pull() {
                order.close();
            }
            return false;
        }
        let (mut own, mut sibling) = (None, None);
        for (&found, (track, _)) in self.tracks.range_mut((id.0, Lane::Log)..=(id.0, Lane::Replay)) {
            *(if found == id { &mut own } else { &mut sibling }) = Some(track);
        }
        let (track, sibling) = (own.expect("the index names only tracks that are held"), sibling.as_deref());
        let mut turn =
            Turn { order, holder, sibling, slots: slots.min(room.events), policy: &self.policy, backlog_limit, now };
        match suspicion {
            Some(suspicion) => {
                turn.holder.isolate(&suspicion, self.index.pending.is_empty());
                track.fill_with_suspects(&mut turn);
            }
            None => {
                self.last_filled = Some(id);
                track.fill(&mut turn);
            }
        }
        self.follow(id);
        self.count(consumer, 0, 0);
        true
    }

    /// Applies a consumer's word on one range. `Ok` holds only once the next write is durable, except for an extend.
    pub fn settle(&mut self, range: &DeliveryRange, settlement: &Settlement, now: Now) -> SettleStatus {
        let Some((lane, positions)) = range.positions() else { return SettleStatus::Unknown };
        if self.epoch(range.cursor.partition) != Some(range.cursor.epoch) {
            return SettleStatus::Stale;
        }
        let id = (range.cursor.partition, lane);
        let Some((track, _)) = self.tracks.get(&id).filter(|(track, _)| track.has_delivered(positions.clone())) else {
            return SettleStatus::Unknown;
        };
        let open = track.open_as(positions.clone(), range);
        if let Settlement::Ack | Settlement::Nack { .. } = settlement {
            for (part, span) in &open {
                self.note_progress(part.clone(), span, *settlement == Settlement::Ack, now);
            }
        }
        self.update(id, |track, (policy, random)| match settlement {
            Settlement::Ack => track.ack(positions, range, now.monotonic + policy.ack_timeout),
            Settlement::Nack { delay_ms, reason } => {
                let retry =
                    delay_ms.map_or(Retry::Backoff(range.attempt), |ms| Retry::After(Duration::from_millis(ms)));
                let reason = Arc::from(reason.as_deref().unwrap_or("the consumer sent a nack"));
                track.nack(positions, range, retry, &reason, &mut Rules { policy, random, now });
            }
            Settlement::Extend => {
                let deadline = now.monotonic + policy.ack_timeout;
                open.into_iter().for_each(|(part, span)| track.set_deadline(part, &span, deadline));
            }
            Settlement::Release { delay_ms } => {
                let wait = Duration::from_millis(delay_ms.unwrap_or(0));
                open.into_iter().for_each(|(part, span)| track.hand_back(part, &span, wait, now));
                track.confirm(positions);
            }
        });
        SettleStatus::Ok
    }

    /// Starts the clocks of the deliveries that a consumer has passed on its way to these.
    fn note_progress(&mut self, positions: Range<u64>, span: &Span, is_ack: bool, now: Now) {
        let Some(handout) = span.handout() else { return };
        let Some(holder) = self.holders.get_mut(&handout.consumer) else { return };
        for passed in holder.finish(handout.sequence, positions, is_ack, self.policy.ack_timeout, now.monotonic) {
            self.update(passed.track, |track, (policy, _)| {
                for (range, span) in track.held_by(handout.consumer, passed.positions) {
                    if span.handout().is_some_and(|handout| handout.sequence == passed.sequence) {
                        track.set_deadline(range, &span, now.monotonic + policy.ack_timeout);
                    }
                }
            });
        }
    }

    /// Says that a consumer is gone, and makes its open deliveries due at once. They become suspects, unless it was
    /// `dismissed`: the node ended it, or it never got them.
    pub fn disconnect(&mut self, consumer: ConsumerId, dismissed: bool, now: Now) {
        let Some(holder) = self.holders.remove(&consumer).filter(|holder| !holder.is_idle()) else { return };
        let reason = Arc::from("the consumer disconnected");
        self.evidence.next_turn();
        for id in self.index.busy.clone() {
            for (range, span) in self.tracks[&id].0.held_by(consumer, 0..u64::MAX) {
                match span.handout().filter(|_| !dismissed && !holder.is_internal()) {
                    Some(handout) => {
                        let scene = holder.scene(handout.sequence, (id, range.start));
                        self.fail_in_silence((id, range, span), scene, Retry::After(Duration::ZERO), &reason, now);
                    }
                    None => drop(self.update(id, |track, _| track.hand_back(range, &span, Duration::ZERO, now))),
                }
            }
        }
    }

    /// When [`Dispatcher::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        self.index.deadlines.first().map(|&(at, _)| at)
    }

    pub fn tick(&mut self, now: Now) {
        while let Some(&(_, id)) = self.index.deadlines.first().filter(|(at, _)| *at <= now.monotonic) {
            let Some((range, span, handout)) = self.update(id, |track, _| track.tick(now)).flatten() else { continue };
            let (ack_timeout, sequence) = (self.policy.ack_timeout, handout.sequence);
            let holder = self.holders.get_mut(&handout.consumer).expect("a consumer's deliveries end before it does");
            if let Some(until) = holder.reprieve(sequence, range.start, ack_timeout).filter(|&at| at > now.monotonic) {
                self.update(id, |track, _| track.set_deadline(range, &span, until));
            } else if holder.is_internal() {
                self.update(id, |track, _| track.hand_back(range, &span, Duration::ZERO, now));
            } else {
                let scene = holder.time_out(sequence, (id, range.start), ack_timeout, now.monotonic);
                let (retry, reason) = (Retry::Backoff(span.history.failures + 1), Arc::from("the ack timeout passed"));
                self.evidence.next_turn();
                self.fail_in_silence((id, range, span), scene, retry, &reason, now);
            }
        }
    }

    fn fail_in_silence(
        &mut self,
        (id, range, span): (TrackId, Range<u64>, Span),
        scene: Scene,
        retry: Retry,
        reason: &Arc<str>,
        now: Now,
    ) {
        let witnesses = || {
            // What has come since an unopposed suspect went out may be all for the filters to pass over.
            let has_fresh = |track: &Track| !scene.unopposed && track.has_fresh(self.backlog_limit());
            let of = |track: &Track| match has_fresh(track) {
                true => Witnesses::Some,
                false => track.witnesses(Some(range.start).filter(|_| track.id() == id)),
            };
            self.tracks.values().map(|(track, _)| of(track)).max().unwrap_or_default()
        };
        let ruling = self.evidence.weigh(span.history, scene, witnesses);
        let history = span.history.after(ruling.counts, ruling.suspicion);
        self.update(id, |track, (policy, random)| {
            track.fail(range, &span, history, retry, reason, &mut Rules { policy, random, now })
        });
    }

    /// The next read to start. The caller keeps trying it until it has a page or [`Dispatcher::awaits`] says no.
    pub fn poll_read(&mut self) -> Option<Read> {
        let id = next_after(&self.index.hungry, self.last_read).filter(|_| self.wanted)?;
        if self.index.buffered_bytes >= BUFFER_BYTES && self.index.fillable.is_empty() {
            // All that is held belongs to tracks that cannot use it now, and must not starve the one that can.
            self.drop_windows();
        }
        if self.index.buffered_bytes + self.reading_bytes() >= BUFFER_BYTES {
            return None;
        }
        self.last_read = Some(id);
        let backlog_limit = self.backlog_limit();
        let read = self.update(id, |track, (policy, _)| {
            let (source, from) = track.wanted_read(policy.ordered, backlog_limit)?;
            track.supply[source].reading = true;
            let max_bytes = if source == Source::Fresh { READ_AHEAD_BYTES } else { READ_AGAIN_BYTES };
            let exists = source != Source::Fresh || track.end.is_some();
            Some(Read { cursor: track.cursor, lane: track.lane, epoch: track.epoch, from, max_bytes, exists, source })
        })??;
        self.prompt_reads.insert(read);
        Some(read)
    }

    /// Whether the read's answer is still of use.
    pub fn awaits(&self, read: &Read) -> bool {
        self.epoch(read.cursor.partition) == Some(read.epoch)
    }

    /// Says that a read is slow or failing, so that other partitions and waiting pulls go on without it.
    pub fn read_is_late(&mut self, read: &Read) {
        self.prompt_reads.remove(read);
        self.update_at((read.cursor.partition, read.lane), read.epoch, |track, _| track.supply.is_late = true);
    }

    pub fn take_page(&mut self, read: &Read, page: Page) {
        self.prompt_reads.remove(read);
        let wanted = self.wanted;
        self.update_at((read.cursor.partition, read.lane), read.epoch, |track, _| {
            track.take_page(read.source, read.from, page);
            if !wanted {
                track.supply.drop_windows();
            }
        });
    }

    /// The bytes asked for by reads that are expected back soon. While there are any, more may be about to go out.
    pub fn reading_bytes(&self) -> usize {
        self.prompt_reads.iter().map(|read| read.max_bytes).sum()
    }

    /// Drops all payloads and reads no more until the next [`Dispatcher::fill`].
    pub fn rest(&mut self) {
        self.wanted = false;
        self.drop_windows();
    }

    pub fn needs_write(&self) -> bool {
        !self.index.unwritten.is_empty()
    }

    pub fn take_writes(&mut self, now: Now) -> Vec<CursorWrite> {
        let tracks = self.index.unwritten.clone();
        tracks.into_iter().filter_map(|id| self.update(id, |track, _| track.take_write(now))).collect()
    }

    pub fn written(&mut self, write: &CursorWrite, durable: bool) {
        self.update_at((write.cursor.partition, write.lane), write.epoch, |track, _| track.written(write, durable));
    }

    /// Whether nothing is open and the metadata log knows all, so that dropping the dispatcher would lose nothing.
    pub fn is_quiet(&self) -> bool {
        self.index.busy.is_empty()
    }

    /// The same for one partition.
    pub fn is_quiet_at(&self, partition: PartitionId) -> bool {
        [Lane::Log, Lane::Replay].iter().all(|&lane| !self.index.busy.contains(&(partition, lane)))
    }

    /// The number of open deliveries.
    pub fn in_flight(&self) -> u64 {
        self.index.open
    }

    pub fn buffered_bytes(&self) -> usize {
        self.index.buffered_bytes
    }

    /// The number of ranges and keys in memory, which is all that grows besides the payloads.
    pub fn entries(&self) -> usize {
        self.tracks.values().map(|(track, _)| track.spans.map().len() + track.settled.len() + track.keys.len()).sum()
    }

    fn drop_windows(&mut self) {
        for id in self.index.buffering.clone() {
            self.update(id, |track, _| track.supply.drop_windows());
        }
    }

    fn backlog_limit(&self) -> usize {
        (BACKLOG / self.partitions as usize).max(LEAST_BACKLOG)
    }

    /// Every change of a track goes through here.
    fn update<R>(&mut self, id: TrackId, change: impl FnOnce(&mut Track, Tools) -> R) -> Option<R> {
        let result = change(&mut self.tracks.get_mut(&id)?.0, (&self.policy, &mut self.random));
        self.follow(id);
        Some(result)
    }

    /// Keeps the index, the holders and the cursor's other lane true to a track that has changed.
    fn follow(&mut self, id: TrackId) {
        let backlog_limit = self.backlog_limit();
        let Some((track, summary)) = self.tracks.get_mut(&id) else { return };
        let new = Summary::of(track, self.policy.ordered, backlog_limit);
        self.index.replace(id, std::mem::replace(summary, new), new);
        let (tallies, keys) = (track.spans.take_tallies(), std::mem::take(&mut track.keys.released));
        tallies.into_iter().for_each(|tally| self.count(tally.consumer, tally.open, tally.open_suspects));
        let other = (id.0, if id.1 == Lane::Log { Lane::Replay } else { Lane::Log });
        if !keys.is_empty()
            && let Some((sibling, _)) = self.tracks.get_mut(&other)
        {
            let firsts: Vec<_> = keys.into_iter().filter_map(|key| sibling.keys.first_of(key)).collect();
            firsts.into_iter().for_each(|first| sibling.unblock(first));
            self.follow(other);
        }
    }

    fn count(&mut self, consumer: ConsumerId, open: i64, open_suspects: i64) {
        let Some(holder) = self.holders.get_mut(&consumer) else { return };
        holder.count(open, open_suspects);
        if holder.is_pull() && holder.is_idle() {
            self.holders.remove(&consumer);
        }
    }

    fn update_at<R>(&mut self, id: TrackId, epoch: Epoch, change: impl FnOnce(&mut Track, Tools) -> R) -> Option<R> {
        if self.epoch(id.0) == Some(epoch) { self.update(id, change) } else { None }
    }
}

type Tools<'a> = (&'a Policy, &'a mut fastrand::Rng);

/// The member of `set` that follows `last`, going round.
fn next_after(set: &BTreeSet<TrackId>, last: Option<TrackId>) -> Option<TrackId> {
    let after = last.map_or(Bound::Unbounded, Bound::Excluded);
    set.range((after, Bound::Unbounded)).next().or(set.first()).copied()
}
