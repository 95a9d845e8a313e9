//! Where in a partition an event with a given timestamp can be.
//!
//! A Kafka record's timestamp is its producer's, and may be any. So from the first such record on, the log is cut into a
//! bounded number of stretches, and each notes its highest timestamp and how far any runs ahead of the broker's clock.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::Offset;
use weirline_store::Entry;

const MOST_STRETCHES: usize = 512;
/// A stretch is closed at this size. It grows further only by being joined with its neighbour.
const STRETCH_BYTES: u64 = 4 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Times(Vec<Stretch>);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Stretch {
    start: Offset,
    bytes: u64,
    highest_ms: i64,
    lead_ms: i64,
}

impl Stretch {
    fn absorb(&mut self, next: Stretch) {
        self.bytes += next.bytes;
        (self.highest_ms, self.lead_ms) = (self.highest_ms.max(next.highest_ms), self.lead_ms.max(next.lead_ms));
    }
}

/// What is left of a stretch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// Not empty.
    pub offsets: Range<Offset>,
    /// `None` before the first Kafka record, where timestamps are the broker's and only rise.
    pub highest_ms: Option<i64>,
    /// No timestamp is further than this ahead of the time at which its event was stored.
    pub lead_ms: i64,
    /// Retention has taken its first events, and perhaps the highest timestamp with them.
    pub is_cut: bool,
}

impl Times {
    /// `kafka_ms` is the highest timestamp of an entry of Kafka records. The events below `floor` are gone.
    pub fn record(&mut self, entry: &Entry, kafka_ms: Option<i64>, floor: Offset) {
        let (stretches, stored_ms) = (&mut self.0, entry.timestamp_ms as i64);
        let highest_ms = kafka_ms.unwrap_or(stored_ms);
        let lead_ms = highest_ms.saturating_sub(stored_ms);
        let new = Stretch { start: entry.offset, bytes: entry.data.len() as u64, highest_ms, lead_ms };
        match stretches.last_mut() {
            None if kafka_ms.is_none() => {}
            Some(last) if last.bytes < STRETCH_BYTES => last.absorb(new),
            _ => {
                let gone = stretches.partition_point(|stretch| stretch.start <= floor).saturating_sub(1);
                stretches.drain(..gone);
                if stretches.len() >= MOST_STRETCHES {
                    let smallest = (1..stretches.len()).min_by_key(|&at| stretches[at - 1].bytes + stretches[at].bytes);
                    let at = smallest.expect("there are many");
                    let joined = stretches.remove(at);
                    stretches[at - 1].absorb(joined);
                }
                stretches.push(new);
            }
        }
    }

    /// They cover `kept`, in order.
    pub fn spans(&self, kept: Range<Offset>) -> Vec<Span> {
        let known = self.0.iter().map(|stretch| (stretch.start, Some(stretch.highest_ms), stretch.lead_ms));
        let ends = self.0.iter().map(|stretch| stretch.start).chain([kept.end]);
        let span = |((start, highest_ms, lead_ms), end): ((Offset, _, _), Offset)| Span {
            offsets: start.max(kept.start)..end.min(kept.end),
            highest_ms,
            lead_ms,
            is_cut: start < kept.start,
        };
        let spans = [(Offset(0), None, 0)].into_iter().chain(known).zip(ends).map(span);
        spans.filter(|span| !span.offsets.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[test]
    fn spans_stay_few_and_bound_every_timestamp_that_is_kept() {
        let (mut times, data) = (Times::default(), Bytes::from(vec![0; STRETCH_BYTES as usize / 2]));
        let timestamp =
            |offset: u64| (offset >= 10 && !offset.is_multiple_of(5)).then_some((offset * 7919 % 9973) as i64);
        for offset in 0..5000 {
            let entry = Entry { offset: Offset(offset), timestamp_ms: offset, data: data.clone(), ..Entry::default() };
            times.record(&entry, timestamp(offset), Offset(offset / 10));
            if offset == 20 {
                let first = Span { offsets: Offset(2)..Offset(11), highest_ms: None, lead_ms: 0, is_cut: true };
                assert_eq!(times.spans(Offset(2)..Offset(21))[0], first);
            }
        }
        let spans = times.spans(Offset(501)..Offset(5000));
        assert!((400..=MOST_STRETCHES).contains(&spans.len()), "{}", spans.len());
        assert!(spans.iter().flat_map(|span| span.offsets.start.0..span.offsets.end.0).eq(501..5000));
        for span in spans {
            for offset in span.offsets.start.0..span.offsets.end.0 {
                let timestamp = timestamp(offset).unwrap_or(offset as i64);
                assert!(Some(timestamp) <= span.highest_ms && timestamp - offset as i64 <= span.lead_ms, "{offset}");
            }
        }
    }
}
