//! The cursors of a backup: out of their groups, and into those of another cluster.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::service::{GroupId, cursors};
use weirline_broker::{Broker, Problem};

use super::ASKED_AT_ONCE;
use crate::parts::Cursors;

pub(super) async fn take(broker: &Broker) -> Result<Cursors, Problem> {
    let groups: Vec<GroupId> =
        broker.control().state().topics.cursors().into_iter().flat_map(|it| it.groups()).collect();
    let take = async |group: GroupId| Ok((group.partition, cursors::export(broker.cursor_groups(), group).await?));
    stream::iter(groups).map(take).buffered(ASKED_AT_ONCE).try_collect().await
}

pub(super) async fn seed(broker: &Broker, seeds: BTreeMap<GroupId, cursors::State>) -> Result<(), Problem> {
    let seed = |(group, state)| cursors::seed(broker.cursor_groups(), group, state);
    stream::iter(seeds).map(seed).buffered(ASKED_AT_ONCE).try_collect().await
}
