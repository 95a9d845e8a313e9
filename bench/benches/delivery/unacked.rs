//! The first event stays open while all later ones are delivered and acked.
//!
//! Every batch of the log is the same bytes, so the heap's growth is the dispatcher's and the store's alone.

use std::time::Instant;

use weirline_control::delivery::{Config, SHARED};
use weirline_cursors::{Command, CursorId, State, SubscriberKey, Tenure};
use weirline_delivery::Settlement;
use weirline_delivery::dispatcher::{ConsumerId, Dispatcher, Now, Order, Page, Piece, Policy};
use weirline_record::{BatchBuilder, Offset, PartitionId, ProducerId, SubscriptionId};

use crate::heap;

const BATCH_EVENTS: u32 = 1_000;
const KEY: SubscriberKey = SubscriberKey { subscription: SubscriptionId(1), subscriber: SHARED };

pub struct Cost {
    pub acked: u64,
    pub memory_bytes: usize,
    pub metadata_bytes: usize,
    pub write_bytes: usize,
    pub event_ns: f64,
}

const CURSOR: CursorId = CursorId { key: KEY, partition: PartitionId(0) };

pub fn measure(acked: u64) -> Cost {
    let (mut batch, event) = (BatchBuilder::new(), crate::event());
    (0..BATCH_EVENTS).for_each(|_| batch.push(event.view()));
    let events =
        batch.finish(ProducerId(0), 0).to_version_1().ok().and_then(|batch| batch.blocks().next()).expect("one run");
    let (before, started, now) = (heap::live_bytes(), Instant::now(), Now::default());

    let mut state = State::default();
    state.apply(Command::Advance(vec![(CURSOR, Tenure::default())]));
    let mut dispatcher = Dispatcher::new(KEY, 1, Policy::new(&Config::default(), []), 0);
    dispatcher.hold(PartitionId(0), state.cursor(CURSOR).expect("just made"), now);

    let take = |dispatcher: &mut Dispatcher, max_events| {
        let mut order = Order::new(ConsumerId(1), max_events, usize::MAX);
        dispatcher.fill(&mut order, now);
        while let Some(read) = dispatcher.poll_read() {
            let piece =
                Piece { position: read.from, offset: Offset(read.from), events: events.clone(), stored_ms: None };
            dispatcher.take_page(&read, Page { pieces: vec![piece], end: u64::MAX, ..Page::default() });
            dispatcher.fill(&mut order, now);
        }
        order.deliveries
    };
    take(&mut dispatcher, 1);
    let mut write_bytes = 0;
    for _ in 0..acked / u64::from(BATCH_EVENTS) {
        for run in take(&mut dispatcher, BATCH_EVENTS).runs {
            dispatcher.settle(&run.range, &Settlement::Ack, now);
        }
        let writes = dispatcher.take_writes(|_| true, now);
        write_bytes = Command::Write(writes.clone()).encode().len();
        state.apply(Command::Write(writes.clone()));
        writes.iter().for_each(|write| dispatcher.written(write, true));
    }

    let (event_ns, memory_bytes) = (started.elapsed().as_nanos() as f64 / acked as f64, heap::live_bytes() - before);
    let settled = &state.cursor(CURSOR).expect("just made").log.settled;
    assert!(settled.ranges().eq(std::iter::once(1..acked + 1)) && dispatcher.in_flight() == 1);
    Cost { acked, memory_bytes, metadata_bytes: state.encode().len(), write_bytes, event_ns }
}
