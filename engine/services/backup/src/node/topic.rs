//! The first and the last step of the restore of one topic, whose logs and subscriptions get new ids.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::json;
use weirline_broker::service::{check_name, cursors};
use weirline_broker::{Broker, Code, Context, Problem};
use weirline_control::{
    Command, Refusal, SavedTopic, State, TopicOutline, TopicRestore, TopicRestoreStep as Step, format1,
};
use weirline_record::TopicId;

use super::saved;
use crate::{GroupId, Renumbering};

pub(super) async fn begin(
    broker: &Broker,
    context: &Context,
    snapshot: Bytes,
    (wanted, name): (&str, &str),
) -> Result<Renumbering, Problem> {
    check_name("topic", name)?;
    let ((snapshot, saved), tenant) = (saved::open(broker, snapshot).await?, context.tenant_name());
    let found = saved.tenants.named(tenant).and_then(|tenant| saved.topics.named(tenant.id, wanted));
    let source = found.map(|topic| topic.id).ok_or_else(|| missing(&saved, tenant, wanted))?;
    if saved.agents.get(source).is_some() {
        let cause = format!("topic {wanted:?} holds an agent's tasks, which only a whole restore brings back");
        return Err(Refusal::CannotRestore(cause).into());
    }
    if saved.restores_alone(source) {
        let cause = format!("topic {wanted:?} was itself being restored when this backup was taken");
        return Err(Refusal::CannotRestore(cause).into());
    }
    saved::check_topology(SavedTopic::subscriptions_of(&saved, source), broker.control().topology())?;
    broker.control().catch_up().await?;
    let topics = saved::place(SavedTopic::logs_of(&saved, source).collect(), &broker.control().state());
    let outline = TopicOutline {
        backup: snapshot.outline.id,
        tenant: context.tenant(),
        name: name.to_owned(),
        topics,
        subscriptions: SavedTopic::subscriptions_of(&saved, source).map(|subscription| subscription.id).collect(),
        last_subscriber: saved.delivery.last_id(),
    };
    broker.control().propose(Command::RestoreTopic(Step::Begin(Box::new(outline)))).await?;
    let state = broker.control().state();
    let topic = state.topics.named(context.tenant(), name).ok_or(Refusal::Outdated)?.id;
    let TopicRestore { logs, subscriptions, .. } = state.topic_restores.get(&topic).ok_or(Refusal::Outdated)?;
    Ok(Renumbering { source, topic, logs: logs.clone(), subscriptions: subscriptions.len() as u64 })
}

fn missing(saved: &State, tenant: &str, name: &str) -> Problem {
    let other = saved.tenants.all().find(|tenant| saved.topics.named(tenant.id, name).is_some());
    let advice = other.map_or_else(String::new, |it| format!("; tenant {:?} has one, so give --tenant", it.name));
    Problem::new(Code::NotFound, format!("the backup has no topic {name:?} in tenant {tenant:?}{advice}"))
}

pub(super) async fn finish(broker: &Broker, context: &Context, snapshot: Bytes, topic: TopicId) -> Result<(), Problem> {
    let (snapshot, saved) = saved::open(broker, snapshot).await?;
    let outline = snapshot.outline;
    broker.control().catch_up().await?;
    let name = broker.control().state().topics.get(topic).ok_or(Refusal::NoSuchTopic)?.name.clone();
    let Some(restore) = broker.control().state().topic_restores.get(&topic).cloned() else { return Ok(()) };
    if restore.backup != outline.id {
        return Err(Refusal::CannotRestore("no restore of this backup has begun".into()).into());
    }
    let moved = |group: GroupId| Some(GroupId { topic: *restore.logs.get(&group.topic)?, ..group });
    let ends = outline.partitions().filter_map(|(group, _, copy)| Some((moved(group)?, copy.offsets.end)));
    saved::check_ends(broker, ends).await?;

    let mut copies: Vec<_> = snapshot.cursors.into_values().collect();
    if let Some(migration) = format1::migration(&saved) {
        copies.extend(migration.seeds.into_values());
        if let Some(shared) = moved(format1::SHARED_LETTER_LOG) {
            let logs = migration.logs.into_iter().filter_map(|(log, letters)| Some((moved(log)?, letters))).collect();
            broker.logs().migrate(format1::Migration { seeds: BTreeMap::new(), logs }, shared).await?;
        }
    }
    let seeds = regroup(&broker.control().state(), (topic, &restore), copies)?;
    super::cursors::seed(broker, seeds).await?;

    let staged = |at, part| Command::RestoreTopic(Step::Stage { topic, at, part });
    let rest = saved::stage(broker, SavedTopic::encode(&saved, restore.source), staged).await?;
    let source = saved.topics.get(restore.source).map(|topic| topic.name.clone());
    let origin = json!({"backup": format!("{:016x}", outline.id), "topic": source, "taken_ms": outline.taken_ms});
    let record = broker.access().audit.record_of(context, "topic.restored", &name, origin);
    let own = outline.partitions().filter(|(group, ..)| group.topic == restore.source);
    let ends = own.map(|(.., copy)| copy.offsets.end).collect();
    let step = Step::Finish { topic, saved: rest, epoch: saved::new_epoch(broker), ends };
    broker.control().propose(Command::RestoreTopic(step).audited(record)).await.map(drop)
}

/// The cursors of the restored subscriptions, by the groups that their partitions have here.
fn regroup(
    here: &State,
    (topic, restore): (TopicId, &TopicRestore),
    copies: Vec<cursors::State>,
) -> Result<BTreeMap<GroupId, cursors::State>, Problem> {
    let mut seeds: BTreeMap<GroupId, cursors::State> = BTreeMap::new();
    for (id, saved) in copies.into_iter().flat_map(|copy| copy.subscriptions) {
        let Some(&id) = restore.subscriptions.get(&id) else { continue };
        let mut tally = Some(saved.tally);
        for ((subscriber, partition), cursor) in saved.cursors {
            let group = here.topics.cursor_group_of(GroupId { topic, partition }).ok_or(Refusal::Outdated)?;
            let seed = seeds.entry(group).or_default().subscriptions.entry(id).or_default();
            seed.tally.add(tally.take().unwrap_or_default());
            seed.cursors.insert((subscriber, partition), cursor);
        }
    }
    Ok(seeds)
}
