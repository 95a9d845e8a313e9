//! A consumer's place at a subscriber's session, which may be on another core of its node.

use std::cell::Cell;
use std::future::Future;
use std::rc::Rc;

use weirline_core::Problem;
use weirline_cursors::SubscriberKey;
use weirline_record::{Block, CoreId};

use crate::Deliveries;
use crate::dispatcher::ConsumerId;
use crate::session::{Fetch, Sessions};

/// Dropping it hands the consumer's open deliveries on.
pub(crate) struct Handle {
    pub sessions: Rc<Sessions>,
    pub key: SubscriberKey,
    pub core: CoreId,
    id: ConsumerId,
    /// Set for a pull that has been answered, whose deliveries stay open until they are settled or time out.
    pub keep_open: bool,
    /// Its deliveries did not reach the consumer, or the node is ending it. Either way no event is the cause.
    pub dismissed: Cell<bool>,
}

impl Handle {
    pub fn new(sessions: &Rc<Sessions>, key: SubscriberKey, core: CoreId) -> Handle {
        let (sessions, id) = (sessions.clone(), sessions.new_consumer());
        Handle { sessions, key, core, id, keep_open: false, dismissed: Cell::new(true) }
    }

    pub fn ask(&self, fetch: Fetch) -> impl Future<Output = Result<Deliveries<Block>, Problem>> + use<> {
        let Handle { key, id, .. } = *self;
        self.sessions.siblings.on(self.core, move |sessions| sessions.ask(key, id, fetch))
    }

    pub fn hunger(&self) {
        let Handle { key, id, .. } = *self;
        self.tell(move |sessions| sessions.hunger(key, id));
    }

    fn tell(&self, work: impl FnOnce(&Rc<Sessions>) + Send + 'static) {
        if self.core == self.sessions.parts.core.address.core {
            work(&self.sessions);
        } else {
            self.sessions.siblings.send(self.core, work);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (key, id, dismissed) = (self.key, self.id, self.dismissed.get());
        if !self.keep_open {
            self.tell(move |sessions| sessions.leave(key, id, dismissed));
        }
    }
}
