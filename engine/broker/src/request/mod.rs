//! Request and reply, by way of the log: a request is published, and its reply is read from the `replyto` topic.
//!
//! Each core follows a reply topic once, however many of its requests wait there, and only while some do. A request is
//! listed before it is published, so no reply can pass unseen; one that finds nobody waiting is left where it is.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::try_join_all;
use weirline_control::Topic;
use weirline_record::{Event, EventBuilder, EventRef, Offset, TopicId};
use weirline_replica::GroupId;

use crate::publish::{Claims, REPLY_TO, publish_loose};
use crate::shard::Shard;
use crate::{Action, Code, Context, Dedup, Engine, OnFull, Problem, PublishFailure, TopicRequest};

const DEFAULT_TIMEOUT_MS: u64 = 30_000;
const LONGEST_TIMEOUT_MS: u64 = 300_000;
const REPLIES_SUFFIX: &str = ".replies";
const NAME_BYTES: usize = 200;
const REPLY_RETENTION_MS: u64 = 60 * 60 * 1_000;
const READ_BYTES: usize = 256 << 10;
/// How often a follower looks whether it is still needed.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A reply topic, a request's `id`, and a number that tells the tries of that request apart.
type Key = (TopicId, String, u64);

/// A core's waiting requests. Each holds a connection, so the adapter's limit on those bounds them.
#[derive(Default)]
pub(crate) struct Requests {
    waiting: RefCell<BTreeMap<Key, Waiter>>,
    followed: RefCell<BTreeSet<GroupId>>,
    made: Cell<u64>,
}

struct Waiter {
    /// Each partition's end before the request. What lies below answers an earlier use of the `id`.
    from: Vec<Offset>,
    reply: oneshot::Sender<Event>,
}

/// A stored request. Dropping it gives the reply up.
pub struct PendingReply {
    shard: Rc<Shard>,
    context: Context,
    key: Key,
    topic: Rc<Topic>,
    timeout_ms: u64,
    reply: oneshot::Receiver<Event>,
}

impl PendingReply {
    pub async fn wait(mut self) -> Result<Event, Problem> {
        let PendingReply { shard, context, topic, timeout_ms, reply, .. } = &mut self;
        let wait = async {
            let reply = shard.runtime.timeout(Duration::from_millis(*timeout_ms), reply).await;
            reply.and_then(Result::ok).ok_or_else(|| {
                let detail = format!("the request is stored, but no reply came to {:?} in {timeout_ms} ms", topic.name);
                Problem::new(Code::Timeout, detail)
            })
        };
        shard.unless_withdrawn(context, wait).await
    }
}

impl Drop for PendingReply {
    fn drop(&mut self) {
        self.shard.requests.waiting.borrow_mut().remove(&self.key);
    }
}

impl Engine {
    /// Publishes a request. The timeout runs from [`PendingReply::wait`].
    ///
    /// Who may publish to a topic may have replies from its own reply topic. Any other takes the consume grant.
    pub async fn request(
        &self,
        context: &Context,
        topic: &str,
        mut event: Event,
        timeout_ms: Option<u64>,
    ) -> Result<PendingReply, PublishFailure> {
        let shard = &self.shard;
        let timeout_ms = timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS);
        if !(1..=LONGEST_TIMEOUT_MS).contains(&timeout_ms) {
            return Err(Problem::invalid(format!("timeout_ms must be from 1 to {LONGEST_TIMEOUT_MS}")).into());
        }
        let requests = shard.topic_for(context, topic, Action::Publish).await?;
        let own = reply_topic_of(topic);
        if event.view().attribute(REPLY_TO).is_none() {
            let addressed = EventBuilder::from(event.view()).attribute(REPLY_TO, &own).build(self.limits());
            event = addressed.map_err(Problem::from)?;
        }
        let replies = match event.view().text(REPLY_TO).filter(|&name| name != own) {
            None => self.own_reply_topic(context, &own, &requests).await?,
            Some(name) => shard.topic_for(context, name, Action::Consume).await.map_err(|mut problem| {
                problem.detail.insert_str(0, "replyto: ");
                problem
            })?,
        };
        let ends = replies.groups().map(async |group| Ok::<_, Problem>(shard.bounds(group).await?.1));
        // Nothing has been published yet, whatever became of those calls.
        let from = try_join_all(ends).await.map_err(|problem| Problem::new(problem.code, problem.detail))?;
        let (key, reply) = shard.expect_reply(&replies, event.view().id(), from);
        let pending =
            PendingReply { shard: shard.clone(), context: context.clone(), key, topic: replies, timeout_ms, reply };
        publish_loose(shard, context, topic, vec![event], Dedup::Identity, Claims::of_request(&pending.topic.name))
            .await?;
        Ok(pending)
    }

    async fn own_reply_topic(&self, context: &Context, name: &str, requests: &Topic) -> Result<Rc<Topic>, Problem> {
        let context = context.with_all_grants();
        match self.shard.topic_for(&context, name, Action::Consume).await {
            Err(problem) if problem.code == Code::NotFound => {}
            found => return found,
        }
        let settings = TopicRequest {
            partitions: Some(1),
            replicas: Some(requests.settings.replicas.min(self.shard.state().members.len() as u32)),
            retention_ms: Some(Some(REPLY_RETENTION_MS)),
            on_full: Some(OnFull::DropOldest),
            ..TopicRequest::default()
        };
        self.put_topic(&context, name, settings).await?;
        self.shard.topic_for(&context, name, Action::Consume).await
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

impl Shard {
    fn expect_reply(self: &Rc<Self>, topic: &Topic, id: &str, from: Vec<Offset>) -> (Key, oneshot::Receiver<Event>) {
        let requests = &self.requests;
        for (group, &offset) in topic.groups().zip(&from) {
            if requests.followed.borrow_mut().insert(group) {
                self.runtime.spawn(follow(self.clone(), group, offset));
            }
        }
        requests.made.update(|made| made + 1);
        let (key, (reply, replied)) = ((topic.id, id.to_owned(), requests.made.get()), oneshot::channel());
        requests.waiting.borrow_mut().insert(key.clone(), Waiter { from, reply });
        (key, replied)
    }
}

impl Requests {
    fn wait_at(&self, topic: TopicId) -> bool {
        self.waiting.borrow().range((topic, String::new(), 0)..).next().is_some_and(|(key, _)| key.0 == topic)
    }

    fn offer(&self, group: GroupId, offset: Offset, event: EventRef<'_>) {
        let Some(id) = event.text("causationid") else { return };
        let keys = (group.topic, id.to_owned(), 0)..=(group.topic, id.to_owned(), u64::MAX);
        let mut waiting = self.waiting.borrow_mut();
        for (_, waiter) in waiting.extract_if(keys, |_, waiter| offset >= waiter.from[group.partition.0 as usize]) {
            let _ = waiter.reply.send(event.to_event());
        }
    }
}

async fn follow(shard: Rc<Shard>, group: GroupId, mut next: Offset) {
    while shard.requests.wait_at(group.topic) {
        if shard.wait_for_events(group, next, QUIET_PERIOD).await <= next {
            continue;
        }
        let before = next;
        if let Ok(chunk) = shard.read(group, next, READ_BYTES).await {
            next = next.max(chunk.start_offset);
            for stored in &chunk.batches {
                for (event, at) in stored.batch.iter().zip(0..) {
                    shard.requests.offer(group, stored.offset + at, event);
                }
                next = next.max(stored.offset + u64::from(stored.batch.count()));
            }
        }
        let pause = if next == before { shard.runtime.sleep(RETRY_DELAY) } else { shard.runtime.yield_now() };
        pause.await;
    }
    shard.requests.followed.borrow_mut().remove(&group);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_topic_has_a_valid_reply_topic_of_its_own() {
        assert_eq!(reply_topic_of("orders"), "orders.replies");
        let [a, b] = ["a", "b"].map(|last| reply_topic_of(&("x".repeat(199) + last)));
        assert!(a != b && a.len() == NAME_BYTES && crate::admission::check_name("topic", &a).is_ok(), "{a}");
    }
}
