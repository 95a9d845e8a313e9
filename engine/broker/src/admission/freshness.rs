//! Keeps admission in step with the metadata: a new credential works everywhere at once, and an old one stops.
//!
//! A stranger can present any number of unknown credentials, so they share their question to the metadata leader: a
//! core asks at most ten times a second, however many wait.
//!
//! An answer shows that the core knows of every revocation from before the question. It admits tokens for
//! `auth.max_stale_ms` from then, and no longer: a node that is cut off cannot tell which have been revoked since.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::{pending, ready};
use std::pin::pin;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all, select};
use weirline_record::Address;
use weirline_record::time::format_rfc3339;
use weirline_runtime::Signal;

use super::context::Caller;
use super::{Context, Note, Principal};
use crate::rpc::Request;
use crate::shard::{FIRST_CORE, Shard};
use crate::{Code, Problem};

const ROUND_PAUSE: Duration = Duration::from_millis(100);
const ROUND_LIMIT: Duration = Duration::from_secs(2);
/// An outage that is shorter than `auth.max_stale_ms` by one such part refuses nobody.
const QUESTIONS_PER_BOUND: u32 = 12;
/// How long a change waits for a live node to apply it.
const SPREAD_LIMIT: Duration = Duration::from_secs(2);
/// The wall clock may step, so a wait for an expiry looks at it again after this long.
const CLOCK_INTERVAL: Duration = Duration::from_secs(10);

/// Numbers the questions to the metadata leader.
#[derive(Default)]
pub(super) struct Rounds {
    wanted: Cell<u64>,
    started: Cell<u64>,
    finished: Cell<u64>,
    answered: Cell<u64>,
    /// When the last question that got its answer was asked.
    current_at: Cell<Option<Duration>>,
    running: Cell<bool>,
    changed: Signal,
}

/// [`Shard::withdrawn`] for a stream, which looks at it again and again.
pub(crate) struct Watch {
    waiting: RefCell<LocalBoxFuture<'static, Problem>>,
    found: OnceCell<Problem>,
}

impl Watch {
    pub(crate) fn new(shard: &Rc<Shard>, context: &Context) -> Watch {
        Watch { waiting: RefCell::new(shard.withdrawn(context).boxed_local()), found: OnceCell::new() }
    }

    pub(crate) fn check(&self, task: &mut task::Context<'_>) -> Result<(), Problem> {
        if self.found.get().is_none()
            && let Poll::Ready(problem) = self.waiting.borrow_mut().poll_unpin(task)
        {
            self.found.get_or_init(|| problem);
        }
        self.found.get().cloned().map_or(Ok(()), Err)
    }
}

async fn ask_in_rounds(shard: Rc<Shard>) {
    let rounds = &shard.admission.rounds;
    while rounds.started.get() < rounds.wanted.get() {
        rounds.started.set(rounds.wanted.get());
        let asked_at = shard.runtime.now();
        if let Some(Ok(())) = shard.runtime.timeout(ROUND_LIMIT, shard.catch_up()).await {
            rounds.current_at.set(Some(asked_at));
            rounds.answered.set(rounds.started.get());
        }
        rounds.finished.set(rounds.started.get());
        rounds.changed.notify();
        shard.runtime.sleep(ROUND_PAUSE).await;
    }
    rounds.running.set(false);
}

/// Runs on each core, once there may be tokens.
pub(super) async fn keep_current(shard: Rc<Shard>) {
    shard.admission.changed.until(|| shard.state().tenants.revision() > 0).await;
    let interval = Duration::from_millis(shard.settings.max_stale_ms) / QUESTIONS_PER_BOUND;
    while !shard.presence.is_leaving() {
        if shard.catch_up_together().await.is_ok() {
            shard.runtime.sleep(interval).await;
        } else if !shard.is_current() {
            // Ends the streams.
            shard.admission.changed.notify();
        }
    }
}

impl Shard {
    fn is_current(&self) -> bool {
        let bound = Duration::from_millis(self.settings.max_stale_ms);
        self.admission.rounds.current_at.get().is_some_and(|then| self.runtime.now().saturating_sub(then) < bound)
            // Without other nodes, there is nobody to be cut off from.
            || self.state().members.len() == 1
    }

    /// Refuses a caller whose credential may have been revoked without this core hearing of it. The admin token and
    /// JWTs end by other means than the metadata log.
    pub(super) fn check_current(&self, caller: &Caller) -> Result<(), Problem> {
        if !matches!(caller.principal, Principal::Token(_) | Principal::Certificate(_)) || self.is_current() {
            return Ok(());
        }
        Err(Problem::unavailable(format!(
            "this node has not heard from the metadata leader for {} ms (auth.max_stale_ms), so it cannot tell whether \
             the token has been revoked",
            self.settings.max_stale_ms
        )))
    }

    /// As [`Shard::catch_up`], but shared with all who ask at about the same time.
    pub(super) async fn catch_up_together(self: &Rc<Self>) -> Result<(), Problem> {
        let rounds = &self.admission.rounds;
        // A round that is under way may have been answered before the credential was made.
        let round = rounds.started.get() + 1;
        rounds.wanted.set(round);
        if !rounds.running.replace(true) {
            self.runtime.spawn(ask_in_rounds(self.clone()));
        }
        rounds.changed.until(|| rounds.finished.get() >= round).await;
        if rounds.answered.get() < round {
            return Err(Problem::unavailable(
                "this node does not know the credential, and cannot ask the metadata leader",
            ));
        }
        Ok(())
    }

    /// Waits until each core of each live node has applied what this core has. A node that does not answer is passed over.
    pub(crate) async fn spread(self: &Rc<Self>) {
        let index = self.state().applied_index;
        let tell = |to| self.call_within(to, Request::Admission(Note::Apply(index)), SPREAD_LIMIT);
        join_all(self.live_first_cores().into_iter().map(tell)).await;
    }

    pub(super) fn live_first_cores(&self) -> Vec<Address> {
        self.state().live_nodes().into_iter().map(|node| Address { node, core: FIRST_CORE }).collect()
    }

    pub(super) async fn apply_on_all_cores(self: &Rc<Self>, index: u64) {
        let applied = self.core.view.applied.until(|| self.state().applied_index >= index);
        self.runtime.timeout(SPREAD_LIMIT, applied).await;
        // Each core is sent this after the entries that this one has applied.
        self.on_all_cores(|_| ready(())).await;
    }

    /// Refuses a caller whose credential has expired or been revoked since it was admitted.
    pub(super) fn standing(&self, caller: &Caller) -> Result<(), Problem> {
        let lapsed = |detail: String| Err(Problem::new(Code::Unauthenticated, detail));
        if let Some(expires_ms) = caller.expires_ms.filter(|&ms| ms <= self.runtime.wall_ms()) {
            return lapsed(format!("the credential expired at {}", format_rfc3339(expires_ms)));
        }
        let stands = match caller.principal {
            Principal::Anonymous | Principal::Internal(_) => true,
            Principal::Admin => caller.vouchers.as_ref().is_some_and(|hashes| self.is_admin_token(&hashes[0])),
            Principal::Token(id) | Principal::Certificate(id) if self.state().holds_token(id) => {
                return lapsed("the token came from a backup, and is held until `weirline restore --resume`".into());
            }
            Principal::Token(id) | Principal::Certificate(id) => self.state().tenants.token(id).is_some(),
            Principal::Jwt(_) => {
                let trust = self.admission.trust.borrow();
                caller.vouchers.as_ref().is_some_and(|vouchers| trust.vouches_for_jwt(vouchers))
                    // After a restore the id may be another tenant's.
                    && self.state().tenants.get(caller.tenant).is_some_and(|tenant| tenant.name == caller.tenant_name)
            }
        };
        if stands { Ok(()) } else { lapsed("the credential has been revoked".into()) }
    }

    /// The output of `work`, which is dropped if the caller's credential is withdrawn first.
    pub(crate) async fn unless_withdrawn<T>(
        self: &Rc<Self>,
        context: &Context,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        select(pin!(self.withdrawn(context).map(Err)), pin!(work)).await.factor_first().0
    }

    /// Ends when [`Shard::standing`] or [`Shard::check_current`] refuses the caller.
    pub(crate) fn withdrawn(self: &Rc<Self>, context: &Context) -> impl Future<Output = Problem> + use<> {
        let watched = (*context.principal() != Principal::Anonymous).then(|| (self.clone(), context.caller.clone()));
        async move {
            let Some((shard, caller)) = watched else { return pending().await };
            loop {
                let changed = shard.admission.changed.listen();
                if let Err(problem) = shard.standing(&caller).and_then(|()| shard.check_current(&caller)) {
                    return problem;
                }
                match caller.expires_ms.map(|ms| Duration::from_millis(ms.saturating_sub(shard.runtime.wall_ms()))) {
                    Some(left) => shard.runtime.timeout(left.min(CLOCK_INTERVAL), changed).await.unwrap_or_default(),
                    None => changed.await,
                }
            }
        }
    }
}
