//! The comparison: Weirline, its ceilings and its peers in turn, for several rounds. `docs/performance.md` has the method.
//!
//! A *trial* starts one server on an empty directory, measures it and removes it. A *row* is a ratio between the figures
//! of trials. It is taken within each round, because a machine's speed drifts.

mod ceilings;
mod http;
mod iggy;
mod nats;
mod node;
mod plot;
mod process;
mod report;
mod results;
mod rig;
mod rows;
mod trials;
mod weirline;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;

use self::results::{Results, Round};
use self::rig::Rig;
use self::trials::{TRIALS, Trial};

/// The data of an event, unless a trial says otherwise.
const EVENT_BYTES: u32 = 1024;
const SMALL_EVENT_BYTES: u32 = 128;
const PARTITIONS: u32 = 8;

/// Compares Weirline with its ceilings and its peers, with the server on one CPU and the client on another.
#[derive(clap::Parser)]
#[command(name = "compare")]
pub struct Arguments {
    /// The rows to fill, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(rows::names()))]
    rows: Vec<String>,

    /// How often each trial runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// No round starts that would end later than this, judged by the one before it
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,

    /// About how long each trial measures
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=60))]
    seconds: u16,

    /// The backlog behind the stalled consumer, in MB
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..))]
    backlog_mb: u32,

    /// The weirline binary [default: the one built with this program]
    #[arg(long, env = "WEIRLINE_BINARY", value_name = "FILE")]
    weirline: Option<PathBuf>,

    /// The directory with iggy-server and iggy-bench 0.8; without it, Iggy is left out
    #[arg(long, value_name = "DIR")]
    iggy: Option<PathBuf>,

    /// The nats-server binary; without it, NATS is left out
    #[arg(long, value_name = "FILE")]
    nats: Option<PathBuf>,

    /// Where the servers' data goes while they run, and where the results stay. It must be on the disk to measure
    #[arg(long, default_value = "target/compare", value_name = "DIR")]
    directory: PathBuf,
}

/// Runs the trials that the chosen rows need, prints the tables, and writes them with JSON and plots.
pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let rig = Rig::new(arguments)?;
    let rows = rows::chosen(&arguments.rows);
    let is_needed = |trial: &&Trial| rows.iter().any(|row| row.needs(trial.name)) && trial.can_run(&rig);
    let trials: Vec<_> = TRIALS.iter().filter(is_needed).collect();
    let (mut results, mut failures) = (Results::default(), 0);
    let end = Instant::now() + Duration::from_secs(60 * u64::from(arguments.minutes));
    for number in 1..=arguments.rounds {
        let (mut round, mut repeated) = (Round::default(), Duration::ZERO);
        for trial in trials.iter().filter(|trial| number == 1 || !trial.once) {
            let started = Instant::now();
            let outcome = (trial.run)(&rig, &round);
            rig.settle()?;
            let said = match outcome {
                Ok(figures) => round.record(trial.name, &figures),
                Err(error) => {
                    failures += 1;
                    format!("FAILED: {error:#}")
                }
            };
            eprintln!("round {number}, {} ({:.0?}): {said}", trial.name, started.elapsed());
            repeated += if trial.once { Duration::ZERO } else { started.elapsed() };
        }
        results.rounds.push(round);
        save(&rig, &rows, &results)?;
        if Instant::now() + repeated > end {
            break;
        }
    }
    println!("{}", report::tables(&rig, &rows, &results));
    eprintln!("The results are in {}.", rig.directory.display());
    ensure!(failures == 0, "{failures} trials failed");
    Ok(())
}

/// After each round, so that a run that is cut short leaves what it has.
fn save(rig: &Rig, rows: &[&rows::Row], results: &Results) -> anyhow::Result<()> {
    let mut files = plot::all(results)?;
    files.push(("results.md", report::tables(rig, rows, results)));
    files.push(("results.json", format!("{:#}\n", report::json(rig, rows, results))));
    files.extend(weirline::costs(&|name| results.median(name)).map(|costs| ("costs.json", format!("{costs:#}\n"))));
    files.into_iter().try_for_each(|(name, content)| {
        let path = rig.directory.join(name);
        std::fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    })
}
