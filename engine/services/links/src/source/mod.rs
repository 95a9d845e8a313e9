//! The source's side of one channel. Every request is checked against the caller's grants.
//!
//! A few reads are under way at once, and the next begins when the channel has taken one. So a link that is slow holds
//! little memory here, and one that is far away has a window of events on their way.

mod cursors;
mod hold;
mod logs;
mod topics;

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use weirline_broker::{Action, Broker, Code, Context, Problem, Rule};
use weirline_control::delivery::{Role, Subscription, Wildcard};
use weirline_control::links::History;
use weirline_control::{Topic, TopicKind};
use weirline_groups::Copies;
use weirline_record::TopicId;

use self::logs::Tail;
use crate::channel::{Channel, Receiver};
use crate::protocol::{Answer, Ask, decode, digest, encode};

const READS_AT_ONCE: usize = 4;
/// The logs that one channel may follow, and its other requests that may be open.
const MOST_TAILS: usize = 100_000;
const MOST_CALLS: usize = 256;

pub(crate) fn answer_queries(broker: &Broker) {
    broker.cursor_host().answer::<cursors::ReadCursors>();
}

/// Who asks.
struct Caller<'a> {
    broker: &'a Broker,
    groups: &'a Copies,
    context: &'a Context,
    holds: hold::Written,
    ends: logs::Ends,
}

impl Caller<'_> {
    fn may_copy(&self, topic: &str) -> bool {
        self.context.may(Action::Mirror, topic) || self.context.may(Action::Consume, topic)
    }

    /// Whether a link may follow it. A mirror is left out, so that no event goes round in a circle.
    fn is_offered(&self, topic: &Topic) -> bool {
        let state = self.broker.control().state();
        let is_plain = topic.kind == TopicKind::Events && state.agents.get(topic.id).is_none();
        is_plain && topic.tenant == self.context.tenant() && !state.takes_copies(topic.id) && self.may_copy(&topic.name)
    }

    /// Whether a link may follow a subscription over many topics. Its dead letters may be of any that match.
    fn is_offered_many(&self, subscription: &Subscription) -> bool {
        let is_covered = |it: &Wildcard| it.tenant == self.context.tenant() && self.may_copy(&it.pattern);
        subscription.role == Role::Own && subscription.wildcard.as_ref().is_some_and(is_covered)
    }

    fn admit(&self, history: History) -> Result<(), Problem> {
        self.broker.access().permit(self.context, Rule::Admitted)?;
        match History::of(&self.broker.control().state()) == history {
            true => Ok(()),
            false => Err(Problem::new(Code::Conflict, "it has been restored from a backup, or is another cluster")),
        }
    }

    fn topic(&self, history: History, id: TopicId) -> Result<Rc<Topic>, Problem> {
        self.admit(history)?;
        let topic = self.broker.control().state().topics.get(id).filter(|topic| self.is_offered(topic)).cloned();
        topic.ok_or_else(|| Problem::new(Code::NotFound, "it has no such topic that the token may read"))
    }

    /// Checks that the logs of `id` may be read, and gives the topic of events that they go with, if that is one.
    fn owner(&self, history: History, id: TopicId) -> Result<TopicId, Problem> {
        let state = self.broker.control().state();
        let owner = match state.topics.get(id).map(|topic| topic.kind) {
            Some(TopicKind::DeadLetters { subscription, .. }) => match state.delivery.subscription(subscription) {
                Some(found) if self.is_offered_many(found) => return self.admit(history).map(|()| found.topic),
                found => found.map_or(id, |found| found.topic),
            },
            Some(TopicKind::Scheduled { topic, .. }) => topic,
            _ => id,
        };
        self.topic(history, owner).map(|topic| topic.id)
    }

    async fn answer(&self, ask: Ask) -> Result<Answer, Problem> {
        match ask {
            Ask::Catalog { hold, topics } => topics::catalog(self, &hold, topics).await.map(Answer::Catalog),
            Ask::Survey(ask) => topics::survey(self, ask).await.map(|survey| Answer::Survey(Box::new(survey))),
            Ask::Cursors { history, topic, wildcards, from, known } => {
                cursors::page(self, self.topic(history, topic)?.id, wildcards, from, known).await.map(Answer::Cursors)
            }
            Ask::Commits { history, topics, home, known } => {
                self.admit(history)?;
                let topics = topics::matching(self, &topics);
                let groups = self.groups.read(self.context.tenant(), home, topics).await?;
                let digest = digest(&groups);
                Ok(Answer::Commits(digest, Some(groups).filter(|_| Some(digest) != known)))
            }
            Ask::Compare(position) => Ok(logs::compare(self, &position, true).await?.unwrap_or(Answer::Same)),
            Ask::Follow(_) | Ask::Stop => Err(Problem::invalid("it is not a request with one answer")),
        }
    }
}

/// An answer, and the batches that go with it.
type Reply = (Answer, Vec<Bytes>);

enum Event {
    Asked(Box<dyn Receiver>, Result<Bytes, String>),
    Answered(u64, Answer),
    /// A log has something to send, or has been quiet for a while.
    Woken(u64, Result<(Tail, bool), Answer>),
    Read(u64, Result<(Tail, Option<Reply>), Answer>),
}

fn failed(problem: Problem) -> Answer {
    Answer::Failed(problem.detail)
}

fn listen<'a>(mut receiver: Box<dyn Receiver>) -> LocalBoxFuture<'a, Event> {
    Box::pin(async move {
        let message = receiver.receive().await;
        Event::Asked(receiver, message)
    })
}

pub(crate) async fn serve(
    broker: &Broker,
    groups: &Copies,
    context: &Context,
    channel: Channel<'_>,
) -> Result<(), Problem> {
    let Channel { mut sender, receiver } = channel;
    let caller = &Caller { broker, groups, context, holds: hold::Written::default(), ends: logs::Ends::default() };
    broker.control().serving().await?;
    let wait = |id, tail: Tail| async move { Event::Woken(id, tail.wait(caller).await) }.boxed_local();
    let mut work = FuturesUnordered::from_iter([listen(receiver)]);
    // `tails` also counts those that were stopped, until they wake.
    let (mut followed, mut due, mut reads, mut calls, mut tails) = (BTreeSet::new(), VecDeque::new(), 0, 0, 0);
    while let Some(event) = work.next().await {
        // A node that is cut off would leave its link waiting, while the others go on.
        if !broker.control().has_session() {
            return Err(Problem::unavailable("the node has lost touch with its cluster"));
        }
        let mut reply = None;
        match event {
            Event::Asked(_, Err(_)) => break,
            Event::Asked(receiver, Ok(message)) => {
                work.push(listen(receiver));
                match decode(&message)? {
                    (id, Ask::Stop, _) => drop(followed.remove(&id)),
                    (id, Ask::Follow(follow), _) if tails < MOST_TAILS => {
                        followed.insert(id);
                        tails += 1;
                        work.push(Box::pin(async move { Event::Woken(id, Tail::open(caller, follow).await) }));
                    }
                    (id, ask, _) if calls < MOST_CALLS && !matches!(ask, Ask::Follow(_)) => {
                        calls += 1;
                        let answer = Box::pin(caller.answer(ask));
                        work.push(Box::pin(async move { Event::Answered(id, answer.await.unwrap_or_else(failed)) }));
                    }
                    (id, ..) => reply = Some((id, Answer::Failed("too many requests are open".into()), Vec::new())),
                }
            }
            Event::Answered(id, answer) => (calls, reply) = (calls - 1, Some((id, answer, Vec::new()))),
            Event::Woken(id, Ok(_)) if !followed.contains(&id) => tails -= 1,
            Event::Woken(id, Ok((tail, true))) => due.push_back((id, tail)),
            Event::Woken(id, Ok((tail, false))) => work.push(wait(id, tail)),
            Event::Read(id, Ok((tail, events))) => {
                reads -= 1;
                reply = events.map(|(answer, batches)| (id, answer, batches));
                work.push(wait(id, tail));
            }
            Event::Read(id, Err(last)) => {
                followed.remove(&id);
                (reads, tails, reply) = (reads - 1, tails - 1, Some((id, last, Vec::new())));
            }
            Event::Woken(id, Err(last)) => {
                followed.remove(&id);
                (tails, reply) = (tails - 1, Some((id, last, Vec::new())));
            }
        }
        if let Some((id, answer, mut parts)) = reply {
            parts.insert(0, encode(id, &answer));
            if sender.send(parts).await.is_err() {
                break;
            }
            broker.runtime().yield_now().await;
        }
        while reads < READS_AT_ONCE
            && let Some((id, tail)) = due.pop_front()
        {
            reads += 1;
            work.push(Box::pin(async move { Event::Read(id, tail.read(caller).await.map_err(failed)) }));
        }
    }
    Ok(())
}
