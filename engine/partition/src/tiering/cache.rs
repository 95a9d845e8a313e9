//! What a core has lately read from the store, and what it is reading, within a number of bytes.
//!
//! A load is a task of its own. So readers share it, and one who gives up on a slow store finds it done at the next try.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use weirline_runtime::{Runtime, Signal};

use super::store::Failure;

/// Nothing counts for less, which keeps the slots few enough to look through.
const LEAST_BYTES: usize = 32 << 10;
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// An object's name, and the number of a part of it.
pub(super) type Key = (String, usize);
type Answer<V> = Shared<oneshot::Receiver<Result<V, Failure>>>;

/// In the order in which they give way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    /// A reader has got to its end.
    Finished,
    Begun,
    /// Nobody has asked for it yet.
    Ahead,
}

struct Slot<V> {
    answer: Answer<V>,
    bytes: usize,
    is_loading: bool,
    used: (Use, Duration),
}

pub(super) struct Cache<V> {
    runtime: Rc<dyn Runtime>,
    limit_bytes: usize,
    slots: RefCell<BTreeMap<Key, Slot<V>>>,
    loaded: Signal,
}

impl<V: Clone + 'static> Cache<V> {
    pub fn new(runtime: &Rc<dyn Runtime>, limit_bytes: usize) -> Rc<Cache<V>> {
        Rc::new(Cache { runtime: runtime.clone(), limit_bytes, slots: RefCell::default(), loaded: Signal::default() })
    }

    fn bytes_of(&self, counts: impl Fn(&Slot<V>) -> bool) -> usize {
        self.slots.borrow().values().filter(|slot| counts(slot)).map(|slot| slot.bytes).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes_of(|_| true)
    }

    fn has(&self, key: &Key) -> bool {
        self.slots.borrow().contains_key(key)
    }

    /// The value of `key`, which takes `bytes`. If it is neither here nor on its way, `load` is run.
    pub async fn get(
        self: &Rc<Self>,
        key: Key,
        bytes: usize,
        load: impl Future<Output = Result<V, Failure>> + 'static,
    ) -> Result<V, Failure> {
        self.loaded.until(|| self.has(&key) || self.bytes_of(|slot| slot.is_loading) <= self.limit_bytes / 2).await;
        let answer = self.mark(&key, Use::Begun).unwrap_or_else(|| self.start(key, bytes, Use::Begun, load));
        answer.await.unwrap_or_else(|_| Err(Failure::Store("the node is stopping".to_owned())))
    }

    /// Starts a load for a later [`Cache::get`]. Says no if that would push out what others are about to read.
    pub fn read_ahead(
        self: &Rc<Self>,
        key: Key,
        bytes: usize,
        load: impl Future<Output = Result<V, Failure>> + 'static,
    ) -> bool {
        if !self.has(&key) {
            if self.bytes_of(|slot| slot.is_loading || slot.used.0 == Use::Ahead) + bytes > self.limit_bytes / 2 {
                return false;
            }
            drop(self.start(key, bytes, Use::Ahead, load));
        }
        true
    }

    pub fn finished(&self, key: &Key) {
        drop(self.mark(key, Use::Finished));
    }

    /// Gives back the memory of what nobody reads.
    pub fn drop_idle(&self) {
        let now = self.runtime.now();
        self.slots.borrow_mut().retain(|_, slot| slot.is_loading || now < slot.used.1 + IDLE_LIMIT);
    }

    fn mark(&self, key: &Key, used: Use) -> Option<Answer<V>> {
        let mut slots = self.slots.borrow_mut();
        let slot = slots.get_mut(key)?;
        slot.used = (used, self.runtime.now());
        Some(slot.answer.clone())
    }

    fn start(
        self: &Rc<Self>,
        key: Key,
        bytes: usize,
        used: Use,
        load: impl Future<Output = Result<V, Failure>> + 'static,
    ) -> Answer<V> {
        let (bytes, (sender, receiver)) = (bytes.max(LEAST_BYTES), oneshot::channel());
        self.make_room(bytes);
        let (answer, used, cache) = (receiver.shared(), (used, self.runtime.now()), self.clone());
        self.slots.borrow_mut().insert(key.clone(), Slot { answer: answer.clone(), bytes, is_loading: true, used });
        self.runtime.spawn(async move {
            let outcome = load.await;
            let mut slots = cache.slots.borrow_mut();
            if let Some(slot) = slots.remove(&key).filter(|_| outcome.is_ok()) {
                slots.insert(key, Slot { is_loading: false, used: (slot.used.0, cache.runtime.now()), ..slot });
            }
            drop(slots);
            let _ = sender.send(outcome);
            cache.loaded.notify();
        });
        answer
    }

    fn make_room(&self, bytes: usize) {
        let mut total = self.bytes() + bytes;
        let mut slots = self.slots.borrow_mut();
        while total > self.limit_bytes {
            let first = slots.iter().filter(|(_, slot)| !slot.is_loading).min_by_key(|(_, slot)| slot.used);
            let Some(key) = first.map(|(key, _)| key.clone()) else { break };
            total -= slots.remove(&key).map_or(0, |slot| slot.bytes);
        }
    }
}
