//! Reaching a cursor group from any core of any node.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use weirline_core::{Code, Core, Problem, Retry};
use weirline_cursors::{Command, Cursor, CursorId, Outcome, Tenure};
use weirline_record::{PartitionId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::Query;
use crate::changes::{Align, Commit, Open};
use crate::query::{Ask, Freshness};

#[derive(Clone)]
pub struct CursorGroups {
    pub(crate) core: Rc<Core>,
}

impl CursorGroups {
    pub fn new(core: &Rc<Core>) -> CursorGroups {
        CursorGroups { core: core.clone() }
    }

    /// The group that has the cursors of a partition.
    pub fn of(&self, partition: GroupId) -> Result<GroupId, Problem> {
        let group = self.core.view.state().topics.cursor_group_of(partition);
        group.ok_or_else(|| Problem::new(Code::NotFound, "the topic has been deleted"))
    }

    /// The groups that have a topic's cursors, each with its partitions.
    pub fn of_topic(&self, topic: TopicId) -> BTreeMap<GroupId, Vec<PartitionId>> {
        let (state, mut groups) = (self.core.view.state(), BTreeMap::<GroupId, Vec<PartitionId>>::new());
        for partition in state.topics.get(topic).into_iter().flat_map(|topic| topic.groups()) {
            if let Some(group) = state.topics.cursor_group_of(partition) {
                groups.entry(group).or_default().push(partition.partition);
            }
        }
        groups
    }

    /// The groups that have a subscription's cursors, each with their numbers.
    pub fn of_subscription(&self, id: SubscriptionId) -> BTreeMap<GroupId, Vec<PartitionId>> {
        let (state, mut groups) = (self.core.view.state(), BTreeMap::<GroupId, Vec<PartitionId>>::new());
        for (number, log) in state.delivery.subscription(id).into_iter().flat_map(|found| found.logs(&state.topics)) {
            if let Some(group) = state.topics.cursor_group_of(log) {
                groups.entry(group).or_default().push(number);
            }
        }
        groups
    }

    /// The group that has one cursor. `None` if it has been deleted.
    pub fn of_cursor(&self, id: CursorId) -> Option<GroupId> {
        let state = self.core.view.state();
        state.topics.cursor_group_of(state.delivery.subscription(id.key.subscription)?.log(id.partition)?)
    }

    /// Gives the outcome, and whether the command may have committed before, with an outcome that nobody heard.
    pub async fn commit(&self, group: GroupId, command: Command) -> Result<(Outcome, bool), Problem> {
        let limit = self.core.settings.timing.request_timeout();
        self.core.leaders.call_noting_repeat(group, Commit { group, command }, Retry::Always, limit).await
    }

    /// Starts these tenures, and gives each cursor as no earlier holder can change it any more. `None` stands for one
    /// that is in a later epoch.
    pub async fn open(&self, group: GroupId, tenures: Vec<(CursorId, Tenure)>) -> Result<Vec<Option<Cursor>>, Problem> {
        self.core.leaders.call(group, Open { group, tenures }, Retry::Always).await
    }

    /// Ends once no group takes a write to the subscription's cursors from an epoch that this core knows to be over.
    pub async fn align(&self, subscription: SubscriptionId) -> Result<(), Problem> {
        let index = self.core.view.state().applied_index;
        let align = |group| self.core.leaders.call(group, Align { group, subscription, index }, Retry::Always);
        try_join_all(self.of_subscription(subscription).into_keys().map(align)).await.map(drop)
    }

    /// An answer that covers every write confirmed before the call. It costs a round among the replicas.
    pub async fn ask<Q: Query>(&self, group: GroupId, query: Q) -> Result<Q::Answer, Problem> {
        self.ask_leader(group, query, Freshness::Confirmed, self.core.settings.timing.request_timeout()).await
    }

    /// The leader's answer. For a moment that may be a deposed one's, which knows of less that is settled.
    pub async fn glance<Q: Query>(&self, group: GroupId, query: Q, limit: Duration) -> Result<Q::Answer, Problem> {
        self.ask_leader(group, query, Freshness::Leader, limit).await
    }

    /// As [`CursorGroups::ask`] for as long as `patience`, and then the answer of any replica, which may be behind.
    pub async fn ask_any<Q: Query>(&self, group: GroupId, query: Q, patience: Duration) -> Result<Q::Answer, Problem> {
        Ok(self.ask_noting_doubt(group, query, patience).await?.0)
    }

    /// Also tells whether the answer may be behind.
    pub async fn ask_noting_doubt<Q: Query>(
        &self,
        group: GroupId,
        query: Q,
        patience: Duration,
    ) -> Result<(Q::Answer, bool), Problem> {
        let mut answer = self.ask_leader(group, query.clone(), Freshness::Confirmed, patience).await;
        let may_be_behind = answer.is_err();
        let mut holders = self.core.leaders.holders_of(group);
        holders.retain(|holder| {
            let state = self.core.view.state();
            state.topics.partition(group).and_then(|it| it.replica_on(holder.node)).is_some_and(|it| it.filled)
        });
        holders.sort_by_key(|holder| holder.node != self.core.address.node);
        for holder in holders {
            if answer.is_err() {
                let ask = Ask { group, index: 0, freshness: Freshness::AnyReplica, query: query.clone() };
                answer = self.core.peers.call_within(holder, ask, patience / 2).await.or(answer);
            }
        }
        Ok((answer?, may_be_behind))
    }

    async fn ask_leader<Q: Query>(
        &self,
        group: GroupId,
        query: Q,
        freshness: Freshness,
        limit: Duration,
    ) -> Result<Q::Answer, Problem> {
        let ask = Ask { group, index: self.core.view.state().applied_index, freshness, query };
        // Nothing was asked to change, so the caller's own outcome is not in doubt.
        let certain = |problem: Problem| Problem::new(problem.code, problem.detail);
        self.core.leaders.call_within(group, ask, Retry::Always, limit).await.map_err(certain)
    }
}
