//! The names of the consumer groups, and the cursor group that each lives in. All else about them is kept there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_cursors::ConsumerGroupId;
use weirline_record::{NodeId, PartitionId, TenantId};

use crate::{Outcome, Refusal, State, TenantRefusal, cursor_groups, quotas};

pub const GROUPS_PER_TENANT: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupEntry {
    pub id: ConsumerGroupId,
    /// A partition of the cursors' topic. Its leader is the group's coordinator.
    pub home: PartitionId,
}

/// What a share group's subscriptions are made with. It may be said before the group exists, and outlives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareDefaults {
    pub from_earliest: bool,
    pub ack_timeout_ms: Option<u64>,
    pub max_attempts: Option<u32>,
}

/// One of the [`ShareDefaults`]. `None` is what any subscription has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareSetting {
    FromEarliest(bool),
    AckTimeoutMs(Option<u64>),
    MaxAttempts(Option<u32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GroupCommand {
    Configure {
        tenant: TenantId,
        name: String,
        settings: Vec<ShareSetting>,
    },
    /// If the cluster has no cursor group yet, the first is made on `nodes`.
    Create {
        tenant: TenantId,
        name: String,
        home: PartitionId,
        nodes: Vec<NodeId>,
    },
    Delete {
        tenant: TenantId,
        name: String,
        id: ConsumerGroupId,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConsumerGroups {
    by_name: BTreeMap<TenantId, BTreeMap<String, GroupEntry>>,
    share_defaults: BTreeMap<TenantId, BTreeMap<String, ShareDefaults>>,
    last_id: ConsumerGroupId,
    deletions: u64,
}

impl ConsumerGroups {
    pub fn named(&self, tenant: TenantId, name: &str) -> Option<GroupEntry> {
        self.by_name.get(&tenant)?.get(name).copied()
    }

    /// In the order of their names.
    pub fn of_tenant(&self, tenant: TenantId) -> impl Iterator<Item = (&str, GroupEntry)> {
        self.by_name.get(&tenant).into_iter().flatten().map(|(name, &entry)| (name.as_str(), entry))
    }

    pub fn share_defaults(&self, tenant: TenantId, name: &str) -> ShareDefaults {
        self.share_defaults.get(&tenant).and_then(|all| all.get(name)).copied().unwrap_or_default()
    }

    pub fn count_of(&self, tenant: TenantId) -> usize {
        self.by_name.get(&tenant).map_or(0, BTreeMap::len)
    }

    pub fn all(&self) -> impl Iterator<Item = (TenantId, &str, GroupEntry)> {
        self.by_name.keys().flat_map(|&tenant| self.of_tenant(tenant).map(move |(name, entry)| (tenant, name, entry)))
    }

    /// The highest id that a group has ever had.
    pub fn last_id(&self) -> ConsumerGroupId {
        self.last_id
    }

    /// Changes whenever a group or a topic is deleted, which the cursor groups must then forget.
    pub fn deletions(&self) -> u64 {
        self.deletions
    }

    pub(crate) fn note_deletion(&mut self) {
        self.deletions += 1;
    }

    pub(crate) fn drop_tenant(&mut self, tenant: TenantId) {
        self.by_name.remove(&tenant);
        self.share_defaults.remove(&tenant);
        self.note_deletion();
    }
}

/// A command that finds its work done is refused, so that the audit trail has it once.
pub(crate) fn apply(state: &mut State, command: GroupCommand) -> Result<Outcome, Refusal> {
    match command {
        _ if state.is_restoring() => return Err(Refusal::Restoring),
        GroupCommand::Configure { tenant, name, settings } => {
            state.tenants.get(tenant).ok_or(Refusal::Tenant(TenantRefusal::NoSuchTenant))?;
            let mut defaults = state.consumer_groups.share_defaults(tenant, &name);
            for setting in settings {
                match setting {
                    ShareSetting::FromEarliest(value) => defaults.from_earliest = value,
                    ShareSetting::AckTimeoutMs(value) => defaults.ack_timeout_ms = value,
                    ShareSetting::MaxAttempts(value) => defaults.max_attempts = value,
                }
            }
            let all = state.consumer_groups.share_defaults.entry(tenant).or_default();
            all.remove(&name);
            if defaults != ShareDefaults::default() {
                if all.len() >= GROUPS_PER_TENANT {
                    return Err(Refusal::TooManyGroups);
                }
                all.insert(name, defaults);
            }
        }
        GroupCommand::Create { tenant, name, home, nodes } => {
            if state.consumer_groups.named(tenant, &name).is_some() {
                return Err(Refusal::Outdated);
            }
            if state.consumer_groups.count_of(tenant) >= GROUPS_PER_TENANT {
                return Err(Refusal::TooManyGroups);
            }
            quotas::check_group(state, tenant)?;
            cursor_groups::provide(state, home, &nodes)?;
            let groups = &mut state.consumer_groups;
            groups.last_id.0 += 1;
            groups.by_name.entry(tenant).or_default().insert(name, GroupEntry { id: groups.last_id, home });
        }
        GroupCommand::Delete { tenant, name, id } => {
            let groups = &mut state.consumer_groups;
            groups.named(tenant, &name).filter(|entry| entry.id == id).ok_or(Refusal::Outdated)?;
            groups.by_name.entry(tenant).or_default().remove(&name);
            groups.note_deletion();
        }
    }
    Ok(Outcome::Done)
}
