//! A node's side: each step of a backup or a restore.

mod backups;
mod cursors;
mod restore;
mod saved;
mod topic;

use weirline_broker::{Broker, Context, Problem, Rule};
use weirline_control::Refusal;

pub use self::backups::Backups;
pub use self::restore::Restores;
use crate::GroupId;

const ASKED_AT_ONCE: usize = 128;

async fn admit_copying(broker: &Broker, context: &Context) -> Result<(), Problem> {
    broker.access().permit(context, Rule::Operator)?;
    broker.control().serving().await
}

async fn know_partition(broker: &Broker, group: GroupId) -> Result<(), Problem> {
    let is_known = || broker.control().state().topics.partition(group).is_some();
    if !is_known() {
        broker.control().catch_up().await?;
    }
    if is_known() { Ok(()) } else { Err(Refusal::NoSuchTopic.into()) }
}
