//! Taking each range of a settlement to the core that holds its cursor.

use std::collections::BTreeMap;
use std::future::Future;
use std::rc::Rc;

use futures_util::future::{Either, join_all, try_join_all};
use serde::{Deserialize, Serialize};
use weirline_control::State;
use weirline_core::{Code, Problem};
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{Cursor, SubscriberKey};
use weirline_record::{Address, CoreId, NodeId, SubscriptionId};
use weirline_replica::GroupId;

use crate::handle::Handle;
use crate::parts::{Parts, Target, redirect_to_holder};
use crate::session::Sessions;
use crate::{DeliveryRange, SettleStatus, Settlement};

/// For each session, the places of its ranges in the settlement.
type Shares = BTreeMap<(CoreId, SubscriberKey), Vec<usize>>;
type Statuses = Result<Vec<SettleStatus>, Problem>;

/// The holder that made a delivery, or its status if no core holds its epoch.
fn holder_of(state: &State, subscription: SubscriptionId, range: &DeliveryRange) -> Result<Address, SettleStatus> {
    let is_sound = range.cursor.subscription == subscription && range.positions().is_some();
    let assignment = state.delivery.assignment(range.cursor.id());
    let assignment =
        assignment.filter(|it| is_sound && range.cursor.epoch <= it.tenure.epoch).ok_or(SettleStatus::Unknown)?;
    assignment.holder().filter(|_| range.cursor.epoch == assignment.tenure.epoch).ok_or(SettleStatus::Stale)
}

/// Starts each share now. The future fills in their statuses.
fn settle_shares(
    sessions: &Sessions,
    (ranges, settlement): (&[DeliveryRange], &Settlement),
    shares: Shares,
    mut statuses: Vec<SettleStatus>,
) -> impl Future<Output = Statuses> + use<> {
    let start = |(&(core, key), places): (&(CoreId, SubscriberKey), &Vec<usize>)| {
        let (ranges, settlement) = (places.iter().map(|&at| ranges[at]).collect(), settlement.clone());
        sessions.siblings.on(core, move |sessions| sessions.settle(key, ranges, settlement))
    };
    let settled = join_all(shares.iter().map(start).collect::<Vec<_>>());
    async move {
        for (places, settled) in shares.values().zip(settled.await) {
            places.iter().zip(settled?).for_each(|(&at, status)| statuses[at] = status);
        }
        Ok(statuses)
    }
}

/// A client that has lost one of its streams to a node sends that stream's settlements over another.
pub(crate) fn by_stream(
    handle: &Handle,
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
) -> impl Future<Output = Statuses> + use<> {
    let (Handle { sessions, key, core: own, .. }, core) = (handle, &handle.sessions.parts.core);
    let (state, key) = (core.view.state(), *key);
    let core_of = |range: &DeliveryRange| {
        let holder = holder_of(&state, key.subscription, range).ok();
        holder.filter(|it| it.node == core.address.node && range.cursor.key() == key).map_or(*own, |it| it.core)
    };
    if ranges.iter().all(|range| core_of(range) == *own) {
        return Either::Left(sessions.siblings.on(*own, move |sessions| sessions.settle(key, ranges, settlement)));
    }
    let mut shares = Shares::new();
    ranges.iter().enumerate().for_each(|(at, range)| shares.entry((core_of(range), key)).or_default().push(at));
    Either::Right(settle_shares(sessions, (&ranges, &settlement), shares, vec![SettleStatus::Unknown; ranges.len()]))
}

pub(crate) async fn by_request(
    sessions: &Rc<Sessions>,
    target: &Target,
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
) -> Statuses {
    let (parts, me) = (&sessions.parts, sessions.parts.core.address.node);
    let locate = || Vec::from_iter(ranges.iter().map(|range| holder_of(&parts.core.view.state(), target.id, range)));
    let mut holders = locate();
    if holders.iter().any(|holder| holder.map_or_else(|it| it != SettleStatus::Stale, |it| it.node != me)) {
        parts.core.control.catch_up().await?;
        holders = locate();
    }
    let (mut statuses, mut here, mut elsewhere) = (vec![SettleStatus::Ok; ranges.len()], Shares::new(), Vec::new());
    for (at, holder) in holders.into_iter().enumerate() {
        match holder {
            Ok(holder) if holder.node == me => here.entry((holder.core, ranges[at].cursor.key())).or_default().push(at),
            Ok(holder) => elsewhere.push((ranges[at], holder.node)),
            Err(status) => statuses[at] = status,
        }
    }
    let holder = next_holder(parts, &elsewhere, &settlement).await?;
    if settlement == Settlement::Extend && holder.is_some() && !here.is_empty() {
        // An extend leaves no trace for the other node to find, so it would be sent back and forth.
        let detail = "these deliveries are held by several nodes; extend those of each pull in a request of their own";
        return Err(Problem::new(Code::Conflict, detail));
    }
    let statuses = settle_shares(sessions, (&ranges, &settlement), here, statuses).await?;
    holder.map_or(Ok(statuses), |holder| Err(redirect_to_holder(&parts.core.view.state(), holder)))
}

/// A node that has to hear of the settlement, because it would change one of its cursors.
async fn next_holder(
    parts: &Parts,
    elsewhere: &[(DeliveryRange, NodeId)],
    settlement: &Settlement,
) -> Result<Option<NodeId>, Problem> {
    let mut by_group = BTreeMap::<GroupId, Vec<_>>::new();
    for &(range, node) in elsewhere {
        if let Some(group) = parts.groups.of_cursor(range.cursor.id()) {
            by_group.entry(group).or_default().push((range, node));
        }
    }
    let ask = |(group, ranges)| parts.groups.ask(group, AskNextHolder { ranges, settlement: settlement.clone() });
    Ok(try_join_all(by_group.into_iter().map(ask)).await?.into_iter().flatten().last())
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskNextHolder {
    ranges: Vec<(DeliveryRange, NodeId)>,
    settlement: Settlement,
}

impl Query for AskNextHolder {
    const NAME: &'static str = "delivery.next_holder";
    type Answer = Option<NodeId>;

    fn answer(self, reading: Reading<'_>) -> Option<NodeId> {
        let is_durable = |range: &DeliveryRange| {
            let cursor = reading.cursor(range.cursor.id()).filter(|cursor| cursor.tenure.epoch == range.cursor.epoch);
            cursor.is_some_and(|cursor| changes_nothing(&cursor, range, &self.settlement))
        };
        self.ranges.iter().rfind(|(range, _)| !is_durable(range)).map(|&(_, node)| node)
    }
}

fn changes_nothing(cursor: &Cursor, range: &DeliveryRange, settlement: &Settlement) -> bool {
    let Some((lane, positions)) = range.positions() else { return true };
    let has_seen = |attempt, round| cursor.progress(lane).has_seen(positions, attempt, round);
    match settlement {
        Settlement::Ack => {
            let offsets = range.offset.0..range.offset.0.saturating_add(range.count.into());
            cursor.letters.runs(offsets).next().is_none() && has_seen(u32::MAX, u32::MAX)
        }
        // It counts its attempt even after the round has ended.
        Settlement::Nack { .. } | Settlement::Reject => has_seen(range.attempt, u32::MAX),
        Settlement::Extend | Settlement::Release { .. } => has_seen(range.attempt, range.round),
    }
}
