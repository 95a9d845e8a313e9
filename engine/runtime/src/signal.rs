//! Wakes the tasks of one core that wait for something to change.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::Future;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

#[derive(Clone, Default)]
pub struct Signal(Rc<Shared>);

#[derive(Default)]
struct Shared {
    generation: Cell<u64>,
    last_listener: Cell<u64>,
    wakers: RefCell<BTreeMap<u64, Waker>>,
}

impl Signal {
    pub fn notify(&self) {
        self.0.generation.update(|generation| generation + 1);
        self.0.wakers.take().into_values().for_each(Waker::wake);
    }

    /// Ends at the first [`Signal::notify`] after this call, also one that comes before the first poll.
    pub fn listen(&self) -> Listener {
        self.0.last_listener.update(|id| id + 1);
        Listener { shared: self.0.clone(), generation: self.0.generation.get(), id: self.0.last_listener.get() }
    }

    /// Ends once `condition` holds. It is tested now and after each notification.
    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.listen().await;
        }
    }
}

pub struct Listener {
    shared: Rc<Shared>,
    generation: u64,
    id: u64,
}

impl Future for Listener {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.shared.generation.get() != self.generation {
            return Poll::Ready(());
        }
        self.shared.wakers.borrow_mut().insert(self.id, context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.wakers.borrow_mut().remove(&self.id);
    }
}
