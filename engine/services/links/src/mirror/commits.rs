//! Copying the commits of consumer groups, each cut short at the mirror's end.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_broker::Problem;
use weirline_groups::{Copies, GroupCommits};
use weirline_record::{Offset, PartitionId, TopicId};

use super::connection::out_of_place;
use super::turn::Round;
use crate::protocol::{Answer, Ask, digest};

/// All is copied again this often, since a group may have had members here, or have expired.
const RENEWED_EVERY: Duration = Duration::from_secs(300);
const GROUPS_AT_ONCE: usize = 16;

/// By the source's ids: each mirror, and its ends.
pub(super) type Mirrors<'a> = BTreeMap<TopicId, (TopicId, &'a [Offset])>;

/// The digests of what has been copied.
#[derive(Default)]
pub(super) struct Commits {
    pages: BTreeMap<PartitionId, u64>,
    groups: BTreeMap<String, u64>,
    /// Of the mirrors that they were read for.
    mirrors: u64,
    since: Duration,
}

impl Commits {
    /// Says whether all were copied whole. One group that fails keeps none of the others from it.
    pub async fn follow(
        &mut self,
        (round, copies): (&Round<'_>, &Copies),
        homes: &[PartitionId],
        mirrors: &Mirrors<'_>,
    ) -> Result<bool, Problem> {
        let shape = digest(&Vec::from_iter(mirrors.iter().map(|(source, (own, ends))| (source, own, ends.len()))));
        let now = round.broker.runtime().now();
        if shape != self.mirrors || now >= self.since + RENEWED_EVERY {
            *self = Commits { mirrors: shape, since: now, ..Commits::default() };
        }
        let mut outcome = Ok(true);
        for &home in homes {
            let (topics, known) = (round.link.config.topics.clone(), self.pages.remove(&home));
            let ask = Ask::Commits { history: round.history, topics, home, known };
            let Answer::Commits(mark, groups) = round.source.call(&ask).await? else { return out_of_place() };
            let mut is_whole = true;
            let own = groups.into_iter().flatten().map(|group| within(group, mirrors, &mut is_whole));
            let is_news =
                |own: &GroupCommits| !own.commits.is_empty() && self.groups.get(&own.name) != Some(&digest(own));
            let changed = Vec::from_iter(own.filter(is_news));
            let store =
                async |own: GroupCommits| (own.name.clone(), digest(&own), copies.store(round.link.tenant, own).await);
            let stored: Vec<_> = stream::iter(changed).map(store).buffered(GROUPS_AT_ONCE).collect().await;
            for (name, mark, stored) in stored {
                match stored {
                    Ok(()) => drop(self.groups.insert(name, mark)),
                    Err(problem) => {
                        // It may have been stored all the same.
                        self.groups.remove(&name);
                        outcome = Err(Problem::new(problem.code, format!("group {name:?}: {}", problem.detail)));
                        is_whole = false;
                    }
                }
            }
            self.pages.extend(is_whole.then_some((home, mark)));
            outcome = outcome.map(|all| all && is_whole);
        }
        outcome
    }
}

/// With this cluster's ids, and saying nothing of offsets that the mirrors lack.
fn within(theirs: GroupCommits, mirrors: &Mirrors<'_>, is_whole: &mut bool) -> GroupCommits {
    let mut commits = BTreeMap::new();
    for ((source, partition), mut committed) in theirs.commits {
        let Some(&(topic, ends)) = mirrors.get(&source) else { continue };
        let end = ends.get(partition.0 as usize).map(|end| end.0 as i64);
        *is_whole &= Some(committed.offset) <= end;
        if let Some(end) = end {
            committed.offset = committed.offset.min(end);
            commits.insert((topic, partition), committed);
        }
    }
    GroupCommits { name: theirs.name, commits }
}
