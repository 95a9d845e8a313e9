//! The dispatcher: which event goes to which consumer, and what its settlement changes.
//!
//! One [`Dispatcher`] serves the cursors that a core holds for one subscriber. It does no I/O and reads no clock.
//! Its caller gives it inputs and the time, and asks what to do:
//!
//! - [`Dispatcher::poll_read`], answered by [`Dispatcher::take_page`];
//! - [`Dispatcher::take_writes`], answered by [`Dispatcher::written`]. A settlement may be confirmed only when the
//!   first write taken after it is durable;
//! - [`Dispatcher::poll_dead_lettering`], whose steps [`Lettering`] describes;
//! - [`Dispatcher::deadline`], answered by [`Dispatcher::tick`].
//!
//! Every answer carries the epoch that it was asked in, and is dropped if the cursor has moved on since.

mod endings;
mod evidence;
mod holders;
mod index;
mod keys;
mod lettering;
mod order;
mod outlook;
mod pace;
mod pages;
mod parking;
mod policy;
mod scan;
mod spans;
mod supply;
mod track;
mod tracks;
mod window;

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use evidence::Evidence;
pub use evidence::{Elsewhere, Witnesses};
use holders::Holder;
pub use lettering::{KafkaRecord, Letter, Lettering};
pub use order::{Order, Puller};
pub use pace::Pace;
pub use policy::{Now, Policy};
use spans::Phase;
use supply::Source;
use track::Track;
use tracks::Tracks;
use weirline_cursors::{Cursor, CursorId, CursorWrite, Lane, SubscriberKey, Suspicion};
use weirline_record::{Epoch, Offset, PartitionId};
pub use window::{Page, Piece};

use super::{DeliveryRange, SettleStatus, Settlement};

/// How much one read asks for.
pub const READ_AHEAD_BYTES: usize = 1 << 20;
const READ_AGAIN_BYTES: usize = 256 << 10;
/// No read starts while a dispatcher holds, or is about to hold, this much payload.
const BUFFER_BYTES: usize = 16 << 20;
const SUSPECT_BYTES: usize = 8 << 20;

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
    tracks: Tracks,
    evidence: Evidence,
    held: u64,
    /// Whether a consumer has asked for events since the last rest. Nothing is read otherwise.
    wanted: bool,
    /// The reads under way that are expected back soon.
    prompt_reads: BTreeSet<Read>,
    is_lettering: bool,
    last_filled: Option<TrackId>,
    last_read: Option<TrackId>,
    last_lettered: Option<TrackId>,
}

impl Dispatcher {
    /// `partitions` is the topic's number of them; `seed` drives the jitter.
    pub fn new(key: SubscriberKey, partitions: u32, policy: Policy, seed: u64) -> Dispatcher {
        Dispatcher {
            key,
            tracks: Tracks::new(partitions, policy, seed),
            evidence: Evidence::default(),
            held: 0,
            wanted: false,
            prompt_reads: BTreeSet::new(),
            is_lettering: false,
            last_filled: None,
            last_read: None,
            last_lettered: None,
        }
    }

    /// A change of `ordered` must come with a new epoch for every cursor.
    pub fn set_policy(&mut self, policy: Policy) {
        self.tracks.policy = policy;
    }

    /// Says how many cursors the subscriber has now. They share its limits.
    pub fn set_partitions(&mut self, partitions: u32) {
        self.tracks.set_partitions(partitions);
    }

    /// The successes of all the subscriber's cursors, and the suspects given up since, as it was last told.
    pub fn record(&self) -> (u64, u32) {
        (self.evidence.successes, self.evidence.given_up)
    }

    pub fn set_record(&mut self, record: (u64, u32)) {
        (self.evidence.successes, self.evidence.given_up) = record;
    }

    /// Says whether its streams' consumers may get events from another dispatcher of this node too.
    pub fn set_shares_consumers(&mut self, shares: bool) {
        if std::mem::replace(&mut self.evidence.shares_consumers, shares) && !shares {
            self.tracks.holders.values_mut().for_each(Holder::end_sharing);
        }
    }

    /// Whether a suspect may yet go out, or is out.
    pub fn has_suspects(&self) -> bool {
        !self.tracks.index().suspecting.is_empty()
    }

    /// Changes whenever deliveries end in silence.
    pub fn last_suspect_turn(&self) -> u64 {
        self.evidence.last_turn
    }

    pub fn elsewhere(&self) -> Elsewhere {
        self.evidence.elsewhere
    }

    pub fn set_elsewhere(&mut self, elsewhere: Elsewhere) {
        self.evidence.elsewhere = elsewhere;
    }

    /// Says that this node holds `cursor`. In a new epoch all is forgotten but what the cursor records.
    pub fn hold(&mut self, partition: PartitionId, cursor: &Cursor, now: Now) {
        if self.epoch(partition) != Some(cursor.tenure.epoch) {
            self.release(partition);
            self.held += 1;
            let turns = cursor.failures().filter_map(|(_, failure)| Some(failure.suspicion?.turn));
            self.evidence.last_turn = turns.fold(self.evidence.last_turn, u64::max);
        }
        let paused = self.tracks.get((partition, Lane::Log)).is_some_and(|track| track.paused);
        let replayed = cursor.letters.next_generation() > 1;
        for lane in [Lane::Log].into_iter().chain(replayed.then_some(Lane::Replay)) {
            let id = CursorId { key: self.key, partition };
            self.tracks.ensure((partition, lane), || Track::recover(id, lane, cursor, now));
            self.tracks.update((partition, lane), |track, _| {
                if lane == Lane::Replay {
                    (track.end, track.paused) = (track.end.max(Some(cursor.letters.next_generation())), paused);
                    track.follow_ranges(cursor);
                }
            });
        }
    }

    /// Says that this node does not hold the partition's cursor. It must not be held again in the same epoch unless it
    /// was quiet.
    pub fn release(&mut self, partition: PartitionId) {
        for lane in [Lane::Log, Lane::Replay] {
            if self.tracks.remove((partition, lane)) {
                self.held -= u64::from(lane == Lane::Log);
                self.prompt_reads.retain(|read| read.cursor.partition != partition);
            }
        }
    }

    /// The epoch in which the partition's cursor is held, if it is.
    pub fn epoch(&self, partition: PartitionId) -> Option<Epoch> {
        self.tracks.epoch(partition)
    }

    pub fn held_count(&self) -> u64 {
        self.held
    }

    /// The partitions whose cursors are held.
    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.tracks.iter().filter(|track| track.lane == Lane::Log).map(|track| track.cursor.partition)
    }

    /// Stops or resumes deliveries from one partition. Those that are open can still be settled.
    pub fn pause(&mut self, partition: PartitionId, paused: bool) {
        for lane in [Lane::Log, Lane::Replay] {
            self.tracks.update((partition, lane), |track, _| track.paused = paused);
        }
    }

    /// Says that the partition's log now reaches `end`.
    pub fn grown(&mut self, partition: PartitionId, end: Offset) {
        self.tracks.update((partition, Lane::Log), |track, _| track.end = track.end.max(Some(end.0)));
    }

    /// Says that retention has dropped the partition's events below `floor`.
    pub fn trimmed(&mut self, partition: PartitionId, floor: Offset, now: Now) {
        self.tracks.update((partition, Lane::Log), |track, _| track.trim(floor.0, now));
    }

    /// The partitions with events that have been looked at and are not settled. One may be named twice.
    pub fn unsettled(&self) -> impl Iterator<Item = PartitionId> {
        self.tracks.index().unsettled.iter().map(|&(partition, _)| partition)
    }

    /// Makes `consumer` a stream, until it leaves. Any other is one pull.
    pub fn attach(&mut self, consumer: ConsumerId, pace: Pace) {
        self.tracks.holders.entry(consumer).or_insert_with(|| Holder::attached(pace));
    }

    /// Says that a stream has taken up all that it was sent, and asks for more.
    pub fn hunger(&mut self, consumer: ConsumerId) {
        self.tracks.holders.get_mut(&consumer).into_iter().for_each(Holder::hunger);
        self.tracks.changed.insert(consumer);
    }

    /// Each stream, and each pull that has deliveries open: its puller, their number, and when it was last active.
    pub fn holdings(&self) -> impl Iterator<Item = (ConsumerId, Option<Puller>, u64, Duration)> {
        self.tracks.holders.iter().map(|(&consumer, holder)| {
            let (open, active_at) = holder.activity();
            (consumer, holder.puller(), open, active_at)
        })
    }

    /// The streams whose windows may have opened since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<ConsumerId> {
        std::mem::take(&mut self.tracks.changed)
    }

    /// Whether [`Dispatcher::fill`] may have anything for any consumer.
    pub fn has_supply(&self) -> bool {
        let index = self.tracks.index();
        self.free_slots() > 0 && !(index.fillable.is_empty() && index.suspects.is_empty())
    }

    /// Each holder takes its share of `max_in_flight`, so that together they keep it.
    fn free_slots(&self) -> u64 {
        let limit = (self.tracks.policy.max_in_flight * self.held / u64::from(self.tracks.partitions)).max(1);
        limit.saturating_sub(self.tracks.index().open)
    }

    /// Whether a delivery has timed out at this stream, which has settled nothing since. Others are served first.
    pub fn has_lapsed(&self, consumer: ConsumerId) -> bool {
        self.tracks.holders.get(&consumer).is_some_and(Holder::has_lapsed)
    }

    /// Adds to `order` what can go out now: a suspect if it is one's turn, and else from the partitions in turn.
    pub fn fill(&mut self, order: &mut Order, now: Now) {
        (order.retry_at, order.is_stalled) = (None, false);
        self.tick(now);
        self.wanted |= self.free_slots() > 0;
        while self.free_slots() > 0 && !order.is_full() {
            let (id, suspicion) = match self.next_suspect(order) {
                Some((id, suspicion, true)) => (id, Some(suspicion)),
                Some((.., false)) => break,
                None => match next_after(&self.tracks.index().fillable, self.last_filled) {
                    Some(id) => (id, None),
                    None => break,
                },
            };
            if !self.tracks.fill(id, suspicion, self.free_slots(), order, now) {
                break;
            }
            if suspicion.is_none() {
                self.last_filled = Some(id);
            }
        }
    }

    /// The suspect that `order` is to get before anything else, and whether it is at hand. One that has been tried
    /// waits for the others until its failure could prove something.
    fn next_suspect(&self, order: &Order) -> Option<(TrackId, Suspicion, bool)> {
        let &(_, id) = self.tracks.index().suspects.first()?;
        let (suspicion, is_at_hand) = self.tracks.outlook(id).next_suspect()?;
        let stream = self.tracks.holders.get(&order.consumer).filter(|holder| !holder.is_pull());
        let is_proven = stream.map_or_else(|| self.evidence.trusts(order.puller), Holder::is_proven);
        let could_prove = is_proven && self.evidence.has_success_since(&suspicion);
        let may_go_again =
            !self.evidence.elsewhere.goes_first && (could_prove || self.tracks.index().pending.is_empty());
        (!suspicion.tried || may_go_again).then_some((id, suspicion, is_at_hand))
    }

    /// Applies a consumer's word on one range. `Ok` holds only once the next write is durable, except for an extend.
    pub fn settle(&mut self, range: &DeliveryRange, settlement: &Settlement, now: Now) -> SettleStatus {
        if range.cursor.key() != self.key {
            return SettleStatus::Unknown;
        }
        endings::settle(&mut self.tracks, &mut self.evidence, range, settlement, now)
    }

    /// Says that a consumer is gone, and makes its open deliveries due at once. They become suspects, unless it was
    /// `dismissed`: the node ended it, or it never got them.
    pub fn disconnect(&mut self, consumer: ConsumerId, dismissed: bool, now: Now) {
        endings::disconnect(&mut self.tracks, &mut self.evidence, consumer, dismissed, now);
    }

    /// When [`Dispatcher::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        self.tracks.index().deadlines.first().map(|&(at, _)| at)
    }

    pub fn tick(&mut self, now: Now) {
        endings::tick(&mut self.tracks, &mut self.evidence, now);
    }

    /// The next read to start. The caller keeps trying it until it has a page or [`Dispatcher::awaits`] says no.
    pub fn poll_read(&mut self) -> Option<Read> {
        let index = self.tracks.index();
        let next = next_after(&index.hungry, self.last_read).filter(|_| self.wanted)?;
        // All else may be waiting for the first suspect, so its read goes first and has room of its own.
        let wants_suspect = |&id: &TrackId| self.tracks.outlook(id).wants_suspect();
        let suspect = index.suspects.first().map(|&(_, id)| id).filter(wants_suspect);
        let (id, limit) = suspect.map_or((next, BUFFER_BYTES), |id| (id, BUFFER_BYTES + SUSPECT_BYTES));
        if index.buffered_bytes >= limit && (suspect.is_some() || index.fillable.is_empty()) {
            // All that is held belongs to tracks that cannot use it now, and must not starve the one that can.
            self.drop_windows();
        }
        if self.tracks.index().buffered_bytes + self.reading_bytes() >= limit {
            return None;
        }
        self.last_read = Some(id);
        let (source, from) = self.tracks.outlook(id).wanted_read()?;
        let read = self.tracks.update(id, |track, _| {
            track.supply[source].reading = true;
            let max_bytes = if source == Source::Fresh { READ_AHEAD_BYTES } else { READ_AGAIN_BYTES };
            let exists = source != Source::Fresh || track.end.is_some();
            Read { cursor: track.cursor, lane: track.lane, epoch: track.epoch, from, max_bytes, exists, source }
        })?;
        self.prompt_reads.insert(read);
        Some(read)
    }

    pub fn wants_read(&self) -> bool {
        self.wanted && !self.tracks.index().hungry.is_empty()
    }

    /// Whether only a read keeps it from delivering, and none is under way.
    pub fn is_starved(&self) -> bool {
        let index = self.tracks.index();
        let lacks_suspect = |&(_, id): &(_, TrackId)| self.tracks.outlook(id).wants_suspect();
        let has_nothing = index.fillable.is_empty() || index.suspects.first().is_some_and(lacks_suspect);
        has_nothing && self.free_slots() > 0 && self.prompt_reads.is_empty()
    }

    /// Whether the read's answer is still of use.
    pub fn awaits(&self, read: &Read) -> bool {
        self.epoch(read.cursor.partition) == Some(read.epoch)
    }

    /// Whether what was read ahead before this read has been dropped since. That cannot be read again until this one ends.
    pub fn is_stranded(&self, read: &Read) -> bool {
        let track = self.tracks.get((read.cursor.partition, read.lane));
        read.source == Source::Fresh && track.is_some_and(|track| read.from > track.read_ahead_from())
    }

    /// Says that a read is slow or failing, so that other partitions and waiting pulls go on without it.
    pub fn read_is_late(&mut self, read: &Read) {
        self.prompt_reads.remove(read);
        self.tracks.update_at((read.cursor.partition, read.lane), read.epoch, |track, _| {
            track.supply[read.source].is_late = true
        });
    }

    pub fn take_page(&mut self, read: &Read, page: Page) {
        self.prompt_reads.remove(read);
        let (wanted, backlog_limit) = (self.wanted, self.tracks.backlog_limit());
        self.tracks.update_at((read.cursor.partition, read.lane), read.epoch, |track, (policy, _)| {
            pages::take_page(track, read, page, policy, backlog_limit);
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

    /// The partitions that have something to write. One may be named twice.
    pub fn unwritten(&self) -> impl Iterator<Item = PartitionId> {
        self.tracks.index().unwritten.iter().map(|&(partition, _)| partition)
    }

    /// Takes the writes of the partitions that are `chosen`.
    pub fn take_writes(&mut self, chosen: impl Fn(PartitionId) -> bool, now: Now) -> Vec<CursorWrite> {
        let tracks: Vec<TrackId> = self.tracks.index().unwritten.iter().copied().filter(|id| chosen(id.0)).collect();
        let successes = self.evidence.successes;
        let take = |id| self.tracks.update(id, |track, _| CursorWrite { successes, ..track.take_write(now) });
        tracks.into_iter().filter_map(take).collect()
    }

    pub fn written(&mut self, write: &CursorWrite, durable: bool) {
        self.tracks.update_at((write.cursor.partition, write.lane), write.epoch, |track, (policy, _)| {
            track.written(write, durable, policy.ordered)
        });
    }

    /// Starts a batch of dead letters, if one is needed. The caller must end it with [`Dispatcher::end_dead_lettering`].
    pub fn poll_dead_lettering(&mut self) -> Option<Lettering> {
        let id = next_after(&self.tracks.index().exhausted, self.last_lettered).filter(|_| !self.is_lettering)?;
        (self.is_lettering, self.last_lettered) = (true, Some(id));
        Lettering::of(&self.tracks[id])
    }

    /// Whether an event of `range` is out of attempts, and its dead letter is expected soon.
    pub fn is_dead_lettering(&self, range: &DeliveryRange) -> bool {
        let Some((lane, positions)) = range.positions() else { return false };
        self.tracks.get((range.cursor.partition, lane)).is_some_and(|track| {
            let mut spans = track.spans.map().within(positions);
            track.letter_at.is_none() && spans.any(|(_, span)| matches!(span.phase, Phase::Exhausted(_)))
        })
    }

    /// Retires the letters that the cursor group has recorded unheard. Retention may have taken their events since, and
    /// that is no gap.
    pub fn adopt_recorded_letters(&mut self, lettering: &Lettering, stored: &Cursor) {
        self.tracks.update_at(lettering.track(), stored.tenure.epoch, |track, _| lettering.adopt(track, stored));
    }

    /// The letters to append, in order, out of the page read at `lettering.from`. Unless `max_bytes` is 0, the first
    /// is given whatever its size.
    pub fn letters_in(&mut self, lettering: &mut Lettering, page: Page, max_bytes: u64) -> Vec<Letter> {
        let (id, epoch) = (lettering.track(), lettering.epoch);
        self.tracks.update_at(id, epoch, |track, _| lettering.choose(track, &page, max_bytes)).unwrap_or_default()
    }

    /// `done` says that the pointers are durable, or that there was nothing to write.
    pub fn end_dead_lettering(&mut self, lettering: &Lettering, done: bool, now: Now) {
        self.is_lettering = false;
        self.tracks.update_at(lettering.track(), lettering.epoch, |track, _| lettering.end(track, done, now));
    }

    /// Whether nothing is open and the cursor group knows all, so that dropping the dispatcher would lose nothing.
    pub fn is_quiet(&self) -> bool {
        self.tracks.index().busy.is_empty()
    }

    /// The same for one partition.
    pub fn is_quiet_at(&self, partition: PartitionId) -> bool {
        [Lane::Log, Lane::Replay].iter().all(|&lane| !self.tracks.index().busy.contains(&(partition, lane)))
    }

    /// The number of open deliveries.
    pub fn in_flight(&self) -> u64 {
        self.tracks.index().open
    }

    pub fn buffered_bytes(&self) -> usize {
        self.tracks.index().buffered_bytes
    }

    /// The number of ranges and keys in memory, which is all that grows besides the payloads.
    pub fn entries(&self) -> usize {
        let ranges = self.tracks.iter().map(|track| track.spans.map().len() + track.settled.len());
        ranges.chain(self.tracks.iter().map(|track| track.keys.len() + track.parking.len())).sum()
    }

    pub fn drop_windows(&mut self) {
        for id in self.tracks.index().buffering.clone() {
            self.tracks.update(id, |track, _| track.supply.drop_windows());
        }
    }
}

/// The member of `set` that follows `last`, going round.
fn next_after(set: &BTreeSet<TrackId>, last: Option<TrackId>) -> Option<TrackId> {
    let after = last.map_or(Bound::Unbounded, Bound::Excluded);
    set.range((after, Bound::Unbounded)).next().or(set.first()).copied()
}
