//! The cluster for a client that finds its own way: who leads each partition, and the logs that this core leads.
//!
//! Only [`Directory::catch_up`] waits. The rest is by this core's view, which may be a little behind.

use std::rc::Rc;

use weirline_access::{AUDIT_TOPIC, Access, Action, Context, Rule, Scope, check_name};
use weirline_control::{SYSTEM_TENANT, Topic};
use weirline_core::{Code, Core, Problem, core_endpoint};
use weirline_partition::{Chunk, LedLog, Partitions};
use weirline_record::{Address, NodeId, Offset, PartitionId, TopicId};
use weirline_runtime::Listener;

#[derive(Clone, Copy)]
pub struct Directory<'a> {
    pub(crate) core: &'a Core,
    pub(crate) access: &'a Access,
    pub(crate) partitions: &'a Partitions,
}

#[derive(Clone, Copy)]
pub enum TopicKey<'a> {
    Name(&'a str),
    Id(TopicId),
}

/// A topic that a caller may see, as it was when it was looked up.
#[derive(Clone)]
pub struct TopicInfo {
    pub(crate) topic: Rc<Topic>,
    is_readable: bool,
}

impl TopicInfo {
    fn new(context: &Context, topic: &Rc<Topic>) -> TopicInfo {
        TopicInfo { topic: topic.clone(), is_readable: context.may(Action::Consume, &topic.name) }
    }

    pub fn id(&self) -> TopicId {
        self.topic.id
    }

    pub fn name(&self) -> &str {
        &self.topic.name
    }

    pub fn partitions(&self) -> u32 {
        self.topic.partition_count()
    }

    /// Whether a Kafka record with this key, in this partition, ends the topic's order by key.
    pub fn is_broken_by(&self, key: &[u8], partition: PartitionId) -> bool {
        self.topic.partition_of_key(key).is_some_and(|home| home != partition)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Leader {
    pub address: Address,
    /// Its Raft term.
    pub epoch: u64,
}

impl Directory<'_> {
    /// Waits a while for the node to have started. Until then its view may be far behind.
    pub async fn serving(self) -> Result<(), Problem> {
        self.core.presence.serving().await
    }

    /// Learns of all that was committed before the call, unless the node is cut off.
    pub async fn catch_up(self) {
        let _ = self.core.control.try_catch_up().await;
    }

    pub fn cluster_id(self) -> u64 {
        self.core.presence.cluster_id().unwrap_or_default()
    }

    pub fn own_address(self) -> Address {
        self.core.address
    }

    /// This node and the others that are up, each with its number of cores, in the order of their ids.
    pub fn live_nodes(self) -> Vec<(NodeId, u16)> {
        let state = self.core.view.state();
        let live = state.members.values().filter(|it| it.session.is_some() || it.id == self.core.address.node);
        live.map(|member| (member.id, member.profile.cores)).collect()
    }

    /// The `host:port` at which a core serves Kafka, if it does.
    pub fn kafka_listener(self, address: Address) -> Option<String> {
        core_endpoint(self.core.view.state().members.get(&address.node)?.profile.kafka.as_ref()?, address.core)
    }

    /// The caller's topic, if it may do `action` there.
    pub fn topic(
        self,
        context: &Context,
        key: TopicKey<'_>,
        action: Action,
        scope: Scope<'_>,
    ) -> Result<TopicInfo, Problem> {
        let owner = |name: &str| if name == AUDIT_TOPIC { SYSTEM_TENANT } else { context.tenant() };
        let topic = match key {
            TopicKey::Name(name) => {
                if name != AUDIT_TOPIC {
                    check_name("topic", name)?;
                }
                self.access.permit(context, Rule::GrantedWithin(action, name, scope))?;
                let topic = self.core.view.state().topics.named(owner(name), name).cloned();
                topic.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no topic {name:?}")))?
            }
            TopicKey::Id(id) => {
                // Ids can be guessed, so one that the caller may not see gets the answer of one that does not exist.
                let is_seen = |topic: &Rc<Topic>| {
                    topic.tenant == owner(&topic.name) && context.may(Action::Describe, &topic.name)
                };
                let topic = self.core.view.state().topics.get(id).cloned().filter(is_seen);
                let topic = topic.ok_or_else(|| Problem::new(Code::NotFound, "there is no topic with this id"))?;
                self.access.permit(context, Rule::GrantedWithin(action, &topic.name, scope))?;
                topic
            }
        };
        Ok(TopicInfo::new(context, &topic))
    }

    /// Those that the caller has a grant on, by name.
    pub fn topics(self, context: &Context) -> Vec<TopicInfo> {
        let state = self.core.view.state();
        let seen = state.topics.of_tenant(context.tenant()).filter(|topic| context.may(Action::Describe, &topic.name));
        seen.map(|topic| TopicInfo::new(context, topic)).collect()
    }

    /// The core that last led a partition. It may since have died.
    pub fn leader(self, topic: &TopicInfo, partition: PartitionId) -> Option<Leader> {
        let group = topic.topic.group(partition);
        let (node, epoch) = self.core.leaders.hint(group)?;
        Some(Leader { address: self.core.view.state().address_of(group, node)?, epoch })
    }

    /// The cores that hold a partition, the preferred leader first, and whether each has been filled.
    pub fn replicas(self, topic: &TopicInfo, partition: PartitionId) -> Vec<(Address, bool)> {
        let (state, group) = (self.core.view.state(), topic.topic.group(partition));
        let holders = state.topics.partition(group).into_iter().flat_map(|partition| partition.holders());
        holders.filter_map(|replica| Some((state.address_of(group, replica.id.node)?, replica.filled))).collect()
    }

    /// Refused unless this core leads the partition.
    pub fn log(self, topic: &TopicInfo, partition: PartitionId) -> Result<PartitionLog, Problem> {
        let log = LedLog::open(&self.partitions.replicas, topic.topic.group(partition))?;
        Ok(PartitionLog { log, is_readable: topic.is_readable })
    }
}

/// A partition that this core leads. [`LedLog`] explains each method; this one shows events only to who may consume.
#[derive(Clone)]
pub struct PartitionLog {
    log: LedLog,
    is_readable: bool,
}

impl PartitionLog {
    pub fn is_led(&self) -> bool {
        self.log.is_led()
    }

    pub fn epoch(&self) -> u64 {
        self.log.term()
    }

    pub fn start(&self) -> Offset {
        self.log.start()
    }

    pub fn end(&self) -> Offset {
        self.log.end()
    }

    pub fn changed(&self) -> Listener {
        self.log.changed()
    }

    pub async fn confirmed_end(&self) -> Result<Offset, Problem> {
        self.log.confirmed_end().await
    }

    pub async fn first_at_time(&self, time_ms: i64) -> Result<Option<(Offset, i64)>, Problem> {
        self.log.first_at_time(time_ms).await
    }

    pub async fn latest_in_time(&self) -> Result<Option<(Offset, i64)>, Problem> {
        self.log.latest_in_time().await
    }

    pub async fn read(&self, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        if !self.is_readable {
            return Err(Problem::new(Code::Forbidden, format!("this needs {}", Action::Consume.needs())));
        }
        self.log.read(from, max_bytes).await
    }
}
