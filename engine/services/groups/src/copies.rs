//! Commits for a link between clusters: all of them at its source, and their copies where it mirrors the topics.
//!
//! A copy never replaces a commit that a client has made here, and leaves a group with members alone.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::Request;
use weirline_broker::service::cursors::{Query, Reading};
use weirline_record::{PartitionId, TenantId, TopicId};

use crate::checks::check_group_name;
use crate::coordinator::{Coordinator, IfMissing};
use crate::grants::living;
use crate::limits::METADATA_BYTES;
use crate::{Committed, GroupError, Identity};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupCommits {
    pub name: String,
    pub commits: BTreeMap<(TopicId, PartitionId), Committed>,
}

#[derive(Clone, Serialize, Deserialize)]
struct ReadAll(TenantId, BTreeSet<TopicId>);

impl Query for ReadAll {
    const NAME: &'static str = "groups.all_commits";
    type Answer = Vec<GroupCommits>;

    fn answer(self, Reading { control, cursors }: Reading<'_>) -> Vec<GroupCommits> {
        let (ReadAll(tenant, topics), mut all) = (self, Vec::new());
        for (name, entry) in control.consumer_groups.of_tenant(tenant) {
            let Some(group) = living(cursors, entry.id) else { continue };
            let mut commits = BTreeMap::new();
            // The group starts at the first event of a partition that was added, with or without a commit.
            for (&id, &size) in group.membership.header.first_sizes.iter().filter(|&(id, _)| topics.contains(id)) {
                let partitions = control.topics.get(id).into_iter().flat_map(|it| it.partitions.iter().zip(0..));
                for (partition, at) in partitions.skip(size as usize) {
                    let first = Committed { offset: partition.floor.0 as i64, ..Committed::default() };
                    commits.insert((id, PartitionId(at)), first);
                }
            }
            let own = group.commits.iter().filter(|((topic, _), _)| topics.contains(topic));
            commits.extend(own.map(|(&place, committed)| (place, committed.clone())));
            if !commits.is_empty() {
                all.push(GroupCommits { name: name.to_owned(), commits });
            }
        }
        all
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Store(TenantId, GroupCommits);

impl Request for Store {
    const NAME: &'static str = "groups.store_copies";
    type Response = ();
}

/// Its caller checks the grants.
#[derive(Clone)]
pub struct Copies(Rc<Coordinator>);

impl Copies {
    pub(crate) fn start(coordinator: &Rc<Coordinator>) -> Copies {
        coordinator.broker.cursor_host().answer::<ReadAll>();
        coordinator.broker.control().peers().handle(coordinator, |coordinator, Store(tenant, copy)| async move {
            store(&coordinator, tenant, copy).await.map_err(problem_of)
        });
        Copies(coordinator.clone())
    }

    /// The commits in `topics` of the tenant's groups that live in the cursor group `home`.
    pub async fn read(
        &self,
        tenant: TenantId,
        home: PartitionId,
        topics: BTreeSet<TopicId>,
    ) -> Result<Vec<GroupCommits>, Problem> {
        let Some(group) = self.0.cursor_group(home) else { return Ok(Vec::new()) };
        self.0.broker.cursor_groups().ask(group, ReadAll(tenant, topics)).await
    }

    /// Makes the group if there is none. Commits in topics that are no mirrors are left out.
    pub async fn store(&self, tenant: TenantId, copy: GroupCommits) -> Result<(), Problem> {
        let coordinator = self.0.find(tenant, &copy.name).await.map_err(problem_of)?;
        self.0.broker.control().peers().call(coordinator, Store(tenant, copy)).await
    }
}

fn problem_of(error: GroupError) -> Problem {
    match error {
        GroupError::Problem(problem) => problem,
        error => Problem::unavailable(error.to_string()),
    }
}

async fn store(coordinator: &Rc<Coordinator>, tenant: TenantId, copy: GroupCommits) -> Result<(), GroupError> {
    let (broker, GroupCommits { name, mut commits }) = (&coordinator.broker, copy);
    check_group_name(&name)?;
    if commits.values().any(|committed| committed.metadata.len() > METADATA_BYTES) {
        return Err(GroupError::MetadataTooLarge);
    }
    // A client that knew the source's epoch would take this cluster's leaders for outdated.
    commits.values_mut().for_each(|committed| (committed.leader_epoch, committed.is_copy) = (None, true));
    // This core may be yet to hear of a new mirror.
    broker.control().catch_up().await?;
    let context = broker.access().context_for(tenant, "link");
    let loaded = loop {
        let loaded = coordinator.open(&context, &name, IfMissing::Create).await?;
        // What is stored must be all that has been committed.
        if loaded.is_settled() || loaded.look(|group| !group.roster.is_empty()) {
            break loaded;
        }
        loaded.durable().await?;
    };
    loaded.change(|group, stored| {
        if group.check_commit(&Identity::default(), -1, broker.runtime().now()).is_err() {
            return Ok(());
        }
        let state = broker.control().state();
        let is_news =
            |place: &_, new: &Committed| stored.commits.get(place).is_none_or(|old| old.is_copy && old != new);
        commits.retain(|place, committed| state.links.is_mirror(place.0) && is_news(place, committed));
        let replaced = |place: &_| stored.commits.get(place).map_or(0, Committed::bytes);
        group.roster.check_growth(commits.values().map(Committed::bytes).sum(), commits.keys().map(replaced).sum())?;
        commits.into_iter().for_each(|(place, it)| group.roster.commit(place, Some(it), replaced(&place)));
        Ok::<(), GroupError>(())
    })?;
    loaded.durable().await
}
