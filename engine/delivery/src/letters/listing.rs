//! Listing and finding a subscription's dead letters: the cursor groups say which, and the log has them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use futures_util::future::try_join_all;
use weirline_access::{Action, Context};
use weirline_control::delivery::SHARED;
use weirline_core::{Code, Problem};
use weirline_cursors::{Selection, SubscriberKey};
use weirline_record::time::format_rfc3339;
use weirline_record::{Offset, PartitionId, SubscriberId};

use super::log::log_of;
use super::pointers::{Choice, ListLetters, Place, Pointer};
use super::search::{Search, Wanted};
use super::{LetterRecord, read_letters};
use crate::parts::{Parts, Target, number_in};
use crate::{DeadLetter, DeadLetterOrder, DeadLetterPage, DeadLetterQuery, DeadLetterReasons};

const DEFAULT_PAGE_LETTERS: u32 = 100;
/// A page that is asked to be longer is cut to these.
const PAGE_LETTERS: u32 = 1_000;
const PAGE_BYTES: usize = 8 << 20;

/// Where a letter stands in a listing. The last of a page is its `next`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Place(Place),
    /// Records are appended as their letters are made.
    Newest(Reverse<Offset>),
    Oldest(Offset),
}

impl Rank {
    fn of(pointer: &Pointer, order: DeadLetterOrder) -> Rank {
        match order {
            DeadLetterOrder::Offset => Rank::Place(pointer.place),
            DeadLetterOrder::Newest => Rank::Newest(Reverse(pointer.record)),
            DeadLetterOrder::Oldest => Rank::Oldest(pointer.record),
        }
    }

    fn text(self) -> String {
        match self {
            Rank::Place((subscriber, partition, offset)) => format!("{subscriber}.{partition}.{offset}"),
            Rank::Newest(Reverse(record)) | Rank::Oldest(record) => record.to_string(),
        }
    }

    fn parse(text: &str, order: DeadLetterOrder) -> Option<Rank> {
        let numbers: Vec<u64> = text.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        match (order, &numbers[..]) {
            (DeadLetterOrder::Offset, &[subscriber, partition, offset]) => {
                Some(Rank::Place((SubscriberId(subscriber), PartitionId(partition.try_into().ok()?), Offset(offset))))
            }
            (DeadLetterOrder::Newest, &[record]) => Some(Rank::Newest(Reverse(Offset(record)))),
            (DeadLetterOrder::Oldest, &[record]) => Some(Rank::Oldest(Offset(record))),
            _ => None,
        }
    }
}

/// The dead letters of one subscription, or of one of its subscribers.
struct Listing<'a> {
    parts: &'a Parts,
    target: Target,
    subscriber: Option<SubscriberId>,
}

impl<'a> Listing<'a> {
    async fn open(
        parts: &'a Parts,
        context: &Context,
        (topic, name): (&str, &str),
        subscriber: Option<&str>,
    ) -> Result<Listing<'a>, Problem> {
        let target = parts.target(context, topic, name, Action::Consume).await?;
        let subscriber = parts.chosen_subscriber(&target, subscriber).await?;
        parts.core.control.catch_up().await?;
        Ok(Listing { parts, target, subscriber })
    }

    /// In no order.
    async fn pointers(&self, choice: Choice) -> Result<Vec<Pointer>, Problem> {
        let query = ListLetters { subscription: self.target.id, subscriber: self.subscriber, choice };
        let groups = self.parts.groups.of_subscription(self.target.id).into_keys();
        Ok(try_join_all(groups.map(|group| self.parts.groups.ask(group, query.clone()))).await?.concat())
    }

    /// Gives `keep` the letters whose event has this id, some at a time. The log's index knows their records, and also
    /// those of letters that have been purged or replayed.
    async fn find(&self, id: &str, mut keep: impl FnMut(Vec<Pointer>)) -> Result<(), Problem> {
        let (runtime, limit) = (&self.parts.core.runtime, self.parts.core.settings.timing.request_timeout());
        let Some(log) = log_of(self.parts, self.target.id) else { return Ok(()) };
        let (mut next, give_up_at) = (Some(Offset(0)), runtime.now() + limit);
        while let Some(from) = next {
            if runtime.now() >= give_up_at {
                return Err(Problem::unavailable("too many dead letters have this id; list them without it"));
            }
            let located = self.parts.partitions.flows.locate(log, id, from).await?;
            if !located.offsets.is_empty() {
                keep(self.pointers(Choice::Records(BTreeSet::from_iter(located.offsets))).await?);
            }
            next = located.next;
        }
        Ok(())
    }

    /// One for each of the first records, as many as fit a page. A letter is missing only if it was purged meanwhile, or
    /// given up in a repair.
    async fn read(&self, places: &[Offset]) -> Result<Vec<Option<DeadLetter>>, Problem> {
        let subscription = self.target.id;
        let records = read_letters(self.parts, subscription, places.iter().copied(), PAGE_BYTES).await?;
        // The subscriber and the cursor that a record names may be another cluster's, if a link has brought it.
        let mut owners = BTreeMap::new();
        let is_plain = !self.target.mode.is_sticky() && !self.target.is_wildcard;
        if !is_plain {
            let pointers = self.pointers(Choice::Records(places.iter().take(records.len()).copied().collect())).await?;
            owners.extend(pointers.into_iter().map(|pointer| (pointer.record.0, (pointer.place.0, pointer.place.1))));
        }
        let state = self.parts.core.view.state();
        let letter = |Offset(sequence), LetterRecord { partition, offset, attempts, reason, time_ms, event, .. }| {
            let (subscriber, partition) = if is_plain { (SHARED, partition) } else { *owners.get(&sequence)? };
            let subscriber = state.delivery.subscriber(SubscriberKey { subscription, subscriber })?.name.clone();
            let (reason, time) = (reason.to_string(), format_rfc3339(time_ms));
            let log = state.delivery.subscription(subscription)?.log(partition)?;
            let topic = state.topics.get(log.topic).filter(|_| self.target.is_wildcard).map(|topic| topic.name.clone());
            Some(DeadLetter {
                sequence,
                topic,
                partition: log.partition,
                offset,
                attempts,
                reason,
                subscriber,
                time,
                event,
            })
        };
        Ok(places.iter().zip(records).map(|(&place, record)| letter(place, record?)).collect())
    }

    async fn search(&self, sequences: Range<u64>) -> Result<Search<'_>, Problem> {
        let selection = Selection { subscriber: self.subscriber, ..Selection::default() };
        Search::of(self.parts, &self.target, (selection, None), sequences).await
    }

    /// A page of those that match, in the order of their records.
    async fn matching(
        &self,
        wanted: &Wanted,
        (newest_first, after): (bool, Option<Rank>),
        max: usize,
    ) -> Result<DeadLetterPage, Problem> {
        let sequences = match after {
            Some(Rank::Newest(Reverse(Offset(before)))) => 0..before,
            Some(Rank::Oldest(Offset(last))) => last.saturating_add(1)..u64::MAX,
            Some(Rank::Place(_)) | None => 0..u64::MAX,
        };
        // One more than a page tells whether there is a next.
        let (found, stopped_at) = self.search(sequences).await?.find(wanted, newest_first, max + 1).await?;
        let letters = self.read(&found[..max.min(found.len())]).await?;
        let last = if letters.len() < found.len() { Some(found[letters.len() - 1]) } else { stopped_at };
        Ok(DeadLetterPage {
            dead_letters: letters.into_iter().flatten().collect(),
            next: last.map(|it| it.to_string()),
        })
    }
}

pub(super) async fn page(
    parts: &Parts,
    context: &Context,
    subscription: (&str, &str),
    DeadLetterQuery { subscriber, event_id, search, reason, order, after, max }: DeadLetterQuery,
) -> Result<DeadLetterPage, Problem> {
    let max = max.unwrap_or(DEFAULT_PAGE_LETTERS).min(PAGE_LETTERS) as usize;
    if max == 0 {
        return Err(Problem::invalid("max must be at least 1"));
    }
    let misplaced = || Problem::invalid("after must be the \"next\" of an earlier page in the same order");
    let after = after.map(|text| Rank::parse(&text, order).ok_or_else(misplaced)).transpose()?;
    let listing = Listing::open(parts, context, subscription, subscriber.as_deref()).await?;
    if let Some(wanted) = Wanted::of(search, reason) {
        if event_id.is_some() || order == DeadLetterOrder::Offset {
            return Err(Problem::invalid("search and reason need the order \"newest\" or \"oldest\", and no event_id"));
        }
        return listing.matching(&wanted, (order == DeadLetterOrder::Newest, after), max).await;
    }

    // One more than a page tells whether there is a next.
    let (mut pointers, most) = (Vec::<Pointer>::new(), max + 1);
    let mut keep = |found: Vec<Pointer>| {
        pointers.extend(found.into_iter().filter(|pointer| Some(Rank::of(pointer, order)) > after));
        pointers.sort_unstable_by_key(|pointer| Rank::of(pointer, order));
        pointers.truncate(most);
    };
    let choice = match (after, order) {
        (Some(Rank::Place(place)), _) => Choice::First { after: Some(place), most },
        (Some(Rank::Newest(Reverse(before))), _) => Choice::Newest { before, most },
        (Some(Rank::Oldest(Offset(last))), _) => Choice::Oldest { from: Offset(last.saturating_add(1)), most },
        (None, DeadLetterOrder::Oldest) => Choice::Oldest { from: Offset(0), most },
        (None, DeadLetterOrder::Offset) => Choice::First { after: None, most },
        (None, DeadLetterOrder::Newest) => Choice::Newest { before: Offset(u64::MAX), most },
    };
    match event_id {
        Some(id) => listing.find(&id, keep).await?,
        None => keep(listing.pointers(choice).await?),
    }
    let letters = listing.read(&records_of(&pointers[..max.min(pointers.len())])).await?;
    let next = (letters.len() < pointers.len()).then(|| Rank::of(&pointers[letters.len() - 1], order).text());
    Ok(DeadLetterPage { dead_letters: letters.into_iter().flatten().collect(), next })
}

fn records_of(pointers: &[Pointer]) -> Vec<Offset> {
    pointers.iter().map(|pointer| pointer.record).collect()
}

pub(super) async fn reasons(
    parts: &Parts,
    context: &Context,
    subscription: (&str, &str),
    subscriber: Option<&str>,
    search: Option<String>,
) -> Result<DeadLetterReasons, Problem> {
    let listing = Listing::open(parts, context, subscription, subscriber).await?;
    let letters = listing.search(0..u64::MAX).await?;
    letters.reasons(Wanted::of(search, None)).await
}

pub(super) async fn one(
    parts: &Parts,
    context: &Context,
    subscription: (&str, &str),
    subscriber: Option<&str>,
    (topic, partition, offset): (Option<&str>, PartitionId, Offset),
) -> Result<DeadLetter, Problem> {
    let listing = Listing::open(parts, context, subscription, subscriber).await?;
    if listing.subscriber.is_none() && listing.target.mode.is_sticky() {
        return Err(Problem::invalid("each subscriber has dead letters of its own; give subscriber"));
    }
    let missing = || format!("there is no dead letter at offset {offset} of partition {partition}");
    let logs = parts.logs_of_one_topic(&listing.target, topic).await?;
    let number = number_in(&logs, partition).map_err(|_| Problem::new(Code::NotFound, missing()))?;
    let pointers = listing.pointers(Choice::At((listing.subscriber.unwrap_or(SHARED), number, offset))).await?;
    listing.read(&records_of(&pointers)).await?.pop().flatten().ok_or_else(|| Problem::new(Code::NotFound, missing()))
}
