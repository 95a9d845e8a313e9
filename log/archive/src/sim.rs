//! An object store in memory, with the faults of a real one. The same seed and calls give the same faults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_runtime::Runtime;

use crate::{Listing, ObjectStore, StoreFuture};

const LONGEST_LATENCY_US: u64 = 20_000;
const LONGEST_STALL_MS: u64 = 20_000;
/// A write that arrives late does so within this many other operations.
const LATEST_ARRIVAL: u32 = 20;

/// The chance of each fault in one operation, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StoreFaults {
    /// It fails and does nothing. At 1 the store is down.
    pub fail: f64,
    /// It takes up to 20 s.
    pub stall: f64,
    /// It is carried out, and then fails or is never answered.
    pub lose_answer: f64,
    /// A write fails, and arrives later all the same.
    pub arrive_late: f64,
    /// A write succeeds, and keeps other bytes or none.
    pub damage_write: f64,
    /// A read gives other bytes than are kept.
    pub damage_read: f64,
}

impl StoreFaults {
    /// Each fault with this chance.
    pub fn all(chance: f64) -> StoreFaults {
        let [fail, stall, lose_answer, arrive_late, damage_write, damage_read] = [chance; 6];
        StoreFaults { fail, stall, lose_answer, arrive_late, damage_write, damage_read }
    }
}

/// What the store has been asked to do so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreCounts {
    pub operations: u64,
    pub written_bytes: u64,
    pub read_bytes: u64,
    /// Writes to a name that already had an object.
    pub overwrites: u64,
}

/// Clones share the objects.
#[derive(Clone)]
pub struct SimStore(Rc<RefCell<State>>);

struct State {
    objects: BTreeMap<String, Bytes>,
    /// Each with the number of operations that pass before it arrives.
    late: Vec<(u32, String, Bytes)>,
    faults: StoreFaults,
    counts: StoreCounts,
    random: fastrand::Rng,
}

impl State {
    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }

    fn damaged(&mut self, bytes: &[u8]) -> Bytes {
        let (mut bytes, at) = (bytes.to_vec(), self.random.usize(..bytes.len().max(1)));
        match bytes.get_mut(at).filter(|_| self.random.bool()) {
            Some(byte) => *byte ^= 1 << self.random.u8(..8),
            None => bytes.truncate(at),
        }
        bytes.into()
    }

    fn keep(&mut self, name: String, bytes: Bytes) {
        self.counts.written_bytes += bytes.len() as u64;
        self.counts.overwrites += u64::from(self.objects.insert(name, bytes).is_some());
    }

    fn let_arrive(&mut self, operations: u32) {
        self.late.iter_mut().for_each(|(left, ..)| *left = left.saturating_sub(operations));
        for (_, name, bytes) in Vec::from_iter(self.late.extract_if(.., |(left, ..)| *left == 0)) {
            self.keep(name, bytes);
        }
    }

    fn put(&mut self, name: String, mut bytes: Bytes) -> io::Result<()> {
        if self.happens(self.faults.arrive_late) {
            self.late.push((self.random.u32(1..=LATEST_ARRIVAL), name, bytes));
            return Err(io::ErrorKind::TimedOut.into());
        }
        if self.happens(self.faults.damage_write) {
            if self.happens(0.2) {
                return Ok(());
            }
            bytes = self.damaged(&bytes);
        }
        self.keep(name, bytes);
        Ok(())
    }

    fn get(&mut self, name: &str, range: Option<Range<u64>>) -> io::Result<Bytes> {
        let mut bytes = self.objects.get(name).ok_or(io::ErrorKind::NotFound)?.clone();
        if let Some(range) = range {
            if range.is_empty() || range.start >= bytes.len() as u64 {
                return Err(io::Error::other("the range is not in the object"));
            }
            bytes = bytes.slice(range.start as usize..range.end.min(bytes.len() as u64) as usize);
        }
        self.counts.read_bytes += bytes.len() as u64;
        Ok(if self.happens(self.faults.damage_read) { self.damaged(&bytes) } else { bytes })
    }

    fn list(&self, folder: &str) -> Listing {
        let (prefix, mut listing) =
            (if folder.is_empty() { String::new() } else { format!("{folder}/") }, Listing::default());
        let within = self.objects.range(prefix.clone()..);
        for (name, bytes) in within.map_while(|(name, bytes)| Some((name.strip_prefix(prefix.as_str())?, bytes))) {
            match name.split_once('/') {
                Some((folder, _)) => listing.folders.push(folder.to_owned()),
                None => listing.objects.push((name.to_owned(), bytes.len() as u64)),
            }
        }
        listing.folders.sort();
        listing.folders.dedup();
        listing
    }
}

impl SimStore {
    pub fn new(seed: u64) -> SimStore {
        let (objects, late, faults, counts) = Default::default();
        SimStore(Rc::new(RefCell::new(State { objects, late, faults, counts, random: fastrand::Rng::with_seed(seed) })))
    }

    /// The store for one user, whose operations take time on `runtime`.
    pub fn handle(&self, runtime: Rc<dyn Runtime>) -> Rc<dyn ObjectStore> {
        Rc::new(Handle { state: self.0.clone(), runtime })
    }

    pub fn set_faults(&self, faults: StoreFaults) {
        self.0.borrow_mut().faults = faults;
    }

    /// Ends all faults, and lets the late writes arrive.
    pub fn heal(&self) {
        self.set_faults(StoreFaults::default());
        self.0.borrow_mut().let_arrive(LATEST_ARRIVAL);
    }

    pub fn counts(&self) -> StoreCounts {
        self.0.borrow().counts
    }

    pub fn objects(&self) -> BTreeMap<String, Bytes> {
        self.0.borrow().objects.clone()
    }

    /// Replaces or removes an object behind its users' backs.
    pub fn set_object(&self, name: &str, bytes: Option<Bytes>) {
        let objects = &mut self.0.borrow_mut().objects;
        objects.remove(name);
        objects.extend(bytes.map(|bytes| (name.to_owned(), bytes)));
    }
}

struct Handle {
    state: Rc<RefCell<State>>,
    runtime: Rc<dyn Runtime>,
}

impl Handle {
    fn run<T: 'static>(&self, operation: impl FnOnce(&mut State) -> io::Result<T> + 'static) -> StoreFuture<T> {
        let (state, runtime) = (self.state.clone(), self.runtime.clone());
        let delay = |state: &mut State| match state.happens(state.faults.stall / 2.0) {
            true => Duration::from_millis(state.random.u64(..LONGEST_STALL_MS)),
            false => Duration::from_micros(state.random.u64(1..LONGEST_LATENCY_US / 2)),
        };
        Box::pin(async move {
            let there = delay(&mut state.borrow_mut());
            runtime.sleep(there).await;
            let (outcome, back) = {
                let state = &mut *state.borrow_mut();
                state.counts.operations += 1;
                state.let_arrive(1);
                let outcome = match state.happens(state.faults.fail) {
                    true => Err(io::Error::other("the store is unavailable")),
                    false => operation(state),
                };
                match state.happens(state.faults.lose_answer) {
                    true => (state.happens(0.8).then(|| Err(io::ErrorKind::ConnectionReset.into())), Duration::ZERO),
                    false => (Some(outcome), delay(state)),
                }
            };
            let Some(outcome) = outcome else { return std::future::pending().await };
            runtime.sleep(back).await;
            outcome
        })
    }
}

impl ObjectStore for Handle {
    fn put(&self, name: &str, bytes: Bytes) -> StoreFuture<()> {
        let name = name.to_owned();
        self.run(move |state| state.put(name, bytes))
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> StoreFuture<Bytes> {
        let name = name.to_owned();
        self.run(move |state| state.get(&name, range))
    }

    fn list(&self, folder: &str) -> StoreFuture<Listing> {
        let folder = folder.to_owned();
        self.run(move |state| Ok(state.list(&folder)))
    }

    fn delete(&self, name: &str) -> StoreFuture<()> {
        let name = name.to_owned();
        self.run(move |state| {
            state.objects.remove(&name);
            Ok(())
        })
    }
}
