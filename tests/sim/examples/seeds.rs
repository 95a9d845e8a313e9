//! Runs many seeds and prints those that fail, or one seed with its plan.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use weirline_sim::swarm::{Plan, run};
use weirline_sim::world::LOG_VARIABLE;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs seeds of the simulator. The exit status is 1 if any fails.
#[derive(Parser)]
struct Arguments {
    /// The first seed.
    #[arg(default_value_t = 0)]
    first: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// How many to run at once [default: the number of CPUs].
    #[arg(long)]
    jobs: Option<usize>,
    /// Starts no seed after this many seconds.
    #[arg(long)]
    seconds: Option<u64>,
    /// Prints how often each fault and each notable answer came up.
    #[arg(long)]
    tally: bool,
    /// Passes over the seeds that lack this.
    #[arg(long)]
    with: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Sink,
    Backup,
}

impl Part {
    fn is_in(self, plan: &Plan) -> bool {
        match self {
            Part::Sink => plan.has_sink(),
            Part::Backup => plan.has_backup(),
        }
    }
}

#[derive(Default)]
struct Totals {
    runs: u64,
    failed: Vec<u64>,
    virtual_time: Duration,
    tally: BTreeMap<String, u64>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let (started, taken, totals) = (Instant::now(), AtomicU64::new(0), Mutex::new(Totals::default()));
    let has_time = || arguments.seconds.is_none_or(|seconds| started.elapsed().as_secs() < seconds);
    let work = || {
        while let (true, nth) = (has_time(), taken.fetch_add(1, Ordering::Relaxed))
            && nth < arguments.count
        {
            let plan = Plan::from_seed(arguments.first.wrapping_add(nth));
            if !arguments.with.iter().all(|part| part.is_in(&plan)) {
                continue;
            }
            let (report, mut totals) = (run(&plan), totals.lock().expect("a run's panic is caught"));
            if arguments.count == 1 {
                println!("{plan:?}\ntrace hash {:016x}", report.trace_hash);
            }
            let problems = report.problems();
            problems.iter().for_each(|problem| println!("seed {}: {problem}", plan.seed));
            totals.failed.extend((!problems.is_empty()).then_some(plan.seed));
            totals.runs += 1;
            totals.virtual_time += report.virtual_time;
            report.tally.into_iter().for_each(|(what, count)| *totals.tally.entry(what).or_default() += count);
        }
    };
    let jobs = arguments.jobs.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| (0..jobs.max(1)).for_each(|_| drop(scope.spawn(work))));

    let Totals { runs, mut failed, virtual_time, tally } = totals.into_inner().expect("a run's panic is caught");
    tally.iter().filter(|_| arguments.tally).for_each(|(what, count)| println!("{count:>12}  {what}"));
    println!("{runs} seeds, {} failed; {virtual_time:.0?} of virtual time in {:.1?}", failed.len(), started.elapsed());
    failed.sort();
    let Some(first) = failed.first() else { return ExitCode::SUCCESS };
    println!("failed: {failed:?}\nto replay one with its logs:");
    println!("  {LOG_VARIABLE}=debug cargo run -p weirline-sim --profile sim --example seeds -- {first}");
    ExitCode::FAILURE
}
