//! A look inside one core, for checkers. It passes no admission, so no adapter may use it.

use std::cell::Ref;
use std::rc::Rc;

use bytes::Bytes;
use weirline_control::State;
use weirline_core::Core;
use weirline_partition::Partitions;
use weirline_replica::{Group, GroupId};

#[derive(Clone, Copy)]
pub struct Inspector<'a> {
    pub(crate) core: &'a Core,
    pub(crate) partitions: &'a Partitions,
}

impl<'a> Inspector<'a> {
    /// The frame between nodes that `bytes` decode to, encoded again.
    pub fn recode_frame(bytes: &Bytes) -> Option<Bytes> {
        weirline_core::recode_frame(bytes)
    }

    /// The page of a key index that `bytes` decode to, encoded again.
    pub fn recode_key_page(bytes: &[u8]) -> Option<Vec<u8>> {
        weirline_partition::recode_key_page(bytes)
    }

    /// This core's copy of the metadata. Never hold it across an `await`.
    pub fn metadata(self) -> Ref<'a, State> {
        self.core.view.state()
    }

    /// Ends once this core has applied a command later than `index`.
    pub async fn applied_after(self, index: u64) {
        self.core.view.applied.until(|| self.core.view.state().applied_index > index).await;
    }

    /// This core's replicas of cursor groups.
    pub fn cursor_groups(self) -> Rc<weirline_cursor_groups::Host> {
        self.partitions.cursors.clone()
    }

    /// This core's open replicas, the metadata log's among them.
    pub fn groups(self) -> Vec<(GroupId, Group)> {
        let mut groups = self.partitions.replicas.groups();
        groups.extend(self.core.control_log.group().map(|group| (GroupId::METADATA, group.clone())));
        groups
    }
}
