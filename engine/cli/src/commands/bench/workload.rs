//! The events that a benchmark sends. Little is made for each, so that the figures are the broker's and the SDK's.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use weirline_record::file::FileReader;
use weirline_record::{Data, Event, EventBuilder, EventRef, Limits, partition_for_key};

const SOURCE: &str = "/weirline/bench";
const KEYLESS_EVENTS: u32 = 16;
const MOST_BYTES: u64 = 1 << 30;
const CORRELATED_BYTES: usize = 4 << 20;
const STAMP_BYTES: usize = 8;
/// More than a block holds, so that none has the same bytes twice and none can be compressed.
const NOISE_BYTES: usize = 160 << 10;

pub struct Workload {
    events: Vec<Event>,
    /// Where the events' data is taken from. Empty for the events of a file, which keep their own.
    noise: Vec<u8>,
    /// So many events in a row go to different partitions, and may have the same data.
    keys: u64,
    /// If set, each event has its send time, counted from here: at the end of its data, or at the start of a new id.
    pub origin: Option<Instant>,
}

/// A sender's memory for what is made for the events that it sends next.
#[derive(Default)]
pub struct Scratch {
    data: Vec<u8>,
    events: Vec<Event>,
}

impl Workload {
    /// With `keyed_partitions`, there is one key for each.
    pub fn new(size: u32, keyed_partitions: Option<u32>, stamped: bool, limits: &Limits) -> anyhow::Result<Workload> {
        let count = keyed_partitions.unwrap_or(KEYLESS_EVENTS);
        ensure!(u64::from(count) * u64::from(size) <= MOST_BYTES, "--size times --partitions must be at most 1 GiB");
        ensure!(!stamped || size as usize >= STAMP_BYTES, "this scenario needs a --size of at least {STAMP_BYTES}");
        let keys = keyed_partitions.map(one_key_each).unwrap_or_default();
        let mut noise = vec![0; NOISE_BYTES + size as usize];
        fastrand::fill(&mut noise);
        let event = |index: usize| {
            let id = format!("{index:016x}");
            let mut event =
                EventBuilder::new(&id, SOURCE, "dev.weirline.bench").data(Data::Binary(&noise[NOISE_BYTES..]));
            if let Some(key) = keys.get(index) {
                event = event.attribute("partitionkey", key);
            }
            event.build(limits).context("--size is too large for this server")
        };
        let events = (0..count as usize).map(event).collect::<anyhow::Result<_>>()?;
        Ok(Workload { events, noise, keys: keyed_partitions.unwrap_or(1).into(), origin: stamped.then(Instant::now) })
    }

    /// Goes round `events`, and gives each a new id.
    pub fn of_events(events: Vec<Event>, stamped: bool) -> Workload {
        Workload { events, noise: Vec::new(), keys: 1, origin: stamped.then(Instant::now) }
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

    /// About the size of one event.
    pub fn event_bytes(&self) -> usize {
        self.events.iter().map(|event| event.bytes().len()).sum::<usize>() / self.events.len()
    }

    /// The events with these numbers, as they are sent at `sent`.
    pub fn events<'a>(
        &'a self,
        numbers: Range<u64>,
        sent: Instant,
        scratch: &'a mut Scratch,
    ) -> anyhow::Result<Vec<EventRef<'a>>> {
        let stamp = self.origin.map(|origin| (sent - origin).as_nanos() as u64);
        let count = (numbers.end - numbers.start) as usize;
        let first = (numbers.start % self.events.len() as u64) as usize;
        let models = self.events[first..].iter().chain(self.events.iter().cycle()).take(count).map(Event::view);
        let Some(size) = self.noise.len().checked_sub(NOISE_BYTES) else {
            let renamed = |event| {
                let id = format!("{:016x}{:016x}", stamp.unwrap_or_else(|| fastrand::u64(..)), fastrand::u64(..));
                EventBuilder::from(event).attribute("id", &id).build(&Limits::FORMAT)
            };
            scratch.events = models.map(renamed).collect::<Result<_, _>>()?;
            return Ok(scratch.events.iter().map(Event::view).collect());
        };
        let noise = numbers.map(|number| {
            let start = (number / self.keys).wrapping_mul(size as u64) % NOISE_BYTES as u64;
            &self.noise[start as usize..][..size]
        });
        let with_data = |(event, data): (EventRef<'a>, &'a [u8])| event.with_data(data).unwrap_or(event);
        let Some(stamp) = stamp else { return Ok(models.zip(noise).map(with_data).collect()) };
        scratch.data.clear();
        for data in noise {
            scratch.data.extend_from_slice(&data[STAMP_BYTES..]);
            scratch.data.extend_from_slice(&stamp.to_le_bytes());
        }
        Ok(models.zip(scratch.data.chunks(size)).map(with_data).collect())
    }
}

/// The events of a file, in any of the forms that `weirline publish` takes.
pub fn read_events(path: &Path) -> anyhow::Result<Vec<Event>> {
    let text = crate::text::read_bytes(crate::text::decoded(std::fs::File::open(path)?), MOST_BYTES as usize)?;
    let (mut reader, mut events) = (FileReader::new(Limits::FORMAT), Vec::new());
    for piece in text.chunks(1 << 20).chain([&[][..]]) {
        reader.push(piece);
        while let Some((event, _)) = reader.next_event()? {
            events.push(event);
        }
    }
    ensure!(!events.is_empty(), "it has no events");
    Ok(events)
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

pub fn read_stamp(event: EventRef<'_>) -> Option<Duration> {
    // The ids of a file's events are twice as long as those of the others.
    let nanoseconds = match event.id().split_at_checked(16) {
        Some((stamp, rest)) if !rest.is_empty() => u64::from_str_radix(stamp, 16).ok()?,
        _ => u64::from_le_bytes(*event.data().bytes().last_chunk::<STAMP_BYTES>()?),
    };
    Some(Duration::from_nanos(nanoseconds))
}

#[cfg(test)]
mod tests {
    use weirline_record::{BatchBuilder, Compression, Compressor, ProducerId};

    use super::*;

    #[test]
    fn keyed_events_visit_every_partition_in_turn() {
        let (workload, scratch) =
            (Workload::new(100, Some(256), false, &Limits::default()).unwrap(), &mut Scratch::default());
        for (event, number) in workload.events(3..600, Instant::now(), scratch).unwrap().into_iter().zip(3..) {
            assert_eq!(partition_for_key(event.partition_key().unwrap(), 256).0, number % 256);
            assert_eq!(event.data().bytes().len(), 100);
        }
    }

    #[test]
    fn a_stamp_is_read_back_and_keeps_the_data_its_size() {
        let made = Workload::new(8, None, true, &Limits::default()).unwrap();
        for workload in [Workload::of_events(made.events.clone(), true), made] {
            let (after, scratch) = (Duration::from_nanos(123_456_789), &mut Scratch::default());
            let event = workload.events(0..2, workload.origin.unwrap() + after, scratch).unwrap()[1];
            assert_eq!((read_stamp(event), event.data().bytes().len()), (Some(after), 8));
        }
    }

    #[test]
    fn no_partitions_data_can_be_compressed() {
        for (size, keys, stamped) in
            [(128, None, false), (128, None, true), (1024, Some(3), false), (40_000, None, false)]
        {
            let (workload, scratch) =
                (Workload::new(size, keys, stamped, &Limits::default()).unwrap(), &mut Scratch::default());
            let events = workload.events(0..u64::from(2_000_000 / size), Instant::now(), scratch).unwrap();
            let mut batch = BatchBuilder::new().compressed(&Compressor::new(Compression::Zstd));
            events.into_iter().step_by(workload.keys as usize).for_each(|event| batch.push(event));
            assert!(batch.finish(ProducerId(0), 0).blocks().all(|block| block.compression() == Compression::None));
        }
    }
}
