//! The subscription that keeps a topic's events at the source until the mirror has them. Its cursors are the mirror's ends.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use serde_json::json;
use weirline_broker::service::cursors::{self, CursorId, CursorWrite, Lane, SubscriberKey};
use weirline_broker::service::{GroupId, Retry, check_name};
use weirline_broker::{Code, Problem};
use weirline_control::delivery::{self, Role, SHARED};
use weirline_control::links::{HOLD_PREFIX, LinkCommand};
use weirline_control::{Command, Topic};
use weirline_record::{Offset, PartitionId, SubscriptionId, TopicId};

use super::Caller;

/// What this channel has last written to each.
pub(super) type Written = RefCell<BTreeMap<TopicId, (SubscriptionId, Vec<Offset>)>>;

pub(super) async fn make(caller: &Caller<'_>, topic: &Topic, name: &str) -> Result<(), Problem> {
    check_name("subscription", name)?;
    // A token that may only read must not take the name of anybody's subscription.
    if !name.starts_with(HOLD_PREFIX) {
        return Err(Problem::invalid(format!("the name of a link's subscription must start with {HOLD_PREFIX:?}")));
    }
    let (audit, subject) = (&caller.broker.access().audit, format!("{}/{name}", topic.name));
    let record = audit.record_of(caller.context, "subscription.created", &subject, json!({"link": true}));
    let command = Command::Link(LinkCommand::Hold { topic: topic.id, name: name.to_owned() });
    caller.broker.control().propose(command.audited(record)).await.map(drop)
}

pub(super) async fn release(caller: &Caller<'_>, id: SubscriptionId, subject: &str) -> Result<(), Problem> {
    let audit = &caller.broker.access().audit;
    let record = audit.record_of(caller.context, "subscription.deleted", subject, json!({"link": true}));
    let command = Command::Delivery(delivery::Command::DeleteSubscription(id));
    caller.broker.control().propose_with(command.audited(record), Retry::Always).await.map(drop)
}

/// Puts the cursors at `ends`, and those of further partitions at their start.
pub(super) async fn advance(caller: &Caller<'_>, topic: TopicId, name: &str, ends: Vec<Offset>) -> Result<(), Problem> {
    let found = caller.broker.control().state().delivery.named(topic, name).map(|found| (found.id, found.role));
    let Some((subscription, Role::Hold)) = found else {
        return Err(Problem::new(Code::NotFound, format!("the subscription {name:?} has just been deleted")));
    };
    let wanted = (subscription, ends);
    if caller.holds.borrow().get(&topic) == Some(&wanted) {
        return Ok(());
    }
    let of_group = |(group, partitions)| advance_in(caller, topic, &wanted, group, partitions);
    let ahead = try_join_all(caller.broker.cursor_groups().of_topic(topic).into_iter().map(of_group)).await?.concat();
    // The mirror has been deleted, or restored from a backup.
    if !ahead.is_empty() {
        let seek =
            delivery::Command::Seek { subscription, subscriber: None, offsets: ahead, exact: false, not_before_ms: 0 };
        caller.broker.control().propose(Command::Delivery(seek)).await?;
    }
    caller.holds.borrow_mut().insert(topic, wanted);
    Ok(())
}

/// Gives the cursors that are beyond their ends, each with where it should be.
async fn advance_in(
    caller: &Caller<'_>,
    topic: TopicId,
    (subscription, ends): &(SubscriptionId, Vec<Offset>),
    group: GroupId,
    partitions: Vec<PartitionId>,
) -> Result<Vec<(PartitionId, Offset)>, Problem> {
    let (control, groups) = (caller.broker.control(), caller.broker.cursor_groups());
    let key = SubscriberKey { subscription: *subscription, subscriber: SHARED };
    let tenure = |partition| {
        let id = CursorId { key, partition };
        Some((id, control.state().delivery.assignment(id)?.tenure))
    };
    let tenures: Vec<_> = partitions.into_iter().filter_map(tenure).collect();
    let (mut writes, mut ahead) = (Vec::new(), Vec::new());
    for (&(id, tenure), cursor) in tenures.iter().zip(groups.open(group, tenures.clone()).await?) {
        let floor = cursor.ok_or_else(|| Problem::unavailable("the link's subscription has just been moved"))?.floor();
        let start = control.state().topics.partition(GroupId { topic, partition: id.partition }).map(|it| it.floor);
        let end = ends.get(id.partition.0 as usize).copied().max(start).unwrap_or_default();
        if floor > end {
            ahead.push((id.partition, end));
        } else if floor < end {
            let settled = Vec::from_iter(Some(floor.0..end.0));
            writes.push(CursorWrite { settled, ..CursorWrite::new(id, tenure.epoch, Lane::Log) });
        }
    }
    if !writes.is_empty() {
        groups.commit(group, cursors::Command::Write(writes)).await?;
    }
    Ok(ahead)
}
