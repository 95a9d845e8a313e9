//! A group in its coordinator's memory, and the task that runs its timers and writes its changes.
//!
//! One write is under way at a time, and takes all that has changed since the last. If one fails, the group is dropped
//! with all that was not confirmed, and the next request loads it again.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use weirline_broker::service::cursors::{Command, ConsumerGroup, ConsumerGroupId, GroupCommand, Leadership, Outcome};
use weirline_broker::{Broker, Code};
use weirline_record::TenantId;
use weirline_runtime::Signal;

use crate::GroupError;
use crate::group::Group;
use crate::limits::TENANT_BYTES;
use crate::patterns::Patterns;

/// How soon members that wait for an answer hear that the coordinator has moved.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Loaded {
    pub id: ConsumerGroupId,
    pub patterns: RefCell<Patterns>,
    tenant: TenantId,
    name: String,
    leadership: Leadership,
    group: RefCell<Group>,
    /// The latest that is durable.
    revision: Cell<u64>,
    /// The growth of the write that is under way.
    writing: Cell<Option<usize>>,
    closed: RefCell<Option<GroupError>>,
    changed: Signal,
    written: Signal,
}

impl Loaded {
    pub fn new(
        broker: &Broker,
        leadership: Leadership,
        (tenant, name): (TenantId, &str),
        id: ConsumerGroupId,
    ) -> Loaded {
        let stored = leadership.state().groups.get(id).map(|group| (group.revision, group.membership.clone()));
        let (revision, membership) = stored.unwrap_or_default();
        Loaded {
            id,
            patterns: RefCell::default(),
            tenant,
            name: name.to_owned(),
            leadership,
            group: RefCell::new(Group::load(membership, broker.control().group_settings(), broker.runtime().now())),
            revision: Cell::new(revision),
            writing: Cell::new(None),
            closed: RefCell::new(None),
            changed: Signal::default(),
            written: Signal::default(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.closed.borrow().is_none() && self.leadership.lasts()
    }

    /// Whether all of it is durable.
    pub fn is_settled(&self) -> bool {
        self.writing.get().is_none() && !self.group.borrow().roster.has_changes()
    }

    pub fn look<T>(&self, look: impl FnOnce(&Group) -> T) -> T {
        look(&self.group.borrow())
    }

    /// `work` is also given the group as it is stored.
    pub fn change<T>(&self, work: impl FnOnce(&mut Group, &ConsumerGroup) -> T) -> T {
        let (mut group, state, none) = (self.group.borrow_mut(), self.leadership.state(), ConsumerGroup::default());
        let used = state.groups.bytes_of(self.tenant) + self.writing.get().unwrap_or(0) + group.roster.growth();
        group.roster.room = TENANT_BYTES.saturating_sub(used);
        let output = work(&mut group, state.groups.get(self.id).unwrap_or(&none));
        if group.roster.has_changes() {
            self.changed.notify();
        }
        output
    }

    /// Ends once all that has changed so far is durable.
    pub async fn durable(&self) -> Result<(), GroupError> {
        let writes = u64::from(self.writing.get().is_some()) + u64::from(self.group.borrow().roster.has_changes());
        let wanted = self.revision.get() + writes;
        self.written.until(|| self.revision.get() >= wanted || self.closed.borrow().is_some()).await;
        self.closed.borrow().clone().filter(|_| self.revision.get() < wanted).map_or(Ok(()), Err)
    }

    /// Ends once it is closed, and says why.
    pub async fn closed(&self) -> GroupError {
        self.written.until(|| self.closed.borrow().is_some()).await;
        self.closed.borrow().clone().expect("it is closed")
    }

    /// Ends when the group is vacant, or no longer this core's.
    pub async fn run(&self, broker: &Broker) {
        let runtime = broker.runtime();
        let is_named = || {
            broker.control().state().consumer_groups.named(self.tenant, &self.name).is_some_and(|it| it.id == self.id)
        };
        let cause = loop {
            if !self.leadership.lasts() || !is_named() {
                break GroupError::NotCoordinator;
            }
            let now = runtime.now();
            let due = self.group.borrow_mut().tick(now);
            if !self.is_settled() {
                if let Err(error) = self.write(broker).await {
                    break error;
                }
            } else if self.look(Group::is_vacant) {
                break GroupError::NotCoordinator;
            } else {
                let wait = due.map_or(LOOK_INTERVAL, |due| due.saturating_sub(now).min(LOOK_INTERVAL));
                runtime.timeout(wait.max(Duration::from_millis(1)), self.changed.listen()).await;
            }
        };
        self.closed.replace(Some(cause));
        self.written.notify();
    }

    async fn write(&self, broker: &Broker) -> Result<(), GroupError> {
        let write = {
            let roster = &mut self.group.borrow_mut().roster;
            roster.note_topics(
                &broker.control().state().topics,
                self.tenant,
                self.leadership.state().groups.get(self.id),
            );
            self.writing.set(Some(roster.growth()));
            roster.take_changes(self.id, self.tenant, self.revision.get())
        };
        match self.leadership.commit(&Command::Groups(GroupCommand::Write(Box::new(write)))).await {
            Ok(Outcome::Done) => {}
            Err(problem) if matches!(problem.code, Code::DiskFull | Code::TooLarge) => return Err(problem.into()),
            _ => return Err(GroupError::NotCoordinator),
        }
        self.revision.update(|revision| revision + 1);
        self.writing.set(None);
        self.written.notify();
        Ok(())
    }
}
