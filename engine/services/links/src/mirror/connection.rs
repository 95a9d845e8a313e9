//! One channel to the source, shared by many requests.
//!
//! Events are read from it only as far as the core has memory for them, which they hold until they are durable. So a
//! slow mirror slows its source through the channel's own window.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::select;
use weirline_broker::{Budget, Problem, Reservation};
use weirline_record::{Batch, TenantId};
use weirline_runtime::Runtime;

use super::task::Task;
use crate::channel::{Channel, Receiver};
use crate::protocol::{Answer, Ask, decode, encode};

/// A source that is busy or has lost a leader takes its own request timeout over some steps of an answer.
const CALL_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Reply {
    pub answer: Answer,
    /// Those of [`Answer::Events`], validated.
    pub batches: Vec<Batch>,
    memory: Reservation,
}

impl Reply {
    /// For one that will wait long. A log has one such at most.
    pub fn free_memory(&mut self) {
        self.memory.shrink_to(0);
    }
}

#[derive(Default)]
struct Shared {
    inboxes: RefCell<BTreeMap<u64, UnboundedSender<Reply>>>,
    /// Why it has ended.
    fault: RefCell<Option<String>>,
}

pub(super) struct Connection {
    runtime: Rc<dyn Runtime>,
    shared: Rc<Shared>,
    /// It holds two short messages at most for each open request.
    outbox: UnboundedSender<Bytes>,
    last_id: Cell<u64>,
    _pump: Task,
}

impl Connection {
    pub fn new(runtime: &Rc<dyn Runtime>, channel: Channel<'static>, memory: Budget, tenant: TenantId) -> Connection {
        let Channel { mut sender, receiver } = channel;
        let (shared, (outbox, mut waiting)) = (Rc::<Shared>::default(), unbounded::<Bytes>());
        let (own, own_runtime) = (shared.clone(), runtime.clone());
        let pump = Task::spawn(runtime, async move {
            let write = async {
                while let Some(message) = waiting.next().await {
                    if sender.send(vec![message]).await.is_err() {
                        break;
                    }
                }
                // The reader learns why.
                std::future::pending().await
            };
            let read = read(&*own_runtime, &own, receiver, (&memory, tenant));
            let fault: Result<(), String> = select(pin!(read), pin!(write)).await.factor_first().0;
            own.fault.replace(Some(fault.err().unwrap_or_default()));
            own.inboxes.borrow_mut().clear();
        });
        Connection { runtime: runtime.clone(), shared, outbox, last_id: Cell::new(0), _pump: pump }
    }

    pub fn is_broken(&self) -> bool {
        self.shared.fault.borrow().is_some()
    }

    pub fn ask(self: &Rc<Self>, ask: &Ask) -> Replies {
        self.last_id.update(|id| id + 1);
        let (id, (sender, inbox)) = (self.last_id.get(), unbounded());
        if !self.is_broken() {
            self.shared.inboxes.borrow_mut().insert(id, sender);
            let _ = self.outbox.unbounded_send(encode(id, ask));
        }
        Replies { connection: self.clone(), id, inbox, must_stop: matches!(ask, Ask::Follow(_)) }
    }

    /// For a request with one answer.
    pub async fn call(self: &Rc<Self>, ask: &Ask) -> Result<Answer, Problem> {
        let mut replies = self.ask(ask);
        match self.runtime.timeout(CALL_LIMIT, replies.next()).await {
            Some(reply) => Ok(reply?.answer),
            None => {
                let cause = format!("the source has not answered in {} s", CALL_LIMIT.as_secs());
                self.shared.fault.replace(Some(cause.clone()));
                Err(Problem::unavailable(cause))
            }
        }
    }
}

async fn read(
    runtime: &dyn Runtime,
    shared: &Shared,
    mut receiver: Box<dyn Receiver>,
    (budget, tenant): (&Budget, TenantId),
) -> Result<(), String> {
    loop {
        let message = receiver.receive().await?;
        let (id, answer, rest) = decode::<Answer>(&message).map_err(|problem| problem.detail)?;
        let Some(inbox) = shared.inboxes.borrow().get(&id).cloned() else { continue };
        let (mut memory, mut batches) = (budget.open(Some(tenant.0)), Vec::new());
        if let Answer::Events(events) = &answer {
            memory.reserve(message.len() + size_of::<Reply>()).await;
            batches = events.open(rest).map_err(|problem| problem.detail)?;
        } else {
            // It is the last.
            shared.inboxes.borrow_mut().remove(&id);
        }
        let _ = inbox.unbounded_send(Reply { answer, batches, memory });
        runtime.yield_now().await;
    }
}

/// The answers to one request.
pub(super) struct Replies {
    connection: Rc<Connection>,
    id: u64,
    inbox: UnboundedReceiver<Reply>,
    must_stop: bool,
}

impl Replies {
    /// It may be dropped without loss.
    pub async fn next(&mut self) -> Result<Reply, Problem> {
        match self.inbox.next().await {
            Some(Reply { answer: Answer::Failed(cause), .. }) => {
                Err(Problem::unavailable(format!("the source says: {cause}")))
            }
            Some(reply) => Ok(reply),
            None => Err(Problem::unavailable(self.connection.shared.fault.borrow().clone().unwrap_or_default())),
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if self.connection.shared.inboxes.borrow_mut().remove(&self.id).is_some() && self.must_stop {
            let _ = self.connection.outbox.unbounded_send(encode(self.id, &Ask::Stop));
        }
    }
}

pub(super) fn out_of_place<T>() -> Result<T, Problem> {
    Err(Problem::unavailable("the source has given an answer of the wrong kind"))
}
