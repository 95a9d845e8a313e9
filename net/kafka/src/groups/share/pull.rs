//! Taking events for a share session, from whichever of its topics has some first.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use uuid::Uuid;
use weirline_broker::delivery::{LedPull, Pulled, Run};
use weirline_broker::{Code, Problem, TopicInfo};

use super::Key;
use super::acquired::offsets;
use super::session::ShareSession;
use crate::brokers;
use crate::call::Call;
use crate::errors::Refusal;

const LONGEST_WAIT: Duration = Duration::from_secs(30);
const MOST_BYTES: usize = 4 << 20;
/// More than a record takes beyond its event.
const RECORD_BYTES: usize = 256;

pub(super) struct Wanted {
    pub records: usize,
    pub bytes: usize,
    pub wait: Duration,
}

#[derive(Default)]
pub(super) struct Taken {
    /// In the order of their offsets.
    pub runs: BTreeMap<Key, Vec<Run>>,
    pub refusals: BTreeMap<Key, Refusal>,
}

/// Refuses a partition that another core leads.
pub(super) fn check_led(call: &Call<'_>, topic: &Result<TopicInfo, Refusal>, index: i32) -> Result<(), Refusal> {
    let topic = topic.as_ref().map_err(Refusal::clone)?;
    let leader = call.broker.directory().leader(topic, brokers::partition_of(topic, index)?);
    if leader.is_some_and(|leader| leader.address == brokers::own(call)) {
        return Ok(());
    }
    Err(Refusal::new(ResponseError::NotLeaderOrFollower, "another broker leads the partition"))
}

/// The pulls that have events when the first has. The others are called off.
async fn race(
    call: &Call<'_>,
    session: &ShareSession,
    topics: &[(Uuid, TopicInfo)],
    wanted: &Wanted,
) -> (Vec<(Uuid, Pulled)>, Vec<(Uuid, Problem)>) {
    let (mut hasher, shares) = (DefaultHasher::new(), topics.len().max(1));
    session.member.hash(&mut hasher);
    let request = LedPull {
        max_events: (wanted.records / shares) as u32,
        max_bytes: wanted.bytes.min(MOST_BYTES) / shares,
        wait: wanted.wait.min(LONGEST_WAIT),
        consumer: hasher.finish(),
    };
    let pull = async |(uuid, topic): &(Uuid, TopicInfo)| {
        (*uuid, call.broker.consumers().pull_led(call.context, topic.name(), &session.group, request).await)
    };
    let (mut pulls, mut full, mut failed) =
        (FuturesUnordered::from_iter(topics.iter().map(pull)), Vec::new(), Vec::new());
    loop {
        match if full.is_empty() { pulls.next().await } else { pulls.next().now_or_never().flatten() } {
            Some((_, Ok(pulled))) if pulled.deliveries.runs.is_empty() => {}
            Some((uuid, Ok(pulled))) => full.push((uuid, pulled)),
            Some((uuid, Err(problem))) => failed.push((uuid, problem)),
            None => break,
        }
    }
    drop(pulls);
    let runs = full.iter().flat_map(|(_, pulled)| &pulled.deliveries.runs);
    let bytes = runs.map(|run| run.events.size() + RECORD_BYTES * run.range.count as usize).sum();
    if bytes > 0 {
        call.answer_memory(bytes, bytes).await;
    }
    (full, failed)
}

pub(super) async fn take(call: &Call<'_>, session: &mut ShareSession, wanted: Wanted) -> Taken {
    let (mut taken, mut topics, runtime) = (Taken::default(), Vec::new(), call.broker.runtime());
    let (keys, deadline) =
        (Vec::from_iter(session.partitions.iter().copied()), runtime.now() + wanted.wait.min(LONGEST_WAIT));
    for keys in keys.chunk_by(|one, next| one.0 == next.0) {
        let (topic, before) = (session.topic(call, keys[0].0), taken.refusals.len());
        taken.refusals.extend(keys.iter().filter_map(|&key| Some((key, check_led(call, &topic, key.1).err()?))));
        topics
            .extend(topic.ok().filter(|_| taken.refusals.len() < before + keys.len()).map(|topic| (keys[0].0, topic)));
    }
    let turn = call.connection.fetches.replace(call.connection.fetches.get().wrapping_add(1));
    let first = turn.checked_rem(topics.len()).unwrap_or(0);
    topics.rotate_left(first);
    topics.truncate(wanted.records);
    let (full, failed) = call.unless_interrupted(race(call, session, &topics, &wanted)).await.unwrap_or_default();
    // A subscription that is missing comes with the member's next heartbeat, and a lease with time.
    for (uuid, problem) in failed.into_iter().filter(|(_, it)| !matches!(it.code, Code::NotFound | Code::Unavailable)) {
        let keys = session.partitions.range((uuid, i32::MIN)..=(uuid, i32::MAX));
        taken.refusals.extend(keys.map(|&key| (key, problem.clone().into())));
    }

    let mut unwanted = Vec::new();
    for (uuid, pulled) in full {
        let mut runs = pulled.keep().runs;
        runs.sort_by_key(|run| run.range.offset);
        for run in runs {
            let key = (uuid, run.range.cursor.partition.0 as i32);
            // A replayed dead letter can meet its own event, after a seek.
            let last = taken.runs.get(&key).and_then(|runs| runs.last());
            let is_twice = last.is_some_and(|last| offsets(&last.range).end > run.range.offset.0);
            if is_twice || !session.partitions.contains(&key) || taken.refusals.contains_key(&key) {
                unwanted.push((key, run.range));
            } else {
                session.acquired.add(key, run.range);
                taken.runs.entry(key).or_default().push(run);
            }
        }
    }
    session.hand_back(call, unwanted).await;
    if taken.runs.is_empty() {
        call.release_answer_memory();
        // The client asks again at once, so an early answer would make it spin.
        call.unless_interrupted(runtime.sleep(deadline.saturating_sub(runtime.now()))).await;
    }
    taken
}
