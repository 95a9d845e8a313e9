//! Subscriptions with a webhook: the production senders on every core, and receivers that come and go.

mod receiver;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_channel::oneshot;
use futures_util::future::join_all;
use serde_json::json;
use weirline_broker::delivery::{Mode, SinkRequest, SubscriptionRequest};
use weirline_broker::{Broker, Context, Problem};
use weirline_record::NodeId;

use self::receiver::{Mood, Receivers, url_of};
use super::operator::{all_letters, raw};
use super::plan::{EVENT_TYPES, Plan, one_in, pick};
use super::stage::{Stage, topic_name};
use crate::history;
use crate::world::{Node, Task};

const SUBSCRIPTION: &str = "sink";
const DEFAULT_ATTEMPTS: u32 = 6;

#[derive(Clone, Debug)]
pub struct SinkPlan {
    pub mode: Mode,
    pub ordered: bool,
    /// An event type that its filter keeps out.
    pub without: Option<&'static str>,
    pub handshake: bool,
    pub ack_timeout_ms: u64,
    /// `None` for the default retries, with which an outage costs no attempts.
    pub max_attempts: Option<u32>,
    /// One event in so many gets `poison_status`; 0 for none.
    pub poison: usize,
    pub poison_status: u16,
    /// Also after the storm, so that those events become dead letters.
    pub poison_lasts: bool,
}

impl SinkPlan {
    /// `may_block` says whether the topic can wait half a minute for an event to be settled.
    pub(super) fn new(random: &mut Rng, mode: Mode, may_block: bool) -> SinkPlan {
        let (ordered, max_attempts) = (one_in(random, 3), one_in(random, 4).then(|| random.u32(1..=3)));
        let poison_status = pick(random, &[400, 500, 503]);
        let can_last = may_block && !ordered && poison_status != 503;
        SinkPlan {
            mode,
            ordered,
            without: one_in(random, 4).then(|| pick(random, &EVENT_TYPES)),
            handshake: one_in(random, 4),
            ack_timeout_ms: pick(random, &[400, 2_000]),
            max_attempts,
            poison: pick(random, &[0, 7, 23]),
            poison_status,
            poison_lasts: max_attempts.is_some() || (can_last && one_in(random, 4)),
        }
    }
}

struct Sink {
    topic: usize,
    terms: SinkPlan,
    mood: Cell<Mood>,
}

/// One core's senders. They stop when the first half is dropped.
type Senders = (oneshot::Sender<()>, Task<()>);

pub(super) struct Sinks {
    all: Vec<Sink>,
    running: RefCell<BTreeMap<NodeId, Vec<Senders>>>,
    /// A restore has not been resumed, so nothing may be sent.
    pub(super) are_held: Cell<bool>,
}

impl Sinks {
    pub(super) fn of(plan: &Plan) -> Sinks {
        let planned = plan.topics.iter().enumerate().filter_map(|(topic, plan)| Some((topic, plan.sink.clone()?)));
        let all = planned.map(|(topic, terms)| Sink { topic, terms, mood: Cell::default() }).collect();
        Sinks { all, running: RefCell::default(), are_held: Cell::new(false) }
    }

    pub(super) fn count(&self) -> usize {
        self.all.len()
    }

    pub(super) fn empty_records(&self) -> Vec<history::Sink> {
        let record = |Sink { topic, terms, .. }: &Sink| history::Sink {
            topic: *topic,
            without: terms.without.map(String::from),
            max_attempts: terms.max_attempts.unwrap_or(DEFAULT_ATTEMPTS),
            has_default_retries: terms.max_attempts.is_none(),
            ..history::Sink::default()
        };
        self.all.iter().map(record).collect()
    }
}

pub(super) async fn set_up(stage: &Stage, broker: &Broker, context: &Context) -> Result<(), Problem> {
    for (number, Sink { topic, terms, .. }) in stage.sinks.all.iter().enumerate() {
        let sink = SinkRequest { url: url_of(number), handshake: Some(terms.handshake), ..SinkRequest::default() };
        let request = SubscriptionRequest {
            mode: Some(terms.mode),
            filters: terms.without.map(|without| raw(json!([{ "not": { "exact": { "type": without } } }]))),
            ordered: Some(terms.ordered),
            ack_timeout_ms: Some(terms.ack_timeout_ms),
            max_attempts: terms.max_attempts,
            backoff_ms: terms.max_attempts.map(|_| vec![10, 50]),
            sink: Some(Some(sink)),
            ..SubscriptionRequest::default()
        };
        broker.subscriptions().put(context, &topic_name(*topic), SUBSCRIPTION, request).await?;
    }
    Ok(())
}

/// Starts the senders of a node that has just been started.
pub(super) fn start_senders(stage: &Rc<Stage>, node: &Node) {
    let start = |core| {
        let ((stay, stop), client) = (oneshot::channel(), Box::new(Receivers(stage.clone())));
        let serve = async move |broker, _| weirline_webhooks::serve(broker, client, Default::default(), stop).await;
        (stay, stage.cluster.spawn_on(node.id().0, core, serve))
    };
    if stage.sinks.count() > 0 {
        stage.sinks.running.borrow_mut().insert(node.id(), (0..node.cores()).map(start).collect());
    }
}

/// Stops a node as a signal does: first its senders, and then the broker.
pub(super) async fn stop_gracefully(stage: &Stage, node: &Node) {
    let (boots, senders) = (node.boots(), stage.sinks.running.borrow_mut().remove(&node.id()));
    join_all(senders.into_iter().flatten().map(|(_, ended)| ended)).await;
    if node.boots() == boots {
        node.begin_stop();
    }
}

pub(super) async fn change_moods(stage: Rc<Stage>, sink: usize) {
    let random = &mut stage.cluster.random();
    while stage.is_stormy() {
        let (mood, longest) = (Mood::any(&stage, random), pick(random, &[300, 3_000]));
        tracing::info!("sink {sink} is now {mood:?}");
        stage.sinks.all[sink].mood.set(mood);
        stage.rest(random, Duration::from_millis(longest)).await;
    }
}

/// Records a sink's dead letters, if it has settled all that the last scans found. Otherwise says what it lacks.
pub(super) async fn conclude(
    stage: &Stage,
    broker: &Broker,
    context: &Context,
    sink: usize,
) -> Result<Result<(), String>, Problem> {
    let topic = stage.sinks.all[sink].topic;
    let view = broker.subscriptions().get(context, &topic_name(topic), SUBSCRIPTION).await?;
    for partition in 0..stage.plan.topics[topic].partitions {
        let cursor = view.cursors.iter().find(|cursor| cursor.partition.0 == partition);
        let end = stage.history.borrow().scanned_end(topic, partition);
        if cursor.is_none_or(|cursor| cursor.offset.0 < end) {
            return Ok(Err(format!("the end is {end}, but sink {sink} has {cursor:?} and is {:?}", view.sink)));
        }
    }
    let letters = all_letters(broker, context, topic, SUBSCRIPTION, None).await?;
    let record = &mut stage.history.borrow_mut().sinks[sink];
    (record.letters, record.dropped, record.drained) = (letters, view.dropped, true);
    Ok(Ok(()))
}
