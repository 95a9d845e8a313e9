//! Reading through dead letters, to search them or to group them by reason. No index helps, so each look has a limit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use futures_util::future::try_join_all;
use weirline_core::{Code, Problem};
use weirline_cursors::{RangeSet, Selection};
use weirline_record::time::format_rfc3339;
use weirline_record::{EventRef, Offset, PartitionId};

use super::pointers::ListRecords;
use super::{LetterRecord, read_letters};
use crate::parts::{Parts, Target};
use crate::{DeadLetterReasons, ReasonCount};

/// What one page of a search, or one grouping, may spend.
const LOOK_TIME: Duration = Duration::from_secs(2);
const LOOK_BYTES: usize = 64 << 20;
/// A replay or a purge reads all that it may take.
const SELECTION_TIME: Duration = Duration::from_secs(60);
/// Letters are read so many at a time, fewer if they are large.
const STEP_LETTERS: Range<usize> = 8..1_024;
const STEP_BYTES: usize = 4 << 20;
const COUNTED_REASONS: usize = 10_000;
const LISTED_REASONS: usize = 50;

/// The line of a reason that says what went wrong, without the stack that may go with it.
fn headline(reason: &str) -> &str {
    let mut lines = reason.lines().map(str::trim).filter(|line| !line.is_empty());
    match lines.next().unwrap_or_default() {
        first @ "Traceback (most recent call last):" => lines.next_back().unwrap_or(first),
        first => first,
    }
}

/// Whether an attribute's value or the data holds `text`, which is in lower case, in either case.
pub fn mentions(event: EventRef<'_>, text: &str) -> bool {
    event.attributes().any(|(_, value)| value.to_string().to_lowercase().contains(text))
        || String::from_utf8_lossy(event.data().bytes()).to_lowercase().contains(text)
}

/// What a letter must hold.
pub(super) struct Wanted {
    /// In lower case.
    text: Option<String>,
    headline: Option<String>,
}

impl Wanted {
    /// `None` if every letter would match.
    pub fn of(search: Option<String>, headline: Option<String>) -> Option<Wanted> {
        (search.is_some() || headline.is_some()).then(|| Wanted { text: search.map(|it| it.to_lowercase()), headline })
    }

    fn matches(&self, letter: &LetterRecord) -> bool {
        self.headline.as_deref().is_none_or(|wanted| wanted == headline(&letter.reason))
            && self
                .text
                .as_deref()
                .is_none_or(|text| letter.reason.to_lowercase().contains(text) || mentions(letter.event.view(), text))
    }
}

/// So few are read whatever time that takes.
const UNTIMED_LETTERS: u64 = 2_048;

fn count(records: &RangeSet) -> u64 {
    records.ranges().map(|range| range.end - range.start).sum()
}

/// Some dead letters of one subscription, as the cursor groups have just named them.
pub(super) struct Search<'a> {
    parts: &'a Parts,
    target: &'a Target,
    records: RangeSet,
}

impl<'a> Search<'a> {
    /// Those of `selection`, at the cursors of the numbers `among` if any are given, whose records are within `sequences`.
    pub async fn of(
        parts: &'a Parts,
        target: &'a Target,
        (selection, among): (Selection, Option<BTreeSet<PartitionId>>),
        sequences: Range<u64>,
    ) -> Result<Search<'a>, Problem> {
        let (query, groups) =
            (ListRecords(target.id, selection, among), parts.groups.of_subscription(target.id).into_keys());
        let mut records = RangeSet::default();
        for found in try_join_all(groups.map(|group| parts.groups.ask(group, query.clone()))).await? {
            let clipped = found.ranges().map(|range| range.start.max(sequences.start)..range.end.min(sequences.end));
            clipped.filter(|range| !range.is_empty()).for_each(|range| records.insert(range));
        }
        Ok(Search { parts, target, records })
    }

    /// The first `most` that match, and the last that was looked at if there may be more.
    pub async fn find(
        &self,
        wanted: &Wanted,
        newest_first: bool,
        most: usize,
    ) -> Result<(Vec<Offset>, Option<Offset>), Problem> {
        let mut found = Vec::new();
        let visit = |record: Offset, _: String, _: u64| {
            found.push(record);
            if found.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let stopped_at = self.read((Some(wanted), newest_first), (LOOK_TIME, LOOK_BYTES), visit).await?;
        Ok((found, stopped_at))
    }

    pub async fn reasons(&self, wanted: Option<Wanted>) -> Result<DeadLetterReasons, Problem> {
        let (mut tallies, mut matched) = (BTreeMap::<String, (u64, u64)>::new(), 0);
        let visit = |_: Offset, reason: String, time_ms: u64| {
            matched += 1;
            if tallies.len() < COUNTED_REASONS || tallies.contains_key(&reason) {
                let (count, last_ms) = tallies.entry(reason).or_default();
                (*count, *last_ms) = (*count + 1, time_ms.max(*last_ms));
            }
            ControlFlow::Continue(())
        };
        let from_sequence =
            self.read((wanted.as_ref(), true), (LOOK_TIME, LOOK_BYTES), visit).await?.map_or(0, |record| record.0);
        let mut tallies = Vec::from_iter(tallies);
        tallies.sort_by_key(|(_, tally)| std::cmp::Reverse(*tally));
        let listed = tallies.into_iter().take(LISTED_REASONS);
        Ok(DeadLetterReasons {
            total: count(&self.records),
            read: self.records.within(from_sequence..u64::MAX).map(|(range, _)| range.end - range.start).sum(),
            from_sequence,
            until_sequence: self.records.ranges().next_back().map_or(0, |last| last.end),
            matched,
            reasons: listed
                .map(|(reason, (count, last_ms))| ReasonCount { reason, count, last_time: format_rfc3339(last_ms) })
                .collect(),
        })
    }

    /// The records of all that match, unless they are more than `at_most`.
    pub async fn select(self, wanted: Option<Wanted>, at_most: Option<u64>) -> Result<RangeSet, Problem> {
        let mut matching = RangeSet::default();
        if let Some(wanted) = wanted {
            let visit = |Offset(record): Offset, _: String, _: u64| {
                matching.insert(record..record + 1);
                ControlFlow::Continue(())
            };
            if self.read((Some(&wanted), false), (SELECTION_TIME, usize::MAX), visit).await?.is_some() {
                let detail = "too many dead letters to search at once; give from_sequence and until_sequence";
                return Err(Problem::new(Code::TooLarge, detail));
            }
        } else {
            matching = self.records;
        }
        match (count(&matching), at_most) {
            (found, Some(most)) if found > most => {
                let detail = format!("{found} dead letters match, and at_most is {most}; none was taken");
                Err(Problem::new(Code::Conflict, detail))
            }
            _ => Ok(matching),
        }
    }

    /// Gives `visit` each letter that matches, with its headline and time. If it or the limits end that early, the
    /// answer is the last record that was looked at.
    async fn read(
        &self,
        (wanted, newest_first): (Option<&Wanted>, bool),
        (time, most_bytes): (Duration, usize),
        mut visit: impl FnMut(Offset, String, u64) -> ControlFlow<()>,
    ) -> Result<Option<Offset>, Problem> {
        let (runtime, mut records) = (&self.parts.core.runtime, self.records.ranges().flatten().map(Offset));
        let (give_up_at, mut step, mut bytes, mut last) = (runtime.now() + time, STEP_LETTERS.start, 0, None);
        let is_timed = count(&self.records) > UNTIMED_LETTERS;
        loop {
            let mut places: Vec<Offset> =
                (0..step).map_while(|_| if newest_first { records.next_back() } else { records.next() }).collect();
            if places.is_empty() {
                return Ok(None);
            }
            if last.is_some() && (bytes >= most_bytes || is_timed && runtime.now() >= give_up_at) {
                return Ok(last);
            }
            last = places.last().copied();
            // The log is read forwards.
            places.sort_unstable();
            let (mut unread, mut found, before) = (&places[..], Vec::new(), bytes);
            while !unread.is_empty() {
                let letters = read_letters(self.parts, self.target.id, unread.iter().copied(), STEP_BYTES).await?;
                for (&record, letter) in unread.iter().zip(&letters).filter_map(|(at, it)| Some((at, it.as_ref()?))) {
                    bytes += letter.event.bytes().len() + letter.reason.len();
                    if wanted.is_none_or(|wanted| wanted.matches(letter)) {
                        found.push((record, headline(&letter.reason).to_owned(), letter.time_ms));
                    }
                }
                unread = &unread[letters.len()..];
                runtime.yield_now().await;
            }
            if newest_first {
                found.reverse();
            }
            for (record, headline, time_ms) in found {
                if visit(record, headline, time_ms).is_break() {
                    return Ok(Some(record));
                }
            }
            step = (places.len() * STEP_BYTES / (bytes - before).max(1)).clamp(1, STEP_LETTERS.end.min(4 * step));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::headline;

    #[test]
    fn headline_is_the_line_that_names_the_error() {
        assert_eq!(headline("\nIOException: closed\n\tat Main.run(Main.java:7)"), "IOException: closed");
        assert_eq!(
            headline("Traceback (most recent call last):\n  File \"a.py\"\nKeyError: 'sku'\n"),
            "KeyError: 'sku'"
        );
        assert_eq!(headline(""), "");
    }
}
