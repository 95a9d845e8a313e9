//! What the metadata log records, and what applying it gives.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, Offset, SubscriptionId, TenantId, TopicId};
use weirline_replica::{GroupId, ReplicaId};

use crate::audit::Record;
use crate::codec::{self, DecodeError};
use crate::{
    Cluster, Disk, Exceeded, Precondition, Profile, Standing, TenantCommand, TenantRefusal, TopicChange, Versions,
    agents, delivery, format1,
};

/// One entry of the metadata log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub command: Command,
    /// What the audit trail is to say if the command is carried out.
    pub records: Vec<Record>,
    pub precondition: Option<Box<Precondition>>,
}

impl Entry {
    /// Has the command refused unless `precondition` holds when its turn comes.
    pub fn provided(self, precondition: Option<&Precondition>) -> Entry {
        Entry { precondition: precondition.cloned().map(Box::new), ..self }
    }

    pub fn encode(&self) -> Bytes {
        codec::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Entry, DecodeError> {
        match bytes.first() {
            Some(&format1::VERSION) => Ok(Command::Format1(format1::decode_command(bytes)?).into()),
            _ => codec::decode(bytes),
        }
    }
}

impl From<Command> for Entry {
    fn from(command: Command) -> Entry {
        command.audited(None)
    }
}

/// Any command may commit long after its proposer gave up, so each is checked against the state that it meets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// The first entry of a cluster.
    Found {
        cluster: Cluster,
        node: NodeId,
        disk: Disk,
        profile: Profile,
    },
    /// Every seed is a member: opens the cluster for use.
    Form,
    /// Admits a new node, or a known one that has lost its data.
    Join {
        node: NodeId,
        disk: Disk,
        profile: Profile,
        /// The latest incarnation that the applicant had heard of. It replaces no later one: that was admitted after it
        /// asked, and may be its own successor.
        #[serde(with = "crate::codec::since_2")]
        seen: Option<u32>,
    },
    /// Starts a session for a member, ending the one before.
    Register {
        node: NodeId,
        disk: Disk,
        boot: u64,
        profile: Profile,
    },
    /// Ends a session, and with it the node's leases.
    EndSession {
        node: NodeId,
        session: u64,
    },
    SetStanding {
        node: NodeId,
        standing: Standing,
    },
    /// Raises the agreed format version, if every member still handles this one.
    AgreeVersion(u8),
    /// Deletes a member that is being removed and holds nothing any more.
    Forget {
        node: NodeId,
    },
    /// Creates or updates a topic. `placement` gives each new partition's nodes, its preferred leader first.
    PutTopic {
        tenant: TenantId,
        name: String,
        change: TopicChange,
        placement: Vec<Vec<NodeId>>,
    },
    DeleteTopic {
        topic: TopicId,
    },
    /// Gives partitions new nodes, each unless it has changed since `version`: `(group, version, nodes)`.
    Reassign(Vec<(GroupId, u32, Vec<NodeId>)>),
    /// Gives a node an empty replica in place of one that it lost.
    ReplaceReplica {
        group: GroupId,
        replica: ReplicaId,
    },
    /// The voters of these groups are the replicas of the given version.
    Settled(Vec<(GroupId, u32)>),
    /// Who leads these groups, and in which term.
    Leaders(Vec<(GroupId, NodeId, u64)>),
    RaiseLogStarts(Vec<LogStart>),
    Delivery(delivery::Command),
    Tenants(TenantCommand),
    /// A node has reloaded its certificate.
    SetCertificate {
        node: NodeId,
        sha256: String,
    },
    Restore(crate::RestoreStep),
    /// For the agent whose tasks are in this topic.
    Agent(TopicId, agents::Command),
    /// These replicas have taken part in their groups.
    Begun(Vec<(GroupId, ReplicaId)>),
    /// Changes nothing: its entry is there for its audit records.
    AuditOnly,
    /// The audit trail's topic has this many of the records that were ever committed.
    AuditWritten(u64),
    /// Lets go of what the restore of this backup holds.
    ResumeRestore {
        backup: u64,
    },
    /// Makes a subscription's dead-letter log, unless it has one.
    OpenLetterLog(SubscriptionId),
    /// A key is about to be written outside the partition of its hash.
    EndOrderByKey(TopicId),
    Format1(format1::Command),
    /// The cursor groups and dead-letter logs have all that format 1 held.
    FinishMigration,
    ConsumerGroup(crate::GroupCommand),
    /// Lets each partition's events below its offset go, settled or not.
    PurgeTopic {
        topic: TopicId,
        ends: Vec<Offset>,
    },
    Backup(crate::BackupStep),
    RestoreTopic(crate::TopicRestoreStep),
    Grow {
        topic: TopicId,
        mark: crate::GrowthMark,
        step: crate::GrowthStep,
    },
    Schema(crate::SchemaChange),
    /// What a node's data directories have left, above their reserves.
    SetFreeSpace {
        node: NodeId,
        bytes: u64,
    },
    Link(crate::links::LinkCommand),
    /// Makes a partition's schedule log, unless it has one.
    OpenScheduleLog(GroupId),
    /// Changes a partition's list of runs. It is refused if the list, or the partition's founder, is another by now.
    ChangeRuns {
        group: GroupId,
        founder: u32,
        splice: weirline_archive::Splice,
    },
    Compaction(crate::Compaction),
    /// Another partition has a later event, or keeps a deletion, for a value that is in this one.
    AskForPass(GroupId),
    /// It is refused unless the claim is the next.
    ClaimArchive {
        node: NodeId,
        site: crate::Site,
        claim: crate::Claim,
    },
}

/// Lets the events of a partition below `offset` go.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogStart {
    pub group: GroupId,
    pub offset: Offset,
    /// The revision of the subscriptions at which no cursor needed those events. It stops short of any that a cursor
    /// has come to need since. With `None` it passes unsettled events.
    pub seen: Option<u64>,
}

/// The result of a command, for its proposer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Refused(Refusal),
    Joined { incarnation: u32 },
    Registered { session: u64 },
    Topic { topic: TopicId, created: bool },
    Delivery(delivery::Outcome),
    Tenant { tenant: TenantId, created: bool },
    Agent(Result<(), agents::Refusal>),
    Link { turn: u64, created: bool },
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("there is no node {0}")]
    NoSuchNode(NodeId),
    #[error("node {0} is running with another data directory")]
    NodeInUse(NodeId),
    #[error("node {0} was removed from the cluster or replaced; empty its data directory to join again")]
    NodeGone(NodeId),
    #[error("node {0} has started again since")]
    EarlierBoot(NodeId),
    #[error("node {0} is the last active node")]
    LastNode(NodeId),
    #[error("the cluster uses format version {agreed}, and node {node} handles {handled}; upgrade that node")]
    BuildTooOld { node: NodeId, handled: Versions, agreed: u8 },
    #[error(
        "the cluster uses format version {agreed}, and node {node} handles {handled}; first upgrade every node to a \
         release in between"
    )]
    BuildTooNew { node: NodeId, handled: Versions, agreed: u8 },
    #[error("there is no such topic")]
    NoSuchTopic,
    #[error("the topic has {0} partitions, and as it holds an agent's tasks or is internal, that cannot change")]
    PartitionsFixed(u32),
    #[error("the cluster changed while the request was under way; try again")]
    Outdated,
    #[error(transparent)]
    Tenant(TenantRefusal),
    #[error(transparent)]
    Quota(Exceeded),
    #[error("a backup is being restored; wait for `weirline restore` to finish, or run it again")]
    Restoring,
    #[error("{0}")]
    CannotRestore(String),
    #[error("the audit trail cannot be written, and no more changes can wait for it; see `weirline cluster status`")]
    AuditBehind,
    #[error(transparent)]
    Descriptors(crate::DescriptorShortage),
    #[error("the topic exists already")]
    TopicExists,
    #[error("a tenant can have at most {} consumer groups; delete some", crate::GROUPS_PER_TENANT)]
    TooManyGroups,
    #[error("its settings changed while the request was under way; read them again")]
    Changed,
    #[error("the topic holds an agent's tasks, so it cannot be purged; delete the agent instead")]
    HoldsTasks,
    #[error("{} backups are running, and no more can; try again later", crate::backups::BACKUPS_AT_ONCE)]
    TooManyBackups,
    #[error("the topic is being restored; wait for `weirline restore` to finish, run it again, or delete the topic")]
    RestoringTopic,
    #[error("the topic has {0} partitions, and can only be given more")]
    FewerPartitions(u32),
    #[error("the topic is growing to {0} partitions; try again in a moment")]
    Growing(u32),
    #[error("a topic can be given more partitions {} times, and this one has been", crate::GROWTHS_PER_TOPIC)]
    TooManyGrowths,
    #[error("the history of the topic's partitions does not lead up to their number")]
    UnsoundGrowths,
    #[error(
        "a topic can have {} schemas, and a tenant {} MiB of them; delete some",
        crate::SCHEMAS_PER_TOPIC,
        crate::SCHEMA_BYTES_PER_TENANT >> 20
    )]
    TooManySchemas,
    #[error(transparent)]
    Link(crate::links::LinkRefusal),
    #[error("a compacted topic keeps each key's last event, so on_full cannot be drop_oldest without expire_keys")]
    KeepsKeys,
    #[error("a topic cannot have both compact and local_retention_ms, at once or one after the other")]
    CompactedAndTiered,
}

impl From<Result<Outcome, Refusal>> for Outcome {
    fn from(result: Result<Outcome, Refusal>) -> Outcome {
        result.unwrap_or_else(Outcome::Refused)
    }
}

impl Command {
    pub fn audited(self, records: impl IntoIterator<Item = Record>) -> Entry {
        Entry { command: self, records: records.into_iter().collect(), precondition: None }
    }

    /// The token behind the sink that it gives, if it gives one.
    pub(crate) fn sink_owner(&self) -> Option<crate::TokenId> {
        match self {
            Command::Delivery(delivery::Command::PutSubscription { change, .. }) => change.sink_owner(),
            Command::Delivery(delivery::Command::PutWildcard(put)) => put.change.sink_owner(),
            Command::Agent(_, agents::Command::PutPush(push)) => push.config.sink_owner(),
            _ => None,
        }
    }
}
