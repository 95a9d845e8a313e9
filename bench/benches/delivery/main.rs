//! What delivery costs as the work grows. Prints one table, and exits with 1 if a bound is broken.
//!
//! `cargo bench -p weirline-bench --bench delivery`; add `-- --quick` for a tenth of the events.

mod fan_out;
mod heap;
mod unacked;

use std::process::ExitCode;

use weirline_record::{Data, Event, EventBuilder, Limits};

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

/// How much more each delivery may cost with ten times the subscriptions: trees deepen and caches fill.
const GROWTH_ALLOWED: f64 = 1.5;
/// Larger numbers take more bytes to encode.
const SLACK_BYTES: usize = 64;

fn event() -> Event {
    let builder = EventBuilder::new("id", "/bench", "bench").attribute("subject", "subject");
    builder.data(Data::Bytes(&[0; 1_024])).build(&Limits::default()).expect("the event is valid")
}

fn main() -> ExitCode {
    let scale = if std::env::args().any(|argument| argument == "--quick") { 1 } else { 10 };
    let mut held = true;
    let mut bound = |name: &str, holds: bool| {
        println!("  {}: {name}\n", if holds { "holds" } else { "BROKEN" });
        held &= holds;
    };

    println!("One unacked event below N acked (the dispatcher and its store)");
    let [few, many] = [10_000, 100_000 * scale].map(unacked::measure);
    for cost in [&few, &many] {
        println!(
            "  N = {:>9}: {:>6} bytes of memory, {:>4} of metadata, {:>4} in the last write, {:.1} ns an event",
            cost.acked, cost.memory_bytes, cost.metadata_bytes, cost.write_bytes, cost.event_ns
        );
    }
    let sizes = |cost: &unacked::Cost| [cost.memory_bytes, cost.metadata_bytes, cost.write_bytes];
    bound("constant", sizes(&many).into_iter().zip(sizes(&few)).all(|(many, few)| many <= few + SLACK_BYTES));

    println!("Consumers at the tail (the whole engine, on a simulated disk)");
    let show = |name: &str, cost: fan_out::Cost| {
        println!(
            "  {name:>27}: {:>8} deliveries, {} disk reads, {:>4} syncs, {:.0} ns a delivery",
            cost.deliveries, cost.disk_reads, cost.syncs, cost.delivery_ns
        );
        cost
    };
    let publishes = 5 * scale;
    let broadcast =
        show("1,000 broadcast subscribers", fan_out::measure(fan_out::Shape::Subscribers, 1_000, publishes));
    bound("no disk reads", broadcast.disk_reads == 0);
    let few = show("100 subscriptions", fan_out::measure(fan_out::Shape::Subscriptions, 100, publishes));
    let many = show("1,000 subscriptions", fan_out::measure(fan_out::Shape::Subscriptions, 1_000, publishes));
    let growth = many.delivery_ns / few.delivery_ns;
    bound(&format!("ten times the work costs {growth:.2} times as much for each delivery"), growth <= GROWTH_ALLOWED);

    if held { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
