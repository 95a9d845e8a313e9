//! Reads runs, and the items that are in none yet, as one stream in the order of release.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_map};
use std::iter::Peekable;

use weirline_broker::Problem;
use weirline_broker::service::schedule::{Item, Key, ScheduleLog};

use crate::runs::{Pages, Run, bytes_of};

/// It moves the runs on as it reads them.
pub(crate) struct Merge<'a> {
    log: &'a ScheduleLog,
    unsorted: Peekable<btree_map::Iter<'a, Key, Item>>,
    runs: Vec<&'a mut Run>,
    /// The head of each run that has items left, with its place in `runs`.
    heads: BinaryHeap<Reverse<(Key, usize)>>,
    pages: &'a mut Pages,
    memory_bytes: usize,
    /// Of all items so far, those that cancel out included.
    pub read_bytes: usize,
}

impl<'a> Merge<'a> {
    pub fn new(
        log: &'a ScheduleLog,
        unsorted: btree_map::Iter<'a, Key, Item>,
        runs: impl Iterator<Item = &'a mut Run>,
        (pages, memory_bytes): (&'a mut Pages, usize),
    ) -> Merge<'a> {
        let runs = Vec::from_iter(runs.filter(|run| !run.left.is_empty()));
        let heads = runs.iter().enumerate().map(|(at, run)| Reverse((run.head, at))).collect();
        Merge { log, unsorted: unsorted.peekable(), runs, heads, pages, memory_bytes, read_bytes: 0 }
    }

    /// The next key, if it is due by `until_ms`.
    pub async fn peek(&mut self, until_ms: u64) -> Result<Option<Key>, Problem> {
        let unsorted = self.unsorted.peek().map(|(key, _)| **key);
        while let Some(&Reverse((head, at))) = self.heads.peek()
            && head.due_ms <= until_ms
            && unsorted.is_none_or(|key| head <= key)
        {
            if self.pages.has(self.runs[at]) {
                return Ok(Some(head));
            }
            self.pages.load(self.log, self.runs[at], self.memory_bytes).await?;
            self.note_first_run_moved(at);
        }
        Ok(unsorted.filter(|key| key.due_ms <= until_ms))
    }

    /// The next key that is due by `until_ms`, and its item, unless an event and its cancellation have met there.
    pub async fn next(&mut self, until_ms: u64) -> Result<Option<(Key, Option<Item>)>, Problem> {
        let Some(key) = self.peek(until_ms).await? else { return Ok(None) };
        let (mut event, mut cancellation) = (None, None);
        while self.peek(key.due_ms).await? == Some(key) {
            match self.take(key) {
                taken @ Some(Item::Event(_)) => event = taken,
                taken => cancellation = taken,
            }
        }
        Ok(Some((key, event.xor(cancellation))))
    }

    /// `key` is what [`Merge::peek`] has just given.
    fn take(&mut self, key: Key) -> Option<Item> {
        let item = match self.heads.peek() {
            Some(&Reverse((head, at))) if head == key => {
                let item = self.pages.take(self.runs[at]);
                self.note_first_run_moved(at);
                item
            }
            _ => self.unsorted.next().map(|(_, item)| item.clone()),
        };
        self.read_bytes += item.as_ref().map_or(0, bytes_of);
        item
    }

    fn note_first_run_moved(&mut self, at: usize) {
        self.heads.pop();
        if !self.runs[at].left.is_empty() {
            self.heads.push(Reverse((self.runs[at].head, at)));
        }
    }
}
