//! Who may use a request's `id`. A reply names only that, so on one reply topic an `id` must have one asker.
//!
//! Before a request is published, a claim is appended to an internal topic. Its `source` and `id` are the reply topic and
//! the request's `id`, so the topic's dedup window stores only the first claim and points any later one to it. That
//! holds across nodes, restarts and changes of leader.

use std::rc::Rc;

use aws_lc_rs::digest::{SHA256, digest};
use weirline_meta::{Command, OnFull, Outcome, SYSTEM_TENANT, Topic, TopicChange, placement};
use weirline_record::{BatchBuilder, Data, EventBuilder, EventRef, Limits, Offset, ProducerId, partition_for_identity};
use weirline_replica::GroupId;

use crate::rpc::unexpected;
use crate::shard::Shard;
use crate::{Code, Context, Problem};

const TOPIC: &str = "_requests";
/// Each remembers up to `storage.dedup_events` claims.
const PARTITIONS: u32 = 4;
const REPLICAS: u32 = 3;
/// As long as a topic keeps a request by default, and so as long as a late reply may come.
const CLAIM_MS: u64 = 7 * 86_400_000;
const RETENTION_BYTES: u64 = 256 << 20;

/// Refuses a request if another caller, `source` or topic has had its `id` answered at `replies`.
pub(super) async fn claim(
    shard: &Rc<Shard>,
    context: &Context,
    request: EventRef<'_>,
    (requests, replies): (&Topic, &Topic),
) -> Result<(), Problem> {
    let asker = serde_json::json!([context.principal().to_string(), request.source(), requests.name]).to_string();
    let asker = digest(&SHA256, asker.as_bytes());
    // By name, as `replyto` is: a late reply also finds a topic that was deleted and made again.
    let source = format!("/{}/{}", replies.tenant, replies.name);
    let id = hex::encode(digest(&SHA256, request.id().as_bytes()));
    let claim = EventBuilder::new(&id, &source, "claim").data(Data::Bytes(asker.as_ref())).build(&Limits::FORMAT)?;
    let mut batch = BatchBuilder::new();
    batch.push(claim.view());

    let topic = claims_topic(shard).await?;
    let group = topic.group(partition_for_identity(&source, &id, topic.partition_count()));
    let (first, is_known) = shard.append(group, batch.finish(ProducerId(0), 0)).await?.position(0);
    if !is_known || is_stored_at(shard, group, first, claim.view()).await? {
        return Ok(());
    }
    let detail = format!(
        "another request has used this id with the reply topic {:?}, and a reply names only the id; use a random one",
        replies.name
    );
    Err(Problem::new(Code::Conflict, detail))
}

/// A claim that retention has dropped counts as another's.
async fn is_stored_at(shard: &Rc<Shard>, group: GroupId, offset: Offset, claim: EventRef<'_>) -> Result<bool, Problem> {
    let chunk = shard.read_latest(group, offset, 1).await?;
    let stored = chunk.batches.iter().find(|stored| stored.offset == offset);
    Ok(stored.is_some_and(|stored| stored.batch.iter().any(|first| first.encoded() == claim.encoded())))
}

async fn claims_topic(shard: &Rc<Shard>) -> Result<Rc<Topic>, Problem> {
    let find = || shard.state().topics.named(SYSTEM_TENANT, TOPIC).cloned();
    if let Some(topic) = find() {
        return Ok(topic);
    }
    let change = TopicChange {
        replicas: Some(REPLICAS),
        retention_ms: Some(Some(CLAIM_MS)),
        retention_bytes: Some(Some(RETENTION_BYTES)),
        on_full: Some(OnFull::DropOldest),
        dedup_window_ms: Some(CLAIM_MS),
        ..TopicChange::default()
    };
    let placement = placement::for_new_topic(&shard.state(), PARTITIONS, REPLICAS);
    let command = Command::PutTopic { tenant: SYSTEM_TENANT, name: TOPIC.into(), change, placement };
    let Outcome::Topic { topic, .. } = shard.propose(command).await? else { return unexpected() };
    shard.await_leaders(topic).await;
    find().ok_or_else(|| Problem::unavailable("a restore has begun"))
}
