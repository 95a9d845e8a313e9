//! The word that a core's accept loops and connections should wind down. Once given, it stays given.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::Future;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::future::{Either, select};

/// A flag that any number of tasks on one core can wait for. Clones share it.
#[derive(Clone, Default)]
pub struct Shutdown(Rc<State>);

#[derive(Default)]
struct State {
    triggered: Cell<bool>,
    next_id: Cell<u64>,
    waiting: RefCell<BTreeMap<u64, Waker>>,
}

impl Shutdown {
    pub fn new() -> Shutdown {
        Shutdown::default()
    }

    pub fn trigger(&self) {
        self.0.triggered.set(true);
        self.0.waiting.take().into_values().for_each(Waker::wake);
    }

    pub fn is_triggered(&self) -> bool {
        self.0.triggered.get()
    }

    /// Ends once shutdown is triggered; at once if it already is.
    pub fn wait(&self) -> impl Future<Output = ()> + Unpin + use<> {
        let id = self.0.next_id.replace(self.0.next_id.get() + 1);
        Wait { state: self.0.clone(), id }
    }

    /// The output of `future`, or `None` once shutdown is triggered.
    pub async fn until<F: Future>(&self, future: F) -> Option<F::Output> {
        match select(self.wait(), pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((output, _)) => Some(output),
        }
    }
}

struct Wait {
    state: Rc<State>,
    id: u64,
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.state.triggered.get() {
            return Poll::Ready(());
        }
        let waker = context.waker();
        let mut waiting = self.state.waiting.borrow_mut();
        waiting.entry(self.id).and_modify(|held| held.clone_from(waker)).or_insert_with(|| waker.clone());
        Poll::Pending
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.state.waiting.borrow_mut().remove(&self.id);
    }
}
