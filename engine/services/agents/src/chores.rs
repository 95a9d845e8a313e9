//! What the store asks of a partition's follower: to fail the tasks of dead letters, to publish push notifications, and
//! to clear away what is old.
//!
//! The store lists what is owed, and it is struck off only once its events are durable. After a crash between the two,
//! the same events are published under the same ids, and the topic's dedup window drops them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join4;
use weirline_broker::Problem;
use weirline_broker::delivery::Doomed;
use weirline_broker::service::GroupId;
use weirline_control::State;
use weirline_control::agents::{Command, Notified, WORKERS};
use weirline_control::delivery::{CursorId, SHARED, SubscriberKey};
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, Limits, Offset, PartitionId, ProducerId, TopicId};

use super::content::{Excerpt, events_at};
use super::events::{ABANDON, Envelope, MESSAGE_PREFIX, Report, SOURCE, task_event};
use super::store::{ROUND, Store};
use super::{Message, TaskState, Update};

/// Each round looks at every task with a push subscription, so rounds are kept apart.
const PAUSE: Duration = Duration::from_millis(10);
const LETTERS_PER_ROUND: usize = 64;
const SUBSCRIPTIONS_PER_ROUND: usize = 256;
const NOTIFICATIONS_PER_SUBSCRIPTION: usize = 8;
/// A batch of notifications is closed once it has reached this.
const BATCH_BYTES: usize = 1 << 20;
const NOTIFICATION: &str = "a2a.notification";

pub(super) async fn run(store: &Store, group: GroupId) {
    while store.is_followed_here(group) {
        let changed = store.changed.listen();
        let done = join4(abandon(store, group), notify(store, group), close(store, group), expire(store, group)).await;
        for problem in <[_; 4]>::from(done).into_iter().filter_map(Result::err) {
            tracing::debug!(%problem, "upkeep of the task store failed, and will be tried again");
        }
        store.broker.runtime().sleep(PAUSE).await;
        store.broker.runtime().timeout(ROUND, changed).await;
    }
}

/// What the store is to be told before events become dead letters, if they are a worker's.
pub(super) fn forewarning(
    state: &State,
    Doomed { cursor, epoch, reasons }: Doomed,
) -> Option<weirline_control::Command> {
    let workers = state.delivery.subscription(cursor.key.subscription).filter(|found| found.name == WORKERS)?;
    state.agents.get(workers.topic)?;
    Some(weirline_control::Command::Agent(workers.topic, Command::DeadLettered { cursor, epoch, reasons }))
}

/// Puts each dead letter's failure into the log, where it is ordered against what a slow worker may still report.
async fn abandon(store: &Store, group: GroupId) -> Result<(), Problem> {
    let (offsets, reasons): (Vec<_>, Vec<_>) = {
        let state = store.state();
        let buried = state.agents.ledger(group).into_iter().flat_map(|ledger| &ledger.buried);
        buried.take(LETTERS_PER_ROUND).map(|(&offset, reason)| (offset, reason.clone())).unzip()
    };
    if offsets.is_empty() {
        return Ok(());
    }
    let (messages, mut batch) = (events_at(&store.broker, group, &offsets).await?, BatchBuilder::new());
    for (offset, reason) in offsets.iter().zip(reasons) {
        let failure = messages.get(offset).and_then(|message| failure_of(store, message, &reason));
        failure.inspect(|failure| batch.push(failure.view()));
    }
    if !batch.is_empty() {
        store.broker.logs().append(group, batch.finish(ProducerId(0), 0)).await?;
    }
    store.keep_books(group.topic, Command::Abandoned(group.partition, offsets)).await
}

/// `None` for an event that is no message of a task.
fn failure_of(store: &Store, message: &Event, reason: &str) -> Option<Event> {
    let message = Some(message.view()).filter(|message| message.event_type().starts_with(MESSAGE_PREFIX))?;
    let envelope = Envelope {
        id: &format!("{}.abandoned", message.id()),
        event_type: ABANDON,
        task: message.partition_key()?,
        context: message.text("correlationid")?,
        cause: message.id(),
        traceparent: message.text("traceparent"),
        principal: None,
    };
    let text = format!("every attempt at the task failed, the last one with: {reason}");
    let report = Report { state: TaskState::Failed, message: Some(Message::of_text(text)), metadata: None };
    task_event(&store.broker, &envelope, &report).ok()
}

/// Positions that a push subscription has not been told of.
struct Owed {
    excerpt: Excerpt,
    /// The subscription's name, which its filter asks for as the `subject`.
    channel: String,
    to: GroupId,
    paid: Notified,
}

fn owed(store: &Store, group: GroupId) -> Vec<Owed> {
    let state = store.state();
    let (Some(agent), Some(ledger)) = (state.agents.get(group.topic), state.agents.ledger(group)) else {
        return Vec::new();
    };
    let pushes = ledger.pushing.iter().flat_map(|id| agent.tasks[id].pushes.values().map(move |push| (id, push)));
    let owed = pushes.filter_map(|(id, push)| {
        let (task, subscription) = (&agent.tasks[id], state.delivery.subscription(push.subscription?)?);
        let positions = task.positions[push.notified..].chunks(NOTIFICATIONS_PER_SUBSCRIPTION).next()?;
        let count = push.notified + positions.len();
        Some(Owed {
            excerpt: Excerpt::new(group.topic, id, task, positions),
            channel: subscription.name.clone(),
            to: GroupId { topic: subscription.topic, partition: PartitionId(0) },
            paid: Notified { task: id.clone(), subscription: subscription.id, positions: count, end: Offset(0) },
        })
    });
    owed.take(SUBSCRIPTIONS_PER_ROUND).collect()
}

async fn notify(store: &Store, group: GroupId) -> Result<(), Problem> {
    let owed = owed(store, group);
    let Some(to) = owed.first().map(|owed| owed.to) else { return Ok(()) };
    let (mut batch, mut paid) = (BatchBuilder::new(), Vec::new());
    for owed in owed.into_iter().filter(|owed| owed.to == to) {
        let updates = owed.excerpt.updates(&store.broker).await?;
        let mut covered = owed.paid.positions;
        for (position, cause, update) in updates {
            if batch.len() >= BATCH_BYTES {
                covered -= owed.excerpt.positions.iter().filter(|later| later.offset >= position.offset).count();
                break;
            }
            batch.push(notification(store, &owed, position.offset, cause.as_ref(), &update)?.view());
        }
        paid.push(Notified { positions: covered, ..owed.paid });
        if batch.len() >= BATCH_BYTES {
            break;
        }
    }
    let count = batch.count() as usize;
    if count > 0 {
        let appended = store.broker.logs().append(to, batch.finish(ProducerId(0), 0)).await?;
        let end = (0..count).map(|index| appended.position(index).0 + 1).max().unwrap_or_default();
        paid.iter_mut().for_each(|paid| paid.end = end);
    }
    store.keep_books(group.topic, Command::Notified(paid)).await
}

fn notification(
    store: &Store,
    owed: &Owed,
    offset: Offset,
    cause: Option<&Event>,
    update: &Update,
) -> Result<Event, Problem> {
    let data = serde_json::to_vec(update).expect("the model serialises to JSON");
    // It is a little longer than its event, which may have been at the limit.
    let limits = Limits { event_bytes: usize::MAX, ..*store.broker.limits() };
    let id = format!("{}.{offset}", owed.channel);
    let cause = cause.map(Event::view);
    let mut builder = EventBuilder::new(&id, SOURCE, NOTIFICATION)
        .attribute("subject", &owed.channel)
        .attribute("partitionkey", &*owed.excerpt.id.0)
        .attribute("correlationid", &owed.excerpt.context)
        .attribute("causationid", cause.map_or(&*owed.excerpt.id.0, |cause| cause.id()))
        .attribute("datacontenttype", "application/a2a+json");
    if let Some(traceparent) = cause.and_then(|cause| cause.text("traceparent")) {
        builder = builder.attribute("traceparent", traceparent);
    }
    Ok(builder.data(Data::Json(&data)).build(&limits)?)
}

/// Deletes the push subscriptions of finished tasks once they have sent everything. One with dead letters stays as long
/// as its task, so that they can be seen and replayed.
async fn close(store: &Store, group: GroupId) -> Result<(), Problem> {
    let (mut closed, mut finished) = (Vec::new(), BTreeMap::<TopicId, Vec<_>>::new());
    {
        let state = store.state();
        let (Some(agent), Some(ledger)) = (state.agents.get(group.topic), state.agents.ledger(group)) else {
            return Ok(());
        };
        for (id, task) in ledger.pushing.iter().map(|id| (id, &agent.tasks[id])) {
            for (push, subscription) in task.pushes.values().filter_map(|push| Some((push, push.subscription?))) {
                let cursor =
                    CursorId { key: SubscriberKey { subscription, subscriber: SHARED }, partition: PartitionId(0) };
                match state.delivery.subscription(subscription) {
                    None => closed.push((id.clone(), subscription)),
                    Some(found) if task.state.is_terminal() && push.notified == task.positions.len() => {
                        finished.entry(found.topic).or_default().push((id.clone(), cursor, push.end));
                    }
                    Some(_) => {}
                }
            }
        }
    }
    for (topic, pushes) in finished {
        let cursors =
            store.broker.fates().cursors(topic, pushes.iter().map(|&(_, cursor, _)| cursor).collect()).await?;
        let spent = pushes
            .into_iter()
            .filter(|(_, id, end)| cursors.get(id).is_none_or(|it| it.floor() >= *end && it.letters.is_empty()));
        closed.extend(spent.map(|(task, cursor, _)| (task, cursor.key.subscription)));
    }
    closed.truncate(SUBSCRIPTIONS_PER_ROUND);
    if closed.is_empty() { Ok(()) } else { store.keep_books(group.topic, Command::ClosePushes(closed)).await }
}

/// The follower whose partition has the oldest task asks for all of them.
async fn expire(store: &Store, group: GroupId) -> Result<(), Problem> {
    let due = || {
        let state = store.state();
        let (topic, agent) = (state.topics.get(group.topic)?, state.agents.get(group.topic)?);
        let retention_ms = topic.settings.retention_ms.filter(|_| !state.holds_retention(topic.id));
        let before_ms = retention_ms.map_or(0, |kept| store.broker.runtime().wall_ms().saturating_sub(kept));
        let (changed_ms, oldest) = agent.oldest()?;
        let is_old = *changed_ms < before_ms && agent.tasks[oldest].partition == group.partition;
        let is_cut = agent.ledger(group.partition)?.first_of_tasks()? < state.topics.partition(group)?.floor;
        (is_old || is_cut).then_some(Command::Expire { before_ms })
    };
    match due() {
        Some(command) => store.keep_books(group.topic, command).await,
        None => Ok(()),
    }
}
