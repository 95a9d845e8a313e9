//! The model of a compacted topic: what its clients wrote and were told, and what must follow from that.
//!
//! One subscription is older than every event, so it must be given them all. What it was given is the true log, and
//! everything else is held against that.

use std::collections::BTreeMap;
use std::time::Duration;

/// A partition and an offset.
pub type Spot = (u32, u64);
/// Each event by the number of its write.
pub type Log = BTreeMap<Spot, usize>;

#[derive(Clone, Debug)]
pub struct Write {
    pub key: u32,
    pub is_deletion: bool,
    pub began: Duration,
    pub acknowledged: Option<(Duration, Spot)>,
}

#[derive(Clone, Debug)]
pub struct Get {
    pub key: u32,
    pub began: Duration,
    pub ended: Duration,
    pub found: Option<(Spot, usize)>,
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub writes: Vec<Write>,
    pub gets: Vec<Get>,
    /// What the oldest subscription was given.
    pub log: Log,
    /// What was given to one that was made later and began at the start, and whether it has tried to ack each.
    pub late: BTreeMap<Spot, (usize, bool)>,
    /// Every event that came out in any way.
    pub seen: Vec<(Spot, usize)>,
    /// For each growth, where the partitions ended.
    pub growths: Vec<Vec<u64>>,
    /// Where they end at last.
    pub ends: Vec<u64>,
}

impl Model {
    /// Orders the events of one key.
    fn rank(&self, (partition, offset): Spot) -> (usize, u64) {
        let is_before = |ends: &&Vec<u64>| ends.get(partition as usize).is_none_or(|&end| end <= offset);
        (self.growths.iter().filter(is_before).count(), offset)
    }

    /// Each key's last event among `events`, unless that is a deletion.
    pub fn table(&self, events: impl IntoIterator<Item = (Spot, usize)>) -> Log {
        let mut ordered = Vec::from_iter(events);
        ordered.sort_by_key(|&(spot, _)| self.rank(spot));
        let mut last = BTreeMap::new();
        for (spot, write) in ordered {
            last.insert(self.writes[write].key, (spot, write));
        }
        last.into_values().filter(|&(_, write)| !self.writes[write].is_deletion).collect()
    }

    /// The first thing that is wrong, once both subscriptions have settled everything.
    pub fn check(&self) -> Result<(), String> {
        let mut all =
            (0..).zip(&self.ends).flat_map(|(partition, &end)| (0..end).map(move |offset| (partition, offset)));
        if let Some(spot) = all.find(|spot| !self.log.contains_key(spot)) {
            return Err(format!("{spot:?} was compacted away before the oldest subscription had it"));
        }
        let acknowledged = self.writes.iter().zip(0..).filter_map(|(it, write)| Some((it.acknowledged?.1, write)));
        let mut known = acknowledged.chain(self.seen.iter().copied());
        if let Some((spot, write)) = known.find(|(spot, write)| self.log.get(spot) != Some(write)) {
            return Err(format!("write {write} was seen at {spot:?}, where the log has {:?}", self.log.get(&spot)));
        }
        self.gets.iter().try_for_each(|get| self.check_get(get))?;
        if let Some((spot, _)) = self.late.iter().find(|(_, (_, is_acked))| !is_acked) {
            return Err(format!("{spot:?} was delivered, and compacted away before it was settled"));
        }
        let late = self.table(self.late.iter().map(|(&spot, &(write, _))| (spot, write)));
        match self.table(self.log.clone()) {
            whole if whole == late => Ok(()),
            whole => Err(format!("a subscription that began later has {late:?}, and not {whole:?}")),
        }
    }

    fn check_get(&self, get: &Get) -> Result<(), String> {
        let of_key = self.writes.iter().filter(|write| write.key == get.key).filter_map(|write| write.acknowledged);
        let least = of_key.filter(|&(at, _)| at < get.began).map(|(_, spot)| self.rank(spot)).max();
        let may_be_latest = |spot: Spot, write: usize, is_deletion: bool| {
            let write = &self.writes[write];
            (write.key, write.is_deletion) == (get.key, is_deletion)
                && write.began <= get.ended
                && Some(self.rank(spot)) >= least
        };
        let is_right = match get.found {
            Some((spot, write)) => self.log.get(&spot) == Some(&write) && may_be_latest(spot, write, false),
            None => least.is_none() || self.log.iter().any(|(&spot, &write)| may_be_latest(spot, write, true)),
        };
        if is_right { Ok(()) } else { Err(format!("{get:?} misses the event of rank {least:?}")) }
    }
}
