//! What any core may ask of a schedule log's leader, and how that reaches the scheduler there.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use futures_channel::oneshot;
use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::schedule::{Item, Key};
use weirline_broker::service::{GroupId, Request};
use weirline_runtime::Signal;

use crate::runs::Run;

const MOST_ASKS: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct List {
    pub log: GroupId,
    pub identity: Option<u128>,
    pub after: Option<Key>,
    pub most: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub keys: Vec<Key>,
    /// One for each key.
    #[serde(skip)]
    pub events: Vec<Bytes>,
    pub has_more: bool,
    /// All that wait, listed or not.
    pub count: u64,
}

impl Request for List {
    const NAME: &'static str = "schedules.list";
    type Response = Listed;

    fn response_payload(listed: &mut Listed) -> Option<&mut Vec<Bytes>> {
        Some(&mut listed.events)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cancel {
    pub log: GroupId,
    pub identity: u128,
    /// The same in each attempt.
    pub request: u64,
}

impl Request for Cancel {
    const NAME: &'static str = "schedules.cancel";
    /// How many events it has cancelled.
    type Response = u64;
}

/// Enough of what is pending to list from, without holding the scheduler up.
pub(crate) struct Snapshot {
    pub runs: Vec<Run>,
    pub unsorted: BTreeMap<Key, Item>,
    pub count: u64,
}

pub(crate) type Reply<T> = oneshot::Sender<Result<T, Problem>>;

pub(crate) enum Ask {
    List(List, Reply<Snapshot>),
    Cancel(Cancel, Reply<u64>),
}

/// What a scheduler shares with the rest of its core.
#[derive(Default)]
pub(crate) struct Inbox {
    asks: RefCell<VecDeque<Ask>>,
    pub asked: Signal,
    pub events: Cell<u64>,
    /// Of the first event, if that is due and could not be released yet.
    pub overdue_since_ms: Cell<Option<u64>>,
    pub released: Cell<u64>,
    pub cancelled: Cell<u64>,
}

impl Inbox {
    pub async fn ask<T>(&self, ask: impl FnOnce(Reply<T>) -> Ask) -> Result<T, Problem> {
        if self.asks.borrow().len() >= MOST_ASKS {
            return Err(Problem::unavailable("too many requests about scheduled events are waiting"));
        }
        let (reply, replied) = oneshot::channel();
        self.asks.borrow_mut().push_back(ask(reply));
        self.asked.notify();
        replied.await.map_err(|_| Problem::unavailable("the scheduler has stopped").with_unknown_outcome())?
    }

    pub fn take(&self, most: usize) -> Vec<Ask> {
        let mut asks = self.asks.borrow_mut();
        let count = most.min(asks.len());
        asks.drain(..count).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.asks.borrow().is_empty()
    }
}
