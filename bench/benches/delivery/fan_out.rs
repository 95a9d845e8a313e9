//! Many consumers follow one topic's tail. The simulator's time is virtual, so the time measured is all processing.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_broker::delivery::{AttachRequest, Mode, Reach, Settlement, SubscriptionRequest};
use weirline_broker::{Broker, Context, Problem, TopicRequest};
use weirline_sim::World;
use weirline_store::sim::Operation;

const PUBLISH_EVENTS: usize = 20;
const DISK_LATENCY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub enum Shape {
    /// Of one `broadcast` subscription.
    Subscribers,
    /// Each `load_balance`, with one consumer.
    Subscriptions,
}

pub struct Cost {
    pub deliveries: u64,
    pub disk_reads: u64,
    pub syncs: u64,
    pub delivery_ns: f64,
}

#[derive(Default)]
struct Counts {
    attached: Cell<u64>,
    acked: Cell<u64>,
    disk_reads: Cell<u64>,
    syncs: Cell<u64>,
}

pub fn measure(shape: Shape, consumers: u64, publishes: u64) -> Cost {
    // The scrub reads too, and is no part of delivery.
    let world = World::builder(1).settings(|settings| settings.storage.scrub_bytes_per_s = 0).start();
    let topic = TopicRequest { partitions: Some(1), ..TopicRequest::default() };
    world
        .call(1, 0, async |broker, context| broker.topics().put(&context, "t", topic).await)
        .expect("the topic is made");
    let counts = Rc::new(Counts::default());
    for number in 0..consumers {
        let counts = counts.clone();
        world.spawn_on(1, 0, async move |broker, context| {
            consume(&broker, &context, shape, number, &counts).await.expect("a consumer meets no fault");
        });
    }
    world.wait_for("the consumers to attach", || counts.attached.get() == consumers);
    world.run_for(Duration::from_millis(100));

    let (cluster, counted) = (world.cluster(), counts.clone());
    world.node(1).disk().set_latency(move |operation| {
        counted.disk_reads.update(|reads| reads + u64::from(matches!(operation, Operation::Read { .. })));
        counted.syncs.update(|syncs| syncs + u64::from(matches!(operation, Operation::Sync)));
        Box::pin(cluster.sleep(DISK_LATENCY))
    });
    let started = processor_time();
    for publish in 1..=publishes {
        let events = vec![crate::event(); PUBLISH_EVENTS];
        world
            .call(1, 0, async |broker, context| broker.publisher().publish(&context, "t", events).await)
            .expect("it is stored");
        world.wait_for("every ack", || counts.acked.get() == publish * PUBLISH_EVENTS as u64 * consumers);
    }
    let deliveries = counts.acked.get();
    let delivery_ns = (processor_time() - started).as_nanos() as f64 / deliveries as f64;
    Cost { deliveries, disk_reads: counts.disk_reads.get(), syncs: counts.syncs.get(), delivery_ns }
}

async fn consume(
    broker: &Broker,
    context: &Context,
    shape: Shape,
    number: u64,
    counts: &Counts,
) -> Result<(), Problem> {
    let (name, subscriber, mode) = match shape {
        Shape::Subscribers => ("s".to_owned(), Some(number.to_string()), Mode::Broadcast),
        Shape::Subscriptions => (number.to_string(), None, Mode::LoadBalance),
    };
    broker
        .subscriptions()
        .put(context, "t", &name, SubscriptionRequest { mode: Some(mode), ..Default::default() })
        .await?;
    let consumer = broker
        .consumers()
        .attach(context, "t", &name, AttachRequest { subscriber, reach: Reach::EveryNode, prefetch: None })
        .await?;
    counts.attached.update(|attached| attached + 1);
    loop {
        let deliveries = consumer.next(1_000, usize::MAX).await?;
        consumer.settle(deliveries.runs.iter().map(|run| run.range).collect(), Settlement::Ack).await?;
        counts.acked.update(|acked| acked + deliveries.count() as u64);
    }
}

/// This thread's, which other work on the machine does not add to.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`, which the call only writes.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
