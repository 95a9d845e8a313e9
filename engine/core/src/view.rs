//! This core's copy of the control state.
//!
//! The first core passes each committed entry on to the others, so that every core reads its own copy without a lock.
//! A copy may lag, but it never goes back.

use std::cell::{Ref, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use weirline_control::{Changes, Command, Entry, Outcome, State};
use weirline_replica::GroupId;
use weirline_runtime::{Cores, Siblings, Signal};

/// What an entry or a snapshot may have changed, besides all else.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    /// The partitions that were made or deleted, or whose replicas changed. After a snapshot it is all of them.
    pub placed: &'a [GroupId],
    /// The partitions that have another recorded leader.
    pub led: &'a [GroupId],
    /// The members, or their sessions.
    pub sessions: bool,
}

type Hook = Box<dyn Fn(Change)>;

pub struct View {
    state: RefCell<State>,
    /// After each applied command or snapshot.
    pub applied: Signal,
    /// After each that may have changed the placement.
    pub placed: Signal,
    hooks: RefCell<Vec<Hook>>,
    siblings: Siblings<View>,
}

impl View {
    pub(crate) fn new(cores: &Rc<Cores>) -> Rc<View> {
        Rc::new_cyclic(|view| View {
            state: RefCell::default(),
            applied: Signal::default(),
            placed: Signal::default(),
            hooks: RefCell::default(),
            siblings: cores.siblings(view),
        })
    }

    /// Never hold this across an `await`.
    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// Ends once the entry at `index` is applied.
    pub async fn reached(&self, index: u64) {
        self.applied.until(|| self.state().applied_index >= index).await;
    }

    /// Calls `hook` after each entry or snapshot, before any task sees the new state.
    pub fn on_change<P: 'static>(&self, part: &Rc<P>, hook: impl Fn(&P, Change) + 'static) {
        let part = Rc::downgrade(part);
        self.hooks.borrow_mut().push(Box::new(move |change| {
            if let Some(part) = part.upgrade() {
                hook(&part, change);
            }
        }));
    }

    pub(crate) fn apply_on_all_cores(&self, index: u64, entry: Entry) -> Outcome {
        let copy = entry.clone();
        self.siblings.tell_others(move |view| drop(view.apply(index, copy.clone())));
        self.apply(index, entry)
    }

    pub(crate) fn restore_on_all_cores(&self, snapshot: Bytes) -> Result<(), String> {
        let state = State::decode(&snapshot).map_err(|error| error.to_string())?;
        self.siblings
            .tell_others(move |view| view.restore(State::decode(&snapshot).expect("the first core decoded it")));
        self.restore(state);
        Ok(())
    }

    fn apply(&self, index: u64, entry: Entry) -> Outcome {
        let sessions = matches!(
            entry.command,
            Command::Register { .. } | Command::EndSession { .. } | Command::Forget { .. } | Command::Format1(_)
        );
        let outcome = self.state.borrow_mut().apply_entry(index, entry);
        let Changes { placed, led } = self.state.borrow_mut().topics.take_changes();
        self.announce(Change { placed: &placed, led: &led, sessions });
        outcome
    }

    fn restore(&self, state: State) {
        if state.applied_index > self.state().applied_index {
            let old = self.state.replace(state);
            let mut placed: Vec<GroupId> =
                old.topics.all().chain(self.state().topics.all()).flat_map(|topic| topic.groups()).collect();
            placed.sort();
            placed.dedup();
            self.announce(Change { placed: &placed, led: &placed, sessions: true });
        }
    }

    fn announce(&self, change: Change) {
        if !change.placed.is_empty() {
            self.placed.notify();
        }
        self.hooks.borrow().iter().for_each(|hook| hook(change));
        self.applied.notify();
    }
}
