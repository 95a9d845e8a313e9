//! What a node tells systemd: that it is ready, that every core still runs, and that it is stopping.
//!
//! The watchdog is about this process alone. A node that waits for a majority, or recovers a long log, is not hung,
//! and a restart would not help it. Without systemd's variables in the environment nothing here has any effect.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sd_notify::NotifyState;
use weirline_record::CoreId;

/// How many times within the watchdog's limit the cores are looked at.
const ROUNDS: u32 = 4;
/// Cleared at readiness, after which more time would lengthen the limit on stopping instead.
static STARTING: AtomicBool = AtomicBool::new(true);

/// Each core's sign of life.
#[derive(Clone)]
pub(crate) struct Pulses {
    beaten: Arc<[AtomicBool]>,
    limit: Option<Duration>,
}

impl Pulses {
    pub(crate) fn new(cores: usize) -> Pulses {
        let beaten = (0..cores).map(|_| AtomicBool::new(false)).collect();
        Pulses { beaten, limit: sd_notify::watchdog_enabled() }
    }

    /// Call this on the core. The task runs in the data queue, which is the first to starve.
    pub(crate) fn beat_on(&self, core: CoreId) {
        let Pulses { beaten, limit: Some(limit) } = self.clone() else { return };
        weirline_io::spawn(async move {
            loop {
                beaten[usize::from(core.0)].store(true, Ordering::Relaxed);
                weirline_io::sleep(limit / ROUNDS / 2).await;
            }
        });
    }

    /// Starts the thread that feeds the watchdog for as long as every core runs.
    pub(crate) fn report_to_systemd(&self) -> io::Result<()> {
        tell(&[NotifyState::Status("Recovering, or waiting for a majority of the cluster")]);
        let (pulses, Some(limit)) = (self.clone(), self.limit) else { return Ok(()) };
        let more_time = u32::try_from(limit.as_micros()).unwrap_or(u32::MAX);
        let feed = move || {
            loop {
                std::thread::sleep(limit / ROUNDS);
                match pulses.take_round() {
                    Ok(()) if STARTING.load(Ordering::Relaxed) => {
                        tell(&[NotifyState::Watchdog, NotifyState::ExtendTimeoutUsec(more_time)]);
                    }
                    Ok(()) => tell(&[NotifyState::Watchdog]),
                    Err(core) => tracing::warn!(core, "a core is stalled, so the watchdog is not fed"),
                }
            }
        };
        std::thread::Builder::new().name("systemd".into()).spawn(feed).map(drop)
    }

    /// Starts a new round if every core has beaten in this one, and otherwise names one that has not.
    fn take_round(&self) -> Result<(), usize> {
        if let Some(silent) = self.beaten.iter().position(|beaten| !beaten.load(Ordering::Relaxed)) {
            return Err(silent);
        }
        self.beaten.iter().for_each(|beaten| beaten.store(false, Ordering::Relaxed));
        Ok(())
    }
}

pub(crate) fn ready() {
    STARTING.store(false, Ordering::Relaxed);
    tell(&[NotifyState::Ready, NotifyState::Status("Serving")]);
}

pub(crate) fn stopping() {
    STARTING.store(false, Ordering::Relaxed);
    tell(&[NotifyState::Stopping, NotifyState::Status("Handing over leases and leadership")]);
}

fn tell(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stalled_core_starves_the_watchdog_until_it_runs_again() {
        let pulses = Pulses::new(2);
        let round = |beating: &[usize]| {
            beating.iter().for_each(|&core| pulses.beaten[core].store(true, Ordering::Relaxed));
            pulses.take_round()
        };
        assert_eq!([round(&[0, 1]), round(&[0]), round(&[0]), round(&[1])], [Ok(()), Err(1), Err(1), Ok(())]);
    }
}
