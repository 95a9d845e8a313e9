//! The replicated state of a cluster.
//!
//! [`State`] is a deterministic machine: every core of every node applies the same [`Command`]s in the same order and
//! holds an equal copy. Whatever depends on a clock, on chance or on a heuristic is decided by the proposer and
//! carried in the command, so that nodes of different versions cannot diverge.

pub mod agents;
mod archive_claims;
pub mod audit;
mod backups;
mod census;
mod codec;
mod command;
mod compaction;
mod consumer_groups;
mod cursor_groups;
pub mod delivery;
mod descriptors;
pub mod format1;
mod grants;
mod growth;
pub mod links;
mod members;
mod partition;
pub mod placement;
mod precondition;
mod quotas;
mod restore;
mod schedules;
mod schemas;
mod state;
mod tenants;
#[cfg(test)]
mod tests;
mod topic_restore;
mod topics;
mod versions;

pub use archive_claims::{ArchiveClaims, Claim, Site};
pub use backups::{BackupStep, Backups, Uncopied};
pub use census::Changes;
pub use codec::{DecodeError, FORMAT_VERSION};
pub use command::{Command, Entry, LogStart, Outcome, Refusal};
pub use compaction::{
    Compacted, CompactedRun, Compaction, CompactionChange, CompactionSettings, CompactionStep, PassEnd, RunId,
    may_compact,
};
pub use consumer_groups::{ConsumerGroups, GROUPS_PER_TENANT, GroupCommand, GroupEntry, ShareDefaults, ShareSetting};
pub use descriptors::DescriptorShortage;
pub use grants::{Grant, Permission};
pub use growth::{GROWTHS_PER_TOPIC, Growing, Growth, GrowthMark, GrowthStep, Routing};
pub use members::{Cluster, Disk, Member, Profile, Standing, Topology};
pub use partition::{Partition, Replica};
pub use precondition::{Precondition, Resource};
pub use quotas::{Exceeded, Quota};
pub use restore::{Hold, Restore, RestoreStep};
pub use schemas::{SCHEMA_BYTES, SCHEMA_BYTES_PER_TENANT, SCHEMAS_PER_TOPIC, Schema, SchemaChange, Schemas};
pub use state::State;
pub use tenants::{Proof, Tenant, TenantCommand, TenantRefusal, Tenants, Token, TokenId};
pub use topic_restore::{SavedTopic, TopicOutline, TopicRestore, TopicRestoreStep};
pub use topics::{
    DEFAULT_REPLICAS, DEFAULT_RETENTION_MS, DEFAULT_TENANT, OnFull, Order, SYSTEM_TENANT, Topic, TopicChange,
    TopicKind, TopicSettings, Topics,
};
pub use versions::Versions;
