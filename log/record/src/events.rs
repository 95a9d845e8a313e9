//! A run of events whose data can be read. Cutting a run shares its bytes and copies nothing.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::shape::Cursor;
use crate::{Attributes, BatchError, Block, Event, EventRef, Limits, check};

/// Valid events that follow one another: an opened [`Block`], or events of version 1, back to back.
#[derive(Clone, Default)]
pub struct Events(pub(crate) Block);

impl Events {
    /// Checks that `bytes` is exactly `count` valid events of version 1.
    pub fn validate(bytes: Bytes, count: u32, limits: &Limits) -> Result<Events, BatchError> {
        check_run(&bytes, count, limits, |_, _| Ok::<(), BatchError>(()))?;
        Ok(Events::trusted(bytes, count))
    }

    /// Takes events of version 1 that were validated before and have been under a checksum since.
    pub fn trusted(bytes: Bytes, count: u32) -> Events {
        Events(Block::flat(bytes, count))
    }

    pub fn count(&self) -> u32 {
        self.0.count
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The sum of their [sizes](Attributes::size).
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The memory that opening their block has taken.
    pub fn opened_bytes(&self) -> usize {
        self.0.plain.as_ref().map_or(0, Bytes::len)
    }

    /// The events in version 1, back to back. Those of a block are copied.
    pub fn encoded(&self) -> Bytes {
        let Block { bytes, start, size, .. } = &self.0;
        if !start.has_shapes {
            return bytes.slice(start.row_at..start.row_at + size);
        }
        let mut out = Vec::with_capacity(*size);
        self.iter().for_each(|event| event.encode(&mut out));
        out.into()
    }

    /// The same in version 1, which keeps no block alive.
    pub fn flattened(&self) -> Events {
        Events::trusted(self.encoded(), self.count())
    }

    #[inline]
    pub fn iter(&self) -> EventRefs<'_> {
        EventRefs { events: self, cursor: self.0.start, left: self.0.count }
    }

    /// The events at these positions. A range that reaches past the end stops there.
    pub fn slice(&self, range: Range<u32>) -> Events {
        let mut rest = self.clone();
        rest.split_to(range.start);
        rest.split_to(range.end.saturating_sub(range.start))
    }

    /// Removes and returns the first `count` events, or all if there are fewer.
    pub fn split_to(&mut self, count: u32) -> Events {
        Events(self.0.split_to(count))
    }

    /// Yields each event as a share of the run, and copies none.
    pub fn into_shared(self) -> SharedEvents {
        SharedEvents { cursor: self.0.start, left: self.0.count, events: Arc::new(self) }
    }

    #[inline(always)]
    fn step(&self, cursor: &mut Cursor) -> EventRef<'_> {
        let (head, data) = cursor.next(&self.0.bytes).unwrap_or_default();
        EventRef { head, data: self.0.plain.as_ref().unwrap_or(&self.0.bytes).get(data).unwrap_or_default() }
    }
}

#[inline]
pub(crate) fn check_run<'a, E: From<BatchError>>(
    mut run: &'a [u8],
    count: u32,
    limits: &Limits,
    mut visit: impl FnMut(Attributes<'a>, u32) -> Result<(), E>,
) -> Result<(), E> {
    for index in 0..count {
        let length = check::first_event(run, limits).map_err(|cause| BatchError::Event { index, cause })?;
        visit(Attributes::flat(&run[..length]), index)?;
        run = &run[length..];
    }
    if !run.is_empty() {
        return Err(BatchError::Malformed(format!("{} bytes follow the last of its {count} events", run.len())).into());
    }
    Ok(())
}

impl From<Event> for Events {
    fn from(event: Event) -> Events {
        Events::trusted(event.0, 1)
    }
}

impl PartialEq for Events {
    fn eq(&self, other: &Events) -> bool {
        self.iter().eq(other)
    }
}

impl Eq for Events {}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("count", &self.count()).field("size", &self.size()).finish()
    }
}

/// Borrows each event of a run.
#[derive(Clone)]
pub struct EventRefs<'a> {
    events: &'a Events,
    cursor: Cursor,
    left: u32,
}

impl<'a> Iterator for EventRefs<'a> {
    type Item = EventRef<'a>;

    #[inline]
    fn next(&mut self) -> Option<EventRef<'a>> {
        self.left = self.left.checked_sub(1)?;
        Some(self.events.step(&mut self.cursor))
    }
}

/// One event, which keeps its run alive.
#[derive(Clone)]
pub struct SharedEvent {
    events: Arc<Events>,
    cursor: Cursor,
}

impl SharedEvent {
    #[inline]
    pub fn view(&self) -> EventRef<'_> {
        self.events.step(&mut { self.cursor })
    }
}

impl fmt::Debug for SharedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

#[derive(Clone)]
pub struct SharedEvents {
    events: Arc<Events>,
    cursor: Cursor,
    left: u32,
}

impl Iterator for SharedEvents {
    type Item = SharedEvent;

    #[inline]
    fn next(&mut self) -> Option<SharedEvent> {
        self.left = self.left.checked_sub(1)?;
        let event = SharedEvent { events: self.events.clone(), cursor: self.cursor };
        self.cursor.next(&self.events.0.bytes);
        Some(event)
    }
}

/// Yields each event of a run by itself. One of version 1 shares the run's bytes, and any other is a copy.
#[derive(Clone, Default)]
pub struct OwnedEvents(Events);

impl Iterator for OwnedEvents {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        (!self.0.is_empty()).then(|| Event(self.0.split_to(1).encoded()))
    }
}

impl IntoIterator for Events {
    type Item = Event;
    type IntoIter = OwnedEvents;

    fn into_iter(self) -> OwnedEvents {
        OwnedEvents(self)
    }
}

impl<'a> IntoIterator for &'a Events {
    type Item = EventRef<'a>;
    type IntoIter = EventRefs<'a>;

    fn into_iter(self) -> EventRefs<'a> {
        self.iter()
    }
}
