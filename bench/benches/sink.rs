//! The bare QUIC sink on the first CPU and its sender on the last: `cargo bench -p weirline-bench --bench sink [MTU...]`.

use std::io;
use std::time::Duration;

use weirline_bench::sink::Sink;
use weirline_io::{QuicSettings, allowed_cpus};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(2);

fn main() -> io::Result<()> {
    // `cargo test --benches` runs this too, without the flag.
    let round = if std::env::args().any(|argument| argument == "--bench") { ROUND } else { Duration::ZERO };
    let mut mtus: Vec<u16> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    if mtus.is_empty() {
        mtus.push(QuicSettings::default().mtu);
    }
    let cpus = allowed_cpus()?;
    let (sink_cpu, sender_cpu) = (cpus[0], cpus[cpus.len() - 1]);
    for mtu in mtus {
        let sink = Sink::start(sink_cpu, QuicSettings { mtu, ..QuicSettings::default() })?;
        let mut transfers = (0..ROUNDS).map(|_| sink.send(sender_cpu, round)).collect::<io::Result<Vec<_>>>()?;
        transfers.sort_by(|a, b| a.mb_per_s().total_cmp(&b.mb_per_s()));
        let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|index| transfers[index]);
        println!(
            "bare sink, CPU {sender_cpu} to CPU {sink_cpu}, MTU {}: median {:.0} MB/s ({:.0} to {:.0} in {ROUNDS} rounds), \
             {} packets lost",
            median.mtu,
            median.mb_per_s(),
            least.mb_per_s(),
            most.mb_per_s(),
            transfers.iter().map(|transfer| transfer.lost_packets).sum::<u64>(),
        );
    }
    Ok(())
}
