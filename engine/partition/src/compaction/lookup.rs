//! Finding a key's latest event: in one partition on its leader, and in a topic from any core.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weirline_control::{Order, Topic};
use weirline_core::{Code, Core, Problem, Request, Retry};
use weirline_record::{Batch, Block, Event, Events, KeyDigest, Offset, PartitionId, TopicId};
use weirline_replica::GroupId;

use super::indexer;
use super::table::Latest;
use crate::replicas::{Replica, Replicas};
use crate::{history, serve};

const ASKED_AT_ONCE: usize = 64;
/// The most digests in one [`FindKeys`].
pub(super) const MOST_DIGESTS: usize = 256;

/// A key's latest event. One without data is its deletion.
#[derive(Clone, Debug)]
pub struct KeyEvent {
    pub partition: PartitionId,
    pub offset: Offset,
    pub stored_ms: u64,
    pub event: Event,
}

/// To a partition's leader: the last event that it has with this key.
#[derive(Clone, Serialize, Deserialize)]
struct ReadKey {
    group: GroupId,
    key: Bytes,
}

#[derive(Default, Serialize, Deserialize)]
struct KeyAnswer {
    /// Its offset and time.
    place: Option<(Offset, u64)>,
    #[serde(skip)]
    event: Vec<Bytes>,
}

impl Request for ReadKey {
    const NAME: &'static str = "compaction.read_key";
    type Response = KeyAnswer;

    fn response_payload(answer: &mut KeyAnswer) -> Option<&mut Vec<Bytes>> {
        Some(&mut answer.event)
    }
}

/// To a partition's leader: the offset of the last event with each of these sorted digests.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FindKeys {
    pub(super) group: GroupId,
    pub(super) digests: Vec<KeyDigest>,
    /// Only where that event is still there, and is no deletion.
    pub(super) only_values: bool,
}

impl Request for FindKeys {
    const NAME: &'static str = "compaction.find_keys";
    type Response = Vec<Option<Offset>>;
}

pub(super) fn register(core: &Core, replicas: &Rc<Replicas>) {
    core.peers.handle(replicas, |replicas, request| async move { read_key(&replicas, request).await });
    core.peers.handle(replicas, |replicas, request| async move { find_keys(&replicas, request).await });
}

/// What the index has for `digests`, once it covers every event that was acknowledged before the call.
async fn find(replicas: &Replicas, replica: &Replica, digests: &[KeyDigest]) -> Result<Vec<Option<Latest>>, Problem> {
    let (core, limit) = (&replicas.core, replicas.core.settings.timing.request_timeout() / 3);
    let end = core.runtime.timeout(limit, serve::confirmed_end(replicas, replica.id)).await;
    indexer::reach(replicas, replica, end.ok_or_else(|| core.leaders.not_leader(replica.id))??, limit).await?;
    replica.compaction.index.find(&*core.disk, digests).await.map_err(|error| {
        replicas.compactions.wake.notify();
        Problem::unavailable(format!("the key index of {} cannot be read: {error}", core.leaders.name_of(replica.id)))
    })
}

/// The event at `offset` and the time at which it was stored, unless it has gone.
async fn event_at(replicas: &Replicas, replica: &Replica, offset: Offset) -> Result<Option<(Block, u64)>, Problem> {
    if offset < replica.start_offset(&replicas.core) {
        return Ok(None);
    }
    let entries = history::read(replicas, replica, offset, 1).await?;
    let Some(entry) = entries.first().filter(|entry| entry.offset <= offset) else { return Ok(None) };
    let mut before = (offset.0 - entry.offset.0) as u32;
    for mut block in Batch::trusted(entry.data.clone()).iter().flat_map(Batch::blocks) {
        if before < block.count() {
            block.split_to(before);
            return Ok(Some((block.split_to(1), entry.timestamp_ms)));
        }
        before -= block.count();
    }
    Ok(None)
}

async fn read_key(replicas: &Replicas, ReadKey { group, key }: ReadKey) -> Result<KeyAnswer, Problem> {
    let (replica, digest, mut gone) = (replicas.led_and_current(group)?, KeyDigest::of(&key), None);
    // An event that has gone may have been replaced since the index was read, so that is read again.
    while let Some(Latest { offset, .. }) = find(replicas, &replica, &[digest]).await?[0]
        && gone.replace(offset) != Some(offset)
    {
        let Some((block, stored_ms)) = event_at(replicas, &replica, offset).await? else { continue };
        let events = block.open().map_err(|cause| {
            let name = replicas.core.leaders.name_of(group);
            Problem::new(
                Code::Conflict,
                format!("the key's event, at offset {offset} of {name}, is unreadable: {cause}"),
            )
        })?;
        if events.iter().all(|event| event.head().key() == Some(&key[..])) {
            return Ok(KeyAnswer { place: Some((offset, stored_ms)), event: vec![events.encoded()] });
        }
    }
    Ok(KeyAnswer::default())
}

async fn find_keys(replicas: &Replicas, request: FindKeys) -> Result<Vec<Option<Offset>>, Problem> {
    let FindKeys { group, digests, only_values } = request;
    if digests.len() > MOST_DIGESTS || !digests.is_sorted() {
        return Err(Problem::invalid(format!("at most {MOST_DIGESTS} keys can be sought at once, in order")));
    }
    let (replica, mut offsets) = (replicas.led_and_current(group)?, Vec::new());
    for latest in find(replicas, &replica, &digests).await? {
        offsets.push(match latest {
            Some(Latest { is_deletion: true, .. }) if only_values => None,
            Some(Latest { offset, .. }) if only_values => event_at(replicas, &replica, offset).await?.map(|_| offset),
            latest => latest.map(|latest| latest.offset),
        });
    }
    Ok(offsets)
}

fn topic_of(core: &Core, id: TopicId) -> Result<Rc<Topic>, Problem> {
    core.view.state().topics.get(id).cloned().ok_or_else(|| Problem::new(Code::NotFound, "the topic has been deleted"))
}

/// Between partitions, an event from after a growth is the later one. Otherwise only their leaders' clocks can tell.
fn rank(topic: &Topic, found: &KeyEvent) -> (usize, u64, PartitionId) {
    (topic.generation_at(found.partition, found.offset), found.stored_ms, found.partition)
}

async fn ask(core: &Core, group: GroupId, key: Bytes) -> Result<Option<KeyEvent>, Problem> {
    let KeyAnswer { place, mut event } = core.leaders.call(group, ReadKey { group, key }, Retry::Always).await?;
    let event = event.pop().and_then(|bytes| Events::trusted(bytes, 1).into_iter().next());
    Ok(place.zip(event).map(|((offset, stored_ms), event)| KeyEvent {
        partition: group.partition,
        offset,
        stored_ms,
        event,
    }))
}

/// The latest event with `key` of those that were acknowledged before the call, or a later one. This core must have
/// caught up with the control state since the call began, or it may not know of every partition that has the key.
pub async fn latest_of_key(core: &Core, id: TopicId, key: &[u8]) -> Result<Option<KeyEvent>, Problem> {
    let (key, mut before) = (Bytes::copy_from_slice(key), None::<Option<KeyEvent>>);
    loop {
        let topic = topic_of(core, id)?;
        let homes = BTreeSet::from_iter(topic.homes_of_key(&key).into_iter().map(|(partition, _)| partition));
        let asked = stream::iter(&homes).map(|&home| ask(core, topic.group(home), key.clone()));
        let found: Vec<Option<KeyEvent>> = asked.buffer_unordered(ASKED_AT_ONCE).try_collect().await?;
        let latest = found.into_iter().flatten().max_by_key(|found| rank(&topic, found));
        let is_at_home = |found: &KeyEvent| {
            topic.settings.order == Order::Key
                && topic.generation_at(found.partition, found.offset) == topic.growths.len()
        };
        if topic_of(core, id)?.growths.len() != topic.growths.len() {
            continue;
        }
        if latest.as_ref().map_or(homes.len() == 1 && topic.growths.is_empty(), |it| homes.len() == 1 || is_at_home(it))
        {
            return Ok(latest);
        }
        // Partitions answer at different moments, between which one may drop what another has come to stand for. What
        // two rounds in a row agree on has not been missed so.
        match (before.take(), latest) {
            (Some(None), None) => return Ok(None),
            (Some(Some(first)), Some(second)) => {
                return Ok([first, second].into_iter().max_by_key(|found| (rank(&topic, found), found.offset)));
            }
            (_, latest) => before = Some(latest),
        }
    }
}
