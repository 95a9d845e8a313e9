//! Calls to the object store, each with a time limit, and what they tell of its state.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_archive::{Listing, ObjectStore, RunError, StoreFuture};
use weirline_core::{Counter, Report};
use weirline_runtime::Runtime;

/// A call may take this long, and longer by its size.
const LIMIT: Duration = Duration::from_secs(20);
const SLOWEST_BYTES_PER_S: u64 = 400_000;
/// A folder may have a million objects, which S3 lists a thousand at a time.
const LIST_LIMIT: Duration = Duration::from_secs(100);
/// A call counts as slow after this share of its limit.
const SLOW_AFTER_ONE_IN: u32 = 4;
/// An answer may quote a whole page of HTML.
const LONGEST_CAUSE: usize = 400;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("its settings have no [archive]")]
    NoStore,
    #[error("the store has no {0}; every node must be given the same store")]
    Missing(String),
    #[error("{0} cannot be read: {1}")]
    Unreadable(String, RunError),
    #[error("{0}")]
    Store(String),
    #[error("its log cannot be read: {0}")]
    Log(String),
    #[error(
        "this cluster's data directories have been copied, moved or rolled back, so it changes nothing in the store; \
         once no other copy will use the archive, delete the folder {0} there"
    )]
    Copied(String),
    #[error("this node has yet to make its claim on the archive")]
    Unclaimed,
    #[error("the list of runs has changed meanwhile")]
    Outdated,
    #[error("the metadata log does not answer")]
    NoAgreement,
}

#[derive(Clone, Copy)]
enum Operation {
    Put,
    Get,
    List,
    Delete,
}

const OPERATIONS: [&str; 4] = ["put", "get", "list", "delete"];

pub(super) struct Store {
    runtime: Rc<dyn Runtime>,
    store: Option<Rc<dyn ObjectStore>>,
    /// The calls under way, by number: when each began, and when it counts as slow.
    calls: RefCell<BTreeMap<u64, (Duration, Duration)>>,
    last_call: Cell<u64>,
    requests: [Counter; 4],
    errors: [Counter; 4],
    written_bytes: Counter,
    read_bytes: Counter,
    damaged_reads: Counter,
}

/// Takes a call off the books, also if it is dropped.
struct Call<'a>(&'a Store, u64);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.calls.borrow_mut().remove(&self.1);
    }
}

fn limit_for(bytes: u64) -> Duration {
    LIMIT + Duration::from_secs(bytes / SLOWEST_BYTES_PER_S)
}

impl Store {
    pub fn new(runtime: &Rc<dyn Runtime>, store: Option<Rc<dyn ObjectStore>>) -> Rc<Store> {
        let (calls, last_call, requests, errors, written_bytes, read_bytes, damaged_reads) = Default::default();
        Rc::new(Store {
            runtime: runtime.clone(),
            store,
            calls,
            last_call,
            requests,
            errors,
            written_bytes,
            read_bytes,
            damaged_reads,
        })
    }

    pub fn exists(&self) -> bool {
        self.store.is_some()
    }

    async fn call<T>(
        &self,
        (operation, name): (Operation, &str),
        limit: Duration,
        call: impl FnOnce(&dyn ObjectStore) -> StoreFuture<T>,
    ) -> Result<T, Failure> {
        let (answer, began) = (call(self.store.as_deref().ok_or(Failure::NoStore)?), self.runtime.now());
        self.last_call.update(|number| number + 1);
        let booked = Call(self, self.last_call.get());
        self.calls.borrow_mut().insert(booked.1, (began, began + limit / SLOW_AFTER_ONE_IN));
        self.requests[operation as usize].add(1);
        let answer = self.runtime.timeout(limit, answer).await;
        let verb = OPERATIONS[operation as usize];
        let failure = match answer {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound && matches!(operation, Operation::Get) => {
                Failure::Missing(name.to_owned())
            }
            Some(Err(error)) => {
                let cause = error.to_string().replace(char::is_control, " ");
                Failure::Store(format!("a {verb} of {name} failed: {cause:.LONGEST_CAUSE$}"))
            }
            None => Failure::Store(format!("a {verb} of {name} had no answer within {} s", limit.as_secs())),
        };
        self.errors[operation as usize].add(1);
        Err(failure)
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), Failure> {
        let length = bytes.len() as u64;
        self.call((Operation::Put, name), limit_for(length), |store| store.put(name, bytes)).await?;
        self.written_bytes.add(length);
        Ok(())
    }

    /// `range` may reach beyond the object's end.
    pub async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, Failure> {
        let limit = limit_for(range.end - range.start);
        let bytes = self.call((Operation::Get, name), limit, |store| store.get(name, Some(range))).await?;
        self.read_bytes.add(bytes.len() as u64);
        Ok(bytes)
    }

    pub async fn list(&self, folder: &str) -> Result<Listing, Failure> {
        self.call((Operation::List, folder), LIST_LIMIT, |store| store.list(folder)).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), Failure> {
        self.call((Operation::Delete, name), LIMIT, |store| store.delete(name)).await
    }

    /// For bytes of `name` that were not what they should be.
    pub fn unreadable(&self, name: &str, error: RunError) -> Failure {
        self.damaged_reads.add(1);
        Failure::Unreadable(name.to_owned(), error)
    }

    /// For how long a slow call has been waiting.
    pub fn slowness(&self) -> Option<Duration> {
        let now = self.runtime.now();
        self.calls.borrow().values().find(|(_, slow_at)| now >= *slow_at).map(|(began, _)| now - *began)
    }

    pub fn report(&self, out: &mut Report) {
        for (at, operation) in OPERATIONS.into_iter().enumerate() {
            let labels = [("operation", operation)];
            out.counter("archive_requests", "Calls to the archive's store").with(&labels, self.requests[at].get());
            out.counter("archive_errors", "Calls to the archive's store that failed or had no answer")
                .with(&labels, self.errors[at].get());
        }
        out.counter("archive_written_bytes", "Bytes written to the archive").add(self.written_bytes.get());
        out.counter("archive_read_bytes", "Bytes read from the archive").add(self.read_bytes.get());
        out.counter("archive_damaged_reads", "Reads of the archive that gave damaged bytes")
            .add(self.damaged_reads.get());
    }
}
