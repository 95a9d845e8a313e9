//! What clients asked and were told, and the checks of the promises against it.
//!
//! A [`History`] is plain data, and [`History::check`] needs nothing else, so tests on real processes use it as the
//! simulator does. All times are from one clock. Record a request before it is sent, with an unknown outcome, and fill
//! the outcome in when it comes. Topics, subscribers and events are named by their place in their lists.
//!
//! Each subscriber is taken to start at offset 0, and no dead letter to be purged.

pub mod backup;
mod blame;
pub mod compaction;
mod cursors;
mod deliveries;
mod log;
mod sinks;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::sinks::{Post, Reply, Sink};

#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub topics: Vec<Topic>,
    pub subscribers: Vec<Subscriber>,
    pub events: Vec<Event>,
    pub publishes: Vec<Publish>,
    /// Events that were read without moving a cursor.
    pub reads: Vec<(Place, Found)>,
    pub scans: Vec<Scan>,
    pub deliveries: Vec<Delivery>,
    pub acks: Vec<Ack>,
    /// The deliveries of each answer that its consumer died with, before it had settled any.
    pub abandoned: Vec<Vec<DeliveryId>>,
    pub unheard: Vec<Unheard>,
    /// The offsets that were seen among a cursor's dead letters. A late ack may withdraw one before any listing.
    pub buried: BTreeSet<(Cursor, u64)>,
    pub gaps: Vec<Gap>,
    pub seeks: Vec<Seek>,
    pub listings: Vec<Listing>,
    /// The subscriber of each request to replay that was not refused.
    pub replays: Vec<usize>,
    pub cursors: Vec<CursorSeen>,
    pub sinks: Vec<Sink>,
    /// The run ended with every subscriber drained, and then a scan of each partition and a listing for each
    /// subscriber. Without that it cannot be told what became of an event.
    pub drained: bool,
}

#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Topic {
    /// Its dedup window outlasts the run.
    pub deduplicates: bool,
    /// Retention may delete settled events.
    pub expires: bool,
    /// Retention may delete unsettled events too.
    pub drops_oldest: bool,
}

/// A subscriber, or the whole of a `load_balance` subscription.
#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Subscriber {
    pub topic: usize,
    pub ordered: bool,
    /// The event types that its filters let through; `None` for all.
    pub types: Option<Vec<String>>,
    pub max_attempts: u32,
    /// The subscription's count of dropped events, at the end.
    pub dropped: u64,
}

#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub topic: usize,
    pub key: Option<String>,
    pub event_type: String,
    /// Any hash of all of its content.
    pub digest: u64,
    /// An event that was sent ahead of it to the same partition, in one request or under one producer id.
    pub follows: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub topic: usize,
    pub partition: u32,
    pub offset: u64,
}

/// An event as it came out. One that nobody sent has a number beyond the list of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Found {
    pub event: usize,
    pub digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome<T> {
    Unknown,
    Refused,
    /// With the time of the answer.
    Done(Duration, T),
}

/// One event of one request, together with all of that request's idempotent retries.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Publish {
    pub event: usize,
    pub began: Duration,
    pub outcome: Outcome<Place>,
}

/// A partition, read from its first stored event to its end.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Scan {
    pub began: Duration,
    pub start: Place,
    pub events: Vec<Found>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cursor {
    pub subscriber: usize,
    pub partition: u32,
}

/// The fields of a delivery id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeliveryId {
    pub cursor: Cursor,
    pub offset: u64,
    pub epoch: u64,
    /// 0, or the generation of a replayed dead letter.
    pub replay: u64,
    pub attempt: u32,
    #[serde(default)]
    pub round: u32,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Delivery {
    pub id: DeliveryId,
    pub found: Found,
    /// When the pull was sent, or the credit given. The delivery was made between this and `received`.
    pub asked: Duration,
    pub received: Duration,
    /// The node that made it, and any number that tells that node's processes apart.
    pub process: (u32, u64),
}

/// It is refused when its status is `stale` or `unknown`.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Ack {
    pub id: DeliveryId,
    pub began: Duration,
    pub outcome: Outcome<()>,
}

/// A request for deliveries that was given up, and may have been answered.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Unheard {
    pub subscriber: usize,
    pub asked: Duration,
    pub ended: Duration,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Gap {
    pub cursor: Cursor,
    pub offsets: std::ops::Range<u64>,
}

/// A seek of one cursor. Its outcome has the epoch that the answer shows.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Seek {
    pub cursor: Cursor,
    pub to: u64,
    pub began: Duration,
    pub outcome: Outcome<u64>,
}

/// All the dead letters of one subscriber.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Listing {
    pub subscriber: usize,
    pub began: Duration,
    pub ended: Duration,
    pub letters: Vec<Letter>,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Letter {
    pub partition: u32,
    pub offset: u64,
    pub attempts: u32,
    pub found: Found,
}

/// A look at a cursor.
#[derive(Clone, Copy, Debug, Hash, Serialize, Deserialize)]
pub struct CursorSeen {
    pub cursor: Cursor,
    pub at: Duration,
    pub epoch: u64,
    pub holder: Option<u32>,
    /// Every event below it is settled.
    pub floor: u64,
    /// It is surely no older than any look that was recorded before it. A node that is cut off shows older ones.
    pub fresh: bool,
}

/// The ways of breaking a promise. The numbers are those of `docs/guarantees.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    /// 1.
    AcknowledgedEventLost,
    EventChanged,
    OffsetNamesTwoEvents,
    RejectedEventAppeared,
    StoredTwice,
    /// 2 and 7.
    NeitherSettledNorDead,
    DeliveredAgainstFilter,
    GapWithoutDropOldest,
    /// 3.
    DeliveredAfterAck,
    /// 4.
    CursorMovedBack,
    /// 5 and 8.
    DeliveryIdReused,
    CursorPassedOpenEvent,
    TwoOwners,
    /// 6.
    SecondDeadLetter,
    EarlyDeadLetter,
    DeliveredAfterDeadLetter,
    /// 9.
    LogOutOfOrder,
    DeliveredOutOfOrder,
    /// 10.
    BystanderBlamed,
}

/// The first instance of one kind of breach.
#[derive(Clone, Debug)]
pub struct Violation {
    pub breach: Breach,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.breach, self.detail)
    }
}

#[derive(Default)]
struct Findings(BTreeMap<Breach, String>);

impl Findings {
    fn add(&mut self, breach: Breach, detail: fmt::Arguments<'_>) {
        self.0.entry(breach).or_insert_with(|| detail.to_string());
    }
}

impl History {
    /// Every kind of breach that the history proves. It is empty if the promises were kept.
    pub fn check(&self) -> Vec<Violation> {
        let mut findings = Findings::default();
        let places = log::check(self, &mut findings);
        let tracks = cursors::Track::all(self, &places);
        for track in &tracks {
            cursors::check(track, &mut findings);
            deliveries::check(track, &mut findings);
            blame::check(track, &mut findings);
        }
        deliveries::check_completeness(self, &tracks, &mut findings);
        sinks::check(self, &places, &mut findings);
        findings.0.into_iter().map(|(breach, detail)| Violation { breach, detail }).collect()
    }

    /// Where the last scan of a partition ended.
    pub fn scanned_end(&self, topic: usize, partition: u32) -> u64 {
        let scan = self.scans.iter().rfind(|scan| (scan.start.topic, scan.start.partition) == (topic, partition));
        scan.map_or(0, |scan| scan.start.offset + scan.events.len() as u64)
    }

    fn place(&self, cursor: Cursor, offset: u64) -> Place {
        Place { topic: self.subscribers[cursor.subscriber].topic, partition: cursor.partition, offset }
    }
}

impl<T> Outcome<T> {
    fn is_refused(&self) -> bool {
        matches!(self, Outcome::Refused)
    }
}
