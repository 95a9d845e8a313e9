//! A core's connections that have yet to show a credential.
//!
//! At a connection limit the oldest makes way for a newcomer, so that those without a credential cannot keep out those
//! with one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::Shutdown;

type Line = Rc<RefCell<BTreeMap<u64, Shutdown>>>;

/// One core's strangers, the oldest first.
#[derive(Default)]
pub struct Strangers {
    line: Line,
    last: Cell<u64>,
}

/// A place among the strangers, until this is dropped.
pub struct Stranger(Line, u64);

impl Strangers {
    /// `evicted` is triggered if the connection must make way.
    pub fn enter(&self, evicted: Shutdown) -> Stranger {
        self.last.update(|last| last + 1);
        self.line.borrow_mut().insert(self.last.get(), evicted);
        Stranger(self.line.clone(), self.last.get())
    }

    pub fn count(&self) -> usize {
        self.line.borrow().len()
    }

    /// Says whether there was one.
    pub fn evict_oldest(&self) -> bool {
        let oldest = self.line.borrow_mut().pop_first();
        oldest.inspect(|(_, evicted)| evicted.trigger()).is_some()
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(&self.1);
    }
}
