//! The groups that a task has yet to look at, so that it need not look at all of them after each change.

use std::cell::RefCell;
use std::collections::BTreeSet;

use weirline_replica::GroupId;
use weirline_runtime::Signal;

/// It holds each group once, however often that is added.
#[derive(Default)]
pub struct GroupWatch {
    groups: RefCell<BTreeSet<GroupId>>,
    added: Signal,
}

impl GroupWatch {
    pub fn add(&self, groups: impl IntoIterator<Item = GroupId>) {
        self.groups.borrow_mut().extend(groups);
        if !self.groups.borrow().is_empty() {
            self.added.notify();
        }
    }

    pub fn take(&self) -> BTreeSet<GroupId> {
        self.groups.take()
    }

    /// Ends when there is a group to take.
    pub async fn wait(&self) {
        self.added.until(|| !self.groups.borrow().is_empty()).await;
    }
}
