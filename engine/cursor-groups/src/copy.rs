//! The whole state of a cursor group, for a backup and from one.

use serde::{Deserialize, Serialize};
use weirline_core::Problem;
use weirline_cursors::{Command, State};
use weirline_replica::GroupId;

use crate::{CursorGroups, Query, Reading};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Export;

impl Query for Export {
    const NAME: &'static str = "cursors.export";
    type Answer = State;

    fn answer(self, reading: Reading<'_>) -> State {
        State { subscriptions: reading.cursors.subscriptions.clone(), groups: reading.cursors.groups.for_backup() }
    }
}

/// What a backup keeps of the group's state, with every write that was confirmed before the call.
pub async fn export(groups: &CursorGroups, group: GroupId) -> Result<State, Problem> {
    groups.ask(group, Export).await
}

/// Gives a group the cursors of `state` that it lacks. It may be repeated.
pub async fn seed(groups: &CursorGroups, group: GroupId, state: State) -> Result<(), Problem> {
    for part in state.into_parts() {
        groups.commit(group, Command::Seed(part)).await?;
    }
    Ok(())
}
