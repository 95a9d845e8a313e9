//! The records of a schedule log. `docs/disk-format.md` gives the bytes.
//!
//! Each is stored as an event, so that the log is replicated, copied and indexed like any other. That event's `id` is a
//! hash of the `source` and `id` that the record is about, and its data is a version, a postcard head, and a body.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::Problem;
use weirline_record::{Data, Event, EventBuilder, EventRef, Limits, Offset, identity_hash};

const VERSION: u8 = 1;
/// The log's dedup window sees the records with this `source` as one event's.
const PUBLISHED: &str = "published";
const OTHER: &str = "-";

/// The order of release: by time, and then as they were published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub due_ms: u64,
    /// Of its first record.
    pub published: Offset,
}

/// Undoes the event that has the same [`Key`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cancellation {
    pub identity: u128,
    pub event_bytes: u32,
    /// Random, so that a request that is sent again knows its own work.
    pub request: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Event(Event),
    Cancellation(Cancellation),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    Published {
        due_ms: u64,
        event: Event,
    },
    Cancelled(Key, Cancellation),
    /// Lets an identity pass the dedup window again, after it was cancelled.
    Freed(u128),
    /// A copy of one of the first two, in a run.
    Sorted(Key, Item),
    Checkpoint(Bytes),
}

#[derive(Serialize, Deserialize)]
enum Head {
    Published(u64),
    Cancelled(Key, Cancellation),
    Freed(u128),
    SortedEvent(Key),
    SortedCancellation(Key, Cancellation),
    Checkpoint,
}

pub(super) fn identity_of(event: &Event) -> u128 {
    identity_hash(event.view().source(), event.view().id())
}

pub(super) fn id_of(identity: u128) -> String {
    format!("{identity:032x}")
}

impl Record {
    pub fn encode(&self) -> Event {
        let (identity, source, head, body): (_, _, _, &[u8]) = match self {
            Record::Published { due_ms, event } => {
                (identity_of(event), PUBLISHED, Head::Published(*due_ms), &event.bytes()[..])
            }
            Record::Cancelled(key, undo) => (undo.identity, OTHER, Head::Cancelled(*key, *undo), &[]),
            Record::Freed(identity) => (*identity, PUBLISHED, Head::Freed(*identity), &[]),
            Record::Sorted(key, Item::Event(event)) => {
                (identity_of(event), OTHER, Head::SortedEvent(*key), &event.bytes()[..])
            }
            Record::Sorted(key, Item::Cancellation(undo)) => {
                (undo.identity, OTHER, Head::SortedCancellation(*key, *undo), &[])
            }
            Record::Checkpoint(state) => (0, OTHER, Head::Checkpoint, &state[..]),
        };
        let mut data = Vec::with_capacity(64 + body.len());
        data.push(VERSION);
        let (mut data, id) = (postcard::to_extend(&head, data).expect("a Vec takes any length"), id_of(identity));
        data.extend_from_slice(body);
        let stored = EventBuilder::new(&id, source, "schedule").data(Data::Bytes(&data)).build(&Limits::FORMAT);
        stored.expect("its attributes are plain, and an event is far smaller than the format allows")
    }

    /// The body is a copy, so that a record keeps no read alive.
    pub fn decode(stored: EventRef<'_>) -> Result<Record, Problem> {
        let unreadable =
            |cause: &dyn std::fmt::Display| Problem::unavailable(format!("a scheduled event cannot be read: {cause}"));
        let (head, body): (Head, _) = match stored.data().bytes().split_first() {
            Some((&VERSION, rest)) => postcard::take_from_bytes(rest).map_err(|error| unreadable(&error))?,
            other => {
                let version = other.map_or(0, |(&version, _)| version);
                return Err(unreadable(&format_args!("it has version {version}, and this build reads {VERSION}")));
            }
        };
        let event =
            || Event::validate(Bytes::copy_from_slice(body), &Limits::FORMAT).map_err(|error| unreadable(&error));
        Ok(match head {
            Head::Published(due_ms) => Record::Published { due_ms, event: event()? },
            Head::Cancelled(key, undo) => Record::Cancelled(key, undo),
            Head::Freed(identity) => Record::Freed(identity),
            Head::SortedEvent(key) => Record::Sorted(key, Item::Event(event()?)),
            Head::SortedCancellation(key, undo) => Record::Sorted(key, Item::Cancellation(undo)),
            Head::Checkpoint => Record::Checkpoint(Bytes::copy_from_slice(body)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_record_is_read_back_and_a_newer_version_is_refused() {
        let event = EventBuilder::new("1", "/shop", "sold").data(Data::Json(b"{}")).build(&Limits::FORMAT).unwrap();
        let key = Key { due_ms: 5, published: Offset(9) };
        let undo = Cancellation { identity: u128::MAX, event_bytes: 70, request: 3 };
        for record in [
            Record::Published { due_ms: 5, event: event.clone() },
            Record::Cancelled(key, undo),
            Record::Freed(7),
            Record::Sorted(key, Item::Event(event)),
            Record::Sorted(key, Item::Cancellation(undo)),
            Record::Checkpoint(Bytes::from_static(b"state")),
        ] {
            assert_eq!(Record::decode(record.encode().view()), Ok(record));
        }
        let newer = EventBuilder::new("1", "-", "-").data(Data::Bytes(&[VERSION + 1])).build(&Limits::FORMAT).unwrap();
        assert!(Record::decode(newer.view()).unwrap_err().detail.contains("version 2"));
    }
}
