//! The cursors of a backup, and what they are owed.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::service::{GroupId, cursors};
use weirline_broker::{Broker, Problem};
use weirline_control::{OnFull, State, Topic, TopicKind};
use weirline_record::{Offset, PartitionId};

use crate::ASKED_AT_ONCE;

/// The state of each cursor group, by its partition of the cursors' topic.
pub(crate) type Cursors = BTreeMap<PartitionId, cursors::State>;

pub(crate) async fn take(broker: &Broker) -> Result<Cursors, Problem> {
    let groups: Vec<GroupId> =
        broker.control().state().topics.cursors().into_iter().flat_map(|it| it.groups()).collect();
    let take = async |group: GroupId| Ok((group.partition, cursors::export(broker.cursor_groups(), group).await?));
    stream::iter(groups).map(take).buffered(ASKED_AT_ONCE).try_collect().await
}

/// Puts them into the groups that a restore of `saved` has made.
pub(crate) async fn restore(broker: &Broker, saved: &State, copies: Cursors) -> Result<(), Problem> {
    let Some(topic) = saved.topics.cursors() else { return Ok(()) };
    let seed = |(partition, state)| cursors::seed(broker.cursor_groups(), topic.group(partition), state);
    stream::iter(copies).map(seed).buffered(ASKED_AT_ONCE).try_collect().await
}

/// The first offset of a log that a cursor is owed, unless its topic may drop those.
pub(crate) fn owed_from(control: &State, copies: &Cursors, topic: &Topic, log: GroupId) -> Option<Offset> {
    if let TopicKind::DeadLetters { subscription, .. } = topic.kind {
        let records = copies.values().filter_map(|copy| copy.subscriptions.get(&subscription));
        return records.flat_map(|found| found.letter_records()).map(|records| records.start).min();
    }
    // A group that was made after the others were copied has no cursor yet.
    let (group, none) = (control.topics.partition(log)?.cursor_group?, cursors::State::default());
    let reading = cursors::Reading { control, cursors: copies.get(&group).unwrap_or(&none) };
    let held = reading.cursors_in(log).filter(|(_, subscriber, _)| !subscriber.dormant);
    let floors = held.map(|(id, _, cursor)| reading.first_needed(id, &cursor));
    let needed = floors.chain(control.agents.ledger(log).map(|ledger| ledger.first_needed())).min();
    needed.filter(|_| topic.settings.on_full == OnFull::Reject)
}
