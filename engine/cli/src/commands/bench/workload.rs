//! The events that a benchmark sends. They are made once, so that the figures are the broker's and the SDK's.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use weirline_record::{Data, Event, EventBuilder, EventRef, Limits, partition_for_key};

const KEYLESS_EVENTS: u32 = 16;
const MOST_BYTES: u64 = 1 << 30;
const CORRELATED_BYTES: usize = 4 << 20;
const STAMP_BYTES: usize = 8;

pub struct Workload {
    events: Vec<Event>,
    /// If set, each event's data ends with its send time, counted from here.
    pub origin: Option<Instant>,
}

impl Workload {
    /// With `keyed_partitions`, there is one key for each.
    pub fn new(size: u32, keyed_partitions: Option<u32>, stamped: bool, limits: &Limits) -> anyhow::Result<Workload> {
        let count = keyed_partitions.unwrap_or(KEYLESS_EVENTS);
        ensure!(u64::from(count) * u64::from(size) <= MOST_BYTES, "--size times --partitions must be at most 1 GiB");
        ensure!(!stamped || size as usize >= STAMP_BYTES, "this scenario needs a --size of at least {STAMP_BYTES}");
        let keys = keyed_partitions.map(one_key_each).unwrap_or_default();
        let mut data = vec![0; size as usize];
        let event = |index: usize| {
            fastrand::fill(&mut data);
            let id = format!("{index:016x}");
            let mut event = EventBuilder::new(&id, "/weirline/bench", "dev.weirline.bench").data(Data::Binary(&data));
            if let Some(key) = keys.get(index) {
                event = event.attribute("partitionkey", key);
            }
            event.build(limits).context("--size is too large for this server")
        };
        let events = (0..count as usize).map(event).collect::<anyhow::Result<_>>()?;
        Ok(Workload { events, origin: stamped.then(Instant::now) })
    }

    /// The same events many times over, each copy with a `correlationid` of its own, as long as a UUID.
    pub fn correlated(self) -> anyhow::Result<Workload> {
        let bytes: usize = self.events.iter().map(|event| event.bytes().len()).sum();
        let copies = (CORRELATED_BYTES / bytes).max(2) * self.events.len();
        let copy = |event: &Event| {
            let id = format!("flow{:032x}", fastrand::u128(..));
            EventBuilder::from(event.view()).attribute("correlationid", &id).build(&Limits::FORMAT)
        };
        Ok(Workload { events: self.events.iter().cycle().take(copies).map(copy).collect::<Result<_, _>>()?, ..self })
    }

    pub fn event(&self, number: u64) -> &Event {
        &self.events[(number % self.events.len() as u64) as usize]
    }
}

fn one_key_each(partitions: u32) -> Vec<String> {
    let mut keys = vec![None; partitions as usize];
    let (mut missing, mut number) = (keys.len(), 0u64);
    while missing > 0 {
        let key = format!("key-{number}");
        missing -= usize::from(keys[partition_for_key(&key, partitions).0 as usize].replace(key).is_none());
        number += 1;
    }
    keys.into_iter().flatten().collect()
}

/// A copy of `event` whose data ends with `sent`. Data is the last part of an encoded event.
pub fn stamp(event: &Event, sent: Duration) -> anyhow::Result<Event> {
    let mut bytes = event.bytes().to_vec();
    *bytes.last_chunk_mut().context("the event has no room for a time")? = (sent.as_nanos() as u64).to_le_bytes();
    Ok(Event::validate(bytes.into(), &Limits::FORMAT)?)
}

pub fn read_stamp(event: EventRef<'_>) -> Option<Duration> {
    Some(Duration::from_nanos(u64::from_le_bytes(*event.data().bytes().last_chunk::<STAMP_BYTES>()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keyed_events_visit_every_partition_in_turn() {
        let workload = Workload::new(100, Some(256), false, &Limits::default()).unwrap();
        for number in 0..512 {
            let event = workload.event(number).view();
            assert_eq!(u64::from(partition_for_key(event.partition_key().unwrap(), 256).0), number % 256);
            assert_eq!(event.data().bytes().len(), 100);
        }
    }

    #[test]
    fn a_stamp_is_read_back_and_keeps_the_size() {
        let workload = Workload::new(8, None, true, &Limits::default()).unwrap();
        let stamped = stamp(workload.event(0), Duration::from_nanos(123_456_789)).unwrap();
        assert_eq!(read_stamp(stamped.view()), Some(Duration::from_nanos(123_456_789)));
        assert_eq!(stamped.bytes().len(), workload.event(0).bytes().len());
    }
}
