//! The engine's types as the wire's, and back. The two are apart so that the engine can change while the wire cannot.

use weirline_broker::delivery::{self, CursorRef, SettleStatus};
use weirline_broker::{self as broker, Appended, Problem, TopicRoute};
use weirline_wire::{Code, Cursor, DeliveryRange, Failure, Grown, Placement, Route, Settlement, Status, Target};

pub fn failure(problem: Problem) -> Failure {
    let code = match problem.code {
        broker::Code::Invalid | broker::Code::InvalidFilter | broker::Code::MediaType => Code::InvalidRequest,
        broker::Code::InvalidEvent => Code::InvalidEvent,
        broker::Code::Unauthenticated => Code::Unauthenticated,
        broker::Code::Forbidden => Code::Forbidden,
        broker::Code::NotFound => Code::NotFound,
        broker::Code::Conflict | broker::Code::TopologyOff | broker::Code::PreconditionFailed => Code::Conflict,
        broker::Code::TooLarge => Code::TooLarge,
        broker::Code::Quota => Code::QuotaExceeded,
        broker::Code::Unavailable | broker::Code::Timeout => Code::Unavailable,
        broker::Code::NotLeader => Code::NotLeader,
        broker::Code::Redirect => Code::Redirect,
        broker::Code::Fenced => Code::Fenced,
        broker::Code::Archive => Code::Unavailable,
        broker::Code::DiskFull => Code::DiskFull,
        broker::Code::TopicFull => Code::TopicFull,
        broker::Code::OutOfSequence => Code::OutOfSequence,
        broker::Code::UnknownProducer => Code::UnknownProducer,
        broker::Code::Misrouted => Code::Misrouted,
    };
    Failure {
        code,
        outcome_unknown: problem.outcome_unknown(),
        retry_after_ms: problem.retry_after().map_or(0, |wait| wait.as_millis().try_into().unwrap_or(u32::MAX)),
        redirect: problem.redirect.map(|redirect| redirect.node),
        detail: problem.detail,
    }
}

pub fn placement(appended: Appended) -> Placement {
    let scheduled = appended.scheduled.iter().zip(0..).filter(|(waits, _)| **waits).map(|(_, index)| index).collect();
    let grown = appended.grown_to.map(|partitions| Grown { partitions, elsewhere: appended.elsewhere });
    Placement { offset: appended.offset, positions: appended.positions.unwrap_or_default(), scheduled, grown }
}

pub fn route(route: TopicRoute) -> Route {
    let leaders =
        route.partitions.into_iter().map(|leader| leader.map(|it| Target { node: it.node, address: it.quic }));
    Route {
        topic: route.id,
        by_identity: route.route_by_identity,
        key_hash: route.key_hash,
        leaders: leaders.collect(),
    }
}

/// The wire's range has no field for the round. Its halves ride above these bits of the two ids, which a client echoes
/// and a counter will never reach.
const ID_BITS: u32 = 48;

pub(crate) fn range_out(range: delivery::DeliveryRange) -> DeliveryRange {
    let delivery::DeliveryRange { cursor, replay, offset, count, attempt, round } = range;
    let CursorRef { mut subscription, mut subscriber, partition, epoch } = cursor;
    subscription.0 |= u64::from(round >> 16) << ID_BITS;
    subscriber.0 |= u64::from(round & 0xffff) << ID_BITS;
    DeliveryRange { cursor: Cursor { subscription, subscriber, partition, epoch }, replay, attempt, offset, count }
}

pub(crate) fn range_in(range: DeliveryRange) -> delivery::DeliveryRange {
    let DeliveryRange { cursor, replay, offset, count, attempt } = range;
    let Cursor { mut subscription, mut subscriber, partition, epoch } = cursor;
    let round = ((subscription.0 >> ID_BITS) << 16 | subscriber.0 >> ID_BITS) as u32;
    subscription.0 &= (1 << ID_BITS) - 1;
    subscriber.0 &= (1 << ID_BITS) - 1;
    let cursor = CursorRef { subscription, subscriber, partition, epoch };
    delivery::DeliveryRange { cursor, replay, attempt, round, offset, count }
}

pub(crate) fn settlement(settlement: Settlement) -> delivery::Settlement {
    match settlement {
        Settlement::Ack => delivery::Settlement::Ack,
        Settlement::Nack { delay_ms, reason } => delivery::Settlement::Nack { delay_ms, reason },
        Settlement::Extend => delivery::Settlement::Extend,
        Settlement::Release { delay_ms } => delivery::Settlement::Release { delay_ms },
    }
}

pub(crate) fn statuses(statuses: Vec<SettleStatus>) -> Vec<Status> {
    let status = |status| match status {
        SettleStatus::Ok => Status::Ok,
        SettleStatus::Stale => Status::Stale,
        SettleStatus::Unknown => Status::Unknown,
    };
    statuses.into_iter().map(status).collect()
}
