//! Request and reply, by way of the log: a request is published, and its reply is read from the `replyto` topic.
//!
//! A request is listed as `waiting` before it is published, so no reply can pass unseen. It learns of one only once the
//! publish has shown that its `id` is its own.

#![forbid(unsafe_code)]

mod waiting;

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use weirline_broker::service::REPLY_TO;
use weirline_broker::{Action, Broker, Code, Context, OnFull, Problem, PublishFailure, TopicRequest};
use weirline_control::Topic;
use weirline_record::{Event, EventBuilder};

use self::waiting::{Expected, Waiting};

const DEFAULT_TIMEOUT_MS: u64 = 30_000;
const LONGEST_TIMEOUT_MS: u64 = 300_000;
const REPLIES_SUFFIX: &str = ".replies";
const NAME_BYTES: usize = 200;
const REPLY_RETENTION_MS: u64 = 60 * 60 * 1_000;

/// One core's requests.
#[derive(Clone)]
pub struct Requests {
    broker: Broker,
    waiting: Rc<Waiting>,
}

/// A stored request. Dropping it gives the reply up.
pub struct PendingReply {
    broker: Broker,
    context: Context,
    topic: Rc<Topic>,
    timeout_ms: u64,
    expected: Expected,
}

impl PendingReply {
    pub async fn wait(self) -> Result<Event, Problem> {
        let PendingReply { broker, context, topic, timeout_ms, mut expected } = self;
        let wait = async {
            let reply = broker.runtime().timeout(Duration::from_millis(timeout_ms), &mut expected.reply).await;
            reply.and_then(Result::ok).ok_or_else(|| {
                let detail = format!("the request is stored, but no reply came to {:?} in {timeout_ms} ms", topic.name);
                Problem::new(Code::Timeout, detail)
            })
        };
        broker.access().unless_withdrawn(&context, wait).await
    }
}

impl Requests {
    pub fn new(broker: &Broker) -> Requests {
        Requests { broker: broker.clone(), waiting: Rc::default() }
    }

    /// Publishes a request. The timeout runs from [`PendingReply::wait`].
    ///
    /// Who may publish to a topic may have replies from its own reply topic. Any other takes the consume grant.
    pub async fn send(
        &self,
        context: &Context,
        topic: &str,
        mut event: Event,
        timeout_ms: Option<u64>,
    ) -> Result<PendingReply, PublishFailure> {
        let broker = &self.broker;
        let timeout_ms = timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS);
        if !(1..=LONGEST_TIMEOUT_MS).contains(&timeout_ms) {
            return Err(Problem::invalid(format!("timeout_ms must be from 1 to {LONGEST_TIMEOUT_MS}")).into());
        }
        let requests = broker.access().topic_for(context, topic, Action::Publish).await?;
        let own = reply_topic_of(topic);
        if event.view().attribute(REPLY_TO).is_none() {
            let addressed = EventBuilder::from(event.view()).attribute(REPLY_TO, &own).build(broker.limits());
            event = addressed.map_err(Problem::from)?;
        }
        let replies = match event.view().text(REPLY_TO).filter(|&name| name != own) {
            None => self.own_reply_topic(context, &own, &requests).await?,
            Some(name) => broker.access().topic_for(context, name, Action::Consume).await.map_err(|mut problem| {
                problem.detail.insert_str(0, "replyto: ");
                problem
            })?,
        };
        let ends = try_join_all(replies.groups().map(|group| broker.logs().end(group))).await;
        // Nothing has been published yet, whatever became of those calls.
        let from = ends.map_err(|problem| Problem::new(problem.code, problem.detail))?;
        let expected = self.waiting.expect(broker, &replies, event.view().id(), from);
        broker.logs().publish_request(context, topic, event, &replies.name).await?;
        Ok(PendingReply { broker: broker.clone(), context: context.clone(), topic: replies, timeout_ms, expected })
    }

    async fn own_reply_topic(&self, context: &Context, name: &str, requests: &Topic) -> Result<Rc<Topic>, Problem> {
        let context = context.with_all_grants();
        match self.broker.access().topic_for(&context, name, Action::Consume).await {
            Err(problem) if problem.code == Code::NotFound => {}
            found => return found,
        }
        let settings = TopicRequest {
            partitions: Some(1),
            replicas: Some(requests.settings.replicas.min(self.broker.control().state().members.len() as u32)),
            retention_ms: Some(Some(REPLY_RETENTION_MS)),
            on_full: Some(OnFull::DropOldest),
            ..TopicRequest::default()
        };
        self.broker.topics().put(&context, name, settings).await?;
        self.broker.access().topic_for(&context, name, Action::Consume).await
    }
}

/// It starts with the topic's name, so that a grant on `orders*` covers both.
fn reply_topic_of(topic: &str) -> String {
    if topic.len() + REPLIES_SUFFIX.len() <= NAME_BYTES {
        return format!("{topic}{REPLIES_SUFFIX}");
    }
    let end = format!(".{:016x}{REPLIES_SUFFIX}", xxhash_rust::xxh3::xxh3_64(topic.as_bytes()));
    format!("{}{end}", &topic[..NAME_BYTES - end.len()])
}

#[cfg(test)]
mod tests {
    use weirline_broker::service::check_name;

    use super::*;

    #[test]
    fn every_topic_has_a_valid_reply_topic_of_its_own() {
        assert_eq!(reply_topic_of("orders"), "orders.replies");
        let [a, b] = ["a", "b"].map(|last| reply_topic_of(&("x".repeat(199) + last)));
        assert!(a != b && a.len() == NAME_BYTES && check_name("topic", &a).is_ok(), "{a}");
    }
}
