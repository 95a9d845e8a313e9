//! Committing, reading and deleting a group's offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use weirline_broker::service::cursors::{ConsumerGroupId, Query, Reading};
use weirline_broker::{Action, Context, Problem};
use weirline_record::{PartitionId, TopicId};

use crate::coordinator::{Coordinator, IfMissing};
use crate::grants::{Rights, kept_topics, living};
use crate::limits::{METADATA_BYTES, PLACES};
use crate::{Committed, GroupError, Identity, Kind, Place};

type Located = Result<(TopicId, PartitionId), GroupError>;

#[derive(Clone)]
pub struct Offsets(pub(crate) Rc<Coordinator>);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadCommits {
    id: ConsumerGroupId,
    /// All, if it is `None`.
    places: Option<BTreeSet<(TopicId, PartitionId)>>,
    member: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Commits {
    kind: Kind,
    member_epoch: Option<i32>,
    found: BTreeMap<(TopicId, PartitionId), Committed>,
}

impl Query for ReadCommits {
    const NAME: &'static str = "groups.commits";
    type Answer = Option<Commits>;

    fn answer(self, reading: Reading<'_>) -> Option<Commits> {
        let group = living(reading.cursors, self.id)?;
        // Without a commit a client would go by `auto.offset.reset`, and miss what came before it heard of the partition.
        let if_added = |(topic, partition): (TopicId, PartitionId)| {
            group.membership.header.first_sizes.get(&topic).filter(|&&size| partition.0 >= size)?;
            let floor = reading.control.topics.get(topic)?.partitions.get(partition.0 as usize)?.floor;
            Some(Committed { offset: floor.0 as i64, ..Committed::default() })
        };
        let commit_at = |place| Some((place, group.commits.get(&place).cloned().or_else(|| if_added(place))?));
        let found = match self.places {
            Some(places) => places.into_iter().filter_map(commit_at).collect(),
            None => group.commits.clone(),
        };
        let member_epoch = self.member.and_then(|id| Some(group.membership.members.get(&id)?.assigned.epoch));
        Some(Commits { kind: group.membership.header.kind, member_epoch, found })
    }
}

impl Offsets {
    /// Says how it went with each commit, once all are durable. A caller that is no member gives a negative generation.
    pub async fn commit(
        &self,
        context: &Context,
        group: &str,
        (who, generation): (&Identity, i32),
        commits: Vec<(Place, Committed)>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        let rights = self.admit(context, group, Action::Consume).await?;
        let located = locate(rights, commits.iter().map(|(place, _)| place)).await?;
        let (mut valid, mut answers) = (BTreeMap::new(), Vec::new());
        for (located, (_, committed)) in located.into_iter().zip(commits) {
            answers.push(match located {
                Ok(_) if committed.metadata.len() > METADATA_BYTES => Err(GroupError::MetadataTooLarge),
                located => located.map(|place| drop(valid.insert(place, committed))),
            });
        }
        if valid.is_empty() {
            return Ok(answers);
        }
        let missing = if generation < 0 { IfMissing::Create } else { IfMissing::NoMember };
        let loaded = self.0.open(context, group, missing).await?;
        let accepted = loaded.change(|group, stored| {
            if generation < 0 {
                rights.check_reach(group.roster.members().values(), &kept_topics(stored))?;
            }
            group.check_commit(who, generation, self.0.broker.runtime().now())?;
            let replaced = |place: &_| stored.commits.get(place).map_or(0, Committed::bytes);
            group.roster.check_growth(valid.values().map(Committed::bytes).sum(), valid.keys().map(replaced).sum())?;
            valid.into_iter().for_each(|(place, it)| group.roster.commit(place, Some(it), replaced(&place)));
            Ok(answers)
        });
        loaded.durable().await.and(accepted)
    }

    /// The commit at each place, from any core. A member of a `consumer` group may have its epoch checked.
    pub async fn fetch(
        &self,
        context: &Context,
        group: &str,
        member: Option<(&str, i32)>,
        places: &[Place],
    ) -> Result<Vec<Result<Option<Committed>, GroupError>>, GroupError> {
        let rights = self.admit(context, group, Action::Inspect).await?;
        let located = locate(rights, places.iter()).await?;
        let found = self.read(rights, member, Some(located.iter().flatten().copied().collect())).await?;
        let answer = |located: Located| match located {
            Err(GroupError::UnknownPartition) => Ok(None),
            located => located.map(|place| found.get(&place).cloned()),
        };
        Ok(located.into_iter().map(answer).collect())
    }

    /// All commits in the topics that the caller may see.
    pub async fn fetch_all(
        &self,
        context: &Context,
        group: &str,
        member: Option<(&str, i32)>,
    ) -> Result<Vec<(Place, Committed)>, GroupError> {
        let rights = self.admit(context, group, Action::Inspect).await?;
        self.0.broker.control().try_catch_up().await?;
        let found = self.read(rights, member, None).await?;
        let state = self.0.broker.control().state();
        let named = found.into_iter().filter_map(|((topic, partition), committed)| {
            let topic = state.topics.get(topic).filter(|topic| rights.cover(&topic.name))?;
            Some((Place { topic: topic.name.as_str().into(), partition }, committed))
        });
        Ok(named.collect())
    }

    /// Deletes commits in topics that no member subscribes to, and says how it went with each.
    pub async fn delete(
        &self,
        context: &Context,
        name: &str,
        places: &[Place],
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        let rights = self.admit(context, name, Action::Subscribe).await?;
        let located = locate(rights, places.iter()).await?;
        let topics: BTreeSet<_> =
            places.iter().zip(&located).filter(|(_, it)| it.is_ok()).map(|it| &it.0.topic).collect();
        self.0.open(context, name, IfMissing::NoGroup).await?;
        if !topics.is_empty() {
            self.0.broker.access().audit.act(context, "group.offsets_deleted", name, json!({"topics": topics})).await?;
        }
        let loaded = self.0.open(context, name, IfMissing::NoGroup).await?;
        let answers = loaded.change(|group, _| {
            let roster = &mut group.roster;
            // Nothing is known of what other members than consumers subscribe to.
            if !roster.is_empty() && roster.header.protocol_type != Kind::Consumer.name() {
                return Err(GroupError::NotEmpty);
            }
            let members = || roster.members().values();
            let by_name: BTreeSet<_> = members().flat_map(|member| member.topics.clone()).collect();
            let by_id: BTreeSet<_> = members().flat_map(|member| member.assigned.subscribed.keys().copied()).collect();
            let delete = |(place, located): (&Place, Located)| match located? {
                (topic, _) if by_id.contains(&topic) || by_name.contains(&*place.topic) => Err(GroupError::Subscribed),
                located => {
                    roster.commit(located, None, 0);
                    Ok(())
                }
            };
            Ok(places.iter().zip(located).map(delete).collect())
        });
        loaded.durable().await.and(answers)
    }

    async fn admit<'a>(
        &'a self,
        context: &'a Context,
        group: &'a str,
        action: Action,
    ) -> Result<Rights<'a>, GroupError> {
        self.0.admit(context, group, action).await?;
        Ok(Rights { broker: &self.0.broker, context, group, action })
    }

    async fn read(
        &self,
        rights: Rights<'_>,
        member: Option<(&str, i32)>,
        places: Option<BTreeSet<(TopicId, PartitionId)>>,
    ) -> Result<BTreeMap<(TopicId, PartitionId), Committed>, GroupError> {
        let query = |id| ReadCommits { id, places: places.clone(), member: member.map(|(id, _)| id.to_owned()) };
        let Some(commits) = self.0.ask(rights.context.tenant(), rights.group, query).await? else {
            return Ok(BTreeMap::new());
        };
        match (member.filter(|_| commits.kind == Kind::Consumer), commits.member_epoch) {
            (Some(_), None) => Err(GroupError::UnknownMember),
            (Some((_, claimed)), Some(epoch)) if claimed != epoch => Err(GroupError::StaleEpoch),
            _ => Ok(commits.found),
        }
    }
}

async fn locate(rights: Rights<'_>, places: impl Iterator<Item = &Place> + Clone) -> Result<Vec<Located>, GroupError> {
    if places.clone().count() > PLACES {
        return Err(Problem::invalid(format!("a request can name at most {PLACES} partitions")).into());
    }
    let look = || {
        let mut topics = BTreeMap::new();
        let locate = |Place { topic, partition }: &Place| {
            let topic = topics.entry(topic.clone()).or_insert_with(|| rights.topic(topic)).clone()?;
            let topic = topic.filter(|topic| partition.0 < topic.partition_count());
            topic.map(|topic| (topic.id, *partition)).ok_or(GroupError::UnknownPartition)
        };
        places.clone().map(locate).collect::<Vec<Located>>()
    };
    let located = look();
    if !located.contains(&Err(GroupError::UnknownPartition)) {
        return Ok(located);
    }
    rights.broker.control().catch_up().await?;
    Ok(look())
}
