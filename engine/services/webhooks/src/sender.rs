//! One sink's consumer. It takes only as many deliveries as it can send at once, and settles each by the answer.
//!
//! Invariant: a delivery that it holds is extended until it is settled, so an attempt is counted only for a request
//! that was made, and with that request's reason. With default retries, the breaker says whether one is counted at all.

use std::collections::{BTreeSet, VecDeque};
use std::future::{Future, poll_fn};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use url::Url;
use weirline_broker::delivery::{Consumer, Deliveries, DeliveryRange, SettleStatus, Settlement, SinkState, Webhook};
use weirline_broker::{Code, Problem};
use weirline_record::{Event, Offset, PartitionId};

use super::breaker::{Breaker, Ruling, Ticket, Trouble};
use super::client::Dialer;
use super::health::Reporter;
use super::line::Line;
use super::message::Messages;
use super::verdict::{self, Failure, LONGEST_PAUSE, Setback};
use super::{Leave, Shared, until};

/// The most payload that is taken at once; the first event is given whatever its size.
const TAKEN_BYTES: usize = 4 << 20;
/// A probe is chosen from so many events, so that one which the receiver cannot take is not tried again and again.
const PROBE_CHOICE: usize = 16;
/// How long an unused connection is kept.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const SHORTEST_EXTEND_PERIOD: Duration = Duration::from_millis(10);
/// A sink that keeps failing is logged this often.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// Steps that need no request, such as a refusal of each event, must not keep the core to themselves.
const STEPS_IN_A_TURN: u64 = 64;

/// An event, whatever its attempt.
type Place = (PartitionId, Offset);

/// Something that the sender waited for.
enum Step<'a> {
    Taken(Result<Deliveries, Problem>),
    Shaken(Line<'a>, Result<Duration, Failure>),
    Sent(Line<'a>, DeliveryRange, Ticket<Place>, Result<(), Failure>),
    /// Deliveries whose epoch turned out to be over.
    Stale(Vec<DeliveryRange>),
    Reported,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Consent {
    Unasked,
    Asking,
    /// It is asked again before the next delivery.
    Withheld,
    /// With the least time between requests.
    Given(Duration),
}

/// Why it takes nothing more.
enum End {
    Leaving,
    Gone,
    Refused(Problem),
}

struct Sender<'a> {
    shared: &'a Shared,
    webhook: &'a Webhook,
    consumer: &'a Consumer,
    dialer: &'a dyn Dialer,
    messages: &'a Messages,
    steps: FuturesUnordered<LocalBoxFuture<'a, Step<'a>>>,
    taking: bool,
    /// Taken, and waiting for consent, for a line or for the end of a pause.
    waiting: VecDeque<(DeliveryRange, Event)>,
    sending: BTreeSet<DeliveryRange>,
    /// The least recently used comes first.
    idle: VecDeque<Line<'a>>,
    consent: Consent,
    breaker: Breaker<Place>,
    /// Whether the subscription has the default retries. With others, the breaker is told of no failure.
    patient: bool,
    reporter: Reporter,
    /// The end of a `Retry-After`, or of the spacing that the handshake asked for.
    paused_until: Duration,
    extended_at: Duration,
    warned_at: Option<Duration>,
    last_settlement: Option<LocalBoxFuture<'a, Result<Vec<SettleStatus>, Problem>>>,
    end: Option<End>,
}

/// Sends until `leave` is triggered, the sink is gone, or the engine ends the consumer.
pub(super) async fn run(shared: &Shared, webhook: &Webhook, leave: &Leave) -> Result<(), Problem> {
    let url = Url::parse(&webhook.sink.url).map_err(|error| Problem::new(Code::Invalid, error.to_string()))?;
    let Some(consumer) = until(leave.clone(), webhook.attach()).await.transpose()? else { return Ok(()) };
    let dialer = shared.client.dialer(&url, webhook.allows_private_targets());
    let messages = Messages::new(url, &webhook.sink, &shared.settings.origin);
    let (health, patient) = (webhook.health(), webhook.has_default_retries());
    let runtime = shared.broker.runtime();
    let retry_after = Duration::from_millis(health.retry_at_ms.unwrap_or(0).saturating_sub(runtime.wall_ms()));
    let mut sender = Sender {
        shared,
        webhook,
        consumer: &consumer,
        dialer: &*dialer,
        messages: &messages,
        steps: FuturesUnordered::new(),
        taking: false,
        waiting: VecDeque::new(),
        sending: BTreeSet::new(),
        idle: VecDeque::new(),
        consent: if webhook.sink.handshake { Consent::Unasked } else { Consent::Given(Duration::ZERO) },
        breaker: Breaker::new(shared.settings.concurrency, patient && health.state == SinkState::Paused),
        patient,
        reporter: Reporter::new(health),
        paused_until: runtime.now() + retry_after.min(LONGEST_PAUSE),
        extended_at: runtime.now(),
        warned_at: None,
        last_settlement: None,
        end: None,
    };
    let end = sender.send_until_end(leave).await;
    sender.release_waiting(0);
    // Settlements become durable in order, and an epoch that ended first would make them stale.
    OptionFuture::from(sender.last_settlement.take()).await;
    match end {
        End::Leaving => Ok(()),
        End::Refused(problem) => Err(problem),
        End::Gone => {
            let (topic, subscription) = (&webhook.topic, &webhook.subscription);
            tracing::warn!(topic, subscription, "a sink answered 410, and is suspended until it is given again");
            webhook.suspend().await
        }
    }
}

fn place(delivery: &DeliveryRange) -> Place {
    (delivery.cursor.partition, delivery.offset)
}

impl<'a> Sender<'a> {
    async fn send_until_end(&mut self, leave: &Leave) -> End {
        let (runtime, mut left, mut steps) = (self.shared.broker.runtime(), leave.clone(), 0);
        loop {
            steps += 1;
            if steps % STEPS_IN_A_TURN == 0 {
                runtime.yield_now().await;
            }
            let now = self.now();
            self.heed_breaker(now);
            self.start_requests(now);
            if self.sending.is_empty()
                && let Some(end) = self.end.take()
            {
                return end;
            }
            self.take_more(now);
            let mut alarm = self.keep_house(now).map(|at| runtime.sleep(at.saturating_sub(now)));
            let step = poll_fn(|context| {
                if let Poll::Ready(Some(step)) = self.steps.poll_next_unpin(context) {
                    return Poll::Ready(Some(step));
                }
                if self.end.is_none() && left.poll_unpin(context).is_ready() {
                    self.end = Some(End::Leaving);
                    return Poll::Ready(None);
                }
                alarm.as_mut().map_or(Poll::Pending, |alarm| alarm.poll_unpin(context).map(|()| None))
            });
            if let Some(step) = step.await {
                self.take_step(step);
            }
        }
    }

    fn start(&mut self, step: impl Future<Output = Step<'a>> + 'a) {
        self.steps.push(step.boxed_local());
    }

    fn now(&self) -> Duration {
        self.shared.broker.runtime().now()
    }

    fn wall_ms(&self) -> u64 {
        self.shared.broker.runtime().wall_ms()
    }

    fn ack_timeout(&self) -> Duration {
        self.webhook.ack_timeout().unwrap_or_default()
    }

    /// How many requests may start now.
    fn room(&self, now: Duration) -> usize {
        if now < self.paused_until { 0 } else { self.breaker.room(self.sending.len(), now) }
    }

    /// A paused sink keeps only the event for a probe that is due.
    fn heed_breaker(&mut self, now: Duration) {
        let patient = self.webhook.has_default_retries();
        if std::mem::replace(&mut self.patient, patient) != patient {
            self.breaker = Breaker::new(self.shared.settings.concurrency, false);
        }
        if self.breaker.probe_at().is_some() {
            self.waiting.make_contiguous().sort_by_key(|(delivery, _)| self.breaker.rank(place(delivery)));
            self.release_waiting(self.room(now));
        }
    }

    fn release_waiting(&mut self, kept: usize) {
        let released = self.waiting.drain(kept.min(self.waiting.len())..).map(|(delivery, _)| delivery).collect();
        // With a delay they take turns with other events, so that the probes differ.
        self.settle(released, Settlement::Release { delay_ms: Some(0) });
    }

    fn start_requests(&mut self, now: Duration) {
        let Sender { shared, webhook, messages, .. } = *self;
        let limit = self.ack_timeout();
        while self.room(now) > 0 && matches!(self.end, None | Some(End::Leaving)) {
            let spacing = match self.consent {
                Consent::Given(spacing) => spacing,
                Consent::Asking => return,
                Consent::Withheld if self.waiting.is_empty() => return,
                Consent::Unasked | Consent::Withheld => return self.start_handshake(limit),
            };
            let core_is_full = self.idle.is_empty() && shared.census.lines() >= shared.settings.connections;
            if core_is_full && !self.sending.is_empty() {
                return;
            }
            let Some((delivery, event)) = self.waiting.pop_front() else { return };
            self.paused_until = now + spacing;
            self.sending.insert(delivery);
            let ticket = self.breaker.start(place(&delivery), now);
            let mut line = self.line();
            self.start(async move {
                let send = async {
                    let runtime = shared.broker.runtime();
                    let topic = webhook.topic_of(&delivery);
                    let request = messages.delivery(delivery, topic, event.view(), runtime.wall_ms() / 1_000)?;
                    let answer = line.exchange(request, limit).await?;
                    verdict::of_delivery(&answer, &webhook.sink, runtime.wall_ms())
                };
                let outcome = send.await;
                Step::Sent(line, delivery, ticket, outcome)
            });
        }
    }

    fn start_handshake(&mut self, limit: Duration) {
        let Sender { shared, webhook, messages, .. } = *self;
        self.consent = Consent::Asking;
        let mut line = self.line();
        self.start(async move {
            let ask = async {
                let answer = line.exchange(messages.handshake()?, limit).await?;
                verdict::of_handshake(
                    &answer,
                    &webhook.sink,
                    &shared.settings.origin,
                    shared.broker.runtime().wall_ms(),
                )
            };
            let outcome = ask.await;
            Step::Shaken(line, outcome)
        });
    }

    fn line(&mut self) -> Line<'a> {
        self.idle.pop_back().unwrap_or_else(|| Line::new(self.shared, self.dialer))
    }

    fn take_more(&mut self, now: Duration) {
        let room = match (self.room(now), self.consent) {
            (1.., _) if self.breaker.probe_at().is_some() => PROBE_CHOICE,
            (1.., Consent::Given(spacing)) if !spacing.is_zero() => 1,
            (room, _) => room,
        };
        if room > 0 && !self.taking && self.waiting.is_empty() && self.end.is_none() {
            self.taking = true;
            let consumer = self.consumer;
            self.start(consumer.next(room as u32, TAKEN_BYTES).map(Step::Taken));
        }
    }

    /// Extends what is held and closes what is idle, reports what has changed, and says when to look again.
    fn keep_house(&mut self, now: Duration) -> Option<Duration> {
        self.idle.retain(|line| now < line.used_at + IDLE_LIMIT);
        let period = (self.ack_timeout() / 3).max(SHORTEST_EXTEND_PERIOD);
        let holds = !self.sending.is_empty() || !self.waiting.is_empty();
        if holds && now >= self.extended_at + period {
            self.extended_at = now;
            let held: Vec<_> =
                self.waiting.iter().map(|(delivery, _)| delivery).chain(&self.sending).copied().collect();
            let statuses = self.consumer.settle(held.clone(), Settlement::Extend);
            self.start(statuses.map(|statuses| {
                let stale = held.into_iter().zip(statuses.unwrap_or_default()).filter(|it| it.1 != SettleStatus::Ok);
                Step::Stale(stale.map(|(delivery, _)| delivery).collect())
            }));
        }
        let extend = holds.then_some(self.extended_at + period);
        let close = self.idle.front().map(|line| line.used_at + IDLE_LIMIT);
        let mut report = self.reporter.due_at(&self.webhook.health(), now);
        if report.take_if(|at| *at <= now).is_some() {
            let health = self.reporter.begin_report();
            self.start(self.webhook.report(health).map(|_| Step::Reported));
        }
        let openings = [Some(self.paused_until), self.breaker.probe_at()];
        let opening = openings.into_iter().flatten().max().filter(|&at| now < at);
        [extend, close, report, opening].into_iter().flatten().min()
    }

    fn take_step(&mut self, step: Step<'a>) {
        match step {
            Step::Taken(Ok(deliveries)) => {
                self.taking = false;
                for run in deliveries.runs {
                    let events = run.events.into_iter().zip(0..);
                    self.waiting.extend(events.map(|(event, index)| (run.range.at(index), event)));
                }
            }
            Step::Taken(Err(problem)) => self.end = Some(End::Refused(problem)),
            Step::Stale(stale) => self.waiting.retain(|(delivery, _)| !stale.contains(delivery)),
            Step::Reported => self.reporter.end_report(self.now()),
            Step::Shaken(line, outcome) => {
                self.idle.push_back(line);
                self.consent = outcome.as_ref().map_or(Consent::Withheld, |&spacing| Consent::Given(spacing));
                match outcome {
                    Ok(_) => {}
                    Err(Failure::Gone) => self.end = Some(End::Gone),
                    Err(Failure::Attempt(setback)) => {
                        let failed: Vec<_> = self.waiting.drain(..).map(|(delivery, _)| delivery).collect();
                        let ticket = failed.first().map(|first| self.breaker.start(place(first), self.now()));
                        self.fail(failed, ticket, Setback { trouble: Some(Trouble::Unreached), ..setback });
                    }
                }
            }
            Step::Sent(line, delivery, ticket, outcome) => {
                self.idle.push_back(line);
                self.sending.remove(&delivery);
                match outcome {
                    Ok(()) => {
                        self.breaker.accepted(ticket, self.now());
                        self.reporter.succeeded(self.wall_ms());
                        self.settle(vec![delivery], Settlement::Ack);
                    }
                    Err(Failure::Gone) => {
                        self.end = Some(End::Gone);
                        self.settle(vec![delivery], Settlement::Release { delay_ms: None });
                    }
                    Err(Failure::Attempt(setback)) => self.fail(vec![delivery], Some(ticket), setback),
                }
            }
        }
    }

    fn fail(&mut self, deliveries: Vec<DeliveryRange>, ticket: Option<Ticket<Place>>, setback: Setback) {
        let (now, reason) = (self.now(), setback.reason());
        let ruling = match (ticket.filter(|_| self.patient), setback.trouble) {
            (None, _) => Ruling::Count,
            (Some(ticket), Some(trouble)) => self.breaker.unavailable(ticket, trouble, now),
            (Some(ticket), None) => {
                self.breaker.answered(ticket, now);
                Ruling::Count
            }
        };
        let paused = self.breaker.probe_at().is_some();
        self.paused_until = self.paused_until.max(now + setback.retry_after.unwrap_or_default());
        self.reporter.failed(setback.cause, paused, setback.retry_after, self.wall_ms());
        if self.warned_at.is_none_or(|at| now >= at + WARNING_PERIOD) {
            self.warned_at = Some(now);
            let (topic, subscription) = (&self.webhook.topic, &self.webhook.subscription);
            tracing::warn!(topic, subscription, reason, paused, "a webhook request failed");
        }
        let millis = |wait: Duration| wait.as_millis() as u64;
        let settlement = match ruling {
            Ruling::Count => Settlement::Nack { delay_ms: setback.retry_after.map(millis), reason: Some(reason) },
            Ruling::Release(wait) => Settlement::Release { delay_ms: Some(millis(wait)) },
        };
        self.settle(deliveries, settlement);
    }

    /// If its write fails, the delivery times out and comes again.
    fn settle(&mut self, deliveries: Vec<DeliveryRange>, settlement: Settlement) {
        if !deliveries.is_empty() {
            self.last_settlement = Some(self.consumer.settle(deliveries, settlement).boxed_local());
        }
    }
}
