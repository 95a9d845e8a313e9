//! Scheduled events, once their partition has stored them in its schedule log.
//!
//! The core that leads such a log runs its `scheduler`, which keeps what is `pending` in order and has the `releaser` put
//! each event in its topic when it is due. All that a scheduler knows is in the log and in the topic, so it may stop at any
//! point. Listing and cancelling go through it, which puts a cancellation before a release or after it.

#![forbid(unsafe_code)]

mod inbox;
mod listing;
mod merge;
mod pending;
mod releaser;
mod runs;
mod scheduler;
mod supervisor;

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use weirline_broker::service::GroupId;
use weirline_broker::{Action, Broker, Code, Context, Problem};
use weirline_control::Topic;
use weirline_record::{Event, Limits, PartitionId, identity_hash};

use self::inbox::{Cancel, List};
use self::listing::Gathering;
pub use self::listing::{Bookmark, ScheduledEvent, ScheduledPage};
use self::supervisor::Supervisor;

pub const DEFAULT_LISTED: usize = 100;
const MOST_LISTED: usize = 1_000;
const ASKED_AT_ONCE: usize = 16;

/// Which of a topic's scheduled events to list.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// A `source` and an `id`.
    pub identity: Option<(&'a str, &'a str)>,
    pub after: Option<Bookmark>,
    pub max: usize,
}

/// One core's way to every topic's scheduled events.
#[derive(Clone)]
pub struct Schedules(Rc<Supervisor>);

impl Schedules {
    /// Called once on each core.
    pub fn start(broker: &Broker) -> Schedules {
        Schedules(Supervisor::start(broker))
    }

    /// The events that wait, the earliest first.
    pub async fn list(&self, context: &Context, topic: &str, query: Query<'_>) -> Result<ScheduledPage, Problem> {
        if query.max == 0 {
            return Err(Problem::invalid("max must be at least 1"));
        }
        let (topic, most) = (self.topic(context, topic, Action::Consume).await?, query.max.min(MOST_LISTED));
        let (logs, identity) = (self.0.broker.logs(), query.identity.map(|(source, id)| identity_hash(source, id)));
        let ask = |(partition, log): (PartitionId, GroupId)| async move {
            let request = List { log, identity, after: query.after.map(|after| after.key_in(partition)), most };
            (partition, logs.ask_leader(log, request).await)
        };
        let mut answers = stream::iter(logs_of(&topic)).map(ask).buffer_unordered(ASKED_AT_ONCE);
        let mut gathering = Gathering::new(most);
        while let Some((partition, listed)) = answers.next().await {
            gathering.add(partition, listed.map_err(|problem| Problem::new(problem.code, problem.detail))?.0)?;
        }
        Ok(gathering.finish())
    }

    /// Cancels every event that waits with this `source` and `id`, durably, and gives their number.
    pub async fn cancel(&self, context: &Context, topic: &str, source: &str, id: &str) -> Result<u64, Problem> {
        let (broker, topic) = (&self.0.broker, self.topic(context, topic, Action::Publish).await?);
        broker.control().state().links.check_writable(topic.id)?;
        let (identity, request) = (identity_hash(source, id), broker.runtime().random());
        if !context.may_publish_any_event(&topic.name) {
            self.check_own(context, &topic, identity).await?;
        }
        let ask = |(_, log): (PartitionId, GroupId)| broker.logs().ask_leader(log, Cancel { log, identity, request });
        let answers: Vec<_> = stream::iter(logs_of(&topic)).map(ask).buffer_unordered(ASKED_AT_ONCE).collect().await;
        let answers: Vec<(u64, bool)> =
            answers.into_iter().collect::<Result<_, _>>().map_err(Problem::with_unknown_outcome)?;
        match answers.iter().map(|(cancelled, _)| cancelled).sum::<u64>() {
            0 if answers.iter().any(|(_, was_repeated)| *was_repeated) => {
                let detail = "the event does not wait any more, and this request may be what has cancelled it";
                Err(Problem::unavailable(detail).with_unknown_outcome())
            }
            // The SDKs tell it from a missing topic by its first words.
            0 => Err(Problem::new(
                Code::NotFound,
                "nothing is scheduled with this source and id: the event has been released or cancelled, or never was",
            )),
            cancelled => Ok(cancelled),
        }
    }

    /// A caller may cancel only what it could have published.
    async fn check_own(&self, context: &Context, topic: &Rc<Topic>, identity: u128) -> Result<(), Problem> {
        let broker = &self.0.broker;
        let allowed = broker.access().event_check(context, topic);
        for (_, log) in logs_of(topic) {
            let (mut after, mut has_more) = (None, true);
            while has_more {
                let list = List { log, identity: Some(identity), after, most: MOST_LISTED };
                let (listed, _) = broker.logs().ask_leader(log, list).await?;
                (after, has_more) = (listed.keys.last().copied(), listed.has_more);
                for bytes in listed.events {
                    allowed.check(Event::validate(bytes, &Limits::FORMAT)?.view().head())?;
                }
            }
        }
        Ok(())
    }

    /// With every schedule log that has an acknowledged event.
    async fn topic(&self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        let broker = &self.0.broker;
        broker.access().topic_for(context, name, action).await?;
        broker.control().catch_up().await?;
        broker.access().topic_for(context, name, action).await
    }
}

fn logs_of(topic: &Topic) -> Vec<(PartitionId, GroupId)> {
    let logs = topic.groups().zip(&topic.partitions).filter_map(|(group, it)| Some((group, it.schedule_log?)));
    logs.map(|(group, topic)| (group.partition, GroupId { topic, partition: PartitionId(0) })).collect()
}
