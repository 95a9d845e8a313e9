//! What every part of a replica knows, and none changes.

use std::rc::{Rc, Weak};

use bytes::Bytes;
use weirline_store::{Log, LogPosition};

use super::shared::{Shared, Signals};
use crate::ids::{EntryId, GroupId, ReplicaId};
use crate::manager::GroupManager;
use crate::message::{Body, Message};
use crate::settings::RaftSettings;

pub(super) struct Context {
    pub group: GroupId,
    pub id: ReplicaId,
    pub manager: Rc<GroupManager>,
    pub log: Log,
    pub signals: Rc<Signals>,
    /// See [`crate::GroupSpec::compact`].
    pub compact: bool,
    pub shared: Weak<Shared>,
}

impl Context {
    pub fn settings(&self) -> &RaftSettings {
        &self.manager.settings
    }

    pub fn last(&self) -> EntryId {
        let LogPosition { term, index, .. } = self.log.end();
        EntryId { term, index }
    }

    /// The time for a new entry, which must not go back behind `newest_ms`.
    pub fn timestamp_after(&self, newest_ms: u64) -> u64 {
        self.manager.runtime.wall_ms().max(newest_ms)
    }

    pub fn message(&self, to: ReplicaId, body: Body) -> Message {
        Message { group: self.group, from: self.id, to, body, entries: Vec::new(), data: Bytes::new() }
    }

    /// Runs `job` as a task that closing waits for.
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, job: impl FnOnce(Rc<Shared>) -> F) {
        if let Some(shared) = self.shared.upgrade() {
            shared.spawn(job);
        }
    }
}
