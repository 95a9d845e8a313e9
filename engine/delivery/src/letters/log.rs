//! Appending to a subscription's dead-letter log, and reading its records.

use std::collections::BTreeMap;

use weirline_control::delivery::Refusal;
use weirline_control::{Command, Outcome};
use weirline_core::{Problem, Retry, unexpected};
use weirline_record::{BatchBuilder, Offset, PartitionId, ProducerId, SharedEvent, SubscriptionId};
use weirline_replica::GroupId;

use super::LetterRecord;
use crate::pages::read_existing;
use crate::parts::{Parts, refused};

const READ_BYTES: usize = 64 << 10;

pub(super) fn log_of(parts: &Parts, subscription: SubscriptionId) -> Option<GroupId> {
    let topic = parts.core.view.state().delivery.subscription(subscription)?.letter_log?;
    Some(GroupId { topic, partition: PartitionId(0) })
}

/// Gives the place of the first record, once all are durable. The log is made if these are its first.
pub(crate) async fn append_letters(
    parts: &Parts,
    subscription: SubscriptionId,
    records: &[LetterRecord],
) -> Result<Offset, Problem> {
    let log = match log_of(parts, subscription) {
        Some(log) => log,
        None => match parts.core.control.propose_with(Command::OpenLetterLog(subscription), Retry::Always).await? {
            Outcome::Topic { topic, .. } => GroupId { topic, partition: PartitionId(0) },
            Outcome::Delivery(outcome) => return refused(outcome),
            _ => return unexpected(),
        },
    };
    let mut batch = BatchBuilder::new();
    for record in records {
        batch.push(record.encode()?.view());
    }
    Ok(parts.partitions.writer.append(log, batch.finish(ProducerId(0), 0)).await?.offset)
}

/// The records at these places, or as many of the first as make up `max_bytes`. `None` stands for one that is no longer
/// there.
pub(crate) async fn read_letters(
    parts: &Parts,
    subscription: SubscriptionId,
    places: impl IntoIterator<Item = Offset>,
    max_bytes: usize,
) -> Result<Vec<Option<LetterRecord>>, Problem> {
    let (mut records, mut bytes, mut at_hand) = (Vec::new(), 0, BTreeMap::<u64, SharedEvent>::new());
    for Offset(place) in places {
        if !at_hand.contains_key(&place) {
            if log_of(parts, subscription).is_none() {
                parts.core.control.catch_up().await?;
            }
            let log = log_of(parts, subscription).ok_or(Refusal::NoSuchSubscription)?;
            let page = read_existing(parts, log, place, READ_BYTES).await?;
            at_hand.clear();
            for piece in page.pieces {
                at_hand.extend((piece.position..).zip(piece.events.open()?.into_shared()));
            }
        }
        let stored = at_hand.get(&place);
        bytes += stored.map_or(0, |stored| stored.view().size());
        records.push(stored.map(|stored| LetterRecord::decode(stored.view())).transpose()?);
        if bytes >= max_bytes {
            break;
        }
    }
    Ok(records)
}
