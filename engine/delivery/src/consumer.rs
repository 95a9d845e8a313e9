//! An attached consumer, and what a pull has taken.

use std::cell::RefCell;
use std::future::{Future, poll_fn, ready};
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::{Either, LocalBoxFuture};
use weirline_access::Watch;
use weirline_core::Problem;
use weirline_record::Block;

use crate::checks::checked_settlement;
use crate::handle::Handle;
use crate::session::Fetch;
use crate::{Deliveries, DeliveryRange, Mode, Reach, SettleStatus, Settlement, settling};

/// The default `max_in_flight`. Whoever lowers it means it to bind.
const AMPLE_IN_FLIGHT: u32 = 65_536;

type Asked = LocalBoxFuture<'static, Result<Deliveries<Block>, Problem>>;

/// An attached consumer. Dropping it hands its open deliveries on at once, as suspects unless it was dismissed.
pub struct Consumer {
    handle: Handle,
    mode: Mode,
    reach: Reach,
    credential: Watch,
    asked: RefCell<Option<Asked>>,
}

impl Consumer {
    pub(crate) fn new(handle: Handle, mode: Mode, reach: Reach, credential: Watch) -> Consumer {
        Consumer { handle, mode, reach, credential, asked: RefCell::new(None) }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether a delivery may wait for an ack, however wide the stream's window is.
    pub fn is_paced_by_acks(&self) -> bool {
        let state = self.handle.sessions.parts.core.view.state();
        let config = state.delivery.subscription(self.handle.key.subscription).map(|it| &it.config);
        config.is_none_or(|it| it.ordered || it.max_in_flight < AMPLE_IN_FLIGHT)
    }

    /// Waits for deliveries or gaps. The first event is given even if it is longer than `max_bytes`. An error is final.
    ///
    /// Dropping the future loses nothing: the next call goes on with the same request, and its limits.
    pub async fn next(&self, max_events: u32, max_bytes: usize) -> Result<Deliveries, Problem> {
        Ok(self.fetch(max_events, max_bytes, false).await?.open()?)
    }

    /// As [`Consumer::next`], for a consumer that opens blocks itself. A run that is not a whole block is opened already.
    pub async fn next_blocks(&self, max_events: u32, max_bytes: usize) -> Result<Deliveries<Block>, Problem> {
        self.fetch(max_events, max_bytes, true).await
    }

    async fn fetch(&self, max_events: u32, max_bytes: usize, takes_blocks: bool) -> Result<Deliveries<Block>, Problem> {
        poll_fn(|context| {
            self.credential.check(context).inspect_err(|_| self.dismiss())?;
            let fetch = Fetch::Next { reach: self.reach, max_events, max_bytes, takes_blocks };
            let mut asked = self.asked.borrow_mut();
            let polled = asked.get_or_insert_with(|| self.handle.ask(fetch).boxed_local()).poll_unpin(context);
            if let Poll::Ready(result) = &polled {
                *asked = None;
                self.handle.dismissed.set(result.is_err());
            }
            polled
        })
        .await
    }

    /// Says that the node is about to end the consumer for reasons of its own.
    pub fn dismiss(&self) {
        self.handle.dismissed.set(true);
    }

    /// Says that the application has taken up all that it was sent, and asks for more.
    pub fn hunger(&self) {
        self.handle.hunger();
    }

    /// Settles in the order of the calls, whether or not the future is polled. It gives each range's status once that
    /// is durable.
    pub fn settle(
        &self,
        ranges: Vec<DeliveryRange>,
        settlement: Settlement,
    ) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
        match checked_settlement(settlement, ranges.len()) {
            Ok(settlement) => Either::Left(settling::by_stream(&self.handle, ranges, settlement)),
            Err(problem) => Either::Right(ready(Err(problem))),
        }
    }
}

/// What a pull has taken. Dropping it hands the deliveries on, with nothing held against them.
pub struct Pulled {
    pub(crate) handle: Handle,
    pub deliveries: Deliveries,
}

impl Pulled {
    /// Says that the deliveries go out, so they stay open until they are settled or time out.
    pub fn keep(mut self) -> Deliveries {
        self.handle.keep_open = true;
        self.deliveries
    }
}
