//! What a replica has last heard that the cursors need of its log.
//!
//! Cursors only move on, unless the control group moves them. So an old answer errs towards keeping events, once what
//! the control group has decided since is taken into account.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use weirline_control::State;
use weirline_core::{Core, Problem};
use weirline_cursor_groups::{CursorGroups, Needs, needs_of};
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::Holder;

const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct KnownNeeds {
    log: GroupId,
    needs: RefCell<Needs>,
    /// When the question behind `needs` was asked.
    asked_at: Cell<Option<Duration>>,
    /// What the subscribers that were made or moved since need, for a pair of revisions: the answer's and the latest.
    since: Cell<((u64, u64), Option<Offset>)>,
    /// The log was on disk before this replica opened, so it may have lost events that cursors refer to.
    may_be_short: bool,
}

impl KnownNeeds {
    pub fn new(log: GroupId, may_be_short: bool) -> KnownNeeds {
        KnownNeeds { log, needs: RefCell::default(), asked_at: Cell::default(), since: Cell::default(), may_be_short }
    }

    /// Whether [`KnownNeeds::used`] must be asked for before the log grows.
    pub fn is_awaited(&self) -> bool {
        self.may_be_short && self.asked_at.get().is_none()
    }

    /// Lets the log grow without an answer.
    pub fn stop_waiting(&self) {
        self.asked_at.update(|at| at.or(Some(Duration::ZERO)));
    }

    pub async fn refresh(&self, core: &Rc<Core>) -> Result<(), Problem> {
        let asked_at = Some(core.runtime.now());
        let asked = needs_of(&CursorGroups::new(core), &core.view.state(), self.log, PATIENCE);
        let needs = asked.await?;
        if asked_at >= self.asked_at.get() {
            self.asked_at.set(asked_at);
            self.needs.replace(needs);
        }
        Ok(())
    }

    /// The offset after the last that a cursor refers to.
    pub fn used(&self) -> Offset {
        self.needs.borrow().used
    }

    /// The revision of the subscriptions that the answer holds for.
    pub fn seen(&self) -> u64 {
        self.needs.borrow().seen
    }

    /// No offset below this is needed. `None` if none is at all.
    pub fn first(&self, state: &State) -> Option<Offset> {
        let Needs { first, seen, .. } = *self.needs.borrow();
        let revisions = (seen, state.delivery.revision());
        if self.since.get().0 != revisions {
            let since =
                (seen < revisions.1).then(|| state.delivery.needed_since(self.log.topic, self.log.partition, seen));
            self.since.set((revisions, since.flatten()));
        }
        let tasks = state.agents.ledger(self.log).map(|ledger| ledger.first_needed());
        first.into_iter().chain(self.since.get().1).chain(tasks).min()
    }

    /// Those who need an event below `offset`, each with its first. `None` stands for an agent's tasks.
    pub fn holders_below(&self, state: &State, offset: Offset) -> Vec<Holder> {
        let needs = self.needs.borrow();
        let subscribers = needs.holders.iter().map(|&(floor, key)| (floor, Some(key)));
        let tasks = state.agents.ledger(self.log).map(|ledger| (ledger.first_needed(), None));
        subscribers.chain(tasks).filter(|&(floor, _)| floor < offset).collect()
    }
}
