//! The requests of a group's members. All but the first are served by the group's coordinator alone.

use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use weirline_broker::service::check_name;
use weirline_broker::service::cursors::TopicSizes;
use weirline_broker::{Action, Context, Problem};
use weirline_record::{Address, TopicId};

use crate::assigned::Catalog;
use crate::assignors::Assignor;
use crate::checks::check_names;
use crate::classic::{self, Later};
use crate::coordinator::{Coordinator, IfMissing};
use crate::grants::{Rights, kept_topics};
use crate::limits::{CLIENT_ID_BYTES, PROTOCOLS, SESSION_TIMEOUT_MS};
use crate::loaded::Loaded;
use crate::{
    Client, GroupError, Heartbeat, HeartbeatAnswer, Identity, JOINING, Join, Joined, Kind, Phase, STEPPING_OUT, Sync,
    Synced, patterns, shares,
};

#[derive(Clone)]
pub struct Members(pub(crate) Rc<Coordinator>);

fn shorten(client: &mut Client) {
    for text in [&mut client.id, &mut client.host] {
        text.truncate(text.floor_char_boundary(CLIENT_ID_BYTES));
    }
}

/// Waits for the other members, and then for the answer to be durable.
async fn conclude<T>(loaded: &Loaded, later: Result<Later<T>, GroupError>) -> Result<T, GroupError> {
    let answer = match later {
        Ok(later) => match select(later, pin!(loaded.closed())).await {
            Either::Left((answer, _)) => answer.unwrap_or(Err(GroupError::NotCoordinator)),
            Either::Right((cause, _)) => Err(cause),
        },
        Err(error) => Err(error),
    };
    loaded.durable().await?;
    answer
}

impl Members {
    /// The core that coordinates the group, or would if it existed.
    pub async fn find_coordinator(&self, context: &Context, group: &str) -> Result<Address, GroupError> {
        self.0.admit(context, group, Action::Inspect).await?;
        self.0.find(context.tenant(), group).await
    }

    /// Ends when the next generation begins, or at once if the current one will do.
    pub async fn join(&self, context: &Context, group: &str, mut join: Join) -> Result<Joined, GroupError> {
        self.0.admit(context, group, Action::Consume).await?;
        if !SESSION_TIMEOUT_MS.contains(&join.session_timeout_ms) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        if join.protocol_type.is_empty() || !(1..=PROTOCOLS).contains(&join.protocols.len()) {
            return Err(GroupError::InconsistentProtocol);
        }
        check_names(
            join.protocols.iter().map(|(name, _)| name).chain(&join.who.instance).chain([&join.protocol_type]),
        )?;
        shorten(&mut join.client);
        // Copies, which do not keep the whole request in memory.
        join.protocols.iter_mut().for_each(|(_, bytes)| *bytes = Bytes::copy_from_slice(bytes));
        if join.rebalance_timeout_ms == 0 {
            join.rebalance_timeout_ms = join.session_timeout_ms;
        }
        let is_new = join.who.member.is_empty();
        let loaded = self.0.open(context, group, if is_new { IfMissing::Create } else { IfMissing::NoMember }).await?;
        let (rights, new_id) = (self.rights(context, group), self.new_id(join.who.instance.as_ref(), &join.client));
        let later = loaded.change(|group, stored| {
            if !group.roster.members().contains_key(&join.who.member) {
                rights.check_reach(group.roster.members().values(), &kept_topics(stored))?;
            }
            group.check_kind(Kind::Classic, false)?;
            group.classic.join(&mut group.roster, join, new_id, self.now())
        });
        self.unless_withdrawn(context, conclude(&loaded, later)).await
    }

    /// Ends when the leader has brought the assignments.
    pub async fn sync(&self, context: &Context, group: &str, sync: Sync) -> Result<Synced, GroupError> {
        let loaded = self.of_member(context, group).await?;
        let later = loaded.change(|group, _| group.classic.sync(&mut group.roster, sync, self.now()));
        self.unless_withdrawn(context, conclude(&loaded, later)).await
    }

    /// Of a member of a classic group.
    pub async fn renew(
        &self,
        context: &Context,
        group: &str,
        who: &Identity,
        generation: i32,
    ) -> Result<(), GroupError> {
        let loaded = self.of_member(context, group).await?;
        let answer = loaded.change(|group, _| {
            classic::hear(&mut group.roster, who, generation, self.now())?;
            if group.roster.header.phase == Phase::PreparingRebalance {
                Err(GroupError::RebalanceInProgress)
            } else {
                Ok(())
            }
        });
        loaded.durable().await.and(answer)
    }

    /// Takes members out of a classic group, or static members out of any, and says how it went with each.
    pub async fn leave(
        &self,
        context: &Context,
        group: &str,
        leaving: Vec<Identity>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        let (loaded, rights) = (self.of_member(context, group).await?, self.rights(context, group));
        let answers = loaded.change(|group, _| {
            if leaving.iter().any(|who| who.member.is_empty()) {
                rights.check_reach(group.roster.members().values(), &[])?;
            }
            let leave = |who: Identity| match (group.roster.header.kind, &who.instance) {
                (Kind::Consumer, Some(instance)) if who.member.is_empty() => {
                    group.assigned.remove_instance(&mut group.roster, instance, self.now())
                }
                _ => group.classic.leave(&mut group.roster, who, self.now()),
            };
            Ok(leaving.into_iter().map(leave).collect())
        });
        loaded.durable().await.and(answers)
    }

    /// Of a member of a `consumer` group.
    pub async fn heartbeat(
        &self,
        context: &Context,
        group: &str,
        beat: Heartbeat,
    ) -> Result<HeartbeatAnswer, GroupError> {
        if beat.assignor.as_ref().is_some_and(|name| Assignor::named(name).is_none()) {
            return Err(GroupError::UnsupportedAssignor);
        }
        if beat.epoch == JOINING && beat.rebalance_timeout_ms.is_none() {
            return Err(Problem::invalid("a member that joins must give its rebalance timeout").into());
        }
        beat.pattern.as_deref().map(patterns::compile).transpose()?;
        Ok(self.beat(context, group, Kind::Consumer, beat).await?.0)
    }

    /// Of a member of a share group. Each of its topics then has a `load_balance` subscription of the group's name.
    pub async fn share_heartbeat(
        &self,
        context: &Context,
        group: &str,
        beat: Heartbeat,
    ) -> Result<HeartbeatAnswer, GroupError> {
        check_name("share group", group)?;
        let (answer, topics) = self.beat(context, group, Kind::Share, beat).await?;
        for topic in topics {
            shares::provide_subscription(&self.0.broker, context, topic, group).await?;
        }
        Ok(answer)
    }

    /// Also gives the member's topics.
    async fn beat(
        &self,
        context: &Context,
        name: &str,
        kind: Kind,
        mut beat: Heartbeat,
    ) -> Result<(HeartbeatAnswer, Vec<TopicId>), GroupError> {
        self.0.admit(context, name, Action::Consume).await?;
        check_names([&beat.who.instance, &beat.rack].into_iter().flatten().chain([&beat.who.member]))?;
        let (is_joining, rights) = (beat.epoch == JOINING, self.rights(context, name));
        if beat.epoch < STEPPING_OUT || (is_joining && beat.topics.is_none() && beat.pattern.is_none()) {
            return Err(Problem::invalid("a heartbeat needs a valid epoch, and the first one a subscription").into());
        }
        beat.topics.iter().flatten().try_for_each(|topic| rights.check_topic(topic))?;
        shorten(&mut beat.client);
        if is_joining && beat.who.member.is_empty() {
            beat.who.member = self.new_id(beat.who.instance.as_ref(), &beat.client);
        }
        if beat.topics.is_some() || beat.pattern.is_some() {
            // A topic may have been made a moment ago, through another node.
            self.0.broker.control().try_catch_up().await?;
        }
        let loaded =
            self.0.open(context, name, if is_joining { IfMissing::Create } else { IfMissing::NoMember }).await?;
        let catalog = Granted { rights, loaded: &loaded };
        let answer = loaded.change(|group, stored| {
            if is_joining {
                rights.check_reach(group.roster.members().values(), &kept_topics(stored))?;
                let topics = &self.0.broker.control().state().topics;
                group.roster.header.shared_topics.retain(|&id| id > topics.last_id() || topics.get(id).is_some());
                group.check_kind(kind, !stored.commits.is_empty())?;
            }
            let answer = group.assigned.heartbeat(&mut group.roster, (kind, beat), &catalog, self.now())?;
            let member = group.roster.members().get(&answer.member);
            Ok((answer, member.into_iter().flat_map(|it| it.assigned.subscribed.keys().copied()).collect()))
        });
        loaded.durable().await.and(answer)
    }

    async fn of_member(&self, context: &Context, group: &str) -> Result<Rc<Loaded>, GroupError> {
        self.0.admit(context, group, Action::Consume).await?;
        self.0.open(context, group, IfMissing::NoMember).await
    }

    async fn unless_withdrawn<T>(
        &self,
        context: &Context,
        work: impl Future<Output = Result<T, GroupError>>,
    ) -> Result<T, GroupError> {
        self.0.broker.access().unless_withdrawn(context, async { Ok(work.await) }).await?
    }

    fn rights<'a>(&'a self, context: &'a Context, group: &'a str) -> Rights<'a> {
        Rights { broker: &self.0.broker, context, group, action: Action::Consume }
    }

    /// Some assignors sort by it, so a static member's begins with its instance.
    fn new_id(&self, instance: Option<&String>, client: &Client) -> String {
        let (name, runtime) = (instance.unwrap_or(&client.id), self.0.broker.runtime());
        let name = &name[..name.floor_char_boundary(CLIENT_ID_BYTES)];
        format!("{name}-{:016x}{:016x}", runtime.random(), runtime.random())
    }

    fn now(&self) -> Duration {
        self.0.broker.runtime().now()
    }
}

/// A name must be granted. A pattern passes over the topics that are not.
struct Granted<'a> {
    rights: Rights<'a>,
    loaded: &'a Loaded,
}

impl Catalog for Granted<'_> {
    fn resolve(&self, names: &BTreeSet<String>, pattern: Option<&str>) -> Result<TopicSizes, GroupError> {
        let (rights, mut topics) = (self.rights, TopicSizes::new());
        for name in names {
            topics.extend(rights.topic(name)?.map(|topic| (topic.id, topic.partition_count())));
        }
        if let Some(pattern) = pattern {
            let (state, mut patterns) = (rights.broker.control().state(), self.loaded.patterns.borrow_mut());
            let matched = patterns.matches(pattern, &state, rights.context.tenant())?.iter();
            let granted = matched.filter_map(|&id| state.topics.get(id)).filter(|topic| rights.cover(&topic.name));
            topics.extend(granted.map(|topic| (topic.id, topic.partition_count())));
        }
        Ok(topics)
    }

    fn is_deleted(&self, topic: TopicId) -> bool {
        let state = self.rights.broker.control().state();
        topic <= state.topics.last_id() && state.topics.get(topic).is_none()
    }
}
