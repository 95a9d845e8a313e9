//! Listing, replaying and purging dead letters.

use std::ops::Bound;

use weirline_control::delivery::{self as stored, Command, Outcome, Refusal, Selection};
use weirline_record::time::format_rfc3339;
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId};

use super::feed::read_letters;
use super::{DeadLetter, DeadLetterPage, DeadLetterQuery, DeadLetterSelection, PurgeAnswer, ReplayAnswer};
use crate::{Action, Code, Context, Engine, Problem};

const DEFAULT_PAGE_LETTERS: u32 = 100;
/// A page that is asked to be longer is cut to these.
const PAGE_LETTERS: u32 = 1_000;
const PAGE_BYTES: usize = 8 << 20;
const SELECTED_OFFSETS: usize = 10_000;

/// Where a dead letter stands in the order of a listing.
type Place = (SubscriberId, PartitionId, Offset);
type Taking = fn(SubscriptionId, Selection) -> Command;

impl Engine {
    /// One page of dead letters, in the order of subscriber, partition and offset.
    pub async fn dead_letters(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        query: DeadLetterQuery,
    ) -> Result<DeadLetterPage, Problem> {
        let shard = &self.shard;
        let max = query.max.unwrap_or(DEFAULT_PAGE_LETTERS).min(PAGE_LETTERS) as usize;
        if max == 0 {
            return Err(Problem::invalid("max must be at least 1"));
        }
        let after = query.after.as_deref().map(parse_place).transpose()?;
        let target = shard.target(context, topic, name, Action::Consume).await?;
        let subscriber = shard.chosen_subscriber(&target, query.subscriber.as_deref()).await?;
        shard.catch_up().await?;
        let pointers = {
            let state = shard.state();
            let subscription = state.delivery.subscription(target.id).ok_or(Refusal::NoSuchSubscription)?;
            pointers_after(subscription, subscriber, after).take(max + 1).collect::<Vec<_>>()
        };
        let events =
            read_letters(shard, pointers.iter().take(max).map(|(.., letter)| letter.stored_at), PAGE_BYTES).await?;
        let next = (events.len() < pointers.len()).then(|| {
            let (subscriber, partition, offset) = pointers[events.len() - 1].0;
            format!("{subscriber}.{partition}.{offset}")
        });
        // An event is missing only if its letter was purged meanwhile, or given up in a repair.
        let letters =
            pointers.into_iter().zip(events).filter_map(|(((_, partition, offset), subscriber, letter), event)| {
                let (reason, time) = (letter.reason.to_string(), format_rfc3339(letter.time_ms));
                Some(DeadLetter {
                    partition,
                    offset,
                    attempts: letter.attempts,
                    reason,
                    subscriber,
                    time,
                    event: event?,
                })
            });
        Ok(DeadLetterPage { dead_letters: letters.collect(), next })
    }

    /// Delivers dead letters again, from their first attempt, to the subscriber that failed them and no other.
    pub async fn replay_dead_letters(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        selection: DeadLetterSelection,
    ) -> Result<ReplayAnswer, Problem> {
        let replay = ("deadletters.replayed", Command::Replay as Taking);
        Ok(ReplayAnswer { replayed: self.take_letters(context, topic, name, selection, replay).await? })
    }

    pub async fn purge_dead_letters(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        selection: DeadLetterSelection,
    ) -> Result<PurgeAnswer, Problem> {
        let purge = ("deadletters.purged", Command::Purge as Taking);
        Ok(PurgeAnswer { purged: self.take_letters(context, topic, name, selection, purge).await? })
    }

    async fn take_letters(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        DeadLetterSelection { subscriber, partition, offsets }: DeadLetterSelection,
        (action, command): (&str, Taking),
    ) -> Result<u64, Problem> {
        let target = self.shard.target(context, topic, name, Action::Subscribe).await?;
        if offsets.as_ref().is_some_and(|offsets| offsets.len() > SELECTED_OFFSETS) {
            return Err(Problem::new(
                Code::TooLarge,
                format!("a selection can have at most {SELECTED_OFFSETS} offsets"),
            ));
        }
        if let Some(partition) = partition.filter(|partition| partition.0 >= target.topic.partition_count()) {
            return Err(Refusal::NoSuchPartition(partition).into());
        }
        let details = serde_json::json!({"subscriber": subscriber, "partition": partition, "offsets": offsets});
        let subscriber = self.shard.chosen_subscriber(&target, subscriber.as_deref()).await?;
        let record = self.shard.record_of(context, action, &format!("{topic}/{name}"), details);
        let command = command(target.id, Selection { subscriber, partition, offsets });
        match self.shard.propose_audited(command, record).await? {
            Outcome::Count(count) => Ok(count),
            outcome => Err(Problem::from_outcome(outcome)),
        }
    }
}

fn pointers_after(
    subscription: &stored::Subscription,
    only: Option<SubscriberId>,
    after: Option<Place>,
) -> impl Iterator<Item = (Place, Option<String>, stored::DeadLetter)> {
    let subscribers =
        subscription.subscribers.values().filter(move |subscriber| only.is_none_or(|id| id == subscriber.id));
    let cursors = subscribers.flat_map(|subscriber| {
        subscriber.cursors.iter().zip(0..).map(move |(cursor, partition)| (subscriber, PartitionId(partition), cursor))
    });
    let cursors = cursors
        .filter(move |(subscriber, partition, _)| after.is_none_or(|at| (subscriber.id, *partition) >= (at.0, at.1)));
    cursors.flat_map(move |(subscriber, partition, cursor)| {
        let within = after.filter(|at| (subscriber.id, partition) == (at.0, at.1));
        let letters =
            cursor.dead_letters.range((within.map_or(Bound::Unbounded, |at| Bound::Excluded(at.2)), Bound::Unbounded));
        letters
            .map(move |(&offset, letter)| ((subscriber.id, partition, offset), subscriber.name.clone(), letter.clone()))
    })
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
