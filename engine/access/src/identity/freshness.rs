//! Keeps admission up to date with the control log: a new credential works everywhere at once, and an old one stops.
//!
//! A stranger can present any number of unknown credentials, so they share their question to the control leader: a
//! core asks at most ten times a second, however many wait.
//!
//! An answer shows that the core knows of every revocation from before the question. It admits tokens for
//! `auth.max_stale_ms` from then, and no longer: a node that is cut off cannot tell which have been revoked since.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Core, Problem};
use weirline_runtime::Signal;

use crate::Principal;
use crate::context::Caller;

const ROUND_PAUSE: Duration = Duration::from_millis(100);
const ROUND_LIMIT: Duration = Duration::from_secs(2);
/// An outage that is shorter than `auth.max_stale_ms` by one such part refuses nobody.
const QUESTIONS_PER_BOUND: u32 = 12;

/// Numbers the questions to the control leader.
#[derive(Default)]
struct Rounds {
    wanted: Cell<u64>,
    started: Cell<u64>,
    finished: Cell<u64>,
    answered: Cell<u64>,
    running: Cell<bool>,
    changed: Signal,
}

pub(crate) struct Freshness {
    core: Rc<Core>,
    max_stale: Duration,
    /// When the last question that got its answer was asked.
    current_at: Cell<Option<Duration>>,
    rounds: Rounds,
}

impl Freshness {
    pub fn new(core: &Rc<Core>, max_stale: Duration) -> Rc<Freshness> {
        Rc::new(Freshness { core: core.clone(), max_stale, current_at: Cell::new(None), rounds: Rounds::default() })
    }

    /// Runs on each core, once there may be tokens. It tells `changed` when the streams of tokens must end.
    pub async fn keep_current(self: Rc<Self>, changed: Signal) {
        changed.until(|| self.core.view.state().tenants.revision() > 0).await;
        while !self.core.presence.is_leaving() {
            if self.catch_up().await.is_ok() {
                self.core.runtime.sleep(self.max_stale / QUESTIONS_PER_BOUND).await;
            } else if !self.is_current() {
                changed.notify();
            }
        }
    }

    /// Refuses a caller whose credential may have been revoked without this core hearing of it. The admin token and
    /// JWTs end by other means than the control log.
    pub fn check(&self, caller: &Caller) -> Result<(), Problem> {
        if !matches!(caller.principal, Principal::Token(_) | Principal::Certificate(_)) || self.is_current() {
            return Ok(());
        }
        Err(Problem::unavailable(format!(
            "this node has not heard from the metadata leader for {} ms (auth.max_stale_ms), so it cannot tell whether \
             the token has been revoked",
            self.max_stale.as_millis()
        )))
    }

    /// Catches up with the control leader, together with all who ask at about the same time.
    pub async fn catch_up(self: &Rc<Self>) -> Result<(), Problem> {
        let rounds = &self.rounds;
        // A round that is under way may have been answered before the credential was made.
        let round = rounds.started.get() + 1;
        rounds.wanted.set(round);
        if !rounds.running.replace(true) {
            self.core.runtime.spawn(self.clone().ask_in_rounds());
        }
        rounds.changed.until(|| rounds.finished.get() >= round).await;
        if rounds.answered.get() < round {
            return Err(Problem::unavailable(
                "this node does not know the credential, and cannot ask the metadata leader",
            ));
        }
        Ok(())
    }

    fn is_current(&self) -> bool {
        self.current_at.get().is_some_and(|then| self.core.runtime.now().saturating_sub(then) < self.max_stale)
            // Without other nodes, there is nobody to be cut off from.
            || self.core.view.state().members.len() == 1
    }

    async fn ask_in_rounds(self: Rc<Self>) {
        let (rounds, runtime) = (&self.rounds, &self.core.runtime);
        while rounds.started.get() < rounds.wanted.get() {
            rounds.started.set(rounds.wanted.get());
            let asked_at = runtime.now();
            if let Some(Ok(())) = runtime.timeout(ROUND_LIMIT, self.core.control.catch_up()).await {
                self.current_at.set(Some(asked_at));
                rounds.answered.set(rounds.started.get());
            }
            rounds.finished.set(rounds.started.get());
            rounds.changed.notify();
            runtime.sleep(ROUND_PAUSE).await;
        }
        rounds.running.set(false);
    }
}
