//! One page of a subscription's dead letters: the cursor groups say which, and the log has them.

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_access::{Action, Context};
use weirline_core::Problem;
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::SubscriberKey;
use weirline_record::time::format_rfc3339;
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId};

use super::{LetterRecord, read_letters};
use crate::parts::Parts;
use crate::{DeadLetter, DeadLetterPage, DeadLetterQuery};

const DEFAULT_PAGE_LETTERS: u32 = 100;
/// A page that is asked to be longer is cut to these.
const PAGE_LETTERS: u32 = 1_000;
const PAGE_BYTES: usize = 8 << 20;

/// Where a dead letter stands in the order of a listing.
type Place = (SubscriberId, PartitionId, Offset);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListLetters {
    subscription: SubscriptionId,
    subscriber: Option<SubscriberId>,
    after: Option<Place>,
    most: usize,
}

impl Query for ListLetters {
    const NAME: &'static str = "delivery.letters";
    /// With the offset of each one's record.
    type Answer = Vec<(Place, Offset)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let ListLetters { subscription, subscriber: only, after, most } = self;
        let Some(found) = reading.cursors.subscriptions.get(&subscription) else { return Vec::new() };
        let is_wanted = |subscriber| {
            let exists = reading.control.delivery.subscriber(SubscriberKey { subscription, subscriber }).is_some();
            exists && only.is_none_or(|id| id == subscriber)
        };
        let cursors = found.cursors.range(after.map_or((SubscriberId(0), PartitionId(0)), |at| (at.0, at.1))..);
        let letters = cursors.filter(|((subscriber, _), _)| is_wanted(*subscriber)).flat_map(|(&cursor_at, cursor)| {
            let from = after.filter(|at| (at.0, at.1) == cursor_at).map_or(0, |at| at.2.0.saturating_add(1));
            let letters = cursor.letters.runs(from..u64::MAX).flat_map(|(run, first)| run.zip(first.0..));
            letters.map(move |(offset, stored_at)| ((cursor_at.0, cursor_at.1, Offset(offset)), Offset(stored_at)))
        });
        letters.take(most).collect()
    }
}

pub(super) async fn page(
    parts: &Parts,
    context: &Context,
    (topic, name): (&str, &str),
    query: DeadLetterQuery,
) -> Result<DeadLetterPage, Problem> {
    let max = query.max.unwrap_or(DEFAULT_PAGE_LETTERS).min(PAGE_LETTERS) as usize;
    if max == 0 {
        return Err(Problem::invalid("max must be at least 1"));
    }
    let after = query.after.as_deref().map(parse_place).transpose()?;
    let target = parts.target(context, topic, name, Action::Consume).await?;
    let subscriber = parts.chosen_subscriber(&target, query.subscriber.as_deref()).await?;
    parts.core.control.catch_up().await?;
    let list =
        |group| parts.groups.ask(group, ListLetters { subscription: target.id, subscriber, after, most: max + 1 });
    let mut pointers = try_join_all(parts.groups.of_topic(target.topic.id).into_keys().map(list)).await?.concat();
    pointers.sort_unstable();
    let records = read_letters(parts, target.id, pointers.iter().take(max).map(|&(_, at)| at), PAGE_BYTES).await?;
    let next = (records.len() < pointers.len()).then(|| {
        let (subscriber, partition, offset) = pointers[records.len() - 1].0;
        format!("{subscriber}.{partition}.{offset}")
    });
    let state = parts.core.view.state();
    // A record is missing only if its letter was purged meanwhile, or given up in a repair.
    let letters = records.into_iter().flatten().filter_map(|record| {
        let LetterRecord { subscriber, partition, offset, attempts, reason, time_ms, event } = record;
        let subscriber = state.delivery.subscriber(SubscriberKey { subscription: target.id, subscriber })?.name.clone();
        let (reason, time) = (reason.to_string(), format_rfc3339(time_ms));
        Some(DeadLetter { partition, offset, attempts, reason, subscriber, time, event })
    });
    Ok(DeadLetterPage { dead_letters: letters.collect(), next })
}

fn parse_place(text: &str) -> Result<Place, Problem> {
    let parse = || {
        let (subscriber, rest) = text.split_once('.')?;
        let (partition, offset) = rest.split_once('.')?;
        Some((
            SubscriberId(subscriber.parse().ok()?),
            PartitionId(partition.parse().ok()?),
            Offset(offset.parse().ok()?),
        ))
    };
    parse().ok_or_else(|| Problem::invalid("after must be the \"next\" of an earlier page"))
}
