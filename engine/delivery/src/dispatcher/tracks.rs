//! A dispatcher's tracks, with what must stay true to them: the index, and each consumer's count of open deliveries.
//!
//! A track can be changed only through this type, which brings the rest up to date afterwards.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weirline_cursors::{Lane, Suspicion};
use weirline_record::{Epoch, PartitionId};

use super::holders::Holder;
use super::index::{Index, Summary};
use super::order::{Order, Turn};
use super::outlook::Outlook;
use super::scan::Scan;
use super::track::Track;
use super::{ConsumerId, Now, Policy, TrackId};

/// The most unsettled ranges, queued events and parked keys, each shared out among the partitions. A partition
/// at its share delivers nothing new until some are settled.
const BACKLOG: usize = 1 << 18;
const LEAST_BACKLOG: usize = 256;

type Tools<'a> = (&'a Policy, &'a mut fastrand::Rng);

pub(super) struct Tracks {
    /// The topic's number of them.
    pub partitions: u32,
    pub policy: Policy,
    /// The attached consumers, and the pulls that have deliveries open.
    pub holders: FxHashMap<ConsumerId, Holder>,
    /// The streams that may have more room than when they were last asked about.
    pub changed: BTreeSet<ConsumerId>,
    random: fastrand::Rng,
    map: BTreeMap<TrackId, (Track, Summary)>,
    index: Index,
}

impl Tracks {
    pub fn new(partitions: u32, policy: Policy, seed: u64) -> Tracks {
        Tracks {
            partitions: partitions.max(1),
            policy,
            holders: FxHashMap::default(),
            changed: BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
            map: BTreeMap::new(),
            index: Index::default(),
        }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn get(&self, id: TrackId) -> Option<&Track> {
        self.map.get(&id).map(|(track, _)| track)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Track> {
        self.map.values().map(|(track, _)| track)
    }

    pub fn epoch(&self, partition: PartitionId) -> Option<Epoch> {
        self.get((partition, Lane::Log)).map(|track| track.epoch)
    }

    pub fn set_partitions(&mut self, partitions: u32) {
        self.partitions = partitions.max(1);
        // Each one's share of the backlog has changed, and with it what it may do.
        for id in Vec::from_iter(self.map.keys().copied()) {
            self.follow(id);
        }
    }

    pub fn backlog_limit(&self) -> usize {
        (BACKLOG / self.partitions as usize).max(LEAST_BACKLOG)
    }

    pub fn outlook(&self, id: TrackId) -> Outlook<'_> {
        Outlook { track: &self[id], ordered: self.policy.ordered, backlog_limit: self.backlog_limit() }
    }

    pub fn ensure(&mut self, id: TrackId, make: impl FnOnce() -> Track) {
        self.map.entry(id).or_insert_with(|| (make(), Summary::default()));
        self.follow(id);
    }

    /// Says whether there was such a track. Its consumers get their room back.
    pub fn remove(&mut self, id: TrackId) -> bool {
        self.update(id, |track, _| track.spans.remove(0..u64::MAX));
        let Some((_, summary)) = self.map.remove(&id) else { return false };
        self.index.replace(id, summary, Summary::default());
        true
    }

    pub fn update<R>(&mut self, id: TrackId, change: impl FnOnce(&mut Track, Tools) -> R) -> Option<R> {
        let result = change(&mut self.map.get_mut(&id)?.0, (&self.policy, &mut self.random));
        self.follow(id);
        Some(result)
    }

    pub fn update_at<R>(
        &mut self,
        id: TrackId,
        epoch: Epoch,
        change: impl FnOnce(&mut Track, Tools) -> R,
    ) -> Option<R> {
        if self.epoch(id.0) == Some(epoch) { self.update(id, change) } else { None }
    }

    /// Gives one track a turn at `order`, for its next suspects or for other events. Says whether the consumer had room.
    pub fn fill(&mut self, id: TrackId, suspicion: Option<Suspicion>, slots: u64, order: &mut Order, now: Now) -> bool {
        let (backlog_limit, consumer) = (self.backlog_limit(), order.consumer);
        let holder = self.holders.entry(consumer).or_insert_with(|| Holder::pull(order.puller));
        let room = holder.room(suspicion.as_ref(), self.policy.ack_timeout, now.monotonic);
        if room.events == 0 {
            (order.retry_at, order.is_stalled) = (room.grows_at, suspicion.is_none());
            if holder.is_pull() {
                order.close();
            }
            return false;
        }
        let (mut own, mut sibling) = (None, None);
        for (&found, (track, _)) in self.map.range_mut((id.0, Lane::Log)..=(id.0, Lane::Replay)) {
            *(if found == id { &mut own } else { &mut sibling }) = Some(track);
        }
        let (track, sibling) = (own.expect("the index names only tracks that are held"), sibling.as_deref());
        let turn =
            Turn { order, holder, sibling, slots: slots.min(room.events), policy: &self.policy, backlog_limit, now };
        match suspicion {
            Some(suspicion) => {
                turn.holder.isolate(&suspicion, self.index.pending.is_empty());
                Scan { track, turn }.fill_with_suspects();
            }
            None => Scan { track, turn }.fill(),
        }
        self.follow(id);
        // It may have been given nothing but gaps.
        self.count(consumer, 0, 0);
        true
    }

    fn follow(&mut self, id: TrackId) {
        let backlog_limit = self.backlog_limit();
        let Some((track, summary)) = self.map.get_mut(&id) else { return };
        for &key in track.keys.released.iter().filter(|&&key| track.keys.is_low(key, backlog_limit)) {
            track.parking.set_hungry(key, true);
        }
        let new = Summary::of(&Outlook { track, ordered: self.policy.ordered, backlog_limit });
        self.index.replace(id, std::mem::replace(summary, new), new);
        let (tallies, keys) = (track.spans.take_tallies(), std::mem::take(&mut track.keys.released));
        tallies.into_iter().for_each(|tally| self.count(tally.consumer, tally.open, tally.open_suspects));
        let other = (id.0, if id.1 == Lane::Log { Lane::Replay } else { Lane::Log });
        if !keys.is_empty()
            && let Some((sibling, _)) = self.map.get_mut(&other)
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
        } else if !holder.is_pull() && open < 0 {
            self.changed.insert(consumer);
        }
    }
}

impl std::ops::Index<TrackId> for Tracks {
    type Output = Track;

    fn index(&self, id: TrackId) -> &Track {
        &self.map[&id].0
    }
}
