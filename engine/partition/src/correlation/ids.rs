//! Finding events by their `id` in one partition, at its leader. The indexes only name offsets; the events there decide.
//!
//! A dedup window answers for the offsets that it covers, if the `source` is known. The id index answers for all others.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Problem, Request, Retry};
use weirline_record::{Batch, Event, EventRef, Offset, identity_hash};
use weirline_replica::GroupId;
use weirline_store::Entry;

use super::look_up::{INDEX_PATIENCE, Search};
use super::{Indexes, hash_of};
use crate::replicas::{Replica, Replicas};
use crate::{history, serve};

/// After a look-up, a partition's index is kept up for this long whatever the load.
const IN_USE: Duration = Duration::from_secs(60 * 60);
const OFFSETS_AT_ONCE: usize = 1024;
/// For one search, and for a look-up whose searches meet an index that is behind.
const PATIENCE: Duration = Duration::from_secs(4);
const CATCHING_UP: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// The earliest events with one `id` in one partition.
#[derive(Default, Serialize, Deserialize)]
pub struct Matches {
    /// Each one's offset, and the time when it was stored.
    pub places: Vec<(Offset, u64)>,
    /// One for each place.
    #[serde(skip)]
    pub events: Vec<Bytes>,
    /// A limit ended the search.
    pub truncated: bool,
}

/// To a partition's leader.
#[derive(Clone, Serialize, Deserialize)]
struct FindId {
    group: GroupId,
    id: String,
    source: Option<String>,
    /// Of events, and of their bytes.
    most: (usize, usize),
}

impl Request for FindId {
    const NAME: &'static str = "partition.find_id";
    /// The error says why the leader cannot search. As a problem it would be retried, and then lost.
    type Response = Result<Matches, String>;

    fn response_payload(answer: &mut Result<Matches, String>) -> Option<&mut Vec<Bytes>> {
        answer.as_mut().ok().map(|matches| &mut matches.events)
    }
}

pub struct Ids {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
    search: Search,
}

impl Ids {
    pub(crate) fn new(core: &Rc<Core>, replicas: &Rc<Replicas>, indexes: &Rc<Indexes>) -> Rc<Ids> {
        let ids = Rc::new(Ids { core: core.clone(), replicas: replicas.clone(), search: Search::new(core, indexes) });
        core.peers.handle(&ids, |ids, FindId { group, id, source, most }| async move {
            serve::confirmed_end(&ids.replicas, group).await?;
            let replica = ids.replicas.led(group)?;
            Ok(ids.find_here(&replica, &id, source.as_deref(), most).await)
        });
        ids
    }

    /// It sees every event that was acknowledged before the call, and fails rather than leave one out. It ends with the
    /// event that reaches the `most` events or bytes.
    pub async fn find(
        &self,
        group: GroupId,
        id: &str,
        source: Option<&str>,
        most: (usize, usize),
    ) -> Result<Matches, Problem> {
        let request = FindId { group, id: id.to_owned(), source: source.map(str::to_owned), most };
        let (Core { runtime, leaders, .. }, began) = (&*self.core, self.core.runtime.now());
        loop {
            let found = leaders.call(group, request.clone(), Retry::Always).await;
            match found.map_err(|problem| Problem::new(problem.code, problem.detail))? {
                Ok(matches) => return Ok(matches),
                // Its leader has gone on with the index.
                Err(_) if runtime.now() < began + CATCHING_UP => runtime.sleep(RETRY_DELAY).await,
                Err(why) => {
                    return Err(Problem::unavailable(format!(
                        "{} cannot be searched yet: {why}",
                        leaders.name_of(group)
                    )));
                }
            }
        }
    }

    /// Waits a while for the index to cover what the log has now.
    pub(crate) async fn fill(&self, replica: &Replica) {
        self.search.fill(replica, replica.group.end_offset().0, INDEX_PATIENCE).await;
    }

    pub(crate) async fn find_here(
        &self,
        replica: &Replica,
        id: &str,
        source: Option<&str>,
        (most, most_bytes): (usize, usize),
    ) -> Result<Matches, String> {
        let (runtime, began) = (&self.core.runtime, self.core.runtime.now());
        replica.machine.ids.used_until.update(|until| until.max(began + IN_USE));
        let (Offset(mut from), Offset(mut end)) = (replica.start_offset(&self.core), replica.group.end_offset());
        let mut in_window = Vec::new();
        if let Some(source) = source
            && let Some((covered, offsets)) = replica.machine.window.offsets_of(identity_hash(source, id)).await
            && covered.end >= end
        {
            end = covered.start;
            in_window = Vec::from_iter(offsets.into_iter().filter(|&offset| offset >= from.max(end)));
        }
        let (mut matches, mut bytes, mut at_hand) = (Matches::default(), 0, None::<Entry>);
        while from < end || !in_window.is_empty() {
            let mut offsets = BTreeSet::new();
            if from < end {
                self.search.look_up(replica, hash_of(id), (from..end, OFFSETS_AT_ONCE), &mut offsets).await?;
                from = offsets.last().filter(|_| offsets.len() == OFFSETS_AT_ONCE).map_or(end, |last| last + 1);
            } else {
                offsets.extend(in_window.drain(..));
            }
            for offset in offsets.into_iter().map(Offset) {
                if at_hand.as_ref().is_none_or(|entry| entry.end_offset() <= offset) {
                    if runtime.now() > began + PATIENCE {
                        return Err("too many events have this id, and reading them took too long".to_owned());
                    }
                    let entries = history::read(&self.replicas, replica, offset, 1).await.map_err(|it| it.detail)?;
                    at_hand = entries.into_iter().next();
                    runtime.yield_now().await;
                }
                let Some(entry) = &at_hand else { continue };
                let Some(event) = event_at(entry, offset, id, source) else { continue };
                if matches.places.len() == most || bytes >= most_bytes {
                    return Ok(Matches { truncated: true, ..matches });
                }
                bytes += event.bytes().len();
                matches.places.push((offset, entry.timestamp_ms));
                matches.events.push(event.into_bytes());
            }
        }
        Ok(matches)
    }
}

/// `None` also if it is another event, or is gone.
fn event_at(entry: &Entry, offset: Offset, id: &str, source: Option<&str>) -> Option<Event> {
    let (batch, mut at) = (Batch::trusted(entry.data.clone()).ok()?, offset.0.checked_sub(entry.offset.0)? as usize);
    let block = batch.blocks().find(|block| {
        let rest = at.checked_sub(block.count() as usize);
        at = rest.unwrap_or(at);
        rest.is_none()
    })?;
    let head = block.iter().nth(at).filter(|head| head.id() == id && source.is_none_or(|it| it == head.source()))?;
    match block.open() {
        Ok(events) => events.iter().nth(at).map(EventRef::to_event),
        Err(cause) => Some(head.without_data(&cause)),
    }
}
