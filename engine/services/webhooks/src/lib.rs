//! Webhooks: each sink is an attached consumer that turns deliveries into requests and answers into settlements.
//!
//! Retries, backoff, order and dead letters are the dispatcher's. This file starts and stops one core's senders as the
//! engine assigns them; `sender` paces one sink, `message` writes its requests, `line` carries them over a `client`,
//! `verdict` reads the answers, `breaker` tells the receiver's failures from an event's, and `health` reports them.

#![forbid(unsafe_code)]

mod breaker;
mod client;
mod health;
mod line;
mod message;
mod sender;
mod settings;
mod verdict;

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{self, Either, join_all, select};
use weirline_broker::Broker;
use weirline_broker::delivery::Webhook;
use weirline_record::SubscriptionId;

pub use self::client::{ANSWER_BYTES, Body, Connection, Dialer, HttpClient};
use self::line::Census;
pub use self::settings::Settings;

/// The wait before a sender that the engine turned away attaches again.
const ATTACH_DELAY: Duration = Duration::from_millis(250);
/// How long requests in flight may take once the node is stopping.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// What the senders of one core share.
struct Shared {
    broker: Broker,
    client: Box<dyn HttpClient>,
    settings: Settings,
    census: Census,
}

/// Ends once a sender should finish its requests, and end.
type Leave = future::Shared<oneshot::Receiver<()>>;

/// A sender's task. Dropping this ends it at once.
struct Running {
    webhook: Rc<Webhook>,
    /// Dropped to make it leave.
    stay: Option<oneshot::Sender<()>>,
    ended: oneshot::Receiver<()>,
}

impl Running {
    fn leave(mut self) -> Running {
        self.stay = None;
        self
    }
}

/// Sends this core's webhooks until `stop` ends. The engine must run until it returns.
pub async fn serve(broker: Broker, client: Box<dyn HttpClient>, settings: Settings, stop: impl Future) {
    let shared = Rc::new(Shared { broker: broker.clone(), client, settings, census: Census::default() });
    let mut running = BTreeMap::<SubscriptionId, Running>::new();
    let mut leaving = Vec::<Running>::new();
    let follow = async {
        broker.ready().await;
        loop {
            let (ours, changed) = broker.webhooks().of_this_core();
            let moved = running.extract_if(.., |id, sender| !ours.contains(id) || !sender.webhook.is_current());
            leaving.extend(moved.map(|(_, sender)| sender.leave()));
            leaving.retain_mut(|sender| sender.webhook.is_current() && sender.ended.try_recv().is_ok());
            for id in ours {
                if !running.contains_key(&id) {
                    running.extend(broker.webhooks().get(id).map(|webhook| (id, start(&shared, webhook))));
                }
            }
            changed.await;
        }
    };
    until(stop, follow).await;
    leaving.extend(running.into_values().map(Running::leave));
    broker.runtime().timeout(DRAIN_LIMIT, join_all(leaving.into_iter().map(|sender| sender.ended))).await;
}

fn start(shared: &Rc<Shared>, webhook: Webhook) -> Running {
    let ((stay, leave), (mut alive, ended)) = (oneshot::channel(), oneshot::channel());
    let (runtime, shared, webhook) = (shared.broker.runtime(), shared.clone(), Rc::new(webhook));
    let running = Running { webhook: webhook.clone(), stay: Some(stay), ended };
    let leave: Leave = leave.shared();
    runtime.spawn(async move {
        let send = async {
            while leave.clone().now_or_never().is_none() {
                if let Err(problem) = sender::run(&shared, &webhook, &leave).await {
                    let (topic, subscription) = (&webhook.topic, &webhook.subscription);
                    tracing::debug!(topic, subscription, %problem, "a webhook's consumer has ended");
                }
                until(leave.clone(), shared.broker.runtime().sleep(ATTACH_DELAY)).await;
            }
        };
        until(alive.cancellation(), send).await;
    });
    running
}

/// The output of `work`, or `None` once `stop` has ended.
async fn until<F: Future>(stop: impl Future, work: F) -> Option<F::Output> {
    match select(pin!(stop), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}
