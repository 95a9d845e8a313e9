//! A member's share session at one core: the partitions that it fetches, and what it says about its deliveries.
//!
//! It lives in its connection. If that is lost, the open deliveries time out, and so become suspects like any others.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;
use weirline_broker::delivery::{DeliveryRange, SettleStatus, Settlement};
use weirline_broker::{Action, Code, Scope, TopicInfo, TopicKey};

use super::Key;
use super::acquired::Acquired;
use crate::brokers;
use crate::call::Call;
use crate::errors::Refusal;

pub(super) const OPENING: i32 = 0;
pub(super) const CLOSING: i32 = -1;
pub(super) const MOST_PARTITIONS: usize = 16_384;

/// What each of Kafka's types of acknowledgement is to us: a gap, accept, release, reject and renew. No delivery is a
/// gap, so a client that has found one is given the event again.
const SETTLEMENTS: [Settlement; 5] = [
    Settlement::Release { delay_ms: None },
    Settlement::Ack,
    Settlement::Nack { delay_ms: None, reason: None },
    Settlement::Reject,
    Settlement::Extend,
];
const HAND_BACK: usize = 0;

/// The first and the last offset, and one type for all or one for each.
pub(super) type Batch = (i64, i64, Vec<i8>);
pub(super) type Outcomes = BTreeMap<Key, Result<(), Refusal>>;

pub(crate) struct ShareSession {
    pub(super) group: String,
    pub(super) member: String,
    /// Of the next request.
    epoch: i32,
    pub(super) partitions: BTreeSet<Key>,
    pub(super) acquired: Acquired,
}

fn invalid_state() -> Refusal {
    Refusal::new(ResponseError::InvalidRecordState, "the member does not hold these records; they come again")
}

fn are_valid(batches: &[Batch]) -> bool {
    let is_valid = |&(first, last, ref types): &Batch| {
        (0..=last).contains(&first)
            && (types.len() == 1 || types.len() as u64 == last.abs_diff(first) + 1)
            && types.iter().all(|&kind| (kind as usize) < SETTLEMENTS.len())
    };
    batches.iter().all(is_valid) && batches.windows(2).all(|pair| pair[0].1 < pair[1].0)
}

impl ShareSession {
    /// The connection's session, moved on by one request. The caller puts it back, unless it closes.
    pub(super) async fn resume(
        call: &Call<'_>,
        (group, member): (Option<GroupId>, Option<StrBytes>),
        epoch: i32,
    ) -> Result<ShareSession, Refusal> {
        let is_sound = |text: &&str| (1..=255).contains(&text.len());
        let ids = group.as_ref().map(|it| it.as_str()).filter(is_sound).zip(member.as_deref().filter(is_sound));
        let (group, member) = ids.ok_or_else(|| {
            Refusal::new(ResponseError::InvalidRequest, "a group and a member of 1 to 255 bytes are needed")
        })?;
        match call.connection.share_session.take() {
            former if epoch == OPENING => {
                if let Some(former) = former {
                    former.close(call).await;
                }
                let (group, member, (partitions, acquired)) = (group.to_owned(), member.to_owned(), Default::default());
                Ok(ShareSession { group, member, epoch: 1, partitions, acquired })
            }
            Some(session) if (&*session.group, &*session.member) == (group, member) => {
                if epoch == session.epoch || epoch == CLOSING {
                    return Ok(ShareSession { epoch: session.epoch.checked_add(1).unwrap_or(1), ..session });
                }
                call.connection.share_session.set(Some(session));
                Err(Refusal::new(ResponseError::InvalidShareSessionEpoch, "the session is in another epoch"))
            }
            other => {
                call.connection.share_session.set(other);
                Err(Refusal::new(ResponseError::ShareSessionNotFound, "this connection has no session of the member"))
            }
        }
    }

    pub(super) async fn suspend(self, call: &Call<'_>, epoch: i32) {
        if epoch == CLOSING { self.close(call).await } else { call.connection.share_session.set(Some(self)) }
    }

    async fn close(mut self, call: &Call<'_>) {
        let keys = self.acquired.keys();
        self.give_up(call, keys).await;
    }

    pub(super) fn topic(&self, call: &Call<'_>, uuid: Uuid) -> Result<TopicInfo, Refusal> {
        let unknown = || Refusal::new(ResponseError::UnknownTopicId, "there is no topic with this id");
        let key = TopicKey::Id(brokers::topic_id(call.broker, uuid).ok_or_else(unknown)?);
        let found = call.broker.directory().topic(call.context, key, Action::Consume, Scope::Subscription(&self.group));
        found.map_err(|problem| if problem.code == Code::NotFound { unknown() } else { problem.into() })
    }

    /// Hands back all that it holds of these partitions, with no attempt counted.
    pub(super) async fn give_up(&mut self, call: &Call<'_>, keys: Vec<Key>) {
        let held =
            keys.into_iter().flat_map(|key| self.acquired.take(key, 0..u64::MAX).into_iter().map(move |it| (key, it)));
        let held = held.collect();
        self.hand_back(call, held).await;
    }

    /// If it fails, they time out.
    pub(super) async fn hand_back(&self, call: &Call<'_>, ranges: Vec<(Key, DeliveryRange)>) {
        self.settle(call, ranges.into_iter().map(|(key, range)| (key, HAND_BACK, range)).collect()).await;
    }

    /// Says how it went with each partition, once that is durable.
    pub(super) async fn acknowledge(&mut self, call: &Call<'_>, partitions: Vec<(Key, Vec<Batch>)>) -> Outcomes {
        let (mut outcomes, mut settling) = (Outcomes::new(), Vec::new());
        for (key, batches) in partitions.into_iter().filter(|(_, batches)| !batches.is_empty()) {
            let outcome = outcomes.entry(key).or_insert(Ok(()));
            if !are_valid(&batches) {
                *outcome = Err(Refusal::new(ResponseError::InvalidRequest, "the acknowledgements are malformed"));
                continue;
            }
            for (first, last, types) in batches {
                let (mut start, end) = (first as u64, last as u64 + 1);
                for alike in types.chunk_by(|one, next| one == next) {
                    let (kind, stop) =
                        (alike[0] as usize, if types.len() == 1 { end } else { start + alike.len() as u64 });
                    let ranges = self.acquired.take(key, start..stop);
                    if ranges.iter().map(|range| u64::from(range.count)).sum::<u64>() < stop - start {
                        *outcome = Err(invalid_state());
                    }
                    if SETTLEMENTS[kind] == Settlement::Extend {
                        ranges.iter().for_each(|&range| self.acquired.add(key, range));
                    }
                    settling.extend(ranges.into_iter().map(|range| (key, kind, range)));
                    start = stop;
                }
            }
        }
        outcomes.extend(self.settle(call, settling).await.into_iter().map(|(key, refusal)| (key, Err(refusal))));
        outcomes
    }

    /// Gives the partitions in which something was not settled.
    async fn settle(&self, call: &Call<'_>, ranges: Vec<(Key, usize, DeliveryRange)>) -> Vec<(Key, Refusal)> {
        let mut requests = BTreeMap::<_, Vec<_>>::new();
        ranges.into_iter().for_each(|(key, kind, range)| requests.entry((key, kind)).or_default().push(range));
        let settle = async |((key, kind), ranges): ((Key, usize), Vec<DeliveryRange>)| {
            let mut settlement = SETTLEMENTS[kind].clone();
            if let Settlement::Nack { reason, .. } = &mut settlement {
                *reason = Some("the consumer released it".to_owned());
            }
            let settled = async {
                let (topic, consumers) = (self.topic(call, key.0)?, call.broker.consumers());
                let statuses = consumers.settle(call.context, topic.name(), &self.group, ranges, settlement).await?;
                if statuses.iter().all(|&status| status == SettleStatus::Ok) { Ok(()) } else { Err(invalid_state()) }
            };
            settled.await.err().map(|refusal| (key, refusal))
        };
        join_all(requests.into_iter().map(settle)).await.into_iter().flatten().collect()
    }
}
