//! The dedup window across a growth. For as long as the window reaches back to it, a leader asks each event's earlier
//! partitions whether they have its id. They take no more events with that key, so the answer stays true.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weirline_control::{Growth, Routing, Topic};
use weirline_core::{Core, Problem, Request, Retry};
use weirline_record::{Batch, Offset, PartitionId};
use weirline_replica::GroupId;

use super::{last_end, marks};
use crate::append::Appender;
use crate::dedup::Key;
use crate::replicas::Replica;
use crate::{queue, repair};

const KEYS_PER_REQUEST: usize = 8192;

/// To a partition's leader: where its window has each of these.
#[derive(Clone, Serialize, Deserialize)]
struct FindIds {
    group: GroupId,
    keys: Vec<Key>,
    /// The answer must cover the events below it.
    end: Offset,
}

impl Request for FindIds {
    const NAME: &'static str = "partition.find_ids";
    type Response = Vec<Option<Offset>>;
}

pub(crate) fn register(appender: &Rc<Appender>) {
    appender.core.peers.handle(appender, |appender, request| async move { find_ids(&appender, request).await });
}

async fn find_ids(appender: &Appender, FindIds { group, keys, end }: FindIds) -> Result<Vec<Option<Offset>>, Problem> {
    let (core, replica) = (&*appender.core, appender.replicas.led(group)?);
    if replica.group.end_offset() < end {
        repair::skip_used_offsets(core, &replica)?;
        return Err(core.leaders.not_leader(group));
    }
    let window = &replica.machine.window;
    window.end_at(replica.group.next_offset());
    let deadline = core.runtime.now() + core.settings.timing.request_timeout() / 3;
    let lookup = queue::look_up(appender, &replica, &keys, deadline).await?;
    let since_ms = replica.dedup_since_ms(core);
    Ok(keys.into_iter().map(|key| window.find(key, since_ms, &lookup)).collect())
}

/// The growths that the window reaches back to.
fn in_window(topic: &Topic, since_ms: u64) -> impl Iterator<Item = &Growth> {
    topic.growths.iter().filter(move |growth| growth.at_ms > since_ms)
}

/// What other partitions have of some keys.
#[derive(Default)]
pub(crate) struct Elsewhere {
    /// How many growths the topic had when they were asked.
    growths: usize,
    found: FxHashMap<Key, (PartitionId, Offset)>,
}

impl Elsewhere {
    /// Whether a leader must ask before it takes a batch. Events stored after `since_ms` are in the window.
    #[inline]
    pub(crate) fn is_needed(core: &Core, replica: &Replica, since_ms: u64) -> bool {
        let reaches_back = |topic: &Rc<Topic>| in_window(topic, since_ms).next().is_some();
        since_ms != u64::MAX && core.view.state().topics.get(replica.id.topic).is_some_and(reaches_back)
    }

    /// Refuses a batch if the topic has grown again since the others were asked about it.
    pub(crate) fn check(&self, core: &Core, topic: &Topic, group: GroupId, since_ms: u64) -> Result<(), Problem> {
        match self.growths != topic.growths.len() && in_window(topic, since_ms).next().is_some() {
            true => Err(marks::paused(core, group)),
            false => Ok(()),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    #[inline]
    pub(crate) fn get(&self, key: Key) -> Option<(PartitionId, Offset)> {
        if self.is_empty() { None } else { self.found.get(&key).copied() }
    }
}

/// What to ask of the other partitions.
pub(crate) struct Questions {
    topic: Option<Rc<Topic>>,
    own: PartitionId,
    earlier: Vec<Routing>,
    keys: BTreeMap<PartitionId, Vec<Key>>,
}

impl Questions {
    pub(crate) fn new(core: &Core, replica: &Replica) -> Questions {
        let (topic, since_ms) = (core.view.state().topics.get(replica.id.topic).cloned(), replica.dedup_since_ms(core));
        let earlier = topic.iter().flat_map(|topic| {
            in_window(topic, since_ms).map(move |it| Routing { partitions: it.partitions_before(), ..topic.routing() })
        });
        let earlier = earlier.collect();
        Questions { topic, own: replica.id.partition, earlier, keys: BTreeMap::new() }
    }

    /// `keys` are those of the batch's events.
    pub(crate) fn add(&mut self, batch: &Batch, keys: &[Key]) {
        #[cfg(feature = "planted-faults")]
        if super::planted::FORGET_EARLIER_PARTITIONS.get() {
            return;
        }
        for routing in self.earlier.iter().filter(|_| !batch.is_kafka()) {
            for (event, &key) in batch.iter().zip(keys) {
                if let Some(home) = routing.home_of(event).filter(|&home| home != self.own) {
                    self.keys.entry(home).or_default().push(key);
                }
            }
        }
    }

    pub(crate) async fn ask(self, core: &Core, deadline: Duration) -> Result<Elsewhere, Problem> {
        let Some(topic) = self.topic else { return Ok(Elsewhere::default()) };
        let limit = deadline.saturating_sub(core.runtime.now()).max(core.settings.timing.heartbeat());
        let ask = async |partition: PartitionId, keys: Vec<Key>| {
            let (group, end) = (topic.group(partition), last_end(&topic, partition));
            let request = FindIds { group, keys: keys.clone(), end };
            // The batch itself has not been touched, whatever became of the question.
            let offsets = core.leaders.call_within(group, request, Retry::Always, limit).await.map_err(|problem| {
                let cause = problem.detail;
                Problem::unavailable(format!("the dedup window needs a partition from before the growth: {cause}"))
            })?;
            let found = keys.into_iter().zip(offsets).filter_map(|(key, offset)| Some((key, (partition, offset?))));
            Ok::<_, Problem>(Vec::from_iter(found))
        };
        let mut asked = Vec::new();
        for (&partition, keys) in &self.keys {
            asked.extend(keys.chunks(KEYS_PER_REQUEST).map(|keys| ask(partition, keys.to_vec())));
        }
        let found = try_join_all(asked).await?.into_iter().flatten().collect();
        Ok(Elsewhere { growths: topic.growths.len(), found })
    }
}
