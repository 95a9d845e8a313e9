//! A group's name counts as a subscription's name in each topic that the group consumes.

use std::rc::Rc;

use weirline_broker::service::cursors::{ConsumerGroup, ConsumerGroupId, State as Cursors};
use weirline_broker::{AUDIT_TOPIC, Action, Broker, Code, Context, Problem, Rule, Scope};
use weirline_control::{SYSTEM_TENANT, State, Topic};
use weirline_record::TopicId;

use crate::{GroupError, Member, Phase};

/// A group that has been written and not deleted.
pub(crate) fn living(cursors: &Cursors, id: ConsumerGroupId) -> Option<&ConsumerGroup> {
    cursors.groups.get(id).filter(|group| group.revision > 0 && group.membership.header.phase != Phase::Dead)
}

/// The topics in which it has commits or a subscription.
pub(crate) fn kept_topics(group: &ConsumerGroup) -> Vec<TopicId> {
    let mut topics: Vec<_> = group.commits.keys().map(|&(topic, _)| topic).collect();
    topics.dedup();
    topics.extend(&group.membership.header.shared_topics);
    topics
}

/// One caller's rights in one group.
#[derive(Clone, Copy)]
pub(crate) struct Rights<'a> {
    pub broker: &'a Broker,
    pub context: &'a Context,
    pub group: &'a str,
    pub action: Action,
}

impl Rights<'_> {
    pub fn cover(self, topic: &str) -> bool {
        self.context.may_within(self.action, topic, Scope::Subscription(self.group))
    }

    pub fn check_topic(self, topic: &str) -> Result<(), GroupError> {
        let rule = Rule::GrantedWithin(self.action, topic, Scope::Subscription(self.group));
        self.broker.access().permit(self.context, rule).map_err(|problem| match problem.code {
            Code::Forbidden => GroupError::TopicForbidden(problem),
            _ => problem.into(),
        })
    }

    /// The caller's topic of this name, as far as this core knows.
    pub fn topic(self, name: &str) -> Result<Option<Rc<Topic>>, GroupError> {
        self.check_topic(name)?;
        let owner = if name == AUDIT_TOPIC { SYSTEM_TENANT } else { self.context.tenant() };
        Ok(self.broker.control().state().topics.named(owner, name).cloned())
    }

    /// A topic of the group, if the caller may use none of them. A grant on one topic must not let anybody disturb, or
    /// look into, the groups of another.
    pub fn barrier<'a>(
        self,
        state: &'a State,
        members: impl Iterator<Item = &'a Member> + Clone,
        kept: &'a [TopicId],
    ) -> Option<&'a str> {
        let ids = members.clone().flat_map(|member| member.assigned.subscribed.keys()).chain(kept);
        let by_id = ids.filter_map(|&id| state.topics.get(id)).map(|topic| topic.name.as_str());
        let mut topics = members.flat_map(|member| &member.topics).map(String::as_str).chain(by_id).peekable();
        let first = *topics.peek()?;
        (!topics.any(|topic| self.cover(topic))).then_some(first)
    }

    pub fn check_reach<'a>(
        self,
        members: impl Iterator<Item = &'a Member>,
        kept: &[TopicId],
    ) -> Result<(), GroupError> {
        let members: Vec<&Member> = members.collect();
        let barrier = self.barrier(&self.broker.control().state(), members.iter().copied(), kept).map(str::to_owned);
        barrier.map_or(Ok(()), |topic| self.check_unnamed(&topic))
    }

    /// For a topic that the caller has not named, and is not told.
    pub fn check_unnamed(self, topic: &str) -> Result<(), GroupError> {
        self.check_topic(topic).map_err(|error| match error {
            GroupError::TopicForbidden(_) => {
                let detail = format!("this needs {} on the topics that the group consumes", self.action.needs());
                Problem::new(Code::Forbidden, detail).into()
            }
            error => error,
        })
    }
}
