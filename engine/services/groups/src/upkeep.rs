//! What the leader of a cursor group does for its consumer groups unasked: it runs their sessions, forgets what has been
//! deleted, and lets the long empty ones expire.
//!
//! Idleness is counted in steps of this core's own running time, so neither an outage nor a wrong clock costs a commit.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use weirline_broker::service::cursors::{Command, ConsumerGroup, ConsumerGroupId, GroupCommand, Leadership};
use weirline_record::TenantId;

use crate::coordinator::Coordinator;
use crate::grants::kept_topics;
use crate::{GroupError, Phase};

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_STEP_MS: u64 = 10 * 60 * 1000;

/// Of one term.
struct Progress {
    leadership: Leadership,
    ages_at: Duration,
    /// The deletions that it has carried out.
    tidied: Option<u64>,
}

type Resident = (TenantId, String, ConsumerGroupId);

pub(crate) async fn run(coordinator: Rc<Coordinator>) {
    let (broker, mut led) = (&coordinator.broker, BTreeMap::new());
    let (control, runtime) = (broker.control(), broker.runtime());
    let step_ms = (control.group_settings().retention_ms / 10).min(LONGEST_STEP_MS);
    let step = Duration::from_millis(step_ms);
    control.until(|state| state.consumer_groups.last_id().0 > 0).await;
    while !control.is_leaving() {
        runtime.sleep(INTERVAL).await;
        led.retain(|_, progress: &mut Progress| progress.leadership.lasts());
        // A backup's groups arrive before their names.
        if !broker.is_ready() || control.state().is_restoring() {
            continue;
        }
        for leadership in Leadership::all(broker.cursor_host()) {
            let fresh = || Progress { leadership: leadership.clone(), ages_at: runtime.now() + step, tidied: None };
            let progress = led.entry(leadership.group()).or_insert_with(fresh);
            let deletions = control.state().consumer_groups.deletions();
            load_occupied(&coordinator, &leadership);
            if progress.tidied != Some(deletions) && forget(&coordinator, &leadership).await {
                progress.tidied = Some(deletions);
            }
            if progress.ages_at <= runtime.now() && !control.state().holds_cluster() {
                (progress.ages_at, progress.tidied) = (runtime.now() + step, None);
                if let Err(error) = age(&coordinator, &leadership, step_ms).await {
                    tracing::debug!("empty consumer groups will be looked at again: {error}");
                }
            }
        }
    }
}

/// The groups that live in this cursor group and are `wanted`.
fn residents(
    coordinator: &Coordinator,
    leadership: &Leadership,
    wanted: impl Fn(Option<&ConsumerGroup>) -> bool,
) -> Vec<Resident> {
    let (state, cursors) = (coordinator.broker.control().state(), leadership.state());
    let here = state.consumer_groups.all().filter(|(.., entry)| entry.home == leadership.group().partition);
    let chosen = here.filter(|(.., entry)| wanted(cursors.groups.get(entry.id)));
    chosen.map(|(tenant, name, entry)| (tenant, name.to_owned(), entry.id)).collect()
}

/// Members that never come back must time out too.
fn load_occupied(coordinator: &Rc<Coordinator>, leadership: &Leadership) {
    let occupied =
        |(id, group): (_, &ConsumerGroup)| !group.membership.members.is_empty() && !coordinator.has_loaded(id);
    if leadership.lasts() && leadership.state().groups.all().any(occupied) {
        let has_members = |group: Option<&ConsumerGroup>| group.is_some_and(|it| !it.membership.members.is_empty());
        for (tenant, name, id) in residents(coordinator, leadership, has_members) {
            coordinator.load(leadership.clone(), (tenant, &name), id);
        }
    }
}

/// Says whether it is done. What this core has not heard of is never taken for deleted.
async fn forget(coordinator: &Coordinator, leadership: &Leadership) -> bool {
    let (groups, topics) = {
        let (state, cursors) = (coordinator.broker.control().state(), leadership.state());
        if state.is_restoring() {
            return false;
        }
        let named: BTreeSet<_> = state.consumer_groups.all().map(|(.., entry)| entry.id).collect();
        let ids = cursors.groups.all().map(|(id, _)| id);
        let groups: Vec<_> = ids.filter(|id| *id <= state.consumer_groups.last_id() && !named.contains(id)).collect();
        let topics = cursors.groups.all().flat_map(|(_, group)| group.commits.keys()).map(|&(topic, _)| topic);
        let topics = topics.filter(|&topic| topic <= state.topics.last_id() && state.topics.get(topic).is_none());
        (groups, Vec::from_iter(BTreeSet::from_iter(topics)))
    };
    (groups.is_empty() && topics.is_empty())
        || leadership.commit(&Command::Groups(GroupCommand::Forget { groups, topics })).await.is_ok()
}

async fn age(coordinator: &Rc<Coordinator>, leadership: &Leadership, step_ms: u64) -> Result<(), GroupError> {
    let broker = &coordinator.broker;
    let empty = residents(coordinator, leadership, |group| group.is_none_or(|it| it.membership.members.is_empty()));
    if empty.is_empty() {
        return Ok(());
    }
    let groups = empty.into_iter().map(|(tenant, _, id)| (id, tenant)).collect();
    leadership.commit(&Command::Groups(GroupCommand::Age { groups, by_ms: step_ms })).await?;
    // The first step may have come just after the last write. One that keeps nothing need not stay long.
    let is_over = |group: &ConsumerGroup| {
        let limit_ms =
            if kept_topics(group).is_empty() { step_ms } else { broker.control().group_settings().retention_ms };
        group.idle_ms >= limit_ms.saturating_add(step_ms) || group.membership.header.phase == Phase::Dead
    };
    for (tenant, name, id) in residents(coordinator, leadership, |group| group.is_some_and(is_over)) {
        if !leadership.lasts() {
            return Err(GroupError::NotCoordinator);
        }
        let loaded = coordinator.load(leadership.clone(), (tenant, &name), id);
        let is_settled = loaded.is_settled();
        let expires = loaded.change(|group, stored| {
            let expires = is_settled && group.is_vacant() && is_over(stored);
            if expires {
                group.roster.header.phase = Phase::Dead;
            }
            expires
        });
        if expires {
            coordinator.unregister(&broker.access().context_for(tenant, "groups"), &name, &loaded).await?;
            tracing::info!(group = ?name, "a consumer group has expired, since it has long had no members");
        }
    }
    Ok(())
}
