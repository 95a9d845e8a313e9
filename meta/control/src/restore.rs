//! Putting a backup's state in force, in two steps with the copying of the events between them.
//!
//! The first makes the partitions, nameless so that nobody can use them. The second brings the names and all else. So
//! nothing is ever seen half restored, and no cursor exists before its events do.

use std::collections::BTreeSet;
use std::mem::take;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset, TopicId};
use weirline_replica::GroupId;

use crate::{Outcome, Partition, Refusal, SYSTEM_TENANT, State, TokenId, Topic, Topics};

/// The latest restore, by the id of its backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restore {
    UnderWay(u64),
    Done(u64),
}

/// What a restore holds back until it is resumed. Each held sink is marked in its subscription.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub backup: u64,
    /// These are not admitted.
    pub tokens: BTreeSet<TokenId>,
    /// Retention deletes nothing from the topics up to this one.
    last_topic: TopicId,
}

/// Either step may be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RestoreStep {
    /// Replaces the internal topics with all of a backup's, each with new nodes for its partitions.
    Begin { backup: u64, topics: Vec<(Topic, Vec<Vec<NodeId>>)>, last_id: TopicId },
    /// `state` is the backup's [`State`], and `floors` say where the restored logs start. Cursors go on from `epoch`,
    /// which must be beyond any that the old cluster reached after the backup.
    Finish {
        backup: u64,
        state: Bytes,
        floors: Vec<(GroupId, Offset)>,
        epoch: Epoch,
        /// Format 1 knew no [`Hold`].
        #[serde(with = "crate::codec::since_2")]
        hold: bool,
    },
}

fn refusal(cause: impl ToString) -> Refusal {
    Refusal::CannotRestore(cause.to_string())
}

impl State {
    pub fn is_restoring(&self) -> bool {
        matches!(self.restore, Some(Restore::UnderWay(_)))
    }

    pub fn holds_retention(&self, topic: TopicId) -> bool {
        self.hold.as_ref().is_some_and(|hold| topic <= hold.last_topic)
    }

    pub fn holds_token(&self, token: TokenId) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.tokens.contains(&token))
    }

    pub(crate) fn resume_restore(&mut self, backup: u64) {
        if self.hold.take_if(|hold| hold.backup == backup).is_some() {
            self.delivery.hold_sinks(false);
        }
    }

    pub(crate) fn restore(&mut self, step: RestoreStep) -> Result<Outcome, Refusal> {
        let (RestoreStep::Begin { backup, .. } | RestoreStep::Finish { backup, .. }) = step;
        match (step, self.restore) {
            (_, Some(Restore::UnderWay(other))) if other != backup => Err(refusal(
                "the restore of another backup is unfinished; finish that one, or empty the data directories",
            )),
            (RestoreStep::Begin { .. }, Some(Restore::UnderWay(_))) => Ok(Outcome::Done),
            (RestoreStep::Begin { topics, last_id, .. }, _) => self.begin_restore(backup, topics, last_id),
            (RestoreStep::Finish { state, floors, epoch, hold, .. }, Some(Restore::UnderWay(_))) => {
                self.finish_restore(backup, State::decode(&state).map_err(refusal)?, &floors, epoch)?;
                if hold {
                    let tokens = self.tenants.token_ids().collect();
                    self.hold = Some(Hold { backup, tokens, last_topic: self.topics.last_id });
                    self.delivery.hold_sinks(true);
                }
                Ok(Outcome::Done)
            }
            (RestoreStep::Finish { .. }, latest) if latest == Some(Restore::Done(backup)) => Ok(Outcome::Done),
            (RestoreStep::Finish { .. }, _) => Err(refusal("no restore has begun")),
        }
    }

    fn begin_restore(
        &mut self,
        backup: u64,
        topics: Vec<(Topic, Vec<Vec<NodeId>>)>,
        last_id: TopicId,
    ) -> Result<Outcome, Refusal> {
        if let Some(topic) = self.topics.all().find(|topic| topic.tenant != SYSTEM_TENANT) {
            let name = &topic.name;
            return Err(refusal(format!("a backup is restored only where there are no topics, and here is {name:?}")));
        }
        if !topics.iter().flat_map(|(_, placement)| placement).all(|nodes| self.can_hold(nodes)) {
            return Err(Refusal::Outdated);
        }
        self.check_descriptors(topics.iter().flat_map(|(_, placement)| placement))?;
        for id in self.topics.all().map(|topic| topic.id).collect::<Vec<_>>() {
            self.delete_topic(id)?;
        }
        // Their ids may be those of the backup's topics.
        self.delivery.orphaned_logs.clear();
        let incarnation = self.topics.deleted_incarnation;
        for (mut topic, placement) in topics {
            for (partition, nodes) in topic.partitions.iter_mut().zip(placement) {
                let Partition { floor, cursor_group, .. } = *partition;
                *partition =
                    Partition { floor, cursor_group, ..Partition::new(&nodes, incarnation, &mut self.members) };
            }
            self.topics.insert(topic);
        }
        self.topics.last_id = self.topics.last_id.max(last_id);
        self.restore = Some(Restore::UnderWay(backup));
        Ok(Outcome::Done)
    }

    fn finish_restore(
        &mut self,
        backup: u64,
        mut saved: State,
        floors: &[(GroupId, Offset)],
        epoch: Epoch,
    ) -> Result<Outcome, Refusal> {
        // The conversion of an older backup reads from an internal topic, which it then drops.
        let is_spent = |topic: &Topic| topic.tenant == SYSTEM_TENANT && saved.topics.get(topic.id).is_none();
        let spent: Vec<TopicId> = self.topics.all().filter(|topic| is_spent(topic)).map(|topic| topic.id).collect();
        if !self.topics.by_id.keys().filter(|id| !spent.contains(id)).eq(saved.topics.by_id.keys()) {
            return Err(refusal("the snapshot has other topics than the restore began with"));
        }
        spent.into_iter().try_for_each(|topic| self.delete_topic(topic).map(drop))?;
        for &(group, floor) in floors {
            if let Some(partition) = self.topics.partition_mut(group) {
                partition.floor = partition.floor.max(floor);
            }
        }
        saved.delivery.start_anew(epoch, self.delivery.revision());
        saved.agents.succeed(&self.agents);
        saved.tenants.revision = saved.tenants.revision.max(self.tenants.revision) + 1;
        // What describes these nodes stays. Everything else comes from the backup.
        *self = State {
            applied_index: self.applied_index,
            cluster: self.cluster.take(),
            members: take(&mut self.members),
            topics: Topics { by_name: take(&mut saved.topics.by_name), ..take(&mut self.topics) },
            restore: Some(Restore::Done(backup)),
            last_incarnation: self.last_incarnation,
            last_session: self.last_session,
            retired_disks: take(&mut self.retired_disks),
            audit: take(&mut self.audit).followed_by(take(&mut saved.audit)),
            ..saved
        };
        Ok(Outcome::Done)
    }
}
