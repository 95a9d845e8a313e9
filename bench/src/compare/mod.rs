//! The comparison: Weirline, its ceilings and its peers in turn, for several rounds. `docs/performance.md` has the method.
//!
//! A *trial* starts one server on an empty directory, measures it and removes it. A *row* is a ratio between the figures
//! of trials. It is taken within each round, because a machine's speed drifts.

mod backup;
mod ceilings;
mod clients;
mod cluster;
mod compaction;
mod growth;
mod http;
mod iggy;
mod kafka;
mod links;
mod nats;
mod node;
mod plan;
mod plot;
mod process;
mod report;
mod results;
mod rig;
mod rows;
mod schedules;
mod tiering;
mod trials;
mod weirline;
mod wildcards;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;

use self::results::{Results, Round};
use self::rig::Rig;
use self::trials::{Subject, Trial};

/// The data of an event, unless a trial says otherwise.
const EVENT_BYTES: u32 = 1024;
const SMALL_EVENT_BYTES: u32 = 128;
const PARTITIONS: u32 = 8;
/// The largest UDP payload that plain Ethernet carries over both IPv4 and IPv6.
const MTU: u16 = 1452;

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

    /// No round starts that would end later than this, judged by the one before it [default: 12 for each build]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: Option<u16>,

    /// About how long each trial measures
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=60))]
    seconds: u16,

    /// The backlog behind the stalled consumer, in MB
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..))]
    backlog_mb: u32,

    /// The weirline binary [default: the one built with this program]
    #[arg(long, env = "WEIRLINE_BINARY", value_name = "FILE")]
    weirline: Option<PathBuf>,

    /// Another weirline binary, such as the last release's, to take turns with the first in every trial
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// A file of real events, as `weirline bench --events` takes; without it, their rows are left out
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,

    /// The directory with iggy-server and iggy-bench 0.8; without it, Iggy is left out
    #[arg(long, value_name = "DIR")]
    iggy: Option<PathBuf>,

    /// The nats-server binary; without it, NATS is left out
    #[arg(long, value_name = "FILE")]
    nats: Option<PathBuf>,

    /// The directory that bench/clients/install has filled; without it, Python and Node.js are left out
    #[arg(long, value_name = "DIR")]
    clients: Option<PathBuf>,

    /// Where the servers' data goes while they run, and where the results stay. It must be on the disk to measure
    #[arg(long, default_value = "target/compare", value_name = "DIR")]
    directory: PathBuf,
}

const MINUTES_FOR_A_BUILD: u16 = 12;

/// A `weirline` binary and its figures. Those of the ceilings and the peers are measured once, and are in every build's.
struct Build {
    rig: Rig,
    results: Results,
}

impl Build {
    fn round(&mut self) -> &mut Round {
        self.results.rounds.last_mut().expect("a round has begun")
    }
}

/// Runs the trials that the chosen rows need, prints the tables, and writes them with JSON and plots.
pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let rig = Rig::new(arguments)?;
    let baseline = arguments.baseline.as_deref().map(|path| rig.with_build(path)).transpose()?;
    let rigs = [rig].into_iter().chain(baseline);
    let mut builds: Vec<_> = rigs.map(|rig| Build { rig, results: Results::default() }).collect();
    let rows = rows::chosen(&arguments.rows);
    let trials = trials::needed(|trial| rows.iter().any(|row| row.needs(trial)));
    let minutes = arguments.minutes.unwrap_or(MINUTES_FOR_A_BUILD * builds.len() as u16);
    let (end, mut failures) = (Instant::now() + Duration::from_secs(60 * u64::from(minutes)), 0);
    for number in 1..=arguments.rounds {
        builds.iter_mut().for_each(|build| build.results.rounds.push(Round::default()));
        let mut repeated = Duration::ZERO;
        for trial in trials.iter().filter(|trial| number == 1 || !trial.once) {
            let started = Instant::now();
            failures += run_trial(trial, number, &mut builds)?;
            repeated += if trial.once { Duration::ZERO } else { started.elapsed() };
        }
        save(&rows, &builds)?;
        if Instant::now() + repeated > end {
            break;
        }
    }
    let Build { rig, results } = &builds[0];
    println!("{}", report::tables(rig, &rows, results, builds.get(1).map(|baseline| &baseline.results)));
    eprintln!("The results are in {}.", rig.directory.display());
    ensure!(failures == 0, "{failures} trials failed");
    Ok(())
}

/// Gives the number of failures. From round to round, the builds take turns at going first.
fn run_trial(trial: &Trial, round: u16, builds: &mut [Build]) -> anyhow::Result<u32> {
    let is_shared = !matches!(trial.subject, Subject::Weirline(_));
    let (turns, mut failures) = (if is_shared { 1 } else { builds.len() }, 0);
    for place in (0..turns).map(|turn| (turn + usize::from(round) + 1) % turns) {
        let (rig, started) = (builds[place].rig.clone(), Instant::now());
        if !trial.can_run(&rig) {
            continue;
        }
        let outcome = (trial.run)(&rig, builds[place].round());
        rig.settle()?;
        let said = match outcome {
            Ok(figures) => {
                let owners = if is_shared { &mut *builds } else { &mut builds[place..=place] };
                owners.iter_mut().fold(String::new(), |_, build| build.round().record(trial.name, &figures))
            }
            Err(error) => {
                failures += 1;
                format!("FAILED: {error:#}")
            }
        };
        let mark = if place == 0 { "" } else { ", baseline" };
        eprintln!("round {round}, {}{mark} ({:.1?}): {said}", trial.name, started.elapsed());
    }
    Ok(failures)
}

/// After each round, so that a run that is cut short leaves what it has.
fn save(rows: &[&rows::Row], builds: &[Build]) -> anyhow::Result<()> {
    let (Build { rig, results }, baseline) = (&builds[0], builds.get(1).map(|baseline| &baseline.results));
    let mut files = plot::all(results)?;
    files.push(("results.md", report::tables(rig, rows, results, baseline)));
    files.push(("results.json", format!("{:#}\n", report::json(rig, rows, results, baseline))));
    files.extend(plan::costs(&|name| results.median(name)).map(|costs| ("costs.json", format!("{costs:#}\n"))));
    files.into_iter().try_for_each(|(name, content)| {
        let path = rig.directory.join(name);
        std::fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    })
}
