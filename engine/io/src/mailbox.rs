//! A lock-free queue into a core, from any thread.
//!
//! It loses nothing and keeps each sender's order. It has no bound of its own: a core must never wait for another,
//! so senders bound what they have outstanding.

use futures_channel::mpsc;
use futures_util::StreamExt;

/// A new queue. Give the inbox to the core that will read it.
pub fn mailbox<T: Send>() -> (Mailbox<T>, Inbox<T>) {
    let (sender, receiver) = mpsc::unbounded();
    (Mailbox(sender), Inbox(receiver))
}

/// The sending end.
pub struct Mailbox<T>(mpsc::UnboundedSender<T>);

/// The receiving end.
pub struct Inbox<T>(mpsc::UnboundedReceiver<T>);

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Mailbox(self.0.clone())
    }
}

impl<T> Mailbox<T> {
    /// Queues `message` and wakes the core. If the core has stopped, the message is dropped.
    pub fn send(&self, message: T) {
        let _ = self.0.unbounded_send(message);
    }
}

impl<T> Inbox<T> {
    /// The next message, or `None` once every sender is gone. A flood of messages does not starve other tasks.
    pub async fn receive(&mut self) -> Option<T> {
        crate::yield_if_needed().await;
        self.0.next().await
    }
}
