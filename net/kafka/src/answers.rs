//! A connection's answers, which leave in the order of their requests.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::IoSlice;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Buf;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use weirline_io::{Sleep, sleep};

use crate::answer::Answer;
use crate::errors::Close;
use crate::server::Server;
use crate::socket::{STEP_BYTES, Socket};

const PARTS_A_WRITE: usize = 64;

/// `None` for a request that takes no answer.
type Outcome = Result<Option<Answer>, Close>;

/// It makes progress only in [`Answers::advance`], which the connection's task calls whenever it is woken.
#[derive(Default)]
pub(crate) struct Answers {
    /// Each with its weight.
    awaited: RefCell<FuturesOrdered<LocalBoxFuture<'static, (usize, Outcome)>>>,
    unsent: RefCell<VecDeque<(usize, Answer)>>,
    /// Of both.
    weight: Cell<usize>,
    /// TLS may still hold some of what it has taken.
    is_unflushed: Cell<bool>,
    /// The weight at which the task wants to go on.
    wanted: Cell<Option<usize>>,
    stall: RefCell<Option<Stall>>,
}

/// The socket is full.
struct Stall {
    since: Instant,
    moved_bytes: usize,
    next_look: Sleep,
}

impl Answers {
    pub fn send(&self, answer: Answer) {
        self.send_later(1, std::future::ready(Ok(Some(answer))));
    }

    /// `weight` is a measure of the answer's size, at least 1.
    pub fn send_later(&self, weight: usize, outcome: impl Future<Output = Outcome> + 'static) {
        self.weight.update(|all| all + weight);
        self.awaited.borrow_mut().push_back(outcome.map(move |outcome| (weight, outcome)).boxed_local());
    }

    /// Ends once what is still to be sent weighs no more than `weight`.
    pub async fn down_to(&self, weight: usize) {
        poll_fn(|_| {
            self.wanted.set(Some(weight).filter(|&weight| self.load() > weight));
            if self.wanted.get().is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    /// Lets what is under way end, with nobody to tell. It holds its memory until then.
    pub async fn abandon(self) {
        drop(self.unsent);
        self.awaited.into_inner().count().await;
    }

    pub fn advance(&self, task: &mut Context<'_>, socket: &Socket, server: &Server) -> Result<(), Close> {
        let mut awaited = self.awaited.borrow_mut();
        while let Poll::Ready(Some((weight, outcome))) = awaited.poll_next_unpin(task) {
            match outcome? {
                Some(answer) => self.unsent.borrow_mut().push_back((weight, answer)),
                None => self.weight.update(|all| all - weight),
            }
        }
        match self.write(task, socket)? {
            Poll::Ready(()) => drop(self.stall.take()),
            Poll::Pending => self.watch_stall(task, server)?,
        }
        if self.wanted.get().is_some_and(|wanted| self.load() <= wanted) {
            self.wanted.set(None);
            task.waker().wake_by_ref();
        }
        Ok(())
    }

    fn load(&self) -> usize {
        self.weight.get() + usize::from(self.is_unflushed.get())
    }

    fn write(&self, task: &mut Context<'_>, socket: &Socket) -> Result<Poll<()>, Close> {
        let mut unsent = self.unsent.borrow_mut();
        while !unsent.is_empty() {
            let (mut slices, mut count) = ([IoSlice::new(&[]); PARTS_A_WRITE], 0);
            for (slice, part) in slices.iter_mut().zip(unsent.iter().flat_map(|(_, answer)| &answer.parts)) {
                (*slice, count) = (IoSlice::new(part), count + 1);
            }
            let mut written = match socket.poll_write(task, &slices[..count])? {
                Poll::Ready(0) => return Err(Close::Quietly),
                Poll::Ready(written) => written,
                Poll::Pending => return Ok(Poll::Pending),
            };
            self.is_unflushed.set(true);
            self.stall.borrow_mut().iter_mut().for_each(|stall| stall.moved_bytes += written);
            while written > 0 {
                let (weight, Answer { parts, .. }) = &mut unsent[0];
                let taken = written.min(parts[0].len());
                parts[0].advance(taken);
                parts.pop_front_if(|part| part.is_empty());
                written -= taken;
                if parts.is_empty() {
                    self.weight.update(|all| all - *weight);
                    unsent.pop_front();
                }
            }
        }
        if self.is_unflushed.get() && socket.poll_flush(task)?.is_pending() {
            return Ok(Poll::Pending);
        }
        self.is_unflushed.set(false);
        Ok(Poll::Ready(()))
    }

    /// Some clients read only between calls of their application, so one is cut off early only for the sake of others.
    fn watch_stall(&self, task: &mut Context<'_>, server: &Server) -> Result<(), Close> {
        let settings = &server.settings;
        let begin = |since| Stall { since, moved_bytes: 0, next_look: sleep(settings.body_timeout()) };
        let mut stall = self.stall.borrow_mut();
        let stall = stall.get_or_insert_with(|| begin(Instant::now()));
        while stall.next_look.poll_unpin(task).is_ready() {
            let holds_memory = self.unsent.borrow().iter().any(|(_, answer)| answer.memory.is_some());
            if stall.moved_bytes < STEP_BYTES && holds_memory && server.fetch_memory.waiters() > 0 {
                return Err(Close::Because("it reads too slowly while others wait (kafka.body_timeout_ms)".into()));
            }
            if stall.moved_bytes == 0 && stall.since.elapsed() >= settings.idle_timeout() {
                return Err(Close::Because("it does not read its answers (kafka.idle_timeout_ms)".into()));
            }
            *stall = begin(if stall.moved_bytes == 0 { stall.since } else { Instant::now() });
        }
        Ok(())
    }
}
