//! A run of encoded events, back to back. Cutting a run shares its bytes and copies nothing.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use crate::layout::first_event_length;
use crate::{BatchError, Event, EventRef, Limits, check};

/// Valid events that lie one after another.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Events {
    bytes: Bytes,
    count: u32,
}

impl Events {
    /// Checks that `bytes` is exactly `count` valid events.
    pub fn validate(bytes: Bytes, count: u32, limits: &Limits) -> Result<Events, BatchError> {
        check_run(&bytes, count, limits)?;
        Ok(Events { bytes, count })
    }

    /// Takes events that were validated before and have been under a checksum since.
    pub fn trusted(bytes: Bytes, count: u32) -> Events {
        Events { bytes, count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    #[inline]
    pub fn iter(&self) -> EventRefs<'_> {
        EventRefs(&self.bytes)
    }

    /// The events at these positions. A range that reaches past the end stops there.
    pub fn slice(&self, range: Range<u32>) -> Events {
        let mut rest = self.clone();
        rest.split_to(range.start);
        rest.split_to(range.end.saturating_sub(range.start))
    }

    /// Removes and returns the first `count` events, or all if there are fewer.
    pub fn split_to(&mut self, count: u32) -> Events {
        if count >= self.count {
            return std::mem::take(self);
        }
        let length = self.iter().take(count as usize).map(|event| event.encoded().len()).sum();
        self.count -= count;
        Events { bytes: self.bytes.split_to(length), count }
    }
}

pub(crate) fn check_run(mut run: &[u8], count: u32, limits: &Limits) -> Result<(), BatchError> {
    for index in 0..count {
        let length = check::first_event(run, limits).map_err(|cause| BatchError::Event { index, cause })?;
        run = &run[length..];
    }
    if !run.is_empty() {
        return Err(BatchError::Malformed(format!("{} bytes follow the last of its {count} events", run.len())));
    }
    Ok(())
}

impl From<Event> for Events {
    fn from(event: Event) -> Events {
        Events { bytes: event.0, count: 1 }
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("count", &self.count).field("bytes", &self.bytes.len()).finish()
    }
}

/// Borrows each event of a run.
#[derive(Clone)]
pub struct EventRefs<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for EventRefs<'a> {
    type Item = EventRef<'a>;

    #[inline]
    fn next(&mut self) -> Option<EventRef<'a>> {
        let (event, rest) = self.0.split_at(first_event_length(self.0)?);
        self.0 = rest;
        Some(EventRef(event))
    }
}

/// Yields each event of a run as a share of the run's bytes.
#[derive(Clone, Default)]
pub struct OwnedEvents(Bytes);

impl Iterator for OwnedEvents {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let length = first_event_length(&self.0)?;
        Some(Event(self.0.split_to(length)))
    }
}

impl IntoIterator for Events {
    type Item = Event;
    type IntoIter = OwnedEvents;

    fn into_iter(self) -> OwnedEvents {
        OwnedEvents(self.bytes)
    }
}

impl<'a> IntoIterator for &'a Events {
    type Item = EventRef<'a>;
    type IntoIter = EventRefs<'a>;

    fn into_iter(self) -> EventRefs<'a> {
        self.iter()
    }
}
