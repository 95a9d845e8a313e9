//! Format 1, which release 0.1.0 stored, and the migration from it. No other module knows its shapes.
//!
//! It kept cursors and pointers to dead letters here, and all dead letters' events in one shared log. A state stays in
//! that format, also in its checkpoints, while it applies entries of format 1. The first entry of a newer format marks
//! the change: it converts the subscriptions, and makes their cursor groups and dead-letter logs. Once those have been
//! filled from the [`Migration`], a last entry drops what is left.

mod apply;
mod bytes;
mod command;
mod cursor;
mod migration;
mod stores;

use serde::{Deserialize, Serialize};
use weirline_record::{PartitionId, TopicId};
use weirline_replica::GroupId;

pub(crate) use self::apply::apply;
pub(crate) use self::bytes::{VERSION, decode_command, decode_state, encode_state};
pub use self::command::Command;
pub use self::migration::{Letter, Migration, finish, mark, migration};
use self::stores::Stores;

/// The one log that holds the events of all dead letters.
pub const SHARED_LETTER_LOG: GroupId = GroupId { topic: TopicId(1), partition: PartitionId(0) };

/// What a state has of format 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Remains {
    /// No entry of a newer format has been applied.
    InUse(Stores),
    /// As they stood at the mark.
    Migrating(Stores),
}
