//! Who may use an `id` that is to be answered. A reply names only that, so on one reply topic an `id` has one asker: a
//! request's sender, or else all ordinary events together, whose publishers read their replies for themselves.
//!
//! A claim is two events in an internal topic: one stands for the reply topic and the `id`, and the next for those and
//! the asker. The topic's dedup window stores each only once, and tells where. So an `id` is the asker's if the two lie
//! side by side, and that is known for as long as the window lasts, whatever retention has dropped. It holds across
//! nodes, restarts and changes of leader.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use aws_lc_rs::digest::{SHA256, digest};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_access::{Action, Context, Scope, check_name};
use weirline_control::{Command, OnFull, Outcome, SYSTEM_TENANT, Topic, TopicChange, placement};
use weirline_core::{Code, Core, Problem, Retry, unexpected};
use weirline_partition::{Appended, Dedup, Partitions};
use weirline_record::{
    Attributes, BatchBuilder, Data, EventBuilder, Limits, Offset, SharedEvent, partition_for_identity,
};
use weirline_replica::GroupId;

use crate::topics::await_leaders;

/// The attribute that names the topic of an event's replies.
pub const REPLY_TO: &str = "replyto";
const TOPIC: &str = "_requests";
/// Each remembers its last `storage.internal_dedup_events`, which is half as many claims.
const PARTITIONS: u32 = 4;
const REPLICAS: u32 = 3;
/// As long as a topic keeps a request by default, and so as long as a late reply may come.
const CLAIM_MS: u64 = 7 * 86_400_000;
const RETENTION_BYTES: u64 = 256 << 20;
const CLAIMS_PER_BATCH: usize = 1024;
const SOURCE: &str = "/";

type Hash = [u8; 16];

fn hash(value: &impl Serialize) -> Hash {
    let bytes = postcard::to_stdvec(value).expect("texts and numbers serialise without failing");
    *digest(&SHA256, &bytes).as_ref().first_chunk().expect("a digest is longer")
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
enum Asker {
    Publishers,
    Request { principal: Hash, source: Hash, topic: String },
}

/// One event's claim.
struct Claim {
    /// Of the tenant, the reply topic and the `id`. The topic goes by name, as in `replyto`: a late reply also finds one
    /// that was deleted and made again.
    key: Hash,
    source: Hash,
    /// The event's place in its publish.
    index: u32,
}

impl Claim {
    fn of(context: &Context, event: Attributes<'_>, replies: &str, index: u32) -> Claim {
        Claim { key: hash(&(context.tenant(), replies, event.id())), source: hash(&event.source()), index }
    }
}

/// What the events of a publish must claim before they are stored.
#[derive(Default)]
pub(crate) struct Claims {
    /// The reply topic of a request. `None` for ordinary events, which each name their own.
    replies: Option<String>,
    claims: Vec<Claim>,
    /// It has a key outside that key's partition, which the topic must show first.
    ends_order_by_key: bool,
}

impl Claims {
    /// For a publish of one request, which is to be answered at `replies`.
    pub(crate) fn of_request(replies: &str) -> Claims {
        Claims { replies: Some(replies.to_owned()), ..Claims::default() }
    }

    pub(super) fn of_records(has_stray_key: bool) -> Claims {
        Claims { ends_order_by_key: has_stray_key, ..Claims::default() }
    }

    #[inline]
    pub(super) fn note(&mut self, context: &Context, topic: &Topic, event: Attributes<'_>, index: u32) {
        // A replier may copy the attributes of its request.
        let is_reply = |replies| replies == topic.name && event.attribute("causationid").is_some();
        let named = || event.text(REPLY_TO).filter(|&name| !is_reply(name) && check_name("topic", name).is_ok());
        if let Some(replies) = self.replies.as_deref().or_else(named) {
            self.claims.push(Claim::of(context, event, replies, index));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.claims.is_empty() && !self.ends_order_by_key
    }

    /// Refuses a request if another caller, `source` or topic, or an ordinary event, has had its `id` answered at the
    /// same reply topic. Refuses an ordinary event whose reply would answer a request, unless it passes that request on.
    pub(super) async fn make(
        self,
        core: &Core,
        partitions: &Partitions,
        context: &Context,
        topic: &Topic,
    ) -> Result<(), Problem> {
        if self.ends_order_by_key {
            let marked = core.control.propose_with(Command::EndOrderByKey(topic.id), Retry::Always).await;
            marked.map_err(|problem| Problem::new(problem.code, problem.detail))?;
        }
        let Some(source) = self.claims.first().map(|first| first.source) else { return Ok(()) };
        let asker = match self.replies {
            Some(_) => Asker::Request { principal: principal_of(context), source, topic: topic.name.clone() },
            None => Asker::Publishers,
        };
        let Some(index) = first_refused(core, partitions, context, &asker, self.claims).await? else { return Ok(()) };
        let conflict =
            |cause| Problem::new(Code::Conflict, format!("{cause}, and a reply names only the id; use a random one"));
        Err(match self.replies {
            Some(replies) => conflict(format!("another event has used this id with the reply topic {replies:?}")),
            None => conflict("a request has used this id with the same replyto".to_owned()).at_event(index),
        })
    }
}

fn principal_of(context: &Context) -> Hash {
    hash(&context.principal().to_string())
}

/// The place of an event whose `id` is another's. Nothing has been published yet, so no error leaves that in doubt.
async fn first_refused(
    core: &Core,
    partitions: &Partitions,
    context: &Context,
    asker: &Asker,
    claims: Vec<Claim>,
) -> Result<Option<u32>, Problem> {
    let certain = |problem: Problem| Problem::new(problem.code, problem.detail);
    let topic = claims_topic(core).await.map_err(certain)?;
    let mut shares: BTreeMap<_, Vec<Claim>> = BTreeMap::new();
    for claim in claims {
        let partition = partition_for_identity(SOURCE, &hex::encode(claim.key), topic.partition_count());
        shares.entry(partition).or_default().push(claim);
    }
    let refusals = shares.iter().map(async |(&partition, claims)| {
        let register = Register { core, partitions, context, asker, group: topic.group(partition) };
        for claims in claims.chunks(CLAIMS_PER_BATCH) {
            if let Some(index) = register.enter(claims).await? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    });
    Ok(try_join_all(refusals).await.map_err(certain)?.into_iter().flatten().min())
}

/// One partition of claims, as one asker uses it.
struct Register<'a> {
    core: &'a Core,
    partitions: &'a Partitions,
    context: &'a Context,
    asker: &'a Asker,
    group: GroupId,
}

impl Register<'_> {
    async fn enter(&self, claims: &[Claim]) -> Result<Option<u32>, Problem> {
        let appended = self.append(claims.iter().map(|claim| claim.key), Dedup::Identity).await?;
        let (mut renewed, mut read) = (BTreeSet::new(), BTreeMap::new());
        for (at, claim) in claims.iter().enumerate() {
            let ((first, is_taken), (second, has_asked)) = (appended.position(2 * at), appended.position(2 * at + 1));
            if is_taken && (!has_asked || second != first + 1) {
                if !read.contains_key(&first) {
                    read = self.askers_around(first).await?;
                }
                match read.get(&first) {
                    Some(holder) if holder == self.asker => {}
                    Some(holder) if self.passes_on(claim, holder) => continue,
                    _ => return Ok(Some(claim.index)),
                }
            }
            if is_taken || has_asked {
                renewed.insert(claim.key);
            }
        }
        // The window counts from when an event was stored, so a claim that is used again is stored again.
        if !renewed.is_empty() {
            self.append(renewed.into_iter(), Dedup::Content).await?;
        }
        Ok(None)
    }

    /// Each call's events have a content of their own.
    async fn append(&self, keys: impl Iterator<Item = Hash>, dedup: Dedup) -> Result<Appended, Problem> {
        let data = postcard::to_stdvec(&(self.asker, self.core.runtime.random())).expect("an asker serialises");
        let mut batch = BatchBuilder::new();
        for id in keys.flat_map(|key| [key, hash(&(key, self.asker))]).map(hex::encode) {
            batch.push(EventBuilder::new(&id, SOURCE, "claim").data(Data::Bytes(&data)).build(&Limits::FORMAT)?.view());
        }
        self.partitions
            .writer
            .append_with(self.group, dedup, |producer, sequence| batch.finish(producer, sequence))
            .await
    }

    /// Of the claims in the batch that holds `offset`, unless retention has dropped it.
    async fn askers_around(&self, offset: Offset) -> Result<BTreeMap<Offset, Asker>, Problem> {
        let chunk = self.partitions.reader.read_latest(self.group, offset, 1).await?;
        let asker = |event: SharedEvent| match event.view().data() {
            Data::Bytes(data) => postcard::from_bytes(data).ok(),
            _ => None,
        };
        Ok(chunk.events_from(Offset(0)).filter_map(|(offset, event)| Some((offset, asker(event.ok()?)?))).collect())
    }

    /// Whether an ordinary event is the holder's request, published again by its sender or by one of its consumers.
    fn passes_on(&self, claim: &Claim, holder: &Asker) -> bool {
        let (Asker::Publishers, Asker::Request { principal, source, topic }) = (self.asker, holder) else {
            return false;
        };
        let consumes = || self.context.may_within(Action::Consume, topic, Scope::AnySubscription);
        *source == claim.source && (*principal == principal_of(self.context) || consumes())
    }
}

async fn claims_topic(core: &Core) -> Result<Rc<Topic>, Problem> {
    let find = || core.view.state().topics.named(SYSTEM_TENANT, TOPIC).cloned();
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
    let placement = placement::for_new_topic(&core.view.state(), PARTITIONS, REPLICAS);
    let command = Command::PutTopic { tenant: SYSTEM_TENANT, name: TOPIC.into(), change, placement };
    let Outcome::Topic { topic, .. } = core.control.propose(command).await? else { return unexpected() };
    await_leaders(core, topic).await;
    find().ok_or_else(|| Problem::unavailable("a restore has begun"))
}
