//! How Kafka's clients see the cluster: each core is a broker, and each topic has a UUID.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;
use weirline_broker::{Action, Broker, Code, PartitionLog, Scope, TopicInfo, TopicKey};
use weirline_record::{Address, CoreId, NodeId, PartitionId, TopicId};

use crate::call::Call;
use crate::errors::Refusal;

const IDS_A_NODE: u32 = 1000;
const LAST_NODE: u32 = i32::MAX as u32 / IDS_A_NODE - 1;

pub(crate) struct Endpoint {
    pub id: BrokerId,
    pub host: StrBytes,
    pub port: i32,
}

/// Refuses a node whose cores cannot all have a broker id.
pub fn check_numbering(node: NodeId, cores: u16) -> Result<(), String> {
    if node.0 > LAST_NODE || u32::from(cores) > IDS_A_NODE {
        return Err(format!("node.kafka needs a node.id of at most {LAST_NODE}, and at most {IDS_A_NODE} cores"));
    }
    Ok(())
}

pub(crate) fn id_of(address: Address) -> BrokerId {
    BrokerId((address.node.0.min(LAST_NODE) * IDS_A_NODE + u32::from(address.core.0)) as i32)
}

pub(crate) fn own(call: &Call<'_>) -> Address {
    call.broker.directory().own_address()
}

/// `None` if that node does not listen for Kafka.
pub(crate) fn endpoint(broker: &Broker, address: Address) -> Option<Endpoint> {
    let listener = broker.directory().kafka_listener(address)?;
    let (host, port) = listener.rsplit_once(':')?;
    let host = host.trim_start_matches('[').trim_end_matches(']').to_owned().into();
    Some(Endpoint { id: id_of(address), host, port: port.parse().ok()? })
}

/// Those of the nodes that are up, in the order of their ids.
pub(crate) fn all(broker: &Broker) -> Vec<Endpoint> {
    let cores = |(node, cores)| (0..cores).map(move |core| Address { node, core: CoreId(core) });
    broker.directory().live_nodes().into_iter().flat_map(cores).filter_map(|core| endpoint(broker, core)).collect()
}

/// In the form of Kafka's own.
pub(crate) fn cluster_id(broker: &Broker) -> StrBytes {
    BASE64_URL_SAFE_NO_PAD.encode(topic_uuid(broker, TopicId(0))).into()
}

pub(crate) fn topic_uuid(broker: &Broker, topic: TopicId) -> Uuid {
    Uuid::from_u64_pair(broker.directory().cluster_id(), topic.0)
}

/// `None` for a topic of another cluster.
pub(crate) fn topic_id(broker: &Broker, uuid: Uuid) -> Option<TopicId> {
    let (cluster, topic) = uuid.as_u64_pair();
    (cluster == broker.directory().cluster_id()).then_some(TopicId(topic))
}

/// A partition's leader epoch is its Raft term.
pub(crate) fn epoch(term: u64) -> i32 {
    term.try_into().unwrap_or(i32::MAX)
}

/// Finds the topics of one request. It catches up with the control log at most once.
pub(crate) struct Finder<'a> {
    call: &'a Call<'a>,
    action: Action,
    has_caught_up: bool,
}

impl<'a> Finder<'a> {
    pub fn new(call: &'a Call<'a>, action: Action) -> Finder<'a> {
        Finder { call, action, has_caught_up: false }
    }

    /// For a handler that has just caught up itself.
    pub fn caught_up(call: &'a Call<'a>, action: Action) -> Finder<'a> {
        Finder { call, action, has_caught_up: true }
    }

    pub async fn named(&mut self, name: &TopicName) -> Result<TopicInfo, Refusal> {
        self.find(name, Uuid::nil()).await
    }

    /// By `uuid` if the request's version has that, and otherwise by `name`.
    pub async fn find(&mut self, name: &TopicName, uuid: Uuid) -> Result<TopicInfo, Refusal> {
        let Call { broker, context, .. } = *self.call;
        let unknown_id = || Refusal::new(ResponseError::UnknownTopicId, "there is no topic with this id");
        let key = match uuid.is_nil() {
            true => TopicKey::Name(name),
            false => TopicKey::Id(topic_id(broker, uuid).ok_or_else(unknown_id)?),
        };
        loop {
            match broker.directory().topic(context, key, self.action, Scope::Topic) {
                Err(problem) if problem.code == Code::NotFound && !self.has_caught_up => {
                    self.has_caught_up = true;
                    broker.directory().catch_up().await;
                }
                Err(problem) if problem.code == Code::NotFound && !uuid.is_nil() => return Err(unknown_id()),
                found => return Ok(found?),
            }
        }
    }
}

pub(crate) fn partition_of(topic: &TopicInfo, index: i32) -> Result<PartitionId, Refusal> {
    let partition = u32::try_from(index).ok().filter(|&index| index < topic.partitions()).map(PartitionId);
    partition.ok_or_else(|| Refusal::new(ResponseError::UnknownTopicOrPartition, "the topic has no such partition"))
}

/// The log of a partition that this core leads, in the epoch that the client knows if it gives one.
pub(crate) fn led_log(
    call: &Call<'_>,
    topic: &Result<TopicInfo, Refusal>,
    index: i32,
    known_epoch: i32,
) -> Result<PartitionLog, ResponseError> {
    let topic = topic.as_ref().map_err(|refusal| refusal.error)?;
    let partition = partition_of(topic, index).map_err(|refusal| refusal.error)?;
    let log = call.broker.directory().log(topic, partition).map_err(|problem| crate::errors::of_topic(&problem))?;
    match epoch(log.epoch()) {
        own if known_epoch < 0 || known_epoch == own => Ok(log),
        own if known_epoch < own => Err(ResponseError::FencedLeaderEpoch),
        _ => Err(ResponseError::UnknownLeaderEpoch),
    }
}
