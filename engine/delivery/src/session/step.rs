//! One subscriber on one core, and the step that moves each of its parts on.

use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{self as stored, Config};
use weirline_core::{Code, Problem};
use weirline_cursors::{FilterEditions, SubscriberKey};
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::TenantId;
use weirline_runtime::Signal;

use super::growth::Gates;
use super::layout::Layout;
use super::leases::{self, Leases, Need};
use super::memory::Memory;
use super::opening::{self, Opening};
use super::settlements::Settlements;
use super::survey::{self, Survey};
use super::waiters::{self, Prospects, Waiters};
use super::{Sessions, SharedSession, Stage, dead_lettering, reads, shutting_down};
use crate::dispatcher::{ConsumerId, Dispatcher, Policy};

/// With a lower `max_in_flight`, a core's share of it could hold deliveries up, so one core has the node's.
const LEAST_SPREAD_IN_FLIGHT: u32 = 4_096;

pub(super) struct Session {
    pub key: SubscriberKey,
    pub tenant: TenantId,
    pub layout: Layout,
    pub dispatcher: Dispatcher,
    pub waiters: Waiters,
    pub leases: Leases,
    pub opening: Opening,
    pub settlements: Settlements,
    pub survey: Survey,
    pub gates: Gates,
    pub wake: Signal,
    /// After each attempt to record dead letters.
    pub lettered: Signal,
    /// Whether the last such attempt failed, so that a run of failures is logged once.
    pub lettering_failed: bool,
    /// Why it can serve nobody any more.
    pub closed: Option<Problem>,
    pub memory: Memory,
    /// What the dispatcher's policy was made from.
    config: Config,
    filters: String,
    replay_changes: u64,
}

impl Session {
    pub fn new(sessions: &Sessions, key: SubscriberKey) -> Result<Session, Problem> {
        let parts = &sessions.parts;
        let state = parts.core.view.state();
        let (subscription, subscriber) = find(&state.delivery, key)?;
        let (tenant, _) = subscription.scope(&state.topics).ok_or_else(|| deleted("topic"))?;
        let (layout, partitions) = (Layout::of(&state, subscription), subscriber.assignments.len() as u32);
        let policy = policy(subscription, subscriber)?;
        Ok(Session {
            key,
            tenant,
            layout,
            dispatcher: Dispatcher::new(key, partitions, policy, parts.core.runtime.random()),
            waiters: Waiters::default(),
            leases: Leases::default(),
            opening: Opening::default(),
            settlements: Settlements::default(),
            survey: Survey::default(),
            gates: Gates::default(),
            wake: Signal::default(),
            lettered: Signal::default(),
            lettering_failed: false,
            closed: None,
            memory: Memory::new(&sessions.memory, tenant),
            config: subscription.config.clone(),
            filters: subscriber.filters.clone(),
            replay_changes: subscription.replays.changes(),
        })
    }

    /// Does all that can be done now, and says when there will be more without a new input.
    pub fn step(&mut self, sessions: &Rc<Sessions>, this: &SharedSession) -> Option<Duration> {
        let (parts, now) = (&*sessions.parts, sessions.parts.clocks());
        let runtime = &parts.core.runtime;
        self.refresh(sessions);
        while let Some(request) = self.opening.poll(self.key, &self.layout) {
            runtime.spawn(opening::open(sessions.clone(), this.clone(), request));
        }
        self.settlements.apply_waiting(&mut self.dispatcher, &self.layout, &self.opening, now);
        self.survey.follow_retention(parts, &mut self.dispatcher, &self.layout, now);
        self.dispatcher.tick(now);
        let need = self.need(now.monotonic);
        self.leases.review(&parts.core, (self.key, &self.layout), &mut self.dispatcher, need, now.monotonic);
        let is_shared = self.leases.has_others(&self.layout, &self.dispatcher);
        if self.survey.is_due(&mut self.dispatcher, is_shared && need.is_live, self.leases.peer_has_suspects, now) {
            runtime.spawn(survey::take(sessions.clone(), this.clone()));
        }
        let may_deliver = parts.core.presence.session().is_some() && sessions.stage.get() == Stage::Serving;
        self.waiters.fill(&mut self.dispatcher, may_deliver && !self.leases.holds_suspects_back(now.monotonic), now);
        if self.memory.is_overdue(&sessions.memory, &self.dispatcher, now.monotonic) {
            if self.waiters.has_taker() { self.dispatcher.drop_windows() } else { self.dispatcher.rest() }
        }
        while let Some(read) =
            self.memory.next_read((sessions, this), &mut self.dispatcher, self.waiters.has_taker(), now.monotonic)
        {
            runtime.spawn(reads::serve(sessions.clone(), this.clone(), read));
        }
        let waiters = self.answer_waiters(sessions, this, now.monotonic);
        if self.waiters.take_rest(now.monotonic) {
            self.dispatcher.rest();
        }
        if let Some(lettering) = self.dispatcher.poll_dead_lettering() {
            runtime.spawn(dead_lettering::carry_out(sessions.clone(), this.clone(), lettering));
        }
        while let Some(group) = self.settlements.next_to_enlist(&self.dispatcher, &self.layout) {
            sessions.writer.enlist(sessions, group, this);
        }
        let leases = self.tend_leases(sessions, this, now.monotonic);
        self.memory.account(&sessions.memory, &self.dispatcher);
        [self.dispatcher.deadline(), waiters, self.waiters.next_change(now.monotonic), leases, self.survey.next_at()]
            .into_iter()
            .flatten()
            .min()
    }

    /// It stays while events wait for a retry, since it knows whose turn is next.
    pub fn is_finished(&self, now: Duration) -> bool {
        let is_idle = !self.waiters.is_live(now) && self.dispatcher.is_quiet() && self.leases.is_absent();
        let is_done =
            self.settlements.is_empty() && self.opening.is_idle() && self.dispatcher.unsettled().next().is_none();
        self.closed.is_some() || (is_idle && is_done)
    }

    /// Takes in what has changed in the control state.
    pub fn refresh(&mut self, sessions: &Sessions) {
        if self.closed.is_none()
            && let Err(problem) = self.try_refresh(sessions)
        {
            self.close(problem);
        }
    }

    pub fn close(&mut self, problem: Problem) {
        self.settlements.refuse_waiting(self.closed.get_or_insert(problem));
        self.opening = Opening::default();
        for partition in self.dispatcher.held().collect::<Vec<_>>() {
            self.dispatcher.release(partition);
        }
    }

    pub fn leave(&mut self, sessions: &Sessions, consumer: ConsumerId, dismissed: bool) {
        let now = sessions.parts.clocks();
        self.waiters.remove(consumer, now.monotonic);
        self.refresh(sessions);
        self.dispatcher.disconnect(consumer, dismissed || sessions.stage.get() != Stage::Serving, now);
        // The next consumer must find these suspects in their turn.
        self.survey.outdate();
        self.wake.notify();
    }

    fn need(&self, now: Duration) -> Need {
        let led_only = self.waiters.wants_led_only(now);
        let whole_node = self.waiters.wants_whole_node(now) || self.config.max_in_flight < LEAST_SPREAD_IN_FLIGHT;
        Need { is_live: self.waiters.is_live(now), whole_node: whole_node && !led_only, led_only }
    }

    fn answer_waiters(&mut self, sessions: &Rc<Sessions>, this: &SharedSession, now: Duration) -> Option<Duration> {
        let is_coming = self.leases.is_claiming() || self.opening.is_prompt();
        let is_reading = self.dispatcher.reading_bytes() > 0 || self.memory.is_awaited();
        let prospects = Prospects {
            closed: self.closed.as_ref(),
            elsewhere: self.leases.elsewhere,
            is_sticky: self.config.mode.is_sticky(),
            is_unserved: (is_coming || !self.opening.is_idle()) && self.dispatcher.held().next().is_none(),
            has_more_soon: is_coming || is_reading || self.leases.is_gathering(now),
        };
        let next_at = self.waiters.answer(sessions, (&self.layout, self.key), &prospects, now);
        if self.waiters.take_probe() {
            let logs = self.dispatcher.held().map(|partition| (partition, self.layout.log(partition))).collect();
            sessions.parts.core.runtime.spawn(waiters::probe(sessions.clone(), this.clone(), logs));
        }
        next_at
    }

    /// Proposes the next change of session or lease, if one is needed, and says when to look again.
    fn tend_leases(&mut self, sessions: &Rc<Sessions>, this: &SharedSession, now: Duration) -> Option<Duration> {
        if self.closed.is_some() || sessions.stage.get() != Stage::Serving {
            return None;
        }
        let (core, need) = (&sessions.parts.core, self.need(now));
        if let Some(command) = self.leases.next_command(core, self.key, &self.dispatcher, need, now) {
            core.runtime.spawn(leases::propose(sessions.clone(), this.clone(), command));
        }
        self.leases.next_at(now)
    }

    fn try_refresh(&mut self, sessions: &Sessions) -> Result<(), Problem> {
        if sessions.stage.get() == Stage::Stopped {
            return Err(shutting_down());
        }
        let core = &sessions.parts.core;
        let (session, state) = (core.presence.session(), core.view.state());
        let (subscription, subscriber) = find(&state.delivery, self.key)?;
        if self.leases.is_current(subscriber, session) {
            return Ok(());
        }
        if !self.layout.fits(subscriber) {
            self.layout = Layout::of(&state, subscription);
            self.dispatcher.set_partitions(subscriber.assignments.len() as u32);
        }
        let changes = subscription.replays.changes();
        let replays_differ = std::mem::replace(&mut self.replay_changes, changes) != changes;
        if replays_differ || subscription.config != self.config || subscriber.filters != self.filters {
            self.dispatcher.set_policy(policy(subscription, subscriber)?);
            (self.config, self.filters) = (subscription.config.clone(), subscriber.filters.clone());
        }
        let mine = self.leases.follow(core.address, subscriber, session, self.config.mode);
        self.dispatcher.set_shares_consumers(self.leases.shares_node);
        self.opening.follow(&mut self.dispatcher, subscriber, mine, subscription.steps.finished() + changes);
        Ok(())
    }
}

fn deleted(what: &str) -> Problem {
    Problem::new(Code::NotFound, format!("the {what} has been deleted"))
}

fn find(state: &stored::State, key: SubscriberKey) -> Result<(&stored::Subscription, &stored::Subscriber), Problem> {
    let subscription = state.subscription(key.subscription).ok_or_else(|| deleted("subscription"))?;
    Ok((subscription, subscription.subscribers.get(&key.subscriber).ok_or_else(|| deleted("subscriber"))?))
}

/// The filters were accepted under the limits of the node that took them, so this node's do not apply.
fn policy(subscription: &stored::Subscription, subscriber: &stored::Subscriber) -> Result<Policy, Problem> {
    let compile = |filters: &str| {
        Filter::compile(filters, &FilterLimits { bytes: filters.len(), depth: DEPTH_CEILING })
            .map_err(|error| Problem::unavailable(format!("this node cannot run the stored filters: {error}")))
    };
    let config = &subscription.config;
    let mut policy = Policy::new(config, [compile(&config.filters)?, compile(&subscriber.filters)?]);
    for replay in subscription.replays.wanted() {
        policy.replays.insert(replay.id, compile(&replay.plan.filters)?);
    }
    policy.editions = FilterEditions {
        subscription: subscription.past_filters.edition(),
        subscriber: subscriber.past_filters.edition(),
    };
    Ok(policy)
}
